//! Receives a job's report. All of it is hostile, so all of it is bounded here.

use std::io::{Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use bstr::ByteSlice;
use gantry_proto::CHUNK_BYTES;
use gantry_proto::v1::{self, FaultKind, StopKind, change, job_result::End, report_part::Part, stop};
use tempfile::SpooledTempFile;
use tonic::Streaming;

use crate::dispatch::{Output, Received};
use crate::error::{Classify, Error, Result};
use crate::flow::{
    ImagePin, Item, JobEnd, JobRole, PauseReason, ProviderRefusal, Report, ResultFile, TAIL_LINES, prompt,
};
use crate::gate::display_path;
use crate::policy::Runner;
use crate::repo::Kind;
use crate::text::{clip, tail};
use crate::workspace::IncomingChanges;

const MAX_BLOB_BYTES: u64 = 256 << 20;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_LISTED: usize = 100;
const MAX_REASON_BYTES: usize = 500;
const MAX_NAME_BYTES: usize = 300;

/// `None` if the stream breaks off.
pub async fn receive(
    spool_dir: &Path,
    item: &Item,
    role: JobRole,
    result: v1::JobResult,
    mut parts: Streaming<v1::ReportPart>,
) -> Result<Option<Received>> {
    let spool = || SpooledTempFile::new_in(CHUNK_BYTES, spool_dir);
    let (mut changes, mut conversation, mut transcript) = (IncomingChanges::new(spool()), spool(), spool());
    loop {
        let Ok(Some(v1::ReportPart { part: Some(part) })) = parts.message().await else { return Ok(None) };
        match part {
            Part::Change(change) if role == JobRole::Turn => {
                let kind = match change.kind() {
                    change::Kind::Deleted => None,
                    change::Kind::File => Some(Kind::File),
                    change::Kind::Executable => Some(Kind::Executable),
                    change::Kind::Link => Some(Kind::Link),
                };
                let file = kind.map(|kind| (kind, change.size));
                changes.entry(change.path.to_vec().into(), file, &item.policy.plan.rules)?;
            }
            Part::Content(bytes) if role == JobRole::Turn => changes.content(&bytes)?,
            Part::Conversation(bytes) if role == JobRole::Turn => append(&mut conversation, &bytes)?,
            Part::Transcript(bytes) => append(&mut transcript, &bytes)?,
            Part::End(_) => break,
            _ => {}
        }
    }
    let end = end(&result);
    // The report is stored in the item's history, so its output is kept only where a later message may quote it.
    let is_quoted =
        end != JobEnd::Exited(0) || matches!(role, JobRole::Triage { .. } | JobRole::Review { .. });
    let last_lines = || prompt::last_lines(&tail(&result.output.to_str_lossy(), MAX_TEXT_BYTES), TAIL_LINES);
    let uncarried =
        result.uncarried.iter().map(|entry| format!("{}: {}", display_path(&entry.path), short(&entry.why)));
    let versions = result.versions.iter().take(MAX_LISTED).map(|(name, line)| (short(name), short(line)));
    let is_agents_turn = role == JobRole::Turn && matches!(item.policy.plan.runner, Runner::Agent(_));
    let (prose, result_file) = match is_agents_turn && end == JobEnd::Exited(0) {
        true => ResultFile::split_from(&result.reply),
        false => (result.reply.as_str(), result_file(&result.result_file)),
    };
    let report = Report {
        end,
        tail: is_quoted.then(last_lines).unwrap_or_default(),
        reply: reply(prose, role),
        usage: result.usage.unwrap_or_default().into(),
        model: short(&result.model),
        image: short(&result.image_digest),
        pins: pins(item, &result),
        wall_ms: result.wall_ms,
        versions: versions.collect(),
        denied_hosts: result.denied_hosts.iter().take(MAX_LISTED).map(|host| short(host)).collect(),
        ran_setup: result.ran_setup,
        uncarried: uncarried.collect(),
        result_file,
        ..Report::default()
    };
    let (session, output) = (short(&result.session), Output { bytes: result.output, cut: result.output_cut });
    Ok(Some(Received { report, output, changes, session, conversation, transcript }))
}

fn short(text: &str) -> String {
    clip(text, MAX_NAME_BYTES)
}

/// Pins are passed on to other workers, so only well-formed digests of the lane's own images are kept.
fn pins(item: &Item, result: &v1::JobResult) -> std::collections::BTreeMap<String, ImagePin> {
    let is_digest = |text: &str| {
        text.strip_prefix("sha256:").is_some_and(|hex| <[u8; 32] as hex::FromHex>::from_hex(hex).is_ok())
    };
    let environment = &item.policy.plan.environment;
    let names = environment.services.iter().map(|service| &service.image).chain([&environment.image]);
    let pin = |name: &String| {
        let v1::ImagePin { id, digest } = result.pins.get(name)?.clone();
        (is_digest(&id) && (digest.is_empty() || is_digest(&digest)))
            .then(|| (name.clone(), ImagePin { id, digest }))
    };
    names.filter_map(pin).collect()
}

fn result_file(bytes: &[u8]) -> Option<ResultFile> {
    let json = Some(bytes.trim_ascii()).filter(|json| !json.is_empty())?;
    let read = serde_json::from_slice(json).unwrap_or_else(|error| ResultFile {
        outcome: "error".into(),
        detail: format!("its result file is not the JSON object expected: {error}"),
        ..ResultFile::default()
    });
    Some(read.bounded())
}

/// Keeps the start of a turn's reply, for its summary, and the end of any other, for its verdict.
fn reply(text: &str, role: JobRole) -> String {
    match role {
        JobRole::Turn => clip(text, MAX_TEXT_BYTES),
        _ => tail(text, 4 * MAX_TEXT_BYTES),
    }
}

fn append(spool: &mut SpooledTempFile, bytes: &[u8]) -> Result<()> {
    if spool.stream_position().context("cannot spool a report").or_unavailable()? > MAX_BLOB_BYTES {
        return Err(Error::Invalid("its output or conversation is larger than 256 MiB".into()));
    }
    spool.write_all(bytes).context("cannot spool a report").or_unavailable()
}

fn end(result: &v1::JobResult) -> JobEnd {
    let detail = |text: &str| clip(text, MAX_TEXT_BYTES);
    match &result.end {
        Some(End::ExitCode(code)) => JobEnd::Exited(*code),
        Some(End::Stop(stop)) => match stop.kind() {
            StopKind::Wall => JobEnd::OutOfTime,
            StopKind::Tokens | StopKind::Cost => JobEnd::OutOfAllowance,
            StopKind::Tamper => JobEnd::Tampered,
            StopKind::Idle => JobEnd::Idle,
            StopKind::UnknownPrice => JobEnd::Misconfigured(detail(&stop.detail)),
            StopKind::ProviderLimit => JobEnd::Refused(ProviderRefusal {
                cause: match stop.cause() {
                    stop::Cause::RateLimit => PauseReason::RateLimit,
                    stop::Cause::Outage => PauseReason::Outage,
                    stop::Cause::NoCredit => PauseReason::NoCredit,
                },
                reason: clip(&stop.detail, MAX_REASON_BYTES).replace(char::is_control, " "),
                reset: (stop.retry_after_ms > 0)
                    .then(|| Duration::from_millis(stop.retry_after_ms.max(1000))),
            }),
            StopKind::Resources | StopKind::ProviderError | StopKind::AgentError | StopKind::Unspecified => {
                JobEnd::Failed(detail(&stop.detail))
            }
        },
        Some(End::Fault(fault)) => match fault.kind() {
            FaultKind::Worker => JobEnd::WorkerFault(detail(&fault.detail)),
            FaultKind::Unavailable => JobEnd::Unavailable(clip(&fault.detail, MAX_REASON_BYTES)),
            _ => JobEnd::Misconfigured(detail(&fault.detail)),
        },
        None => JobEnd::WorkerFault("its report does not say how it ended".into()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_claim_is_cut_like_the_rest_of_a_report() {
        let long = "x".repeat(30_000);
        let json = serde_json::json!({ "outcome": "converged", "detail": long, "model": long });
        let claim = super::result_file(json.to_string().as_bytes()).unwrap();
        assert_eq!(claim.outcome, "converged");
        assert_eq!((claim.model.len(), claim.detail.len()), (300, super::MAX_TEXT_BYTES));
        assert!(super::result_file(b" \n").is_none());
    }
}
