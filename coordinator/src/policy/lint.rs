//! Everything that is wrong with a set of lanes, and every key in them that has no effect.

use bstr::BString;

use super::Refusal;
use super::document::Problem;
use super::format::{Action as Written, Pr};
use super::harness::{Harness, HarnessRef};
use super::lanes::{Lane, Lanes};
use super::operator::Ceiling;
use super::plan::{Action, Plan, Runner};
use super::resolve::reactions::{MAX_RESUMES, action};
use super::resolve::{Misfit, Resolver};
use super::values::{Either, Glob};
use super::ynf::{GATEWAY_NAMES, LANE_KEYS, without_effect};
use crate::gate::{Globs, Restriction};

#[derive(Debug, Default)]
pub struct Lint {
    pub errors: Vec<Problem>,
    pub notes: Vec<Problem>,
}

/// With no `ceiling`, what the default one would refuse is only a note.
/// `harness` reads a lane's harness, or gives `None` when it cannot be reached from here.
pub fn lint(
    lanes: &Lanes,
    ceiling: Option<&Ceiling>,
    mut harness: impl FnMut(&HarnessRef) -> Option<Result<Harness, Refusal>>,
) -> Lint {
    let mut lint = Lint::default();
    if let Some(defaults) = lanes.shared.root.at("defaults") {
        lint.notes = without_effect(defaults, "defaults", &LANE_KEYS);
    }
    for lane in lanes.lanes.values() {
        match lane {
            Ok(lane) => lint.lane(lane, ceiling, &mut harness),
            Err(problems) => lint.errors.extend(problems.0.iter().cloned()),
        }
    }
    for problems in [&mut lint.errors, &mut lint.notes] {
        problems.sort();
        problems.dedup();
    }
    lint
}

/// The path patterns that match none of the repository's `files`, which is how a misspelt one looks.
pub fn unmatched_patterns(lanes: &Lanes, files: &[BString]) -> Vec<Problem> {
    let unmatched = |key: &str, list: &[Glob]| -> Vec<(String, String)> {
        let matches_any = |pattern: &[String]| {
            let (allowed, restricted) = (Globs::new(pattern), Restriction::new(pattern));
            files.iter().any(|file| {
                if key == "pr.allowed_paths" { allowed.matches(file) } else { restricted.covers(file) }
            })
        };
        let unused = list.iter().zip(0..).filter(|(glob, _)| !matches_any(std::slice::from_ref(&glob.0)));
        let message = |glob: &Glob| format!("`{}` matches no file in the repository", glob.0);
        unused.map(|(glob, at)| (format!("{key}.{at}"), message(glob))).collect()
    };
    let in_rules = |pr: &Pr| {
        let lists = [
            ("pr.protected_paths", &pr.protected_paths),
            ("pr.allowed_paths", &pr.allowed_paths),
            ("pr.append_only_paths", &pr.append_only_paths),
            ("pr.review_paths", &pr.review_paths),
        ];
        lists.map(|(key, list)| unmatched(key, list.as_deref().unwrap_or_default())).concat()
    };
    let in_defaults = |(path, why)| lanes.shared.root.problem("", &format!("defaults.{path}"), why);
    let mut notes: Vec<_> = in_rules(&lanes.shared.defaults.pr).into_iter().map(in_defaults).collect();
    for lane in lanes.lanes.values().flatten() {
        let reviewers = lane.written.review.stages();
        let of_reviewers = reviewers.flat_map(|(path, _, it)| unmatched(&format!("{path}.paths"), &it.paths));
        let found = in_rules(&lane.written.pr).into_iter().chain(of_reviewers);
        notes.extend(found.map(|(path, why)| lane.problem(&path, why)));
    }
    notes
}

