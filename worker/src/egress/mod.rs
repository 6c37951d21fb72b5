//! Set-up's HTTP proxy: the only way from a container to a package host.

mod authority;
mod dial;
mod proxy;
mod rules;
mod settings;
#[cfg(test)]
mod tests;

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::Context;
use dial::Dialler;
use proxy::Proxy;
use reqwest::Certificate;
use rules::Rules;
use secrecy::SecretString;
pub use settings::{Credential, Settings};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{values::Env, wire};

/// The container's loopback port that leads to the proxy.
pub const PORT: u16 = 29418;

const CA_BUNDLE: &str = "/gantry/run/ca.pem";
const APT_CONFIG: &str = "/gantry/run/apt.conf";

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
const CA_VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

/// Where Linux distributions keep their root certificates.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

/// Shared by all of a worker's set-ups. Cheap to clone.
#[derive(Clone)]
pub struct Egress {
    rules: Arc<Rules>,
    dialler: Arc<Dialler>,
    secrets: Vec<SecretString>,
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
        let extra_roots = match &settings.ca_file {
            None => Vec::new(),
            Some(file) => {
                Certificate::from_pem_bundle(&read(file)?)
                    .ok()
                    .filter(|roots| !roots.is_empty())
                    .with_context(|| format!("egress.ca_file: {} holds no PEM certificate", file.display()))?
            }
        };
        let system = env("SSL_CERT_FILE").into_iter().chain(SYSTEM_BUNDLES.map(String::from));
        let system = system.map(PathBuf::from).find(|file| file.is_file());
        let ca_files = system.into_iter().chain(settings.ca_file.clone()).collect();
        Ok(Self {
            dialler: Arc::new(Dialler::new(rules.clone(), proxy, extra_roots)),
            rules,
            secrets,
            ca_files,
        })
    }

    /// The credentials, to redact and to keep out of containers.
    pub fn secrets(&self) -> Vec<SecretString> {
        self.secrets.clone()
    }

    /// Opens the proxy for one set-up, which may reach `allow_hosts`: `name` or `*.suffix`.
    pub fn session(&self, allow_hosts: &[String]) -> anyhow::Result<Session> {
        let proxy = Proxy::new(self.clone(), allow_hosts)?;
        let mut ca_bundle = proxy.authority.pem();
        for file in &self.ca_files {
            ca_bundle.extend(certificates(&String::from_utf8_lossy(&read(file)?)));
        }
        Ok(Session { proxy: Arc::new(proxy), ca_bundle: ca_bundle.into() })
    }
}

fn read(file: &PathBuf) -> anyhow::Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read the certificates in {}", file.display()))
}

/// Only the certificates of a PEM file, since it may hold a private key too.
fn certificates(pem: &str) -> impl Iterator<Item = String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    pem.split(BEGIN).skip(1).filter_map(|rest| Some(format!("{BEGIN}{}{END}\n", rest.split_once(END)?.0)))
}

/// One set-up's use of the proxy. Cheap to clone.
#[derive(Clone)]
pub struct Session {
    proxy: Arc<Proxy>,
    ca_bundle: Arc<str>,
}

impl Session {
    /// Serves one connection from the container until it closes or becomes a tunnel, which then lives on
    /// until `io` ends. Spawn one task for each.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Ok(_connection) = self.proxy.connections.clone().try_acquire_owned() else { return };
        wire::serve(io, move |request| self.proxy.clone().answer(request)).await;
    }

    /// The variables that make package managers use the proxy. For set-up's commands only, not for the image.
    pub fn env(&self) -> Vec<(String, String)> {
        let address = format!("http://127.0.0.1:{PORT}");
        (PROXY_VARIABLES.map(|name| (name, address.as_str())).into_iter())
            .chain(["no_proxy", "NO_PROXY"].map(|name| (name, "localhost,127.0.0.1,::1")))
            .chain(CA_VARIABLES.map(|name| (name, CA_BUNDLE)))
            .chain([("APT_CONFIG", APT_CONFIG)])
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    /// Files to place before set-up runs, as absolute path and content. All are under `/gantry/run`.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        // apt would switch to a user of its own, which takes capabilities.
        let apt = format!("Acquire::https::CAInfo \"{CA_BUNDLE}\";\nAPT::Sandbox::User \"root\";\n");
        vec![(CA_BUNDLE.into(), self.ca_bundle.as_bytes().into()), (APT_CONFIG.into(), apt.into())]
    }

    /// The hosts that were refused, sorted.
    pub fn denied_hosts(&self) -> Vec<String> {
        self.proxy.denied().iter().cloned().collect()
    }
}
