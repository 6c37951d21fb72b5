//! What the gate, the checks and the reviewers have found of one tree.

use serde::{Deserialize, Serialize};

use super::{Approvable, Assessment};
use crate::gate::{Decision, Verdict};
use crate::ids::ObjectId;
use crate::is_default;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TreeResults {
    pub tree: ObjectId,
    /// `None` for a train's tree, each part of which has passed a gate of its own.
    pub verdict: Option<Verdict>,
    /// `tree` with the base's check configuration, and with its tests and fixtures too.
    pub with_base_config: ObjectId,
    pub with_base_tests: ObjectId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checks: Vec<CheckResult>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reviews: Vec<ReviewResult>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub other_holds: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub approved: Vec<Approvable>,
}

/// The gate's word that a tree may be published. Only [`TreeResults::passing_verdict`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PassingVerdict {
    tree: ObjectId,
}

impl PassingVerdict {
    pub fn tree(self) -> ObjectId {
        self.tree
    }
}

impl TreeResults {
    pub(super) fn new(tree: ObjectId) -> Self {
        Self {
            tree,
            verdict: None,
            with_base_config: tree,
            with_base_tests: tree,
            checks: Vec::new(),
            reviews: Vec::new(),
            other_holds: Vec::new(),
            approved: Vec::new(),
        }
    }

    pub fn passing_verdict(&self) -> Option<PassingVerdict> {
        (self.verdict.as_ref()?.decision != Decision::Refused).then_some(PassingVerdict { tree: self.tree })
    }

    pub fn holds(&self) -> Vec<String> {
        let of_gate = self.verdict.iter().flat_map(|verdict| verdict.reasons(Decision::Held));
        of_gate.chain(self.other_holds.clone()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckResult {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CheckStatus {
    Pass,
    Fail,
    /// It failed with forgiven findings only.
    Known,
    /// It failed, and its tolerance lets the change through.
    Reported,
    CouldNotRun,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReviewResult {
    pub reviewer: usize,
    pub assessment: Assessment,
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
