//! Checkouts, each with a started container waiting on it. A container is used once; its checkout comes back.

mod claim;
mod place;
mod slot;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

pub use claim::Claim;
use place::Key;
pub use place::{Place, Yard};
use slot::{Folder, Rest, Slot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{disk, fault::Failure, sandbox::Sandbox, source::Id, threads::lock};

const IDLE_LIFE: Duration = Duration::from_secs(600);
/// Starting a container takes a core for as long as a whole small ticket does. So unless jobs have had
/// to wait lately, upkeep holds back for a lull, up to a limit.
const LULL: Duration = Duration::from_millis(40);
const MAX_HOLD_BACK: Duration = Duration::from_millis(400);
const LATELY: Duration = Duration::from_secs(2);
/// A place's first jobs wait whatever the demand is.
const FIRST_JOBS: usize = 4;
/// Containers that may wait, on even the smallest worker. Each costs memory.
const LEAST_WAITING: usize = 24;
/// Places that keep their checkouts, which cost little but disk.
const MAX_PLACES: usize = 64;
/// One for a turn and one for its check.
const COLD_CHECKOUTS: usize = 2;

struct Shelf {
    place: Arc<Place>,
    /// The oldest first.
    slots: Vec<Slot>,
    /// Checkouts whose containers were given up.
    cold: Vec<Folder>,
    /// Keeps the repository open between jobs.
    rest: Option<Rest>,
    claimed: usize,
    served: usize,
    used: Instant,
    _expiry: AbortOnDropHandle<()>,
}

impl Shelf {
    fn folders(&self) -> impl Iterator<Item = &Folder> {
        self.slots.iter().map(|slot| &slot.folder).chain(&self.cold)
    }
}

#[derive(Default)]
struct Shelves {
    by_key: HashMap<Key, Shelf>,
    /// When a job last had to wait for a slot.
    starved: Option<Instant>,
    closed: bool,
}

pub struct Pool {
    pub yard: Yard,
    shelves: Mutex<Shelves>,
}

impl Pool {
    pub fn new(yard: Yard) -> Arc<Self> {
        Arc::new(Self { yard, shelves: Mutex::default() })
    }

    /// A slot for a job: a ready one if possible, and best of all one that has the job's tree.
    pub async fn claim(self: &Arc<Self>, place: Place, tree: Id) -> Result<Claim, Failure> {
        let owner = {
            let known = lock(&self.shelves).by_key.get(&place.key).map(|shelf| shelf.place.clone());
            known.as_deref().unwrap_or(&place).owner(&self.yard).await?
        };
        let Shelves { by_key, starved, .. } = &mut *lock(&self.shelves);
        let shelf = by_key.entry(place.key.clone()).or_insert_with(|| {
            let _expiry =
                AbortOnDropHandle::new(tokio::spawn(expire(Arc::downgrade(self), place.key.clone())));
            let (place, used) = (Arc::new(place), Instant::now());
            Shelf {
                place,
                slots: Vec::new(),
                cold: Vec::new(),
                rest: None,
                claimed: 0,
                served: 0,
                used,
                _expiry,
            }
        });
        shelf.slots.extend(shelf.cold.drain(..).map(|folder| self.slot(&shelf.place, folder, None, None)));
        let ready = shelf.slots.iter().enumerate().filter(|(_, slot)| slot.is_ready());
        let best = ready.max_by_key(|(_, slot)| slot.tree == Some(tree)).map(|(at, _)| at);
        let is_starved = best.is_none() && shelf.served >= FIRST_JOBS;
        if is_starved {
            *starved = Some(Instant::now());
            shelf.slots.iter().for_each(|slot| slot.wanted.cancel());
        }
        let soonest = || shelf.slots.iter().position(|slot| !slot.is_filling());
        let slot = match best.or_else(soonest).or((!shelf.slots.is_empty()).then_some(0)) {
            Some(at) => shelf.slots.remove(at),
            None => {
                self.slot(&shelf.place, Folder::new(shelf.place.new_checkout(&self.yard, owner)?), None, None)
            }
        };
        slot.wanted.cancel();
        (shelf.claimed, shelf.served, shelf.used) = (shelf.claimed + 1, shelf.served + 1, Instant::now());
        let has_room = shelf.slots.len() + shelf.claimed < 2 * self.yard.settings.slots.get() as usize;
        let spare = (has_room && (is_starved || shelf.slots.is_empty())).then_some(owner);
        Ok(Claim::new(self.clone(), shelf.place.clone(), slot, spare))
    }

    /// Starts a container on the folder in place of the `used` one, and resets the checkout meanwhile.
    fn slot(
        self: &Arc<Self>,
        place: &Arc<Place>,
        folder: Folder,
        used: Option<Sandbox>,
        rest: Option<Rest>,
    ) -> Slot {
        let (wanted, tree) = (CancellationToken::new(), rest.as_ref().map(|rest| rest.revision.tree));
        // Locked now, so that this reset cannot come after the next job's layout.
        let reset = rest.zip(folder.checkout.clone().try_lock_owned().ok());
        let (pool, place, path, is_wanted) =
            (self.clone(), place.clone(), folder.path.clone(), wanted.clone());
        let is_new = reset.as_ref().is_some_and(|(_, checkout)| checkout.is_empty());
        let sandbox = AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some(_used) = used {
                is_wanted.run_until_cancelled(pool.lull()).await;
            }
            if let Some((Rest { repository, revision }, mut checkout)) = reset {
                // If this fails, the next job's layout starts afresh.
                pool.yard.engine.chores.spawn_blocking(move || checkout.lay_out(&repository, &revision));
            }
            place.start(&pool.yard, &path).await
        }));
        Slot { folder, sandbox, tree, is_new, wanted }
    }

    async fn lull(&self) {
        let started = Instant::now();
        let is_time = || {
            let shelves = lock(&self.shelves);
            shelves.starved.is_some_and(|starved| starved.elapsed() < LATELY)
                || shelves.by_key.values().all(|shelf| shelf.claimed == 0 && shelf.used.elapsed() >= LULL)
        };
        while !is_time() && started.elapsed() < MAX_HOLD_BACK {
            sleep(LULL / 2).await;
        }
    }

    /// Shelves the slot that `make` returns, unless the place is no longer kept.
    fn shelve(
        &self,
        place: &Arc<Place>,
        folder: Folder,
        rest: Option<Rest>,
        make: impl FnOnce(Folder, Option<Rest>) -> Slot,
    ) {
        let Shelves { by_key, closed, .. } = &mut *lock(&self.shelves);
        match by_key.get_mut(&place.key).filter(|shelf| !*closed && Arc::ptr_eq(&shelf.place, place)) {
            Some(shelf) => {
                shelf.rest = rest.clone().or(shelf.rest.take());
                shelf.slots.push(make(folder, rest));
            }
            None => return self.discard(folder),
        }
        let most = (3 * self.yard.settings.slots.get() as usize).max(LEAST_WAITING);
        if by_key.values().map(|shelf| shelf.slots.len()).sum::<usize>() > most {
            self.cool(by_key);
        }
        if by_key.len() > MAX_PLACES {
            self.evict_from(by_key);
        }
    }

    /// Gives up the containers that have waited longest.
    fn cool(&self, by_key: &mut HashMap<Key, Shelf>) {
        let warm = by_key.values_mut().filter(|shelf| !shelf.slots.is_empty());
        let Some(shelf) = warm.min_by_key(|shelf| shelf.used) else { return };
        shelf.cold.extend(shelf.slots.drain(..).map(|slot| slot.folder));
        shelf.cold.drain(COLD_CHECKOUTS.min(shelf.cold.len())..).for_each(|folder| self.discard(folder));
        shelf.served = 0;
    }

    fn release(&self, place: &Arc<Place>) {
        let mut shelves = lock(&self.shelves);
        if let Some(shelf) =
            shelves.by_key.get_mut(&place.key).filter(|shelf| Arc::ptr_eq(&shelf.place, place))
        {
            (shelf.claimed, shelf.used) = (shelf.claimed - 1, Instant::now());
        }
    }

    /// Gives up the place that has gone unused for longest, and tells whether there was one.
    pub fn evict(&self) -> bool {
        self.evict_from(&mut lock(&self.shelves).by_key)
    }

    fn evict_from(&self, by_key: &mut HashMap<Key, Shelf>) -> bool {
        let idle = by_key.values().filter(|shelf| shelf.claimed == 0 || shelf.folders().next().is_some());
        let Some(oldest) = idle.min_by_key(|shelf| shelf.used) else { return false };
        let key = oldest.place.key.clone();
        self.clear(by_key.remove(&key));
        true
    }

    fn forget(&self, key: &Key) {
        self.clear(lock(&self.shelves).by_key.remove(key));
    }

    pub fn close(&self) {
        let mut shelves = lock(&self.shelves);
        shelves.closed = true;
        self.clear(shelves.by_key.drain().map(|(_, shelf)| shelf));
    }

    fn clear(&self, shelves: impl IntoIterator<Item = Shelf>) {
        for shelf in shelves {
            shelf.folders().for_each(|folder| self.discard(folder.clone()));
        }
    }

    /// No job's process may be left in it.
    fn discard(&self, folder: Folder) {
        self.yard.engine.chores.spawn_blocking(move || disk::discard(folder.checkout.blocking_lock().path()));
    }

    /// The disk space of the waiting checkouts.
    pub fn bytes(&self) -> u64 {
        let shelves = lock(&self.shelves);
        let bytes = |shelf: &Shelf| {
            let one = shelf.folders().find_map(|folder| folder.checkout.try_lock().ok());
            one.map_or(0, |checkout| checkout.bytes() * shelf.folders().count() as u64)
        };
        shelves.by_key.values().map(bytes).sum()
    }
}

async fn expire(pool: Weak<Pool>, key: Key) {
    let mut deadline = Instant::now() + IDLE_LIFE;
    loop {
        sleep_until(deadline).await;
        let Some(pool) = pool.upgrade() else { return };
        let last_used = |shelf: &Shelf| if shelf.claimed > 0 { Instant::now() } else { shelf.used };
        let Some(used) = lock(&pool.shelves).by_key.get(&key).map(last_used) else { return };
        deadline = used + IDLE_LIFE;
        if deadline <= Instant::now() {
            return pool.forget(&key);
        }
    }
}
