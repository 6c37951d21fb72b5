//! The merge train: an item that checks approved heads together, bisects a failure, and lands the rest.

use std::collections::VecDeque;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;
use crate::compact::compact;
use crate::ids::ObjectId;
use crate::pull::PullNumber;

const MAX_BASE_MOVES: u32 = 10;

compact! {
    pub struct Train {
        pub approved: Vec<PullNumber>,
        /// Approved by marking the pull request ready, so making it a draft again takes the approval back.
        pub on_green: bool,
        /// Those of the first pull request's ticket, so that the lane has the checks that it had there.
        pub labels: Vec<String>,
        /// The pull requests that have yet to land, in order.
        pub queue: VecDeque<QueuedPull>,
        /// The default branch's tree now, and as each of the queue would leave it.
        pub trees: VecDeque<ObjectId>,
        /// How many of the queue the checks passed with, and the fewest that they failed with.
        pub passes_with: Option<usize>,
        pub fails_with: Option<usize>,
        /// What the checks said when they failed.
        pub findings: String,
        pub landed: Vec<PullNumber>,
        /// Each with the reason.
        pub dropped: Vec<String>,
        /// How often the default branch has moved under the train.
        pub base_moves: u32,
    }
}

/// The queue, combined on the default branch as it is now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub lineage: Lineage,
    pub trees: Vec<ObjectId>,
    pub dropped: Vec<(PullNumber, String)>,
    /// Those of the dropped that do not fit the default branch itself, and that their agents can mend now.
    pub send_back: Vec<QueuedPull>,
    pub already_landed: Vec<PullNumber>,
}

/// What became of the first pull request in the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MergeResult {
    /// `as_predicted` says whether the default branch now has the tree that was checked.
    Landed {
        commit: ObjectId,
        as_predicted: bool,
    },
    BaseMoved,
    FailsChecks,
    Dropped(String),
}

impl Batch {
    pub fn on(lineage: Lineage) -> Self {
        Self {
            trees: vec![lineage.tree],
            lineage,
            dropped: Vec::new(),
            send_back: Vec::new(),
            already_landed: Vec::new(),
        }
    }
}

impl Train {
    pub fn new(queue: Vec<QueuedPull>, labels: &[String]) -> Self {
        let approved = queue.iter().map(|queued| queued.pull).collect();
        Self { approved, labels: labels.to_vec(), queue: queue.into(), ..Self::default() }
    }

    pub(super) fn title(&self) -> String {
        format!("Land {}", Vec::from_iter(self.approved.iter().map(|pull| format!("#{pull}"))).join(", "))
    }

    /// Whether the checks have passed on a tree that holds the first of the queue.
    pub fn first_passes(&self) -> bool {
        self.passes_with > Some(0)
    }

    /// How many of the queue to check next, until the first that fails is known.
    fn next_probe(&self) -> Option<usize> {
        match (self.passes_with, self.fails_with) {
            (None, None) => Some(self.queue.len()),
            (None, Some(failing)) => failing.checked_sub(1).map(|_| failing / 2),
            (Some(passing), Some(failing)) if failing - passing > 1 => Some((passing + failing) / 2),
            (Some(_), _) => None,
        }
    }
}

impl Step {
    /// Only a train reaches this file's steps: `kind.rs` and the train's own phases lead here.
    fn train(&mut self) -> &mut Train {
        let ItemKind::Train(train) = &mut self.item.kind else { unreachable!("the item is no train") };
        train
    }

    pub(super) fn start_train(&mut self) {
        let by = self.item.request.submitted_by.clone();
        let data = json!({ "by": by, "cars": self.train().queue });
        self.log("approved", format!("{by} approved these heads"), data);
        self.build_batch();
    }

    fn build_batch(&mut self) {
        let Train { queue, landed, dropped, .. } = self.train().clone();
        if !queue.is_empty() {
            return self.enter(Phase::BuildingBatch);
        }
        let count = format!("{} of {} landed", landed.len(), landed.len() + dropped.len());
        let end = if landed.is_empty() { End::Closed } else { End::Merged };
        self.end(end, [count, prompt::bullets(&dropped)].join("\n").trim_end().into());
    }

