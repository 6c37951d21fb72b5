//! Keeps the background loops running, and the health check honest about them.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const RESTART_AFTER: Duration = Duration::from_secs(1);

/// A loop that has run this long since its last failure counts as mended.
const STEADY_AFTER: Duration = Duration::from_secs(30);

/// How many loops have failed lately.
pub type Failing = watch::Sender<usize>;

/// Runs a loop for ever, starting it again whenever it panics or ends.
pub async fn supervise<Loop: Future>(name: &str, failing: Failing, start: impl Fn() -> Loop) {
    let _ = AssertUnwindSafe(start()).catch_unwind().await;
    loop {
        failing.send_modify(|count| *count += 1);
        let steady = loop {
            tracing::error!("the coordinator's {name} loop has failed, and is started again");
            sleep(RESTART_AFTER).await;
            let mut running = Box::pin(AssertUnwindSafe(start()).catch_unwind());
            if timeout(STEADY_AFTER, &mut running).await.is_err() {
                break running;
            }
        };
        failing.send_modify(|count| *count -= 1);
        let _ = steady.await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_loop_that_panics_is_unhealthy_until_it_runs_steadily_again() {
        let (failing, starts) = (Failing::new(0), AtomicU32::new(0));
        let mut seen = failing.subscribe();
        let flaky = || async {
            assert!(starts.fetch_add(1, Ordering::SeqCst) >= 3, "it fails three times");
            std::future::pending::<()>().await
        };
        let watch = async {
            seen.wait_for(|count| *count == 1).await.unwrap();
            seen.wait_for(|count| *count == 0).await.unwrap();
        };
        tokio::select! {
            () = supervise("test", failing, flaky) => unreachable!(),
            () = watch => assert_eq!(starts.load(Ordering::SeqCst), 4),
        }
    }
}
