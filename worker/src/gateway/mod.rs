//! The model gateway: a job's only way out. It adds the key, checks each request and counts the spend.

mod account;
mod allowed;
mod failure;
mod meter;
mod prices;
mod relay;
mod request;
mod session;
mod settings;
mod shape;
#[cfg(test)]
mod tests;
mod upstream;

use std::sync::Arc;

use gantry_proto::v1::{Account, Allowance, Fault, FaultKind, ModelGrant, Provider, Reservation, Usage};
use http::HeaderMap;
use secrecy::SecretString;
pub use session::Session;
use settings::Names;
pub use settings::{ProviderSettings, Providers};
use upstream::Upstream;

use crate::values::Env;

/// The container's loopback port that leads to the gateway. It is below the range of ephemeral ports.
pub const PORT: u16 = 29417;

/// Claude Code turns these short names into the newest model of the family.
pub const CLAUDE_FAMILIES: [&str; 3] = ["haiku", "sonnet", "opus"];

/// Where a job reports its spend.
#[async_trait::async_trait]
pub trait Ledger: Send + Sync {
    /// Takes the job's total so far, an estimate of its calls in flight and what to reserve for the next. Returns
    /// what it may spend in all.
    async fn spend(
        &self,
        usage: Usage,
        in_flight: Usage,
        next: Option<Reservation>,
    ) -> anyhow::Result<Allowance>;
}

/// Shared by all of a worker's jobs. Cheap to clone.
#[derive(Clone)]
pub struct Gateway {
    upstreams: Vec<Arc<Upstream>>,
}

impl Gateway {
    /// Reads the keys; `env` is normally `&process_env`. It opens no connection and loads no certificate.
    pub fn new(providers: &Providers, env: Env) -> anyhow::Result<Self> {
        Ok(Self { upstreams: providers.resolve(env)?.into_iter().map(Arc::new).collect() })
    }

    /// The providers that jobs can be granted.
    pub fn providers(&self) -> Vec<Provider> {
        self.upstreams.iter().map(|upstream| upstream.provider).collect()
    }

    pub fn accounts(&self) -> Vec<Account> {
        self.upstreams.iter().map(|upstream| upstream.account()).collect()
    }

    /// The keys, to redact and to keep out of containers.
    pub fn secrets(&self) -> Vec<SecretString> {
        self.upstreams.iter().filter_map(|upstream| upstream.key.clone()).collect()
    }

    /// Opens the gateway for one job. Fails when this worker lacks the granted provider.
    pub fn session(&self, grant: &ModelGrant, ledger: Arc<dyn Ledger>) -> Result<Session, Fault> {
        let Some(upstream) = self.upstreams.iter().find(|upstream| upstream.provider == grant.provider())
        else {
            let Names { setting, key_env, url_env, .. } = Names::of(grant.provider());
            let detail = format!(
                "this worker has no {setting} key: set {key_env}, or {url_env} for a server without keys"
            );
            return Err(Fault { kind: FaultKind::Credential.into(), detail });
        };
        Ok(Session::new(upstream.clone(), grant, ledger))
    }
}

pub fn is_key_variable(name: &str) -> bool {
    [Provider::Anthropic, Provider::Openai].into_iter().any(|provider| Names::of(provider).key_env == name)
}

/// Whether `text` is `pattern`, or starts as a pattern that ends in `*` does.
fn matches(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |prefix| text.starts_with(prefix))
}

fn only(headers: &HeaderMap, names: &[&str]) -> HeaderMap {
    let allowed = headers.iter().filter(|(name, _)| names.contains(&name.as_str()));
    allowed.map(|(name, value)| (name.clone(), value.clone())).collect()
}