    fn drop_pull(&mut self, pull: PullNumber, why: &str) {
        self.log("dropped", format!("#{pull} does not land: {why}"), json!({ "pull_request": pull }));
        self.train().queue.retain(|queued| queued.pull != pull);
        self.train().dropped.push(format!("#{pull}: {why}"));
    }

    fn count_landed(&mut self, pull: PullNumber, commit: Option<ObjectId>) {
        self.log("landed", format!("#{pull} landed"), json!({ "pull_request": pull, "commit": commit }));
        self.train().queue.retain(|queued| queued.pull != pull);
        self.train().landed.push(pull);
    }

    pub(super) fn batch_built(&mut self, batch: Batch) {
        batch.already_landed.iter().for_each(|pull| self.count_landed(*pull, None));
        batch.dropped.iter().for_each(|(pull, why)| self.drop_pull(*pull, why));
        for QueuedPull { item, head, .. } in batch.send_back {
            self.notify(item, Notification::SentBack { head, findings: None });
        }
        self.item.lineage = batch.lineage;
        let train = self.train();
        (train.trees, train.passes_with, train.fails_with) = (batch.trees.into(), None, None);
        if train.queue.is_empty() { self.build_batch() } else { self.probe() }
    }

    fn probe(&mut self) {
        let train = self.train();
        match train.next_probe().and_then(|count| train.trees.get(count).copied()) {
            Some(tree) => {
                self.new_run(Restart::Afresh, String::new());
                let item = &mut self.item;
                item.lineage.tree = tree;
                item.carryover.dependencies = item.policy.plan.environment.allow_dependency_changes
                    && tree != item.lineage.baseline_tree;
                item.results = Some(Arc::new(TreeResults::new(tree)));
                self.run_checks();
            }
            None if train.passes_with.is_some() => self.enter(Phase::Landing),
            None => self
                .end(End::Closed, "the default branch fails the checks without any of these changes".into()),
        }
    }

    pub(super) fn probed(&mut self, results: &TreeResults) {
        let findings = results.fails().then(|| prompt::findings(&self.item.policy.plan, results));
        let verdict = if findings.is_some() { "fail" } else { "pass" };
        let train = self.train();
        let count = train.next_probe();
        match findings {
            Some(findings) => (train.fails_with, train.findings) = (count, findings),
            None => train.passes_with = count,
        }
        let message = format!("the checks {verdict} with the first {}", count.unwrap_or(0));
        self.log("probe", message, json!({ "cars": count }));
        self.probe();
    }

    pub(super) fn merge_tried(&mut self, result: MergeResult) {
        let Some(QueuedPull { item, pull, head }) = self.train().queue.front().cloned() else {
            return self.build_batch();
        };
        match result {
            MergeResult::FailsChecks => {
                let findings = Some(self.train().findings.clone());
                self.notify(item, Notification::SentBack { head, findings });
                self.drop_pull(pull, "it fails the checks together with what has landed");
                self.build_batch();
            }
            MergeResult::Dropped(why) => {
                self.post(Message::Wake(item));
                self.drop_pull(pull, &why);
                self.build_batch();
            }
            MergeResult::BaseMoved => self.base_moved(),
            MergeResult::Landed { commit, as_predicted } => {
                self.post(Message::Wake(item));
                self.count_landed(pull, Some(commit));
                if as_predicted { self.land_next() } else { self.base_moved() }
            }
        }
    }

    fn land_next(&mut self) {
        let train = self.train();
        train.trees.pop_front();
        for count in [&mut train.passes_with, &mut train.fails_with].into_iter().flatten() {
            *count = count.saturating_sub(1);
        }
        if train.queue.is_empty() { self.build_batch() } else { self.enter(Phase::Landing) }
    }

    fn base_moved(&mut self) {
        let train = self.train();
        train.base_moves += 1;
        if train.base_moves > MAX_BASE_MOVES {
            return self.end(End::Closed, "the default branch keeps moving; plan the rest again".into());
        } else if !train.queue.is_empty() {
            self.log("base_moved", "the default branch has moved, so the rest is checked again", json!({}));
        }
        self.build_batch();
    }
}
