//! Receives a job's report. All of it is hostile, and all of it is stored before the flow hears of it.

use std::io::{Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bstr::ByteSlice;
use futures::{StreamExt, TryStreamExt};
use gantry_proto::CHUNK_BYTES;
use gantry_proto::v1::{self, FaultKind, StopKind, change, job_result::End, report_part::Part, stop};
use tempfile::{SpooledData, SpooledTempFile};
use tokio_util::io::ReaderStream;
use tonic::Streaming;

use crate::engine::{Engine, Error, Incoming, Result};
use crate::flow::{Cause, Claim, Conversation, Ending, ImagePin, Item, ProviderTrouble, Report, Role};
use crate::gate::display_path;
use crate::ids::BlobName;
use crate::policy::sensor;
use crate::repo::{Kind, once};
use crate::text::{clip, tail};

const MAX_BLOB_BYTES: u64 = 256 << 20;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_LISTED: usize = 100;
const MAX_REASON_BYTES: usize = 500;

/// The worker's connection failed, and nothing on this side did.
#[derive(Debug, thiserror::Error)]
#[error("the report broke off")]
pub struct BrokeOff;

pub async fn receive(
    engine: &Engine,
    item: &Arc<Item>,
    role: Role,
    result: v1::JobResult,
    mut parts: Streaming<v1::ReportPart>,
) -> Result<Report> {
    let spool = || SpooledTempFile::new_in(CHUNK_BYTES, &engine.host.state_dir);
    let (mut changes, mut conversation, mut transcript) = (Incoming::new(spool()), spool(), spool());
    loop {
        let part = parts.message().await.context(BrokeOff)?.and_then(|message| message.part);
        match part.context(BrokeOff)? {
            Part::Change(change) if role == Role::Turn => {
                let kind = match change.kind() {
                    change::Kind::Deleted => None,
                    change::Kind::File => Some(Kind::File),
                    change::Kind::Executable => Some(Kind::Executable),
                    change::Kind::Link => Some(Kind::Link),
                };
                changes.entry(
                    change.path.to_vec().into(),
                    kind.map(|kind| (kind, change.size)),
                    &item.basis.plan.rules,
                )?;
            }
            Part::Content(bytes) if role == Role::Turn => changes.content(&bytes)?,
            Part::Conversation(bytes) if role == Role::Turn => append(&mut conversation, &bytes)?,
            Part::Transcript(bytes) => append(&mut transcript, &bytes)?,
            Part::End(_) => break,
            _ => {}
        }
    }
    let ending = ending(&result);
    let reading = async {
        match ending {
            Ending::Exited(exit_code) => {
                engine
                    .read_check(
                        item,
                        role,
                        sensor::Run { exit_code, output: &result.output, cut: result.output_cut },
                    )
                    .await
            }
            _ => Ok(None),
        }
    };
    let ((change, mut uncarried), conversation, transcript, reading) = tokio::try_join!(
        engine.carry(item, changes),
        store(engine, item, conversation),
        store(engine, item, transcript),
        reading
    )?;
    uncarried.extend(
        result.uncarried.iter().map(|entry| format!("{}: {}", display_path(&entry.path), short(&entry.why))),
    );
    uncarried.truncate(MAX_LISTED);
    Ok(Report {
        ending,
        tail: tail(&result.output.to_str_lossy(), MAX_TEXT_BYTES),
        reply: reply(&result.reply, role),
        usage: result.usage.unwrap_or_default().into(),
        model: short(&result.model),
        image: short(&result.image_digest),
        pins: pins(item, &result),
        wall_ms: result.wall_ms,
        versions: result
            .versions
            .iter()
            .take(MAX_LISTED)
            .map(|(name, line)| (short(name), short(line)))
            .collect(),
        denied_hosts: result.denied_hosts.iter().take(MAX_LISTED).map(|host| short(host)).collect(),
        ran_setup: result.ran_setup,
        conversation: conversation
            .filter(|_| !result.session.is_empty())
            .map(|saved| Conversation { session: short(&result.session), saved }),
        transcript,
        change,
        uncarried,
        claim: claim(&result.result_file),
        reading,
    })
}

fn short(text: &str) -> String {
    clip(text, 300)
}

/// Other workers are told these, so each is a digest and belongs to an image that the lane names.
fn pins(item: &Item, result: &v1::JobResult) -> std::collections::BTreeMap<String, ImagePin> {
    let is_digest = |text: &str| {
        text.strip_prefix("sha256:").is_some_and(|hex| <[u8; 32] as hex::FromHex>::from_hex(hex).is_ok())
    };
    let environment = &item.basis.plan.environment;
    let names = environment.services.iter().map(|service| &service.image).chain([&environment.image]);
    let pin = |name: &String| {
        let v1::ImagePin { id, digest } = result.pins.get(name)?.clone();
        (is_digest(&id) && (digest.is_empty() || is_digest(&digest)))
            .then(|| (name.clone(), ImagePin { id, digest }))
    };
    names.filter_map(pin).collect()
}

fn claim(result_file: &[u8]) -> Option<Claim> {
    let json = Some(result_file.trim_ascii()).filter(|json| !json.is_empty())?;
    let Claim { outcome, detail, model } = serde_json::from_slice(json).unwrap_or_else(|error| Claim {
        outcome: "error".into(),
        detail: format!("its result file is not the JSON object expected: {error}"),
        model: String::new(),
    });
    Some(Claim { outcome: short(&outcome), detail: clip(&detail, MAX_TEXT_BYTES), model: short(&model) })
}

/// A verdict comes at a reply's end, and a summary at its start.
fn reply(text: &str, role: Role) -> String {
    match role {
        Role::Turn => clip(text, MAX_TEXT_BYTES),
        _ => tail(text, 4 * MAX_TEXT_BYTES),
    }
}

fn append(spool: &mut SpooledTempFile, bytes: &[u8]) -> Result<()> {
    if spool.stream_position().context("cannot spool a report")? > MAX_BLOB_BYTES {
        return Err(Error::Invalid("its output or conversation is larger than 256 MiB".into()));
    }
    Ok(spool.write_all(bytes).context("cannot spool a report")?)
}

async fn store(engine: &Engine, item: &Item, mut spool: SpooledTempFile) -> Result<Option<BlobName>> {
    spool.rewind().context("cannot spool a report")?;
    let content = match spool.into_inner() {
        SpooledData::InMemory(bytes) if bytes.get_ref().is_empty() => return Ok(None),
        SpooledData::InMemory(bytes) => once(bytes.into_inner()),
        SpooledData::OnDisk(file) => {
            ReaderStream::with_capacity(tokio::fs::File::from(file), CHUNK_BYTES).err_into().boxed()
        }
    };
    Ok(Some(engine.blobs.put(item.id, content).await?))
}

fn ending(result: &v1::JobResult) -> Ending {
    let detail = |text: &str| clip(text, MAX_TEXT_BYTES);
    match &result.end {
        Some(End::ExitCode(code)) => Ending::Exited(*code),
        Some(End::Stop(stop)) => match stop.kind() {
            StopKind::Wall => Ending::OutOfTime,
            StopKind::Tokens | StopKind::Cost => Ending::OutOfAllowance,
            StopKind::Tamper => Ending::Tampered,
            StopKind::Idle => Ending::Idle,
            StopKind::UnknownPrice => Ending::Misconfigured(detail(&stop.detail)),
            StopKind::ProviderLimit => Ending::Refused(ProviderTrouble {
                cause: match stop.cause() {
                    stop::Cause::RateLimit => Cause::RateLimit,
                    stop::Cause::Outage => Cause::Outage,
                    stop::Cause::NoCredit => Cause::NoCredit,
                },
                reason: clip(&stop.detail, MAX_REASON_BYTES).replace(char::is_control, " "),
                reset: (stop.retry_after_ms > 0)
                    .then(|| Duration::from_millis(stop.retry_after_ms.max(1000))),
            }),
            StopKind::Resources | StopKind::ProviderError | StopKind::AgentError | StopKind::Unspecified => {
                Ending::Failed(detail(&stop.detail))
            }
        },
        Some(End::Fault(fault)) => match fault.kind() {
            FaultKind::Worker => Ending::WorkerFault(detail(&fault.detail)),
            FaultKind::Unavailable => Ending::Unavailable(clip(&fault.detail, MAX_REASON_BYTES)),
            _ => Ending::Misconfigured(detail(&fault.detail)),
        },
        None => Ending::WorkerFault("its report does not say how it ended".into()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_claim_is_cut_like_the_rest_of_a_report() {
        let long = "x".repeat(30_000);
        let json = serde_json::json!({ "outcome": "converged", "detail": long, "model": long });
        let claim = super::claim(json.to_string().as_bytes()).unwrap();
        assert_eq!(claim.outcome, "converged");
        assert_eq!((claim.model.len(), claim.detail.len()), (300, super::MAX_TEXT_BYTES));
        assert!(super::claim(b" \n").is_none());
    }
}
