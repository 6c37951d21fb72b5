//! One coordinator's limits on each caller's rate, and on the number of watchers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tonic::Status;

use crate::{lock, settings};

/// A burst may be as many calls as the rate allows in this time.
const BURST: Duration = Duration::from_secs(1);

pub struct Limits {
    settings: settings::Limits,
    /// A leaky bucket for each token's name: the time at which it will have drained.
    drained_at: Mutex<HashMap<String, Instant>>,
    watchers: Arc<Semaphore>,
}

impl Limits {
    pub fn new(settings: settings::Limits) -> Self {
        let watchers = Arc::new(Semaphore::new(settings.watchers.get() as usize));
        Self { settings, drained_at: Mutex::default(), watchers }
    }

    pub(super) fn call(&self, by: &str) -> Result<(), Status> {
        let (rate, now) = (self.settings.calls_per_second, Instant::now());
        let mut callers = lock(&self.drained_at);
        if callers.len() == callers.capacity() {
            callers.retain(|_, drained_at| *drained_at > now);
        }
        let drained_at = callers.entry(by.into()).or_insert(now);
        let next = now.max(*drained_at) + Duration::from_secs(1) / rate.get();
        if next > now + BURST {
            return Err(Status::resource_exhausted(format!(
                "`{by}` makes more than {rate} calls a second; slow down, or raise `limits.calls_per_second`"
            )));
        }
        *drained_at = next;
        Ok(())
    }

    pub(super) fn watcher(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.watchers.clone().try_acquire_owned().map_err(|_| {
            let limit = self.settings.watchers;
            Status::resource_exhausted(format!(
                "this coordinator has {limit} watchers already; ask again later, or raise `limits.watchers`"
            ))
        })
    }
}
