//! One job's use of the gateway: admits its requests, and says how its turn must end.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::FutureExt;
use gantry_proto::v1::{ModelGrant, Reservation, SpendRequest, Usage, job_result::End};
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Semaphore, oneshot, watch},
    time::Instant,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Ledger,
    account::{Account, Admission},
    dialect::{
        Route,
        request::{self, Call},
    },
    relay::Relay,
    upstream::Upstream,
};
use crate::{
    threads::{lock, spawn},
    wire::{self, Reply},
};

/// The providers' own limit.
const MAX_BODY_BYTES: usize = 32 << 20;
/// Further requests of a job wait, unread.
const MAX_REQUESTS: usize = 16;
/// Further connections of a job are closed.
const MAX_CONNECTIONS: usize = 256;
/// How often a request that cannot be admitted yet asks the ledger again.
const LEDGER_POLL: Duration = Duration::from_millis(250);

/// One job's use of the gateway. Cheap to clone.
#[derive(Clone)]
pub struct JobGateway {
    shared: Arc<Shared>,
    /// Ends the calls in flight when a job is dropped without `finish`.
    _alive: Arc<DropGuard>,
}

pub(super) struct Shared {
    pub upstream: Arc<Upstream>,
    pub account: watch::Sender<Account>,
    pub ended: CancellationToken,
    /// The parent of each call's span.
    pub job_span: opentelemetry::Context,
    model: String,
    /// Locked during a report, so that totals and allowances stay in order.
    ledger: tokio::sync::Mutex<Arc<dyn Ledger>>,
    last_activity: Mutex<Instant>,
    connections: Semaphore,
    requests: Arc<Semaphore>,
}

impl JobGateway {
    pub(super) fn new(upstream: Arc<Upstream>, grant: &ModelGrant, ledger: Arc<dyn Ledger>) -> Self {
        let shared = Shared {
            upstream,
            account: watch::Sender::new(Account::new(grant)),
            ended: CancellationToken::new(),
            job_span: opentelemetry::Context::current(),
            model: grant.model.clone(),
            ledger: ledger.into(),
            last_activity: Instant::now().into(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
        };
        Self { _alive: Arc::new(shared.ended.clone().drop_guard()), shared: Arc::new(shared) }
    }

    /// Serves one connection from the container until it closes. Spawn one task for each.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Ok(_connection) = self.shared.connections.try_acquire() else { return };
        let shared = self.shared.clone();
        let serving = wire::serve(io, move |request| shared.clone().answer(request));
        self.shared.ended.run_until_cancelled(serving).await;
    }

    pub fn usage(&self) -> Usage {
        self.shared.account.borrow().usage
    }

    /// The model that answered most. Empty before the first answer.
    pub fn model(&self) -> String {
        self.shared.account.borrow().main_model()
    }

    /// When model traffic last moved, or else when the gateway was opened.
    pub fn last_activity(&self) -> Instant {
        *lock(&self.shared.last_activity)
    }

    /// Resolves once the work must be stopped: a cap, a provider's limit or a rejected key. Safe to cancel.
    pub async fn halted(&self) -> End {
        self.shared.when(|account| account.halt.clone()).await
    }

    /// Call when the work has ended, before reading `usage`. Counts what is still in flight, and returns how
    /// the job ends whatever the agent claims, or `None` when the gateway has no objection.
    pub async fn finish(&self) -> Option<End> {
        self.shared.ended.cancel();
        self.shared.when(|account| (account.in_flight() == 0).then(|| account.verdict())).await
    }
}

impl Shared {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let (head, body) = request.into_parts();
        let route =
            head.uri.path().parse().ok().filter(|route: &Route| route.dialect() == self.upstream.dialect);
        let Some(route) = route.filter(|_| head.method == Method::POST) else {
            // This status makes a client that tries a websocket fall back at once.
            let upgrade = head.headers.contains_key("upgrade");
            let status = if upgrade { StatusCode::UPGRADE_REQUIRED } else { StatusCode::NOT_FOUND };
            return refusal(status, "not_found_error", "only the granted provider's inference routes pass");
        };
        let permit = self.requests.clone().acquire_owned().await.ok();
        let fits = body.size_hint().lower() <= MAX_BODY_BYTES as u64;
        let body = if fits { Limited::new(body, MAX_BODY_BYTES).collect().await.ok() } else { None };
        let Some(body) = body else {
            let why = "a request may hold 32 MiB";
            self.account.send_modify(|account| account.refused(why));
            return refusal(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", why);
        };
        let (call, body) = match request::inspect(route, body.to_bytes(), &self.model) {
            Ok(allowed) => allowed,
            Err(why) => {
                self.account.send_modify(|account| account.refused(&why));
                return forbidden(route, &why);
            }
        };
        let reserved = match self.admit(&call).await {
            Ok(reserved) => reserved,
            Err(end) => return halt_reply(&end),
        };
        // The call has a task of its own, so that it is counted even when the client hangs up.
        let (reply, replied) = oneshot::channel();
        let relayed = spawn(async move {
            let report = || async { self.report(&**self.ledger.lock().await, None).await };
            let relay = Relay::new(&self, call, reserved).run(head, body, reply).map(|()| drop(permit));
            tokio::join!(biased; relay, self.ended.run_until_cancelled(report()));
            self.ended.run_until_cancelled(report()).await;
        });
        relayed.detach();
        replied.await.unwrap_or_else(|_| refusal(StatusCode::GONE, "api_error", "the turn has ended"))
    }

