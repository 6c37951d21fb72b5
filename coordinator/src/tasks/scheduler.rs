//! Runs each item's due tasks under a claim. Picking up after a dead coordinator is the same path.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout};

use super::Tasks;
use crate::background::{BackgroundTask, Supervisor, TICK};
use crate::dispatch::Fleet;
use crate::error::{Error, Result};
use crate::flow::{Item, Woken};
use crate::ids::ItemId;
use crate::items::Claimed;
use crate::lock;
use crate::metrics::METRICS;
use crate::store::{CLAIM_TERM, Claim, log_throttled};

/// Past this many running tasks, due items are left for later or for another coordinator. A task that has run for
/// a whole tick is waiting on some remote, and counts only towards the second limit.
const MAX_TASKS: usize = 256;
const MAX_WAITING_TASKS: usize = 16_384;

/// The shortest rest between two looks at the timers, with room for more tasks and without.
const MIN_REST: Duration = Duration::from_millis(5);
const MIN_REST_WHEN_FULL: Duration = Duration::from_millis(25);

pub struct Scheduler {
    tasks: Tasks,
    supervisor: Supervisor,
    /// Each with when it was made.
    claims: Mutex<HashMap<(ItemId, Claim), Instant>>,
}

/// Keeps a claim alive for as long as it exists, so a task that panics lets go too.
struct ClaimGuard {
    scheduler: Arc<Scheduler>,
    key: (ItemId, Claim),
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        lock(&self.scheduler.claims).remove(&self.key);
    }
}

impl Scheduler {
    pub fn new(tasks: Tasks, supervisor: Supervisor) -> Arc<Self> {
        Arc::new(Self { tasks, supervisor, claims: Mutex::default() })
    }

    fn room(&self) -> usize {
        let (claims, now) = (lock(&self.claims), Instant::now());
        let busy = claims.values().filter(|made| now - **made < TICK).count();
        MAX_TASKS.saturating_sub(busy).min(MAX_WAITING_TASKS.saturating_sub(claims.len()))
    }

    /// `committed` is the item, if a commit here has just claimed it.
    fn start(self: &Arc<Self>, id: ItemId, committed: Option<Arc<Item>>, claim: Claim) {
        lock(&self.claims).insert((id, claim.clone()), Instant::now());
        let guard = ClaimGuard { scheduler: self.clone(), key: (id, claim) };
        self.supervisor.spawn(async move {
            let (tasks, claim) = (&guard.scheduler.tasks, &guard.key.1);
            let run = async {
                let woken = if committed.is_some() { Woken::No } else { Woken::Yes };
                match if committed.is_some() { committed } else { tasks.items.find(id).await? } {
                    Some(item) => tasks.run(item, claim, woken).await,
                    None => Ok(tasks.store.forget(id, None).await?),
                }
            };
            match run.await {
                Ok(()) | Err(Error::Fenced) => {}
                Err(error) => log_throttled(
                    &format!("gantry:item:{id}"),
                    &format!("a task will be tried again: {error}"),
                ),
            }
        });
    }
}

/// Claims the items that are due, and takes back the jobs whose leases have expired.
pub struct Timers {
    pub(crate) scheduler: Arc<Scheduler>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) wake: Arc<Notify>,
}

impl BackgroundTask for Timers {
    fn name(&self) -> String {
        "read the timers in Redis".into()
    }

    async fn pass(&mut self) -> Result<Duration> {
        let (store, room, claim) = (&self.scheduler.tasks.store, self.scheduler.room(), Claim::fresh());
        let tick = store.tick(&claim, room, self.fleet.lease_term).await?;
        METRICS.lease_expiries.add(tick.expired.len() as u64, &[]);
        tick.claimed.into_iter().for_each(|id| self.scheduler.start(id, None, claim.clone()));
        tick.expired
            .into_iter()
            .for_each(|lease| self.fleet.lose(lease, "its worker stopped renewing the lease"));
        let until_due = tick.next_due.map_or(TICK, |due| due.since(store.now()));
        Ok(until_due.clamp(if room == 0 { MIN_REST_WHEN_FULL } else { MIN_REST }, TICK))
    }

    fn wake(&self) -> Option<Arc<Notify>> {
        Some(self.wake.clone())
    }
}

/// Starts the tasks of the items that this coordinator's own commits have claimed.
pub struct Handoff(pub Arc<Scheduler>, pub mpsc::UnboundedReceiver<Claimed>);

impl BackgroundTask for Handoff {
    fn name(&self) -> String {
        "start tasks".into()
    }

    async fn pass(&mut self) -> Result<Duration> {
        let receive = async {
            while let Some((item, claim)) = self.1.recv().await {
                self.0.start(item.id, Some(item), claim);
            }
        };
        Ok(timeout(Self::DEADLINE / 2, receive).await.map_or(Duration::ZERO, |()| TICK))
    }
}

/// Extends the claims of running tasks. If that fails they lapse, and the tasks' results are fenced off.
pub struct ClaimKeeper(pub Arc<Scheduler>);

impl BackgroundTask for ClaimKeeper {
    fn name(&self) -> String {
        "keep the claims of running tasks".into()
    }

    async fn pass(&mut self) -> Result<Duration> {
        let claims: Vec<_> = lock(&self.0.claims).keys().cloned().collect();
        if !claims.is_empty() {
            self.0.tasks.store.keep_claims(&claims).await?;
        }
        Ok(CLAIM_TERM / 4)
    }

    fn rest_after_failure(&self) -> Duration {
        CLAIM_TERM / 4
    }
}
