//! The service that workers call.

use std::sync::Arc;

use futures::StreamExt;
use gantry_proto::PROTOCOL;
use gantry_proto::v1::coordinator_message::Message as Outgoing;
use gantry_proto::v1::worker_message::Message as Incoming;
use gantry_proto::v1::{self, fetch_source_request::Want};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::auth::{WorkerIdentity, admitted};
use super::{Reply, Streamed, chunked, job, report, view};
use crate::api::Services;
use crate::dispatch::{Account, Lease, Order, WorkerRecord, WorkerSession};
use crate::error::Error;
use crate::flow::{self, Need};
use crate::ids::ObjectId;

const MAX_HAVES: usize = 16;
const MAX_LABELS: usize = 64;
const MAX_PROGRESS_BYTES: usize = 500;

type Sender = mpsc::UnboundedSender<Result<v1::CoordinatorMessage, Status>>;

pub struct Service(pub Arc<Services>);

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
    /// Refuses a lease that is lost, or that belongs to another worker.
    async fn require_owner(&self, identity: &WorkerIdentity, lease: &Lease) -> Result<(), Error> {
        match (self.0.jobs.holder(lease).await?, identity) {
            (owner, WorkerIdentity::Joined { name, .. }) if owner != *name => Err(Error::Fenced),
            _ => Ok(()),
        }
    }

    /// For a call that ends in a write to the store. That write checks the lease, so an administrator needs no lookup.
    async fn own_lease(&self, identity: &WorkerIdentity, named: Option<&v1::Lease>) -> Result<Lease, Status> {
        let lease = lease(named)?;
        if matches!(identity, WorkerIdentity::Joined { .. }) {
            self.require_owner(identity, &lease).await?;
        }
        Ok(lease)
    }
}

#[tonic::async_trait]
impl v1::worker_server::Worker for Service {
    type AttendStream = Streamed<v1::CoordinatorMessage>;
    type FetchSourceStream = Streamed<v1::Chunk>;

    async fn attend(&self, request: Request<Streaming<v1::WorkerMessage>>) -> Reply<Self::AttendStream> {
        let identity = admitted(&request)?;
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
        let digest = match &identity {
            WorkerIdentity::Any => None,
            WorkerIdentity::Joined { name, digest } if *name == hello.worker => Some(digest.as_str()),
            WorkerIdentity::Joined { name, .. } => {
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
        let (session, orders) = self.0.fleet.join(record, digest, &leases(&hello.running)?).await?;

        let (sender, receiver) = mpsc::unbounded_channel();
        let renew_every_ms = self.0.settings.lease.0.as_millis() as u64 / 3;
        send(&sender, Outgoing::Welcome(v1::Welcome { protocol, renew_every_ms }));
        let services = self.0.clone();
        self.0.supervisor.spawn(async move {
            let ended = tokio::select! {
                ended = listen(&services, &session, incoming) => ended,
                () = forward_orders(&services, &session, orders, &sender) => Err(Error::Replaced.into()),
                () = sender.closed() => Ok(()),
            };
            services.fleet.leave(&session);
            if let Err(status) = ended {
                let _ = sender.send(Err(status));
            }
        });
        Ok(Response::new(UnboundedReceiverStream::new(receiver).boxed()))
    }

    async fn fetch_source(&self, request: Request<v1::FetchSourceRequest>) -> Reply<Self::FetchSourceStream> {
        let (identity, request) = (admitted(&request)?, request.into_inner());
        let lease = lease(request.lease.as_ref())?;
        self.require_owner(&identity, &lease).await?;
        let chunks = match request.want {
            Some(Want::Objects(have)) => {
                self.0.jobs.objects(&lease, object_ids(&have.have)?, &object_ids(&have.have_history)?).await?
            }
            Some(Want::Conversation(_)) => self.0.jobs.conversation(&lease).await?,
            None => return Err(Status::invalid_argument("the call wants nothing")),
        };
        Ok(Response::new(chunked(chunks, |data| v1::Chunk { data })))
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
        let (item, budget) = self.0.jobs.spend(&lease, total, in_flight, next).await?;
        Ok(Response::new(job::allowance(&item, item.job(lease.job.number).ok_or(Error::Fenced)?, &budget)))
    }

    async fn report(&self, request: Request<Streaming<v1::ReportPart>>) -> Reply<v1::ReportResponse> {
        let (identity, mut parts) = (admitted(&request)?, request.into_inner());
        let Some(v1::ReportPart { part: Some(v1::report_part::Part::Result(result)) }) =
            parts.message().await?
        else {
            return Err(Status::invalid_argument("a report starts with its result"));
        };
        let lease = self.own_lease(&identity, result.lease.as_ref()).await?;
        let (item, job) = self.0.items.with_job(lease.job).await?;
        let received = report::receive(&self.0.spool_dir, &item, job.role, result, parts).await;
        // The worker's connection has failed, and nothing on this side has.
        let received = received.transpose().ok_or_else(|| Status::unavailable("the report broke off"))?;
        self.0.jobs.report(&lease, &item, &job, received).await?;
        Ok(Response::new(v1::ReportResponse {}))
    }
}

fn object_ids(names: &[String]) -> Result<Vec<ObjectId>, Status> {
    Ok(names.iter().take(MAX_HAVES).map(|name| name.parse()).collect::<Result<_, _>>()?)
}

async fn listen(
    services: &Services,
    session: &WorkerSession,
    mut incoming: Streaming<v1::WorkerMessage>,
) -> Result<(), Status> {
    while let Some(v1::WorkerMessage { message }) = incoming.message().await? {
        match message {
            Some(Incoming::Credit(credit)) => services.fleet.credit(session, credit.jobs),
            Some(Incoming::Renew(renew)) => services.fleet.renew(session, &leases(&renew.leases)?).await?,
            Some(Incoming::Standing(standing)) => services.fleet.set_paused(session, standing.paused).await?,
            Some(Incoming::Progress(v1::Progress { lease: job, text })) => {
                let text = &text[..text.floor_char_boundary(MAX_PROGRESS_BYTES)];
                services.jobs.progress(&session.worker, &lease(job.as_ref())?, text).await;
            }
            Some(Incoming::Hello(_)) | None => {}
        }
    }
    Ok(())
}

/// Sends the dispatcher's orders to the worker, until the worker connects again and replaces this session.
async fn forward_orders(
    services: &Arc<Services>,
    session: &WorkerSession,
    mut orders: mpsc::UnboundedReceiver<Order>,
    sender: &Sender,
) {
    while let Some(order) = orders.recv().await {
        match order {
            Order::Kill(lease) => send(sender, Outgoing::Kill(lease.into())),
            Order::Run { item, lease } => {
                let (shared, session, sender) = (services.clone(), session.clone(), sender.clone());
                services.supervisor.spawn(async move {
                    if let Some(assignment) = shared.jobs.assign(&session, &item, &lease).await {
                        let job = job::message(&shared.settings, &item, lease, assignment);
                        send(&sender, Outgoing::Job(job));
                    }
                });
            }
        }
    }
}
