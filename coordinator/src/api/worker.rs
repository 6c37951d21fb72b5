//! The service that workers call.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use gantry_proto::PROTOCOL;
use gantry_proto::v1::coordinator_message::Message as Outgoing;
use gantry_proto::v1::worker_message::Message as Incoming;
use gantry_proto::v1::{self, fetch_source_request::Want};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::auth::{Machine, admitted};
use super::{Reply, Streamed, in_pieces, job, report, unavailable, view};
use crate::engine::{Engine, Error, Order, Session};
use crate::flow::{self, Ending, Event, Item, JobEvent, Need};
use crate::ids::ObjectId;
use crate::store::{Account, Lease, WorkerRecord};

const MAX_HAVES: usize = 16;
const MAX_LABELS: usize = 64;
const MAX_PROGRESS_BYTES: usize = 500;

/// How long a job may hold a slot while its source is fetched. After that the fetch goes on without the slot.
const SOURCE_PATIENCE: Duration = Duration::from_secs(5);

/// A job that is ready this soon is sent without a second look at its lease.
const QUICK_PREPARATION: Duration = Duration::from_millis(100);

/// For how many terms of a lease a report that cannot be stored may be sent again.
const UNSTORED_TERMS: u32 = 30;

type Sender = mpsc::UnboundedSender<Result<v1::CoordinatorMessage, Status>>;

pub struct Service(pub Arc<Engine>);

pub fn lease(lease: Option<&v1::Lease>) -> Result<Lease, Status> {
    let lease = lease.ok_or_else(|| Status::invalid_argument("the call names no lease"))?;
    Ok(Lease { job: lease.job.parse()?, token: lease.token.clone() })
}

fn leases(leases: &[v1::Lease]) -> Result<Vec<Lease>, Status> {
    leases.iter().map(Some).map(lease).collect()
}

impl From<Lease> for v1::Lease {
    fn from(lease: Lease) -> Self {
        Self { job: lease.job.to_string(), token: lease.token }
    }
}

fn send(sender: &Sender, message: Outgoing) {
    let _ = sender.send(Ok(v1::CoordinatorMessage { message: Some(message) }));
}

fn is_name(text: &str) -> bool {
    (1..=200).contains(&text.len()) && !text.contains(char::is_control)
}

pub fn check_name(name: &str) -> Result<(), Status> {
    let rule = "a worker's name is 1 to 200 printable characters";
    is_name(name).then_some(()).ok_or_else(|| Status::invalid_argument(rule))
}

fn check_labels(labels: &[String]) -> Result<(), Status> {
    let fits = labels.len() <= MAX_LABELS && labels.iter().all(|label| is_name(label));
    let rule = format!("`worker.labels` takes at most {MAX_LABELS}, each of 1 to 200 printable characters");
    fits.then_some(()).ok_or_else(|| Status::invalid_argument(rule))
}

impl Service {
    /// Refuses a lease that is lost, or that another worker holds.
    async fn require_holder(&self, machine: &Machine, lease: &Lease) -> Result<(), Error> {
        match (self.0.store.holder(lease).await?, machine) {
            (Some(_), Machine::Any) => Ok(()),
            (Some(holder), Machine::Joined { name, .. }) if holder == *name => Ok(()),
            _ => Err(Error::Fenced),
        }
    }

    /// A lease for a commit, which checks its token itself.
    async fn own_lease(&self, machine: &Machine, named: Option<&v1::Lease>) -> Result<Lease, Status> {
        let lease = lease(named)?;
        if matches!(machine, Machine::Joined { .. }) {
            self.require_holder(machine, &lease).await?;
        }
        Ok(lease)
    }
}

#[tonic::async_trait]
impl v1::worker_server::Worker for Service {
    type AttendStream = Streamed<v1::CoordinatorMessage>;
    type FetchSourceStream = Streamed<v1::Chunk>;

