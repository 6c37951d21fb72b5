//! Where model calls go, and with which key.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use gantry_proto::v1::Provider;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::Url;

use super::upstream::Upstream;

/// The model providers. One is offered to jobs when it has a key or a base URL.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Providers {
    /// Anthropic Messages. Defaults to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`.
    pub anthropic: ProviderSettings,
    /// OpenAI Responses and Chat Completions. Defaults to `OPENAI_BASE_URL` and `OPENAI_API_KEY`.
    pub openai: ProviderSettings,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderSettings {
    /// As the provider's own SDKs take it: without `/v1` for Anthropic, with it for OpenAI.
    pub base_url: Option<String>,
    /// A file that holds the key.
    pub key_file: Option<PathBuf>,
    /// The environment variable that holds the key.
    pub key_env: Option<String>,
}

/// Looks up a variable of the worker's environment.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The worker's real environment. An empty variable counts as unset.
pub fn process_env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Reads a secret from the file or the variable that a setting names.
pub(crate) fn read_secret(
    file: Option<&PathBuf>,
    variable: Option<&str>,
    env: Env,
) -> anyhow::Result<Option<SecretString>> {
    let text = match (file, variable) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => bail!("both a file and a variable are named: keep one"),
        (Some(file), None) => {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?
        }
        (None, Some(name)) => {
            env(name).with_context(|| format!("{name} is not set: export it for the worker"))?
        }
    };
    let secret = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !secret.is_empty() && !secret.contains(char::is_control),
        "the secret is empty or has several lines: give the value alone"
    );
    Ok(Some(secret.into()))
}

/// Parses the address of a server that the operator names.
pub(crate) fn http_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.context("the address must be a URL that starts with http:// or https://")
}

/// What a provider's own tools call things.
pub(crate) struct Names {
    pub setting: &'static str,
    pub key_env: &'static str,
    pub url_env: &'static str,
    default_url: &'static str,
}

impl Names {
    pub fn of(provider: Provider) -> Self {
        match provider {
            Provider::Openai => Self {
                setting: "openai",
                key_env: "OPENAI_API_KEY",
                url_env: "OPENAI_BASE_URL",
                default_url: "https://api.openai.com/v1",
            },
            Provider::Anthropic | Provider::Unspecified => Self {
                setting: "anthropic",
                key_env: "ANTHROPIC_API_KEY",
                url_env: "ANTHROPIC_BASE_URL",
                default_url: "https://api.anthropic.com",
            },
        }
    }
}

impl Providers {
    pub(super) fn resolve(&self, env: Env) -> anyhow::Result<Vec<Upstream>> {
        [(Provider::Anthropic, &self.anthropic), (Provider::Openai, &self.openai)]
            .into_iter()
            .filter_map(|(provider, settings)| {
                let context = || format!("provider {}", Names::of(provider).setting);
                settings.resolve(provider, env).with_context(context).transpose()
            })
            .collect()
    }
}

impl ProviderSettings {
    fn resolve(&self, provider: Provider, env: Env) -> anyhow::Result<Option<Upstream>> {
        let names = Names::of(provider);
        let key = read_secret(self.key_file.as_ref(), self.key_env.as_deref(), env)?
            .or_else(|| env(names.key_env).map(|key| key.trim().into()));
        ensure!(
            key.iter().all(|key: &SecretString| key.expose_secret().bytes().all(|b| b.is_ascii_graphic())),
            "the key holds a space or a character that no key has: copy it again"
        );
        let base_url = self.base_url.clone().or_else(|| env(names.url_env));
        if key.is_none() && base_url.is_none() {
            return Ok(None);
        }
        let base_url = http_url(base_url.as_deref().unwrap_or(names.default_url))
            .with_context(|| format!("base_url or {}", names.url_env))?;
        Ok(Some(Upstream::new(provider, base_url, key)))
    }
}
