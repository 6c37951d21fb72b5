//! The `coordinator:` section of the operator's configuration.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::forge::{ForgeConfig, Forges, MergeMethod, Secret};
use crate::policy::{self, Period};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A TCP address to serve on, besides the private socket in the state folder.
    pub listen: Option<SocketAddr>,
    /// The token that callers on TCP must send. `GANTRY_TOKEN` by default.
    pub token: Option<Secret>,
    pub redis: Redis,
    /// The folder for diffs, conversations and output. `blobs` in the state folder by default.
    pub blobs: Option<PathBuf>,
    pub forges: Vec<ForgeConfig>,
    /// What no harness or lane can exceed.
    pub ceiling: policy::Ceiling,
    /// A default image, set-up and lanes, by repository pattern.
    pub repositories: Vec<policy::RepositoryDefaults>,
    /// By model name, or by a prefix that ends in `*`. A model with no price has an unknown cost.
    pub prices: BTreeMap<String, Price>,
    /// Starts the names of Gantry's branches and labels.
    pub prefix: String,
    /// New work waits while a repository has this many open or in-flight proposals.
    pub max_open_proposals: u32,
    /// How the merge train merges.
    pub merge_method: MergeMethod,
    /// How often each enrolled repository, and each unfinished CI run, is looked at.
    pub poll_interval: Period,
    /// How long a silent worker keeps its jobs. Workers renew three times in this span.
    pub lease: Period,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: None,
            token: None,
            redis: Redis::default(),
            blobs: None,
            forges: Vec::new(),
            ceiling: policy::Ceiling::default(),
            repositories: Vec::new(),
            prices: BTreeMap::new(),
            prefix: "gantry".into(),
            max_open_proposals: 15,
            merge_method: MergeMethod::default(),
            poll_interval: Period::from_secs(30),
            lease: Period::from_secs(60),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Redis {
    /// `redis://host:6379` or `unix:///path`. Without one, `gantry up` starts a private server.
    pub url: Option<String>,
}

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// The price of input by default.
    pub cache_read: Option<f64>,
    /// The price of input by default.
    pub cache_write: Option<f64>,
}

impl Settings {
    pub(crate) fn open_forges(&self) -> anyhow::Result<Forges> {
        if self.forges.is_empty() { Forges::from_env() } else { Forges::new(&self.forges) }
    }

    /// What a worker in the same process must keep out of containers and output.
    pub fn secrets(&self) -> Vec<secrecy::SecretString> {
        let usual =
            ["GANTRY_TOKEN", "GITHUB_TOKEN", "GITEA_TOKEN"].map(|name| Secret::Env { env: name.into() });
        let of_forges = self.forges.iter().flat_map(|forge| [&forge.token, &forge.webhook_secret]).flatten();
        usual.iter().chain(&self.token).chain(of_forges).filter_map(|secret| secret.read().ok()).collect()
    }

    /// Every mistake that the types do not rule out.
    pub fn mistakes(&self) -> Vec<String> {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        let mut mistakes = Vec::new();
        if !self.prefix.starts_with(|c: char| c.is_ascii_alphanumeric()) || !self.prefix.chars().all(is_word)
        {
            mistakes
                .push("`coordinator.prefix` must be letters, digits, `-` and `_`, such as `gantry`".into());
        }
        for (name, is_zero) in [
            ("lease", self.lease.0.is_zero()),
            ("poll_interval", self.poll_interval.0.is_zero()),
            ("max_open_proposals", self.max_open_proposals == 0),
        ] {
            mistakes.extend(is_zero.then(|| format!("`coordinator.{name}` must be above zero")));
        }
        for (model, price) in &self.prices {
            let rates = [Some(price.input), Some(price.output), price.cache_read, price.cache_write];
            if !rates.into_iter().flatten().all(|rate| rate.is_finite() && rate >= 0.0) {
                mistakes.push(format!(
                    "the prices of `{model}` must be dollars for a million tokens, zero or more"
                ));
            }
        }
        mistakes
    }
}
