//! Loads items, steps them and commits them. It knows no git and no forge.

mod focus;
mod watchers;

use std::sync::Arc;

use gantry_proto::trace;
use opentelemetry::KeyValue;
use tokio::sync::mpsc;

pub use focus::Focus;
pub use watchers::{Watch, Watchers};

use crate::error::{Error, Result};
use crate::flow::{
    self, Entry, Event, Item, Job, NewItem, Recorded, Rejected, Resolution, Slot, Start, State,
};
use crate::ids::{ItemId, JobId, Malformed, Time};
use crate::metrics::METRICS;
use crate::pull::PullNumber;
use crate::stats::Counts;
use crate::store::{Claim, Committed, Guard, Store, Stored};
use crate::ticket::TicketRef;

/// An item with a task that is due, and the claim under which to run it.
pub type Claimed = (Arc<Item>, Claim);

pub struct Items {
    store: Arc<Store>,
    focus: Arc<Focus>,
    watchers: Arc<Watchers>,
    max_open_proposals: u32,
    claimed: mpsc::UnboundedSender<Claimed>,
}

/// What makes a new item the only one of its kind.
#[derive(Default)]
pub struct Uniqueness {
    pub idempotency_key: Option<String>,
    /// The key under which only one item is open at a time.
    pub key: Option<String>,
    /// That key's latest item, which is finished or has expired.
    pub after: Option<ItemId>,
}

pub enum Latest {
    Open(Arc<Item>),
    /// A new item may follow. With it, the finished one, if that is still stored.
    Free(Uniqueness, Option<Arc<Item>>),
}

impl Items {
    /// Each item that a commit here claims comes out of the receiver.
    pub fn new(
        store: Arc<Store>,
        focus: Arc<Focus>,
        watchers: Arc<Watchers>,
        max_open_proposals: u32,
    ) -> (Self, mpsc::UnboundedReceiver<Claimed>) {
        let (claimed, receiver) = mpsc::unbounded_channel();
        (Self { store, focus, watchers, max_open_proposals, claimed }, receiver)
    }

    pub fn now(&self) -> Time {
        self.store.now()
    }

    pub async fn find(&self, id: ItemId) -> Result<Option<Arc<Item>>> {
        Ok(self.store.load(id).await?.map(|stored| stored.item))
    }

    pub async fn get(&self, id: ItemId) -> Result<Arc<Item>> {
        self.find(id).await?.ok_or_else(|| no_such_item(id))
    }

    /// The item that a person means by an id, the start of one, or the `OWNER/REPO#N` of a ticket or a pull request.
    pub async fn named(&self, name: &str) -> Result<Arc<Item>> {
        let not_found =
            || Error::NotFound(format!("`{name:.100}` names no item; `gantry items ls` lists them"));
        if let Some((repository, key)) = name.rsplit_once('#') {
            let pull = key.parse().ok().map(|number| TicketRef::Pull(PullNumber(number)));
            for ticket in [TicketRef::issue(key)].into_iter().chain(pull) {
                if let Some(id) = self.store.item_of(&flow::ticket_key(repository, &ticket)).await? {
                    return self.get(id).await;
                }
            }
            return Err(not_found());
        }
        let Some(last) = ItemId::last_with_prefix(name) else {
            return self.get(name.parse().map_err(|why: Malformed| Error::Invalid(why.to_string()))?).await;
        };
        let mut found = self.list(&[], Some(last), 2).await?;
        found.retain(|item| item.id.to_string().starts_with(name));
        match (found.pop(), found.is_empty()) {
            (Some(item), true) => Ok(Arc::new(item)),
            (Some(_), false) => {
                Err(Error::Invalid(format!("several ids start with `{name}`; give more of it")))
            }
            (None, _) => Err(not_found()),
        }
    }

    /// The item as it is while it has this job, without a round trip if our copy has it.
    pub async fn with_job(&self, job: JobId) -> Result<(Arc<Item>, Job)> {
        let with_job = |stored: Stored| stored.item.job(job.number).cloned().map(|job| (stored.item, job));
        match self.store.cached(job.item).and_then(with_job) {
            Some(found) => Ok(found),
            None => self.store.load(job.item).await?.and_then(with_job).ok_or(Error::Fenced),
        }
    }

    pub async fn with_idempotency_key(&self, key: &str) -> Result<Option<Arc<Item>>> {
        let Some(id) = self.store.item_with_key(key).await? else { return Ok(None) };
        self.get(id).await.map(Some)
    }

    pub async fn latest(&self, key: String) -> Result<Latest> {
        let after = self.store.item_of(&key).await?;
        let item = if let Some(id) = after { self.find(id).await? } else { None };
        Ok(match item {
            Some(open) if !open.is_finished() => Latest::Open(open),
            finished => Latest::Free(Uniqueness { idempotency_key: None, key: Some(key), after }, finished),
        })
    }

    pub async fn children(&self, parent: &Item) -> Result<Vec<Item>> {
        Ok(self.store.load_many(&Vec::from_iter(parent.family.children.iter().map(|child| child.id))).await?)
    }

    /// The items whose own pull requests are open in the repository.
    pub async fn open_proposals(&self, repository: &str) -> Result<Vec<Item>> {
        let ids = self.store.occupants(&Slot::RepositoryProposals(repository.into())).await?;
        Ok(self.store.load_many(&ids).await?.into_iter().filter(|item| item.pull().is_some()).collect())
    }

