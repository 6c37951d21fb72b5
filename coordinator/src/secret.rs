//! A secret that the configuration names and does not hold.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use schemars::JsonSchema;
use secrecy::SecretString;
use serde::Deserialize;

/// Where a secret is kept: `{ file: PATH }` or `{ env: NAME }`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a secret is given as `{ file: PATH }` or `{ env: NAME }`"
)]
pub enum Secret {
    File { file: PathBuf },
    Env { env: String },
}

impl Secret {
    pub(crate) fn read(&self) -> anyhow::Result<SecretString> {
        let (text, place) = match self {
            Self::File { file } => {
                (std::fs::read_to_string(file).map_err(anyhow::Error::from), file.display().to_string())
            }
            Self::Env { env } => (std::env::var(env).ok().context("it is not set"), format!("${env}")),
        };
        let text = text.with_context(|| format!("cannot read the secret in {place}"))?;
        let secret = text.trim_start_matches('\u{feff}').trim();
        ensure!(!secret.is_empty(), "{place} is empty; put the secret there");
        Ok(secret.into())
    }
}
