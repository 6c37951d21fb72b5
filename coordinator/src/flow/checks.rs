//! Which checks run on which tree, and what their results come to.

use serde_json::json;

use super::*;
use crate::policy::{ChangedTests, Check, Tolerance};

pub(super) const CHANGED_TESTS: &str =
    "it passes with its own tests and check settings, and fails with the base's";
pub(super) const MEND_IMAGE: &str =
    "Jobs have no network: install what is missing with the lane's `setup`, or name an `image` that has it.";

const SAME_FAILURES_WHEN_STUCK: u32 = 5;
const SAME_REPLIES_WHEN_STUCK: u32 = 3;

impl TreeResults {
    /// The trees that a check must pass on.
    fn trees_for(&self, check: &Check) -> Vec<crate::ids::ObjectId> {
        let mut trees =
            if check.behaviour { vec![self.with_base_tests, self.tree] } else { vec![self.with_base_config] };
        trees.dedup();
        trees
    }

    /// Whether a check fails in a way that the change's own tests and settings do not explain.
    pub(super) fn fails(&self) -> bool {
        self.failed().any(|run| !self.fails_only_with_base_tests(run))
    }

    fn failed(&self) -> impl Iterator<Item = &CheckResult> {
        self.checks.iter().filter(|run| run.status == CheckStatus::Fail)
    }

    /// Whether a failure shows only that the change alters what the base's tests expect.
    fn fails_only_with_base_tests(&self, failed: &CheckResult) -> bool {
        let as_is = |other: &&CheckResult| other.check == failed.check && other.tree == self.tree;
        self.checks.iter().find(as_is).is_some_and(|as_is| as_is.status != CheckStatus::Fail)
    }
}

impl Step {
    /// Starts the next batch of checks, or goes on when there is none.
    pub(super) fn run_checks(&mut self) {
        let policy = self.item.policy.clone();
        let Some(results) = self.item.results.clone() else { return self.enter(Phase::Gating) };
        let checks = || policy.plan.checks.iter().enumerate();
        let unknown_at_base = |(check, _): &(usize, _)| !self.item.run.at_base.contains_key(check);
        let at_base: Vec<_> =
            checks().filter(unknown_at_base).map(|(check, _)| JobRole::BaseCheck { check }).collect();
        if policy.plan.forgive_base_failures && !at_base.is_empty() {
            return self.work(at_base);
        }
        for verifiers in [false, true] {
            let batch = || checks().filter(|(_, check)| check.verifier == verifiers);
            let runs = batch()
                .flat_map(|(check, spec)| results.trees_for(spec).into_iter().map(move |tree| (check, tree)));
            let done = |run: &(usize, _)| results.checks.iter().any(|done| (done.check, done.tree) == *run);
            let to_run: Vec<_> =
                runs.filter(|run| !done(run)).map(|(check, tree)| JobRole::Check { check, tree }).collect();
            if !to_run.is_empty() {
                return self.work(to_run);
            }
            let is_blocking = |check: usize| {
                policy.plan.checks.get(check).is_some_and(|check| check.tolerance == Tolerance::Blocking)
            };
            let is_broken =
                |run: &&CheckResult| run.status == CheckStatus::CouldNotRun && is_blocking(run.check);
            let broken: Vec<_> = results.checks.iter().filter(is_broken).collect();
            if !broken.is_empty() {
                return self.assign_blame(&broken);
            }
            if results.fails() {
                break;
            }
        }
        self.checks_ended(&results);
    }

    pub(super) fn judge_checks(&mut self, results: &TreeResults) {
        if results.fails() {
            self.checks_failed(results);
        } else if results.failed().next().is_some() && !results.approved.contains(&Approvable::ChangedTests) {
            self.tests_changed(results);
        } else {
            self.run_reviews();
        }
    }

