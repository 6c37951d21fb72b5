//! Workers' sessions and leases, and a view of the whole fleet.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::connected::{Connected, Order};
use super::{AccountPause, Lease, WorkerBlock, WorkerRecord, WorkerSession};
use crate::background::{Supervisor, TICK};
use crate::error::{Error, Result};
use crate::flow::{Event, JobEvent, Need};
use crate::ids::Time;
use crate::items::Items;
use crate::lock;
use crate::store::{KnownWorker, Store};

/// The workers of all coordinators and what keeps jobs from them, as of a moment ago.
#[derive(Default)]
pub struct FleetSnapshot {
    pub workers: Vec<WorkerRecord>,
    pub paused_queues: Vec<Need>,
    pub pauses: Vec<AccountPause>,
}

pub struct WorkerStatus {
    pub record: WorkerRecord,
    pub seen: Time,
    pub block: Option<WorkerBlock>,
    pub running: u32,
    pub is_gone: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum WorkerChange {
    Drain,
    Resume,
    Revoke,
}

pub struct Fleet {
    store: Arc<Store>,
    pub(super) items: Arc<Items>,
    supervisor: Supervisor,
    pub lease_term: Duration,
    /// Has the dispatcher look at the queues.
    pub wake: Arc<Notify>,
    connected: Mutex<Connected>,
    snapshot: Mutex<Option<(Instant, Arc<FleetSnapshot>)>>,
}

impl Fleet {
    pub fn new(store: Arc<Store>, items: Arc<Items>, supervisor: Supervisor, lease_term: Duration) -> Self {
        Self {
            store,
            items,
            supervisor,
            lease_term,
            wake: Arc::default(),
            connected: Mutex::default(),
            snapshot: Mutex::default(),
        }
    }

    pub(super) fn connected(&self) -> MutexGuard<'_, Connected> {
        lock(&self.connected)
    }

    pub(super) async fn snapshot(&self) -> Result<Arc<FleetSnapshot>> {
        if let Some((_, snapshot)) =
            lock(&self.snapshot).as_ref().filter(|(read, _)| read.elapsed() < TICK / 2)
        {
            return Ok(snapshot.clone());
        }
        let store = &self.store;
        let (workers, paused_queues, pauses) = tokio::try_join!(
            store.live_workers(self.lease_term),
            store.paused_queues(),
            store.account_pauses()
        )?;
        let snapshot = Arc::new(FleetSnapshot { workers, paused_queues, pauses });
        Ok(lock(&self.snapshot).insert((Instant::now(), snapshot)).1.clone())
    }

    pub(super) fn forget_snapshot(&self) {
        *lock(&self.snapshot) = None;
    }

    /// Admits a worker that is running `running`. Whatever else it had leased is queued again at once.
    pub async fn join(
        self: &Arc<Self>,
        record: WorkerRecord,
        identity: Option<&str>,
        running: &[Lease],
    ) -> Result<(WorkerSession, mpsc::UnboundedReceiver<Order>)> {
        let revoked = || Error::Refused("this worker has been revoked".into());
        let (session, leases) = self.store.begin_session(&record, identity).await?.ok_or_else(revoked)?;
        for lease in leases.into_iter().filter(|lease| !running.contains(lease)) {
            self.lose(lease, "its worker came back without it");
        }
        let orders = self.connected().add(session.clone(), record);
        self.renew(&session, running).await.inspect_err(|_| self.leave(&session))?;
        self.forget_snapshot();
        Ok((session, orders))
    }

    pub fn leave(&self, session: &WorkerSession) {
        self.dismiss(&session.worker, &session.token);
    }

    pub fn dismiss(&self, worker: &str, session_token: &str) {
        self.connected().remove(worker, session_token);
    }

    pub fn kill(&self, worker: &str, lease: Lease) {
        self.connected().kill(worker, lease);
    }

