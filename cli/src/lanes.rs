//! `gantry lanes` and `gantry gate`.

use std::path::{Path, PathBuf};

use gantry_coordinator::gate::Decision;
use gantry_coordinator::offline::{self, LanesReport};
use gantry_coordinator::policy::{File, LANES_PATHS, document};
use gantry_proto::v1::{AcceptHarnessRequest, CheckLanesRequest, PauseLaneRequest};
use serde_json::{Value, json};

use crate::args::{Format, Gate, LaneIn, Lanes, LanesSource};
use crate::client::with_client;
use crate::config::{Context, read, repository_name, repository_root};
use crate::failure::{Exit, Result};
use crate::output;
use crate::parts::Purpose;

pub fn gate(context: &Context, gate: &Gate) -> Result<Exit> {
    let inline = gate
        .lanes
        .as_ref()
        .map(|path| read(path).map(|bytes| (path.to_string_lossy(), bytes)))
        .transpose()?;
    let inline = inline.as_ref().map(|(name, bytes)| File { name, bytes });
    let verdict = offline::gate(
        &context.config.coordinator,
        &gate.repo,
        [&gate.base, &gate.head],
        inline,
        gate.lane.as_deref(),
    )
    .map_err(|error| Exit::Usage.because(format!("{error:#}")))?;
    if context.format == Format::Json {
        output::json(&json!(verdict));
    } else {
        let why = |findings: &[_]| findings.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
        output::table(
            &verdict
                .paths
                .iter()
                .map(|it| [it.decision.to_string(), it.path.clone(), why(&it.findings)])
                .collect::<Vec<_>>(),
        );
        verdict.findings.iter().for_each(|finding| output::line(finding.to_string()));
        output::line(format!("gate: {}", verdict.decision));
    }
    Ok(if verdict.decision == Decision::Pass { Exit::Success } else { Exit::Unsuccessful })
}

pub async fn execute(context: Context, command: Lanes) -> Result<Exit> {
    match command {
        Lanes::Check(source) => {
            print(reports(&context, source, None, Vec::new()).await?, false, context.format)
        }
        Lanes::Show { source, lane, labels } => {
            print(reports(&context, source, lane, labels).await?, true, context.format)
        }
        Lanes::Pause(lane) => pause(&context, lane, true).await,
        Lanes::Resume(lane) => pause(&context, lane, false).await,
        Lanes::Accept { pin, commit } => {
            let request = AcceptHarnessRequest { pin, commit };
            with_client(&context, Purpose::Answer, async |client| {
                Ok(client.operator.accept_harness(request).await?)
            })
            .await?;
            output::note("accepted; `gantry items retry` restarts the items that it stopped");
            Ok(Exit::Success)
        }
    }
}

async fn pause(context: &Context, LaneIn { lane, repo }: LaneIn, paused: bool) -> Result<Exit> {
    let repository = repository_name(repo.as_deref())?;
    let done = format!("the lane {lane} of {repository} is {}", if paused { "paused" } else { "running" });
    let request = PauseLaneRequest { repository, lane, paused };
    with_client(context, Purpose::Answer, async |client| Ok(client.operator.pause_lane(request).await?))
        .await?;
    output::note(done);
    Ok(Exit::Success)
}

/// The lanes file in a work tree.
pub fn find_file(root: &Path) -> Result<Option<PathBuf>> {
    let found = document::find(&LANES_PATHS, |path| root.join(path).exists());
    Ok(found.map_err(|both| Exit::Invalid.because(both))?.map(|path| root.join(path)))
}

pub fn report_on_file(
    context: &Context,
    path: &Path,
    lane: Option<&str>,
    labels: &[String],
) -> Result<LanesReport> {
    let (name, bytes, folder) =
        (path.to_string_lossy(), read(path)?, std::path::absolute(path)?.with_file_name(""));
    let in_place = LANES_PATHS.iter().find(|usual| path.ends_with(usual));
    let root =
        in_place.and_then(|usual| folder.ancestors().nth(usual.matches('/').count()).map(Path::to_owned));
    let root = root.or_else(|| repository_root(&folder).ok()).unwrap_or(folder);
    Ok(LanesReport::of_file(
        context.is_configured.then_some(&context.config.coordinator),
        File { name: &name, bytes: &bytes },
        &root,
        lane,
        labels,
    ))
}

/// Each a [`LanesReport`] as JSON, with the `source` that it is about.
async fn reports(
    context: &Context,
    source: LanesSource,
    lane: Option<String>,
    labels: Vec<String>,
) -> Result<Vec<Value>> {
    let about = |mut report: Value, source: String| {
        report["source"] = source.into();
        report
    };
    if source.all || source.repo.is_some() {
        let repository =
            source.repo.map(|name| repository_name(Some(&name))).transpose()?.unwrap_or_default();
        let request = CheckLanesRequest { repository, lane: lane.unwrap_or_default(), labels };
        let found = with_client(context, Purpose::Answer, async |client| {
            Ok(client.operator.check_lanes(request).await?)
        })
        .await?;
        let reports = found.into_inner().reports.into_iter();
        return Ok(reports
            .map(|report| about(serde_json::from_str(&report.json).unwrap_or_default(), report.repository))
            .collect());
    }
    let mut path = source.file;
    for root in [PathBuf::new()].into_iter().chain(repository_root(Path::new(".")).ok()) {
        path = if path.is_none() { find_file(&root)? } else { path };
    }
    let path = path.ok_or_else(|| {
        Exit::Invalid.because("there is no lanes file here; name one, or run `gantry init`")
    })?;
    Ok(vec![about(
        json!(report_on_file(context, &path, lane.as_deref(), &labels)?),
        path.display().to_string(),
    )])
}

fn print(mut reports: Vec<Value>, with_plans: bool, format: Format) -> Result<Exit> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let sound = reports.iter().all(|report| list(&report["errors"]).is_empty());
    match (format, &mut reports[..]) {
        (_, []) => {
            return Err(
                Exit::Invalid.because("no repository is enrolled; list them under `coordinator.forges`")
            );
        }
        (Format::Json, [only]) => output::json(only),
        (Format::Json, _) => output::json(&reports.into()),
        (Format::Text, reports) => {
            for report in reports {
                for (lane, resolved) in
                    report["lanes"].as_object().into_iter().flatten().filter(|_| with_plans)
                {
                    let row = |origin: &Value| {
                        [
                            format!("  {}", text(&origin["key"])),
                            output::headline(&text(&origin["value"]), 70),
                            text(&origin["from"]),
                        ]
                    };
                    output::line(format!("lane {lane}"));
                    output::table(&list(&resolved["origins"]).iter().map(row).collect::<Vec<_>>());
                }
                let (notes, errors) = (list(&report["notes"]), list(&report["errors"]));
                notes.iter().for_each(|note| output::line(format!("note: {}", text(note))));
                errors.iter().for_each(|error| output::line(format!("error: {}", text(error))));
                output::line(format!(
                    "{}: {}",
                    text(&report["source"]),
                    if errors.is_empty() { "valid" } else { "invalid" }
                ));
            }
        }
    }
    Ok(if sound { Exit::Success } else { Exit::Invalid })
}