    pub async fn list(&self, states: &[State], before: Option<ItemId>, limit: usize) -> Result<Vec<Item>> {
        Ok(self.store.list(states, before, limit).await?)
    }

    pub async fn count(&self, state: State) -> Result<u64> {
        Ok(self.store.items_in(state).await?)
    }

    pub async fn statistics(&self, days: usize) -> Result<Counts> {
        Ok(self.store.counts(days).await?)
    }

    pub async fn log_tail(&self, id: ItemId, skip: usize, limit: usize) -> Result<(usize, Vec<Entry>)> {
        Ok(self.store.log_tail(id, skip, limit).await?)
    }

    pub fn watch(&self, id: ItemId, skip: usize) -> Watch {
        self.watchers.watch(self.store.clone(), id, skip)
    }

    /// Has a coordinator that serves one command work on this item too.
    pub async fn attend_to(&self, id: ItemId) -> Result<()> {
        if self.focus.add(id) {
            self.store.signal_work().await?;
            self.store.wake(&[id]).await?;
        }
        Ok(())
    }

    /// Returns the new item, or the one that won the race to be it.
    pub async fn create(
        &self,
        id: ItemId,
        mut new: NewItem,
        resolution: Resolution,
        Uniqueness { idempotency_key, key, after }: Uniqueness,
    ) -> Result<Arc<Item>> {
        let (request, plan) = (&mut new.request, &resolution.policy.plan);
        let lane = flow::lane_key(&request.repository, &request.lane);
        if new.kind.is_listed() {
            let lane = KeyValue::new("gantry.lane", plan.id.as_ref().unwrap_or(&lane).clone());
            let names = [KeyValue::new("gantry.item", id.to_string()), lane];
            request.traceparent =
                trace::traceparent(&trace::span("submit", &trace::parent(&request.traceparent), names));
        }
        let is_paced = new.kind.pushes()
            && (!flow::slot_limits(request, plan, self.max_open_proposals).is_empty()
                || plan.pacing.yield_floor.is_some()
                || self.store.is_paused(&lane).await?);
        let start = if is_paced { Start::Paced } else { Start::Immediate };
        self.focus.add(id);
        let transition = flow::create(id, new, resolution, start, self.now());
        let (guard, claim) = (Guard::Create { key: idempotency_key, ticket: key, after }, Claim::fresh());
        match self.store.commit(None, transition, &guard, &claim).await? {
            Committed::Done { item, effects, claimed } => {
                METRICS.count(&effects);
                Ok(self.hand_on(item, claimed.then_some(claim)))
            }
            Committed::Exists(other) => self.get(other).await,
            _ => Err(Error::Unexpected(anyhow::anyhow!("two items drew the same id; submit again"))),
        }
    }

    /// Steps an item and commits it. If a task is then due, this coordinator starts it at once.
    pub async fn apply(&self, id: ItemId, event: Event, guard: &Guard) -> Result<Arc<Item>> {
        let claim = Claim::fresh();
        let (item, claimed) = self.advance(id, event, guard, &claim).await?;
        Ok(self.hand_on(item, claimed.then_some(claim)))
    }

    /// For news that the item may have no use for any more.
    pub async fn offer(&self, id: ItemId, event: Event) -> Result<()> {
        match self.apply(id, event, &Guard::Anyone).await {
            Ok(_) | Err(Error::Refused(_) | Error::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn hand_on(&self, item: Arc<Item>, claim: Option<Claim>) -> Arc<Item> {
        // With no receiver the coordinator is stopping, and the claim lapses.
        let _ = claim.map(|claim| self.claimed.send((item.clone(), claim)));
        item
    }

    /// Steps an item and commits it. Says whether a task is then due, which the caller is to run under `claim`.
    pub async fn advance(
        &self,
        id: ItemId,
        event: Event,
        guard: &Guard,
        claim: &Claim,
    ) -> Result<(Arc<Item>, bool)> {
        let mut cached = self.store.cached(id);
        loop {
            let is_fresh = cached.is_none();
            let stored = match cached.take() {
                Some(stored) => stored,
                None => self.store.load(id).await?.ok_or_else(|| no_such_item(id))?,
            };
            let time = self.now();
            let transition = match flow::step(&stored.item, event.clone(), time) {
                Ok(transition) => transition,
                Err(_) if !is_fresh => continue,
                Err(Rejected::NoSuchJob) => return Err(Error::Fenced),
                Err(Rejected::NotNow(why)) => return Err(Error::Refused(why)),
            };
            match self
                .store
                .commit(Some((&stored, Recorded { time, event: &event })), transition, guard, claim)
                .await?
            {
                Committed::Done { item, effects, claimed } => {
                    METRICS.count(&effects);
                    return Ok((item, claimed));
                }
                Committed::Conflict => {}
                Committed::Replaced => return Err(Error::Replaced),
                Committed::Fenced | Committed::Exists(_) => return Err(Error::Fenced),
            }
        }
    }
}

fn no_such_item(id: ItemId) -> Error {
    Error::NotFound(format!("there is no item {id}; `gantry items ls` lists them"))
}
