//! Checkouts, each with a started container waiting on it. A container is used once; its checkout comes back.

mod claim;
mod slot;
mod spec;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

pub use claim::{ClaimedSlot, JobSandbox};
use slot::{IdleRevision, SharedCheckout, Slot};
use spec::Key;
pub use spec::PoolSpec;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::threads::{lock, spawn};
use crate::{fault::Failure, sandbox::Sandbox, source::Id};

const MAX_IDLE: Duration = Duration::from_secs(600);
/// Starting a container takes a core for as long as a whole small ticket does. So a used container is
/// replaced only once no job has run for this long, unless a job has recently had to wait for a slot.
const QUIET_PERIOD: Duration = Duration::from_millis(40);
const MAX_DEFERRAL: Duration = Duration::from_millis(400);
const STARVATION_WINDOW: Duration = Duration::from_secs(2);
/// An entry's first jobs wait for a container anyway, so they do not count as starved.
const FIRST_JOBS: usize = 4;
/// How many containers may wait, on even the smallest worker. Each costs memory.
const MIN_WAITING_LIMIT: usize = 24;
/// Entries keep their checkouts, which cost little but disk.
const MAX_ENTRIES: usize = 64;
/// One for a turn and one for its check.
const COLD_CHECKOUTS: usize = 2;

/// What comes back to the pool with a checkout.
enum Leftover {
    /// The slot of a job that ended before it took the container.
    Unused(Slot),
    /// The job's container, if it still exists. Only its shim is running.
    Used(Option<Sandbox>),
}

struct PoolEntry {
    spec: Arc<PoolSpec>,
    /// The oldest first.
    slots: Vec<Slot>,
    /// Checkouts whose containers were given up.
    cold: Vec<SharedCheckout>,
    /// Keeps the repository open between jobs.
    idle: Option<IdleRevision>,
    claimed: usize,
    served: usize,
    used: Instant,
    _expiry: AbortOnDropHandle<()>,
}

impl PoolEntry {
    fn checkouts(&self) -> impl Iterator<Item = &SharedCheckout> {
        self.slots.iter().map(|slot| &slot.checkout).chain(&self.cold)
    }
}

impl Drop for PoolEntry {
    fn drop(&mut self) {
        // Without a runtime the process is ending, and the next start sweeps.
        if tokio::runtime::Handle::try_current().is_ok() {
            self.checkouts().for_each(SharedCheckout::discard);
        }
    }
}

#[derive(Default)]
struct PoolState {
    by_key: HashMap<Key, PoolEntry>,
    /// When a job last had to wait for a slot.
    starved: Option<Instant>,
    closed: bool,
}

pub struct Pool {
    /// How many jobs the worker runs at once.
    jobs: usize,
    state: Mutex<PoolState>,
}

impl Pool {
    pub fn new(jobs: usize) -> Arc<Self> {
        Arc::new(Self { jobs, state: Mutex::default() })
    }

    /// A slot for a job: a ready one if possible, and best of all one that has the job's tree.
    pub async fn claim(self: &Arc<Self>, spec: PoolSpec, tree: Id) -> Result<ClaimedSlot, Failure> {
        let known = lock(&self.state).by_key.get(&spec.key).map(|entry| entry.spec.clone());
        let owner = known.as_deref().unwrap_or(&spec).owner().await?;
        let PoolState { by_key, starved, .. } = &mut *lock(&self.state);
        let entry = by_key.entry(spec.key.clone()).or_insert_with(|| PoolEntry {
            _expiry: spawn(expire(Arc::downgrade(self), spec.key.clone())),
            spec: Arc::new(spec),
            slots: Vec::new(),
            cold: Vec::new(),
            idle: None,
            claimed: 0,
            served: 0,
            used: Instant::now(),
        });
        entry.slots.extend(entry.cold.drain(..).map(|checkout| self.slot(checkout, None, None)));
        let ready = entry.slots.iter().enumerate().filter(|(_, slot)| slot.is_ready());
        let best = ready.max_by_key(|(_, slot)| slot.tree == Some(tree)).map(|(at, _)| at);
        let is_starved = best.is_none() && entry.served >= FIRST_JOBS;
        if is_starved {
            *starved = Some(Instant::now());
            entry.slots.iter().for_each(|slot| slot.wanted.cancel());
        }
        let soonest = || entry.slots.iter().position(|slot| !slot.is_filling());
        let slot = match best.or_else(soonest).or((!entry.slots.is_empty()).then_some(0)) {
            Some(at) => entry.slots.remove(at),
            None => self.slot(entry.spec.new_checkout(owner)?, None, None),
        };
        slot.wanted.cancel();
        (entry.claimed, entry.served, entry.used) = (entry.claimed + 1, entry.served + 1, Instant::now());
        let has_room = entry.slots.len() + entry.claimed < 2 * self.jobs;
        let spare = (has_room && (is_starved || entry.slots.is_empty())).then_some(owner);
        let checkout = slot.checkout.clone();
        Ok(ClaimedSlot { pool: self.clone(), checkout, unused: Some(slot), sandbox: None, idle: None, spare })
    }

