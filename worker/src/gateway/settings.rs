//! Where model calls go, and with which key.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use super::{Dialect, credential::Credential, upstream::Upstream};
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

impl Providers {
    /// `None` when the operator has given neither a key nor an address for the dialect.
    pub(super) fn upstream(&self, dialect: Dialect, env: Env) -> anyhow::Result<Option<Upstream>> {
        let (settings, default_url, credential): (_, _, fn(_) -> _) = match dialect {
            Dialect::Anthropic => (&self.anthropic, "https://api.anthropic.com", Credential::ApiKey),
            Dialect::Openai => (&self.openai, "https://api.openai.com/v1", Credential::Bearer),
        };
        let key = read_secret(settings.key_file.as_deref(), settings.key_env.as_deref(), env)?
            .or_else(|| env(&dialect.variable("API_KEY")).map(|key| key.trim().into()));
        ensure!(
            key.iter().all(|key: &SecretString| key.expose_secret().bytes().all(|b| b.is_ascii_graphic())),
            "the key holds a space or a character that no key has: copy it again"
        );
        let base_url = settings.base_url.clone().or_else(|| env(&dialect.variable("BASE_URL")));
        if key.is_none() && base_url.is_none() {
            return Ok(None);
        }
        let base_url = http_url(base_url.as_deref().unwrap_or(default_url))
            .with_context(|| format!("base_url or {}", dialect.variable("BASE_URL")))?;
        Ok(Some(Upstream::new(dialect, base_url, key.map_or(Credential::None, credential))))
    }
}
