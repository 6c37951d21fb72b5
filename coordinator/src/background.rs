//! The one supervisor of background work. It gives each pass a deadline, survives a panic, and keeps health honest.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::error::Result;

/// The longest that a lost signal can delay anything.
pub const TICK: Duration = Duration::from_secs(1);

/// A task that has not panicked for this long counts as mended.
const STEADY_AFTER: Duration = Duration::from_secs(30);

/// Work that goes on for as long as the coordinator runs, in passes that may each be repeated.
pub trait BackgroundTask: Send + 'static {
    /// The longest that one pass may take.
    const DEADLINE: Duration = Duration::from_secs(60);

    /// Completes "cannot", in the log.
    fn name(&self) -> String;

    /// Returns how long to rest before the next pass.
    fn pass(&mut self) -> impl Future<Output = Result<Duration>> + Send;

    fn rest_after_failure(&self) -> Duration {
        TICK
    }

    /// Ends a rest early.
    fn wake(&self) -> Option<Arc<Notify>> {
        None
    }
}

#[derive(Clone, Default)]
pub struct Supervisor {
    pub stop: CancellationToken,
    /// How many tasks have panicked lately, or listeners have stopped.
    pub failing: watch::Sender<usize>,
}

impl Supervisor {
    /// Work may be dropped at any await, as a crash would drop it: the store is all that counts.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        #[expect(clippy::disallowed_methods, reason = "this is the spawn that stops with the coordinator")]
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    pub fn run<T: BackgroundTask>(&self, mut task: T) {
        let (failing, name, wake) = (self.failing.clone(), task.name(), task.wake().unwrap_or_default());
        self.spawn(async move {
            let (mut panicked_at, mut last_error) = (None, None);
            loop {
                let outcome = match timeout(T::DEADLINE, AssertUnwindSafe(task.pass()).catch_unwind()).await {
                    Ok(Ok(outcome)) => outcome.map_err(|error| error.to_string()),
                    Err(_) => Err(format!("it took over {}", humantime::format_duration(T::DEADLINE))),
                    Ok(Err(_)) => {
                        tracing::error!("the coordinator crashed while it tried to {name}, and tries again");
                        if panicked_at.replace(Instant::now()).is_none() {
                            failing.send_modify(|count| *count += 1);
                        }
                        sleep(TICK).await;
                        continue;
                    }
                };
                if panicked_at.take_if(|at| at.elapsed() >= STEADY_AFTER).is_some() {
                    failing.send_modify(|count| *count -= 1);
                }
                if let Some(error) =
                    outcome.as_ref().err().filter(|error| last_error.as_ref() != Some(*error))
                {
                    tracing::warn!("cannot {name}: {error}");
                }
                let mut rest = *outcome.as_ref().unwrap_or(&task.rest_after_failure());
                last_error = outcome.err();
                if panicked_at.is_some() {
                    rest = rest.min(STEADY_AFTER);
                }
                if !rest.is_zero() {
                    let _ = timeout(rest, wake.notified()).await;
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Panics three times, hangs once, and then works.
    struct Flaky(watch::Sender<u32>);

    impl BackgroundTask for Flaky {
        fn name(&self) -> String {
            "test".into()
        }

        async fn pass(&mut self) -> Result<Duration> {
            self.0.send_modify(|passes| *passes += 1);
            let passes = *self.0.borrow();
            assert!(passes > 3, "it fails three times");
            if passes == 4 {
                std::future::pending::<()>().await;
            }
            Ok(Duration::from_secs(86_400))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_is_unhealthy_after_a_panic_until_it_is_steady_and_a_hung_pass_is_cut_short() {
        let (supervisor, (sender, mut passes)) = (Supervisor::default(), watch::channel(0));
        let mut failing = supervisor.failing.subscribe();
        supervisor.run(Flaky(sender));
        failing.wait_for(|count| *count == 1).await.unwrap();
        failing.wait_for(|count| *count == 0).await.unwrap();
        assert_eq!(*passes.borrow(), 4);
        passes.wait_for(|passes| *passes == 5).await.unwrap();
    }
}
