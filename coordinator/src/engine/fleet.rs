//! The workers that are connected to this coordinator, and the pushing of jobs against their credits.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout};

use super::focus::Focus;
use super::scheduler::TICK;
use super::{Engine, Error, Result};
use crate::flow::{Event, Granted, Item, JobEvent, Need};
use crate::ids;
use crate::lock;
pub use crate::store::Session;
use crate::store::{AccountPause, Guard, Lease, Queued, Unreadable, WorkerRecord, complain};

/// Jobs granted side by side, which lets Redis make them durable in one write.
const BATCH: usize = 256;

/// How far into each queue a coordinator that takes only some items looks for them.
const FOCUSED_DEPTH: usize = 10_000;

/// How many repositories a worker is taken to have warm.
const WARM: usize = 4;

pub enum Order {
    Run { item: Arc<Item>, lease: Lease },
    Kill(Lease),
}

struct Attendee {
    session: Session,
    record: WorkerRecord,
    credits: u32,
    /// Hashes of repositories' names, the latest first. Each grant compares them for every free worker.
    warm: [u64; WARM],
    orders: mpsc::UnboundedSender<Order>,
}

/// The whole fleet and its holds, as of a moment ago.
pub struct Outlook {
    pub workers: Vec<WorkerRecord>,
    pub holds: Vec<Need>,
    pub pauses: Vec<AccountPause>,
}

#[derive(Default)]
pub struct Fleet {
    attendees: Mutex<HashMap<String, Attendee>>,
    nudge: Notify,
    outlook: Mutex<Option<(Instant, Arc<Outlook>)>>,
}

impl Fleet {
    pub(super) fn nudge(&self) {
        self.nudge.notify_one();
    }

    fn with<T>(&self, session: &Session, act: impl FnOnce(&mut Attendee) -> T) -> Option<T> {
        lock(&self.attendees)
            .get_mut(&session.worker)
            .filter(|attendee| attendee.session == *session)
            .map(act)
    }

    pub fn credit(&self, session: &Session, jobs: u32) {
        self.with(session, |attendee| attendee.credits = attendee.credits.saturating_add(jobs));
        self.nudge();
    }

    pub(super) fn kill(&self, worker: &str, lease: Lease) {
        if let Some(attendee) = lock(&self.attendees).get(worker) {
            let _ = attendee.orders.send(Order::Kill(lease));
        }
    }

    pub fn leave(&self, session: &Session) {
        self.dismiss(&session.worker, &session.token);
    }

    pub(super) fn dismiss(&self, worker: &str, session: &str) {
        let mut attendees = lock(&self.attendees);
        if attendees.get(worker).is_some_and(|attendee| attendee.session.token == session) {
            attendees.remove(worker);
        }
    }

    /// Spends a credit of a worker that fits, and of a warm one if there is one.
    fn choose(&self, needs: &[Need], pauses: &[AccountPause], repository: &str) -> Option<Session> {
        let mut attendees = lock(&self.attendees);
        let repository = attendees.hasher().hash_one(repository);
        let free = attendees
            .values_mut()
            .filter(|attendee| attendee.is_free() && attendee.record.can_run(needs, pauses));
        let chosen = free.max_by_key(|attendee| (attendee.warm.contains(&repository), attendee.credits))?;
        chosen.credits -= 1;
        let place = chosen.warm.iter().position(|warm| *warm == repository).unwrap_or(WARM - 1);
        chosen.warm[..=place].rotate_right(1);
        chosen.warm[0] = repository;
        Some(chosen.session.clone())
    }

    /// Keeps those jobs that the free workers could take, without counting any credit twice.
    fn takeable(&self, queued: Vec<Queued>, pauses: &[AccountPause]) -> Vec<Queued> {
        let attendees = lock(&self.attendees);
        let mut free: Vec<_> =
            attendees.values().filter(|it| it.is_free()).map(|it| (&it.record, it.credits)).collect();
        let take = |job: &Queued| {
            let taker =
                free.iter_mut().find(|(record, credits)| *credits > 0 && record.can_run(&job.needs, pauses));
            taker.map(|(_, credits)| *credits -= 1).is_some()
        };
        queued.into_iter().filter(take).take(BATCH).collect()
    }

    fn free_credits(&self) -> usize {
        lock(&self.attendees)
            .values()
            .filter(|attendee| attendee.is_free())
            .map(|attendee| attendee.credits as usize)
            .sum()
    }

    pub(super) fn forget_outlook(&self) {
        *lock(&self.outlook) = None;
    }
}

impl Attendee {
    fn is_free(&self) -> bool {
        self.credits > 0 && self.record.paused.is_empty() && !self.session.is_barred
    }
}

impl Engine {
    pub(super) async fn outlook(&self) -> Result<Arc<Outlook>> {
        if let Some((_, outlook)) =
            lock(&self.fleet.outlook).as_ref().filter(|(read, _)| read.elapsed() < TICK / 2)
        {
            return Ok(outlook.clone());
        }
        let (store, lease) = (&self.store, self.settings.lease.0);
        let (workers, holds, pauses) =
            tokio::try_join!(store.live_workers(lease), store.holds(), store.account_pauses())?;
        let outlook = Arc::new(Outlook { workers, holds, pauses });
        Ok(lock(&self.fleet.outlook).insert((Instant::now(), outlook)).1.clone())
    }

