//! HTTP to one forge: its credential, its rate limit and a cache of its replies.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use gantry_proto::trace;
use http::{HeaderMap, Method, StatusCode, header};
use lru::LruCache;
use opentelemetry::KeyValue;
use opentelemetry::trace::TraceContextExt;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::Instant;
use url::Url;

use super::reply::Reply;
use super::webhook::{Delivery, Refusal};
use super::{Error, Forge, ForgeConfig, Quota, Result};
use crate::lock;
use crate::secret::Secret;
use crate::text::same_name;

const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_CACHE_BYTES: usize = 64 << 20;
const MAX_REDIRECTS: usize = 3;
/// Well under GitHub's 100, which several coordinators share.
const MAX_CALLS_AT_ONCE: usize = 16;

/// What a cached reply costs beside its body.
const CACHE_ENTRY_BYTES: usize = 2048;
/// The most entries that a forge puts on one page.
const MAX_PAGE: usize = 100;

/// Everything that the client and the registry know of one kind of forge.
pub struct Driver {
    /// The root of the API, given the web address.
    pub usual_api: fn(&Url) -> String,
    pub credential: fn(&ForgeConfig) -> anyhow::Result<Box<dyn Credential>>,
    /// Sent with every call.
    pub headers: &'static [(&'static str, &'static str)],
    /// Makes no call, and fails if no repository can have that name.
    pub open: fn(Arc<Client>, &str) -> Result<Forge>,
    pub verify_webhook: fn(&SecretString, &HeaderMap, &[u8]) -> Result<Delivery, Refusal>,
}

#[async_trait]
pub trait Credential: Send + Sync {
    async fn token(&self, client: &Client, repository: &str) -> Result<SecretString>;

    /// The forge refused the token, so the next one must be new.
    fn forget(&self, _repository: &str) {}
}

/// The operator's own token. It is read for each use, so a rotated file takes effect at once, for git too.
#[async_trait]
impl Credential for Secret {
    async fn token(&self, _: &Client, _: &str) -> Result<SecretString> {
        self.read().map_err(|error| Error::Denied(format!("{error:#}")))
    }
}

pub fn configured_token(config: &ForgeConfig) -> anyhow::Result<Box<dyn Credential>> {
    match (&config.token, &config.app) {
        (Some(token), None) => token.read().map(|_| Box::new(token.clone()) as _),
        _ => anyhow::bail!("give exactly one of `token` and `app`"),
    }
}

pub struct Client {
    pub driver: &'static Driver,
    pub url: Url,
    pub api: Url,
    pub credential: Box<dyn Credential>,
    /// The login that our comments carry.
    pub login: OnceCell<String>,
    /// A forge may allow two labels of one name, so they are created one at a time.
    pub creating_labels: tokio::sync::Mutex<()>,
    /// The new names of repositories that have been renamed, by their old ones in lower case.
    renamed: Mutex<HashMap<String, String>>,
    http: OnceCell<reqwest::Client>,
    calls: Semaphore,
    limit: Mutex<Limit>,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Limit {
    paused_until: Option<SystemTime>,
    strikes: u32,
    quota: Option<Quota>,
}

struct Cache {
    replies: LruCache<Url, (Instant, Reply)>,
    bytes: usize,
}

impl Client {
    pub fn new(config: &ForgeConfig, driver: &'static Driver) -> anyhow::Result<Self> {
        let (url, api) = config.addresses(driver.usual_api)?;
        Ok(Self {
            driver,
            url,
            api,
            credential: (driver.credential)(config)?,
            login: OnceCell::new(),
            creating_labels: tokio::sync::Mutex::default(),
            renamed: Mutex::default(),
            http: OnceCell::new(),
            calls: Semaphore::new(MAX_CALLS_AT_ONCE),
            limit: Mutex::default(),
            cache: Mutex::new(Cache { replies: LruCache::unbounded(), bytes: 0 }),
        })
    }

    pub fn open(self: &Arc<Self>, repository: &str) -> Result<Forge> {
        (self.driver.open)(self.clone(), repository)
    }

