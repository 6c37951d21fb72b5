//! Triage before the work and review before proposing: jobs that answer, and whose edits are thrown away.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;
use crate::gate::Restriction;
use crate::policy::{self, Runner};

/// How many opening braces, from a reply's end, are tried as the start of its verdict.
pub(super) const MAX_BRACES: usize = 200;
const MAX_REASON_CHARS: usize = 2000;

/// One reviewer's verdict: a finding for each criterion, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assessment(pub Vec<Finding>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub criterion: String,
    pub pass: bool,
    pub reason: String,
}

impl Assessment {
    pub fn passes(&self) -> bool {
        self.0.iter().all(|finding| finding.pass)
    }

    fn single(criterion: &str, pass: bool, reason: String) -> Self {
        Self(vec![Finding { criterion: criterion.into(), pass, reason }])
    }

    /// Reads the last JSON object in `reply` that carries the seal.
    fn parse(reply: &str, seal: &str, criteria: &[String]) -> Result<Self, &'static str> {
        #[derive(Deserialize)]
        struct Answer {
            seal: String,
            criteria: Vec<Judgement>,
        }
        #[derive(Deserialize)]
        struct Judgement {
            number: usize,
            verdict: String,
            reason: String,
        }
        let objects = reply.rmatch_indices('{').take(MAX_BRACES);
        let mut answers = objects
            .filter_map(|(at, _)| serde_json::Deserializer::from_str(&reply[at..]).into_iter().next()?.ok());
        let answer: Answer =
            answers.find(|answer: &Answer| answer.seal == seal).ok_or("it gave no sealed verdict")?;
        if answer.criteria.len() != criteria.len() {
            return Err("its verdict does not have one line for each criterion");
        }
        let findings = criteria.iter().zip(1..).map(|(criterion, number)| {
            let line = answer
                .criteria
                .iter()
                .find(|line| line.number == number)
                .ok_or("its verdict skips a criterion")?;
            if !matches!(line.verdict.as_str(), "PASS" | "FAIL") || line.reason.trim().is_empty() {
                return Err("a criterion lacks PASS or FAIL, or a reason");
            }
            let reason = line.reason.chars().take(MAX_REASON_CHARS).collect();
            Ok(Finding { criterion: criterion.clone(), pass: line.verdict == "PASS", reason })
        });
        findings.collect::<Result<_, _>>().map(Self)
    }

    /// An agent answers in the form that it was asked for, and a command by its exit code.
    fn from_report(
        stage: &policy::Stage,
        job: &Job,
        report: &Report,
        criteria: &[String],
    ) -> Result<Self, String> {
        match (&stage.runner, &report.end) {
            (Runner::Command(_), JobEnd::Exited(code @ (0 | 1))) => {
                Ok(Self::single(&stage.name, *code == 0, prompt::last_lines(&report.tail, TAIL_LINES)))
            }
            (Runner::Agent(_), JobEnd::Exited(0)) => {
                let seal = job.grant.as_ref().ok_or("it was never granted")?;
                Ok(Self::parse(&report.reply, &seal.seal, criteria)?)
            }
            _ => Err(report.failure().unwrap_or_default()),
        }
    }

    fn objections(&self) -> impl Iterator<Item = &Finding> {
        self.0.iter().filter(|finding| !finding.pass)
    }
}

impl Step {
    pub(super) fn needs_triage(&self) -> bool {
        self.item.policy.plan.triage.is_some() && !self.item.ledger.triaged
    }

    pub(super) fn triage_ended(&mut self, job: &Job, again: bool, report: &Report) {
        let policy = self.item.policy.clone();
        let Some(stage) = &policy.plan.triage else { return self.work([JobRole::Turn]) };
        let assessment = Assessment::from_report(stage, job, report, &prompt::triage_criteria());
        self.log_assessment(job, report, &assessment);
        match assessment {
            Ok(assessment) => {
                // A person who retries after the questions has overruled them.
                self.item.ledger.triaged = true;
                if assessment.passes() {
                    return self.work([JobRole::Turn]);
                }
                let questions: Vec<_> =
                    assessment.objections().map(|finding| finding.reason.as_str()).collect();
                self.stop(Ask::Answer, format!("triage has questions:\n{}", questions.join("\n")));
            }
            Err(_) if !again => self.enqueue(JobRole::Triage { again: true }),
            Err(why) => self.fail(Outcome::Error, format!("triage gave no answer: {why}")),
        }
    }

