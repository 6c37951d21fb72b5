//! A repository's lanes: its file over the operator's, or a submitted one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::document::{File, Node, Problem, Problems, unknown};
use super::format::{self, Defaults, Document, Pr, RunnerName};
use super::harness::HarnessRef;
use super::operator::{Ceiling, RepositoryDefaults};
use super::plan::{Kind, Period, Trigger};
use super::values::{Either, Glob, LaneName, texts};
use super::{Refusal, scripts, ynf};
use crate::gate::Rules;
use crate::ticket::Query;

/// Where a lanes file is looked for on the default branch. The first that exists is used.
pub const LANES_PATHS: [&str; 8] = [
    ".agents/factory/lanes.yaml",
    ".agents/factory/lanes.yml",
    ".ynh/ynf/lanes.yaml",
    ".ynh/ynf/lanes.yml",
    ".ynm/ynf/lanes.yaml",
    ".ynm/ynf/lanes.yml",
    ".ynf/lanes.yaml",
    ".ynf/lanes.yml",
];

#[derive(Debug)]
pub struct Lanes {
    pub(super) lanes: BTreeMap<String, Result<Lane, Problems>>,
    pub(super) shared: Arc<Shared>,
}

/// What all the lanes of one document have in common.
#[derive(Debug)]
pub(super) struct Shared {
    pub root: Node,
    pub defaults: Defaults,
    pub operator: RepositoryDefaults,
    /// For inline lanes: the default branch's `defaults.pr`, which they keep, and where it is written.
    pub branch_rules: Option<(Pr, Node)>,
    /// The harness folders that any lane names, on the default branch or inline. The root is empty.
    pub harness_folders: BTreeSet<String>,
}

#[derive(Debug)]
pub struct Lane {
    name: String,
    intake: Vec<Intake>,
    pub(super) written: format::Lane,
    pub(super) node: Node,
    pub(super) shared: Arc<Shared>,
}

/// Where a lane's tickets come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Intake {
    Search { query: Query, every: Period },
    Webhook { labels: Vec<String>, repos: Vec<String> },
    Schedule { every: Period, title: String, body: String, labels: Vec<String> },
}

impl Lanes {
    /// `repository` is the default branch's file. With `inline`, only its `defaults.pr` is used.
    pub fn read(
        repository: Option<File>,
        inline: Option<File>,
        operator: &RepositoryDefaults,
    ) -> Result<Self, Refusal> {
        let underlay = operator.lanes.as_ref().map(|embedded| &embedded.0);
        let branch = match (repository.map(Node::parse).transpose()?, underlay) {
            (Some(own), Some(underlay)) => Some(own.over(underlay)),
            (own, underlay) => own.or_else(|| underlay.cloned()),
        };
        let mut harness_folders: BTreeSet<_> = branch.iter().flat_map(harness_folders_in).collect();
        let (root, branch_rules) = match (inline, branch) {
            (Some(inline), branch) => (Node::parse(inline)?, branch.map(read_branch_rules).transpose()?),
            (None, Some(branch)) => (branch, None),
            (None, None) => {
                let message = "the default branch has no lanes file; run `gantry init` and commit it, or pass --lanes FILE";
                return Err(Problems::one(LANES_PATHS[0], None, message).into());
            }
        };

        let (defaults, mut problems) = match root.decode::<Document<BTreeMap<String, IgnoredAny>>>("") {
            Ok(document) => (document.defaults, Vec::new()),
            Err(problems) => (Defaults::default(), problems.0),
        };
        harness_folders.extend(harness_folders_in(&root));
        let shared =
            Arc::new(Shared { root, defaults, operator: operator.clone(), branch_rules, harness_folders });
        let written = shared.root.entries_at("lanes");
        let lanes: BTreeMap<_, _> =
            written.map(|(name, node)| (name.to_owned(), Lane::read(name, node, &shared))).collect();
        if problems.is_empty() && lanes.is_empty() {
            problems.push(shared.root.problem("", "lanes", "at least one lane is required"));
        }
        if problems.is_empty() {
            return Ok(Self { lanes, shared });
        }
        problems.extend(lanes.into_values().filter_map(Result::err).flat_map(|problems| problems.0));
        problems.sort();
        Err(Problems(problems).into())
    }

    /// In order, broken lanes included.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.lanes.keys().map(String::as_str)
    }

    /// Whether the file has such a lane, even one that is refused.
    pub fn declares(&self, name: &str) -> bool {
        self.lanes.contains_key(name)
    }

    pub fn lane(&self, name: &str) -> Result<&Lane, Refusal> {
        match self.lanes.get(name) {
            Some(lane) => lane.as_ref().map_err(|problems| problems.clone().into()),
            None => {
                let names = Vec::from_iter(self.names()).join(", ");
                let message = format!("there is no lane `{name}`; the lanes are {names}");
                Err(Problems(vec![self.shared.root.problem("", "lanes", message)]).into())
            }
        }
    }
}

