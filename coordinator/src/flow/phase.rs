//! Where an item stands, how users see that, and which task it calls for. A phase is stored with its item.

use serde::{Deserialize, Serialize};

use strum::{Display, EnumString, IntoStaticStr, VariantArray};

use super::{AutoLanding, Item, Job, PassingVerdict, Train};
use crate::ids::{ObjectId, Time};
use crate::is_default;
use crate::policy::Trigger;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Waits for room in its repository and lane.
    Paced {
        blocked: Option<String>,
        then: NextWork,
    },
    /// Reads policy again, after a wait or for a person's retry.
    Resolving(Restart),
    Working {
        jobs: Vec<Job>,
    },
    Gating,
    Merging(MergeFrom),
    Publishing(Publication),
    Following(Following),
    /// A train works out what its pull requests would make of the default branch.
    BuildingBatch,
    /// A train merges its first pull request, or sends it back.
    Landing,
    AwaitingChildren,
    /// Waits for a person.
    Waiting {
        ask: Ask,
        reason: String,
    },
    Finished {
        end: End,
        reason: String,
    },
}

/// What an item does once it has room.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NextWork {
    /// Under the policy that it was created with.
    Start,
    Resolve(Restart),
    Merge(MergeFrom),
    Checks,
}

/// What a new run starts from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    Afresh,
    KeepWork,
}

/// Whose new commits a merge takes in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MergeFrom {
    /// What others have pushed to the item's branch.
    Branch,
    BranchAndTarget,
}

/// With the lineage's parents, this fixes the commit, so every attempt pushes the same one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub verdict: PassingVerdict,
    pub message: String,
    pub time: Time,
    /// `None` while the remote is known to have nothing of the commit.
    pub push: Option<Push>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Push {
    /// The remote may or may not have the commit.
    Begun,
    Done,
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
    /// True once the pull request has been seen as a draft at `head`. Marking it ready then approves this head.
    pub was_draft: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub landing: AutoLanding,
}

/// What a person is asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ask {
    Help,
    /// A reply to a question or a blocker. Any writer's comment is one.
    Answer,
    Quarantine,
    /// Help with an open pull request. Green CI with no objection settles it too.
    OpenPull,
    /// Help with publishing, after which the same commit is tried again.
    Publish(Publication),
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
    /// The ticket asked a question, and the agent has answered it.
    Answered,
    Closed,
    Ignored,
}

/// A phase, as users see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display, IntoStaticStr, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Ready,
    Running,
    Proposed,
    InReview,
    Done,
    Escalated,
    Quarantined,
    Closed,
    Ignored,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Converged,
    Budget,
    Stuck,
    Tamper,
    OperatorError,
    Error,
    Aborted,
}

/// Work that the coordinator does itself. Each may be repeated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task<'a> {
    Phase(PhaseTask<'a>),
    /// Delivers the outbox to other items.
    Deliver,
    /// Reads what people have written.
    Listen,
    /// Brings the ticket's labels and comment up to date.
    Announce,
    /// Lets go of what an item that nobody has come back to does not need.
    Abandon,
    Expire,
}

/// Its name is its span's.
#[derive(Clone, Copy, Debug, PartialEq, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum PhaseTask<'a> {
    Admit,
    Resolve,
    /// Looks after the item's jobs: lost, parked or too many.
    Audit,
    Gate,
    Merge(MergeFrom),
    Publish(&'a Publication),
    Observe,
    #[strum(serialize = "couple")]
    BuildBatch(&'a Train),
    Land(&'a Train),
}

/// A wake carries no data: it only brings the phase's task forward.
#[derive(Clone, Copy, PartialEq)]
pub enum Woken {
    Yes,
    No,
}

impl Item {
    pub fn state(&self) -> State {
        match &self.phase {
            Phase::Paced { .. } | Phase::Resolving(_) => State::Ready,
            Phase::Working { jobs } if self.is_unstarted(jobs) => State::Ready,
            Phase::Working { .. }
            | Phase::BuildingBatch
            | Phase::Landing
            | Phase::AwaitingChildren
            | Phase::Gating
            | Phase::Merging(_)
            | Phase::Publishing(_) => State::Running,
            Phase::Following(Following { green: true, .. }) => State::InReview,
            Phase::Following(_) | Phase::Finished { end: End::Pushed, .. } => State::Proposed,
            Phase::Waiting { ask: Ask::Quarantine, .. } => State::Quarantined,
            Phase::Waiting { .. } => State::Escalated,
            Phase::Finished { end: End::Merged | End::Answered, .. } => State::Done,
            Phase::Finished { end: End::Closed, .. } => State::Closed,
            Phase::Finished { end: End::Ignored, .. } => State::Ignored,
        }
    }

    fn is_unstarted(&self, jobs: &[Job]) -> bool {
        self.ledger.turns == 0 && self.results.is_none() && jobs.iter().all(|job| job.grant.is_none())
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
        [self.task_at, self.family.delivery.due, self.listening.retry.due, self.notice.retry.due]
            .into_iter()
            .flatten()
            .min()
    }

    /// What to do now.
    pub fn task(&self, now: Time, woken: Woken) -> Option<Task<'_>> {
        let is_due = |time: Option<Time>| time.is_some_and(|time| time <= now);
        let errand = (is_due(self.family.delivery.due).then_some(Task::Deliver))
            .or(is_due(self.listening.retry.due).then_some(Task::Listen))
            .or(is_due(self.notice.retry.due).then_some(Task::Announce));
        let at_deadline = |task| errand.or(is_due(self.task_at).then_some(task));
        let task = match &self.phase {
            Phase::Finished { .. } => return at_deadline(Task::Expire),
            Phase::Waiting { ask: Ask::OpenPull, .. } | Phase::Following(_) => PhaseTask::Observe,
            Phase::Waiting { .. } | Phase::AwaitingChildren => return at_deadline(Task::Abandon),
            Phase::Paced { .. } => PhaseTask::Admit,
            Phase::Resolving(_) => PhaseTask::Resolve,
            Phase::Working { .. } => PhaseTask::Audit,
            Phase::Gating => PhaseTask::Gate,
            Phase::Merging(from) => PhaseTask::Merge(*from),
            Phase::Publishing(publication) => PhaseTask::Publish(publication),
            Phase::BuildingBatch => PhaseTask::BuildBatch(self.kind.train()?),
            Phase::Landing => PhaseTask::Land(self.kind.train()?),
        };
        (woken == Woken::Yes || is_due(self.task_at)).then_some(Task::Phase(task)).or(errand)
    }

    pub fn jobs(&self) -> &[Job] {
        match &self.phase {
            Phase::Working { jobs } => jobs,
            _ => &[],
        }
    }

    pub fn job(&self, number: u32) -> Option<&Job> {
        self.jobs().iter().find(|job| job.number == number)
    }
}
