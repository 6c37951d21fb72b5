//! Says where each value of a plan came from. A test compares the keys here with the lanes file's schema.

use serde::Serialize;
use serde_json::{Value, json};

use super::Resolver;
use crate::policy::document::Node;
use crate::policy::plan::{Plan, Runner};

pub(super) const BUILT_IN: &str = "default";
pub(super) const CEILING: &str = "the operator's ceiling";
const OPERATOR: &str = "the operator's defaults";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    /// As a lanes file writes it.
    pub key: String,
    pub value: String,
    /// `FILE:LINE`, or the name of a layer. A list that several layers add to names them all.
    pub from: String,
}

pub(super) fn origins(resolver: &Resolver, plan: &Plan) -> Vec<Origin> {
    let (lane, shared, ceiling) = (resolver.lane, &*resolver.lane.shared, resolver.ceiling);
    let own = |path: &str| lane.node.at(path).map(Node::place);
    let inherited = |path: &str| shared.root.at("defaults")?.at(path).map(Node::place);
    let agent = |key: &str| own(&format!("{}.{key}", lane.written.run.agent_key()));
    let harness = |path: &str| resolver.harness?.node.at(path).map(Node::place);
    let named = |given: bool, layer: &str| given.then(|| layer.to_owned());

    let mut origins = Vec::new();
    let mut add = |key: &str, value: Value, from: Option<String>| {
        let empty = value.is_null() || value == json!([]) || value == json!({}) || value == "";
        if !empty {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            origins.push(Origin { key: key.to_owned(), value, from: from.unwrap_or(BUILT_IN.to_owned()) });
        }
    };

    add("kind", json!(plan.kind), own("kind"));
    add("id", json!(plan.id), own("id"));
    let harness_name = plan.harness.as_ref().map(|it| format!("{} {}", it.name, it.version));
    add("run.agent.harness", json!(harness_name), agent("harness"));
    match &plan.runner {
        Runner::Agent(runner) => {
            add("run.agent.vendor", json!(runner.vendor), agent("vendor").or(harness("default_vendor")));
            add("run.agent.model", json!(runner.model), agent("model"));
            add("run.agent.effort", json!(runner.effort), agent("effort").or(harness("agent.effort")));
            add("run.agent.auto_approve", json!(runner.tools), agent("auto_approve"));
            add("run.agent.focus", json!(runner.prompt), agent("focus"));
        }
        Runner::Command(runner) => {
            add("run.command.argv", json!(runner.argv), own("run.command.argv"));
            let image_user = plan.environment.image_user.then_some(true);
            add("run.command.image_user", json!(image_user), own("run.command.image_user"));
            add("run.command.result_file", json!(runner.result_file), own("run.command.result_file"));
            add("run.command.grant", json!(runner.grant), own("run.command.grant"));
        }
    }

    let (environment, operator) = (&plan.environment, &shared.operator);
    let layered = |key: &str, by_operator| {
        own(&format!("run.{key}")).or(inherited(key)).or(named(by_operator, OPERATOR))
    };
    let commands_image = own("run.command.image").filter(|_| lane.written.run.command().is_some());
    add("run.image", json!(environment.image), commands_image.or(layered("image", operator.image.is_some())));
    add("run.setup", json!(environment.setup), layered("setup", operator.setup.is_some()));
    add("run.egress", json!(environment.hosts), layered("egress", operator.egress.is_some()));

    for check in &plan.checks {
        let sensor = resolver.sensors.and_then(|sensors| Some(sensors.get(&check.name)?.1.clone()));
        let key = format!("checks.{}", check.name);
        let scope = agent(&format!("sensor_scope.{}", check.name));
        add(&key, json!(check.command), scope.or(sensor).or(own(&key)));
    }
    add("required_ci", json!(plan.required_ci), harness("sensors"));
    add("review.reviewers", json!(plan.review.reviewers), own("review.reviewers").or(harness("sensors")));

    let rules = &plan.rules;
    let layered_rules = [
        ("pr.protected_paths", json!(rules.protected), !ceiling.protected_paths.is_empty()),
        ("pr.allowed_paths", json!(rules.allowed), false),
        ("pr.append_only_paths", json!(rules.append_only), false),
        ("pr.review_paths", json!(rules.review), false),
        ("pr.max_files", json!(rules.max_files), ceiling.max_files.is_some()),
        ("pr.max_bytes", json!(rules.max_bytes), ceiling.max_bytes.is_some()),
        ("pr.draft", json!(plan.draft), false),
        ("pr.push_to", json!(plan.push_to), false),
        ("pr.reviewers", json!(plan.pr_reviewers), false),
    ];
    for (key, value, by_ceiling) in layered_rules {
        let branch_rules =
            shared.branch_rules.as_ref().and_then(|(_, root)| root.at("defaults")?.at(key).map(Node::place));
        let layers = [named(by_ceiling, CEILING), branch_rules, own(key).or(inherited(key))];
        let layers: Vec<_> = layers.into_iter().flatten().collect();
        add(key, value, named(!layers.is_empty(), &layers.join(", ")));
    }

    let stop = |key: &str| if lane.written.stop.is_some() { own(key) } else { inherited(key) };
    add("stop.max_open_proposals", json!(plan.pacing.max_open_proposals), stop("stop.max_open_proposals"));
    add("stop.yield_floor", json!(plan.pacing.yield_floor), stop("stop.yield_floor"));
    add("stop.min_sample", json!(plan.pacing.min_sample), stop("stop.min_sample"));

    let plain = [
        ("run.env", json!(environment.env)),
        ("run.lockfiles", json!(environment.lockfiles)),
        ("run.services", json!(environment.services)),
        ("run.history", json!(environment.history)),
        ("run.allow_dependency_changes", json!(environment.allow_dependency_changes)),
        ("run.worker_labels", json!(environment.worker_labels)),
        ("forgive_base_failures", json!(plan.forgive_base_failures)),
        ("changed_tests", json!(plan.changed_tests)),
        ("when", json!(plan.reactions)),
        ("labels", json!(plan.labels)),
        ("priority", json!(plan.pacing.priority)),
        ("concurrency", json!(plan.pacing.concurrency)),
        ("attempts", json!(plan.attempts)),
        ("retention", json!(plan.retention)),
        ("no_ci_after", json!(plan.no_ci_after.unwrap_or_default())),
        ("triage", json!(plan.triage)),
        ("require_criteria", json!(plan.require_criteria)),
        ("review.quorum", json!(plan.review.quorum)),
        ("review.rounds", json!(plan.review.rounds)),
        ("review.decision_records", json!(plan.review.decision_records)),
        ("landing", json!(plan.landing)),
    ];
    for (key, value) in plain {
        add(key, value, own(key).or(inherited(key)));
    }
    origins.extend(resolver.budget_origins.iter().cloned());
    origins
}
