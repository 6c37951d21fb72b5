//! What is kept per lane and repository: room, pauses, spend, statistics, harness pins and small records.

use anyhow::Result;
use redis::AsyncCommands;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::commit::priority_rank;
use super::{Store, decode, script};
use crate::flow::{Item, Slot, Usage};
use crate::ids::{ObjectId, Time};

pub(super) fn slot_name(slot: &Slot) -> String {
    match slot {
        Slot::Running(lane) => format!("running:{lane}"),
        Slot::LaneProposals(lane) => format!("lane:{lane}"),
        Slot::RepositoryProposals(repository) => format!("repository:{repository}"),
    }
}

pub(super) fn spend_key(lane: &str, now: Time) -> String {
    format!("gantry:spend:{}:{lane}", now.day())
}

pub(super) fn yield_key(lane: &str) -> String {
    format!("gantry:yield:{lane}")
}

pub(super) fn stats_key(day: u64) -> String {
    format!("gantry:stats:{day}")
}

/// The repository, lane, model, harness and statistic, as a JSON list.
pub(super) fn stats_field(item: &Item, name: &str) -> String {
    let plan = &item.basis.plan;
    let model = plan
        .runner
        .grant()
        .map(|grant| grant.model.unwrap_or_else(|| format!("{} default", grant.provider.name())));
    let harness = plan.harness.as_ref().map(|harness| format!("{}@{}", harness.name, harness.version));
    serde_json::json!([item.request.repository, item.request.lane, model, harness, name]).to_string()
}

/// A slot with no room, and why it is paused if it is.
pub struct Full {
    pub slot: (Slot, u32),
    pub paused: Option<String>,
}

impl Store {
    /// Gives the item all the slots, or none of them and a place in line.
    pub async fn admit(
        &self,
        item: &Item,
        slots: Vec<(Slot, u32)>,
        goes_first: bool,
    ) -> Result<Option<Full>> {
        let mut script = script!("admit");
        // Equal ranks sort by id, which is by age.
        script.arg(item.id.to_string()).arg(if goes_first { -1 } else { priority_rank(item) });
        for (slot, limit) in &slots {
            script.arg(slot_name(slot)).arg(limit);
        }
        let full: Option<(String, Option<String>)> = script.invoke_async(&mut self.redis()).await?;
        let Some((name, paused)) = full else { return Ok(None) };
        Ok(slots.into_iter().find(|(slot, _)| slot_name(slot) == name).map(|slot| Full { slot, paused }))
    }

    pub async fn holders(&self, slot: &Slot) -> Result<Vec<String>> {
        Ok(self.redis().smembers(format!("gantry:slot:{}", slot_name(slot))).await?)
    }

    pub async fn is_paused(&self, lane: &str) -> Result<bool> {
        Ok(self.redis().hexists("gantry:paused", slot_name(&Slot::Running(lane.into()))).await?)
    }

    pub async fn pause(&self, lane: &str, why: &str) -> Result<()> {
        Ok(self.redis().hset("gantry:paused", slot_name(&Slot::Running(lane.into())), why).await?)
    }

    /// The lane's yield is counted afresh, or its floor would pause it again at once.
    pub async fn unpause(&self, lane: &str) -> Result<()> {
        let () = self.redis().del(yield_key(lane)).await?;
        Ok(script!("unpause")
            .arg(slot_name(&Slot::Running(lane.into())))
            .invoke_async(&mut self.redis())
            .await?)
    }

    /// How many of the lane's proposals were merged, and how many were turned down.
    pub async fn decided(&self, lane: &str) -> Result<(u64, u64)> {
        self.pair(yield_key(lane), ["merged", "declined"]).await
    }

    pub async fn spent_today(&self, lane: &str) -> Result<Usage> {
        let (input_tokens, cost_micros) =
            self.pair(spend_key(lane, self.now()), ["tokens", "cost_micros"]).await?;
        Ok(Usage { input_tokens, cost_micros, ..Usage::default() })
    }

    async fn pair(&self, key: String, fields: [&str; 2]) -> Result<(u64, u64)> {
        let (first, second): (Option<u64>, Option<u64>) = self.redis().hmget(key, &fields).await?;
        Ok((first.unwrap_or(0), second.unwrap_or(0)))
    }

    pub async fn kept<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let json: Option<String> = self.redis().get(format!("gantry:kept:{name}")).await?;
        json.map(|json| decode(&json)).transpose()
    }

    /// Keeps a small record, such as a poll's cursor or a landing plan, for `span`.
    pub async fn keep(&self, name: &str, value: &impl Serialize, span: std::time::Duration) -> Result<()> {
        Ok(self
            .redis()
            .set_ex(format!("gantry:kept:{name}"), serde_json::to_string(value)?, span.as_secs().max(1))
            .await?)
    }

    /// The commit that a harness's tag is trusted at, which is `seen` if the tag is new.
    pub async fn trusted_commit(&self, pin: &str, seen: ObjectId) -> Result<ObjectId> {
        let (trusted,): (String,) = redis::pipe()
            .hset_nx("gantry:pins", pin, seen.to_string())
            .ignore()
            .hget("gantry:pins", pin)
            .query_async(&mut self.redis())
            .await?;
        Ok(trusted.parse()?)
    }

    /// False if no lane has ever used this pin.
    pub async fn trust_commit(&self, pin: &str, commit: ObjectId) -> Result<bool> {
        let known: bool = self.redis().hexists("gantry:pins", pin).await?;
        if known {
            let () = self.redis().hset("gantry:pins", pin, commit.to_string()).await?;
        }
        Ok(known)
    }
}
