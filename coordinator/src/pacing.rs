//! Gives items room to start, and pauses lanes.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::flow::{self, Item, Slot, TaskResult, lane_key};
use crate::items::Focus;
use crate::loader::PolicyLoader;
use crate::store::{PlaceInLine, Store};
use crate::workspace::Workspace;

const RECENT_ITEMS: usize = 1000;

pub struct Pacer {
    pub(crate) store: Arc<Store>,
    pub(crate) policies: Arc<PolicyLoader>,
    pub(crate) focus: Arc<Focus>,
    pub(crate) max_open_proposals: u32,
}

impl Pacer {
    /// Refuses a name that neither the default branch nor a recent item has. Lanes that cannot be read refuse
    /// nothing, so that a pause works while the forge is away.
    pub async fn pause(&self, workspace: &Workspace, lane: &str, by: &str) -> Result<()> {
        let key = lane_key(&workspace.name, lane);
        let read =
            async { self.policies.lanes(workspace, workspace.default_branch().await?.commit, None).await };
        if let Ok(lanes) = read.await
            && !lanes.declares(lane)
            && self.store.list(&[], None, RECENT_ITEMS).await?.iter().all(|item| item.lane_key() != key)
        {
            lanes.lane(lane).map_err(|refusal| Error::NotFound(refusal.to_string()))?;
        }
        Ok(self.store.pause(&key, &format!("{by} paused it")).await?)
    }

    pub async fn resume(&self, workspace: &Workspace, lane: &str) -> Result<()> {
        Ok(self.store.unpause(&lane_key(&workspace.name, lane)).await?)
    }

    pub async fn admit(&self, item: &Item) -> Result<TaskResult> {
        let (lane, plan) = (item.lane_key(), &item.policy.plan);
        if plan.pacing.yield_floor.is_some() {
            let (merged, declined) = self.store.decided(&lane).await?;
            if let Some(why) = flow::below_yield_floor(&plan.pacing, merged, declined) {
                self.store.pause(&lane, &why).await?;
            }
        }
        let mut slots = flow::slot_limits(&item.request, plan, self.max_open_proposals);
        // Under a coordinator that serves one command, other items neither run nor leave their line.
        if plan.pacing.concurrency.is_none() || self.focus.is_narrow() {
            slots.retain(|(slot, _)| !matches!(slot, Slot::Running(_)));
            slots.insert(0, (Slot::Running(lane), u32::MAX));
        }
        let place = if self.focus.is_narrow() { PlaceInLine::First } else { PlaceInLine::ByPriority };
        let Some(full) = self.store.admit(item, slots, place).await? else { return Ok(TaskResult::Admitted) };
        Ok(TaskResult::Blocked(match (full.paused, full.slot) {
            (Some(why), _) => format!("`gantry lanes resume`, since the lane is paused: {why}"),
            (None, (slot, limit)) => slot.describe_full(limit),
        }))
    }
}