    /// Admits a worker that is running `running`. Whatever else it held is queued again at once.
    pub async fn join(
        self: &Arc<Self>,
        record: WorkerRecord,
        identity: Option<&str>,
        running: &[Lease],
    ) -> Result<(Session, mpsc::UnboundedReceiver<Order>)> {
        let revoked = || Error::Refused("this worker has been revoked".into());
        let (session, held) = self.store.begin_session(&record, identity).await?.ok_or_else(revoked)?;
        for lease in held.into_iter().filter(|lease| !running.contains(lease)) {
            self.lose(lease, "its worker came back without it");
        }
        let (orders, received) = mpsc::unbounded_channel();
        let attendee = Attendee { session: session.clone(), record, credits: 0, warm: [0; WARM], orders };
        lock(&self.fleet.attendees).insert(session.worker.clone(), attendee);
        self.renew(&session, running).await.inspect_err(|_| self.fleet.leave(&session))?;
        self.fleet.forget_outlook();
        Ok((session, received))
    }

    pub async fn renew(&self, session: &Session, leases: &[Lease]) -> Result<()> {
        let (goes_on, lost) = self.store.renew(session, leases, self.settings.lease.0).await?;
        for lease in lost {
            // If the lease vanished instead of ending, its item has a job to queue again.
            self.store.wake(&[lease.job.item]).await?;
            self.fleet.kill(&session.worker, lease);
        }
        goes_on.then_some(()).ok_or(Error::Replaced)
    }

    /// Counts a job's failure against its worker, which is quarantined if that keeps happening.
    pub async fn blame(&self, lease: &Lease, why: &str) {
        if let Ok(Some(worker)) = self.store.strike(lease, why).await {
            tracing::warn!(worker, "a worker that keeps failing is quarantined: {why}");
        }
    }

    /// Queues a job again through its worker's fault.
    pub(super) fn lose(self: &Arc<Self>, lease: Lease, why: &'static str) {
        let engine = self.clone();
        self.spawn(async move {
            engine.blame(&lease, why).await;
            engine.give_up(lease, why);
        });
    }

    pub async fn set_standing(&self, session: &Session, paused: String) -> Result<()> {
        let record = self.fleet.with(session, |attendee| {
            attendee.record.paused = paused;
            attendee.record.clone()
        });
        self.fleet.nudge();
        Ok(self.store.record_worker(&record.ok_or(Error::Replaced)?).await?)
    }

    pub(super) async fn dispatch(self: Arc<Self>) {
        loop {
            let granted = self.grant_batch().await;
            if !granted
                .inspect_err(|error| {
                    complain("gantry:queues", &anyhow::anyhow!("cannot grant jobs: {error}"))
                })
                .unwrap_or(false)
            {
                let _ = timeout(TICK, self.fleet.nudge.notified()).await;
            }
        }
    }

    /// Says whether there may be more to grant.
    async fn grant_batch(self: &Arc<Self>) -> Result<bool> {
        let credits = self.fleet.free_credits().min(BATCH);
        if credits == 0 {
            return Ok(false);
        }
        let depth = if matches!(self.focus, Focus::Everything) { credits } else { FOCUSED_DEPTH };
        let (mut queued, pauses) = self.store.peek(depth).await?;
        queued.retain(|queued| self.focus.has(queued.job.item));
        let batch = self.fleet.takeable(queued, &pauses);
        let outcomes = join_all(batch.iter().map(|queued| self.grant(queued, &pauses))).await;
        Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.contains(&true))
    }

    /// Says whether the job has left its queue, by our hand or another coordinator's.
    async fn grant(self: &Arc<Self>, queued: &Queued, pauses: &[AccountPause]) -> Result<bool> {
        let job = queued.job;
        let item = match self.item_with_job(job).await {
            Err(Error::Fenced) => return Ok(self.store.discard(queued).await.map(|()| true)?),
            Err(Error::Unavailable(error)) if error.is::<Unreadable>() => {
                complain(&format!("gantry:item:{}", job.item), &error);
                return Ok(self.store.set_aside(queued).await?);
            }
            found => found?.0,
        };
        let Some(session) = self.fleet.choose(&queued.needs, pauses, &item.request.repository) else {
            return Ok(false);
        };
        let lease = Lease { job, token: ids::token() };
        let grant = Granted { worker: session.worker.clone(), seal: ids::token()[..12].to_owned() };
        let guard = Guard::Grant {
            job,
            token: lease.token.clone(),
            worker: session.worker.clone(),
            session: session.token.clone(),
            term: self.settings.lease.0.as_millis() as u64,
        };
        match self
            .apply(job.item, Event::Job { number: job.number, event: JobEvent::Granted(grant) }, &guard)
            .await
        {
            Ok(item) => {
                // If the worker has just gone, its next Hello or the lease's end brings the job back.
                self.fleet
                    .with(&session, |attendee| attendee.orders.send(Order::Run { item, lease }).is_ok());
            }
            Err(Error::Replaced) => self.fleet.leave(&session),
            Err(error) => {
                self.fleet.with(&session, |attendee| attendee.credits += 1);
                return if matches!(error, Error::Fenced) { Ok(true) } else { Err(error) };
            }
        }
        Ok(true)
    }
}
