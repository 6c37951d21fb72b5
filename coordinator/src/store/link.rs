//! The connections to Redis's primary: finding it, following a failover, and waiting for its replicas.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use futures::future::{BoxFuture, FutureExt, Shared};
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{Client, Cmd, Pipeline, RedisError, RedisFuture, RedisResult, Value};
use tokio_util::sync::CancellationToken;

use super::locator::{Locator, connect, unavailable};
use crate::lock;

const REPLY_PATIENCE: Duration = Duration::from_secs(10);
const REPLICA_PATIENCE_MS: u64 = 2000;
const ASK_SENTINELS_EVERY: Duration = Duration::from_secs(1);

/// Connections that were made together to one server, and are replaced together.
pub(super) struct Primary {
    pub client: Client,
    calls: MultiplexedConnection,
    /// No backlog of other calls delays these.
    heartbeats: MultiplexedConnection,
    /// `WAIT` blocks its connection. With it, the last ticket that a finished wait covers.
    waits: tokio::sync::Mutex<(MultiplexedConnection, u64)>,
    tickets: AtomicU64,
    /// Ends the calls that wait on a server which the Sentinels have replaced.
    deposed: CancellationToken,
    /// Has the next call connect afresh.
    pub retired: CancellationToken,
}

type Attempt = Shared<BoxFuture<'static, RedisResult<Arc<Primary>>>>;

pub(super) struct Link {
    locator: Arc<Locator>,
    replicas: u32,
    /// Callers share one attempt to connect, and its result.
    attempt: Mutex<Option<Attempt>>,
}

impl Link {
    pub fn new(locator: Locator, replicas: u32) -> Arc<Self> {
        let link = Arc::new(Self { locator: Arc::new(locator), replicas, attempt: Mutex::default() });
        let weak = Arc::downgrade(&link);
        #[expect(clippy::disallowed_methods, reason = "it ends when the link is dropped")]
        tokio::spawn(async move {
            while let Some(link) = weak.upgrade().filter(|link| link.locator.has_sentinels()) {
                tokio::time::sleep(ASK_SENTINELS_EVERY).await;
                link.follow_failover().await;
            }
        });
        link
    }

    pub async fn primary(&self) -> RedisResult<Arc<Primary>> {
        let attempt = {
            let mut attempt = lock(&self.attempt);
            let is_spent =
                |made: &RedisResult<Arc<Primary>>| made.as_ref().map_or(true, |it| it.retired.is_cancelled());
            attempt.take_if(|attempt| attempt.peek().is_some_and(is_spent));
            attempt.get_or_insert_with(|| Primary::connect(self.locator.clone()).boxed().shared()).clone()
        };
        attempt.await
    }

    async fn follow_failover(&self) {
        if let Ok(primary) = self.primary().await
            && let Ok(named) = self.locator.find().await
            && named.get_connection_info().addr() != primary.client.get_connection_info().addr()
        {
            tracing::warn!("Redis's primary is now {}", named.get_connection_info().addr());
            primary.deposed.cancel();
        }
    }
}

impl Primary {
    async fn connect(locator: Arc<Locator>) -> RedisResult<Arc<Self>> {
        let client = locator.find().await?;
        let one = || connect(&client, REPLY_PATIENCE);
        let (calls, heartbeats, waits) = tokio::try_join!(one(), one(), one())?;
        let (waits, tickets, deposed) = ((waits, 0).into(), AtomicU64::new(0), CancellationToken::new());
        let retired = deposed.child_token();
        // A multiplexed connection learns that the server has gone only by failing a call. A subscription ends at once.
        let canary = tokio::time::timeout(REPLY_PATIENCE, client.get_async_pubsub()).await;
        let canary = canary.map_err(|_| unavailable("it does not answer"))??.into_on_message();
        let retire = retired.clone().drop_guard();
        #[expect(clippy::disallowed_methods, reason = "it ends when these connections are retired")]
        tokio::spawn(retired.clone().run_until_cancelled_owned(canary.count().map(move |_| drop(retire))));
        Ok(Arc::new(Self { client, calls, heartbeats, waits, tickets, deposed, retired }))
    }

    /// Returns once `replicas` have all that this server had when it was called. Callers share a wait.
    async fn replicated(&self, replicas: u32, locator: &Locator) -> RedisResult<()> {
        let ticket = self.tickets.fetch_add(1, Ordering::SeqCst) + 1;
        let (connection, covered) = &mut *self.waits.lock().await;
        if *covered < ticket {
            let issued = self.tickets.load(Ordering::SeqCst);
            // `WAIT` covers its own connection's last write, and so everything before that.
            let mut wait = redis::pipe();
            wait.set("gantry:barrier", 1).ignore().cmd("WAIT").arg(replicas).arg(REPLICA_PATIENCE_MS);
            let (reached,): (u32,) = wait.query_async(connection).await?;
            if reached < replicas {
                return Err(unavailable(format!(
                    "{reached} of the {replicas} Redis replicas that `redis.replicas` asks for answered"
                )));
            }
            locator.vouch_for(&self.client).await?;
            *covered = issued;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Whatever it wrote or read would survive a failover.
    Confirmed,
    /// Nothing is promised or published on the strength of its answer.
    Unconfirmed,
    Heartbeat,
}

/// What commands are sent on.
pub(super) struct Connection(pub Arc<Link>, pub Purpose);

impl Connection {
    async fn send<T, Sent>(&self, send: impl FnOnce(MultiplexedConnection) -> Sent) -> RedisResult<T>
    where
        Sent: Future<Output = RedisResult<T>>,
    {
        let Self(link, purpose) = self;
        let primary = link.primary().await?;
        let connection = if *purpose == Purpose::Heartbeat { &primary.heartbeats } else { &primary.calls };
        let exchange = async {
            let reply = send(connection.clone()).await?;
            if link.replicas > 0 && *purpose == Purpose::Confirmed {
                let late =
                    |_| unavailable("its replicas do not keep up; check them, or lower `redis.replicas`");
                let patience = Duration::from_millis(2 * REPLICA_PATIENCE_MS);
                tokio::time::timeout(patience, primary.replicated(link.replicas, &link.locator))
                    .await
                    .map_err(late)??;
            }
            Ok(reply)
        };
        let reply = primary.deposed.run_until_cancelled(exchange).await;
        reply
            .unwrap_or_else(|| Err(unavailable("it is failing over")))
            .inspect_err(|error: &RedisError| {
                if error.is_io_error() || error.is_unrecoverable_error() || error.code() == Some("READONLY") {
                    primary.retired.cancel();
                }
            })
            .map_err(with_fix)
    }
}

/// Redis has two codes for being full, which a script's failure holds only as text.
fn with_fix(error: RedisError) -> RedisError {
    let said = error.to_string();
    if said.contains("MISCONF") {
        unavailable(format!("it cannot write to its disk, which may be full; make room there ({said:.200})"))
    } else if said.contains("OOM") {
        unavailable("its memory is full; raise its `maxmemory`, or shorten `retention`")
    } else {
        error
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        self.send(move |mut to| async move { to.send_packed_command(command).await?.extract_error() }).boxed()
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        commands: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        self.send(move |mut to| async move { to.send_packed_commands(commands, offset, count).await }).boxed()
    }

    fn get_db(&self) -> i64 {
        0
    }
}
