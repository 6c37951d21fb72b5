//! What the lane's `when` makes of an outcome, or of news from CI and reviewers.

use serde_json::json;

use super::*;
use crate::policy::{Action, Reaction, Trigger};

impl Step {
    /// Ends a run that did not converge.
    pub(super) fn fail(&mut self, outcome: Outcome, reason: String) {
        self.set_outcome(outcome);
        if !matches!(outcome, Outcome::Budget | Outcome::Stuck) {
            self.signature(&format!("outcome/{outcome}"));
        }
        let trigger = match outcome {
            Outcome::Budget => Trigger::Budget,
            Outcome::Stuck => Trigger::Stuck,
            Outcome::Tamper => Trigger::Tamper,
            Outcome::OperatorError => Trigger::OperatorError,
            Outcome::Aborted => Trigger::Aborted,
            Outcome::Error | Outcome::Converged => Trigger::Error,
        };
        self.react(trigger, reason, None);
    }

    /// Ends a run whose tree has passed the gate, the checks and the reviewers.
    pub(super) fn converged(&mut self) {
        self.set_outcome(Outcome::Converged);
        if self.item.run.changed_nothing {
            if self.tell_urgent_news() {
                return;
            } else if let Some(answer) = self.item.run.answer.take().filter(|_| self.item.kind.pushes()) {
                return self.answered(answer);
            }
            self.post_replies();
            let ask = if self.item.pull().is_some() { Ask::OpenPull } else { Ask::Help };
            return self.stop(ask, "the run changed nothing".into());
        }
        self.log("converged", "the change passes", json!({ "tree": self.item.lineage.tree }));
        self.passed();
    }

    pub(super) fn react_to_passing(&mut self) {
        self.react(Trigger::Converged, "the change passes, and the lane does not propose it".into(), None);
    }

    /// `evidence` is what a resumed agent is told.
    pub(super) fn react(&mut self, trigger: Trigger, reason: String, evidence: Option<String>) {
        if !self.item.kind.pushes() {
            return self.stop(Ask::Help, reason);
        }
        let used = self.item.ledger.reactions.get(&trigger).copied().unwrap_or(0);
        let affordable = self.item.allowance().exhausted().is_none();
        let action = match self.item.policy.plan.reactions.on(trigger) {
            Reaction::Retry { times: limit, .. } | Reaction::Resume { max: limit, .. }
                if used < limit && affordable =>
            {
                self.item.ledger.reactions.insert(trigger, used + 1);
                self.log(
                    "rerun",
                    format!("run again ({} of {limit}): {reason}", used + 1),
                    json!({ "trigger": trigger }),
                );
                return self.run_again(trigger, &reason, evidence);
            }
            Reaction::Act(action)
            | Reaction::Retry { then: action, .. }
            | Reaction::Resume { then: action, .. } => action,
        };
        match action {
            // Only a change that passed is ever proposed, whatever a lane asks.
            Action::Propose if trigger == Trigger::Converged => self.propose(),
            Action::Comment if matches!(self.item.phase, Phase::Following(_)) => self.remark(reason),
            Action::Escalate
                if matches!(trigger, Trigger::CiFailed | Trigger::NoCi | Trigger::ChangesRequested) =>
            {
                // For a person's resume.
                self.item.run.feedback = evidence.unwrap_or_default();
                self.stop(Ask::OpenPull, reason)
            }
            Action::Propose | Action::Comment | Action::Escalate => self.stop(Ask::Help, reason),
            Action::Quarantine => self.stop(Ask::Quarantine, reason),
            Action::Close => self.end(End::Closed, reason),
        }
    }

    fn run_again(&mut self, trigger: Trigger, reason: &str, evidence: Option<String>) {
        let resumes = matches!(self.item.policy.plan.reactions.on(trigger), Reaction::Resume { .. });
        self.item.outcome = None;
        self.item.results = None;
        if resumes {
            self.new_run(Restart::KeepWork, evidence.unwrap_or_else(|| prompt::earlier_attempt(reason)));
        } else {
            self.new_run(Restart::Afresh, prompt::earlier_attempt(reason));
            let lineage = &self.item.lineage;
            let untouched = || Lineage { tree: lineage.baseline_tree, ..lineage.clone() };
            self.item.lineage = self.item.restart_from.clone().unwrap_or_else(untouched);
        }
        if self.needs_triage() {
            self.work([JobRole::Triage { again: false }]);
        } else if self.item.lineage.branch_exists {
            self.follow_up(NextWork::Merge(MergeFrom::Branch));
        } else {
            self.work([JobRole::Turn]);
        }
    }
}