    pub fn credit(&self, session: &WorkerSession, jobs: u32) {
        if let Some(worker) = self.connected().get(session) {
            worker.credits = worker.credits.saturating_add(jobs);
        }
        self.wake.notify_one();
    }

    pub async fn renew(&self, session: &WorkerSession, leases: &[Lease]) -> Result<()> {
        let (goes_on, lost) = self.store.renew(session, leases, self.lease_term).await?;
        for lease in lost {
            // If the lease vanished instead of ending, its item has a job to queue again.
            self.store.wake(&[lease.job.item]).await?;
            self.kill(&session.worker, lease);
        }
        goes_on.then_some(()).ok_or(Error::Replaced)
    }

    /// `reason` is why the worker takes no jobs. Empty, it takes them again.
    pub async fn set_paused(&self, session: &WorkerSession, reason: String) -> Result<()> {
        let record = self.connected().get(session).map(|worker| {
            worker.record.paused = reason;
            worker.record.clone()
        });
        self.wake.notify_one();
        Ok(self.store.record_worker(&record.ok_or(Error::Replaced)?).await?)
    }

    /// Counts a job's failure against its worker, which is quarantined if that keeps happening.
    pub(super) async fn blame(&self, lease: &Lease, why: &str) {
        match self.store.strike(lease, why).await {
            Ok(Some(worker)) => tracing::warn!(worker, "a worker that keeps failing is quarantined: {why}"),
            Ok(None) => {}
            Err(error) => {
                tracing::warn!(job = %lease.job, "cannot count a failure against its worker: {error}")
            }
        }
    }

    /// Queues a job again through its worker's fault.
    pub fn lose(self: &Arc<Self>, lease: Lease, why: &'static str) {
        let fleet = self.clone();
        self.supervisor.spawn(async move {
            fleet.blame(&lease, why).await;
            fleet.end_lease(&lease, JobEvent::Lost(why.into())).await;
        });
    }

    /// Does nothing if the job has reported meanwhile. If it fails, the lease expires and the job is queued again.
    pub(super) async fn end_lease(&self, lease: &Lease, event: JobEvent) {
        match self
            .items
            .apply(lease.job.item, Event::Job { number: lease.job.number, event }, &lease.guard())
            .await
        {
            Ok(_) | Err(Error::Fenced) => {}
            Err(error) => tracing::warn!(job = %lease.job, "cannot take a job back yet: {error}"),
        }
    }

    /// Every worker that is remembered, by name.
    pub async fn workers(&self) -> Result<Vec<WorkerStatus>> {
        let mut known = self.store.workers(Time(0)).await?;
        known.sort_by(|a, b| a.record.name.cmp(&b.record.name));
        let status = async |KnownWorker { record, seen, block }| {
            let running = self.store.jobs_running_on(&record.name).await?;
            Ok(WorkerStatus {
                record,
                seen,
                block,
                running,
                is_gone: self.store.now().since(seen) > self.lease_term,
            })
        };
        try_join_all(known.into_iter().map(status)).await
    }

    pub async fn change_worker(&self, name: &str, change: WorkerChange, by: &str) -> Result<()> {
        let block = match change {
            WorkerChange::Drain => Some(WorkerBlock { why: format!("{by} drained it"), ends: None }),
            WorkerChange::Resume => None,
            WorkerChange::Revoke => return self.revoke(name, by).await,
        };
        let unknown = || Error::NotFound("there is no such worker; `gantry workers ls` lists them".into());
        self.store.set_block(name, block).await?.then_some(()).ok_or_else(unknown)
    }

    async fn revoke(&self, name: &str, by: &str) -> Result<()> {
        let unknown = "no worker of that name joined with a join token; any other can be drained";
        for lease in self.store.revoke_worker(name).await?.ok_or_else(|| Error::NotFound(unknown.into()))? {
            self.end_lease(&lease, JobEvent::Lost(format!("{by} revoked its worker"))).await;
        }
        Ok(())
    }
}
