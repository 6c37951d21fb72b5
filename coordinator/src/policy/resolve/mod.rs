//! Merges the operator's ceiling, the harness and a lane into one plan. Each layer can only tighten the one above.

mod budgets;
mod checks;
mod environment;
mod origins;
pub(super) mod reactions;

use super::document::unknown;
use super::format::{self, AutoApprove, VendorName};
use super::harness::{Focus, Harness, Sensors};
use super::lanes::Lane;
use super::operator::Ceiling;
use super::plan::*;
use super::values::{Count, UpTo, text, texts};
use super::{Refusal, placeholders, ynf};
pub use origins::Origin;
use origins::origins;
use reactions::reaction;

#[derive(Clone, Debug, serde::Serialize)]
pub struct Resolved {
    pub plan: Plan,
    pub origins: Vec<Origin>,
}

/// `harness` is the one that the lane names. With no `labels`, placeholders stay as they are written.
pub fn resolve(
    lane: &Lane,
    harness: Option<&Harness>,
    ceiling: &Ceiling,
    labels: Option<&[String]>,
) -> Result<Resolved, Refusal> {
    if lane.harness_ref().is_some() && harness.is_none() {
        return Err(Refusal::Unfit(format!("the harness of lane `{}` was not read", lane.name())));
    }
    let mut resolver = Resolver::new(lane, harness, ceiling, labels);
    let plan = resolver.plan()?;
    if !resolver.misfits.is_empty() {
        let describe = |Misfit { path, why, .. }| format!("lanes.{}.{path}: {why}", lane.name());
        let misfits = resolver.misfits.into_iter().map(describe);
        return Err(Refusal::Unfit(misfits.collect::<Vec<_>>().join("\n")));
    }
    if let Some(refusal) = resolver.label_refusal {
        return Err(refusal);
    }
    Ok(Resolved { origins: origins(&resolver, &plan), plan })
}

/// A key of the lane that does not fit.
pub(super) struct Misfit {
    pub path: String,
    pub why: String,
    /// Whether another ceiling could allow it.
    pub by_ceiling: bool,
}

pub(super) struct Resolver<'a> {
    lane: &'a Lane,
    harness: Option<&'a Harness>,
    ceiling: &'a Ceiling,
    labels: Option<&'a [String]>,
    sensors: Option<&'a Sensors>,
    /// Where each budget came from.
    budget_origins: Vec<Origin>,
    pub misfits: Vec<Misfit>,
    label_refusal: Option<Refusal>,
}

impl<'a> Resolver<'a> {
    pub fn new(
        lane: &'a Lane,
        harness: Option<&'a Harness>,
        ceiling: &'a Ceiling,
        labels: Option<&'a [String]>,
    ) -> Self {
        Self {
            lane,
            harness,
            ceiling,
            labels,
            sensors: None,
            budget_origins: Vec::new(),
            misfits: Vec::new(),
            label_refusal: None,
        }
    }

    fn misfit(&mut self, path: impl Into<String>, why: impl Into<String>) {
        self.misfits.push(Misfit { path: path.into(), why: why.into(), by_ceiling: false });
    }

    fn over_ceiling(&mut self, path: &str, why: String) {
        self.misfits.push(Misfit { path: path.to_owned(), why, by_ceiling: true });
    }

    fn agent_misfit(&mut self, key: &str, why: impl Into<String>) {
        self.misfit(format!("{}.{key}", self.lane.written.run.agent_key()), why);
    }

