//! What Gantry accepts only so that files written for ynf and ynh work: other names, and keys with no effect.
//!
//! Each such key also has a field in the format, so that its value is checked and the schema lists it.

use super::document::{Node, Problem};
use super::format::{Agent, Lane, RunSection, sections};
use super::plan::Plan;

/// Where a lane may name its harness.
pub(super) const HARNESS_PATHS: [&str; 2] = ["run.agent.harness", "run.ynh.harness"];

/// Top-level keys of a manifest that are no misspellings, though Gantry does not read them.
pub(super) const UNREAD_MANIFEST_KEYS: [&str; 4] = ["hooks", "mcp_servers", "delegates_to", "reads"];

/// Lanes written for ynf list these hosts and names so that the agent reaches its model. Here the gateway does that.
pub(super) const MODEL_HOSTS: [&str; 2] = ["api.anthropic.com", "api.openai.com"];
pub(super) const GATEWAY_NAMES: [&str; 7] = [
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    "CODEX_API_KEY",
];

const CONTAINER: &str = "every job runs in a container";
const UNENFORCED: &str = "ynf does not enforce it either";
const NOT_READ: &str = "Gantry takes tickets from GitHub, Gitea, schedules and its API";

/// Keys of a lane or of `defaults`. `*` stands for every key or item at that level.
pub(super) const LANE_KEYS: [(&str, &str); 13] = [
    ("executor", CONTAINER),
    ("run.executor", CONTAINER),
    ("run.ynh.sandbox", CONTAINER),
    ("run.agent.sandbox", CONTAINER),
    ("run.ynh.base", "Gantry builds no image; name one in run.image"),
    ("run.agent.base", "Gantry builds no image; name one in run.image"),
    ("run.ynh.telemetry_relay", "telemetry is set up by the OTEL_* variables"),
    ("run.agent.telemetry_relay", "telemetry is set up by the OTEL_* variables"),
    ("stop.review_time_ceiling", UNENFORCED),
    ("stop.escaped_defects", UNENFORCED),
    ("intake.*.jira.search", NOT_READ),
    ("intake.*.jira.webhook", NOT_READ),
    ("intake.*.topic", NOT_READ),
];

const HARNESS_KEYS: [(&str, &str); 9] = [
    ("profiles.*.hooks", "Gantry runs no hooks"),
    ("profiles.*.mcp_servers", "Gantry starts no MCP servers"),
    ("includes.*.pick", "Gantry takes only sensors from an include"),
    ("sensors.*.source.files", "a git tree has no file ages"),
    ("sensors.*.source.focus.profile", "a reviewer runs with no profile"),
    ("sensors.*.observes", "a git tree has no file ages"),
    ("sensors.*.reference", "Gantry does not calibrate sensors"),
    ("sensors.*.output.channel", "findings are read from standard output and error together"),
    ("sensors.*.output.path", "findings are read from standard output and error together"),
];

sections! {
    /// Has no effect: every job runs in a container.
    pub enum Executor {
        Docker,
        Process,
        Ecs,
        #[serde(rename = "k8s-job")]
        K8sJob,
        #[serde(rename = "ci-inline")]
        CiInline,
    }
}

/// Accepted, and has no effect in Gantry.
#[derive(Clone, Debug, serde::Deserialize, schemars::JsonSchema)]
pub struct Unused(#[schemars(with = "serde_json::Value")] serde::de::IgnoredAny);

impl RunSection {
    /// The agent block under either name. Its harness and budgets bind a command runner too.
    pub fn agent(&self) -> Option<&Agent> {
        self.agent.as_ref().or(self.ynh.as_ref())
    }

    pub fn agent_key(&self) -> &'static str {
        if self.ynh.is_some() { "run.ynh" } else { "run.agent" }
    }
}

/// In ynf, a lane like this finds its harness, and so its checks, inside its image.
pub(super) fn has_harness_in_image(Lane { run, checks, .. }: &Lane) -> bool {
    run.ynh.is_some() && run.image.is_some() && run.command().is_none() && checks.is_empty()
}

/// Whether a check's command names the variable that leads to the harness's files.
pub fn reads_harness_dir(plan: &Plan) -> bool {
    plan.checks.iter().any(|check| check.command.contains("YNH_HARNESS_DIR"))
}

pub(super) fn harness_notes(manifest: &Node) -> Vec<Problem> {
    let mut notes = without_effect(manifest, "", &HARNESS_KEYS);
    for (name, sensor) in manifest.entries_at("sensors") {
        let is = |key, value: &str| {
            sensor.at(key).is_some_and(|node| node.decode::<String>("").is_ok_and(|text| text == value))
        };
        let prefix = format!("sensors.{name}");
        if is("role", "stuck-recovery") {
            notes.push(sensor.problem(&prefix, "role", "no effect: it runs like any other sensor"));
        }
        let on_ci = sensor.at("source.github_status").or(sensor.at("source.github_check")).is_some();
        if on_ci && (is("tolerance", "advisory") || is("tolerance", "report")) {
            let message = "no effect: only a blocking sensor makes a CI result required";
            notes.push(sensor.problem(&prefix, "source", message));
        }
    }
    notes
}

/// A note for each of `keys` that is written in `node`, whose own path is `prefix`.
pub(super) fn without_effect(node: &Node, prefix: &str, keys: &[(&str, &str)]) -> Vec<Problem> {
    let mut notes = Vec::new();
    for (pattern, why) in keys {
        let paths = match pattern.split_once(".*.") {
            Some((list, key)) => {
                let items = node.at(list).into_iter().flat_map(Node::keys);
                items.map(|item| format!("{list}.{item}.{key}")).collect()
            }
            None => vec![(*pattern).to_owned()],
        };
        let written = paths.iter().filter(|path| node.at(path).is_some());
        notes.extend(written.map(|path| node.problem(prefix, path, format!("no effect: {why}"))));
    }
    notes
}
