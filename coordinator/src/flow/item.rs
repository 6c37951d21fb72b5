//! An item: one ticket in one lane. All of this is stored, so a field's name is part of the format.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Allowance, Basis, Judged, Lineage, Need, Notice, Outcome, Phase, Purpose, Request, Resolution, Run,
    Shadow, Train, Trial, Usage, lane_key,
};
use crate::ids::{BlobName, ItemId, ObjectId, Time};
use crate::is_default;
use crate::policy::{DEFAULT_COST_MICROS, Trigger};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub id: ItemId,
    /// Like `basis` it is large and seldom changes, so the store writes it apart from the rest.
    #[serde(skip_serializing)]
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
    #[serde(skip_serializing)]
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
    /// How far an attempt to publish got, until its result is known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub push: Option<Push>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trouble {
    pub failures: u32,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Push {
    /// The remote may or may not have the commit.
    Begun,
    Done,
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
    /// What the agent said when its pull request was opened.
    #[serde(skip_serializing_if = "is_default")]
    pub summary: String,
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
            push: None,
            proposal: None,
            ledger: Ledger::default(),
            notice: Notice::default(),
            train: None,
            trial: None,
        }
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

    /// Whether ending it would throw work away.
    pub fn has_change(&self) -> bool {
        self.lineage.tree != self.lineage.origin || self.proposal.is_some()
    }

    /// The commit of the target branch that the pushed branch stands on.
    pub fn published_base(&self) -> ObjectId {
        self.restart_from.as_ref().unwrap_or(&self.lineage).base
    }

    /// What is left of the item's own caps.
    pub fn allowance(&self) -> Allowance {
        let budgets = &self.basis.plan.budgets;
        Allowance { tokens: budgets.tokens, cost_micros: budgets.cost_micros.or(Some(DEFAULT_COST_MICROS)) }
            .after(self.ledger.usage.minus(self.ledger.written_off))
    }

    /// The lane's caps for one day, if it has any.
    pub fn daily_caps(&self) -> Option<Allowance> {
        let budgets = &self.basis.plan.budgets;
        Allowance::of_caps(budgets.daily_tokens, budgets.daily_cost_micros)
    }

    /// Items of one lane with other caps have queues of their own, so a raised cap waits behind no old one.
    pub fn daily_need(&self) -> Option<Need> {
        let Allowance { tokens, cost_micros } = self.daily_caps()?;
        Some(Need::DailyBudget(format!("{} {tokens} {}", self.lane_key(), cost_micros.unwrap_or(u64::MAX))))
    }

    /// Why a person must read the change before it lands.
    pub fn holds(&self) -> Vec<String> {
        let of_tree = self.judged.iter().flat_map(Judged::holds);
        let mut holds: Vec<_> = of_tree.filter(|hold| !self.ledger.holds.contains(hold)).collect();
        holds.extend(self.ledger.holds.iter().cloned());
        holds
    }
}
