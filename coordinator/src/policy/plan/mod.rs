//! The resolved plan: all that one item needs, as plain data. It is stored with the item, so its
//! serialised form leaves out every default.

mod reactions;
mod runner;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::presets;
pub use super::values::Period;
use crate::compact::compact;
use crate::gate::Rules;
pub use reactions::*;
pub use runner::*;

compact! {
    /// One lane after every layer is merged and the ticket's labels are substituted.
    pub struct Plan {
        pub lane: String,
        /// The lane's own telemetry id, if it sets one.
        pub id: Option<String>,
        pub kind: Kind,
        pub harness: Option<HarnessName>,
        /// The repository's folders that hold a harness of any lane, which no turn sees. The root is empty.
        pub harness_folders: Vec<String>,
        pub runner: Runner,
        pub environment: Environment,
        pub budgets: Budgets,
        /// The harness's checks by name, then the lane's by name.
        pub checks: Vec<Check>,
        /// CI results that must be green, besides those that the forge requires.
        pub required_ci: Vec<RequiredCi>,
        /// Whether findings that a check already has at the base are forgiven.
        pub forgive_base_failures: bool,
        pub changed_tests: ChangedTests,
        pub rules: Rules,
        pub reactions: Reactions,
        pub labels: Labels,
        pub pacing: Pacing,
        /// Runs that never report back, before quarantine.
        pub attempts: u32 = 3,
        pub retention: Period = Period::from_secs(90 * 86_400),
        /// `None` waits for CI without a deadline.
        pub no_ci_after: Option<Period> = Some(Period::from_secs(30 * 60)),
        pub draft: bool = true,
        /// The fork, as `OWNER/REPO`, from which tickets written by outsiders are proposed.
        pub push_to: Option<String>,
        pub pr_reviewers: Option<Vec<String>>,
        pub triage: Option<Stage>,
        pub require_criteria: bool,
        pub review: Review,
        pub landing: Landing,
    }
}

impl Plan {
    /// The runners of triage, of each reviewer and of the turns.
    pub fn runners(&self) -> impl Iterator<Item = &Runner> {
        self.triage.iter().chain(&self.review.reviewers).map(|stage| &stage.runner).chain([&self.runner])
    }
    pub fn has_blocking_check(&self) -> bool {
        self.checks.iter().any(|check| check.tolerance == Tolerance::Blocking)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Turns a ticket into a new pull request.
    #[default]
    Originate,
    /// Adds commits to an existing pull request.
    Adopt,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HarnessName {
    pub name: String,
    pub version: String,
}

compact! {
    pub struct Environment {
        pub image: String = presets::DEFAULT_IMAGE.to_owned(),
        pub image_user: bool,
        /// Names whose values come from the worker's environment.
        pub env: Vec<String>,
        pub setup: Vec<String>,
        /// The lane's own list; read it through [`Environment::lockfile_globs`].
        pub lockfiles: Option<Vec<String>>,
        /// What set-up may reach: lower-case `name` or `*.suffix`, with presets expanded.
        pub hosts: Vec<String>,
        pub services: Vec<Service>,
        pub history: bool,
        pub allow_dependency_changes: bool,
        pub worker_labels: Vec<String>,
    }
}

impl Environment {
    /// The files whose content keys the result of set-up.
    pub fn lockfile_globs(&self) -> Vec<String> {
        self.lockfiles.clone().unwrap_or_else(crate::gate::dependency_globs)
    }
}

compact! {
    pub struct Service {
        pub name: String,
        pub image: String,
        pub env: BTreeMap<String, String>,
        pub argv: Vec<String>,
        pub ready: String,
    }
}

/// What an item may spend on models that have a price.
pub const DEFAULT_COST_MICROS: u64 = 25_000_000;

compact! {
    pub struct Budgets {
        pub turns: u32 = 25,
        /// Input, output and cache writes.
        pub tokens: u64 = 2_000_000,
        /// Leaves out queueing and set-up.
        pub wall: Period = Period::from_secs(60 * 60),
        /// A cap that someone has set, which needs a price. Without one, [`DEFAULT_COST_MICROS`] applies.
        pub cost_micros: Option<u64>,
        /// For the whole lane in one day.
        pub daily_tokens: Option<u64>,
        pub daily_cost_micros: Option<u64>,
        pub idle: Period = Period::from_secs(30 * 60),
    }
}

compact! {
    pub struct Check {
        pub name: String,
        /// A script, run in the checkout.
        pub command: String,
        pub tolerance: Tolerance,
        /// Whether it also takes tests and fixtures from the base.
        pub behaviour: bool = true,
        /// A regular expression that chooses the finding lines of its output.
        pub matches: Option<String>,
        pub ratchet: Ratchet,
        pub version_command: Option<String>,
        /// Runs only once all the other checks pass.
        pub verifier: bool,
        /// Whether the agent is told its command. The commands of a harness's checks stay hidden.
        pub disclosed: bool,
        pub timeout: Option<Period>,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tolerance {
    /// A failure stops the change.
    #[default]
    Blocking,
    /// A failure is shown to the agent and in the pull request.
    Advisory,
    /// A failure is only recorded.
    Report,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ratchet {
    /// No finding may be new.
    #[default]
    Fingerprint,
    /// The number of findings may not grow.
    Count,
}

compact! {
    pub struct RequiredCi {
        /// A status's context or a check run's name.
        pub name: String,
        pub app: Option<String>,
        /// Whether a head that never reports it can still be green.
        pub may_be_missing: bool,
    }
}

/// What happens to a change that passes as it is and fails with the base's tests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangedTests {
    /// Tell the agent once, then wait for a person.
    #[default]
    Ask,
    /// Propose it straight away, held.
    Hold,
}

compact! {
    pub struct Pacing {
        /// Higher goes first.
        pub priority: i32,
        /// The most items of this lane that run at once.
        pub concurrency: Option<u32>,
        pub max_open_proposals: Option<u32>,
        pub yield_floor: Option<f64>,
        pub min_sample: u32 = 20,
    }
}

compact! {
    /// Triage or a reviewer: a job whose changes are thrown away. An agent's tools are read-only.
    pub struct Stage {
        pub name: String,
        pub runner: Runner,
        /// It runs only when a changed path matches. Empty: always.
        pub paths: Vec<String>,
        /// Its verdict is recorded, and does not count towards the quorum.
        pub advisory: bool,
        /// Set for a harness's reviewer, which must pass whatever the lane's quorum.
        pub required: bool,
    }
}

compact! {
    pub struct Review {
        pub reviewers: Vec<Stage>,
        /// The lane's own number; read it through [`Review::passes_needed`].
        pub quorum: Option<u32>,
        /// Failed rounds before a person decides.
        pub rounds: u32 = 2,
        pub decision_records: Vec<String>,
    }
}

impl Review {
    /// How many of the `voting` reviewers that ran must pass the change.
    pub fn passes_needed(&self, voting: usize) -> usize {
        self.quorum.map_or(voting, |quorum| voting.min(quorum as usize))
    }
}

compact! {
    /// A path that matches none of the three lists is infrastructure.
    pub struct Landing {
        pub on_green: bool,
        pub code: Vec<String>,
        pub tests: Vec<String>,
        pub docs: Vec<String>,
    }
}
