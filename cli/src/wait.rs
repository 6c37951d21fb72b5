//! How far, and for how long, a command waits.

use std::time::Duration;

use gantry_proto::v1::Until;
use tokio::time::{Instant, sleep};

use crate::choice::one_of;
use crate::failure::{Exit, Result};

const ENDS: [(&str, Until); 3] =
    [("proposed", Until::Proposed), ("green", Until::Green), ("done", Until::Done)];

#[derive(clap::Args, Clone, Copy, Default)]
#[group(skip)]
pub struct Wait {
    /// How far to follow the item
    #[arg(long, default_value = "proposed", value_parser = one_of(&ENDS))]
    pub until: Until,
    /// Give up after this long in all, such as 30m
    #[arg(long = "timeout", id = "timeout", value_name = "DURATION", value_parser = from_now)]
    pub deadline: Option<Instant>,
}

fn from_now(text: &str) -> Result<Instant, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    Instant::now().checked_add(duration).ok_or_else(|| "it is too long; leave it out to wait for ever".into())
}

impl Wait {
    /// `before` completes "timed out before".
    pub async fn limit<T>(self, before: &str, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            done = work => Ok(done),
            () = self.run_out() => Err(Exit::TimedOut.because(format!("timed out before {before}"))),
        }
    }

    pub async fn run_out(self) {
        sleep(self.deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now())).await
    }
}
