//! What the lane's `when` makes of an outcome, or of news from CI and reviewers.

use serde_json::json;

use super::step::Step;
use super::*;
use crate::policy::{Action, Kind, Reaction, Trigger};

impl Step {
    /// Ends a run that did not converge.
    pub(super) fn fail(&mut self, outcome: Outcome, reason: String) {
        self.set_outcome(outcome);
        if !matches!(outcome, Outcome::Budget | Outcome::Stuck) {
            self.signature(&format!("outcome/{}", outcome.name()));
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
            let ask = if self.item.pull().is_some() { Ask::Ci } else { Ask::Help };
            return self.wait(ask, "the run changed nothing".into());
        }
        self.log("converged", "the change passes", json!({ "tree": self.item.lineage.tree }));
        self.react(Trigger::Converged, "the change passes, and the lane does not propose it".into(), None);
    }

    /// `evidence` is what a resumed agent is told.
    pub(super) fn react(&mut self, trigger: Trigger, reason: String, evidence: Option<String>) {
        if let Some(shadow) = self.item.shadow().cloned().filter(|_| trigger == Trigger::Converged) {
            return self.grade(&shadow, true, "it would have been proposed".into());
        } else if self.item.request.purpose != Purpose::Propose {
            return self.wait(Ask::Help, reason);
        }
        let used = self.item.ledger.reactions.get(&trigger).copied().unwrap_or(0);
        let affordable = self.item.allowance().exhausted().is_none();
        let action = match self.item.basis.plan.reactions.on(trigger) {
            Reaction::Retry { times: most, .. } | Reaction::Resume { max: most, .. }
                if used < most && affordable =>
            {
                self.item.ledger.reactions.insert(trigger, used + 1);
                self.log(
                    "rerun",
                    format!("run again ({} of {most}): {reason}", used + 1),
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
                self.wait(Ask::Ci, reason)
            }
            Action::Propose | Action::Comment | Action::Escalate => self.wait(Ask::Help, reason),
            Action::Quarantine => self.wait(Ask::Quarantine, reason),
            Action::Close => self.end(End::Closed, reason),
        }
    }

    fn run_again(&mut self, trigger: Trigger, reason: &str, evidence: Option<String>) {
        let resumes = matches!(self.item.basis.plan.reactions.on(trigger), Reaction::Resume { .. });
        self.item.outcome = None;
        self.item.judged = None;
        if resumes {
            self.new_run_with(evidence.unwrap_or_else(|| prompt::earlier_attempt(reason)));
        } else {
            self.item.run = Run { feedback: prompt::earlier_attempt(reason), ..Run::default() };
            let lineage = &self.item.lineage;
            let untouched = || Lineage { tree: lineage.origin, ..lineage.clone() };
            self.item.lineage = self.item.restart_from.clone().unwrap_or_else(untouched);
        }
        if self.needs_triage() {
            self.work(Stage::Triage, [Role::Triage { again: false }]);
        } else if self.item.lineage.branch_exists {
            self.follow_up(FollowUp::Merge { base: false });
        } else {
            self.work(Stage::Turn, [Role::Turn]);
        }
    }
}

impl Item {
    pub fn adopts(&self) -> bool {
        self.basis.plan.kind == Kind::Adopt
    }
}
