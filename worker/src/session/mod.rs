//! The worker's side of `Attend`: credits, renewals and reconnection. Jobs outlive any one stream.

mod job_client;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{FutureExt as _, StreamExt, stream, stream::FuturesUnordered};
use gantry_proto::{
    ConnectError, Connection, PROTOCOL, Target,
    v1::{
        CoordinatorMessage, Credit, Hello, Job, Lease, Renew, Standing, Welcome, WorkerMessage,
        coordinator_message::Message as Order, worker_client::WorkerClient, worker_message::Message,
    },
};
use gantry_proto::{trace, v1::job_result::End};
use job_client::{ActiveConnection, JobClient};
use opentelemetry::{
    KeyValue,
    trace::{FutureExt, TraceContextExt},
};
use tokio::{
    select,
    sync::{mpsc, watch},
    task::{Id, JoinError, JoinSet},
    time::{Instant, MissedTickBehavior, interval_at, sleep, timeout},
};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};
use tracing::Instrument;

use crate::{RunError, job, job::Runner};

type Client = WorkerClient<Connection>;

const MAX_GREETING: Duration = Duration::from_secs(10);
const MAX_FAREWELL: Duration = Duration::from_secs(1);
/// How often a worker with a full disk looks again.
const DISK_CHECK: Duration = Duration::from_secs(2);
/// A job carries its whole task.
const MAX_JOB_BYTES: usize = 64 << 20;
const MAX_STALLED: usize = 32;
const DRAINING: &str = "it is draining";
/// Status codes that no further attempt will change.
const REFUSALS: [Code; 4] =
    [Code::Unauthenticated, Code::PermissionDenied, Code::FailedPrecondition, Code::InvalidArgument];

/// A stream that lasted this long was a success, and the pauses start over.
const MIN_HEALTHY_STREAM: Duration = Duration::from_secs(1);
const MIN_RENEWAL_MS: u64 = 10;
const MAX_RENEWAL_MS: u64 = 3_600_000;
const MAX_QUEUED_PROGRESS: usize = 256;
/// The jitter adds up to as much again, so that workers do not all come back at once.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();

struct Stream {
    connection: ActiveConnection,
    outbox: mpsc::UnboundedSender<Message>,
    inbox: Streaming<CoordinatorMessage>,
    welcome: Welcome,
}

pub struct Session {
    runner: Arc<Runner>,
    welcomed: CancellationToken,
    drain: CancellationToken,
    connection: watch::Sender<Option<ActiveConnection>>,
    tasks: JoinSet<Option<()>>,
    /// Jobs that are running or waiting to report.
    jobs: HashMap<Id, Arc<JobClient>>,
    /// Jobs whose report could not be stored, and whose slot has gone to other work.
    stalled: HashSet<Id>,
}

impl Session {
    pub fn new(runner: Arc<Runner>, welcomed: CancellationToken, drain: CancellationToken) -> Self {
        Self {
            runner,
            welcomed,
            drain,
            connection: watch::Sender::new(None),
            tasks: JoinSet::new(),
            jobs: HashMap::new(),
            stalled: HashSet::new(),
        }
    }

    pub async fn run(mut self, targets: &[Target], stop: CancellationToken) -> Result<(), RunError> {
        let served = stop.run_until_cancelled(self.serve(targets)).await;
        self.runner.pool.close();
        self.tasks.shutdown().await;
        self.jobs.clear();
        // A `Hello` that lists no jobs makes the coordinator queue this worker's abandoned jobs again at once.
        if let Some(connection) = self.connection.send_replace(None) {
            let _ = timeout(MAX_FAREWELL, greet(connection.client, self.hello())).await;
        }
        served.unwrap_or(Ok(()))
    }

