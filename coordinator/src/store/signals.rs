//! Nudges between coordinators. Any may be lost, so none carries anything that a timer would not find.

use anyhow::{Context, Result};
use futures::{Stream, StreamExt};

use super::{Lease, Store};
use crate::ids::ItemId;

#[derive(Debug)]
pub enum Signal {
    /// A queue that was empty has a job.
    Work,
    /// An item is due sooner than the next tick.
    Due,
    Log(ItemId),
    Progress(ItemId, String),
    Kill {
        lease: Lease,
        worker: String,
    },
    /// A worker's session has been ended.
    Dismiss {
        session: String,
        worker: String,
    },
}

impl Signal {
    fn parse(message: &str) -> Option<Self> {
        let (word, rest) = message.split_once(' ').unwrap_or((message, ""));
        let (subject, rest) = rest.split_once(' ').unwrap_or((rest, ""));
        match word {
            "work" => Some(Self::Work),
            "due" => Some(Self::Due),
            "log" => Some(Self::Log(subject.parse().ok()?)),
            "say" => Some(Self::Progress(subject.parse().ok()?, rest.into())),
            "dismiss" => Some(Self::Dismiss { session: subject.into(), worker: rest.into() }),
            "kill" => {
                let (token, worker) = rest.split_once(' ')?;
                Some(Self::Kill {
                    lease: Lease { job: subject.parse().ok()?, token: token.into() },
                    worker: worker.into(),
                })
            }
            _ => None,
        }
    }
}

impl Store {
    /// Has every coordinator look at the queues.
    pub async fn signal_work(&self) -> super::Result<()> {
        Ok(redis::AsyncCommands::publish(&mut self.unconfirmed(), "gantry:signals", "work").await?)
    }

    /// Ends when the connection does.
    pub async fn signals(&self) -> Result<impl Stream<Item = Signal> + use<>> {
        let primary = self.link.primary().await?;
        let subscribe = async {
            let mut subscription = primary.client.get_async_pubsub().await?;
            subscription.subscribe("gantry:signals").await.map(|()| subscription)
        };
        let subscription =
            primary.retired.run_until_cancelled(subscribe).await.context("Redis has gone")??;
        let messages = subscription.into_on_message().take_until(primary.retired.clone().cancelled_owned());
        Ok(messages.filter_map(|message| {
            std::future::ready(message.get_payload().ok().and_then(|text: String| Signal::parse(&text)))
        }))
    }
}
