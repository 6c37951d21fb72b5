//! The worker's side of `Attend`: credits, renewals and reconnection. Jobs outlive any one stream.

mod link;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream, stream::FuturesUnordered};
use gantry_proto::{
    ConnectError, Connection, PROTOCOL, Target,
    v1::{
        CoordinatorMessage, Credit, Hello, Job, Lease, Renew, Standing, Welcome, WorkerMessage,
        coordinator_message::Message as Order, worker_client::WorkerClient, worker_message::Message,
    },
};
use gantry_proto::{trace, v1::job_result::End};
use link::{Line, Remote};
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
/// Answers that no further attempt will change.
const REFUSALS: [Code; 4] =
    [Code::Unauthenticated, Code::PermissionDenied, Code::FailedPrecondition, Code::InvalidArgument];

/// Pauses that grow from 50 ms to 2 s, and differ between workers.
#[derive(Default)]
struct Backoff(u32);

impl Backoff {
    async fn pause(&mut self) {
        let longest = (50 << self.0).min(2000);
        self.0 = (self.0 + 1).min(6);
        sleep(Duration::from_millis(fastrand::u64(longest / 2..=longest))).await;
    }
}

struct Stream {
    line: Line,
    outbox: mpsc::UnboundedSender<Message>,
    inbox: Streaming<CoordinatorMessage>,
    welcome: Welcome,
}

pub struct Session {
    runner: Arc<Runner>,
    welcomed: CancellationToken,
    drain: CancellationToken,
    line: watch::Sender<Option<Line>>,
    tasks: JoinSet<Option<()>>,
    /// Jobs that are running or waiting to report.
    jobs: HashMap<Id, Arc<Remote>>,
    /// Those of them that have given their slot to other work.
    stalled: HashSet<Id>,
}

impl Session {
    pub fn new(runner: Arc<Runner>, welcomed: CancellationToken, drain: CancellationToken) -> Self {
        Self {
            runner,
            welcomed,
            drain,
            line: watch::Sender::new(None),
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
        // A greeting with no jobs has those that were abandoned, or were on their way here, queued again at once.
        if let Some(line) = self.line.send_replace(None) {
            let _ = timeout(MAX_FAREWELL, greet(line.client, self.hello())).await;
        }
        served.unwrap_or(Ok(()))
    }

    async fn serve(&mut self, targets: &[Target]) -> Result<(), RunError> {
        let (mut backoff, mut last_trouble) = (Backoff::default(), String::new());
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
                    self.line.send_replace(None);
                    if started.elapsed() > Duration::from_secs(1) {
                        (backoff, last_trouble) = Default::default();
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
                backoff.pause().await;
            }
        }
        Err(RunError::Target(ConnectError::Address(String::new())))
    }

    /// Serves one stream until it fails, or until the worker has drained.
    async fn attend(&mut self, stream: Stream) -> Result<(), Status> {
        let Stream { line, outbox, mut inbox, welcome } = stream;
        let send = |message| drop(outbox.send(message));
        let period = Duration::from_millis(welcome.renew_every_ms.clamp(10, 3_600_000));
        let mut renewals = interval_at(Instant::now() + period, period);
        renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.line.send_replace(Some(line));
        self.welcomed.cancel();
        let busy = self.jobs.len() - self.stalled.len();
        let mut owed_credits = self.runner.settings().slots.get().saturating_sub(busy as u32);
        let mut told = String::new();
        while !(self.drain.is_cancelled() && self.jobs.is_empty()) {
            let paused = self.why_paused();
            if paused != told {
                tracing::info!(
                    why = paused,
                    "{}",
                    if paused.is_empty() { "taking jobs" } else { "taking no jobs" }
                );
                send(Message::Standing(Standing { paused: paused.clone() }));
                told = paused;
            }
            if owed_credits > 0 {
                send(Message::Credit(Credit { jobs: std::mem::take(&mut owed_credits) }));
            }
            let mut stalls = self.stalls();
            select! {
                Some(id) = stalls.next() => owed_credits += u32::from(self.stalled.insert(id)),
                order = inbox.message() => self.obey(order?.ok_or_else(|| Status::unavailable("it closed the stream"))?),
                Some(ended) = self.tasks.join_next_with_id() => owed_credits += u32::from(self.forget(ended)),
                _ = renewals.tick() => send(Message::Renew(Renew { leases: self.leases() })),
                () = self.drain.cancelled(), if told != DRAINING => {}
                () = sleep(DISK_CHECK), if !told.is_empty() => self.runner.grown.notify_one(),
            }
        }
        Ok(())
    }

