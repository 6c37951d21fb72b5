//! The one write that changes an item.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use super::items::{changed_parts, first_record};
use super::pacing::{slot_name, spend_key, yield_key};
use super::stats::{stats_field, stats_key};
use super::{CLAIM_TERM, Error, Result, Store, Stored, script};
use crate::flow::{Effect, Event, Item, Recorded, State, Statistic, Transition};
use crate::ids::{self, ItemId, JobId, Time};
use crate::stats::STATS_KEPT_DAYS;

/// What must hold, besides the item's version, for a commit to go through.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Guard {
    Anyone,
    /// No item has this idempotency key, and the ticket's latest item is `after`.
    Create {
        #[serde(skip_serializing_if = "Option::is_none")]
        key: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        ticket: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        after: Option<ItemId>,
    },
    /// The committer still holds the item's claim.
    Claim,
    Lease {
        job: JobId,
        token: String,
    },
    /// The job is still queued, and this is the worker's newest session. The commit leases it for `term` ms.
    Grant {
        job: JobId,
        token: String,
        worker: String,
        session: String,
        term: u64,
    },
}

/// The right to run an item's tasks. It lapses unless it is kept up.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Claim(pub(super) String);

impl Claim {
    pub fn fresh() -> Self {
        Self(ids::token())
    }
}

pub enum Committed {
    /// With `claimed`, a task is due and the committer is to run it.
    Done {
        item: Arc<Item>,
        effects: Vec<Effect>,
        claimed: bool,
    },
    /// The item has changed: read it, and decide again.
    Conflict,
    Fenced,
    /// The worker has a newer session.
    Replaced,
    Exists(ItemId),
}

/// As `scripts/commit.lua` reads it. Lua takes a JSON null for a value, so absent fields are left out.
#[derive(Serialize)]
struct Commit<'a> {
    id: ItemId,
    from: &'a str,
    to: &'a str,
    state: State,
    listed: bool,
    /// How many pairs of field and value follow.
    parts: usize,
    guard: &'a Guard,
    claim: &'a Claim,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim_for: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    due: Option<Time>,
    effects: Vec<Write>,
    max_queued: u32,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Write {
    Enqueue {
        job: JobId,
        queue: String,
        rank: i32,
        #[serde(skip_serializing_if = "Option::is_none")]
        share: Option<String>,
    },
    Withdraw {
        job: JobId,
        kill: bool,
    },
    PauseQueue {
        need: String,
        ends: Time,
    },
    ResumeQueue {
        need: String,
    },
    Release {
        slot: String,
    },
    Alias {
        name: String,
    },
    Count {
        key: String,
        fields: BTreeMap<String, String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        keep: Option<u64>,
    },
}

const DAY_SECONDS: u64 = 86_400;
/// Priorities past this, either way, count as this.
const MAX_PRIORITY: i32 = 100;

/// Puts the first job of any item behind the later jobs of all.
const NEW_ITEM_RANK: i32 = 2 * MAX_PRIORITY + 1;

/// Keeps a counter far from overflowing, which would fail the script half-way.
const MAX_INCREMENT: u64 = 1 << 40;

