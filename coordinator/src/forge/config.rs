//! One entry of `forges:` in the operator's configuration.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AppConfig {
    pub id: u64,
    /// The PEM file that GitHub generated for the App.
    pub private_key_file: PathBuf,
}