    async fn serve(&mut self, targets: &[Target]) -> Result<(), RunError> {
        let (mut backoff, mut last_trouble) = (BACKOFF.build(), String::new());
        for (attempt, target) in targets.iter().cycle().enumerate() {
            while let Some(ended) = self.tasks.try_join_next_with_id() {
                self.forget(ended);
            }
            let greeted = select! {
                greeted = connect(target, self.hello()) => greeted?,
                () = self.drain.cancelled(), if self.jobs.is_empty() => return Ok(()),
            };
            let status = match greeted {
                Ok(stream) => {
                    tracing::info!(coordinator = target.url, "attending");
                    let started = Instant::now();
                    let Err(status) = self.attend(stream).await else { return Ok(()) };
                    self.connection.send_replace(None);
                    if started.elapsed() > MIN_HEALTHY_STREAM {
                        (backoff, last_trouble) = (BACKOFF.build(), String::new());
                    }
                    status
                }
                Err(status) => status,
            };
            if REFUSALS.contains(&status.code()) {
                return Err(RunError::Refused { url: target.url.clone(), reason: status.message().into() });
            }
            if (attempt + 1) % targets.len() == 0 {
                if std::mem::replace(&mut last_trouble, status.message().into()) != status.message() {
                    tracing::warn!(coordinator = target.url, "trying again: {}", status.message());
                }
                sleep(backoff.next().unwrap_or_default()).await;
            }
        }
        Err(RunError::Target(ConnectError::Address(String::new())))
    }

    /// Serves one stream until it fails, or until the worker has drained.
    async fn attend(&mut self, stream: Stream) -> Result<(), Status> {
        let Stream { connection, outbox, mut inbox, welcome } = stream;
        let send = |message| drop(outbox.send(message));
        let period = Duration::from_millis(welcome.renew_every_ms.clamp(MIN_RENEWAL_MS, MAX_RENEWAL_MS));
        let mut renewals = interval_at(Instant::now() + period, period);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.connection.send_replace(Some(connection));
        self.welcomed.cancel();
        let busy = self.jobs.len() - self.stalled.len();
        let mut owed_credits = self.runner.settings().slots.get().saturating_sub(busy as u32);
        let mut told = String::new();
        while !(self.drain.is_cancelled() && self.jobs.is_empty()) {
            let paused = self.why_paused();
            if paused != told {
                let standing = if paused.is_empty() { "taking jobs" } else { "taking no jobs" };
                tracing::info!(why = paused, "{standing}");
                send(Message::Standing(Standing { paused: paused.clone() }));
                told = paused;
            }
            if owed_credits > 0 {
                send(Message::Credit(Credit { jobs: std::mem::take(&mut owed_credits) }));
            }
            let mut stalls = self.stalls();
            select! {
                Some(id) = stalls.next() => owed_credits += u32::from(self.stalled.insert(id)),
                order = inbox.message() => self.handle(order?.ok_or_else(|| Status::unavailable("it closed the stream"))?),
                Some(ended) = self.tasks.join_next_with_id() => owed_credits += u32::from(self.forget(ended)),
                _ = renewals.tick() => send(Message::Renew(Renew { leases: self.leases() })),
                () = self.drain.cancelled(), if told != DRAINING => {}
                () = sleep(DISK_CHECK), if !told.is_empty() => self.runner.caches_grew.notify_one(),
            }
        }
        Ok(())
    }

    /// Yields each job whose report stalls. A stalled job keeps its checkout, so only `MAX_STALLED` free their slot.
    fn stalls(&self) -> FuturesUnordered<impl Future<Output = Id> + use<>> {
        let has_room = self.stalled.len() < MAX_STALLED;
        let in_slots = self.jobs.iter().filter(|(id, _)| has_room && !self.stalled.contains(id));
        in_slots.map(|(&id, job)| job.stalled.clone().cancelled_owned().map(move |()| id)).collect()
    }

    fn handle(&mut self, order: CoordinatorMessage) {
        match order.message {
            Some(Order::Job(job)) => self.start(job),
            Some(Order::Kill(lease)) => {
                self.jobs.values().filter(|job| job.lease == lease).for_each(|job| job.lost.cancel());
            }
            Some(Order::Welcome(_)) | None => {}
        }
    }

