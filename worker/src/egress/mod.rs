//! Set-up's HTTP proxy: the only way from a container to a package host.
#![allow(dead_code, unused_variables)]

mod settings;

use secrecy::SecretString;
pub use settings::{Credential, Settings};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::gateway::Env;

/// The container's loopback port that leads to the proxy.
pub const PORT: u16 = 29418;

/// Shared by all of a worker's set-ups. Cheap to clone.
#[derive(Clone)]
pub struct Egress;

impl Egress {
    /// Checks the settings and reads the credentials; `env` is normally `&gateway::process_env`.
    pub fn new(settings: &Settings, env: Env) -> anyhow::Result<Self> {
        todo!()
    }

    /// The credentials, to redact and to keep out of containers.
    pub fn secrets(&self) -> Vec<SecretString> {
        todo!()
    }

    /// Opens the proxy for one set-up, which may reach `allow_hosts`: `name` or `*.suffix`.
    pub fn session(&self, allow_hosts: &[String]) -> anyhow::Result<Session> {
        todo!()
    }
}

/// One set-up's use of the proxy. Cheap to clone.
#[derive(Clone)]
pub struct Session;

impl Session {
    /// Serves one connection from the container until it closes. Spawn one task for each.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        todo!()
    }

    /// The variables that make package managers use the proxy. For set-up's commands only, not for the image.
    pub fn env(&self) -> Vec<(String, String)> {
        todo!()
    }

    /// Files to place before set-up runs, as absolute path and content. All are under `/gantry/run`.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        todo!()
    }

    /// The hosts that were refused, sorted.
    pub fn denied_hosts(&self) -> Vec<String> {
        todo!()
    }
}
