//! The work in progress: its rules, its commits, its jobs, and what has been found of it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::clock::Busy;
use super::named::named;
use super::{Approvable, Assessment, Item, Subject, Usage};
use crate::gate::{Decision, Verdict};
use crate::ids::{BlobName, ObjectId, Time};
use crate::is_default;
use crate::policy::{self, Plan, Runner, sensor};

/// The rules, and where they came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Basis {
    pub plan: Plan,
    /// The default branch's commit that gave them.
    pub policy: ObjectId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub harness: Option<HarnessSource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HarnessSource {
    pub commit: ObjectId,
    pub place: HarnessPlace,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HarnessPlace {
    Folder(String),
    Pin { url: String, reference: String },
}

/// The commits that a change stands on, and the change itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    /// The branch that the change is meant for, and the merge base with it.
    pub target: String,
    pub base: ObjectId,
    /// The head that the next commit extends.
    pub parent: ObjectId,
    /// A commit of `target` that was merged in, and is the next commit's second parent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub merged: Option<ObjectId>,
    /// The tree with other people's changes only. The gate judges the difference from it to `tree`.
    pub origin: ObjectId,
    /// The candidate.
    pub tree: ObjectId,
    /// Holds the objects of both trees that no branch has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pack: Option<BlobName>,
    pub branch: String,
    /// Whether `branch` exists, in which case `parent` or `replaces` is its head.
    pub branch_exists: bool,
    /// A head of Gantry's own that the next push overwrites, since its base has left the target branch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<ObjectId>,
    /// Files of dropped commits that the change had edited, moved or copied, and so may bring back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from_dropped: Vec<String>,
    /// The repository that holds `branch`, when it is a fork.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fork: Option<String>,
}

impl Lineage {
    /// Where the next push expects to find the branch.
    pub fn branch_head(&self) -> Option<ObjectId> {
        self.branch_exists.then(|| self.replaces.unwrap_or(self.parent))
    }
}

/// One attempt to converge. Turns and time are budgeted by the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub turns: u32,
    pub wall_ms: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub checking: Busy,
    /// Jobs in a row that never reported.
    pub lost: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub conversation: Option<Conversation>,
    /// What the next turn is told.
    #[serde(skip_serializing_if = "is_default")]
    pub feedback: String,
    #[serde(skip_serializing_if = "is_default")]
    pub reply: String,
    /// Changes of the last turn that are not in the tree, with the reasons.
    #[serde(skip_serializing_if = "is_default")]
    pub uncarried: Vec<String>,
    /// The gated tree is the one that the run started from.
    #[serde(skip_serializing_if = "is_default")]
    pub changed_nothing: bool,
    /// Paths that a merge left for the agent to settle.
    #[serde(skip_serializing_if = "is_default")]
    pub conflicts: Vec<String>,
    /// The environment is set up from the candidate's manifests, which the gate has let through.
    #[serde(skip_serializing_if = "is_default")]
    pub dependencies: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub same_failures: Streak,
    #[serde(skip_serializing_if = "is_default")]
    pub same_reply: Streak,
    #[serde(skip_serializing_if = "is_default")]
    pub told_about_tests: bool,
    /// What each check finds at the base, where the lane forgives that.
    #[serde(skip_serializing_if = "is_default")]
    pub at_base: BTreeMap<usize, Option<sensor::Findings>>,
    /// How each check ended at the base, where it has run there.
    #[serde(skip_serializing_if = "is_default")]
    pub base_breakdowns: BTreeMap<usize, Option<Breakdown>>,
    /// The longest that each check has taken to reach a verdict.
    #[serde(skip_serializing_if = "is_default")]
    pub longest_check_ms: BTreeMap<usize, u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub failed_reviews: u32,
    /// By name, the images of the run's first job. A tag that moves later changes nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub pins: BTreeMap<String, ImagePin>,
    /// When jobs first and last met something that was down, if none has worked since.
    #[serde(skip_serializing_if = "is_default")]
    pub outage: Option<(Time, Time)>,
    /// Since when the provider has turned every job away for a limit.
    #[serde(skip_serializing_if = "is_default")]
    pub limited_since: Option<Time>,
    /// The conversation knows an older ticket.
    #[serde(skip_serializing_if = "is_default")]
    pub ticket_changed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePin {
    pub id: String,
    /// Its manifest in a registry, or empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub digest: String,
}

/// How a check came to no verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Breakdown {
    /// A program or a dependency is missing.
    Missing,
    Hung,
    OutOfResources,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    pub session: String,
    pub saved: BlobName,
}

/// How often in a row one value has been seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Streak {
    digest: String,
    length: u32,
}

impl Streak {
    pub(super) fn see(&mut self, value: &str) -> u32 {
        let digest = crate::ids::digest(value)[..16].to_owned();
        *self = Self { length: if digest == self.digest { self.length + 1 } else { 1 }, digest };
        self.length
    }
}

/// Every verdict on one tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Judged {
    pub tree: ObjectId,
    pub verdict: Verdict,
    /// `tree` with the base's check configuration, and with its tests and fixtures too.
    pub with_base_config: ObjectId,
    pub with_base_tests: ObjectId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checks: Vec<Checked>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reviews: Vec<Reviewed>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub other_holds: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub approved: Vec<Approvable>,
}

