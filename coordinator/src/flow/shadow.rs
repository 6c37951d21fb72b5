//! A shadow attempt: a run on work that people have already done, graded by the tests that came with it.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::step::Step;
use super::*;
use crate::ids::ObjectId;
use crate::policy::Tolerance;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shadow {
    /// The human fix, and its first parent.
    pub fix: ObjectId,
    pub base: ObjectId,
    pub brings_tests: bool,
}

/// A tree that is given the fix's tests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Base,
    Fix,
    Attempt,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    pub converged: bool,
    reason: String,
    /// It was neither cancelled nor stopped by an operator's mistake, so it says something of the lane.
    pub counts: bool,
    /// Whether each check passed on each subject. `None` is one that could not run.
    results: Vec<(Subject, Option<bool>)>,
}

impl Trial {
    /// `None` unless the tests tell a fix from no fix.
    pub fn passes_fix_tests(&self) -> Option<bool> {
        let on =
            |subject| self.results.iter().filter(move |(on, _)| *on == subject).map(|(_, passed)| *passed);
        let telling = on(Subject::Base).any(|passed| passed == Some(false))
            && on(Subject::Fix).all(|passed| passed == Some(true));
        let all_ran = self.counts && on(Subject::Attempt).all(|passed| passed.is_some());
        (telling && all_ran)
            .then(|| self.converged && on(Subject::Attempt).all(|passed| passed == Some(true)))
    }
}

impl Step {
    /// Where any other item would be proposed, or would wait for a person.
    pub(super) fn grade(&mut self, shadow: &Shadow, converged: bool, reason: String) {
        let could_run = self.item.trial.is_none() && self.item.outcome != Some(Outcome::OperatorError);
        let trial =
            self.item.trial.get_or_insert(Trial { converged, reason, counts: false, results: Vec::new() });
        trial.results.clear();
        let subjects = [Subject::Base, Subject::Fix].into_iter().chain(converged.then_some(Subject::Attempt));
        let checks = self.item.basis.plan.checks.iter().enumerate();
        let checks = checks.filter(|(_, check)| check.behaviour && check.tolerance == Tolerance::Blocking);
        let roles: Vec<_> = checks
            .flat_map(|(check, _)| subjects.clone().map(move |on| Role::FixTests { check, on }))
            .collect();
        if shadow.brings_tests && could_run && !roles.is_empty() {
            self.item.run.wall_ms = 0;
            self.work(Stage::Grading, roles);
        } else {
            self.end_trial();
        }
    }

    pub(super) fn fix_tests_ended(&mut self, job: &Job, on: Subject, report: &Report) {
        let passed = match report.ending {
            Ending::Exited(code) if !matches!(code, 126 | 127) => Some(code == 0),
            _ => None,
        };
        let mut data = report.record(job);
        data["passed"] = json!(passed);
        let word = passed.map_or("could_not_run", |passed| if passed { "pass" } else { "fail" });
        self.log("sensor_result", format!("{}: {word}", job.role.describe(&self.item)), data);
        self.item.trial.get_or_insert_default().results.push((on, passed));
        if self.item.jobs().is_empty() {
            self.end_trial();
        }
    }

    fn end_trial(&mut self) {
        let counts = !matches!(self.item.outcome, Some(Outcome::OperatorError | Outcome::Aborted))
            && self.item.run.lost == 0;
        let trial = self.item.trial.get_or_insert_default();
        trial.counts = counts;
        let reason = trial.reason.clone();
        self.end(End::Closed, format!("a shadow attempt; {reason}"));
    }
}
