//! `gantry gate`.

use std::path::PathBuf;

use gantry_coordinator::gate::{Decision, PathVerdict};
use gantry_coordinator::offline;
use gantry_coordinator::policy::File;
use serde_json::json;

use crate::config::{Context, read};
use crate::failure::{Exit, Result};
use crate::output::{self, Format};

#[derive(clap::Args)]
pub struct Gate {
    /// The repository
    #[arg(long, default_value = ".", value_name = "PATH")]
    repo: PathBuf,
    /// The revision that gives the policy; the change is measured from the merge base with it
    #[arg(long, value_name = "REV")]
    base: String,
    /// The revision to judge
    #[arg(long, value_name = "REV")]
    head: String,
    /// A lanes file to use in place of the base's
    #[arg(long, value_name = "FILE")]
    lanes: Option<PathBuf>,
    /// The lane; needed when there are several
    #[arg(long)]
    lane: Option<String>,
}

pub fn execute(context: &Context, Gate { repo, base, head, lanes, lane }: &Gate) -> Result<Exit> {
    let inline =
        lanes.as_ref().map(|path| read(path).map(|bytes| (path.to_string_lossy(), bytes))).transpose()?;
    let inline = inline.as_ref().map(|(name, bytes)| File { name, bytes });
    let verdict = offline::gate(&context.config.coordinator, repo, [base, head], inline, lane.as_deref())
        .map_err(|error| Exit::Usage.because(format!("{error:#}")))?;
    if context.format == Format::Json {
        output::json(&json!(verdict));
    } else {
        let row = |it: &PathVerdict| {
            let findings: Vec<_> = it.findings.iter().map(ToString::to_string).collect();
            [it.decision.to_string(), it.path.clone(), findings.join("; ")]
        };
        output::columns(&Vec::from_iter(verdict.paths.iter().map(row)));
        verdict.findings.iter().for_each(|finding| output::line(finding.to_string()));
        output::line(format!("gate: {}", verdict.decision));
    }
    Ok(if verdict.decision == Decision::Pass { Exit::Success } else { Exit::Unsuccessful })
}
