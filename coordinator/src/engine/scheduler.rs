//! Runs each item's due tasks under a claim. Picking up after a dead coordinator is the same path.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use gantry_proto::trace;
use opentelemetry::trace::FutureExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::metrics::METRICS;
use super::{Engine, Error, Result, Tidings};
use crate::flow::{Event, Item, JobEvent, PhaseTask, Task};
use crate::ids::ItemId;
use crate::lock;
use crate::store::{CLAIM_TERM, Claim, Guard, Lease, Signal, complain};

/// The longest that a lost signal can delay anything.
pub(super) const TICK: Duration = Duration::from_secs(1);

/// Past this many running tasks, due items are left for later or for another coordinator. A task that has run for
/// a whole tick is waiting on some remote, and counts only towards the second limit.
const MAX_TASKS: usize = 256;
const MAX_WAITING_TASKS: usize = 16_384;

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub struct Scheduler {
    /// Each with when it was made.
    claims: Mutex<HashMap<(ItemId, Claim), Instant>>,
    nudge: Notify,
}

impl Scheduler {
    fn room(&self) -> usize {
        let (claims, now) = (lock(&self.claims), Instant::now());
        let busy = claims.values().filter(|made| now - **made < TICK).count();
        MAX_TASKS.saturating_sub(busy).min(MAX_WAITING_TASKS.saturating_sub(claims.len()))
    }
}

impl Engine {
    pub(super) async fn tick(self: Arc<Self>) {
        let mut failing = false;
        loop {
            let room = self.scheduler.room();
            let claim = Claim::fresh();
            let mut pause = TICK;
            match self.store.tick(&claim, room, self.settings.lease.0).await {
                Ok(tick) => {
                    failing = false;
                    METRICS.lease_expiries.add(tick.expired.len() as u64, &[]);
                    tick.claimed.into_iter().for_each(|id| self.run_tasks(id, None, claim.clone()));
                    tick.expired
                        .into_iter()
                        .for_each(|lease| self.lose(lease, "its worker stopped renewing the lease"));
                    let until_due = tick.next_due.map_or(TICK, |due| due.since(self.store.now()));
                    pause = until_due.clamp(Duration::from_millis(if room == 0 { 25 } else { 5 }), TICK);
                }
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!("Redis is unavailable: {error:#}")
                }
                Err(_) => {}
            }
            let _ = timeout(pause, self.scheduler.nudge.notified()).await;
        }
    }

    pub(super) async fn keep_claims(self: Arc<Self>) {
        loop {
            sleep(CLAIM_TERM / 4).await;
            let claims: Vec<_> = lock(&self.scheduler.claims).keys().cloned().collect();
            if !claims.is_empty() {
                // If this fails the claims lapse, and their tasks' results are fenced off.
                let _ = self.store.keep_claims(&claims).await;
            }
        }
    }

    pub(super) async fn remove_unused_mirrors(self: Arc<Self>) {
        loop {
            let engine = self.clone();
            let removed =
                tokio::task::spawn_blocking(move || engine.repositories.mirrors.remove_unused()).await;
            if let Ok(Err(error)) = removed {
                tracing::warn!("cannot remove unused mirrors: {error:#}");
            }
            sleep(DAY).await;
        }
    }

    pub(super) async fn listen(self: Arc<Self>) {
        loop {
            if let Ok(signals) = self.store.signals().await {
                self.fleet.nudge();
                let mut signals = std::pin::pin!(signals);
                while let Some(signal) = signals.next().await {
                    match signal {
                        Signal::Work => self.fleet.nudge(),
                        Signal::Due => self.scheduler.nudge.notify_one(),
                        Signal::Log(id) => self.watchers.tell(id, Tidings::Changed),
                        Signal::Progress(id, text) => self.watchers.tell(id, Tidings::Progress(text)),
                        Signal::Kill { lease, worker } => self.fleet.kill(&worker, lease),
                        Signal::Dismiss { session, worker } => self.fleet.dismiss(&worker, &session),
                    }
                }
            }
            sleep(TICK / 4).await;
        }
    }

    /// Queues a leased job again, unless it has reported meanwhile.
    pub fn give_up(self: &Arc<Self>, lease: Lease, why: impl Into<String>) {
        let event = Event::Job { number: lease.job.number, event: JobEvent::Lost(why.into()) };
        let engine = self.clone();
        self.spawn(async move {
            if let Err(Error::Unavailable(error)) = engine.apply(lease.job.item, event, &lease.guard()).await
            {
                tracing::warn!(job = %lease.job, "cannot queue a lost job again yet: {error:#}");
            }
        });
    }

    /// Runs the tasks of an item that a commit of ours has just claimed.
    pub(super) fn drive(self: &Arc<Self>, item: Arc<Item>, claim: Claim) {
        self.run_tasks(item.id, Some(item), claim);
    }

    fn run_tasks(self: &Arc<Self>, id: ItemId, committed: Option<Arc<Item>>, claim: Claim) {
        let held = Held::new(self.clone(), id, claim);
        self.spawn(async move {
            match held.engine.until_nothing_is_due(id, committed, &held.claim.1).await {
                Ok(()) | Err(Error::Fenced) => {}
                Err(error) => complain(
                    &format!("gantry:item:{id}"),
                    &anyhow::anyhow!("a task will be tried again: {error}"),
                ),
            }
        });
    }

    async fn until_nothing_is_due(
        self: &Arc<Self>,
        id: ItemId,
        committed: Option<Arc<Item>>,
        claim: &Claim,
    ) -> Result<()> {
        // An item that came from the timers may have been dropped halfway through any task.
        let from_timers = committed.is_none();
        let mut woken = from_timers;
        let mut item = match committed {
            Some(item) => item,
            None => match self.store.load(id).await? {
                Some(stored) => stored.item,
                None => return Ok(self.store.forget(id, None).await?),
            },
        };
        loop {
            let span = |name| trace::span(name, &trace::parent(&item.request.traceparent), []);
            let event = match item.task(self.store.now(), std::mem::take(&mut woken)) {
                None => Event::Nothing,
                // Looking at a pull request frees its place among the open ones, and neither spends nor pushes.
                Some(Task::Phase(task)) if task != PhaseTask::Observe && !self.focus.has(id) => return Ok(()),
                Some(Task::Abandon) => match Box::pin(self.abandon(&item, claim)).await? {
                    (next, true) => {
                        item = next;
                        continue;
                    }
                    (_, false) => return Ok(()),
                },
                Some(Task::Announce) => Event::Announced(
                    Box::pin(self.announce(&item, from_timers)).with_context(span("announce")).await,
                ),
                Some(Task::Expire) => return Box::pin(self.expire(&item)).await,
                Some(Task::Phase(task)) => Event::Task {
                    epoch: item.epoch,
                    result: self.run_task(task, &item).with_context(span(task.name())).await,
                },
            };
            let (next, claimed) = self.advance(id, event, &Guard::Claim, claim).await?;
            if !claimed {
                return Ok(());
            }
            item = next;
        }
    }
}

/// Keeps a claim alive for as long as it exists, so a task that panics lets go too.
struct Held {
    engine: Arc<Engine>,
    claim: (ItemId, Claim),
}

impl Held {
    fn new(engine: Arc<Engine>, id: ItemId, claim: Claim) -> Self {
        lock(&engine.scheduler.claims).insert((id, claim.clone()), Instant::now());
        Self { engine, claim: (id, claim) }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        lock(&self.engine.scheduler.claims).remove(&self.claim);
    }
}
