//! One job's calls to whichever coordinator the worker is attending.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, TryStreamExt};
use gantry_proto::v1::{
    Allowance, FetchSourceRequest, Lease, Progress, ReportPart, Reservation, SpendRequest, Usage,
    fetch_source_request::{Objects, Want},
    worker_message::Message,
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::{Backoff, Client};
use crate::{
    fault::Failure,
    gateway::Ledger,
    job::{CONNECTION_LOST, Link, Report},
    source::Download,
    threads::blocking,
};

/// The shortest pause before a whole report is uploaded again.
const STORE_RETRY: Duration = Duration::from_secs(1);

/// The connection to a coordinator that has welcomed this worker.
#[derive(Clone)]
pub struct Line {
    pub client: Client,
    pub progress: mpsc::Sender<Message>,
}

pub struct Remote {
    pub line: watch::Receiver<Option<Line>>,
    pub lease: Lease,
    /// Cancelled once the lease is lost, which ends the job.
    pub lost: CancellationToken,
    /// Cancelled once a coordinator could not store the report, after which the job needs no slot.
    pub stalled: CancellationToken,
}

impl Remote {
    /// Waits for a connection.
    async fn client(&self) -> Client {
        let line = self.line.clone().wait_for(Option::is_some).await.ok().and_then(|line| line.clone());
        match line {
            Some(line) => line.client,
            // The session has ended, and is about to end this job.
            None => std::future::pending().await,
        }
    }

    async fn download(&self, want: Want) -> io::Result<Download> {
        let lost = self.lost.clone();
        let failed = move |status: Status| io::Error::new(judge(&status, &lost), status.message());
        let request = FetchSourceRequest { lease: Some(self.lease.clone()), want: Some(want) };
        let chunks = self.client().await.fetch_source(request).await.map_err(&failed)?.into_inner();
        Ok(chunks.map_ok(|chunk| chunk.data).map_err(failed).boxed())
    }

    /// Returns once the report is accepted or the lease is lost. One that cannot be sent gives way to a fault.
    pub async fn report(&self, report: Report) {
        let (mut report, mut backoff, mut replaced) = (Arc::new(report), Backoff::default(), false);
        let started = Instant::now();
        loop {
            let (mut client, (parts, stream), sent) = (self.client().await, mpsc::channel(4), report.clone());
            let read = blocking(move || {
                let send = |part| {
                    parts.blocking_send(ReportPart { part: Some(part) }).map_err(|_| CONNECTION_LOST.into())
                };
                sent.send(send)
            });
            let unreadable = async {
                match read.await {
                    Err(error) if error.kind() != CONNECTION_LOST => error,
                    _ => std::future::pending().await,
                }
            };
            let trouble = tokio::select! {
                biased;
                error = unreadable => format!("cannot read the job's results: {error}"),
                answer = client.report(ReceiverStream::new(stream)) => match answer {
                    Ok(_) => return,
                    Err(status) if status.code() == Code::Aborted => return,
                    Err(status) if matches!(status.code(), Code::InvalidArgument | Code::OutOfRange) => {
                        format!("the coordinator refused the job's results: {}", status.message())
                    }
                    // The coordinator ends the lease if this goes on for too long.
                    Err(status) if status.code() == Code::ResourceExhausted => {
                        tracing::warn!("the coordinator cannot store the report yet: {}", status.message());
                        self.stalled.cancel();
                        tokio::time::sleep((started.elapsed() / 2).clamp(STORE_RETRY, 30 * STORE_RETRY)).await;
                        continue;
                    }
                    Err(status) => {
                        tracing::warn!(%status, "cannot report yet");
                        backoff.pause().await;
                        continue;
                    }
                },
            };
            tracing::error!(trouble);
            if std::mem::replace(&mut replaced, true) {
                return;
            }
            report = Arc::new(report.failed(Failure::worker(trouble)));
        }
    }
}

/// Whether a call is worth repeating. One that tells of a lost lease ends the job.
fn judge(status: &Status, lost: &CancellationToken) -> io::ErrorKind {
    match status.code() {
        Code::Unavailable
        | Code::Unknown
        | Code::Cancelled
        | Code::DeadlineExceeded
        | Code::ResourceExhausted => CONNECTION_LOST,
        // The transport reports some of its failures under this code.
        Code::Internal if std::error::Error::source(status).is_some() => CONNECTION_LOST,
        Code::Aborted => {
            lost.cancel();
            io::ErrorKind::Other
        }
        _ => io::ErrorKind::Other,
    }
}

#[async_trait::async_trait]
impl Ledger for Remote {
    async fn spend(
        &self,
        usage: Usage,
        in_flight: Usage,
        next: Option<Reservation>,
    ) -> anyhow::Result<Allowance> {
        let mut backoff = Backoff::default();
        loop {
            let request = SpendRequest {
                lease: Some(self.lease.clone()),
                usage: Some(usage),
                in_flight: Some(in_flight),
                next,
            };
            match self.client().await.spend(request).await {
                Err(status) if judge(&status, &self.lost) == CONNECTION_LOST => backoff.pause().await,
                answer => return Ok(answer?.into_inner()),
            }
        }
    }
}

#[async_trait::async_trait]
impl Link for Remote {
    async fn objects(&self, have: Objects) -> io::Result<Download> {
        self.download(Want::Objects(have)).await
    }

    async fn conversation(&self) -> io::Result<Download> {
        self.download(Want::Conversation(true)).await
    }

    fn progress(&self, text: String) {
        if let Some(line) = &*self.line.borrow() {
            let _ =
                line.progress.try_send(Message::Progress(Progress { lease: Some(self.lease.clone()), text }));
        }
    }
}
