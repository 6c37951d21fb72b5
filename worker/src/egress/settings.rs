//! The operator's settings for set-up's proxy.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use ipnet::IpNet;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use super::rules::Rules;
use crate::values::{Env, http_url, read_secret};

/// How set-up reaches package hosts from this worker.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Hosts (`name`, `*.suffix`), addresses and ranges (`10.1.0.0/16`) that may be private. A lane must
    /// still allow the host.
    pub private: Vec<String>,
    /// An `http://` proxy to go through. Defaults to `HTTPS_PROXY`; an empty string means none.
    pub proxy: Option<String>,
    /// Comma-separated hosts and ranges to reach without that proxy. Defaults to `NO_PROXY`.
    pub no_proxy: Option<String>,
    /// A PEM file of further certificate authorities to trust.
    pub ca_file: Option<PathBuf>,
    /// By host: the credential to add to GET and HEAD requests.
    pub credentials: BTreeMap<String, Credential>,
    /// By public host: the URL that answers in its place.
    pub mirrors: BTreeMap<String, String>,
}

/// Sent as `Basic` with a user name, and else as `Bearer`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Credential {
    pub username: Option<String>,
    /// A file that holds the token or password.
    pub token_file: Option<PathBuf>,
    /// The environment variable that holds the token or password.
    pub token_env: Option<String>,
}

impl Settings {
    /// Returns the rules, and every form in which their credentials travel.
    pub(super) fn rules(&self, env: Env) -> anyhow::Result<(Rules, Vec<SecretString>)> {
        let (mut rules, mut secrets) = (Rules::default(), Vec::new());
        for entry in &self.private {
            match entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
                Ok(range) => rules.private_ranges.push(range),
                Err(_) => {
                    host_name(entry.strip_prefix("*.").unwrap_or(entry)).context("egress.private")?;
                    rules.private_names.push(entry.to_ascii_lowercase());
                }
            }
        }
        for (host, url) in &self.mirrors {
            let context = || format!("the mirror of {host}");
            rules.mirrors.insert(host_name(host).with_context(context)?, mirror(url).with_context(context)?);
        }
        for (host, credential) in &self.credentials {
            let context = || format!("the credential for {host}");
            let header = credential.header(env, &mut secrets).with_context(context)?;
            rules.credentials.insert(host_name(host).with_context(context)?, header);
        }
        Ok((rules, secrets))
    }

    /// The upstream proxy, and the hosts that bypass it.
    pub(super) fn upstream_proxy(&self, env: Env) -> anyhow::Result<Option<(Url, String)>> {
        let setting = |own: &Option<String>, name: &str| {
            own.clone().or_else(|| env(name)).or_else(|| env(&name.to_lowercase())).unwrap_or_default()
        };
        let proxy = match setting(&self.proxy, "HTTPS_PROXY") {
            none if none.is_empty() => return Ok(None),
            url if url.contains("://") => url,
            address => format!("http://{address}"),
        };
        let proxy = http_url(&proxy).ok().filter(|url| url.scheme() == "http").context(
            "egress.proxy, which defaults to HTTPS_PROXY, must be an http:// URL, or \"\" for no proxy",
        )?;
        Ok(Some((proxy, format!("localhost,127.0.0.0/8,::1,{}", setting(&self.no_proxy, "NO_PROXY")))))
    }
}

impl Credential {
    fn header(&self, env: Env, secrets: &mut Vec<SecretString>) -> anyhow::Result<HeaderValue> {
        let token = read_secret(self.token_file.as_deref(), self.token_env.as_deref(), env)?
            .context("it needs token_file or token_env")?;
        let (scheme, sent) = match &self.username {
            Some(user) => {
                ("Basic", BASE64_STANDARD.encode(format!("{user}:{}", token.expose_secret())).into())
            }
            None => ("Bearer", token.clone()),
        };
        let mut header = HeaderValue::try_from(format!("{scheme} {}", sent.expose_secret()))?;
        header.set_sensitive(true);
        secrets.extend([token, sent]);
        Ok(header)
    }
}

fn host_name(text: &str) -> anyhow::Result<String> {
    ensure!(
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)),
        "{text:?} is not a host: write its name alone, with no scheme, port, path or wildcard"
    );
    Ok(text.to_ascii_lowercase())
}

fn mirror(text: &str) -> anyhow::Result<Url> {
    let url = http_url(&format!("{}/", text.trim().trim_end_matches('/')))?;
    ensure!(url.username().is_empty() && url.password().is_none(), "move its login to egress.credentials");
    Ok(url)
}
