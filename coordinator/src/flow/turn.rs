//! A turn's end, the gate's verdict on it, and the way back for another.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::*;
use crate::gate::Decision;
use crate::policy::check::BASELINE_DIR;

/// A command may claim any name, and it goes into commits, comments and the keys of statistics.
const LONGEST_MODEL_NAME: usize = 300;

impl Step {
    /// However a turn ends, what it did stays with the item.
    pub(super) fn keep_work(&mut self, job: &Job, report: &Report) {
        let item = &mut self.item;
        if let Some((tree, pack)) = report.change.clone() {
            (item.lineage.tree, item.lineage.pack) = (tree, Some(pack));
            item.carryover.dependencies = false;
        }
        item.results = None;
        item.run.uncarried = report.uncarried.clone();
        item.carryover.reply = report.reply.clone();
        // Waiting for a provider costs no time, and the next try is asked what this one was.
        if !report.got_no_answer() {
            item.carryover.conversation = report.conversation.clone().or(item.carryover.conversation.take());
            item.run.wall_ms = item.run.wall_ms.saturating_add(report.wall_ms);
        }
        let claimed_model = report.result_file.as_ref().map(|claim| &claim.model);
        if let Some(model) =
            [Some(&report.model), claimed_model].into_iter().flatten().find(|name| !name.is_empty())
        {
            item.ledger.model = crate::text::clip(model, LONGEST_MODEL_NAME);
        }
        let will_go_on = match report.end {
            JobEnd::Refused(_) | JobEnd::Misconfigured(_) => true,
            JobEnd::OutOfAllowance => item.allowance().exhausted().is_none() && item.daily_caps().is_some(),
            _ => false,
        };
        let what = JobRole::Turn.describe(item);
        if !will_go_on {
            item.run.turns += 1;
            item.ledger.turns += 1;
            item.run.feedback.clear();
            item.carryover.ticket_changed = false;
            Arc::make_mut(&mut item.discussion).told = job.grant.as_ref().map_or(0, |grant| grant.remarks);
            self.count(Statistic::Turns, 1);
        }
        let mut data = report.record(job);
        data["tree"] = json!(self.item.lineage.tree);
        let how = if report.failure().is_none() { "ended" } else { "stopped" };
        let spent = if report.usage.is_zero() { String::new() } else { format!(": {}", report.usage) };
        if !report.reply.is_empty() {
            self.log("assistant_message", report.reply.clone(), json!({}));
        }
        self.log("turn_end", format!("{what} {how}{spent}"), data);
    }

    pub(super) fn turn_ended(&mut self, report: &Report) {
        let claim = report.result_file.as_ref().filter(|claim| !claim.outcome.is_empty());
        match (&report.end, claim, report.failure()) {
            (JobEnd::OutOfTime, ..) => self.over_budget("wall", ""),
            (JobEnd::Idle, _, Some(why)) => {
                self.escalate(Outcome::Stuck, format!("the turn was stopped: {why}"))
            }
            (JobEnd::Exited(_), Some(claim), _) => match claim.outcome.parse() {
                Ok(outcome) => self.turn_reported(outcome, claim),
                Err(_) => {
                    let reason = format!(
                        "the command reported `{:.40}`\n{}",
                        claim.outcome,
                        prompt::quote(&claim.detail)
                    );
                    self.fail(claim.outcome.parse().unwrap_or(Outcome::Error), reason);
                }
            },
            (end, _, Some(why)) if end.lacks_program() => {
                self.fail(
                    Outcome::OperatorError,
                    format!("the command could not run: {why}\n{}", checks::MEND_IMAGE),
                );
            }
            (_, _, Some(why)) => self.fail(Outcome::Error, format!("the turn failed: {why}")),
            (_, _, None) => self.enter(Phase::Gating),
        }
    }

