//! `gantry lanes`.

use std::path::{Path, PathBuf};

use gantry_proto::v1::{AcceptHarnessRequest, CheckLanesRequest, PauseLaneRequest};
use serde_json::{Value, json};

use crate::client::ask;
use crate::config::{Context, repository_name, repository_root};
use crate::failure::{Exit, Result};
use crate::lanes_file;
use crate::output::{self, Format, Width};

#[derive(clap::Subcommand)]
pub enum Lanes {
    /// Report every mistake, and every key that has no effect
    #[command(
        after_help = "Example:\n  gantry lanes check .agents/factory/lanes.yaml\n\nExits 0, or 30 if there is a mistake."
    )]
    Check(LanesSource),
    /// Print what each lane resolves to, and where each value came from
    #[command(after_help = "Example:\n  gantry lanes show --lane fix --label pkg:parser")]
    Show {
        #[command(flatten)]
        source: LanesSource,
        /// Only this lane
        #[arg(long)]
        lane: Option<String>,
        /// Fills {label.x} placeholders
        #[arg(long = "label", value_name = "LABEL")]
        labels: Vec<String>,
    },
    /// Keep a lane from starting new work
    #[command(after_help = "Example:\n  gantry lanes pause fix --repo acme/shop")]
    Pause(LaneArgs),
    /// Let a paused lane start work again
    #[command(after_help = "Example:\n  gantry lanes resume fix --repo acme/shop")]
    Resume(LaneArgs),
    /// Trust the commit that a harness's tag has moved to
    #[command(after_help = "Example:\n  gantry lanes accept https://github.com/acme/harness@v1 COMMIT")]
    Accept { pin: String, commit: String },
}

#[derive(clap::Args)]
#[group(multiple = false)]
pub struct LanesSource {
    /// A lanes file, read offline [default: that of the repository you are in]
    file: Option<PathBuf>,
    /// Read a repository's default branch instead, with its pinned harnesses
    #[arg(long, value_name = "NAME_PATH_OR_URL")]
    repo: Option<String>,
    /// The same for every enrolled repository
    #[arg(long)]
    all: bool,
}

#[derive(clap::Args)]
pub struct LaneArgs {
    lane: String,
    /// The repository [default: the one that you are in]
    #[arg(long, value_name = "NAME_PATH_OR_URL")]
    repo: Option<String>,
}

pub async fn execute(context: Context, command: Lanes) -> Result<Exit> {
    let (paused, format) = (matches!(command, Lanes::Pause(_)), context.format);
    match command {
        Lanes::Check(source) => {
            print(reports(&context, source, None, vec![]).await?, Detail::Problems, format)
        }
        Lanes::Show { source, lane, labels } => {
            print(reports(&context, source, lane, labels).await?, Detail::Plans, format)
        }
        Lanes::Pause(LaneArgs { lane, repo }) | Lanes::Resume(LaneArgs { lane, repo }) => {
            let repository = repository_name(repo.as_deref())?;
            let request = PauseLaneRequest { repository: repository.clone(), lane: lane.clone(), paused };
            ask(&context, async |client| Ok(client.operator.pause_lane(request).await?)).await?;
            let state = if paused { "paused" } else { "running" };
            output::note(format!("the lane {lane} of {repository} is {state}"));
            Ok(Exit::Success)
        }
        Lanes::Accept { pin, commit } => {
            let request = AcceptHarnessRequest { pin, commit };
            ask(&context, async |client| Ok(client.operator.accept_harness(request).await?)).await?;
            output::note("accepted; `gantry items retry` restarts the items that it stopped");
            Ok(Exit::Success)
        }
    }
}

/// Each `LanesReport` as JSON, with the `source` that it is about.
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
        let found = ask(context, async |client| Ok(client.operator.check_lanes(request).await?)).await?;
        let reports = found.into_inner().reports.into_iter();
        let reports =
            reports.map(|it| about(serde_json::from_str(&it.json).unwrap_or_default(), it.repository));
        return Ok(reports.collect());
    }
    let path = source.file.map_or_else(nearest_file, Ok)?;
    let report = lanes_file::report(context, &path, lane.as_deref(), &labels)?;
    Ok(vec![about(json!(report), path.display().to_string())])
}

/// The lanes file of the current folder, or else of its repository.
fn nearest_file() -> Result<PathBuf> {
    let mut roots = [PathBuf::new()].into_iter().chain(repository_root(Path::new(".")).ok());
    let found = roots.find_map(|root| lanes_file::find(&root).transpose());
    found
        .ok_or_else(|| Exit::Invalid.because("there is no lanes file here; name one, or run `gantry init`"))?
}

#[derive(PartialEq)]
enum Detail {
    Problems,
    Plans,
}

fn print(reports: Vec<Value>, detail: Detail, format: Format) -> Result<Exit> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let sound = reports.iter().all(|report| list(&report["errors"]).is_empty());
    let none_enrolled = "no repository is enrolled; list them under `coordinator.forges`";
    match (format, &reports[..]) {
        (_, []) => return Err(Exit::Invalid.because(none_enrolled)),
        (Format::Json, [only]) => output::json(only),
        (Format::Json, _) => output::json(&reports.into()),
        (Format::Text, reports) => {
            for report in reports {
                let plans = report["lanes"].as_object().filter(|_| detail == Detail::Plans);
                for (lane, resolved) in plans.into_iter().flatten() {
                    let row = |origin: &Value| {
                        let [key, value, from] = ["key", "value", "from"].map(|name| text(&origin[name]));
                        [format!("  {key}"), output::headline(&value, Width::Summary), from]
                    };
                    output::line(format!("lane {lane}"));
                    output::columns(&list(&resolved["origins"]).iter().map(row).collect::<Vec<_>>());
                }
                let (notes, errors) = (list(&report["notes"]), list(&report["errors"]));
                notes.iter().for_each(|note| output::line(format!("note: {}", text(note))));
                errors.iter().for_each(|error| output::line(format!("error: {}", text(error))));
                let verdict = if errors.is_empty() { "valid" } else { "invalid" };
                output::line(format!("{}: {verdict}", text(&report["source"])));
            }
        }
    }
    Ok(if sound { Exit::Success } else { Exit::Invalid })
}
