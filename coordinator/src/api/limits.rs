//! How much callers may ask of one coordinator.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tonic::Status;

use crate::{lock, settings};

/// A caller may spend this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);

pub struct Limits {
    stated: settings::Limits,
    /// For each token's name, when the calls that it has made so far are paid for.
    paid_until: Mutex<HashMap<String, Instant>>,
    watchers: Arc<Semaphore>,
}

impl Limits {
    pub fn new(stated: settings::Limits) -> Self {
        let watchers = Arc::new(Semaphore::new(stated.watchers.get() as usize));
        Self { stated, paid_until: Mutex::default(), watchers }
    }

    pub(super) fn call(&self, by: &str) -> Result<(), Status> {
        let (rate, now, mut callers) = (self.stated.calls_per_second, Instant::now(), lock(&self.paid_until));
        if callers.len() == callers.capacity() {
            callers.retain(|_, paid_until| *paid_until > now);
        }
        let paid_until = callers.entry(by.into()).or_insert(now);
        let next = now.max(*paid_until) + Duration::from_secs(1) / rate.get();
        if next > now + BURST {
            return Err(Status::resource_exhausted(format!(
                "`{by}` makes more than {rate} calls a second; slow down, or raise `limits.calls_per_second`"
            )));
        }
        *paid_until = next;
        Ok(())
    }

    pub(super) fn watcher(&self) -> Result<OwnedSemaphorePermit, Status> {
        self.watchers.clone().try_acquire_owned().map_err(|_| {
            let limit = self.stated.watchers;
            Status::resource_exhausted(format!(
                "this coordinator has {limit} watchers already; ask again later, or raise `limits.watchers`"
            ))
        })
    }
}