/// The harness folders that a document's lanes name, those with mistakes included.
fn harness_folders_in(root: &Node) -> Vec<String> {
    let lanes = root.entries_at("lanes");
    let named = lanes.flat_map(|(_, lane)| ynf::HARNESS_PATHS.map(|path| lane.at(path))).flatten();
    let folder = |node: &Node| match node.decode("") {
        Ok(HarnessRef::Folder(folder)) => Some(folder),
        _ => None,
    };
    named.filter_map(folder).collect()
}

/// Reads the default branch's `defaults.pr`. Mistakes in that file's lanes are ignored, and any others are not.
fn read_branch_rules(mut root: Node) -> Result<(Pr, Node), Problems> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct OnlyDefaults {
        #[serde(default)]
        defaults: Defaults,
    }
    root.retain(|key| !matches!(key, "$schema" | "version" | "lanes"));
    Ok((root.decode::<OnlyDefaults>("")?.defaults.pr, root))
}

impl Lane {
    fn read(name: &str, node: &Node, shared: &Arc<Shared>) -> Result<Self, Problems> {
        let prefix = format!("lanes.{name}");
        let bad_name = LaneName::try_from(name.to_owned()).err();
        let mut problems = Vec::from_iter(bad_name.map(|why| node.problem(&prefix, "", why)));
        let written: format::Lane =
            node.decode(&prefix).map_err(|more| Problems([problems.clone(), more.0].concat()))?;
        let mut mistake = |path: &str, message: &str| problems.push(node.problem(&prefix, path, message));
        check_run(&written.run, &mut mistake);
        check_reactions_and_stages(&written, &mut mistake);
        let intake = written.intake.iter().enumerate().filter_map(|(index, entry)| {
            intake(entry).inspect_err(|why| mistake(&format!("intake.{index}"), why)).ok()?
        });
        let intake = intake.collect();
        let lane =
            Self { name: name.to_owned(), intake, written, node: node.clone(), shared: shared.clone() };
        if problems.is_empty() { Ok(lane) } else { Err(Problems(problems)) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn kind(&self) -> Kind {
        self.written.kind
    }

    pub fn enabled(&self) -> bool {
        self.written.enabled.unwrap_or(true)
    }

    pub fn intake(&self) -> &[Intake] {
        &self.intake
    }

    /// Differs whenever the lane would take other tickets.
    pub fn intake_fingerprint(&self) -> String {
        format!("{:?}", (&self.name, self.kind(), &self.intake, &self.written.guards))
    }

    /// Whether the lane itself puts this label on tickets.
    pub fn adds_label(&self, label: &str) -> bool {
        let changes = self.shared.defaults.labels.values().chain(self.written.labels.values());
        changes.flat_map(|change| &change.add).any(|added| added == label)
    }

    pub fn harness_ref(&self) -> Option<&HarnessRef> {
        self.written.run.agent()?.harness.as_ref()
    }

    /// Evaluates `guards.eligible`. A lane with no guard takes every ticket.
    pub fn eligible(&self, facts: &serde_json::Value, item: &serde_json::Value) -> Result<bool, String> {
        let guard = self.written.guards.as_ref().and_then(|guards| guards.eligible.as_ref());
        guard.map_or(Ok(true), |guard| guard.evaluate(facts, item))
    }

    /// The gate's rules, which need neither the harness nor a ticket.
    pub fn rules(&self, ceiling: &Ceiling) -> Rules {
        let (own, defaults) = (&self.written.pr, &self.shared.defaults.pr);
        let branch_rules = self.shared.branch_rules.as_ref().map(|(pr, _)| pr);
        let layers = |list: fn(&Pr) -> &Option<Vec<Glob>>| -> Vec<Vec<String>> {
            let of_lane = list(own).as_ref().or(list(defaults).as_ref());
            let lists = [branch_rules.and_then(|pr| list(pr).as_ref()), of_lane];
            lists.into_iter().flatten().filter(|list| !list.is_empty()).map(|list| texts(list)).collect()
        };
        let limit = |ceiling: u64, limit: fn(&Pr) -> Option<u64>| {
            let layers = [branch_rules.and_then(limit), limit(own).or(limit(defaults))];
            layers.into_iter().flatten().fold(ceiling, u64::min)
        };
        let folders = self.shared.harness_folders.iter().filter(|folder| !folder.is_empty());
        let harness = folders.map(|folder| format!("{}/**", globset::escape(folder))).collect();
        let commands = self.written.checks.values().map(|check| match check {
            Either::Short(command) | Either::Long(format::Check { command, .. }) => command.as_ref(),
        });
        let built_in = Rules::default();
        let max_files = ceiling.max_files.map_or(built_in.max_files.into(), |count| count.0);
        let max_bytes = ceiling.max_bytes.map_or(built_in.max_bytes, |amount| amount.0);
        Rules {
            protected: [texts(&ceiling.protected_paths), harness, layers(|pr| &pr.protected_paths).concat()]
                .concat(),
            allowed: layers(|pr| &pr.allowed_paths),
            append_only: layers(|pr| &pr.append_only_paths).concat(),
            review: layers(|pr| &pr.review_paths).concat(),
            check_scripts: scripts::check_scripts(commands),
            max_files: limit(max_files, |pr| Some(pr.max_files?.0)) as u32,
            max_bytes: limit(max_bytes, |pr| Some(pr.max_bytes?.0)),
        }
    }

    pub(super) fn problem(&self, path: &str, message: impl Into<String>) -> Problem {
        self.node.problem(&format!("lanes.{}", self.name), path, message)
    }
}

fn check_run(run: &format::RunSection, mistake: &mut impl FnMut(&str, &str)) {
    match (run.runner, run.agent(), &run.command) {
        (Some(RunnerName::Command), _, None) => mistake("run.runner", "this runner needs a `command` block"),
        (Some(RunnerName::Agent | RunnerName::Ynh), None, _) => {
            mistake("run.runner", "this runner needs an `agent` block")
        }
        (None, None, None) => mistake("run", "add `agent: {vendor: claude}`, or `command: {argv: [...]}`"),
        _ => {}
    }
    if run.agent.is_some() && run.ynh.is_some() {
        mistake("run.ynh", "`agent` and `ynh` are two names for one block; keep one");
    }
    if run.command.as_ref().is_some_and(|command| command.argv.first().is_none_or(String::is_empty)) {
        mistake("run.command.argv", "the list must start with a program");
    }
}

fn check_reactions_and_stages(lane: &format::Lane, mistake: &mut impl FnMut(&str, &str)) {
    const FORMS: &str = "write `{retry: N, then: ACTION}` or `{resume_with: EVIDENCE, max: N, then: ACTION}`";
    for (trigger, reaction) in &lane.when {
        let Either::Long(repeat) = reaction else { continue };
        let path = format!("when.{}", trigger.key());
        match (repeat.retry, repeat.resume_with) {
            _ if *trigger == Trigger::NoCi => mistake(&path, "this takes a plain action, such as `escalate`"),
            (Some(_), None) if repeat.then.is_some() && repeat.max.is_none() => {}
            (None, Some(_)) => {}
            _ => mistake(&path, FORMS),
        }
    }
    let triage = lane.triage.iter().map(|stage| ("triage".to_owned(), "triage", stage));
    for (path, _, stage) in lane.review.stages().chain(triage) {
        let format::Stage { prompt, vendor, model, effort, command, .. } = stage;
        let is_agent = prompt.is_some() || vendor.is_some() || model.is_some() || effort.is_some();
        if command.is_some() && is_agent {
            let why =
                "a stage is either a `command`, or an agent with `prompt`, `vendor`, `model` and `effort`";
            mistake(&path, why);
        }
    }
    if lane.triage.as_ref().is_some_and(|triage| !triage.paths.is_empty()) {
        mistake("triage.paths", &unknown("key", "paths", ["prompt", "vendor", "model", "effort", "command"]));
    }
}

/// `None` is a source that ynf's format has and Gantry does not read.
fn intake(entry: &format::Intake) -> Result<Option<Intake>, String> {
    let format::Intake { search, webhook, schedule, every, jira_search, jira_webhook, topic } = entry.clone();
    let polled = [search.is_some(), schedule.is_some(), jira_search.is_some()];
    let pushed = [webhook.is_some(), jira_webhook.is_some(), topic.is_some()];
    if polled.iter().chain(&pushed).filter(|given| **given).count() != 1 {
        let sources = "github.search, github.webhook, schedule, jira.search, jira.webhook and topic";
        return Err(format!("each entry has one of {sources}"));
    }
    match every {
        Some(every) if polled.contains(&true) && every >= Period::from_secs(1) => {
            if let Some(format::Schedule { title, body, labels }) = schedule {
                return Ok(Some(Intake::Schedule { every, title, body, labels }));
            }
            let query = search.map(|text| text.parse::<Query>()).transpose();
            Ok(query.map_err(|why| why.to_string())?.map(|query| Intake::Search { query, every }))
        }
        None if pushed.contains(&true) => {
            Ok(webhook.map(|format::Webhook { labels, repos }| Intake::Webhook { labels, repos }))
        }
        _ => Err("a search or a schedule needs `every`, of 1s or more, and no other entry takes it".into()),
    }
}
