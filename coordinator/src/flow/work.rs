//! The work in progress: its rules, its commits, and the run that is making it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Breakdown;
use super::check_spans::CheckSpans;
use crate::compact::compact;
use crate::ids::{BlobName, ObjectId, Time};
use crate::is_default;
use crate::policy::{Plan, check};

/// The rules, and where they came from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResolvedPolicy {
    pub plan: Plan,
    /// The default branch's commit that gave them.
    pub commit: ObjectId,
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
    pub baseline_tree: ObjectId,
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
    /// No change yet, on `commit` of the branch `target`.
    pub fn untouched(target: String, commit: ObjectId, tree: ObjectId, branch: String) -> Self {
        Self {
            target,
            base: commit,
            parent: commit,
            merged: None,
            baseline_tree: tree,
            tree,
            pack: None,
            branch,
            branch_exists: false,
            replaces: None,
            from_dropped: Vec::new(),
            fork: None,
        }
    }

    /// Where the next push expects to find the branch.
    pub fn branch_head(&self) -> Option<ObjectId> {
        self.branch_exists.then(|| self.replaces.unwrap_or(self.parent))
    }
}

compact! {
    /// One attempt to converge. Turns and time are budgeted by the run, and a new run keeps none of this.
    pub struct Run {
        pub turns: u32,
        pub wall_ms: u64,
        pub check_spans: CheckSpans,
        /// Jobs in a row that never reported.
        pub lost: u32,
        /// What the next turn is told.
        pub feedback: String,
        /// Changes of the last turn that are not in the tree, with the reasons.
        pub uncarried: Vec<String>,
        /// The gated tree is the one that the run started from.
        pub changed_nothing: bool,
        /// The agent's answer, until the gate has said whether its turn changed anything too.
        pub answer: Option<String>,
        pub same_failures: Streak,
        pub same_reply: Streak,
        pub told_about_tests: bool,
        /// What each check finds at the base, where the lane forgives that.
        pub at_base: BTreeMap<usize, Option<check::Findings>>,
        /// How each check ended at the base, where it has run there.
        pub base_breakdowns: BTreeMap<usize, Option<Breakdown>>,
        /// The longest that each check has taken to reach a verdict.
        pub longest_check_ms: BTreeMap<usize, u64>,
        pub failed_reviews: u32,
        /// By name, the images of the run's first job. A tag that moves later changes nothing.
        pub pins: BTreeMap<String, ImagePin>,
        /// When jobs first and last met something that was down, if none has worked since.
        pub outage: Option<(Time, Time)>,
        /// Since when the provider has turned every job away for a limit.
        pub limited_since: Option<Time>,
    }
}

compact! {
    /// What goes with the change from one run to the next, unless that starts afresh.
    pub struct Carryover {
        pub conversation: Option<Conversation>,
        /// The conversation knows an older ticket.
        pub ticket_changed: bool,
        /// What the agent last said of the change, and its commit's subject, until that is published.
        pub reply: String,
        pub subject: String,
        /// The agent's replies to reviewers, until the change that they speak of is pushed.
        pub replies: Vec<super::turn_report::Reply>,
        /// How the pull request stood when this work on it began.
        pub following: Option<super::Following>,
        /// Paths that a merge left for the agent to settle.
        pub conflicts: Vec<String>,
        /// The environment is set up from the candidate's manifests, which the gate has let through.
        pub dependencies: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePin {
    pub id: String,
    /// Its manifest in a registry, or empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub digest: String,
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