impl Judged {
    /// For a tree that needs no gate, since each part of it has passed one.
    pub(super) fn unchecked(tree: ObjectId) -> Self {
        let (verdict, checks, reviews, other_holds, approved) = Default::default();
        Self {
            tree,
            verdict,
            with_base_config: tree,
            with_base_tests: tree,
            checks,
            reviews,
            other_holds,
            approved,
        }
    }

    pub fn holds(&self) -> Vec<String> {
        [self.verdict.reasons(Decision::Held), self.other_holds.clone()].concat()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checked {
    /// Its place in the plan.
    pub check: usize,
    /// The tree that it ran on.
    pub tree: ObjectId,
    pub status: CheckStatus,
    /// What the agent is shown of a failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub findings: String,
    /// Equal for failures that differ only in line numbers and timings.
    #[serde(default, skip_serializing_if = "is_default")]
    pub digest: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub breakdown: Option<Breakdown>,
}

named! {
    CheckStatus { Pass = "pass", Fail = "fail", Known = "known", Reported = "reported", CouldNotRun = "could_not_run" }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reviewed {
    pub reviewer: usize,
    pub assessment: Assessment,
}

named! {
    Stage { Triage = "triage", Turn = "turn", Checks = "checks", Review = "review", Grading = "grading" }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub number: u32,
    pub role: Role,
    pub queued_at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub grant: Option<Granted>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub usage: Usage,
    /// Charged if the job is stopped or lost, since the provider's count then never arrives.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_flight: Usage,
    /// It is in no queue, and holds no slot, until an audit lets it go on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parked: Option<Delay>,
    /// Its report cannot be stored. It is given up at the delay's end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unstored: Option<Delay>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delay {
    /// Completes "waiting for".
    pub reason: String,
    pub until: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Granted {
    pub worker: String,
    /// A verdict must repeat this. It is made after the ticket and the diff, so neither can hold it.
    pub seal: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Triage {
        again: bool,
    },
    Turn,
    /// Learns what a check finds, and whether it runs at all, before the change.
    BaseCheck {
        check: usize,
    },
    Check {
        check: usize,
        tree: ObjectId,
    },
    Review {
        reviewer: usize,
        again: bool,
    },
    /// Grades a shadow attempt.
    FixTests {
        check: usize,
        on: Subject,
    },
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Triage { .. } => "triage",
            Self::Turn => "turn",
            Self::BaseCheck { .. } | Self::Check { .. } | Self::FixTests { .. } => "check",
            Self::Review { .. } => "review",
        }
    }

    pub fn check(self, plan: &Plan) -> Option<&policy::Check> {
        match self {
            Self::BaseCheck { check } | Self::Check { check, .. } | Self::FixTests { check, .. } => {
                plan.checks.get(check)
            }
            _ => None,
        }
    }

    /// What runs, unless it is a check.
    pub fn runner(self, plan: &Plan) -> Option<&Runner> {
        match self {
            Self::Turn => Some(&plan.runner),
            Self::Triage { .. } => plan.triage.as_ref().map(|stage| &stage.runner),
            Self::Review { reviewer, .. } => plan.review.reviewers.get(reviewer).map(|stage| &stage.runner),
            Self::BaseCheck { .. } | Self::Check { .. } | Self::FixTests { .. } => None,
        }
    }

    pub fn grant(self, plan: &Plan) -> Option<policy::Grant> {
        self.runner(plan)?.grant()
    }

    pub fn describe(self, item: &Item) -> String {
        let plan = &item.basis.plan;
        let check = self.check(plan).map_or("", |check| &check.name);
        match self {
            Self::Triage { .. } => "triage".into(),
            Self::Turn => format!("turn {}", item.ledger.turns + 1),
            Self::BaseCheck { .. } => format!("check {check} at the base"),
            Self::Check { tree, .. } if tree == item.lineage.tree => format!("check {check}"),
            Self::Check { .. } => format!("check {check} with the base's tests and settings"),
            Self::FixTests { on, .. } => {
                format!("check {check} with the fix's tests, on the {on:?}").to_lowercase()
            }
            Self::Review { reviewer, .. } => {
                format!("review by {}", plan.review.reviewers.get(reviewer).map_or("", |stage| &stage.name))
            }
        }
    }

    /// What a worker must offer to take the job, and what can be put on hold to delay it.
    pub fn needs(self, item: &Item) -> Vec<Need> {
        let plan = &item.basis.plan;
        let mut needs: Vec<_> = plan.environment.worker_labels.iter().cloned().map(Need::Label).collect();
        if let Some(grant) = self.grant(plan) {
            needs.push(Need::Provider(grant.provider));
            needs.extend(item.daily_need());
        }
        needs
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Need {
    Label(String),
    Provider(policy::Provider),
    DailyBudget(String),
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(label) => write!(f, "the label {label}"),
            Self::Provider(provider) => write!(f, "access to {}", provider.name()),
            Self::DailyBudget(_) => f.write_str("the lane's daily budget"),
        }
    }
}

/// Room that new work must wait for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Slot {
    /// Among a lane's running items. Pausing the lane closes this one.
    Running(String),
    /// Among a lane's open and in-flight proposals.
    LaneProposals(String),
    RepositoryProposals(String),
}
