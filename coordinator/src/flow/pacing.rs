//! Waiting for room: the limits on a lane's and a repository's work, and the floor under a lane's yield.

use serde_json::json;

use super::*;
use crate::policy::{Kind, Pacing, Plan};

/// Room that new work must wait for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slot {
    /// Among a lane's running items. Pausing the lane closes this one.
    Running(String),
    /// Among a lane's open and in-flight proposals.
    LaneProposals(String),
    RepositoryProposals(String),
}

impl Slot {
    /// Completes "waiting for".
    pub fn describe_full(&self, limit: u32) -> String {
        match self {
            Self::Running(_) => format!("room: the lane runs {limit} at a time"),
            Self::LaneProposals(_) => format!("room: the lane has {limit} open or in-flight proposals"),
            Self::RepositoryProposals(_) => {
                format!("room: the repository has {limit} open or in-flight proposals")
            }
        }
    }
}

/// The room that an item needs, besides a lane that is not paused.
pub fn slot_limits(request: &Request, plan: &Plan, max_per_repository: u32) -> Vec<(Slot, u32)> {
    let lane = lane_key(&request.repository, &request.lane);
    let opens_pull = request.on_forge && plan.kind == Kind::Originate;
    let slots = [
        (Slot::Running(lane.clone()), plan.pacing.concurrency),
        (Slot::LaneProposals(lane), plan.pacing.max_open_proposals),
        (Slot::RepositoryProposals(request.repository.clone()), opens_pull.then_some(max_per_repository)),
    ];
    slots.into_iter().filter_map(|(slot, limit)| Some((slot, limit?))).collect()
}

/// Why the lane must pause, if too few of its decided proposals were merged.
pub fn below_yield_floor(pacing: &Pacing, merged: u64, declined: u64) -> Option<String> {
    let decided = merged + declined;
    (decided >= pacing.min_sample.into() && (merged as f64) < pacing.yield_floor? * decided as f64)
        .then(|| format!("{merged} of {decided} proposals were merged, under its yield_floor"))
}

impl Step {
    pub(super) fn wait_for_room(&mut self, then: NextWork) {
        self.item.ledger.paced = true;
        self.enter(Phase::Paced { blocked: None, then });
    }

    /// Work that may lead to a turn counts against the lane's `concurrency`, and waits while the lane is paused.
    pub(super) fn follow_up(&mut self, work: NextWork) {
        if self.item.ledger.paced || self.item.pull().is_some() {
            self.wait_for_room(work)
        } else {
            self.begin(work)
        }
    }

    fn begin(&mut self, work: NextWork) {
        match work {
            NextWork::Start => self.start(),
            NextWork::Resolve(restart) => self.enter(Phase::Resolving(restart)),
            NextWork::Merge(from) => self.enter(Phase::Merging(from)),
            NextWork::Checks => self.run_checks(),
        }
    }

    pub(super) fn blocked(&mut self, reason: String) {
        let Phase::Paced { blocked, then } = &mut self.item.phase else { return };
        // Policy and the default branch may change during the wait.
        if *then == NextWork::Start {
            *then = NextWork::Resolve(Restart::Afresh);
        }
        if blocked.replace(reason.clone()).as_ref() != Some(&reason) {
            self.log("paced", format!("waiting for {reason}"), json!({}));
        }
        // A slot that comes free wakes the item. The timer is for a wake that a failover lost.
        self.item.task_at = Some(self.now + parking::AUDIT_QUEUED);
    }

    pub(super) fn admitted(&mut self) {
        if let Phase::Paced { then, .. } = self.item.phase {
            self.begin(then);
        }
    }

    pub(super) fn release_running_slot(&mut self) {
        if self.item.ledger.paced {
            self.effect(Effect::Release(Slot::Running(self.item.lane_key())));
        }
    }

    pub(super) fn release_proposal_slots(&mut self) {
        if self.item.ledger.paced {
            self.effect(Effect::Release(Slot::LaneProposals(self.item.lane_key())));
            self.effect(Effect::Release(Slot::RepositoryProposals(self.item.request.repository.clone())));
        }
    }
}
