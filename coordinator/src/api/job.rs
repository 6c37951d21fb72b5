//! Turns an item's job into all that a worker is told.

use std::sync::Arc;

use gantry_proto::v1::{self, job::Work};

use super::view::text;
use crate::engine::{Budget, Engine, Error, Layout, Result};
use crate::flow::{self, Item, Role, prompt};
use crate::policy::{self, Check, Plan, Runner, Tolerance};
use crate::settings::Price;
use crate::store::Lease;

const SETUP_TIMEOUT_MS: u64 = 60 * 60 * 1000;

/// Lets checks finish judging a turn that used up the clock.
const LEAST_WALL_MS: u64 = 1000;

/// `None` when the job needs a model and nothing is left to spend.
pub async fn build(engine: &Engine, item: &Arc<Item>, lease: &Lease) -> Result<Option<v1::Job>> {
    let job = item.job(lease.job.number).ok_or(Error::Fenced)?;
    let (plan, role) = (&item.basis.plan, job.role);
    let mut grant = None;
    if let Some(wanted) = role.grant(plan) {
        let budget = engine.budget(item, &[]).await?;
        if budget.left.exhausted().is_some() {
            return Ok(None);
        }
        grant = Some(model_grant(engine, wanted, allowance(item, job, &budget)));
    }
    let repository = engine.repository_of(item).await?;
    let layout = engine.layout(&repository, item, role).await?;
    let seal = job.grant.as_ref().map_or("", |grant| &grant.seal);
    let task = match role {
        Role::Turn => prompt::turn(item),
        Role::Triage { again } => {
            text(plan.triage.as_ref().map(|stage| prompt::triage(item, stage, seal, again)))
        }
        Role::Review { reviewer, again } => {
            let dossier = engine.dossier(&repository, item).await?;
            text(
                plan.review
                    .reviewers
                    .get(reviewer)
                    .map(|stage| prompt::review(item, stage, &dossier, seal, again)),
            )
        }
        Role::BaseCheck { .. } | Role::Check { .. } | Role::FixTests { .. } => String::new(),
    };
    let (work, probes) = match (role.runner(plan), role.check(plan)) {
        (Some(Runner::Agent(agent)), _) => {
            let base = engine.scene(&repository, item, item.lineage.base).await?;
            (
                agent_work(
                    agent,
                    &base.instructions,
                    item.run.conversation.as_ref().filter(|_| role == Role::Turn),
                ),
                preflight(plan),
            )
        }
        (Some(Runner::Command(command)), _) => {
            let work =
                v1::Command { argv: command.argv.clone(), result_file: text(command.result_file.as_ref()) };
            (Work::Command(work), if grant.is_some() { preflight(plan) } else { Vec::new() })
        }
        (None, Some(check)) => {
            let argv = gantry_proto::script(&check.command);
            (Work::Command(v1::Command { argv, ..Default::default() }), Vec::from_iter(version_probe(check)))
        }
        (None, None) => return Err(Error::Invalid("the plan has no such job".into())),
    };
    Ok(Some(v1::Job {
        lease: Some(lease.clone().into()),
        environment: Some(environment(item, &layout)),
        source: Some(v1::Source {
            repository: repository.mirror.key.clone(),
            head: layout.head.to_string(),
            tree: layout.tree.to_string(),
            anchor: layout.anchor.to_string(),
            earlier: layout.earlier.iter().map(ToString::to_string).collect(),
            history: plan.environment.history,
            harness_tree: text(layout.harness),
        }),
        limits: Some(v1::Limits {
            wall_ms: LEAST_WALL_MS.max(item.time_for(role).as_millis() as u64),
            idle_ms: Some(plan.budgets.idle.0.as_millis() as u64),
            change_bytes: plan.rules.max_bytes,
            change_files: plan.rules.max_files,
        }),
        probes,
        work: Some(work),
        task,
        grant,
        keep_changes: role == Role::Turn,
        traceparent: item.request.traceparent.clone(),
        role: role.name().into(),
    }))
}

/// What the job may spend in all, counting what it has spent.
pub fn allowance(item: &Item, job: &flow::Job, Budget { left, is_reserved }: &Budget) -> v1::Allowance {
    let budgets = &item.basis.plan.budgets;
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

fn model_grant(engine: &Engine, grant: policy::Grant, allowance: v1::Allowance) -> v1::ModelGrant {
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
        prices: engine.settings.prices.iter().map(price).collect(),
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
    let environment = &item.basis.plan.environment;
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

/// Finds a blocking check's missing tool before any model is paid. Only a bare program name can be told:
/// a path may be the harness's, which a turn does not have, or a file that the turn is about to write.
fn preflight(plan: &Plan) -> Vec<v1::Probe> {
    let program = |command: &str| {
        let word = command.split_whitespace().next()?;
        word.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
            .then(|| word.to_owned())
    };
    let blocking = plan.checks.iter().filter(|check| check.tolerance == Tolerance::Blocking);
    let commands =
        blocking.flat_map(|check| [Some(&check.command), check.version_command.as_ref()]).flatten();
    let programs: std::collections::BTreeSet<_> = commands.filter_map(|command| program(command)).collect();
    let probe = |name: String| v1::Probe {
        command: format!("command -v -- {name} || {{ echo {name}: not found; exit 127; }}"),
        name,
    };
    programs.into_iter().map(probe).collect()
}