    pub fn current_name(&self, repository: &str) -> String {
        lock(&self.renamed).get(&repository.to_lowercase()).cloned().unwrap_or_else(|| repository.into())
    }

    pub fn note_name(&self, repository: &str, now: &str) {
        if !same_name(&self.current_name(repository), now) {
            tracing::warn!(repository, "the repository is now named {now}");
            lock(&self.renamed).insert(repository.to_lowercase(), now.into());
        }
    }

    pub fn quota(&self) -> Option<Quota> {
        lock(&self.limit).quota
    }

    /// `path` is below the root of the API, and already escaped.
    pub fn endpoint(&self, path: &str) -> Result<Url> {
        let root = self.api.as_str().trim_end_matches('/');
        // A URL parser resolves `.` and `..`, which could lead out of the repository.
        let climbs = path.split(['/', '?']).any(|segment| matches!(segment, "." | ".."));
        let url = Url::parse(&format!("{root}/{path}")).ok().filter(|_| !climbs);
        url.ok_or_else(|| Error::Invalid(format!("`{path}` is not a path of the API")))
    }

    /// A read. An answer younger than `max_age` is reused, and an older one is revalidated by its ETag.
    pub async fn get(&self, repository: &str, url: &Url, max_age: Duration) -> Result<Reply> {
        let cached = match lock(&self.cache).replies.get(url) {
            Some((at, reply)) if at.elapsed() < max_age => return Ok(reply.clone()),
            cached => cached.map(|(_, reply)| reply.clone()).filter(|reply| reply.status.is_success()),
        };
        // An ETag covers the body only, so a full last page can gain a successor and still match.
        let etag = cached.as_ref().filter(|reply| !is_full_last_page(reply)).and_then(|r| r.header("etag"));
        let reply = self.call(repository, &Method::GET, url, None, etag).await?;
        let reply = cached.filter(|_| reply.status == StatusCode::NOT_MODIFIED).unwrap_or(reply);
        let lasting = matches!(reply.status.as_u16(), 200 | 403 | 404 | 405);
        if lasting && (reply.headers.contains_key(header::ETAG) || !max_age.is_zero()) {
            lock(&self.cache).put(url.clone(), reply.clone());
        }
        Ok(reply)
    }

    /// A call with the repository's token, which is fetched anew if the forge refuses it.
    pub async fn call(
        &self,
        repository: &str,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
        etag: Option<&str>,
    ) -> Result<Reply> {
        let token = self.credential.token(self, repository).await?;
        let reply = self.send(&token, method, url, body, etag).await?;
        if reply.status != StatusCode::UNAUTHORIZED {
            return Ok(reply);
        }
        self.credential.forget(repository);
        let renewed = self.credential.token(self, repository).await?;
        if renewed.expose_secret() == token.expose_secret() {
            return Ok(reply);
        }
        self.send(&renewed, method, url, body, etag).await
    }

    /// The only place where a token leaves. A redirect to another origin is returned, not followed.
    pub async fn send(
        &self,
        token: &SecretString,
        method: &Method,
        url: &Url,
        body: Option<&Value>,
        etag: Option<&str>,
    ) -> Result<Reply> {
        let _turn = self.calls.acquire().await;
        if let Some(until) = lock(&self.limit).paused_until.filter(|until| *until > SystemTime::now()) {
            return Err(Error::RateLimited { until });
        }
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.http().await?.request(method.clone(), url.clone());
            request = request.bearer_auth(token.expose_secret());
            for (name, value) in self.driver.headers {
                request = request.header(*name, *value);
            }
            if let Some(etag) = etag {
                request = request.header(header::IF_NONE_MATCH, etag);
            }
            if let Some(body) = body {
                request = request.json(body);
            }
            let span = self.span(method);
            let reply = read(format!("{method} {}", url.path()), request)
                .await
                .inspect_err(|_| trace::mark_failed(&span, "unreachable"))?;
            span.span()
                .set_attribute(KeyValue::new("http.response.status_code", i64::from(reply.status.as_u16())));
            self.note_limit(&reply)?;
            let location = reply.header("location").filter(|_| reply.status.is_redirection());
            match location.and_then(|location| url.join(location).ok()) {
                Some(next) if next.origin() == self.api.origin() => url = next,
                _ => return Ok(reply),
            }
        }
        Err(Error::Invalid(format!("{} redirects more than {MAX_REDIRECTS} times", url.path())))
    }

