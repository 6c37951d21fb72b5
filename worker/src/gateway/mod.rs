//! The model gateway: a job's only way out. It adds the key, checks each request and counts the spend.

mod account;
mod credential;
pub mod dialect;
mod job;
mod prices;
mod relay;
mod settings;
#[cfg(test)]
mod tests;
mod upstream;

use std::sync::Arc;

use anyhow::Context;
use dialect::{Dialect, request::Call};
use gantry_proto::v1::{Account, Allowance, Fault, FaultKind, ModelGrant, Provider, SpendRequest};
use http::HeaderMap;
pub use job::JobGateway;
use secrecy::SecretString;
pub use settings::{ProviderSettings, Providers};
use strum::IntoEnumIterator;
use upstream::Upstream;

use crate::values::Env;

/// The container's loopback port that leads to the gateway. It is below the range of ephemeral ports.
pub const PORT: u16 = 29417;

/// Claude Code turns these short names into the newest model of the family.
pub const CLAUDE_FAMILIES: [&str; 3] = ["haiku", "sonnet", "opus"];

/// Where a job reports its spend.
#[async_trait::async_trait]
pub trait Ledger: Send + Sync {
    /// Returns what the job may spend in all. The ledger fills in the request's lease.
    async fn spend(&self, request: SpendRequest) -> anyhow::Result<Allowance>;
}

/// A fixed allowance, for a job with no coordinator: in tests and the benchmark.
#[async_trait::async_trait]
impl Ledger for Allowance {
    async fn spend(&self, _: SpendRequest) -> anyhow::Result<Allowance> {
        Ok(*self)
    }
}

/// Shared by all of a worker's jobs. Cheap to clone.
#[derive(Clone)]
pub struct Gateway {
    upstreams: Vec<Arc<Upstream>>,
}

impl Gateway {
    /// Reads the keys; `env` is normally `&process_env`. It opens no connection and loads no certificate.
    pub fn new(providers: &Providers, env: Env) -> anyhow::Result<Self> {
        let mut upstreams = Vec::new();
        for dialect in Dialect::iter() {
            let upstream = providers.upstream(dialect, env).with_context(|| format!("provider {dialect}"))?;
            upstreams.extend(upstream.map(Arc::new));
        }
        Ok(Self { upstreams })
    }

    /// The providers that jobs can be granted.
    pub fn providers(&self) -> Vec<Provider> {
        self.upstreams.iter().map(|upstream| upstream.dialect.provider()).collect()
    }

    pub fn accounts(&self) -> Vec<Account> {
        self.upstreams.iter().map(|upstream| upstream.account()).collect()
    }

    /// The keys, to redact and to keep out of containers.
    pub fn secrets(&self) -> Vec<SecretString> {
        self.upstreams.iter().flat_map(|upstream| upstream.credential.secrets()).collect()
    }

    /// Opens the gateway for one job. Fails when this worker lacks the granted provider.
    pub fn open(&self, grant: &ModelGrant, ledger: Arc<dyn Ledger>) -> Result<JobGateway, Fault> {
        let granted = self.upstreams.iter().find(|upstream| upstream.dialect.provider() == grant.provider());
        granted.map(|upstream| JobGateway::new(upstream.clone(), grant, ledger)).ok_or_else(|| {
            let dialect = Dialect::of(grant.provider());
            let [key, url] = ["API_KEY", "BASE_URL"].map(|suffix| dialect.variable(suffix));
            let detail =
                format!("this worker has no {dialect} key: set {key}, or {url} for a server without keys");
            Fault { kind: FaultKind::Credential.into(), detail }
        })
    }
}

pub fn is_key_variable(name: &str) -> bool {
    Dialect::iter().any(|dialect| dialect.variable("API_KEY") == name)
}

/// Whether `text` is `pattern`, or starts as a pattern that ends in `*` does.
fn matches(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |prefix| text.starts_with(prefix))
}

fn only(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    let allowed = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    allowed.map(|(name, value)| (name.clone(), value.clone())).collect()
}
