//! An item: one ticket in one lane. All of this is stored, so a field's name is part of the format.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Allowance, Basis, Car, Job, Judged, Lineage, Notice, Resolution, Run, Shadow, Stage, Train, Trial, Usage,
};
use crate::ids::{ItemId, ObjectId, Time};
use crate::is_default;
use crate::policy::Trigger;
use crate::store::BlobName;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub id: ItemId,
    pub request: Arc<Request>,
    pub created_at: Time,
    pub updated_at: Time,
    pub phase: Phase,
    /// Grows with each change of phase, which makes the results of earlier tasks stale.
    pub epoch: u32,
    /// When the phase's task is next due.
    pub task_at: Option<Time>,
    /// Why that task has had to be put off.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trouble: Option<Trouble>,
    pub outcome: Option<Outcome>,
    pub basis: Arc<Basis>,
    pub lineage: Lineage,
    /// Where a run starts again from, once that is not the untouched base.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart_from: Option<Lineage>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: Run,
    /// What is known of `lineage.tree`. It is dropped whenever that tree changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub judged: Option<Judged>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub proposal: Option<Proposal>,
    pub ledger: Ledger,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notice: Notice,
    #[serde(default, skip_serializing_if = "is_default")]
    pub train: Option<Train>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub trial: Option<Trial>,
}

/// What was asked. It never changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// `owner/name` on a forge, else a path or URL.
    pub repository: String,
    pub on_forge: bool,
    pub lane: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub inline_lanes: Option<String>,
    pub ticket: Ticket,
    pub submitted_by: String,
    /// Tells a repeat of a keyed submission from another use of its key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub purpose: Purpose,
    /// The span that all of the item's spans hang from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub traceparent: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Propose,
    Shadow(Shadow),
    Land(Vec<Car>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ticket {
    pub title: String,
    pub body: String,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub criteria: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub number: Option<u64>,
    /// Its author cannot write to the repository.
    #[serde(skip_serializing_if = "is_default")]
    pub outsider: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Waits for room in its repository and lane.
    Paced {
        blocked: Option<String>,
        keep_work: bool,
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
    /// Help with CI. A green run on the pull request settles it too.
    Ci,
    /// Help with publishing, after which the same commit is tried again.
    Publish {
        message: String,
        time: Time,
    },
    Approval(Approvable),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Approvable {
    ChangedTests,
    FailedReview,
    OutsiderTicket,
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

/// Declares an enum whose variants have one name each, in storage and for users.
macro_rules! named {
    ($(#[$meta:meta])* $enum:ident { $($variant:ident = $name:literal),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        pub enum $enum { $(#[serde(rename = $name)] $variant),* }

        #[allow(dead_code, reason = "not every enum needs both directions")]
        impl $enum {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|each| each.name() == name)
            }
        }
    };
}
pub(super) use named;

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub failures: u32,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub commit: ObjectId,
    pub pull: Option<PullRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PullRef {
    pub number: u64,
    pub url: String,
}

/// What adds up over all of an item's runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub turns: u32,
    pub jobs: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub usage: Usage,
    /// What had been spent when a person last gave the item new budgets.
    #[serde(skip_serializing_if = "is_default")]
    pub written_off: Usage,
    #[serde(skip_serializing_if = "is_default")]
    pub model: String,
    #[serde(skip_serializing_if = "is_default")]
    pub reactions: BTreeMap<Trigger, u32>,
    /// Merges that were forced on it since a person last stepped in.
    #[serde(skip_serializing_if = "is_default")]
    pub merges: u32,
    /// What each job printed, by its number.
    #[serde(skip_serializing_if = "is_default")]
    pub transcripts: BTreeMap<u32, BlobName>,
    /// Reasons to hold the proposal that outlast any one tree.
    #[serde(skip_serializing_if = "is_default")]
    pub holds: Vec<String>,
    /// Whether it has ever stood in line, and so may hold slots.
    #[serde(skip_serializing_if = "is_default")]
    pub paced: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub triaged: bool,
    /// The objections of each review round that failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_reviews: Vec<String>,
    /// The branch holds commits that are not Gantry's, and that no gate has seen.
    #[serde(skip_serializing_if = "is_default")]
    pub shares_branch: bool,
}

/// Work that the coordinator does itself. Each may be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Phase(PhaseTask),
    /// Brings the ticket's labels and comment up to date.
    Announce,
    Expire,
}

named! {
    /// An audit finds jobs that have vanished from the store. The others do what their phase says.
    PhaseTask {
        Admit = "admit", Resolve = "resolve", Audit = "audit", Gate = "gate", Merge = "merge", Publish = "publish",
        Observe = "observe", Couple = "couple", Land = "land",
    }
}

impl Item {
    pub(super) fn new(id: ItemId, request: Request, resolution: &Resolution, now: Time) -> Self {
        Self {
            id,
            request: Arc::new(request),
            created_at: now,
            updated_at: now,
            phase: Phase::Resolving { keep_work: false },
            epoch: 0,
            task_at: None,
            trouble: None,
            outcome: None,
            basis: resolution.basis.clone(),
            lineage: resolution.lineage.clone(),
            restart_from: None,
            run: Run::default(),
            judged: None,
            proposal: None,
            ledger: Ledger::default(),
            notice: Notice::default(),
            train: None,
            trial: None,
        }
    }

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
            Phase::Waiting { .. } => return announce,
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

    pub fn shadow(&self) -> Option<&Shadow> {
        if let Purpose::Shadow(shadow) = &self.request.purpose { Some(shadow) } else { None }
    }

    pub fn pull(&self) -> Option<&PullRef> {
        self.proposal.as_ref()?.pull.as_ref()
    }

    /// Names the lane in caps, slots and statistics.
    pub fn lane_key(&self) -> String {
        lane_key(&self.request.repository, &self.request.lane)
    }

    /// What is left of the item's own caps.
    pub fn allowance(&self) -> Allowance {
        let budgets = &self.basis.plan.budgets;
        Allowance { tokens: budgets.tokens, cost_micros: budgets.cost_micros }
            .after(self.ledger.usage.minus(self.ledger.written_off))
    }

    /// The lane's caps for one day, if it has any.
    pub fn daily_caps(&self) -> Option<Allowance> {
        let budgets = &self.basis.plan.budgets;
        budgets.daily_tokens.or(budgets.daily_cost_micros).map(|_| Allowance {
            tokens: budgets.daily_tokens.unwrap_or(u64::MAX),
            cost_micros: budgets.daily_cost_micros,
        })
    }

    /// Why a person must read the change before it lands.
    pub fn holds(&self) -> Vec<String> {
        let of_tree = self.judged.iter().flat_map(Judged::holds);
        let mut holds: Vec<_> = of_tree.filter(|hold| !self.ledger.holds.contains(hold)).collect();
        holds.extend(self.ledger.holds.iter().cloned());
        holds
    }
}

pub fn lane_key(repository: &str, lane: &str) -> String {
    format!("{repository}#{lane}")
}

/// Names an issue or pull request, or with a commit a head, so that news of it finds its item.
pub fn ticket_key(repository: &str, name: impl std::fmt::Display) -> String {
    format!("{repository}#{name}")
}
