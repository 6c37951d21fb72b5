//! Where an item stands, how users see that, and which task it calls for. A phase is stored with its item.

use serde::{Deserialize, Serialize};

use super::named::named;
use super::{Item, Job, Stage};
use crate::ids::{ObjectId, Time};
use crate::policy::Trigger;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Waits for room in its repository and lane.
    Paced {
        blocked: Option<String>,
        keep_work: bool,
        /// For a follow-up, which goes on under the policy that it has.
        #[serde(default, skip_serializing_if = "crate::is_default")]
        then: Option<FollowUp>,
    },
    /// Reads policy again, after a wait or for a person's retry.
    Resolving {
        keep_work: bool,
    },
    Working {
        stage: Stage,
        jobs: Vec<Job>,
    },
    Gating,
    /// Takes in what others have pushed to the branch and, with `base`, to the default branch.
    Merging {
        base: bool,
    },
    /// The commit is fixed by these two and the lineage, so every attempt pushes the same one.
    Publishing {
        message: String,
        time: Time,
    },
    Following(Following),
    /// A train works out what its cars would make of the default branch.
    Coupling,
    /// A train lands its first car, or sends it back.
    Landing,
    Waiting {
        ask: Ask,
        reason: String,
    },
    Finished {
        end: End,
        reason: String,
    },
}

/// Work that an item takes up after it has given back its place among the lane's running items.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FollowUp {
    Merge { base: bool },
    Checks,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Following {
    /// The pull request's head, and when it was first seen.
    pub head: ObjectId,
    pub since: Time,
    pub green: bool,
    pub waiting_for: String,
    /// What has already been reacted to on this head.
    pub handled: Vec<Trigger>,
    /// The ticket or the pull request is closed; what is left to learn is whether it was merged.
    pub closing: bool,
    /// It was a draft at this head, so if it is one no longer, that was said of this head.
    pub was_draft: bool,
}

/// What a person is asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Help,
    Quarantine,
    /// Help with an open pull request. Green CI with no objection settles it too.
    Ci,
    /// Help with publishing, after which the same commit is tried again.
    Publish {
        message: String,
        time: Time,
        /// The remote is known to hold nothing of the commit.
        #[serde(default, skip_serializing_if = "crate::is_default")]
        rejected: bool,
    },
    Approval(Approvable),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Approvable {
    ChangedTests,
    FailedReview,
    OutsiderTicket,
    DroppedContent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// Pushed to plain git, where there is nothing to follow.
    Pushed,
    Merged,
    Closed,
    Ignored,
}

named! {
    /// A phase, as users see it.
    State {
        Ready = "ready", Running = "running", Proposed = "proposed", InReview = "in_review", Done = "done",
        Escalated = "escalated", Quarantined = "quarantined", Closed = "closed", Ignored = "ignored",
    }
}

named! {
    /// How a run ended.
    Outcome {
        Converged = "converged", Budget = "budget", Stuck = "stuck", Tamper = "tamper",
        OperatorError = "operator_error", Error = "error", Aborted = "aborted",
    }
}

/// Work that the coordinator does itself. Each may be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Phase(PhaseTask),
    /// Brings the ticket's labels and comment up to date.
    Announce,
    /// Lets go of what an item that nobody has come back to does not need.
    Abandon,
    Expire,
}

named! {
    /// An audit looks after the item's jobs: lost, parked or too many. The others do what their phase says.
    PhaseTask {
        Admit = "admit", Resolve = "resolve", Audit = "audit", Gate = "gate", Merge = "merge", Publish = "publish",
        Observe = "observe", Couple = "couple", Land = "land",
    }
}

impl Item {
    pub fn state(&self) -> State {
        match &self.phase {
            Phase::Paced { .. } | Phase::Resolving { .. } => State::Ready,
            Phase::Working { jobs, .. }
                if self.ledger.turns == 0
                    && self.train.is_none()
                    && jobs.iter().all(|job| job.grant.is_none()) =>
            {
                State::Ready
            }
            Phase::Working { .. }
            | Phase::Coupling
            | Phase::Landing
            | Phase::Gating
            | Phase::Merging { .. }
            | Phase::Publishing { .. } => State::Running,
            Phase::Following(Following { green: true, .. }) => State::InReview,
            Phase::Following(_) | Phase::Finished { end: End::Pushed, .. } => State::Proposed,
            Phase::Waiting { ask: Ask::Quarantine, .. } => State::Quarantined,
            Phase::Waiting { .. } => State::Escalated,
            Phase::Finished { end: End::Merged, .. } => State::Done,
            Phase::Finished { end: End::Closed, .. } => State::Closed,
            Phase::Finished { end: End::Ignored, .. } => State::Ignored,
        }
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished { .. })
    }

    pub fn reason(&self) -> &str {
        match &self.phase {
            Phase::Waiting { reason, .. } | Phase::Finished { reason, .. } => reason,
            _ => "",
        }
    }

    pub fn due(&self) -> Option<Time> {
        self.task_at.into_iter().chain(self.notice.due).min()
    }

    /// What to do now. A wake-up carries no data: it only brings the phase's task forward.
    pub fn task(&self, now: Time, woken: bool) -> Option<Task> {
        let is_due = |time: Option<Time>| time.is_some_and(|time| time <= now);
        let announce = is_due(self.notice.due).then_some(Task::Announce);
        let task = match self.phase {
            Phase::Finished { .. } => return announce.or(is_due(self.task_at).then_some(Task::Expire)),
            Phase::Waiting { ask: Ask::Ci, .. } => PhaseTask::Observe,
            Phase::Waiting { .. } => return announce.or(is_due(self.task_at).then_some(Task::Abandon)),
            Phase::Paced { .. } => PhaseTask::Admit,
            Phase::Resolving { .. } => PhaseTask::Resolve,
            Phase::Working { .. } => PhaseTask::Audit,
            Phase::Gating => PhaseTask::Gate,
            Phase::Merging { .. } => PhaseTask::Merge,
            Phase::Publishing { .. } => PhaseTask::Publish,
            Phase::Following(_) => PhaseTask::Observe,
            Phase::Coupling => PhaseTask::Couple,
            Phase::Landing => PhaseTask::Land,
        };
        (woken || is_due(self.task_at)).then_some(Task::Phase(task)).or(announce)
    }

    pub fn jobs(&self) -> &[Job] {
        match &self.phase {
            Phase::Working { jobs, .. } => jobs,
            _ => &[],
        }
    }

    pub fn job(&self, number: u32) -> Option<&Job> {
        self.jobs().iter().find(|job| job.number == number)
    }
}
