//! Servers and fixtures for the tests, the demo and the benchmark.

#![allow(clippy::disallowed_methods, reason = "a test's tasks end with its runtime")]
// A fixture that cannot be set up should stop its test at once.
#![allow(clippy::unwrap_used)]

pub mod browser;
pub mod chaos;
pub mod forges;
mod front;
pub mod model;
pub mod packages;
mod process;
mod repo;
mod simulated;
mod site;

pub use front::Front;
pub use process::{Process, Redis, free_port, megabytes, output_of};
pub use repo::Repo;
pub use simulated::SimulatedWorker;
pub use site::{Output, Site};

use std::time::Duration;

/// Far beyond what any step takes, even a toolchain's set-up on a loaded machine, so that only a hang meets it.
pub const DEADLINE: Duration = Duration::from_secs(300);

const SOONEST_LOOK: Duration = Duration::from_millis(40);
const LATEST_LOOK: Duration = Duration::from_millis(400);

pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, work).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// For state that sends no event, such as a forge's: looks until `probe` finds something.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = tokio::time::Instant::now();
    in_time(what, async {
        loop {
            match probe().await {
                Some(found) => return found,
                // Many probes start a program, and so take a core from what they wait for.
                None => tokio::time::sleep((started.elapsed() / 8).clamp(SOONEST_LOOK, LATEST_LOOK)).await,
            }
        }
    })
    .await
}