    async fn admit(&self, call: &Call) -> Result<Reservation, End> {
        // The ledger stays locked from its answer to the decision, so that one answer admits one call.
        let mut asked = None;
        loop {
            let (mut admission, mut in_flight) = (Admission::Wait, 0);
            self.account.send_if_modified(|account| {
                admission = account.admit(call, asked.take().map(|(_ledger, usage)| usage));
                in_flight = account.in_flight();
                matches!(admission, Admission::Go(_) | Admission::Halted(_))
            });
            match admission {
                Admission::Go(reserved) => return Ok(reserved),
                Admission::Halted(end) => return Err(end),
                Admission::Wait => self.when(|account| (account.in_flight() < in_flight).then_some(())).await,
                Admission::Crowded => self.pause(LEDGER_POLL).await,
                Admission::Ask => {
                    let ledger = self.ledger.lock().await;
                    asked = self.report(&**ledger, Some(call)).await.map(|usage| (ledger, usage));
                    // While the coordinator is away the request waits: the turn neither fails nor spends unchecked.
                    if asked.is_none() {
                        self.pause(LEDGER_POLL).await;
                    }
                }
            }
        }
    }

    /// Sleeps without counting towards the agent's idle limit.
    pub async fn pause(&self, span: Duration) {
        *lock(&self.last_activity) = Instant::now() + span;
        tokio::time::sleep(span).await;
    }

    /// Reserves the `next` call, and returns the total that the ledger accepted.
    async fn report(&self, ledger: &dyn Ledger, next: Option<&Call>) -> Option<Usage> {
        let (usage, request) = {
            // Any report would replace the reservation of the call in flight.
            let account = Some(self.account.borrow()).filter(|account| !account.has_reservation())?;
            let (in_flight, next) = (Some(account.owed(next)), next.map(|call| account.worst_case(call)));
            (account.usage, SpendRequest { lease: None, usage: Some(account.usage), in_flight, next })
        };
        let log = |error: &_| tracing::debug!("cannot report spend: {error:#}");
        let allowance = ledger.spend(request).await.inspect_err(log).ok()?;
        self.account.send_modify(|account| account.allowance = allowance);
        Some(usage)
    }

    /// Waits until `look` finds something in the account.
    async fn when<T>(&self, look: impl Fn(&Account) -> Option<T>) -> T {
        let mut changes = self.account.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            // This cannot fail, since `self` owns the sender.
            let _ = changes.changed().await;
        }
    }

    pub fn touch(&self) {
        *lock(&self.last_activity) = Instant::now();
    }
}

/// The one answer on which both Claude Code and Codex exit at once, keeping their edits.
pub(super) fn halt_reply(end: &End) -> Reply {
    let why = match end {
        End::Stop(stop) => &stop.detail,
        End::Fault(fault) => &fault.detail,
        End::ExitCode(_) => "the turn has ended",
    };
    refusal(StatusCode::TOO_MANY_REQUESTS, "insufficient_quota", why)
}

/// Each API's clients give up soonest on a different status.
fn forbidden(route: Route, why: &str) -> Reply {
    let status = if route == Route::Responses { StatusCode::BAD_REQUEST } else { StatusCode::FORBIDDEN };
    refusal(status, "permission_error", why)
}

fn refusal(status: StatusCode, kind: &str, why: &str) -> Reply {
    let mut reply = error_reply(status, kind, why);
    reply.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    reply
}

/// An error in a form that the clients of all three APIs read.
pub(super) fn error_reply(status: StatusCode, kind: &str, why: &str) -> Reply {
    let message = format!("Gantry's gateway: {why}");
    let body = serde_json::json!({ "type": "error", "error": { "type": kind, "message": message } });
    wire::reply(status, "application/json", body.to_string())
}