impl Store {
    /// Writes `transition`. `from` is the version that it was made of and the event that made it, unless the item is new.
    pub async fn commit(
        &self,
        from: Option<(&Stored, Recorded<&Event>)>,
        transition: Transition,
        guard: &Guard,
        claim: &Claim,
    ) -> Result<Committed> {
        let parts = changed_parts(&transition.item, from.as_ref().map(|(stored, _)| &*stored.item))?;
        let record = match &from {
            None => first_record(&parts),
            Some((stored, event)) if transition.is_news(&stored.item) => serde_json::to_string(event)?,
            Some(_) => String::new(),
        };
        let Transition { item, entries, effects } = transition;
        let (now, version) = (self.now(), format!("{:x}", fastrand::u64(..)));
        let commit = Commit {
            id: item.id,
            from: from.map_or("", |(stored, _)| &stored.version),
            to: &version,
            state: item.state(),
            listed: item.kind.is_listed(),
            parts: parts.len(),
            guard,
            claim,
            claim_for: item.due().filter(|due| *due <= now).map(|_| CLAIM_TERM.as_millis() as u64),
            due: item.due(),
            effects: writes(&item, &effects, now)?,
            max_queued: self.max_queued,
        };
        let mut script = script!("commit");
        script.arg(serde_json::to_vec(&commit)?).arg(record).arg(parts);
        for entry in &entries {
            script.arg(serde_json::to_vec(entry)?);
        }
        let reply: Vec<String> = script.invoke_async(&mut self.confirmed()).await?;
        Ok(match reply.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [word @ ("done" | "claimed")] => {
                let item = Arc::new(item);
                self.remember(Stored { version, item: item.clone() });
                Committed::Done { item, effects, claimed: word == "claimed" }
            }
            ["conflict"] => Committed::Conflict,
            ["fenced"] => Committed::Fenced,
            ["replaced"] => Committed::Replaced,
            ["full"] => return Err(Error::QueueFull(self.max_queued)),
            ["exists", id] => Committed::Exists(id.parse()?),
            _ => return Err(Error::Unreadable(format!("a commit was answered with {reply:?}"))),
        })
    }
}

/// Lower goes first.
pub(super) fn priority_rank(item: &Item) -> i32 {
    MAX_PRIORITY - item.policy.plan.pacing.priority.clamp(-MAX_PRIORITY, MAX_PRIORITY)
}

fn writes(item: &Item, effects: &[Effect], now: Time) -> Result<Vec<Write>> {
    let job = |number| JobId { item: item.id, number };
    let mut writes = Vec::new();
    let mut stats: BTreeMap<String, u64> = BTreeMap::new();
    let mut stat =
        |name: &str, by: u64| *stats.entry(stats_field(item, name)).or_default() += by.min(MAX_INCREMENT);
    for effect in effects {
        match *effect {
            Effect::Enqueue { number, ref needs, starts_item } => writes.push(Write::Enqueue {
                job: job(number),
                queue: serde_json::to_string(needs)?,
                rank: priority_rank(item) + if starts_item { NEW_ITEM_RANK } else { 0 },
                share: starts_item.then(|| item.request.repository.clone()),
            }),
            Effect::Withdraw { number, kill } => writes.push(Write::Withdraw { job: job(number), kill }),
            Effect::PauseQueue { ref need, until } => {
                writes.push(Write::PauseQueue { need: serde_json::to_string(need)?, ends: until })
            }
            Effect::ResumeQueue(ref need) => {
                writes.push(Write::ResumeQueue { need: serde_json::to_string(need)? })
            }
            Effect::Release(ref slot) => writes.push(Write::Release { slot: slot_name(slot) }),
            Effect::Alias(ref name) => writes.push(Write::Alias { name: name.clone() }),
            Effect::Count(ref statistic, by) => {
                let name = statistic.to_string();
                stat(&name, by);
                if matches!(statistic, Statistic::Merged | Statistic::Declined) {
                    writes.push(count(yield_key(&item.lane_key()), [(name, by)], None));
                }
            }
            Effect::Spend(usage) => {
                let spent = [("tokens", usage.tokens()), ("cost_micros", usage.cost_micros)];
                writes.push(count(spend_key(&item.lane_key(), now), spent, Some(2 * DAY_SECONDS)));
                spent
                    .into_iter()
                    .chain([("unpriced_requests", usage.unpriced_requests.into())])
                    .filter(|_| item.kind.pushes())
                    .for_each(|(name, by)| stat(name, by));
            }
        }
    }
    writes.extend(
        (!stats.is_empty()).then(|| count(stats_key(now.day()), stats, Some(STATS_KEPT_DAYS * DAY_SECONDS))),
    );
    Ok(writes)
}

/// Amounts go as text, which Lua cannot round.
fn count(
    key: String,
    fields: impl IntoIterator<Item = (impl Into<String>, u64)>,
    keep: Option<u64>,
) -> Write {
    let fields =
        fields.into_iter().map(|(name, by)| (name.into(), by.min(MAX_INCREMENT).to_string())).collect();
    Write::Count { key, fields, keep }
}
