//! Stores all that a job has sent back, and only then tells its item.

use std::io::Seek;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use gantry_proto::CHUNK_BYTES;
use tempfile::{SpooledData, SpooledTempFile};
use tokio_util::io::ReaderStream;

use super::{Jobs, Lease};
use crate::error::{Classify, Error, Result};
use crate::flow::{self, CheckReading, Conversation, Event, Item, Job, JobEnd, JobEvent, JobRole, Report};
use crate::ids::BlobName;
use crate::policy::check;
use crate::repo::once;
use crate::text::clip;
use crate::workspace::{IncomingChanges, evidence};

/// For how many terms of a lease a report that cannot be stored may be sent again.
const UNSTORED_TERMS: u32 = 30;
const MAX_REASON_BYTES: usize = 1000;
const MAX_UNCARRIED: usize = 100;

/// A report as it has arrived. `report` lacks what comes of the other fields.
pub struct Received {
    pub report: Report,
    pub output: Output,
    pub changes: IncomingChanges,
    /// The agent's name for its conversation, and the conversation.
    pub session: String,
    pub conversation: SpooledTempFile,
    pub transcript: SpooledTempFile,
}

pub struct Output {
    pub bytes: Bytes,
    /// Whether the worker dropped part of it.
    pub cut: bool,
}

impl Jobs {
    pub async fn report(
        &self,
        lease: &Lease,
        item: &Arc<Item>,
        job: &Job,
        received: Result<Received>,
    ) -> Result<()> {
        let guard = lease.guard();
        let apply =
            |event| self.items.apply(item.id, Event::Job { number: job.number, event }, &guard).map_ok(drop);
        let report = match async { self.store_report(item, job.role, received?).await }.await {
            Ok(report) => report,
            // Sending it again would change nothing.
            Err(Error::Invalid(why)) => return apply(JobEvent::Lost(why)).await,
            Err(error) => {
                let (reason, patience) = (error.to_string(), self.fleet.lease_term * UNSTORED_TERMS);
                apply(JobEvent::Unstored { reason: clip(&reason, MAX_REASON_BYTES), patience }).await?;
                return Err(Error::Exhausted(reason));
            }
        };
        match &report.end {
            JobEnd::WorkerFault(why) => self.fleet.blame(lease, why).await,
            JobEnd::Refused(refusal) => {
                self.holder(lease).await?;
                self.accounts.pause(item, job, refusal).await?;
            }
            _ if report.usage.output_tokens > job.usage.output_tokens => {
                self.accounts.answered(item, job).await?
            }
            _ => {}
        }
        apply(JobEvent::Reported(Box::new(report))).await
    }

    async fn store_report(&self, item: &Arc<Item>, role: JobRole, received: Received) -> Result<Report> {
        let Received { report, output, changes, session, conversation, transcript } = received;
        let ((change, uncarried), saved, transcript, reading) = tokio::try_join!(
            self.workspaces.carry(item, changes),
            self.store_blob(item, conversation),
            self.store_blob(item, transcript),
            self.read_check(item, role, &report.end, &output)
        )?;
        let uncarried = uncarried.into_iter().chain(report.uncarried).take(MAX_UNCARRIED).collect();
        let conversation = saved.filter(|_| !session.is_empty()).map(|saved| Conversation { session, saved });
        Ok(Report { change, uncarried, conversation, transcript, reading, ..report })
    }

    async fn read_check(
        &self,
        item: &Item,
        role: JobRole,
        end: &JobEnd,
        output: &Output,
    ) -> Result<Option<CheckReading>> {
        let (Some(check), &JobEnd::Exited(exit_code)) = (role.check(&item.policy.plan), end) else {
            return Ok(None);
        };
        let mut baseline = None;
        if matches!(role, JobRole::Check { .. }) && item.policy.plan.harness.is_some() {
            baseline =
                match evidence::baseline(&*self.workspaces.for_item(item).await?, item, &check.name).await? {
                    Ok(baseline) => baseline,
                    Err(tamper) => return Ok(Some(CheckReading::Tampered(tamper.to_string()))),
                };
        }
        let run = check::Execution { exit_code, output: &output.bytes, cut: output.cut };
        Ok(flow::read_check(item, role, &run, baseline.as_ref()))
    }

    async fn store_blob(&self, item: &Item, mut spool: SpooledTempFile) -> Result<Option<BlobName>> {
        spool.rewind().or_unavailable()?;
        let content = match spool.into_inner() {
            SpooledData::InMemory(bytes) if bytes.get_ref().is_empty() => return Ok(None),
            SpooledData::InMemory(bytes) => once(bytes.into_inner()),
            SpooledData::OnDisk(file) => {
                ReaderStream::with_capacity(tokio::fs::File::from(file), CHUNK_BYTES).err_into().boxed()
            }
        };
        self.blobs.put(item.id, content).await.map(Some).or_unavailable()
    }
}