    pub(super) fn gated(&mut self, gated: Gated) {
        let Gated { verdict, with_base_config, with_base_tests, unchanged, unsettled, dependencies } = gated;
        let tree = self.item.lineage.tree;
        let refusals =
            [verdict.reasons(Decision::Refused), std::mem::take(&mut self.item.run.uncarried)].concat();
        let decision = if refusals.is_empty() { verdict.decision } else { Decision::Refused };
        let tampered = verdict.paths.iter().any(|path| path.path.to_lowercase().starts_with(BASELINE_DIR));
        let files = verdict.paths.len();
        let data =
            json!({ "tree": tree, "decision": decision, "paths": verdict.paths, "refusals": refusals });
        self.log(
            "gate",
            format!("gate: {decision}, {files} file{} changed", if files == 1 { "" } else { "s" }),
            data,
        );
        let mut other_holds = Vec::new();
        if decision != Decision::Refused && self.item.policy.plan.environment.allow_dependency_changes {
            self.item.carryover.dependencies = dependencies;
            other_holds.extend(dependencies.then(|| "it changes dependencies".to_owned()));
        }
        self.item.results = Some(Arc::new(TreeResults {
            verdict: Some(verdict),
            with_base_config,
            with_base_tests,
            other_holds,
            ..TreeResults::new(tree)
        }));
        self.item.carryover.conflicts = unsettled.clone();

        if decision == Decision::Refused {
            self.count(Statistic::GateRefusals, 1);
            self.refused(&refusals, tampered);
        } else if !unsettled.is_empty() {
            let why = format!("conflict markers remain in {}", unsettled.join(", "));
            self.send_back(prompt::conflicts(&unsettled), why);
        } else if !self.tell_urgent_news() {
            self.item.run.changed_nothing = unchanged;
            if unchanged && !self.takes_feedback() { self.converged() } else { self.run_checks() }
        }
    }

    fn refused(&mut self, refusals: &[String], tampered: bool) {
        let list = prompt::bullets(refusals);
        if tampered {
            self.log("tamper_detected", "the change edits a sensor's baseline", json!({}));
            self.fail(Outcome::Tamper, format!("the change edits a sensor's baseline:\n{list}"));
        } else if self.takes_feedback() && self.spent_budget().is_none() {
            self.hold_proposal(format!("an earlier version was refused by the gate ({})", refusals[0]));
            self.next_turn(prompt::refusal(&list));
        } else {
            self.signature("gate/refused");
            self.escalate(Outcome::Error, format!("the gate refused the change:\n{list}"));
        }
    }

    pub(super) fn takes_feedback(&self) -> bool {
        self.item.policy.plan.runner.grant().is_some()
    }

    /// The name of a budget that allows no further turn.
    pub(super) fn spent_budget(&self) -> Option<&'static str> {
        let (budgets, run) = (&self.item.policy.plan.budgets, &self.item.run);
        if run.turns >= budgets.turns {
            Some("turns")
        } else if self.item.wall_left().is_zero() {
            Some("wall")
        } else {
            self.item.allowance().exhausted()
        }
    }

    /// Gives the agent another turn if it can have one. Otherwise the run ends, because of `why`.
    pub(super) fn send_back(&mut self, feedback: String, why: String) {
        match self.spent_budget() {
            _ if !self.takes_feedback() => self.fail(Outcome::Error, why),
            Some(cap) => self.over_budget(cap, &why),
            None => self.next_turn(feedback),
        }
    }

    pub(super) fn next_turn(&mut self, feedback: String) {
        let headline = feedback.lines().next().unwrap_or_default();
        self.log("feedback_sent", format!("sent back: {headline}"), json!({ "feedback": feedback }));
        self.item.run.feedback = feedback;
        self.work([JobRole::Turn]);
    }

    pub(super) fn over_budget(&mut self, cap: &str, why: &str) {
        let harness = self.item.policy.plan.harness.as_ref();
        let harness = harness.map(|harness| format!("/harness:{}@{}", harness.name, harness.version));
        self.log("budget_exceeded", format!("max_{cap} is used up"), json!({ "cap": cap }));
        self.signature(&format!("budget/{cap}{}", harness.unwrap_or_default()));
        let joint = if why.is_empty() { "" } else { ", and " };
        self.fail(Outcome::Budget, format!("max_{cap} is used up{joint}{why}"));
    }
}

impl Item {
    /// How long a job may run. A check that the change hangs must leave time for the turn that mends it, and one
    /// that is only slow must not pass for hung.
    pub fn time_for(&self, role: JobRole) -> Duration {
        let left = self.wall_left();
        match (role.check(&self.policy.plan).map(|check| check.timeout), role) {
            (Some(Some(timeout)), _) => timeout.0.min(left),
            (Some(None), JobRole::Check { check, .. } | JobRole::FixTests { check, .. }) => {
                let longest = self.run.longest_check_ms.get(&check).copied().unwrap_or_default();
                Duration::from_millis(longest).saturating_mul(2).clamp(left / 2, left)
            }
            _ => left,
        }
    }

    pub fn wall_left(&self) -> Duration {
        self.policy.plan.budgets.wall.0.saturating_sub(Duration::from_millis(self.run.wall_ms))
    }
}
