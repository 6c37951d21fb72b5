//! The model gateway: a job's only way out. It adds the key, checks each request and counts the spend.
#![allow(dead_code, unused_variables)]

pub(crate) mod settings;

use std::sync::Arc;

use gantry_proto::v1::{Allowance, Fault, ModelGrant, Provider, Usage, job_result::End};
use secrecy::SecretString;
pub use settings::{Env, ProviderSettings, Providers, process_env};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::Instant,
};

/// The container's loopback port that leads to the gateway. It is below the range of ephemeral ports.
pub const PORT: u16 = 29417;

/// Where a job reports its spend.
#[async_trait::async_trait]
pub trait Ledger: Send + Sync {
    /// Takes the job's total so far, and returns what it may spend in all.
    async fn spend(&self, usage: Usage) -> anyhow::Result<Allowance>;
}

/// Shared by all of a worker's jobs. Cheap to clone.
#[derive(Clone)]
pub struct Gateway;

impl Gateway {
    /// Reads the keys; `env` is normally `&process_env`. It opens no connection and loads no certificate.
    pub fn new(providers: &Providers, env: Env) -> anyhow::Result<Self> {
        todo!()
    }

    /// The providers that jobs can be granted.
    pub fn providers(&self) -> Vec<Provider> {
        todo!()
    }

    /// The keys, to redact and to keep out of containers.
    pub fn secrets(&self) -> Vec<SecretString> {
        todo!()
    }

    /// Opens the gateway for one job. Fails when this worker lacks the granted provider.
    pub fn session(&self, grant: &ModelGrant, ledger: Arc<dyn Ledger>) -> Result<Session, Fault> {
        todo!()
    }
}

/// One job's use of the gateway. Cheap to clone.
#[derive(Clone)]
pub struct Session;

impl Session {
    /// Serves one connection from the container until it closes. Spawn one task for each.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        todo!()
    }

    pub fn usage(&self) -> Usage {
        todo!()
    }

    /// The model that answered most. Empty before the first answer.
    pub fn model(&self) -> String {
        todo!()
    }

    /// When model traffic last moved, or else when the session was opened.
    pub fn last_activity(&self) -> Instant {
        todo!()
    }

    /// Resolves once the work must be stopped: a cap, a provider's limit or a rejected key. Safe to cancel.
    pub async fn halted(&self) -> End {
        todo!()
    }

    /// Call when the work has ended, before reading `usage`. Counts what is still in flight, and returns how
    /// the job ends whatever the agent claims, or `None` when the gateway has no objection.
    pub async fn finish(&self) -> Option<End> {
        todo!()
    }
}