impl Lint {
    fn lane(
        &mut self,
        lane: &Lane,
        ceiling: Option<&Ceiling>,
        read: &mut impl FnMut(&HarnessRef) -> Option<Result<Harness, Refusal>>,
    ) {
        let default = Ceiling::default();
        let (ceiling_known, ceiling) = (ceiling.is_some(), ceiling.unwrap_or(&default));
        let harness_key = format!("{}.harness", lane.written.run.agent_key());
        let problems = |refusal| match refusal {
            Refusal::Invalid(problems) => problems.0,
            refusal => vec![lane.problem(&harness_key, refusal.to_string())],
        };
        let admitted = lane.harness_ref().filter(|harness| ceiling.admit_harness(harness).is_ok());
        let harness = admitted.and_then(read);
        if admitted.is_some() && harness.is_none() {
            let message = "the harness was not read, so the lane's fit to it is not checked";
            self.notes.push(lane.problem(&harness_key, message));
        }
        let harness = harness.and_then(|it| it.map_err(|refusal| self.errors.extend(problems(refusal))).ok());
        self.notes.extend(harness.iter().flat_map(|harness| harness.notes.iter().cloned()));
        self.notes.extend(without_effect(&lane.node, &format!("lanes.{}", lane.name()), &LANE_KEYS));

        let mut resolver = Resolver::new(lane, harness.as_ref(), ceiling, None);
        match resolver.plan() {
            Ok(plan) => self.notes.extend(lane_notes(lane, &plan)),
            Err(refusal) => self.errors.extend(problems(refusal)),
        }
        for Misfit { path, why, by_ceiling } in resolver.misfits {
            if by_ceiling && !ceiling_known {
                self.notes
                    .push(lane.problem(&path, format!("the operator must allow this: by default, {why}")));
            } else {
                self.errors.push(lane.problem(&path, why));
            }
        }
    }
}

fn lane_notes(lane: &Lane, plan: &Plan) -> Vec<Problem> {
    let (run, mut notes) = (&lane.written.run, Vec::new());
    let mut note = |path: &str, message: &str| notes.push(lane.problem(path, message));
    let egress = run.egress.as_ref().or(lane.shared.defaults.egress.as_ref());
    if plan.environment.setup.is_empty() && egress.is_some_and(|egress| !egress.hosts().is_empty()) {
        note("run.egress", "no effect: only `setup` has a network, and this lane has none");
    }
    let has_grant = plan.runner.grant().is_some();
    for name in run.env.iter().map(AsRef::as_ref).filter(|name| has_grant && GATEWAY_NAMES.contains(name)) {
        note(
            "run.env",
            &format!("no effect: {name} stays outside the container, and the gateway adds the key"),
        );
    }
    match plan.runner {
        Runner::Agent(_) if run.command.is_some() => {
            note("run.command", "no effect: the agent runs, unless `runner: command` is set")
        }
        Runner::Command(_) if run.agent().is_some() => {
            note(run.agent_key(), "the command runs, so only this block's harness, scopes and budgets apply")
        }
        _ => {}
    }
    let harness_known = plan.harness.is_some() || lane.harness_ref().is_none();
    if has_grant && harness_known && !plan.has_blocking_check() {
        note("checks", "the lane has no blocking check, so every change that passes the gate is proposed");
    }
    for (trigger, reaction) in &lane.written.when {
        let path = format!("when.{}", trigger.key());
        let (written, unbounded) = match reaction {
            Either::Short(written) => (Some(*written), false),
            Either::Long(repeat) => (repeat.then, repeat.resume_with.is_some() && repeat.max.is_none()),
        };
        let escalates = |written| action(plan.kind, *trigger, written) == Action::Escalate;
        if written != Some(Written::Escalate) && written.is_some_and(escalates) {
            let why =
                "only converged work is proposed, by open_pr when originating and push_commit when adopting";
            note(&path, &format!("this escalates: {why}"));
        }
        if unbounded {
            note(&path, &format!("with no `max`, the agent resumes at most {MAX_RESUMES} times"));
        }
    }
    notes
}
