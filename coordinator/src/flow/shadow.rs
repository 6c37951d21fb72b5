//! Shadow runs: attempts at work that people have already done, graded by the tests that came with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;
use crate::compact::compact;
use crate::ids::{self, ObjectId};
use crate::policy::Tolerance;

compact! {
    /// Its attempts are its children.
    pub struct ShadowRun {
        /// What users know the run by.
        pub name: String,
        /// Decides which patch of a pair is shown first, and never leaves the coordinator.
        pub salt: String,
        /// Empty once the run has started.
        pub to_start: Vec<ShadowAttempt>,
        /// Why each other ticket was not tried.
        pub skipped: Vec<String>,
        /// People's grades, by attempt.
        pub grades: BTreeMap<ItemId, String>,
    }
}

impl ShadowRun {
    /// A name for an attempt that does not lead to its item, and whether the agent's patch is shown first.
    pub fn blind(&self, attempt: ItemId) -> (String, bool) {
        let digest = ids::digest(format!("{} {attempt}", self.salt));
        (digest[..12].to_owned(), digest.ends_with(|digit| digit < '8'))
    }

    pub(super) fn note_refusal(&mut self, news: &ChildNews, started: usize) {
        if let ChildNews::Refused { count, reason } = news {
            self.skipped.push(format!("the last {count} of {}: {reason}", started + count));
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShadowAttempt {
    pub ticket: Arc<Ticket>,
    /// The human fix, and its first parent.
    pub fix: ObjectId,
    pub base: ObjectId,
    pub brings_tests: bool,
    /// Begins when the agent's work ends.
    pub grading: Option<Grading>,
}

/// How the agent's work ended.
pub(super) enum Attempted {
    Converged,
    Stopped(String),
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
pub struct Grading {
    pub converged: bool,
    reason: String,
    /// The attempt was neither cancelled nor stopped by an operator's mistake, so it says something of the lane.
    pub counts: bool,
    /// Whether each check passed on each subject. `None` is one that could not run.
    results: Vec<(Subject, Option<bool>)>,
}

impl Grading {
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
    pub(super) fn start_attempts(&mut self, attempts: Vec<ShadowAttempt>) {
        for attempt in attempts {
            self.create_child(ItemKind::ShadowAttempt(attempt), self.item.request.submitted_by.clone());
        }
        self.await_children();
    }

    /// A grade is kept for the lane's `retention`.
    pub(super) fn graded(&mut self, attempt: ItemId, grade: String) {
        if let ItemKind::ShadowRun(run) = &mut self.item.kind {
            run.grades.insert(attempt, grade);
            self.item.task_at = Some(self.now + self.item.policy.plan.retention.0);
        }
    }

    fn grading(&mut self) -> Option<&mut Grading> {
        if let ItemKind::ShadowAttempt(attempt) = &mut self.item.kind {
            attempt.grading.as_mut()
        } else {
            None
        }
    }

    /// Comes where a proposal would be published, or would wait for a person.
    pub(super) fn grade(&mut self, attempted: Attempted) {
        let ItemKind::ShadowAttempt(attempt) = &mut self.item.kind else { return };
        let (converged, reason) = match attempted {
            Attempted::Converged => (true, "it would have been proposed".into()),
            Attempted::Stopped(reason) => (false, reason),
        };
        // A second call means that the grading itself has stopped.
        let can_test = attempt.brings_tests
            && attempt.grading.is_none()
            && self.item.outcome != Some(Outcome::OperatorError);
        attempt.grading.get_or_insert(Grading { converged, reason, ..Grading::default() }).results.clear();
        let subjects = [Subject::Base, Subject::Fix].into_iter().chain(converged.then_some(Subject::Attempt));
        let checks = self.item.policy.plan.checks.iter().enumerate();
        let checks = checks.filter(|(_, check)| check.behaviour && check.tolerance == Tolerance::Blocking);
        let roles: Vec<_> = checks
            .flat_map(|(check, _)| subjects.clone().map(move |on| JobRole::FixTests { check, on }))
            .collect();
        if can_test && !roles.is_empty() {
            self.item.run.wall_ms = 0;
            self.work(roles);
        } else {
            self.end_grading();
        }
    }

    pub(super) fn fix_tests_ended(&mut self, job: &Job, on: Subject, report: &Report) {
        let passed = match report.end {
            JobEnd::Exited(code) if !report.end.lacks_program() => Some(code == 0),
            _ => None,
        };
        let mut data = report.record(job);
        data["passed"] = json!(passed);
        let word = passed.map_or("could_not_run", |passed| if passed { "pass" } else { "fail" });
        self.log("sensor_result", format!("{}: {word}", job.role.describe(&self.item)), data);
        self.grading().into_iter().for_each(|grading| grading.results.push((on, passed)));
        if self.item.jobs().is_empty() {
            self.end_grading();
        }
    }

    fn end_grading(&mut self) {
        let counts = !matches!(self.item.outcome, Some(Outcome::OperatorError | Outcome::Aborted))
            && self.item.run.lost == 0;
        let Some(grading) = self.grading() else { return };
        grading.counts = counts;
        let reason = grading.reason.clone();
        self.end(End::Closed, format!("a shadow attempt; {reason}"));
    }
}
