//! Where Redis's primary is, and how to log in to it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisResult};
use secrecy::ExposeSecret;

use crate::forge::Secret;
use crate::settings::Redis;

const CONNECT_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Locator {
    /// With Sentinels, it gives all but the host and port.
    primary: Client,
    sentinels: Vec<Client>,
    /// The Sentinels' name for the primary.
    name: String,
}

pub(super) fn trouble(why: impl Into<String>) -> redis::RedisError {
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
        let sentinels = sentinel.urls.iter().map(|url| client(url, None, sentinel.password.as_ref()));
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

    /// A Sentinel that was cut off names an old primary, so all are asked and the newest answer wins.
    pub async fn find(&self) -> RedisResult<Client> {
        let answers = join_all(self.sentinels.iter().map(|sentinel| self.ask(sentinel))).await;
        let newest = answers.into_iter().max_by_key(|answer| answer.as_ref().ok().map(|(epoch, _)| *epoch));
        let Some((_, named)) = newest.transpose()? else { return Ok(self.primary.clone()) };
        let info = self.primary.get_connection_info().clone();
        let mut address = info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            (*host, *port) = named;
        }
        Client::open(info.set_addr(address))
    }

    async fn ask(&self, sentinel: &Client) -> RedisResult<(u64, (String, u16))> {
        let mut questions = redis::pipe();
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
            questions.cmd("SENTINEL").arg(question).arg(&self.name);
        }
        let (facts, address): (std::collections::HashMap<String, String>, _) =
            questions.query_async(&mut connect(sentinel, CONNECT_PATIENCE).await?).await?;
        Ok((facts.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0), address))
    }
}

fn trusting(info: ConnectionInfo, root_cert: Option<Vec<u8>>) -> Result<Client> {
    Ok(match root_cert {
        Some(_) => Client::build_with_tls(info, redis::TlsCertificates { client_tls: None, root_cert })
            .context("`redis.ca` needs a PEM file, and addresses that start with rediss://")?,
        None => Client::open(info)?,
    })
}