    async fn attend(&self, request: Request<Streaming<v1::WorkerMessage>>) -> Reply<Self::AttendStream> {
        let machine = admitted(&request)?;
        let mut incoming = request.into_inner();
        let Some(v1::WorkerMessage { message: Some(Incoming::Hello(hello)) }) = incoming.message().await?
        else {
            return Err(Status::invalid_argument("a stream starts with Hello"));
        };
        let protocol = hello.max_protocol.min(*PROTOCOL.end());
        if protocol < hello.min_protocol.max(*PROTOCOL.start()) {
            let theirs = hello.min_protocol..=hello.max_protocol;
            let why = format!(
                "the worker speaks protocols {theirs:?} and the coordinator {PROTOCOL:?}; upgrade the older"
            );
            return Err(Status::failed_precondition(why));
        }
        check_name(&hello.worker)?;
        check_labels(&hello.labels)?;
        let identity = match &machine {
            Machine::Any => None,
            Machine::Joined { name, digest } if *name == hello.worker => Some(digest.as_str()),
            Machine::Joined { name, .. } => {
                return Err(Status::permission_denied(format!("the token belongs to the worker {name}")));
            }
        };
        let providers: Vec<_> = hello.providers().collect();
        let offers =
            view::providers(&providers).map(Need::Provider).chain(hello.labels.into_iter().map(Need::Label));
        let account = |account: &v1::Account| {
            let provider = view::providers(&[account.provider()]).next()?;
            let (id, upstream) = (account.id.clone(), account.upstream.clone());
            (is_name(&id) && is_name(&upstream)).then_some(Account { provider, id, upstream })
        };
        let record = WorkerRecord {
            accounts: hello.accounts.iter().filter_map(account).take(providers.len()).collect(),
            name: hello.worker,
            offers: offers.collect(),
            slots: hello.slots,
            paused: String::new(),
        };
        let (session, orders) = self.0.join(record, identity, &leases(&hello.running)?).await?;

        let (sender, receiver) = mpsc::unbounded_channel();
        let renew_every_ms = self.0.settings.lease.0.as_millis() as u64 / 3;
        send(&sender, Outgoing::Welcome(v1::Welcome { protocol, renew_every_ms }));
        let engine = self.0.clone();
        self.0.spawn(async move {
            let ended = tokio::select! {
                ended = listen(&engine, &session, incoming) => ended,
                () = pass_orders(&engine, &session, orders, &sender) => Err(Error::Replaced.into()),
                () = sender.closed() => Ok(()),
            };
            engine.fleet.leave(&session);
            if let Err(status) = ended {
                let _ = sender.send(Err(status));
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(receiver).boxed()))
    }

    async fn fetch_source(&self, request: Request<v1::FetchSourceRequest>) -> Reply<Self::FetchSourceStream> {
        let (machine, request) = (admitted(&request)?, request.into_inner());
        let lease = lease(request.lease.as_ref())?;
        self.require_holder(&machine, &lease).await?;
        let (item, job) = self.0.item_with_job(lease.job).await?;
        let chunks = match request.want {
            Some(Want::Objects(have)) => {
                let repository = self.0.repository_of(&item).await?;
                let layout = self.0.layout(&repository, &item, job.role).await?;
                let history = match item.basis.plan.environment.history {
                    true => repository
                        .mirror
                        .history(layout.head, &object_ids(&have.have_history)?)
                        .await
                        .map_err(unavailable)?,
                    false => Vec::new(),
                };
                repository.mirror.pack(layout.snapshots(), object_ids(&have.have)?, history).await
            }
            Some(Want::Conversation(_)) => {
                match item.run.conversation.as_ref().filter(|_| job.role == flow::Role::Turn) {
                    Some(conversation) => self.0.blobs.get(item.id, &conversation.saved).await,
                    None => return Err(Status::not_found("the job resumes no conversation")),
                }
            }
            None => return Err(Status::invalid_argument("the call wants nothing")),
        };
        Ok(Response::new(in_pieces(chunks.map_err(unavailable)?, |data| v1::Chunk { data })))
    }

    async fn spend(&self, request: Request<v1::SpendRequest>) -> Reply<v1::Allowance> {
        let lease = self.own_lease(&admitted(&request)?, request.get_ref().lease.as_ref()).await?;
        let v1::SpendRequest { usage, in_flight, next, .. } = request.into_inner();
        let next = next.map(|it| flow::Usage {
            input_tokens: it.tokens,
            cost_micros: it.cost_micros,
            ..Default::default()
        });
        let [total, in_flight] = [usage, in_flight].map(|it| it.unwrap_or_default().into());
        let (item, budget) = self.0.spend(&lease, total, in_flight, next).await?;
        Ok(Response::new(job::allowance(&item, item.job(lease.job.number).ok_or(Error::Fenced)?, &budget)))
    }

    async fn report(&self, request: Request<Streaming<v1::ReportPart>>) -> Reply<v1::ReportResponse> {
        let (machine, mut parts) = (admitted(&request)?, request.into_inner());
        let Some(v1::ReportPart { part: Some(v1::report_part::Part::Result(result)) }) =
            parts.message().await?
        else {
            return Err(Status::invalid_argument("a report starts with its result"));
        };
        let lease = self.own_lease(&machine, result.lease.as_ref()).await?;
        let (item, job) = self.0.item_with_job(lease.job).await?;
        let event = match report::receive(&self.0, &item, job.role, result, parts).await {
            Ok(report) => {
                match &report.ending {
                    Ending::WorkerFault(why) => self.0.blame(&lease, why).await,
                    Ending::Refused(trouble) => {
                        self.require_holder(&machine, &lease).await?;
                        self.0.pause_account(&item, &job, trouble).await?;
                    }
                    _ if report.usage.output_tokens > job.usage.output_tokens => {
                        self.0.account_answered(&item, &job).await?;
                    }
                    _ => {}
                }
                JobEvent::Reported(Box::new(report))
            }
            // Sending it again would change nothing.
            Err(Error::Invalid(why)) => JobEvent::Lost(why),
            Err(Error::Unavailable(error)) if error.is::<report::BrokeOff>() => {
                return Err(unavailable(error));
            }
            Err(error) => {
                let (reason, patience) = (error.to_string(), self.0.settings.lease.0 * UNSTORED_TERMS);
                let event = JobEvent::Unstored { reason: crate::text::clip(&reason, 1000), patience };
                self.0.apply(item.id, Event::Job { number: job.number, event }, &lease.guard()).await?;
                return Err(Status::resource_exhausted(Status::from(error).message()));
            }
        };
        self.0.apply(item.id, Event::Job { number: job.number, event }, &lease.guard()).await?;
        Ok(Response::new(v1::ReportResponse {}))
    }
}

fn object_ids(names: &[String]) -> Result<Vec<ObjectId>, Status> {
    Ok(names.iter().take(MAX_HAVES).map(|name| name.parse()).collect::<Result<_, _>>()?)
}

async fn listen(
    engine: &Engine,
    session: &Session,
    mut incoming: Streaming<v1::WorkerMessage>,
) -> Result<(), Status> {
    while let Some(v1::WorkerMessage { message }) = incoming.message().await? {
        match message {
            Some(Incoming::Credit(credit)) => engine.fleet.credit(session, credit.jobs),
            Some(Incoming::Renew(renew)) => engine.renew(session, &leases(&renew.leases)?).await?,
            Some(Incoming::Standing(standing)) => engine.set_standing(session, standing.paused).await?,
            Some(Incoming::Progress(v1::Progress { lease: job, text })) => {
                let _ = engine
                    .store
                    .say(
                        &session.worker,
                        &lease(job.as_ref())?,
                        &text[..text.floor_char_boundary(MAX_PROGRESS_BYTES)],
                    )
                    .await;
            }
            Some(Incoming::Hello(_)) | None => {}
        }
    }
    Ok(())
}

/// Ends when the session is replaced.
async fn pass_orders(
    engine: &Arc<Engine>,
    session: &Session,
    mut orders: mpsc::UnboundedReceiver<Order>,
    sender: &Sender,
) {
    while let Some(order) = orders.recv().await {
        match order {
            Order::Kill(lease) => send(sender, Outgoing::Kill(lease.into())),
            Order::Run { item, lease } => {
                engine.spawn(hand_over(engine.clone(), session.clone(), item, lease, sender.clone()))
            }
        }
    }
}

async fn hand_over(engine: Arc<Engine>, session: Session, item: Arc<Item>, lease: Lease, sender: Sender) {
    // The worker cannot renew what it has not got.
    let keep_leased = async {
        loop {
            tokio::time::sleep(engine.settings.lease.0 / 3).await;
            let _ = engine.renew(&session, std::slice::from_ref(&lease)).await;
        }
    };
    let build = async {
        let role = item.job(lease.job.number).ok_or(Error::Fenced)?.role;
        let started = tokio::time::Instant::now();
        let prepared = tokio::time::timeout(SOURCE_PATIENCE, engine.prepare(&item, role)).await;
        prepared.map_err(|_| anyhow::anyhow!("its source is still being fetched"))??;
        let job = job::build(&engine, &item, &lease).await?;
        // An order to kill it may have gone ahead meanwhile, and found nothing to kill.
        if started.elapsed() > QUICK_PREPARATION {
            engine.store.holder(&lease).await?.ok_or(Error::Fenced)?;
        }
        Ok::<_, Error>(job)
    };
    let built = tokio::select! {
        built = build => built,
        never = keep_leased => never,
    };
    let event = match built {
        Ok(Some(job)) => return send(&sender, Outgoing::Job(job)),
        Ok(None) => JobEvent::OverDailyCap,
        Err(error) => JobEvent::Deferred(error.to_string()),
    };
    // If this fails, the lease ends and the job is queued again.
    let _ = engine.apply(item.id, Event::Job { number: lease.job.number, event }, &lease.guard()).await;
    engine.fleet.credit(&session, 1);
}