    /// The jobs that may give up their slot, as they stall. Each keeps a checkout, so their number is bounded.
    fn stalls(&self) -> FuturesUnordered<impl Future<Output = Id> + use<>> {
        let has_room = self.stalled.len() < MAX_STALLED;
        let in_slots = self.jobs.iter().filter(|(id, _)| has_room && !self.stalled.contains(id));
        in_slots
            .map(|(&id, job)| (id, job.stalled.clone()))
            .map(async |(id, stalled)| {
                stalled.cancelled().await;
                id
            })
            .collect()
    }

    fn obey(&mut self, order: CoordinatorMessage) {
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
        let (line, stalled) = (self.line.subscribe(), CancellationToken::new());
        let remote = Arc::new(Remote { line, lease, lost: lost.clone(), stalled });
        let held = remote.clone();
        let work = async move {
            let attributes = [
                KeyValue::new("gantry.job", remote.lease.job.clone()),
                KeyValue::new("gantry.worker", runner.state.worker.clone()),
            ];
            let span = trace::span(&job.role, &trace::parent(&job.traceparent), attributes);
            let report = job::run(&runner, &job, remote.clone()).with_context(span.clone()).await;
            match &report.result.end {
                Some(End::ExitCode(code)) => {
                    span.span().set_attribute(KeyValue::new("process.exit.code", i64::from(*code)))
                }
                Some(End::Stop(stop)) => trace::mark_failed(&span, stop.kind().as_str_name()),
                _ => trace::mark_failed(&span, "fault"),
            }
            span.span().end();
            if !remote.lost.is_cancelled() {
                remote.report(report).await;
            }
        };
        let task = self.tasks.spawn(lost.run_until_cancelled_owned(Box::pin(work)).instrument(span));
        self.jobs.insert(task.id(), held);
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
        match target.connect().await {
            Ok(line) => {
                Ok(greet(WorkerClient::new(line).max_decoding_message_size(MAX_JOB_BYTES), hello).await)
            }
            Err(error @ ConnectError::Unreachable { .. }) => Ok(Err(Status::unavailable(error.to_string()))),
            Err(error) => Err(RunError::Target(error)),
        }
    };
    timeout(MAX_GREETING, attempt)
        .await
        .unwrap_or_else(|_| Ok(Err(Status::unavailable("it does not answer"))))
}

async fn greet(mut client: Client, hello: Hello) -> Result<Stream, Status> {
    let ((outbox, orders), (progress, lines)) = (mpsc::unbounded_channel(), mpsc::channel(256));
    let later = stream::select(UnboundedReceiverStream::new(orders), ReceiverStream::new(lines));
    let messages = stream::iter([Message::Hello(hello)])
        .chain(later)
        .map(|message| WorkerMessage { message: Some(message) });
    let mut inbox = client.attend(messages.boxed()).await?.into_inner();
    match inbox.message().await?.and_then(|first| first.message) {
        Some(Order::Welcome(welcome)) if PROTOCOL.contains(&welcome.protocol) => {
            Ok(Stream { line: Line { client, progress }, outbox, inbox, welcome })
        }
        Some(Order::Welcome(Welcome { protocol, .. })) => {
            Err(Status::failed_precondition(format!("it speaks protocol {protocol}; upgrade the worker")))
        }
        _ => Err(Status::unavailable("it sent no welcome")),
    }
}
