//! Where model calls go, and with which key.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use gantry_proto::v1::Provider;
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::upstream::Upstream;
use crate::values::{Env, http_url, read_secret};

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
