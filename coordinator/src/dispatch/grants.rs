//! Pushes queued jobs to connected workers, against their credits.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::Notify;

use super::{AccountPause, Fleet, Lease, Order};
use crate::background::{BackgroundTask, TICK};
use crate::error::{Error, Result};
use crate::flow::{Event, Granted, JobEvent};
use crate::ids;
use crate::items::{Focus, Items};
use crate::metrics::METRICS;
use crate::store::{self, Guard, Queued, Store, log_throttled};

/// Jobs granted side by side, which lets Redis make them durable in one write.
const BATCH: usize = 256;

/// How far into each queue a coordinator that takes only some items looks for them.
const FOCUSED_DEPTH: usize = 10_000;

pub struct Dispatcher {
    pub(crate) store: Arc<Store>,
    pub(crate) items: Arc<Items>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) focus: Arc<Focus>,
}

impl BackgroundTask for Dispatcher {
    fn name(&self) -> String {
        "grant jobs".into()
    }

    async fn pass(&mut self) -> Result<Duration> {
        let credits = self.fleet.connected().free_credits().min(BATCH);
        if credits == 0 {
            return Ok(TICK);
        }
        let (mut queued, pauses) =
            self.store.peek(if self.focus.is_narrow() { FOCUSED_DEPTH } else { credits }).await?;
        queued.retain(|queued| self.focus.has(queued.job.item));
        let batch = self.fleet.connected().takeable(queued, &pauses, BATCH);
        let outcomes = join_all(batch.iter().map(|queued| self.grant(queued, &pauses))).await;
        let may_have_more = outcomes.into_iter().collect::<Result<Vec<_>>>()?.contains(&true);
        Ok(if may_have_more { Duration::ZERO } else { TICK })
    }

    fn wake(&self) -> Option<Arc<Notify>> {
        Some(self.fleet.wake.clone())
    }
}

impl Dispatcher {
    /// Says whether the job has left the head of its queue, by our hand or another coordinator's.
    async fn grant(&self, queued: &Queued, pauses: &[AccountPause]) -> Result<bool> {
        let (item, job) = match self.items.with_job(queued.job).await {
            Err(Error::Fenced) => return Ok(self.store.discard(queued).await.map(|()| true)?),
            Err(Error::Store(error @ store::Error::Unreadable(_))) => {
                log_throttled(&format!("gantry:item:{}", queued.job.item), &error);
                return Ok(self.store.set_aside(queued).await?);
            }
            found => found?,
        };
        let Some(session) = self.fleet.connected().choose(&queued.needs, pauses, &item.request.repository)
        else {
            return Ok(false);
        };
        let lease = Lease { job: queued.job, token: ids::token() };
        let event = JobEvent::Granted(Granted {
            worker: session.worker.clone(),
            seal: ids::short_token(),
            remarks: 0,
        });
        let guard = Guard::Grant {
            job: lease.job,
            token: lease.token.clone(),
            worker: session.worker.clone(),
            session: session.token.clone(),
            term: self.fleet.lease_term.as_millis() as u64,
        };
        match self.items.apply(item.id, Event::Job { number: job.number, event }, &guard).await {
            Ok(item) => {
                METRICS.left_queue(&item, &job, self.store.now());
                // If the worker has just gone, its next Hello or the lease's end brings the job back.
                self.fleet
                    .connected()
                    .get(&session)
                    .map(|worker| worker.orders.send(Order::Run { item, lease }));
            }
            Err(Error::Replaced) => self.fleet.leave(&session),
            Err(error) => {
                self.fleet.connected().get(&session).into_iter().for_each(|worker| worker.credits += 1);
                return if matches!(error, Error::Fenced) { Ok(true) } else { Err(error) };
            }
        }
        Ok(true)
    }
}
