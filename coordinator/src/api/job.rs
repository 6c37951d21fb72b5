//! Builds the message that gives a worker a job.

use gantry_proto::v1::{self, job::Work};

use super::view::text;
use crate::Settings;
use crate::dispatch::{Assignment, Budget, Lease};
use crate::flow::{self, Item, JobRole};
use crate::policy::{self, Check, Plan, Runner, Tolerance};
use crate::settings::Price;
use crate::workspace::Layout;

const SETUP_TIMEOUT_MS: u64 = 60 * 60 * 1000;

/// A job gets this long even when the item's time budget is spent, so that checks can still judge the last turn.
const MIN_WALL_MS: u64 = 1000;

pub fn message(settings: &Settings, item: &Item, lease: Lease, assignment: Assignment) -> v1::Job {
    let Assignment { job, mirror_key, layout, task, instructions, budget } = assignment;
    let (plan, role) = (&item.policy.plan, job.role);
    let allowance = budget.map(|budget| allowance(item, &job, &budget));
    let grant =
        role.grant(plan).zip(allowance).map(|(grant, allowance)| model_grant(settings, grant, allowance));
    let (work, probes) = match (role.runner(plan), role.check(plan)) {
        (Some(Runner::Agent(agent)), _) => {
            let conversation = item.carryover.conversation.as_ref().filter(|_| role == JobRole::Turn);
            (agent_work(agent, &instructions, conversation), preflight(plan))
        }
        (Some(Runner::Command(command)), _) => {
            let work =
                v1::Command { argv: command.argv.clone(), result_file: text(command.result_file.as_ref()) };
            (Work::Command(work), if grant.is_some() { preflight(plan) } else { Vec::new() })
        }
        // A job that the plan lacks runs `false`, so that it can never pass.
        (None, check) => {
            let argv = gantry_proto::script(check.map_or("false", |check| &check.command));
            let work = v1::Command { argv, ..Default::default() };
            (Work::Command(work), Vec::from_iter(check.and_then(version_probe)))
        }
    };
    v1::Job {
        lease: Some(lease.into()),
        environment: Some(environment(item, &layout)),
        source: Some(v1::Source {
            repository: mirror_key,
            head: layout.head.to_string(),
            tree: layout.tree.to_string(),
            anchor: layout.anchor.to_string(),
            earlier: layout.earlier.iter().map(ToString::to_string).collect(),
            history: plan.environment.history,
            harness_tree: text(layout.harness),
        }),
        limits: Some(v1::Limits {
            wall_ms: MIN_WALL_MS.max(item.time_for(role).as_millis() as u64),
            idle_ms: Some(plan.budgets.idle.0.as_millis() as u64),
            change_bytes: plan.rules.max_bytes,
            change_files: plan.rules.max_files,
        }),
        probes,
        work: Some(work),
        task,
        grant,
        keep_changes: role == JobRole::Turn,
        traceparent: item.request.traceparent.clone(),
        role: role.name().into(),
    }
}

/// What the job may spend in all, counting what it has spent.
pub fn allowance(item: &Item, job: &flow::Job, Budget { left, is_reserved }: &Budget) -> v1::Allowance {
    let budgets = &item.policy.plan.budgets;
    let needs_price = budgets.cost_micros.or(budgets.daily_cost_micros).is_some();
    let cost_micros = left.cost_micros.map(|left| left.saturating_add(job.usage.cost_micros));
    v1::Allowance {
        tokens: left.tokens.saturating_add(job.usage.tokens()),
        cost_micros: cost_micros.filter(|_| needs_price),
        default_cost_micros: cost_micros.filter(|_| !needs_price),
        shared: item.shares_caps(),
        wait: *is_reserved,
    }
}

fn model_grant(settings: &Settings, grant: policy::Grant, allowance: v1::Allowance) -> v1::ModelGrant {
    let micros = |dollars: f64| (dollars * 1e6).round() as u64;
    let price = |(model, price): (&String, &Price)| v1::Price {
        model: model.clone(),
        input: micros(price.input),
        output: micros(price.output),
        cache_read: price.cache_read.map(micros),
        cache_write: price.cache_write.map(micros),
    };
    v1::ModelGrant {
        provider: v1::Provider::from(grant.provider).into(),
        model: grant.model.unwrap_or_default(),
        allowance: Some(allowance),
        prices: settings.prices.iter().map(price).collect(),
    }
}

fn agent_work(agent: &policy::Agent, of_repository: &str, conversation: Option<&flow::Conversation>) -> Work {
    let of_harness = Some(agent.instructions.as_str()).filter(|text| !of_repository.contains(text));
    let tools = match agent.tools {
        policy::Tools::All => v1::Tools::All,
        policy::Tools::Edits => v1::Tools::Edits,
        policy::Tools::ReadOnly => v1::Tools::ReadOnly,
    };
    Work::Agent(v1::Agent {
        vendor: agent.vendor.name().into(),
        instructions: [of_harness.unwrap_or_default(), of_repository].join("\n\n").trim().to_owned(),
        tools: tools.into(),
        effort: text(agent.effort.map(policy::Effort::name)),
        resume_session: text(conversation.map(|conversation| &conversation.session)),
    })
}

fn environment(item: &Item, layout: &Layout) -> v1::Environment {
    let environment = &item.policy.plan.environment;
    let pins = item.run.pins.clone().into_iter();
    let service = |service: &policy::Service| {
        let policy::Service { name, image, env, argv, ready } = service.clone();
        v1::Service { name, image, env: env.into_iter().collect(), argv, ready }
    };
    v1::Environment {
        image: environment.image.clone(),
        pins: pins.map(|(name, flow::ImagePin { id, digest })| (name, v1::ImagePin { id, digest })).collect(),
        image_user: environment.image_user,
        pass_env: environment.env.clone(),
        setup: layout.setup.as_ref().map(|setup| v1::Setup {
            key: setup.key.clone(),
            commit: setup.commit.to_string(),
            commands: environment.setup.clone(),
            allow_hosts: environment.hosts.clone(),
            timeout_ms: SETUP_TIMEOUT_MS,
        }),
        services: environment.services.iter().map(service).collect(),
    }
}

fn version_probe(check: &Check) -> Option<v1::Probe> {
    Some(v1::Probe { name: check.name.clone(), command: check.version_command.clone()? })
}

/// Finds a blocking check's missing tool before any model is paid. Only bare program names are probed:
/// a path may be the harness's, which a turn does not have, or a file that the turn is about to write.
fn preflight(plan: &Plan) -> Vec<v1::Probe> {
    let is_bare =
        |word: &&str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let blocking = plan.checks.iter().filter(|check| check.tolerance == Tolerance::Blocking);
    let commands = blocking.flat_map(|check| check.version_command.iter().chain([&check.command]));
    let first_words = commands.filter_map(|command| command.split_whitespace().next());
    let programs: std::collections::BTreeSet<_> = first_words.filter(is_bare).collect();
    let probe = |name: &str| v1::Probe {
        name: name.into(),
        command: format!("command -v -- {name} || {{ echo {name}: not found; exit 127; }}"),
    };
    programs.into_iter().map(probe).collect()
}
