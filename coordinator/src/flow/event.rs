//! Everything that can happen to an item.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use super::named::named;
use super::{
    Arrival, Basis, CheckStatus, Conversation, Coupled, Granted, ImagePin, Lineage, Proposal, Push, Ticket,
    Usage,
};
use crate::gate::{Rules, Verdict};
use crate::ids::{BlobName, ObjectId, Time};
use crate::policy::sensor;

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "events are passed on, never collected")]
pub enum Event {
    Command {
        by: String,
        command: Command,
    },
    /// The ticket, or the pull request, was seen closed.
    ClosedOnForge,
    /// The merge train turned this head away, with what the checks said if they were the cause.
    Bounced {
        head: ObjectId,
        findings: Option<String>,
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

#[derive(Clone, Debug)]
pub enum Command {
    Cancel,
    Retry,
    Resume {
        guidance: String,
    },
    /// Of the tree whose id starts with these digits.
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

#[derive(Clone, Debug)]
pub enum JobEvent {
    Granted(Granted),
    /// Its total so far.
    Spent(Usage),
    /// An estimate of the requests that it has under way.
    InFlight(Usage),
    /// It will never report.
    Lost(String),
    /// The lane has nothing left to spend today.
    OverDailyCap,
    /// It could not be handed to its worker, for this reason.
    Deferred(String),
    /// Its report cannot be stored. Its worker may send it again for this long in all.
    Unstored {
        reason: String,
        patience: Duration,
    },
    Reported(Box<Report>),
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub ending: Ending,
    /// The end of its output.
    pub tail: String,
    pub reply: String,
    pub usage: Usage,
    pub model: String,
    pub image: String,
    pub pins: BTreeMap<String, ImagePin>,
    pub wall_ms: u64,
    pub versions: BTreeMap<String, String>,
    pub denied_hosts: Vec<String>,
    pub ran_setup: bool,
    pub transcript: Option<BlobName>,
    pub conversation: Option<Conversation>,
    /// The new candidate, and the pack that holds it, if the job changed anything.
    pub change: Option<(ObjectId, BlobName)>,
    pub uncarried: Vec<String>,
    pub claim: Option<Claim>,
    pub reading: Option<Reading>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(i32),
    OutOfTime,
    /// At a cap on tokens or cost: the item's own, or the lane's for the day.
    OutOfAllowance,
    Idle,
    Tampered,
    /// The provider serves nothing for now.
    Refused(ProviderTrouble),
    /// Something else that the job needs is down.
    Unavailable(String),
    /// The work failed in a way that says nothing of the change.
    Failed(String),
    /// An operator must mend something, such as an image or a key.
    Misconfigured(String),
    /// Another worker, or another try, may do better.
    WorkerFault(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderTrouble {
    pub cause: Cause,
    /// With the provider's own words.
    pub reason: String,
    /// How soon the provider said to come back.
    pub reset: Option<Duration>,
}

named! {
    /// Why a provider serves nothing.
    Cause { RateLimit = "rate_limit", Outage = "outage", NoCredit = "no_credit" }
}

impl Default for Ending {
    fn default() -> Self {
        Self::Exited(0)
    }
}

/// What a command wrote to its `result_file`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub outcome: String,
    pub detail: String,
    pub model: String,
}

/// A check's output, as policy reads it.
#[derive(Clone, Debug)]
pub enum Reading {
    Judged {
        status: CheckStatus,
        findings: String,
        digest: String,
    },
    AtBase {
        findings: Option<sensor::Findings>,
        could_run: bool,
    },
    /// The committed baseline cannot be read.
    Tampered(String),
}

#[derive(Clone, Debug)]
pub struct Resolution {
    pub basis: Arc<Basis>,
    pub lineage: Lineage,
    /// With one, `basis.plan` is a blank that never runs.
    pub obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// The lane does not want this ticket.
    Ineligible(String),
    /// The lane takes no tickets for now.
    Disabled(String),
    Misconfigured(String),
}

#[derive(Clone, Debug)]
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
    Published(Proposal),
    BranchMoved(Option<ObjectId>),
    PushRejected(String),
    Observed(Box<Observation>),
    Coupled(Coupled),
    Arrived(Arrival),
    /// Something that the task needs is down. Nothing is lost by waiting.
    Postponed {
        reason: String,
        until: Option<Time>,
    },
    Failed(String),
}

#[derive(Clone, Debug, Default)]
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
#[derive(Clone, Copy, Debug)]
pub struct DailyBudget {
    pub tokens: Option<u64>,
    pub cost_micros: Option<u64>,
    pub spent: Usage,
}

#[derive(Clone, Debug)]
pub struct Conflict {
    pub path: String,
    /// Otherwise one side was kept, and nothing in the tree shows that there was another.
    pub is_marked: bool,
}

#[derive(Clone, Debug)]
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

#[derive(Clone, Debug)]
pub struct Observation {
    pub state: crate::pull::PullState,
    pub head: ObjectId,
    pub draft: bool,
    pub ci: crate::ci::CiVerdict,
    /// What the failed checks printed.
    pub ci_output: String,
    /// The reviews that ask for changes, written out.
    pub objections: String,
    pub conflicts: bool,
    /// The head holds a commit that has been taken off the target branch.
    pub base_dropped: bool,
    /// How long to wait before looking again, when CI has not finished.
    pub poll_every: Duration,
}

#[derive(Clone, Debug)]
pub enum Announced {
    Done { revision: u32, moments: usize, comment: Option<u64> },
    Postponed { until: Option<Time> },
}
