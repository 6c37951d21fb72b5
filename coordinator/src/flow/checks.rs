//! Which checks run on which tree, and what their results come to.

use serde_json::json;

use super::step::Step;
use super::*;
use crate::policy::{ChangedTests, Check, Tolerance};

pub(super) const CHANGED_TESTS: &str =
    "it passes with its own tests and check settings, and fails with the base's";
pub(super) const MEND_IMAGE: &str =
    "Jobs have no network: install what is missing with the lane's `setup`, or name an `image` that has it.";

const SAME_FAILURES_WHEN_STUCK: u32 = 5;
const SAME_REPLIES_WHEN_STUCK: u32 = 3;

impl Judged {
    /// The trees that a check must pass on.
    fn trees_for(&self, check: &Check) -> Vec<crate::ids::ObjectId> {
        let mut trees =
            if check.behaviour { vec![self.with_base_tests, self.tree] } else { vec![self.with_base_config] };
        trees.dedup();
        trees
    }

    /// Whether a failure shows only that the change alters what the base's tests expect.
    fn fails_only_with_base_tests(&self, failed: &Checked) -> bool {
        let as_is = |other: &&Checked| other.check == failed.check && other.tree == self.tree;
        self.checks.iter().find(as_is).is_some_and(|as_is| as_is.status != CheckStatus::Fail)
    }
}

impl Step {
    /// Starts the next batch of checks, or goes on when there is none.
    pub(super) fn run_checks(&mut self) {
        let basis = self.item.basis.clone();
        let Some(judged) = self.item.judged.clone() else { return self.enter(Phase::Gating) };
        let checks = || basis.plan.checks.iter().enumerate();
        let unknown_at_base = |(check, _): &(usize, _)| !self.item.run.at_base.contains_key(check);
        let at_base: Vec<_> =
            checks().filter(unknown_at_base).map(|(check, _)| Role::BaseCheck { check }).collect();
        if basis.plan.forgive_base_failures && !at_base.is_empty() {
            return self.work(Stage::Checks, at_base);
        }
        for verifiers in [false, true] {
            let batch = || checks().filter(|(_, check)| check.verifier == verifiers);
            let runs = batch()
                .flat_map(|(check, spec)| judged.trees_for(spec).into_iter().map(move |tree| (check, tree)));
            let done = |run: &(usize, _)| judged.checks.iter().any(|done| (done.check, done.tree) == *run);
            let to_run: Vec<_> =
                runs.filter(|run| !done(run)).map(|(check, tree)| Role::Check { check, tree }).collect();
            if !to_run.is_empty() {
                return self.work(Stage::Checks, to_run);
            }
            let is_blocking = |check: usize| {
                basis.plan.checks.get(check).is_some_and(|check| check.tolerance == Tolerance::Blocking)
            };
            let is_broken = |run: &&Checked| run.status == CheckStatus::CouldNotRun && is_blocking(run.check);
            let broken: Vec<_> = judged.checks.iter().filter(is_broken).collect();
            if !broken.is_empty() {
                return self.assign_blame(&broken);
            }
            let failed: Vec<_> = judged.checks.iter().filter(|run| run.status == CheckStatus::Fail).collect();
            if failed.iter().any(|run| !judged.fails_only_with_base_tests(run)) {
                return self.checks_failed(&judged, &failed);
            }
        }
        let tests_changed = judged.checks.iter().any(|run| run.status == CheckStatus::Fail);
        if self.item.train.is_some() {
            self.probed(None);
        } else if tests_changed && !judged.approved.contains(&Approvable::ChangedTests) {
            self.tests_changed(&judged);
        } else {
            self.run_reviews();
        }
    }

    /// A check that gave no verdict is the change's fault, unless it breaks down in the same way without it.
    fn assign_blame(&mut self, broken: &[&Checked]) {
        let at_base = &self.item.run.base_breakdowns;
        if let Some(run) = broken.iter().find(|run| at_base.get(&run.check) == Some(&run.breakdown)) {
            let name = self.item.basis.plan.checks.get(run.check).map_or("", |check| &check.name);
            let fix = match run.breakdown {
                Some(Breakdown::Hung) => "Mend the check, or raise its `timeout`, `max_wall` or `max_idle`.",
                Some(Breakdown::OutOfResources) => "Mend the check, or raise the worker's limit.",
                Some(Breakdown::Missing) | None => MEND_IMAGE,
            };
            let output = prompt::quote(&prompt::last_lines(&run.findings, 10));
            let reason = format!("check {name} could not run, with or without the change:\n{output}\n{fix}");
            return self.fail(Outcome::OperatorError, reason);
        }
        let unknown = broken.iter().filter(|run| !at_base.contains_key(&run.check));
        let mut roles: Vec<_> = unknown.map(|run| Role::BaseCheck { check: run.check }).collect();
        roles.dedup();
        if !roles.is_empty() {
            return self.work(Stage::Checks, roles);
        }
        let runs = self.item.judged.iter_mut().flat_map(|judged| &mut judged.checks);
        runs.filter(|run| broken.contains(&&**run)).for_each(|run| run.status = CheckStatus::Fail);
        self.run_checks();
    }

