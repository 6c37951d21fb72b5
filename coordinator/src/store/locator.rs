//! Where Redis's primary is, and how to log in to it.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult};
use secrecy::ExposeSecret;

use crate::lock;
use crate::secret::Secret;
use crate::settings::Redis;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);
const SENTINEL_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Locator {
    /// With Sentinels, it gives all but the host and port.
    primary: Client,
    sentinels: Vec<Sentinel>,
    /// The Sentinels' name for the primary.
    name: String,
}

struct Sentinel {
    client: Client,
    /// Dropped when it fails, so that a dead Sentinel delays one write and not all.
    connection: Mutex<Option<MultiplexedConnection>>,
}

/// One Sentinel's view.
struct Opinion {
    epoch: u64,
    primary: (String, u16),
    /// It has begun to replace that primary.
    is_replacing: bool,
}

pub(super) fn unavailable(why: impl Into<String>) -> redis::RedisError {
    (redis::ErrorKind::Client, "Redis is unavailable", why.into()).into()
}

pub(super) async fn connect(client: &Client, patience: Duration) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_PATIENCE))
        .set_response_timeout(Some(patience));
    client.get_multiplexed_async_connection_with_config(&config).await
}

impl Locator {
    pub fn new(settings: &Redis) -> Result<Self> {
        let authority = settings.ca.as_deref().map(crate::tls::read).transpose()?;
        let client = |url: &str, username: Option<&String>, password: Option<&Secret>| {
            let info = url.into_connection_info().ok().context(
                "`redis.url` and Sentinels' addresses must look like redis://host:6379, rediss://host:6379 \
                 or unix:///path",
            )?;
            let mut login = info.redis_settings().clone();
            if let Some(username) = username {
                login = login.set_username(username);
            }
            if let Some(password) = password {
                login = login.set_password(password.read()?.expose_secret());
            }
            trusting(info.set_redis_settings(login), authority.clone())
        };
        let to_primary = |url| client(url, settings.username.as_ref(), settings.password.as_ref());
        let Some(sentinel) = &settings.sentinel else {
            let url =
                settings.url.as_ref().context("no Redis is named; pass --redis URL, or use `gantry up`")?;
            return Ok(Self { primary: to_primary(url)?, sentinels: Vec::new(), name: String::new() });
        };
        ensure!(settings.url.is_none(), "`redis.url` and `redis.sentinel` both name a Redis; remove one");
        let sentinels = sentinel.urls.iter().map(|url| {
            Ok(Sentinel {
                client: client(url, None, sentinel.password.as_ref())?,
                connection: Mutex::default(),
            })
        });
        Ok(Self {
            primary: to_primary(sentinel.urls.first().context("`redis.sentinel.urls` is empty; list them")?)?,
            sentinels: sentinels.collect::<Result<_>>()?,
            name: sentinel.name.clone(),
        })
    }

    pub fn has_sentinels(&self) -> bool {
        !self.sentinels.is_empty()
    }

    pub fn address(&self) -> String {
        self.primary.get_connection_info().addr().to_string()
    }

    pub async fn find(&self) -> RedisResult<Client> {
        let opinions = join_all(self.sentinels.iter().map(|sentinel| self.dial_and_ask(sentinel))).await;
        newest(opinions)?.map_or_else(|| Ok(self.primary.clone()), |it| Client::open(self.at(it.primary)))
    }

    /// Between promoting one replica and moving the others, Sentinels leave the old primary with replicas that
    /// satisfy `WAIT`. A write is safe only if, after that wait, no failover has begun.
    pub async fn vouch_for(&self, primary: &Client) -> RedisResult<()> {
        let opinions = join_all(self.sentinels.iter().map(|sentinel| self.ask(sentinel))).await;
        let is_it = |opinion: Opinion| {
            !opinion.is_replacing && self.at(opinion.primary).addr() == primary.get_connection_info().addr()
        };
        newest(opinions)?.is_none_or(is_it).then_some(()).ok_or_else(|| unavailable("it is failing over"))
    }

    fn at(&self, named: (String, u16)) -> ConnectionInfo {
        let info = self.primary.get_connection_info().clone();
        let mut address = info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            (*host, *port) = named;
        }
        info.set_addr(address)
    }

    async fn dial_and_ask(&self, sentinel: &Sentinel) -> RedisResult<Opinion> {
        if lock(&sentinel.connection).is_none() {
            let connection = connect(&sentinel.client, SENTINEL_PATIENCE).await?;
            *lock(&sentinel.connection) = Some(connection);
        }
        self.ask(sentinel).await
    }

    async fn ask(&self, sentinel: &Sentinel) -> RedisResult<Opinion> {
        let mut connection =
            lock(&sentinel.connection).clone().ok_or_else(|| unavailable("no Sentinel answers"))?;
        let mut questions = redis::pipe();
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            questions.cmd("SENTINEL").arg(question).arg(&self.name);
        }
        let answers = questions.query_async(&mut connection).await;
        let (facts, primary): (HashMap<String, String>, (String, u16)) =
            answers.inspect_err(|_| *lock(&sentinel.connection) = None)?;
        let fact = |name| facts.get(name).map_or("", String::as_str);
        // Until a failover ends, the facts are the old primary's, while the address is soon the new one's.
        let is_same = (fact("ip"), fact("port").parse()) == (&primary.0, Ok(primary.1));
        let is_replacing = is_same && fact("flags").contains("failover_in_progress");
        Ok(Opinion { epoch: fact("config-epoch").parse().unwrap_or(0), primary, is_replacing })
    }
}

/// A Sentinel that was cut off names an old primary, and only a failover's leader knows that it has begun.
fn newest(opinions: Vec<RedisResult<Opinion>>) -> RedisResult<Option<Opinion>> {
    opinions
        .into_iter()
        .max_by_key(|opinion| opinion.as_ref().ok().map(|it| (it.epoch, it.is_replacing)))
        .transpose()
}

fn trusting(info: ConnectionInfo, root_cert: Option<Vec<u8>>) -> Result<Client> {
    Ok(match root_cert {
        Some(_) => Client::build_with_tls(info, redis::TlsCertificates { client_tls: None, root_cert })
            .context("`redis.ca` needs a PEM file, and addresses that start with rediss://")?,
        None => Client::open(info)?,
    })
}
