//! The workers that are connected to this coordinator, and which of them gets a job.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::{AccountPause, Lease, WorkerRecord, WorkerSession};
use crate::flow::{Item, Need};
use crate::store::Queued;

/// How many repositories a worker is taken to have warm.
const WARM: usize = 4;

pub enum Order {
    Run { item: Arc<Item>, lease: Lease },
    Kill(Lease),
}

pub(super) struct ConnectedWorker {
    session: WorkerSession,
    pub record: WorkerRecord,
    pub credits: u32,
    /// Hashes of repositories' names, the latest first. Each grant compares them for every free worker.
    warm: [u64; WARM],
    pub orders: mpsc::UnboundedSender<Order>,
}

/// By name.
#[derive(Default)]
pub(super) struct Connected(HashMap<String, ConnectedWorker>);

impl ConnectedWorker {
    fn is_free(&self) -> bool {
        self.credits > 0 && self.record.paused.is_empty() && !self.session.is_blocked
    }
}

impl Connected {
    pub fn add(&mut self, session: WorkerSession, record: WorkerRecord) -> mpsc::UnboundedReceiver<Order> {
        let (orders, received) = mpsc::unbounded_channel();
        self.0.insert(
            session.worker.clone(),
            ConnectedWorker { session, record, credits: 0, warm: [0; WARM], orders },
        );
        received
    }

    pub fn get(&mut self, session: &WorkerSession) -> Option<&mut ConnectedWorker> {
        self.0.get_mut(&session.worker).filter(|worker| worker.session == *session)
    }

    /// A worker that has just gone learns of it from its next renewal.
    pub fn kill(&self, worker: &str, lease: Lease) {
        self.0.get(worker).map(|worker| worker.orders.send(Order::Kill(lease)));
    }

    pub fn remove(&mut self, worker: &str, session_token: &str) {
        if self.0.get(worker).is_some_and(|worker| worker.session.token == session_token) {
            self.0.remove(worker);
        }
    }

    /// Spends a credit of a worker that fits, and of a warm one if there is one.
    pub fn choose(
        &mut self,
        needs: &[Need],
        pauses: &[AccountPause],
        repository: &str,
    ) -> Option<WorkerSession> {
        let repository = self.0.hasher().hash_one(repository);
        let free =
            self.0.values_mut().filter(|worker| worker.is_free() && worker.record.can_run(needs, pauses));
        let chosen = free.max_by_key(|worker| (worker.warm.contains(&repository), worker.credits))?;
        chosen.credits -= 1;
        let place = chosen.warm.iter().position(|warm| *warm == repository).unwrap_or(WARM - 1);
        chosen.warm[..=place].rotate_right(1);
        chosen.warm[0] = repository;
        Some(chosen.session.clone())
    }

    /// Keeps up to `limit` jobs that the free workers could take, without counting any credit twice.
    pub fn takeable(&self, queued: Vec<Queued>, pauses: &[AccountPause], limit: usize) -> Vec<Queued> {
        let mut free: Vec<_> =
            self.0.values().filter(|it| it.is_free()).map(|it| (&it.record, it.credits)).collect();
        let take = |job: &Queued| {
            let taker =
                free.iter_mut().find(|(record, credits)| *credits > 0 && record.can_run(&job.needs, pauses));
            taker.map(|(_, credits)| *credits -= 1).is_some()
        };
        queued.into_iter().filter(take).take(limit).collect()
    }

    pub fn free_credits(&self) -> usize {
        self.0.values().filter(|worker| worker.is_free()).map(|worker| worker.credits as usize).sum()
    }
}