    pub(super) fn run_reviews(&mut self) {
        // A name that had to be quoted may match no glob as it is written, so it concerns everyone.
        let concerns = |globs: &Restriction| {
            self.item.changed_paths().any(|path| path.starts_with('"') || globs.covers(path.as_bytes()))
        };
        let reviewers = self.item.policy.plan.review.reviewers.iter().enumerate();
        let concerned = reviewers
            .filter(|(_, stage)| stage.paths.is_empty() || concerns(&Restriction::new(&stage.paths)));
        let roles: Vec<_> =
            concerned.map(|(reviewer, _)| JobRole::Review { reviewer, again: false }).collect();
        if roles.is_empty() || self.item.run.changed_nothing { self.converged() } else { self.work(roles) }
    }

    pub(super) fn review_ended(&mut self, job: &Job, reviewer: usize, again: bool, report: &Report) {
        let policy = self.item.policy.clone();
        let Some(stage) = policy.plan.review.reviewers.get(reviewer) else {
            return self.enter(Phase::Gating);
        };
        let assessment = Assessment::from_report(stage, job, report, &prompt::review_criteria(&self.item));
        self.log_assessment(job, report, &assessment);
        let assessment = match assessment {
            Ok(assessment) => assessment,
            Err(_) if !again => return self.enqueue(JobRole::Review { reviewer, again: true }),
            Err(why) => Assessment::single(NO_VERDICT, false, why),
        };
        if let Some(results) = self.results_mut() {
            results.reviews.push(ReviewResult { reviewer, assessment });
            results.reviews.sort_by_key(|review| review.reviewer);
        }
        if self.item.jobs().is_empty() {
            self.count_votes();
        }
    }

    fn count_votes(&mut self) {
        let policy = self.item.policy.clone();
        let review = &policy.plan.review;
        let reviews = self.item.results.iter().flat_map(|results| &results.reviews);
        let votes: Vec<_> = reviews
            .filter_map(|vote| Some((review.reviewers.get(vote.reviewer)?, &vote.assessment)))
            .filter(|(stage, _)| !stage.advisory)
            .collect();
        let (required, own): (Vec<_>, Vec<_>) = votes.iter().partition(|(stage, _)| stage.required);
        let passes = |votes: &[&(_, &Assessment)]| votes.iter().filter(|(_, vote)| vote.passes()).count();
        if passes(&required) == required.len() && passes(&own) >= review.passes_needed(own.len()) {
            return self.converged();
        }
        let objections =
            || votes.iter().flat_map(|(stage, vote)| vote.objections().map(move |finding| (stage, finding)));
        let lines: Vec<_> = objections()
            .map(|(by, it)| format!("{}, on \"{}\": {}", by.name, it.criterion, it.reason))
            .collect();
        // A reviewer's silence is nothing that the coder can mend.
        let mendable = objections().any(|(_, finding)| finding.criterion != NO_VERDICT);
        let list = prompt::bullets(&lines);
        self.item.ledger.failed_reviews.push(crate::text::clip(&list, proposal::MAX_REVIEW_BYTES));
        self.item.run.failed_reviews += 1;
        let rounds_left = self.item.run.failed_reviews < review.rounds;
        if mendable && rounds_left && self.takes_feedback() && self.spent_budget().is_none() {
            self.next_turn(prompt::failed_review(&list));
        } else {
            self.signature("review/failed");
            self.stop(Ask::Approval(Approvable::FailedReview), format!("the change failed review:\n{list}"));
        }
    }

    fn log_assessment(&mut self, job: &Job, report: &Report, assessment: &Result<Assessment, String>) {
        let mut data = report.record(job);
        data["tree"] = json!(self.item.lineage.tree);
        data["findings"] = json!(assessment.as_ref().ok());
        let verdict = match assessment {
            Ok(assessment) => if assessment.passes() { "PASS" } else { "FAIL" }.to_owned(),
            Err(why) => format!("no verdict, since {why}"),
        };
        self.log("verdict", format!("{}: {verdict}", job.role.describe(&self.item)), data);
    }
}

const NO_VERDICT: &str = "giving a verdict";
