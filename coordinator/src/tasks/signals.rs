//! Passes the signals of all coordinators to whatever they concern here.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::background::{BackgroundTask, TICK};
use crate::dispatch::Fleet;
use crate::error::{Classify, Result};
use crate::items::Watchers;
use crate::store::{Signal, Store};

pub struct SignalListener {
    pub(crate) store: Arc<Store>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) watchers: Arc<Watchers>,
    pub(crate) wake_timers: Arc<Notify>,
    /// Kept from one pass to the next, so that no signal falls between two.
    pub(crate) subscription: Option<BoxStream<'static, Signal>>,
}

impl BackgroundTask for SignalListener {
    fn name(&self) -> String {
        "listen for signals".into()
    }

    async fn pass(&mut self) -> Result<Duration> {
        let mut signals = match self.subscription.take() {
            Some(signals) => signals,
            None => self.store.signals().await.or_unavailable()?.boxed(),
        };
        self.fleet.wake.notify_one();
        let listen = async {
            while let Some(signal) = signals.next().await {
                match signal {
                    Signal::Work => self.fleet.wake.notify_one(),
                    Signal::Due => self.wake_timers.notify_one(),
                    Signal::Log(id) => self.watchers.changed(id),
                    Signal::Progress(id, text) => self.watchers.progress(id, text),
                    Signal::Kill { lease, worker } => self.fleet.kill(&worker, lease),
                    Signal::Dismiss { session, worker } => self.fleet.dismiss(&worker, &session),
                }
            }
        };
        let has_ended = timeout(Self::DEADLINE / 2, listen).await.is_ok();
        self.subscription = (!has_ended).then_some(signals);
        Ok(if has_ended { self.rest_after_failure() } else { Duration::ZERO })
    }

    fn rest_after_failure(&self) -> Duration {
        TICK / 4
    }
}
