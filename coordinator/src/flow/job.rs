//! A job of an item: what it is for, where it stands, and what it needs of a worker.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Item, Subject, Usage};
use crate::ids::{ObjectId, Time};
use crate::is_default;
use crate::policy::{self, Plan, Runner};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub number: u32,
    pub role: JobRole,
    pub queued_at: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub grant: Option<Granted>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub usage: Usage,
    /// Charged if the job is stopped or lost, since the provider's count then never arrives.
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_flight: Usage,
    /// A parked job is in no queue, and occupies no slot, until an audit lets it go on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parked: Option<Delay>,
    /// Set while the job's report cannot be stored. The job is given up at the delay's end.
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
    /// A reviewer's verdict must repeat the seal. It is drawn after the ticket and the diff exist, so neither can contain it.
    pub seal: String,
    /// How many remarks there were, all of which a turn is told.
    #[serde(default, skip_serializing_if = "is_default")]
    pub remarks: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobRole {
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

impl Job {
    pub fn is_running_check(&self) -> bool {
        self.grant.is_some() && self.role.is_check()
    }
}

impl JobRole {
    pub fn is_check(self) -> bool {
        matches!(self, Self::BaseCheck { .. } | Self::Check { .. } | Self::FixTests { .. })
    }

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
        let plan = &item.policy.plan;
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

    /// What a worker must offer to take the job, and the budget whose queue it waits in.
    pub fn needs(self, item: &Item) -> Vec<Need> {
        let plan = &item.policy.plan;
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
