//! Everything that can happen to an item. Events are stored, so their names are part of the format.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::*;
use crate::ci::CiVerdict;
use crate::compact::compact;
use crate::gate::{Rules, Verdict};
use crate::ids::ObjectId;
use crate::pull::PullState;
use crate::ticket::CommentId;

/// An event as an item's history keeps it.
#[derive(Serialize, Deserialize)]
pub struct Recorded<E = Event> {
    pub time: Time,
    pub event: E,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(clippy::large_enum_variant, reason = "events are passed on, never collected")]
pub enum Event {
    Command {
        by: String,
        command: Command,
    },
    /// The ticket, or the pull request, was seen closed.
    ClosedOnForge,
    /// Someone may have written on the ticket or the pull request.
    Nudged,
    /// The comments have been read, for the nudge of this revision.
    Listened {
        revision: u32,
        heard: Result<Heard, Postponement>,
    },
    /// From another item.
    Notified(Notification),
    Delivered(OutboxProgress),
    /// A person has graded one of a shadow run's attempts.
    Graded {
        attempt: ItemId,
        grade: String,
    },
    Job {
        number: u32,
        event: JobEvent,
    },
    /// The result of the task that the item had at `epoch`.
    Task {
        epoch: u32,
        result: TaskResult,
    },
    Announced(Announced),
    /// The ticket as it is now, read for a person's retry or resume.
    TicketRead(Ticket),
    /// The publishing task of `epoch` has got this far, and goes on only if this is accepted.
    Pushing {
        epoch: u32,
        push: Push,
    },
    /// The item has waited for a person for the lane's whole `retention`.
    Abandoned,
    /// A coordinator looked and found nothing due.
    Nothing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    Cancel,
    Retry,
    Resume {
        guidance: String,
    },
    /// Words for the agent, in whatever phase.
    Tell {
        text: String,
    },
    /// Approves the tree whose id starts with these digits.
    Approve {
        tree: String,
    },
}

impl Command {
    /// Whether it asks for another try, and has nothing new to say.
    pub fn only_repeats(&self) -> bool {
        matches!(self, Self::Retry) || matches!(self, Self::Resume { guidance } if guidance.is_empty())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobEvent {
    Granted(Granted),
    /// The job's total so far.
    Spent(Usage),
    /// An estimate of the requests that it has under way.
    InFlight(Usage),
    /// The job will never report.
    Lost(String),
    /// The lane has nothing left to spend today.
    OverDailyCap,
    /// The job could not be handed to its worker, for this reason.
    Deferred(String),
    /// The job's report cannot be stored. The worker may send it again for this long in all.
    Unstored {
        reason: String,
        patience: Duration,
    },
    Reported(Box<Report>),
}

/// Whether a new item must be given room before it starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Immediate,
    Paced,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolution {
    pub policy: Arc<ResolvedPolicy>,
    pub lineage: Lineage,
    /// With one, `policy.plan` is a blank that never runs.
    pub obstacle: Option<Obstacle>,
    /// What people have written about a ticket that is on a tracker.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub context: TicketContext,
}

impl Resolution {
    pub fn new(policy: Arc<ResolvedPolicy>, lineage: Lineage, obstacle: Option<Obstacle>) -> Self {
        Self { policy, lineage, obstacle, context: TicketContext::default() }
    }
}

compact! {
    pub struct TicketContext {
        pub heard: Heard,
        pub background: Vec<Quotation>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// The lane does not want this ticket.
    Ineligible(String),
    /// The lane takes no tickets for now.
    Disabled(String),
    Misconfigured(String),
}

impl Obstacle {
    pub fn reason(self) -> String {
        let (Self::Ineligible(reason) | Self::Disabled(reason) | Self::Misconfigured(reason)) = self;
        reason
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskResult {
    Admitted,
    Blocked(String),
    Resolved(Box<Resolution>),
    Audited(Audit),
    /// The jobs' source cannot be had until a person mends something.
    Misconfigured(String),
    Gated(Gated),
    Merged {
        lineage: Lineage,
        conflicts: Vec<Conflict>,
    },
    /// The default branch now has other rules, and this is their verdict.
    RulesChanged {
        rules: Rules,
        verdict: Verdict,
    },
    /// The lane is gone or disabled.
    Withdrawn(String),
    /// The branch that the change is meant for now has this name.
    Retargeted(String),
    /// The target branch no longer holds the commit that the change stands on.
    BaseDropped,
    /// Writers have said more, which comes before the push.
    Heard(Heard),
    Published(Proposal),
    BranchMoved(Option<ObjectId>),
    PushRejected(String),
    Observed(Box<Observation>),
    BatchBuilt(Batch),
    MergeTried(MergeResult),
    Postponed(Postponement),
    Failed(String),
}

/// A task has failed in a way that may pass by itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Postponement {
    pub reason: String,
    /// When a rate limit ends.
    pub until: Option<Time>,
    /// Nothing is known to be down, so the task gets only a few more tries.
    pub is_unexpected: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Audit {
    /// Jobs that the store should have, and has not.
    pub missing: Vec<u32>,
    /// Parked jobs whose time has come, and whose source is ready.
    pub ready: Vec<u32>,
    /// The most slots that the item may use, while other items wait for one.
    pub share: Option<usize>,
    /// Read again if the item's own daily caps are used up.
    pub daily: Option<DailyBudget>,
}

/// The lane's daily caps as they are now.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DailyBudget {
    pub tokens: Option<u64>,
    pub cost_micros: Option<u64>,
    pub spent: Usage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conflict {
    pub path: String,
    /// Whether the file has conflict markers. Without them one side was kept, and nothing in the tree shows that there was another.
    pub is_marked: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gated {
    pub verdict: Verdict,
    pub with_base_config: ObjectId,
    pub with_base_tests: ObjectId,
    /// Whether the tree is the one that the branch, or the base, already has.
    pub unchanged: bool,
    /// Files that still hold conflict markers.
    pub unsettled: Vec<String>,
    /// Whether it touches a manifest or a lockfile.
    pub dependencies: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    pub state: PullState,
    pub head: ObjectId,
    pub draft: bool,
    pub ci: CiVerdict,
    /// What the failed checks printed.
    pub ci_output: String,
    /// A writer's request for changes stands on this head.
    pub has_objection: bool,
    /// Read only when the agent may be about to get a turn.
    pub heard: Heard,
    pub conflicts: bool,
    /// The default branch's head, while the pull request is open.
    pub default_commit: Option<ObjectId>,
    /// The head holds a commit that has been taken off the target branch.
    pub base_dropped: bool,
    /// How long to wait before looking again, when CI has not finished.
    pub poll_every: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Announced {
    Done { revision: u32, moments: usize, posts: usize, comment: Option<CommentId> },
    Postponed(Postponement),
}
