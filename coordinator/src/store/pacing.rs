//! What paces a lane and a repository: slots, pauses, yield and the day's spend.

use redis::AsyncCommands;

use super::commit::priority_rank;
use super::{Result, Store, script};
use crate::flow::{Item, Slot, Usage};
use crate::ids::{ItemId, Time};

pub(super) fn slot_name(slot: &Slot) -> String {
    match slot {
        Slot::Running(lane) => format!("running:{lane}"),
        Slot::LaneProposals(lane) => format!("lane:{lane}"),
        Slot::RepositoryProposals(repository) => format!("repository:{repository}"),
    }
}

fn running_slot(lane: &str) -> String {
    slot_name(&Slot::Running(lane.into()))
}

pub(super) fn spend_key(lane: &str, now: Time) -> String {
    format!("gantry:spend:{}:{lane}", now.day())
}

pub(super) fn yield_key(lane: &str) -> String {
    format!("gantry:yield:{lane}")
}

#[derive(PartialEq)]
pub enum PlaceInLine {
    First,
    ByPriority,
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
        place: PlaceInLine,
    ) -> Result<Option<Full>> {
        let mut script = script!("admit");
        // Equal ranks sort by id, which is by age.
        script.arg(item.id).arg(if place == PlaceInLine::First { -1 } else { priority_rank(item) });
        for (slot, limit) in &slots {
            script.arg(slot_name(slot)).arg(limit);
        }
        let full: Option<(String, Option<String>)> = script.invoke_async(&mut self.confirmed()).await?;
        let Some((name, paused)) = full else { return Ok(None) };
        Ok(slots.into_iter().find(|(slot, _)| slot_name(slot) == name).map(|slot| Full { slot, paused }))
    }

    pub async fn occupants(&self, slot: &Slot) -> Result<Vec<ItemId>> {
        let ids: Vec<String> = self.confirmed().smembers(format!("gantry:slot:{}", slot_name(slot))).await?;
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    pub async fn is_paused(&self, lane: &str) -> Result<bool> {
        Ok(self.confirmed().hexists("gantry:paused", running_slot(lane)).await?)
    }

    pub async fn pause(&self, lane: &str, why: &str) -> Result<()> {
        Ok(self.confirmed().hset("gantry:paused", running_slot(lane), why).await?)
    }

    /// The lane's yield is counted afresh, or its floor would pause it again at once.
    pub async fn unpause(&self, lane: &str) -> Result<()> {
        let () = self.confirmed().del(yield_key(lane)).await?;
        Ok(script!("unpause").arg(running_slot(lane)).invoke_async(&mut self.confirmed()).await?)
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
        let (first, second): (Option<u64>, Option<u64>) = self.confirmed().hmget(key, &fields).await?;
        Ok((first.unwrap_or(0), second.unwrap_or(0)))
    }
}
