//! The connection to one provider.

use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use gantry_proto::v1::{Account, Provider};
use http::{HeaderMap, HeaderValue, header};
use ring::digest::{SHA256, digest};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::OnceCell;
use url::{Host, Url};

use super::request::Route;
use crate::wire;

/// The headers of an agent that the provider sees.
const REQUEST_HEADERS: [&str; 5] =
    ["accept", "anthropic-beta", "anthropic-version", "openai-beta", "user-agent"];

/// Longer than any provider lets an answer take.
const SILENCE: Duration = Duration::from_secs(20 * 60);

pub struct Upstream {
    pub provider: Provider,
    pub key: Option<SecretString>,
    base_url: Url,
    client: OnceCell<reqwest::Client>,
}

impl Upstream {
    pub fn new(provider: Provider, base_url: Url, key: Option<SecretString>) -> Self {
        Self { provider, key, base_url, client: OnceCell::new() }
    }

    pub async fn send(
        &self,
        route: Route,
        agent: &http::request::Parts,
        body: Bytes,
    ) -> anyhow::Result<reqwest::Response> {
        let mut url = self.base_url.clone();
        url.set_path(&format!("{}/{}", self.base_url.path().trim_end_matches('/'), route.upstream_path()));
        if agent.uri.query() == Some("beta=true") {
            url.query_pairs_mut().append_pair("beta", "true");
        }
        let request = self.client().await?.post(url).headers(self.headers(&agent.headers)?).body(body);
        request.send().await.map_err(|error| anyhow!(wire::describe(error)))
    }

    pub fn origin(&self) -> String {
        self.base_url.origin().ascii_serialization()
    }

    pub fn account(&self) -> Account {
        let key = self.key.as_ref().map_or("", ExposeSecret::expose_secret);
        let both = format!("{:?} {} {key}", self.provider, self.base_url);
        let id = hex::encode(&digest(&SHA256, both.as_bytes()).as_ref()[..4]);
        Account { provider: self.provider.into(), id, upstream: self.origin() }
    }

    fn headers(&self, agent: &HeaderMap) -> anyhow::Result<HeaderMap> {
        let mut headers = super::only(agent, &REQUEST_HEADERS);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        // The answer is read for its token counts.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if let Some(key) = &self.key {
            let (name, scheme) = if self.provider == Provider::Openai {
                ("authorization", "Bearer ")
            } else {
                ("x-api-key", "")
            };
            let mut value = HeaderValue::try_from(format!("{scheme}{}", key.expose_secret()))?;
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        Ok(headers)
    }

    /// Built on first use, since loading the root certificates would slow every worker's start.
    async fn client(&self) -> anyhow::Result<&reqwest::Client> {
        let build = || async {
            let mut builder = wire::client().read_timeout(SILENCE);
            if self.base_url.scheme() == "http" {
                builder = builder.tls_certs_only([]);
            }
            if self.is_local() {
                builder = builder.no_proxy();
            }
            Ok(tokio::task::spawn_blocking(|| builder.build()).await??)
        };
        self.client.get_or_try_init(build).await
    }

    fn is_local(&self) -> bool {
        match self.base_url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        }
    }
}