    /// Starts a container on the checkout in place of the `used` one, and resets the checkout meanwhile.
    fn slot(
        self: &Arc<Self>,
        checkout: SharedCheckout,
        used: Option<Sandbox>,
        idle: Option<IdleRevision>,
    ) -> Slot {
        let (wanted, tree) = (CancellationToken::new(), idle.as_ref().map(|idle| idle.revision.tree));
        // Locked now, so that this reset cannot come after the next job's layout.
        let reset = idle.zip(checkout.files.clone().try_lock_owned().ok());
        let (pool, is_wanted) = (self.clone(), wanted.clone());
        let SharedCheckout { spec, path, .. } = checkout.clone();
        let is_new = reset.as_ref().is_some_and(|(_, checkout)| checkout.is_empty());
        let sandbox = spawn(async move {
            if let Some(_used) = used {
                is_wanted.run_until_cancelled(pool.wait_for_quiet()).await;
            }
            if let Some((IdleRevision { repository, revision }, mut checkout)) = reset {
                // After a failure, the next job's layout starts afresh.
                let warn = |error| tracing::warn!(%error, "cannot reset a pooled checkout");
                let reset = move || checkout.lay_out(&repository, &revision).unwrap_or_else(warn);
                spec.factory.engine.background.spawn_blocking(reset);
            }
            spec.start(&path).await
        });
        Slot { checkout, sandbox, tree, is_new, wanted }
    }

    async fn wait_for_quiet(&self) {
        let started = Instant::now();
        let is_quiet = |entry: &PoolEntry| entry.claimed == 0 && entry.used.elapsed() >= QUIET_PERIOD;
        let is_time = || {
            let state = lock(&self.state);
            state.starved.is_some_and(|starved| starved.elapsed() < STARVATION_WINDOW)
                || state.by_key.values().all(is_quiet)
        };
        while !is_time() && started.elapsed() < MAX_DEFERRAL {
            sleep(QUIET_PERIOD / 2).await;
        }
    }

    /// Returns a checkout to the pool, or discards it if its entry has been evicted.
    fn put_back(self: &Arc<Self>, checkout: SharedCheckout, idle: Option<IdleRevision>, left: Leftover) {
        let PoolState { by_key, closed, .. } = &mut *lock(&self.state);
        let is_current = |entry: &&mut PoolEntry| !*closed && Arc::ptr_eq(&entry.spec, &checkout.spec);
        let Some(entry) = by_key.get_mut(&checkout.spec.key).filter(is_current) else {
            return checkout.discard();
        };
        entry.idle = idle.clone().or(entry.idle.take());
        entry.slots.push(match left {
            Leftover::Unused(slot) => slot,
            Leftover::Used(used) => self.slot(checkout, used, idle),
        });
        let most = (3 * self.jobs).max(MIN_WAITING_LIMIT);
        if by_key.values().map(|entry| entry.slots.len()).sum::<usize>() > most {
            drop_oldest_containers(by_key);
        }
        if by_key.len() > MAX_ENTRIES {
            evict_oldest(by_key);
        }
    }

    fn release(&self, spec: &Arc<PoolSpec>) {
        let mut state = lock(&self.state);
        if let Some(entry) = state.by_key.get_mut(&spec.key).filter(|entry| Arc::ptr_eq(&entry.spec, spec)) {
            (entry.claimed, entry.used) = (entry.claimed - 1, Instant::now());
        }
    }

    /// Gives up the entry that has gone unused for longest, and tells whether there was one.
    pub fn evict(&self) -> bool {
        evict_oldest(&mut lock(&self.state).by_key)
    }

    fn forget(&self, key: &Key) {
        lock(&self.state).by_key.remove(key);
    }

    pub fn close(&self) {
        *lock(&self.state) = PoolState { closed: true, ..PoolState::default() };
    }

    /// The disk space of the waiting checkouts.
    pub fn bytes(&self) -> u64 {
        let state = lock(&self.state);
        let bytes = |entry: &PoolEntry| {
            let one = entry.checkouts().find_map(|checkout| checkout.files.try_lock().ok());
            one.map_or(0, |checkout| checkout.bytes() * entry.checkouts().count() as u64)
        };
        state.by_key.values().map(bytes).sum()
    }
}

/// Gives up the containers of the entry that has waited longest, and keeps some of its checkouts.
fn drop_oldest_containers(by_key: &mut HashMap<Key, PoolEntry>) {
    let warm = by_key.values_mut().filter(|entry| !entry.slots.is_empty());
    let Some(entry) = warm.min_by_key(|entry| entry.used) else { return };
    entry.cold.extend(entry.slots.drain(..).map(|slot| slot.checkout));
    entry.cold.drain(COLD_CHECKOUTS.min(entry.cold.len())..).for_each(|checkout| checkout.discard());
    entry.served = 0;
}

fn evict_oldest(by_key: &mut HashMap<Key, PoolEntry>) -> bool {
    let idle = by_key.values().filter(|entry| entry.claimed == 0 || entry.checkouts().next().is_some());
    let oldest = idle.min_by_key(|entry| entry.used).map(|entry| entry.spec.key.clone());
    oldest.and_then(|key| by_key.remove(&key)).is_some()
}

async fn expire(pool: Weak<Pool>, key: Key) {
    let mut deadline = Instant::now() + MAX_IDLE;
    loop {
        sleep_until(deadline).await;
        let Some(pool) = pool.upgrade() else { return };
        let last_used = |entry: &PoolEntry| if entry.claimed > 0 { Instant::now() } else { entry.used };
        let Some(used) = lock(&pool.state).by_key.get(&key).map(last_used) else { return };
        deadline = used + MAX_IDLE;
        if deadline <= Instant::now() {
            return pool.forget(&key);
        }
    }
}
