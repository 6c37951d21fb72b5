//! An item: one ticket in one lane. All of this is stored, so a field's name is part of the format.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::*;
use crate::compact::compact;
use crate::ids::{BlobName, ObjectId};
use crate::is_default;
use crate::policy::{DEFAULT_COST_MICROS, Trigger};
use crate::pull::PullNumber;

/// The fields that serialising skips can be large. The store writes each of them apart, and only when it changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub id: ItemId,
    #[serde(skip_serializing)]
    pub request: Arc<Request>,
    #[serde(skip_serializing)]
    pub kind: ItemKind,
    #[serde(skip_serializing, rename = "basis")]
    pub policy: Arc<ResolvedPolicy>,
    /// What is known of `lineage.tree`. It is dropped whenever that tree changes.
    #[serde(skip_serializing)]
    pub results: Option<Arc<TreeResults>>,
    #[serde(skip_serializing)]
    pub ledger: Ledger,
    #[serde(default, skip_serializing)]
    pub discussion: Arc<Discussion>,
    pub created_at: Time,
    pub updated_at: Time,
    pub phase: Phase,
    /// Grows with each change of phase, which makes the results of earlier tasks stale.
    pub epoch: u32,
    /// When the phase's task is next due.
    pub task_at: Option<Time>,
    /// Why that task has had to be put off.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure: Option<TaskFailure>,
    pub outcome: Option<Outcome>,
    pub lineage: Lineage,
    /// The lineage as it was last pushed, which is where a retry starts from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restart_from: Option<Lineage>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub run: Run,
    #[serde(default, skip_serializing_if = "is_default")]
    pub carryover: Carryover,
    #[serde(default, skip_serializing_if = "is_default")]
    pub proposal: Option<Proposal>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub notice: Notice,
    #[serde(default, skip_serializing_if = "is_default")]
    pub family: Family,
    #[serde(default, skip_serializing_if = "is_default")]
    pub listening: Listening,
}

compact! {
    /// When to read the comments on the item's ticket and pull request.
    pub struct Listening {
        pub retry: Retry,
        /// Grows with each nudge.
        pub revision: u32,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskFailure {
    /// How often in a row the task has failed, and how many of the latest failures were unexpected.
    pub failures: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unexpected: u32,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proposal {
    pub commit: ObjectId,
    pub pull: Option<PullRef>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PullRef {
    pub number: PullNumber,
    pub url: String,
}

compact! {
    /// What adds up over all of an item's runs.
    pub struct Ledger {
        pub turns: u32,
        pub jobs: u32,
        pub usage: Usage,
        /// What had been spent when a person last gave the item new budgets, and when that was.
        pub written_off: Usage,
        pub restarted_at: Option<Time>,
        pub model: String,
        /// What the agent said when its pull request was opened.
        pub summary: String,
        pub latest: Summary,
        pub reactions: BTreeMap<Trigger, u32>,
        /// Merges that were forced on the item since a person last stepped in.
        pub merges: u32,
        /// What each job printed, by its number.
        pub transcripts: BTreeMap<u32, BlobName>,
        /// Reasons to hold the proposal that outlast any one tree.
        pub holds: Vec<String>,
        /// Whether the item has ever waited for room, and so may occupy slots.
        pub paced: bool,
        pub triaged: bool,
        /// The objections of each review round that failed.
        pub failed_reviews: Vec<String>,
        /// The branch has commits that are not Gantry's, and that no gate has seen.
        pub shares_branch: bool,
    }
}

impl Item {
    pub fn new(id: ItemId, new: NewItem, resolution: &Resolution, now: Time) -> Self {
        Self {
            id,
            request: Arc::new(new.request),
            kind: new.kind,
            policy: resolution.policy.clone(),
            results: None,
            ledger: Ledger::default(),
            created_at: now,
            updated_at: now,
            phase: Phase::Resolving(Restart::Afresh),
            epoch: 0,
            task_at: None,
            failure: None,
            outcome: None,
            lineage: resolution.lineage.clone(),
            restart_from: None,
            run: Run::default(),
            carryover: Carryover::default(),
            proposal: None,
            notice: Notice::default(),
            family: Family::default(),
            listening: Listening::default(),
            discussion: Arc::default(),
        }
    }

    /// The item less the times at which it is next looked at. A step that changes only those decides nothing.
    pub fn without_timers(&self) -> Self {
        let mut item = Self { task_at: None, listening: Listening::default(), ..self.clone() };
        if let Phase::Working { jobs } = &mut item.phase {
            jobs.iter_mut().filter_map(|job| job.parked.as_mut()).for_each(|delay| delay.until = Time(0));
        }
        item
    }

    pub fn adopts(&self) -> bool {
        self.policy.plan.kind == crate::policy::Kind::Adopt
    }

    /// The paths that the gated change touches.
    pub fn changed_paths(&self) -> impl Iterator<Item = &str> {
        let verdicts = self.results.iter().flat_map(|results| &results.verdict);
        verdicts.flat_map(|verdict| &verdict.paths).map(|changed| changed.path.as_str())
    }

    /// Whether other jobs can draw on one of its caps meanwhile.
    pub fn shares_caps(&self) -> bool {
        self.daily_caps().is_some() || self.jobs().len() > 1
    }

    pub fn pull(&self) -> Option<&PullRef> {
        self.proposal.as_ref()?.pull.as_ref()
    }

    /// Names the lane in caps, slots and statistics.
    pub fn lane_key(&self) -> String {
        lane_key(&self.request.repository, &self.request.lane)
    }

    /// Whether ending it would throw work away.
    pub fn has_change(&self) -> bool {
        self.lineage.tree != self.lineage.baseline_tree || self.proposal.is_some()
    }

    /// The commit of the target branch that the pushed branch stands on.
    pub fn published_base(&self) -> ObjectId {
        self.restart_from.as_ref().unwrap_or(&self.lineage).base
    }

    /// What is left of the item's own caps.
    pub fn allowance(&self) -> Allowance {
        let budgets = &self.policy.plan.budgets;
        Allowance { tokens: budgets.tokens, cost_micros: budgets.cost_micros.or(Some(DEFAULT_COST_MICROS)) }
            .after(self.ledger.usage.minus(self.ledger.written_off))
    }

    /// The lane's caps for one day, if it has any.
    pub fn daily_caps(&self) -> Option<Allowance> {
        let budgets = &self.policy.plan.budgets;
        Allowance::of_caps(budgets.daily_tokens, budgets.daily_cost_micros)
    }

    /// Items of one lane with other caps have queues of their own, so a raised cap waits behind no old one.
    pub fn daily_need(&self) -> Option<Need> {
        let Allowance { tokens, cost_micros } = self.daily_caps()?;
        Some(Need::DailyBudget(format!("{} {tokens} {}", self.lane_key(), cost_micros.unwrap_or(u64::MAX))))
    }

    /// Why a person must read the change before it lands.
    pub fn holds(&self) -> Vec<String> {
        let partial = self.ledger.latest.is_partial.then(|| turn_report::PARTIAL.to_owned());
        self.lasting_holds().into_iter().chain(partial).collect()
    }

    /// Those that no later report of the agent's can lift.
    pub(super) fn lasting_holds(&self) -> Vec<String> {
        let of_tree = self.results.iter().flat_map(|results| results.holds());
        let mut holds: Vec<_> = of_tree.filter(|hold| !self.ledger.holds.contains(hold)).collect();
        holds.extend(self.ledger.holds.iter().cloned());
        holds
    }
}