    pub(super) fn check_ended(&mut self, job: &Job, check: usize, report: Report) {
        let what = job.role.describe(&self.item);
        let mut data = report.record(job);
        let run = &mut self.item.run;
        run.wall_ms = run.wall_ms.saturating_add(run.checking.add(report.wall_ms, self.now));
        let breakdown = match (&report.ending, &report.reading) {
            (_, Some(Reading::Tampered(why))) => return self.fail(Outcome::Tamper, why.clone()),
            (Ending::Tampered, _) => {
                return self.fail(Outcome::Tamper, format!("the harness was altered while {what} ran"));
            }
            (Ending::OutOfTime, _) if self.item.wall_left().is_zero() => {
                return self.over_budget("wall", &format!("{what} had not finished"));
            }
            (Ending::OutOfTime | Ending::Idle, _) => Some(Breakdown::Hung),
            (_, None) => Some(Breakdown::OutOfResources),
            (_, Some(Reading::AtBase { could_run: false, .. }))
            | (_, Some(Reading::Judged { status: CheckStatus::CouldNotRun, .. })) => Some(Breakdown::Missing),
            (_, Some(_)) => None,
        };
        if breakdown.is_none() {
            let longest = self.item.run.longest_check_ms.entry(check).or_default();
            *longest = report.wall_ms.max(*longest);
        }
        let Role::Check { tree, .. } = job.role else {
            let known =
                if let Some(Reading::AtBase { findings, .. }) = report.reading { findings } else { None };
            self.log("sensor_result", format!("{what} ran"), data);
            self.item.run.base_breakdowns.insert(check, breakdown);
            if self.item.basis.plan.forgive_base_failures {
                self.item.run.at_base.insert(check, known);
            }
            return self.when_all_checked();
        };
        let (status, findings, digest) = match report.reading {
            Some(Reading::Judged { status, findings, digest }) => (status, findings, digest),
            _ => {
                let why = report.trouble().unwrap_or_default();
                let output = prompt::last_lines(&report.tail, 40);
                let findings = format!("{output}\n(stopped after {} s: {why})", report.wall_ms / 1000);
                (CheckStatus::CouldNotRun, findings.trim_start().into(), why)
            }
        };
        data["candidate"] = json!(self.item.lineage.tree);
        data["tree"] = json!(tree);
        data["status"] = json!(status);
        self.log("sensor_result", format!("{what}: {}", status.name()), data);
        if let Some(judged) = &mut self.item.judged {
            judged.checks.push(Checked { check, tree, status, findings, digest, breakdown });
            judged.checks.sort_by_key(|run| (run.check, run.tree == judged.tree));
        }
        self.when_all_checked();
    }

    fn when_all_checked(&mut self) {
        if self.item.jobs().is_empty() {
            self.item.run.checking = Default::default();
            self.run_checks();
        } else if let Phase::Working { jobs, .. } = &mut self.item.phase {
            // The slot that has come free may be for one of them.
            jobs.iter_mut().filter_map(|job| job.parked.as_mut()).for_each(|delay| delay.until = self.now);
        }
    }

    fn checks_failed(&mut self, judged: &Judged, failed: &[&Checked]) {
        let basis = self.item.basis.clone();
        if self.item.train.is_some() {
            return self.probed(Some(prompt::findings(&basis.plan, judged)));
        }
        let mut names: Vec<_> =
            failed.iter().filter_map(|run| Some(basis.plan.checks.get(run.check)?.name.as_str())).collect();
        names.dedup();
        let findings = failed.last().map(|run| prompt::quote(&prompt::last_lines(&run.findings, 10)));
        let why = format!("{} still fails\n{}", names.join(", "), findings.unwrap_or_default());
        let failures: String = failed.iter().map(|run| format!("{} {}\n", run.check, run.digest)).collect();
        let run = &mut self.item.run;
        let same_failures = run.same_failures.see(&failures);
        let same_reply = run.same_reply.see(&format!("{failures}{}", run.reply));
        if same_failures >= SAME_FAILURES_WHEN_STUCK
            || (same_reply >= SAME_REPLIES_WHEN_STUCK && !run.reply.is_empty())
        {
            self.log("stuck_detected", format!("the same failure {same_failures} times in a row"), json!({}));
            names.iter().for_each(|name| self.signature(&format!("stuck/sensor:{name}")));
            return self.fail(Outcome::Stuck, format!("the agent makes no progress, and {why}"));
        }
        self.send_back(prompt::failed_checks(&basis.plan, judged), why);
    }

    fn tests_changed(&mut self, judged: &Judged) {
        let plan = &self.item.basis.plan;
        let can_tell =
            !self.item.run.told_about_tests && self.takes_feedback() && self.spent_budget().is_none();
        if plan.changed_tests == ChangedTests::Hold || (self.item.shadow().is_some() && !can_tell) {
            self.item.judged.iter_mut().for_each(|judged| judged.other_holds.push(CHANGED_TESTS.into()));
            self.run_reviews();
        } else if can_tell {
            let feedback = prompt::changed_tests(plan, judged);
            self.item.run.told_about_tests = true;
            self.next_turn(feedback);
        } else {
            self.wait(
                Ask::Approval(Approvable::ChangedTests),
                format!("the change needs a person: {CHANGED_TESTS}"),
            );
        }
    }
}