    /// The last `keep` bytes at a signed address that the forge handed out. No token goes there.
    pub async fn download_tail(&self, url: &str, keep: usize) -> Result<Vec<u8>> {
        let response = self.http().await?.get(url).send().await;
        let mut response = response.and_then(reqwest::Response::error_for_status).map_err(unreachable)?;
        let mut tail = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            tail.extend_from_slice(&chunk);
            tail.drain(..tail.len().saturating_sub(keep));
        }
        Ok(tail)
    }

    /// Only a call made for an item gets a span. The path is left out, since it can contain a label.
    fn span(&self, method: &Method) -> opentelemetry::Context {
        let parent = opentelemetry::Context::current();
        if !parent.span().is_recording() {
            return opentelemetry::Context::new();
        }
        let attributes = [
            KeyValue::new("http.request.method", method.to_string()),
            KeyValue::new("server.address", self.api.host_str().unwrap_or_default().to_owned()),
        ];
        trace::span(&format!("forge {method}"), &parent, attributes)
    }

    fn note_limit(&self, reply: &Reply) -> Result<()> {
        let mut limit = lock(&self.limit);
        limit.quota = reply.quota().or(limit.quota);
        let Some(pause) = reply.pause(limit.strikes) else {
            limit.strikes = 0;
            return Ok(());
        };
        let now = SystemTime::now();
        // Calls that were in flight together are one strike.
        limit.strikes += u32::from(limit.paused_until.is_none_or(|until| until <= now));
        let until = limit.paused_until.unwrap_or(now).max(now + pause);
        limit.paused_until = Some(until);
        Err(Error::RateLimited { until })
    }

    /// Built on first use, because loading the root certificates is slow.
    async fn http(&self) -> Result<&reqwest::Client> {
        let build = || async {
            let builder = crate::tls::client_builder()
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(Duration::from_secs(10))
                .timeout(Duration::from_secs(45));
            let host = self.api.host_str().unwrap_or_default().trim_matches(['[', ']']);
            let local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            if local { builder.no_proxy() } else { builder }.build().map_err(unreachable)
        };
        self.http.get_or_try_init(build).await
    }
}

impl Cache {
    fn put(&mut self, url: Url, reply: Reply) {
        let size = |reply: &Reply| reply.body.len() + CACHE_ENTRY_BYTES;
        self.bytes += size(&reply);
        self.bytes -= self.replies.put(url, (Instant::now(), reply)).map_or(0, |(_, old)| size(&old));
        while self.bytes > MAX_CACHE_BYTES
            && let Some((_, (_, oldest))) = self.replies.pop_lru()
        {
            self.bytes -= size(&oldest);
        }
    }
}

fn is_full_last_page(reply: &Reply) -> bool {
    let entries = || reply.json::<Vec<serde::de::IgnoredAny>>().map_or(0, |page| page.len());
    reply.next_query().is_none() && entries() >= MAX_PAGE
}

async fn read(request: String, builder: reqwest::RequestBuilder) -> Result<Reply> {
    let mut response = builder.send().await.map_err(unreachable)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_REPLY_BYTES {
            return Err(Error::Invalid(format!("{request} answered with more than {MAX_REPLY_BYTES} bytes")));
        }
    }
    let headers = std::mem::take(response.headers_mut());
    Ok(Reply { request, status: response.status(), headers, body: body.into() })
}

fn unreachable(error: reqwest::Error) -> Error {
    // Only the origin is shown, since the rest of an address may be a signature.
    let origin = error.url().map(|url| url.origin().ascii_serialization());
    let cause = anyhow::Error::from(error.without_url());
    Error::Transient(format!("{}: {cause:#}", origin.as_deref().unwrap_or("HTTP client")))
}