    /// The plan is sound only if no misfit has been recorded.
    pub fn plan(&mut self) -> Result<Plan, Refusal> {
        let (lane, shared) = (&self.lane.written, &*self.lane.shared);
        let (defaults, built_in) = (&shared.defaults, Plan::default());
        let (focus, profile) = self.focus_and_profile();
        let runner = self.runner(focus);
        let vendor = if let Runner::Agent(agent) = &runner { agent.vendor } else { self.default_vendor() };
        let stop = lane.stop.as_ref().or(defaults.stop.as_ref());
        let branch_draft = shared.branch_rules.as_ref().is_some_and(|(pr, _)| pr.draft == Some(true));
        let pr_layers = shared.branch_rules.iter().map(|(pr, _)| pr);
        let pr_reviewers = lane.pr.reviewers.as_ref().or(defaults.pr.reviewers.as_ref());
        let min_sample = stop.and_then(|stop| stop.min_sample);
        let no_ci_after = lane.no_ci_after.or(defaults.no_ci_after).or(built_in.no_ci_after);
        let reactions = lane.when.iter().map(|(on, written)| (*on, reaction(lane.kind, *on, written)));
        let mut plan = Plan {
            lane: self.lane.name().to_owned(),
            id: text(&lane.id),
            kind: lane.kind,
            harness_folders: shared.harness_folders.iter().cloned().collect(),
            harness: self.harness.map(|harness| HarnessName {
                name: harness.manifest.name.0.clone(),
                version: harness.manifest.version.clone(),
            }),
            environment: self.environment(profile, &runner),
            runner,
            budgets: budgets::resolve(self),
            checks: Vec::new(),
            required_ci: Vec::new(),
            forgive_base_failures: lane.forgive_base_failures,
            changed_tests: lane.changed_tests,
            rules: self.lane.rules(self.ceiling),
            reactions: Reactions(reactions.collect()),
            labels: defaults.labels.clone().into_iter().chain(lane.labels.clone()).collect(),
            pacing: Pacing {
                priority: lane.priority,
                concurrency: lane.concurrency.map(Count::small),
                max_open_proposals: stop.and_then(|stop| stop.max_open_proposals).map(Count::small),
                yield_floor: stop.and_then(|stop| Some(stop.yield_floor?.0)),
                min_sample: min_sample.map_or(built_in.pacing.min_sample, Count::small),
            },
            attempts: lane.attempts.or(defaults.attempts).map_or(built_in.attempts, UpTo::small),
            retention: lane.retention.or(defaults.retention).unwrap_or(built_in.retention),
            no_ci_after: no_ci_after.filter(|wait| wait.millis() > 0),
            draft: branch_draft || lane.pr.draft.or(defaults.pr.draft).unwrap_or(built_in.draft),
            push_to: pr_layers.chain([&lane.pr, &defaults.pr]).find_map(|pr| text(&pr.push_to)),
            pr_reviewers: pr_reviewers.map(|logins| logins.iter().map(|login| login.0.clone()).collect()),
            triage: lane.triage.as_ref().map(|stage| self.stage("triage", "triage", stage, vendor)),
            require_criteria: lane.require_criteria,
            review: Review {
                reviewers: lane
                    .review
                    .stages()
                    .map(|(path, name, it)| self.stage(&path, name, it, vendor))
                    .collect(),
                quorum: lane.review.quorum.map(Count::small),
                rounds: lane.review.rounds.map_or(built_in.review.rounds, UpTo::small),
                decision_records: texts(&lane.review.decision_records),
            },
            landing: Landing {
                on_green: lane.landing.on_green,
                code: texts(&lane.landing.code),
                tests: texts(&lane.landing.tests),
                docs: texts(&lane.landing.docs),
            },
        };
        self.add_sensors(&mut plan, profile, vendor)?;
        self.add_checks(&mut plan);
        self.check_whole(&plan);
        Ok(plan)
    }

    fn fill(&mut self, template: &str) -> String {
        let Some(labels) = self.labels else { return template.to_owned() };
        let filled = placeholders::substitute(template, |name| placeholders::label_value(labels, name));
        filled.unwrap_or_else(|refusal| {
            self.label_refusal.get_or_insert(refusal);
            template.to_owned()
        })
    }

    fn focus_and_profile(&mut self) -> (Option<&'a Focus>, Option<&'a str>) {
        let Some(agent) = self.lane.written.run.agent() else { return (None, None) };
        let names_part = agent.focus.is_some() || agent.profile.is_some() || !agent.sensor_scope.is_empty();
        match agent.harness.as_ref().map(|harness| self.ceiling.admit_harness(harness)) {
            Some(Err(refusal)) => self.agent_misfit("harness", refusal.to_string()),
            None if names_part || ynf::has_harness_in_image(&self.lane.written) => {
                let why =
                    "this lane needs a harness, and Gantry reads none from an image; name a folder or a pin";
                self.agent_misfit("harness", why);
            }
            _ => {}
        }
        let focus = agent.focus.as_ref().and_then(|name| self.focus("focus", name));
        (focus, agent.profile.as_deref().or(focus.and_then(|focus| focus.profile.as_deref())))
    }

