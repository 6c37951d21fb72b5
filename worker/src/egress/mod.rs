//! Set-up's HTTP proxy: the only way from a container to a package host.

mod authority;
mod dial;
mod proxy;
mod rules;
mod settings;
#[cfg(test)]
mod tests;

use std::{fs, path::PathBuf, sync::Arc};

use crate::values::Env;
use anyhow::{Context, ensure};
use dial::Dialler;
pub use proxy::Proxy;
use reqwest::Certificate;
use rules::Rules;
use secrecy::SecretString;
pub use settings::{Credential, Settings};

/// The container's loopback port that leads to the proxy.
pub const PORT: u16 = 29418;

/// Where Linux distributions keep their root certificates.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// Shared by all of a worker's set-ups. Cheap to clone.
#[derive(Clone)]
pub struct Egress {
    rules: Arc<Rules>,
    dialler: Arc<Dialler>,
    /// The credentials, to redact and to keep out of containers.
    pub secrets: Vec<SecretString>,
    /// The files of authorities that the worker trusts, and so set-up too.
    ca_files: Vec<PathBuf>,
}

impl Egress {
    /// Checks the settings and reads the credentials; `env` is normally `&process_env`.
    pub fn new(settings: &Settings, env: Env) -> anyhow::Result<Self> {
        let (rules, mut secrets) = settings.rules(env)?;
        let rules = Arc::new(rules);
        let proxy = settings.upstream_proxy(env)?;
        secrets.extend(proxy.as_ref().and_then(|(url, _)| url.password()).map(SecretString::from));
        let extra_roots = settings.ca_file.as_ref().map(roots).transpose()?.unwrap_or_default();
        let dialler = Arc::new(Dialler::new(rules.clone(), proxy, extra_roots));
        let system = env("SSL_CERT_FILE").into_iter().chain(SYSTEM_BUNDLES.map(String::from));
        let system = system.map(PathBuf::from).find(|file| file.is_file());
        let ca_files = system.into_iter().chain(settings.ca_file.clone()).collect();
        Ok(Self { rules, dialler, secrets, ca_files })
    }

    /// Opens the proxy for one set-up, which may reach `allow_hosts`: `name` or `*.suffix`.
    pub fn open(&self, allow_hosts: &[String]) -> anyhow::Result<Arc<Proxy>> {
        let mut trusted = String::new();
        for file in &self.ca_files {
            trusted.extend(certificates(&String::from_utf8_lossy(&read(file)?)));
        }
        Proxy::new(self.clone(), allow_hosts, &trusted).map(Arc::new)
    }
}

fn read(file: &PathBuf) -> anyhow::Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read the certificates in {}", file.display()))
}

fn roots(file: &PathBuf) -> anyhow::Result<Vec<Certificate>> {
    let roots = Certificate::from_pem_bundle(&read(file)?).unwrap_or_default();
    ensure!(!roots.is_empty(), "egress.ca_file: {} holds no PEM certificate", file.display());
    Ok(roots)
}

/// Only the certificates of a PEM file, since it may contain a private key too.
fn certificates(pem: &str) -> impl Iterator<Item = String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    pem.split(BEGIN).skip(1).filter_map(|rest| Some(format!("{BEGIN}{}{END}\n", rest.split_once(END)?.0)))
}