    /// A check that gave no verdict is the change's fault, unless it breaks down in the same way without it.
    fn assign_blame(&mut self, broken: &[&CheckResult]) {
        let at_base = &self.item.run.base_breakdowns;
        if let Some(run) = broken.iter().find(|run| at_base.get(&run.check) == Some(&run.breakdown)) {
            let name = self.item.policy.plan.checks.get(run.check).map_or("", |check| &check.name);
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
        let mut roles: Vec<_> = unknown.map(|run| JobRole::BaseCheck { check: run.check }).collect();
        roles.dedup();
        if !roles.is_empty() {
            return self.work(roles);
        }
        let runs = self.results_mut().into_iter().flat_map(|results| &mut results.checks);
        runs.filter(|run| broken.contains(&&**run)).for_each(|run| run.status = CheckStatus::Fail);
        self.run_checks();
    }

    pub(super) fn check_ended(&mut self, job: &Job, check: usize, report: Report) {
        let what = job.role.describe(&self.item);
        let mut data = report.record(job);
        let run = &mut self.item.run;
        run.wall_ms = run.wall_ms.saturating_add(run.check_spans.add(report.wall_ms, self.now));
        let breakdown = match (&report.end, &report.reading) {
            (_, Some(CheckReading::Tampered(why))) => return self.fail(Outcome::Tamper, why.clone()),
            (JobEnd::Tampered, _) => {
                return self.fail(Outcome::Tamper, format!("the harness was altered while {what} ran"));
            }
            (JobEnd::OutOfTime, _) if self.item.wall_left().is_zero() => {
                return self.over_budget("wall", &format!("{what} had not finished"));
            }
            (JobEnd::OutOfTime | JobEnd::Idle, _) => Some(Breakdown::Hung),
            (_, None) => Some(Breakdown::OutOfResources),
            (_, Some(CheckReading::AtBase { could_run: false, .. }))
            | (_, Some(CheckReading::Judged { status: CheckStatus::CouldNotRun, .. })) => {
                Some(Breakdown::Missing)
            }
            (_, Some(_)) => None,
        };
        if breakdown.is_none() {
            let longest = self.item.run.longest_check_ms.entry(check).or_default();
            *longest = report.wall_ms.max(*longest);
        }
        let JobRole::Check { tree, .. } = job.role else {
            let known = if let Some(CheckReading::AtBase { findings, .. }) = report.reading {
                findings
            } else {
                None
            };
            self.log("sensor_result", format!("{what} ran"), data);
            self.item.run.base_breakdowns.insert(check, breakdown);
            if self.item.policy.plan.forgive_base_failures {
                self.item.run.at_base.insert(check, known);
            }
            return self.when_all_checked();
        };
        let (status, findings, digest) = match report.reading {
            Some(CheckReading::Judged { status, findings, digest }) => (status, findings, digest),
            _ => {
                let why = report.failure().unwrap_or_default();
                let output = prompt::last_lines(&report.tail, TAIL_LINES);
                let findings = format!("{output}\n(stopped after {} s: {why})", report.wall_ms / 1000);
                (CheckStatus::CouldNotRun, findings.trim_start().into(), why)
            }
        };
        data["candidate"] = json!(self.item.lineage.tree);
        data["tree"] = json!(tree);
        data["status"] = json!(status);
        self.log("sensor_result", format!("{what}: {status}"), data);
        if let Some(results) = self.results_mut() {
            results.checks.push(CheckResult { check, tree, status, findings, digest, breakdown });
            results.checks.sort_by_key(|run| (run.check, run.tree == results.tree));
        }
        self.when_all_checked();
    }

    fn when_all_checked(&mut self) {
        if self.item.jobs().is_empty() {
            self.item.run.check_spans = Default::default();
            self.run_checks();
        } else if let Phase::Working { jobs } = &mut self.item.phase {
            // A parked check may take the slot that has come free.
            jobs.iter_mut().filter_map(|job| job.parked.as_mut()).for_each(|delay| delay.until = self.now);
        }
    }

    fn checks_failed(&mut self, results: &TreeResults) {
        let policy = self.item.policy.clone();
        let failed: Vec<_> = results.failed().collect();
        let mut names: Vec<_> =
            failed.iter().filter_map(|run| Some(policy.plan.checks.get(run.check)?.name.as_str())).collect();
        names.dedup();
        let findings = failed.last().map(|run| prompt::quote(&prompt::last_lines(&run.findings, 10)));
        let why = format!("{} still fails\n{}", names.join(", "), findings.unwrap_or_default());
        let failures: String = failed.iter().map(|run| format!("{} {}\n", run.check, run.digest)).collect();
        let Item { run, carryover, .. } = &mut self.item;
        let same_failures = run.same_failures.see(&failures);
        let same_reply = run.same_reply.see(&format!("{failures}{}", carryover.reply));
        if same_failures >= SAME_FAILURES_WHEN_STUCK
            || (same_reply >= SAME_REPLIES_WHEN_STUCK && !carryover.reply.is_empty())
        {
            self.log("stuck_detected", format!("the same failure {same_failures} times in a row"), json!({}));
            names.iter().for_each(|name| self.signature(&format!("stuck/sensor:{name}")));
            return self.fail(Outcome::Stuck, format!("the agent makes no progress, and {why}"));
        }
        self.send_back(prompt::failed_checks(&policy.plan, results), why);
    }

    fn tests_changed(&mut self, results: &TreeResults) {
        let plan = &self.item.policy.plan;
        let can_tell =
            !self.item.run.told_about_tests && self.takes_feedback() && self.spent_budget().is_none();
        if plan.changed_tests == ChangedTests::Hold || (!self.item.kind.pushes() && !can_tell) {
            self.results_mut().into_iter().for_each(|results| results.other_holds.push(CHANGED_TESTS.into()));
            self.run_reviews();
        } else if can_tell {
            let feedback = prompt::changed_tests(plan, results);
            self.item.run.told_about_tests = true;
            self.next_turn(feedback);
        } else {
            self.stop(
                Ask::Approval(Approvable::ChangedTests),
                format!("the change needs a person: {CHANGED_TESTS}"),
            );
        }
    }
}
