//! The server that answers one dialect's calls: its address, and the connection to it.

use std::time::Duration;

use bytes::Bytes;
use gantry_proto::v1::Account;
use http::{header, request::Parts};
use ring::digest::{SHA256, digest};
use secrecy::ExposeSecret;
use tokio::sync::OnceCell;
use url::Url;

use super::{Call, Dialect, credential::Credential};
use crate::wire;

/// The headers of an agent that the provider sees.
const REQUEST_HEADERS: [&str; 5] =
    ["accept", "anthropic-beta", "anthropic-version", "openai-beta", "user-agent"];

/// Longer than any provider lets an answer take.
const MAX_SILENCE: Duration = Duration::from_secs(20 * 60);

pub struct Upstream {
    pub dialect: Dialect,
    pub credential: Credential,
    base_url: Url,
    client: OnceCell<reqwest::Client>,
}

impl Upstream {
    pub fn new(dialect: Dialect, base_url: Url, credential: Credential) -> Self {
        Self { dialect, credential, base_url, client: OnceCell::new() }
    }

    pub async fn send(&self, call: &Call, agent: &Parts, body: Bytes) -> anyhow::Result<reqwest::Response> {
        let client = self.client().await?;
        let request = client
            .post(self.url(call, agent))
            .headers(super::only(&agent.headers, &REQUEST_HEADERS))
            .header(header::CONTENT_TYPE, "application/json")
            // The answer is read for its token counts.
            .header(header::ACCEPT_ENCODING, "identity");
        let mut request = request.body(body).build().map_err(wire::describe)?;
        self.credential.authorize(&mut request)?;
        client.execute(request).await.map_err(wire::describe)
    }

    fn url(&self, call: &Call, agent: &Parts) -> Url {
        let mut url = self.base_url.clone();
        let path = call.route.to_string().split_off(self.dialect.base_path().len());
        url.set_path(&format!("{}{path}", self.base_url.path().trim_end_matches('/')));
        if agent.uri.query() == Some("beta=true") {
            url.query_pairs_mut().append_pair("beta", "true");
        }
        url
    }

    pub fn origin(&self) -> String {
        self.base_url.origin().ascii_serialization()
    }

    /// Workers with the same address and key get the same id, and so share a pause.
    pub fn account(&self) -> Account {
        let key: String = self.credential.secrets().iter().map(ExposeSecret::expose_secret).collect();
        let identity = format!("{:?} {} {key}", self.dialect, self.base_url);
        let id = hex::encode(&digest(&SHA256, identity.as_bytes()).as_ref()[..4]);
        Account { provider: self.dialect.provider().into(), id, upstream: self.origin() }
    }

    /// Built on first use, since loading the root certificates would slow every worker's start.
    async fn client(&self) -> anyhow::Result<&reqwest::Client> {
        let build = || async {
            let mut builder = wire::client().read_timeout(MAX_SILENCE);
            if self.base_url.scheme() == "http" {
                builder = builder.tls_certs_only([]);
            }
            if self.base_url.host_str().is_some_and(gantry_proto::is_loopback) {
                builder = builder.no_proxy();
            }
            Ok(tokio::task::spawn_blocking(|| builder.build()).await??)
        };
        self.client.get_or_try_init(build).await
    }
}
