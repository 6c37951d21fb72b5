//! The operator's settings for set-up's proxy.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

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
