//! The one write that changes an item.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use serde::Serialize;

use super::lanes::{slot_name, spend_key, stats_field, stats_key, yield_key};
use super::{CLAIM_TERM, Store, Stored, script};
use crate::flow::{Effect, Item, Purpose, Transition};
use crate::ids::{self, ItemId, JobId, Time};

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

#[derive(Debug, thiserror::Error)]
#[error("{0} items are waiting already; submit again later, add workers, or raise `limits.queue`")]
pub struct QueueFull(u32);

/// As `scripts/commit.lua` reads it. Lua takes a JSON null for a value, so absent fields are left out.
#[derive(Serialize)]
struct Commit<'a> {
    id: ItemId,
    from: &'a str,
    to: &'a str,
    state: &'static str,
    guard: &'a Guard,
    claim: &'a Claim,
    #[serde(skip_serializing_if = "Option::is_none")]
    claim_for: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    due: Option<Time>,
    effects: Vec<Write>,
    most_queued: u32,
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
    Hold {
        need: String,
        ends: Time,
    },
    Lift {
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
pub const STATS_KEPT_DAYS: u64 = 400;

impl Store {
    /// Writes `transition` over the version `from`, which is `None` for a new item.
    pub async fn commit(
        &self,
        from: Option<&Stored>,
        transition: Transition,
        guard: &Guard,
        claim: &Claim,
    ) -> Result<Committed> {
        let Transition { item, entries, effects } = transition;
        let (now, version) = (self.now(), format!("{:x}", fastrand::u64(..)));
        let commit = Commit {
            id: item.id,
            from: from.map_or("", |stored| &stored.version),
            to: &version,
            state: item.state().name(),
            guard,
            claim,
            claim_for: item.due().filter(|due| *due <= now).map(|_| CLAIM_TERM.as_millis() as u64),
            due: item.due(),
            effects: writes(&item, &effects, now)?,
            most_queued: self.most_queued,
        };
        let mut script = script!("commit");
        script.arg(serde_json::to_vec(&commit)?).arg(serde_json::to_vec(&item)?);
        script.arg(if_changed(&item.request, from.map(|stored| &stored.item.request))?);
        script.arg(if_changed(&item.basis, from.map(|stored| &stored.item.basis))?);
        for entry in &entries {
            script.arg(serde_json::to_vec(entry)?);
        }
        let reply: Vec<String> = script.invoke_async(&mut self.redis()).await?;
        Ok(match reply.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [word @ ("done" | "claimed")] => {
                let item = Arc::new(item);
                self.remember(Stored { version, item: item.clone() });
                Committed::Done { item, effects, claimed: word == "claimed" }
            }
            ["conflict"] => Committed::Conflict,
            ["fenced"] => Committed::Fenced,
            ["replaced"] => Committed::Replaced,
            ["full"] => bail!(QueueFull(self.most_queued)),
            ["exists", id] => Committed::Exists(id.parse()?),
            _ => bail!("Redis answered a commit with {reply:?}"),
        })
    }
}

/// Empty for a part that is stored already.
fn if_changed<T: Serialize>(part: &Arc<T>, stored: Option<&Arc<T>>) -> serde_json::Result<Vec<u8>> {
    if stored.is_some_and(|stored| Arc::ptr_eq(stored, part)) {
        Ok(Vec::new())
    } else {
        serde_json::to_vec(part)
    }
}

/// Lower goes first. Priorities past ±100 count as ±100.
pub(super) fn priority_rank(item: &Item) -> i32 {
    100 - item.basis.plan.pacing.priority.clamp(-100, 100)
}

fn writes(item: &Item, effects: &[Effect], now: Time) -> Result<Vec<Write>> {
    let job = |number| JobId { item: item.id, number };
    let mut writes = Vec::new();
    let mut stats: BTreeMap<String, u64> = BTreeMap::new();
    let mut stat =
        |name: &str, by: u64| *stats.entry(stats_field(item, name)).or_default() += by.min(1 << 53);
    for effect in effects {
        match *effect {
            Effect::Enqueue { number, ref needs, starts_item } => writes.push(Write::Enqueue {
                job: job(number),
                queue: serde_json::to_string(needs)?,
                rank: priority_rank(item) + if starts_item { 201 } else { 0 },
                share: starts_item.then(|| item.request.repository.clone()),
            }),
            Effect::Withdraw { number, kill } => writes.push(Write::Withdraw { job: job(number), kill }),
            Effect::Hold { ref need, until } => {
                writes.push(Write::Hold { need: serde_json::to_string(need)?, ends: until })
            }
            Effect::Lift(ref need) => writes.push(Write::Lift { need: serde_json::to_string(need)? }),
            Effect::Release(ref slot) => writes.push(Write::Release { slot: slot_name(slot) }),
            Effect::Alias(ref name) => writes.push(Write::Alias { name: name.clone() }),
            Effect::Count { ref name, by } => stat(name, by),
            Effect::Decided { merged } => {
                writes.push(count(
                    yield_key(&item.lane_key()),
                    [(if merged { "merged" } else { "declined" }, 1)],
                    None,
                ));
            }
            Effect::Spend(usage) => {
                let spent = [("tokens", usage.tokens()), ("cost_micros", usage.cost_micros)];
                writes.push(count(spend_key(&item.lane_key(), now), spent, Some(2 * DAY_SECONDS)));
                spent
                    .into_iter()
                    .chain([("unpriced_requests", usage.unpriced_requests.into())])
                    .filter(|_| item.request.purpose == Purpose::Propose)
                    .for_each(|(name, by)| stat(name, by));
            }
        }
    }
    writes.extend(
        (!stats.is_empty()).then(|| count(stats_key(now.day()), stats, Some(STATS_KEPT_DAYS * DAY_SECONDS))),
    );
    Ok(writes)
}

/// Amounts go as text, which Lua cannot round, and are capped, since an overflow would fail mid-commit.
fn count(
    key: String,
    fields: impl IntoIterator<Item = (impl Into<String>, u64)>,
    keep: Option<u64>,
) -> Write {
    let fields = fields.into_iter().map(|(name, by)| (name.into(), by.min(1 << 40).to_string())).collect();
    Write::Count { key, fields, keep }
}
