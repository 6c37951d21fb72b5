//! The lanes file as it is written. Doc comments here become the descriptions in its JSON Schema.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;

use super::guard::Guard;
use super::harness::HarnessRef;
use super::plan::{ChangedTests, Effort, Kind, Labels, Provider, Ratchet, Tolerance, Trigger};
use super::presets::Preset;
use super::values::*;
use super::ynf;

/// Declares parts of a file. A key that is not declared is an error.
macro_rules! sections {
    ($($item:item)*) => {
        $(
            #[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
            #[serde(deny_unknown_fields, rename_all = "snake_case")]
            $item
        )*
    };
}
pub(super) use sections;

/// Gantry's lanes file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Lanes")]
pub struct Document<L = BTreeMap<LaneName, Lane>> {
    #[serde(rename = "$schema")]
    pub _schema: Option<String>,
    #[serde(rename = "version")]
    pub _version: UpTo<1>,
    #[serde(default)]
    pub defaults: Defaults,
    #[serde(rename = "lanes")]
    pub _lanes: L,
}

sections! {
    /// What every lane has unless it says otherwise.
    #[derive(Default)]
    #[serde(default)]
    pub struct Defaults {
        #[serde(rename = "executor")]
        pub _executor: Option<ynf::Executor>,
        pub attempts: Option<UpTo<10>>,
        pub retention: Option<Period>,
        pub no_ci_after: Option<Period>,
        pub image: Option<Image>,
        pub setup: Option<Commands>,
        pub egress: Option<Egress>,
        pub stop: Option<Stop>,
        pub pr: Pr,
        pub labels: Labels,
    }

    pub struct Lane {
        #[serde(default)]
        pub kind: Kind,
        /// Names the lane in telemetry.
        pub id: Option<LaneId>,
        pub enabled: Option<bool>,
        #[serde(default)]
        pub intake: Vec<Intake>,
        pub guards: Option<Guards>,
        #[serde(rename = "executor")]
        pub _executor: Option<ynf::Executor>,
        pub run: RunSection,
        /// Blocking commands, by name, besides the harness's sensors.
        #[serde(default)]
        pub checks: BTreeMap<Name, Either<Shell, Check>>,
        /// Forgive findings that a check already has at the base.
        #[serde(default)]
        pub forgive_base_failures: bool,
        #[serde(default)]
        pub changed_tests: ChangedTests,
        #[serde(default)]
        pub budgets: Budgets,
        #[serde(default)]
        pub when: BTreeMap<Trigger, Either<Action, Repeat>>,
        #[serde(default)]
        pub pr: Pr,
        #[serde(default)]
        pub labels: Labels,
        pub stop: Option<Stop>,
        /// Higher goes first.
        #[serde(default)]
        pub priority: i32,
        /// The most items of this lane that run at once.
        pub concurrency: Option<Count>,
        /// Runs that never report back, before quarantine.
        pub attempts: Option<UpTo<10>>,
        pub retention: Option<Period>,
        /// `0s` waits for CI without a deadline.
        pub no_ci_after: Option<Period>,
        /// Turns away an underspecified ticket before any coding turn.
        pub triage: Option<Stage>,
        /// Refuse a ticket that has no acceptance criteria.
        #[serde(default)]
        pub require_criteria: bool,
        #[serde(default)]
        pub review: Review,
        #[serde(default)]
        pub landing: Landing,
    }

    /// One source of tickets. A search and a schedule also need `every`.
    pub struct Intake {
        #[serde(rename = "github.search")]
        pub search: Option<String>,
        #[serde(rename = "github.webhook")]
        pub webhook: Option<Webhook>,
        pub schedule: Option<Schedule>,
        pub every: Option<Period>,
        #[serde(rename = "jira.search")]
        pub jira_search: Option<String>,
        #[serde(rename = "jira.webhook")]
        pub jira_webhook: Option<ynf::Unused>,
        pub topic: Option<ynf::Unused>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Webhook {
        pub labels: Vec<String>,
        pub repos: Vec<String>,
    }

    /// A ticket that recurs.
    pub struct Schedule {
        pub title: String,
        #[serde(default)]
        pub body: String,
        #[serde(default)]
        pub labels: Vec<String>,
    }

    pub struct Guards {
        pub eligible: Option<Guard>,
    }

    #[derive(Default)]
    #[serde(default)]
    #[schemars(rename = "Run")]
    pub struct RunSection {
        /// Chooses between the `agent` and `command` blocks when both are there.
        pub runner: Option<RunnerName>,
        pub agent: Option<Agent>,
        /// Another name for `agent`.
        pub ynh: Option<Agent>,
        pub command: Option<Command>,
        #[serde(rename = "executor")]
        pub _executor: Option<ynf::Executor>,
        pub image: Option<Image>,
        /// Names to copy from the worker's environment, within the operator's list.
        pub env: Vec<EnvName>,
        /// Commands that prepare the environment once, as root, with the network of `egress`.
        pub setup: Option<Commands>,
        pub egress: Option<Egress>,
        /// Set-up runs again when one of these files changes.
        pub lockfiles: Option<Vec<Glob>>,
        pub allow_dependency_changes: bool,
        pub services: BTreeMap<Name, Service>,
        /// Give jobs the commit's ancestors.
        pub history: bool,
        pub worker_labels: Vec<String>,
    }

    #[derive(Copy, PartialEq)]
    pub enum RunnerName {
        Agent,
        Ynh,
        Command,
    }

    /// The hosts that set-up may reach.
    #[derive(Default)]
    #[serde(default)]
    pub struct Egress {
        pub presets: Vec<Preset>,
        pub allow: Vec<Host>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Agent {
        pub harness: Option<HarnessRef>,
        pub focus: Option<String>,
        pub profile: Option<String>,
        pub vendor: Option<VendorName>,
        pub model: Option<Model>,
        pub effort: Option<Effort>,
        /// `edits` leaves the agent only its file tools.
        pub auto_approve: Option<AutoApprove>,
        pub budgets: Budgets,
        /// Narrower commands for the harness's sensors.
        pub sensor_scope: BTreeMap<String, Shell>,
        #[serde(rename = "base")]
        pub _base: Option<String>,
        #[serde(rename = "sandbox")]
        pub _sandbox: Option<String>,
        #[serde(rename = "telemetry_relay")]
        pub _telemetry_relay: Option<bool>,
    }

    #[derive(Copy)]
    pub enum VendorName {
        Claude,
        Codex,
        Cursor,
        Copilot,
    }

    #[derive(Copy, PartialEq)]
    pub enum AutoApprove {
        Edits,
        All,
    }

    pub struct Command {
        /// Run with no shell. Takes `{task_file}`, `{run_dir}` and `{label.NAME}`.
        pub argv: Vec<String>,
        pub image: Option<Image>,
        #[serde(default)]
        pub image_user: bool,
        pub result_file: Option<String>,
        /// Gives the command the gateway, and feedback turns.
        pub grant: Option<Grant>,
    }

    pub struct Grant {
        pub provider: Provider,
        pub model: Option<Model>,
    }

    pub struct Service {
        pub image: Image,
        #[serde(default)]
        pub env: BTreeMap<String, String>,
        /// Replaces the image's command.
        #[serde(default)]
        pub argv: Vec<String>,
        /// Run in the service until it passes.
        pub ready: Option<Shell>,
    }

    #[derive(Default)]
    pub struct Budgets {
        pub max_turns: Option<Count>,
        /// Leaves out cached tokens.
        pub max_tokens: Option<Amount>,
        /// Leaves out queueing and set-up.
        pub max_wall: Option<Period>,
        pub max_cost: Option<Dollars>,
        /// For the whole lane in one day.
        pub max_daily_tokens: Option<Amount>,
        pub max_daily_cost: Option<Dollars>,
        /// How long a turn may show no sign of life.
        pub max_idle: Option<Period>,
    }

    pub struct Check {
        pub command: Shell,
        #[serde(default)]
        pub tolerance: Tolerance,
        pub category: Option<Category>,
        /// Chooses the lines of output that are findings.
        #[serde(rename = "match")]
        pub matches: Option<Pattern>,
        #[serde(default)]
        pub ratchet: Ratchet,
        pub version_command: Option<Shell>,
        /// How long one run may take. Half of what is left of `max_wall` by default.
        pub timeout: Option<Period>,
    }

    /// Only behaviour checks take their tests from the base.
    #[derive(Copy, PartialEq)]
    pub enum Category {
        Maintainability,
        Architecture,
        Behaviour,
    }

    #[derive(Copy, PartialEq)]
    pub enum Action {
        OpenPr,
        PushCommit,
        Escalate,
        Quarantine,
        Comment,
        Close,
        RequestReview,
    }

    #[derive(Copy)]
    pub enum Evidence {
        ReviewComments,
        CiOutput,
    }

    /// Either `retry` with `then`, or `resume_with` with an optional `max` and `then`.
    pub struct Repeat {
        pub retry: Option<UpTo<5>>,
        pub resume_with: Option<Evidence>,
        pub max: Option<UpTo<10>>,
        pub then: Option<Action>,
    }

    #[derive(Default)]
    pub struct Pr {
        pub protected_paths: Option<Vec<Glob>>,
        pub allowed_paths: Option<Vec<Glob>>,
        pub append_only_paths: Option<Vec<Glob>>,
        pub review_paths: Option<Vec<Glob>>,
        pub max_files: Option<Count>,
        pub max_bytes: Option<Amount>,
        pub draft: Option<bool>,
        /// The fork from which tickets written by outsiders are proposed.
        pub push_to: Option<Fork>,
        /// Who is asked to review each pull request. By default, whoever asked for the work.
        pub reviewers: Option<Vec<Login>>,
    }

    pub struct Stop {
        pub max_open_proposals: Option<Count>,
        pub yield_floor: Option<Share>,
        pub min_sample: Option<Count>,
        #[serde(rename = "review_time_ceiling")]
        pub _review_time_ceiling: Option<Period>,
        #[serde(rename = "escaped_defects")]
        pub _escaped_defects: Option<f64>,
    }

    /// A read-only agent with a `prompt`, or a `command`.
    #[derive(Default)]
    #[serde(default)]
    pub struct Stage {
        pub prompt: Option<String>,
        pub vendor: Option<VendorName>,
        pub model: Option<Model>,
        pub effort: Option<Effort>,
        /// A script, run as a check is.
        pub command: Option<Shell>,
        /// A reviewer runs only when a changed path matches.
        pub paths: Vec<Glob>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Review {
        pub reviewers: BTreeMap<Name, Stage>,
        /// How many must pass the change. The default is all that run.
        pub quorum: Option<Count>,
        /// Failed rounds before a person decides.
        pub rounds: Option<UpTo<10>>,
        pub decision_records: Vec<Glob>,
    }

    /// A path in none of the three lists is infrastructure, and lands alone.
    #[derive(Default)]
    #[serde(default)]
    pub struct Landing {
        /// Land once CI is green and a person has marked the pull request ready.
        pub on_green: bool,
        pub code: Vec<Glob>,
        pub tests: Vec<Glob>,
        pub docs: Vec<Glob>,
    }
}

/// A number from 0 to 1.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(with = "f64")]
pub struct Share(pub f64);

impl TryFrom<f64> for Share {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        let fits = (0.0..=1.0).contains(&share);
        fits.then_some(Self(share)).ok_or_else(|| format!("{share} is not from 0 to 1"))
    }
}

impl RunSection {
    /// The command block, if that is what runs.
    pub fn command(&self) -> Option<&Command> {
        self.command.as_ref().filter(|_| self.runner == Some(RunnerName::Command) || self.agent().is_none())
    }
}

impl Review {
    /// Each reviewer with its path in the lane and its name.
    pub fn stages(&self) -> impl Iterator<Item = (String, &str, &Stage)> {
        self.reviewers.iter().map(|(Name(name), stage)| (format!("review.reviewers.{name}"), &**name, stage))
    }
}

impl Egress {
    pub fn hosts(&self) -> BTreeSet<String> {
        let presets = self.presets.iter().flat_map(|preset| preset.hosts()).copied();
        presets.chain(self.allow.iter().map(Host::as_ref)).map(str::to_lowercase).collect()
    }
}

impl Category {
    pub fn is_behaviour(category: Option<Self>) -> bool {
        category.is_none_or(|category| category == Self::Behaviour)
    }
}
