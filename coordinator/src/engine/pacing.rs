//! Whether an item has room to start.

use super::{Engine, Error, Repository, Result};
use crate::flow::{Item, Request, Slot, TaskResult, lane_key};
use crate::policy::{Kind, Plan};

const RECENT_ITEMS: usize = 1000;

impl Engine {
    /// The room that an item needs besides a lane that is not paused.
    pub(super) fn limits(&self, request: &Request, plan: &Plan) -> Vec<(Slot, u32)> {
        let lane = lane_key(&request.repository, &request.lane);
        let proposes = request.on_forge && plan.kind == Kind::Originate;
        let slots = [
            (Slot::Running(lane.clone()), plan.pacing.concurrency),
            (Slot::LaneProposals(lane), plan.pacing.max_open_proposals),
            (
                Slot::RepositoryProposals(request.repository.clone()),
                proposes.then_some(self.settings.max_open_proposals),
            ),
        ];
        slots.into_iter().filter_map(|(slot, limit)| Some((slot, limit?))).collect()
    }

    /// Refuses a name that neither the default branch nor a recent item has. Lanes that cannot be read refuse
    /// nothing, so that a pause works while the forge is away.
    pub async fn require_lane(&self, repository: &Repository, lane: &str) -> Result<()> {
        let read = async { self.lanes(repository, repository.default_branch().await?.commit, None).await };
        let Ok(lanes) = read.await else { return Ok(()) };
        let key = lane_key(&repository.name, lane);
        if lanes.declares(lane)
            || self.store.list(&[], None, RECENT_ITEMS).await?.iter().any(|item| item.lane_key() == key)
        {
            return Ok(());
        }
        lanes.lane(lane).map(drop).map_err(|refusal| Error::NotFound(refusal.to_string()))
    }

    pub(super) async fn admit(&self, item: &Item) -> Result<TaskResult> {
        let (lane, pacing) = (item.lane_key(), &item.basis.plan.pacing);
        if let Some(floor) = pacing.yield_floor {
            let (merged, declined) = self.store.decided(&lane).await?;
            let decided = merged + declined;
            if decided >= pacing.min_sample.into() && (merged as f64) < floor * decided as f64 {
                self.store
                    .pause(
                        &lane,
                        &format!("{merged} of {decided} proposals were merged, under its yield_floor"),
                    )
                    .await?;
            }
        }
        let mut slots = self.limits(&item.request, &item.basis.plan);
        // Under a coordinator that serves one command, other items neither run nor leave their line.
        let is_alone = !self.host.is_standing;
        if pacing.concurrency.is_none() || is_alone {
            slots.retain(|(slot, _)| !matches!(slot, Slot::Running(_)));
            slots.insert(0, (Slot::Running(lane), u32::MAX));
        }
        let Some(full) = self.store.admit(item, slots, is_alone).await? else {
            return Ok(TaskResult::Admitted);
        };
        Ok(TaskResult::Blocked(match (full.paused, full.slot) {
            (Some(why), _) => format!("`gantry lanes resume`, since the lane is paused: {why}"),
            (None, (Slot::Running(_), limit)) => format!("room: the lane runs {limit} at a time"),
            (None, (Slot::LaneProposals(_), limit)) => {
                format!("room: the lane has {limit} open or in-flight proposals")
            }
            (None, (Slot::RepositoryProposals(_), limit)) => {
                format!("room: the repository has {limit} open or in-flight proposals")
            }
        }))
    }
}
