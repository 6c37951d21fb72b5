//! `plugin.json` as it is written. Doc comments here become the descriptions in its JSON Schema.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::policy::format::{Category, sections};
use crate::policy::plan::{Effort, Period, Ratchet, Tolerance};
use crate::policy::values::{Amount, Count, Either, Name, Pattern, Shell};
use crate::policy::ynf::Unused;

/// A harness's `plugin.json`. Keys that are not listed here have no effect in Gantry.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(rename = "Harness")]
pub struct Manifest {
    pub name: Name,
    pub version: String,
    pub default_vendor: Option<String>,
    #[serde(default)]
    pub agent: AgentSettings,
    #[serde(default)]
    pub env_passthrough: Vec<String>,
    #[serde(default)]
    pub focuses: BTreeMap<String, Focus>,
    #[serde(default)]
    pub profiles: BTreeMap<String, Profile>,
    #[serde(default)]
    pub includes: Vec<Include>,
    #[serde(default)]
    pub sensors: BTreeMap<String, Sensor>,
    #[serde(default)]
    pub sensor_overrides: BTreeMap<String, Override>,
}

sections! {
    #[derive(Default)]
    pub struct AgentSettings {
        pub max_turns: Option<Count>,
        pub max_tokens: Option<Amount>,
        pub max_wall: Option<Period>,
        pub effort: Option<Effort>,
    }

    pub struct Focus {
        pub prompt: String,
        pub profile: Option<String>,
    }

    pub struct Profile {
        pub env_passthrough: Option<Vec<String>>,
        #[serde(default)]
        pub includes: Vec<Include>,
        #[serde(rename = "hooks")]
        _hooks: Option<Unused>,
        #[serde(rename = "mcp_servers")]
        _mcp_servers: Option<Unused>,
    }

    pub struct Include {
        pub git: Option<String>,
        pub local: Option<String>,
        pub path: Option<String>,
        #[serde(rename = "ref")]
        _reference: Option<String>,
        #[serde(rename = "pick")]
        _pick: Option<Vec<String>>,
    }

    pub struct Override {
        pub tolerance: Option<Tolerance>,
        pub ratchet: Option<Ratchet>,
    }

    pub struct Sensor {
        pub source: Source,
        #[serde(default)]
        pub output: Output,
        #[serde(default)]
        pub tolerance: Tolerance,
        pub role: Option<SensorRole>,
        #[serde(default)]
        pub ratchet: Ratchet,
        pub category: Option<Category>,
        pub version_command: Option<Shell>,
        #[serde(rename = "observes")]
        _observes: Option<Vec<String>>,
        #[serde(rename = "reference")]
        _reference: Option<Unused>,
        #[serde(rename = "description")]
        _description: Option<String>,
    }

    pub enum Source {
        Command(Shell),
        Files(Unused),
        Focus(Either<String, Focus>),
        GithubStatus(Ci),
        GithubCheck(Ci),
    }

    pub struct Ci {
        /// A status's `context`, or a check run's `name`.
        pub context: Option<String>,
        pub name: Option<String>,
        pub app: Option<String>,
        pub require: Option<String>,
        pub repo: Option<String>,
        #[serde(rename = "ref")]
        pub reference: Option<String>,
        pub on_missing: Option<OnMissing>,
    }

    #[derive(PartialEq)]
    pub enum OnMissing {
        Broken,
        Fail,
        Pass,
    }

    #[derive(Default)]
    pub struct Output {
        /// Chooses the lines that are findings.
        #[serde(rename = "match")]
        pub matches: Option<Pattern>,
        #[serde(rename = "format")]
        _format: Option<String>,
        #[serde(rename = "channel")]
        _channel: Option<String>,
        #[serde(rename = "path")]
        _path: Option<String>,
    }

    #[derive(PartialEq)]
    #[schemars(rename = "Role")]
    pub enum SensorRole {
        Regular,
        #[serde(rename = "convergence-verifier")]
        ConvergenceVerifier,
        #[serde(rename = "stuck-recovery")]
        StuckRecovery,
    }
}
