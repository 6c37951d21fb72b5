//! One entry of `forges:` in the operator's configuration.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::secret::Secret;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForgeConfig {
    pub kind: Kind,
    /// The address that people open, such as `https://github.com`.
    pub url: String,
    /// The root of the REST API, when it is not in the usual place for `url`.
    pub api_url: Option<String>,
    /// Give this or `app`.
    pub token: Option<Secret>,
    /// A GitHub App, whose tokens are narrowed to one repository each.
    pub app: Option<AppConfig>,
    /// Without it, webhooks are refused and polling does the waking.
    pub webhook_secret: Option<Secret>,
    /// The repositories that are served, as `owner/name`.
    #[serde(default)]
    pub repositories: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    GitHub,
    Gitea,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AppConfig {
    pub id: u64,
    /// The PEM file that GitHub generated for the App.
    pub private_key_file: PathBuf,
}

impl ForgeConfig {
    /// The web address and the root of the API.
    pub(super) fn addresses(&self, usual_api: fn(&Url) -> String) -> anyhow::Result<(Url, Url)> {
        let url = address(&self.url).context("`url` is not usable")?;
        let api = self.api_url.clone().unwrap_or_else(|| usual_api(&url));
        Ok((url, address(&api).context("`api_url` is not usable")?))
    }
}

fn address(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("it must be an address that starts with https:// or http://")?;
    ensure!(url.username().is_empty() && url.password().is_none(), "move its credential to `token`");
    ensure!(url.query().is_none() && url.fragment().is_none(), "remove the part after `?` or `#`");
    Ok(url)
}
