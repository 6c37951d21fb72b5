//! `gantry doctor`.

use std::collections::BTreeSet;
use std::path::Path;

use gantry_coordinator::doctor::{self as coordinator, Health};
use gantry_coordinator::offline::LanesReport;
use gantry_coordinator::policy::Plan;
use gantry_proto::v1::{ListRequest, Provider, ProviderPause};
use gantry_worker::doctor as worker;
use serde_json::json;

use crate::client::{Client, ask};
use crate::config::{Context, repository_root};
use crate::failure::{Exit, Result};
use crate::output::{self, Format, Width};
use crate::{lanes_file, redis};

pub async fn execute(context: Context) -> Result<Exit> {
    let file = repository_root(Path::new(".")).map_or(Ok(None), |root| lanes_file::find(&root))?;
    let report = file.map(|file| lanes_file::report(&context, &file, None, &[])).transpose()?;
    let plans: Vec<_> =
        report.iter().flat_map(|report| report.lanes.values()).map(|lane| &lane.plan).collect();
    let mut found = vec![("git".to_owned(), git().await), ("redis".into(), redis(&context).await)];
    found.extend(context.home.full_disk().map(|why| ("disk".into(), Health::Broken(why))));
    match worker::docker().await {
        Ok(version) => {
            let health = match worker::remaps_users().await? {
                true => Health::Risky("it is rootless or remaps users, so jobs may be unable to write their checkouts; use a plain engine".into()),
                false => Health::Fine(format!("engine {version}")),
            };
            found.push(("docker".into(), health));
            found.extend(images(&context, &plans).await?);
        }
        Err(error) => found.push(("docker".into(), Health::Broken(error.to_string()))),
    }
    found.push(("model keys".into(), keys(&context, &plans)));
    found.extend(paused_accounts(&context).await);
    let scratch = tempfile::tempdir()?;
    found.extend(coordinator::forges(&context.config.coordinator, Path::new("."), scratch.path()).await);
    found.push(("lanes".into(), lanes(report.as_ref())));
    if !context.targets.is_empty() {
        let health = match list_items(&context).await {
            Ok(()) => Health::Fine("reachable".into()),
            Err(failure) => Health::Broken(failure.message),
        };
        found.push(("coordinator".into(), health));
    }

    let healthy = !found.iter().any(|(_, health)| matches!(health, Health::Broken(_)));
    let row = |(name, health)| match health {
        Health::Fine(detail) => ["ok".to_owned(), name, detail],
        Health::Risky(detail) => ["warn".to_owned(), name, detail],
        Health::Broken(detail) => ["fail".to_owned(), name, detail],
    };
    let rows: Vec<_> = found.into_iter().map(row).collect();
    let document =
        |[status, name, detail]: &[String; 3]| json!({ "status": status, "name": name, "detail": detail });
    match context.format {
        Format::Text => output::columns(&rows),
        Format::Json => output::json(&rows.iter().map(document).collect()),
    }
    Ok(if healthy { Exit::Success } else { Exit::Unsuccessful })
}

async fn list_items(context: &Context) -> Result<()> {
    Ok(Client::standing(context).await?.operator.list(ListRequest::default()).await.map(drop)?)
}

/// Empty if the coordinator cannot be asked, which the `coordinator` row reports.
async fn paused_accounts(context: &Context) -> Vec<(String, Health)> {
    let pauses = match Client::standing(context).await {
        Ok(client) => client.paused_accounts().await,
        Err(_) if context.targets.is_empty() && context.home.path("redis").exists() => {
            ask(context, async |client| client.paused_accounts().await).await
        }
        Err(failure) => Err(failure),
    };
    let finding = |ProviderPause { provider, upstream, since, cause, reason, .. }| {
        let reason = output::headline(&reason, Width::ProviderReason);
        let detail =
            format!("{upstream} is paused since {since}: {reason}; `gantry providers resume` tries it now");
        (provider, if cause == "no_credit" { Health::Broken(detail) } else { Health::Risky(detail) })
    };
    pauses.unwrap_or_default().into_iter().map(finding).collect()
}

async fn git() -> Health {
    match tokio::process::Command::new("git").arg("--version").output().await {
        Ok(output) => Health::Fine(String::from_utf8_lossy(&output.stdout).trim().to_owned()),
        Err(_) => Health::Broken("git is not on PATH; install it".into()),
    }
}

async fn redis(context: &Context) -> Health {
    match (context.config.coordinator.redis.is_named(), redis::program()) {
        (true, _) => coordinator::redis(&context.config.coordinator).await,
        (false, Some(program)) => Health::Fine(format!("a private {} will be started", program.display())),
        (false, None) => Health::Broken(redis::MISSING.into()),
    }
}

async fn images(context: &Context, plans: &[&Plan]) -> Result<Vec<(String, Health)>> {
    let agent_image = &context.config.worker.agent_image;
    let environments = plans.iter().map(|plan| &plan.environment);
    let of_lanes =
        environments.flat_map(|it| it.services.iter().map(|service| &service.image).chain([&it.image]));
    let mut found = Vec::new();
    for image in of_lanes.chain([agent_image]).collect::<BTreeSet<_>>() {
        let health = match worker::has_image(image).await? {
            true => Health::Fine(format!("{image} is present")),
            false if image == agent_image => {
                Health::Broken(format!("{image} is missing; run `gantry image`"))
            }
            false => Health::Risky(format!(
                "{image} is not here yet, so the first job pulls it; `docker pull {image}` does that now"
            )),
        };
        found.push(("image".into(), health));
    }
    Ok(found)
}

fn keys(context: &Context, plans: &[&Plan]) -> Health {
    let offered = match worker::providers(&context.config.worker) {
        Ok(offered) => offered,
        Err(error) => return Health::Broken(error.to_string()),
    };
    let grants = plans.iter().filter_map(|plan| plan.runner.grant());
    match grants.map(|grant| grant.provider).find(|provider| !offered.contains(&Provider::from(*provider))) {
        Some(missing) => {
            Health::Broken(format!("a lane needs {}; set {}", missing.name(), missing.key_variable()))
        }
        None if offered.is_empty() => Health::Risky(
            "none, so only command lanes can run; set ANTHROPIC_API_KEY or OPENAI_API_KEY".into(),
        ),
        None => {
            let names = offered.iter().map(|provider| output::enum_name(provider.as_str_name()));
            Health::Fine(Vec::from_iter(names).join(", "))
        }
    }
}

fn lanes(report: Option<&LanesReport>) -> Health {
    match report.map(|report| &report.errors[..]) {
        None => Health::Risky("no lanes file here; `gantry init` writes one".into()),
        Some([first, ..]) => Health::Broken(format!("{first}; `gantry lanes check` lists every mistake")),
        Some([]) => Health::Fine("valid".into()),
    }
}