    fn focus(&mut self, key: &str, name: &str) -> Option<&'a Focus> {
        let focuses = &self.harness?.manifest.focuses;
        if !focuses.contains_key(name) {
            self.agent_misfit(key, unknown("focus", name, focuses.keys().map(String::as_str)));
        }
        focuses.get(name)
    }

    fn default_vendor(&self) -> Vendor {
        let named = self.harness.and_then(|harness| harness.manifest.default_vendor.as_deref());
        named.and_then(|name| name.parse().ok()).unwrap_or_default()
    }

    fn vendor(&mut self, path: &str, written: Option<VendorName>, default: Vendor) -> Vendor {
        match written {
            Some(VendorName::Claude) => Vendor::Claude,
            Some(VendorName::Codex) => Vendor::Codex,
            Some(VendorName::Cursor | VendorName::Copilot) => {
                let why = "Gantry runs claude and codex; run another CLI as a `command` with a `grant`";
                self.misfit(format!("{path}.vendor"), why);
                default
            }
            None => default,
        }
    }

    fn runner(&mut self, focus: Option<&Focus>) -> Runner {
        let run = &self.lane.written.run;
        if let Some(format::Command { argv, result_file, grant, .. }) = run.command() {
            return Runner::Command(Command {
                argv: argv.iter().map(|word| self.fill(&placeholders::with_container_paths(word))).collect(),
                result_file: result_file.as_deref().map(placeholders::with_container_paths),
                grant: grant.as_ref().map(|it| Grant { provider: it.provider, model: text(&it.model) }),
            });
        }
        let Some(agent) = run.agent() else { return Runner::default() };
        let vendor = self.vendor(run.agent_key(), agent.vendor, self.default_vendor());
        let wanted = self.harness.and_then(|harness| harness.manifest.default_vendor.as_deref());
        if let Some(wanted) = wanted.filter(|wanted| agent.vendor.is_none() && *wanted != vendor.name()) {
            let why = format!("the harness's default_vendor is `{wanted}`; choose claude or codex here");
            self.agent_misfit("vendor", why);
        }
        Runner::Agent(Agent {
            vendor,
            model: text(&agent.model),
            effort: agent.effort.or(self.harness.and_then(|harness| harness.manifest.agent.effort)),
            tools: if agent.auto_approve == Some(AutoApprove::Edits) { Tools::Edits } else { Tools::All },
            instructions: self.harness.map(|harness| harness.instructions.clone()).unwrap_or_default(),
            prompt: focus.map(|focus| focus.prompt.clone()).unwrap_or_default(),
        })
    }

    fn stage(&mut self, path: &str, name: &str, written: &format::Stage, vendor: Vendor) -> Stage {
        let prompt = written.prompt.as_deref().unwrap_or_default();
        let runner = match &written.command {
            Some(command) => {
                let argv = gantry_proto::script(&self.fill(&placeholders::with_container_paths(&command.0)));
                Runner::Command(Command { argv, ..Command::default() })
            }
            None => Runner::Agent(Agent {
                model: text(&written.model),
                effort: written.effort,
                ..read_only_agent(self.vendor(path, written.vendor, vendor), prompt)
            }),
        };
        Stage { name: name.to_owned(), runner, paths: texts(&written.paths), ..Stage::default() }
    }

    fn check_whole(&mut self, plan: &Plan) {
        let mut grants = plan.runners().filter_map(Runner::grant);
        if let Some(allowed) = &self.ceiling.providers
            && let Some(grant) = grants.find(|grant| !allowed.contains(&grant.provider))
        {
            self.misfit("run", format!("{} is not among the operator's `providers`", grant.provider.name()));
        }
        if self.sensors.is_some_and(|sensors| !sensors.is_empty()) && !plan.has_blocking_check() {
            let why = "no sensor is a blocking command, so a run could never converge; add one, or `checks`";
            self.agent_misfit("harness", why);
        }
        if plan.environment.history && !plan.harness_folders.is_empty() {
            let why = "`history` would show a turn the harness that lies in this repository; pin the harness elsewhere";
            self.misfit("run.history", why);
        }
        let voting = plan.review.reviewers.iter().filter(|it| !it.advisory && !it.required).count();
        let harness_known = self.harness.is_some() || self.lane.harness_ref().is_none();
        if harness_known && plan.review.quorum.is_some_and(|quorum| quorum as usize > voting) {
            let why = format!("the quorum is larger than the number of reviewers, {voting}");
            self.misfit("review.quorum", why);
        }
        if let Some((path, ..)) = self.lane.written.review.stages().find(|(_, name, _)| self.is_sensor(name))
        {
            self.misfit(path, "the harness has a sensor of this name; rename the reviewer");
        }
    }
}

fn read_only_agent(vendor: Vendor, prompt: &str) -> Agent {
    Agent { vendor, tools: Tools::ReadOnly, prompt: prompt.to_owned(), ..Agent::default() }
}