    fn start(&mut self, job: Job) {
        let (lease, lost) = (job.lease.clone().unwrap_or_default(), CancellationToken::new());
        let (runner, span) = (self.runner.clone(), tracing::info_span!("job", id = lease.job));
        let (connection, stalled) = (self.connection.subscribe(), CancellationToken::new());
        let client = Arc::new(JobClient { connection, lease, lost: lost.clone(), stalled });
        let listed = client.clone();
        let work = async move {
            let attributes = [
                KeyValue::new("gantry.job", client.lease.job.clone()),
                KeyValue::new("gantry.worker", runner.state.worker.clone()),
            ];
            let span = trace::span(&job.role, &trace::parent(&job.traceparent), attributes);
            let report = job::run(&runner, &job, client.clone()).with_context(span.clone()).await;
            match &report.result.end {
                Some(End::ExitCode(code)) => {
                    span.span().set_attribute(KeyValue::new("process.exit.code", i64::from(*code)))
                }
                Some(End::Stop(stop)) => trace::mark_failed(&span, stop.kind().as_str_name()),
                _ => trace::mark_failed(&span, "fault"),
            }
            span.span().end();
            if !client.lost.is_cancelled() {
                client.report(report).await;
            }
        };
        let task = self.tasks.spawn(lost.run_until_cancelled_owned(Box::pin(work)).instrument(span));
        self.jobs.insert(task.id(), listed);
    }

    /// The lease of a job that panicked is no longer renewed, so the job is queued again.
    /// Says whether a slot has become free.
    fn forget(&mut self, ended: Result<(Id, Option<()>), JoinError>) -> bool {
        let id = ended.map_or_else(|error| error.id(), |(id, _)| id);
        self.jobs.remove(&id);
        !self.stalled.remove(&id)
    }

    fn leases(&self) -> Vec<Lease> {
        self.jobs.values().map(|job| job.lease.clone()).collect()
    }

    fn why_paused(&self) -> String {
        let least = self.runner.settings().min_free_disk;
        if self.drain.is_cancelled() {
            DRAINING.into()
        } else if self.runner.state.free_bytes() < least.0 {
            format!("its disk has less than {least} free; make room, or lower worker.min_free_disk")
        } else {
            String::new()
        }
    }

    fn hello(&self) -> Hello {
        let settings = self.runner.settings();
        Hello {
            worker: self.runner.state.worker.clone(),
            min_protocol: *PROTOCOL.start(),
            max_protocol: *PROTOCOL.end(),
            providers: self.runner.gateway.providers().into_iter().map(i32::from).collect(),
            labels: settings.labels.clone(),
            slots: settings.slots.get(),
            running: self.leases(),
            accounts: self.runner.gateway.accounts(),
        }
    }
}

/// The outer error is a target that can never be dialled.
async fn connect(target: &Target, hello: Hello) -> Result<Result<Stream, Status>, RunError> {
    let attempt = async {
        let channel = target.connect().await?;
        Ok(greet(Client::new(channel).max_decoding_message_size(MAX_JOB_BYTES), hello).await)
    };
    match timeout(MAX_GREETING, attempt).await {
        Ok(Err(error @ ConnectError::Unreachable { .. })) => Ok(Err(Status::unavailable(error.to_string()))),
        Ok(greeted) => greeted.map_err(RunError::Target),
        Err(_) => Ok(Err(Status::unavailable("it does not answer"))),
    }
}

async fn greet(mut client: Client, hello: Hello) -> Result<Stream, Status> {
    let (outbox, orders) = mpsc::unbounded_channel();
    let (progress, lines) = mpsc::channel(MAX_QUEUED_PROGRESS);
    let later = stream::select(UnboundedReceiverStream::new(orders), ReceiverStream::new(lines));
    let wrap = |message| WorkerMessage { message: Some(message) };
    let messages = stream::iter([Message::Hello(hello)]).chain(later).map(wrap);
    let mut inbox = client.attend(messages.boxed()).await?.into_inner();
    match inbox.message().await?.and_then(|first| first.message) {
        Some(Order::Welcome(welcome)) if PROTOCOL.contains(&welcome.protocol) => {
            Ok(Stream { connection: ActiveConnection { client, progress }, outbox, inbox, welcome })
        }
        Some(Order::Welcome(Welcome { protocol, .. })) => {
            Err(Status::failed_precondition(format!("it speaks protocol {protocol}; upgrade the worker")))
        }
        _ => Err(Status::unavailable("it sent no welcome")),
    }
}
