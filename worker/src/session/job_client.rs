//! One job's calls to whichever coordinator the worker is attending.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use backon::Retryable;
use futures::{StreamExt, TryStreamExt};
use gantry_proto::v1::{
    Allowance, FetchSourceRequest, Lease, Progress, ReportPart, SpendRequest, fetch_source_request::Want,
    worker_message::Message,
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};

use super::{BACKOFF, Client};
use crate::{
    fault::Failure,
    gateway::Ledger,
    job::{CONNECTION_LOST, Coordinator, Report},
    source::Download,
    threads::blocking,
};

/// The pause before a report that could not be stored is uploaded again.
const MIN_STORE_PAUSE: Duration = Duration::from_secs(1);
const MAX_STORE_PAUSE: Duration = Duration::from_secs(30);
const MAX_QUEUED_PARTS: usize = 4;

/// The connection to a coordinator that has welcomed this worker.
#[derive(Clone)]
pub struct ActiveConnection {
    pub client: Client,
    pub progress: mpsc::Sender<Message>,
}

pub struct JobClient {
    pub connection: watch::Receiver<Option<ActiveConnection>>,
    pub lease: Lease,
    /// Cancelled once the lease is lost, which ends the job.
    pub lost: CancellationToken,
    /// Cancelled once a coordinator could not store the report, after which the job needs no slot.
    pub stalled: CancellationToken,
}

impl JobClient {
    /// Waits for a connection.
    async fn client(&self) -> Client {
        let mut connections = self.connection.clone();
        let connection = connections.wait_for(Option::is_some).await.ok().and_then(|found| found.clone());
        match connection {
            Some(connection) => connection.client,
            // The session has ended, and is about to end this job.
            None => std::future::pending().await,
        }
    }

    /// Returns once the report is accepted or the lease is lost. One that cannot be sent gives way to a fault.
    pub async fn report(&self, report: Report) {
        let report = Arc::new(report);
        let Err(trouble) = self.deliver(&report).await else { return };
        let _logged = self.deliver(&Arc::new(report.failed(Failure::worker(trouble)))).await;
    }

    /// Uploads a report until a coordinator decides on it. The coordinator ends the lease if that takes too long.
    async fn deliver(&self, report: &Arc<Report>) -> Result<(), String> {
        let started = Instant::now();
        let pause = |status: &Status, usual| match status.code() {
            Code::Aborted | Code::InvalidArgument | Code::OutOfRange => None,
            Code::ResourceExhausted => {
                tracing::warn!("the coordinator cannot store the report yet: {}", status.message());
                self.stalled.cancel();
                Some((started.elapsed() / 2).clamp(MIN_STORE_PAUSE, MAX_STORE_PAUSE))
            }
            _ => {
                tracing::warn!(%status, "cannot report yet");
                usual
            }
        };
        let trouble = match (|| self.upload(report.clone())).retry(BACKOFF).adjust(pause).await {
            Ok(Ok(())) => return Ok(()),
            Err(status) if status.code() == Code::Aborted => return Ok(()),
            Ok(Err(error)) => format!("cannot read the job's results: {error}"),
            Err(status) => format!("the coordinator refused the job's results: {}", status.message()),
        };
        tracing::error!(trouble);
        Err(trouble)
    }

    /// The inner error is a report that cannot be read from the disk.
    async fn upload(&self, report: Arc<Report>) -> Result<io::Result<()>, Status> {
        let mut client = self.client().await;
        let (parts, stream) = mpsc::channel(MAX_QUEUED_PARTS);
        let send =
            move |part| parts.blocking_send(ReportPart { part: Some(part) }).or(Err(CONNECTION_LOST.into()));
        let read = blocking(move || report.send(send));
        let unreadable = async { read.await.err().filter(|error| error.kind() != CONNECTION_LOST) };
        tokio::select! {
            biased;
            Some(error) = unreadable => Ok(Err(error)),
            answer = client.report(ReceiverStream::new(stream)) => answer.map(|_| Ok(())),
        }
    }
}

/// `CONNECTION_LOST` for a call that is worth repeating. A status that reports a lost lease ends the job.
fn error_kind(status: &Status, lost: &CancellationToken) -> io::ErrorKind {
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
impl Ledger for JobClient {
    async fn spend(&self, request: SpendRequest) -> anyhow::Result<Allowance> {
        let request = SpendRequest { lease: Some(self.lease.clone()), ..request };
        let spend = || async { self.client().await.spend(request.clone()).await };
        let is_lost = |status: &Status| error_kind(status, &self.lost) == CONNECTION_LOST;
        Ok(spend.retry(BACKOFF).when(is_lost).await?.into_inner())
    }
}

#[async_trait::async_trait]
impl Coordinator for JobClient {
    async fn download(&self, want: Want) -> io::Result<Download> {
        let lost = self.lost.clone();
        let failed = move |status: Status| io::Error::new(error_kind(&status, &lost), status.message());
        let request = FetchSourceRequest { lease: Some(self.lease.clone()), want: Some(want) };
        let chunks = self.client().await.fetch_source(request).await.map_err(&failed)?.into_inner();
        Ok(chunks.map_ok(|chunk| chunk.data).map_err(failed).boxed())
    }

    fn progress(&self, text: String) {
        if let Some(connection) = &*self.connection.borrow() {
            let progress = Progress { lease: Some(self.lease.clone()), text };
            let _ = connection.progress.try_send(Message::Progress(progress));
        }
    }
}
