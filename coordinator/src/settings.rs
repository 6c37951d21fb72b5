//! The `coordinator:` section of the operator's configuration.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::NonZero;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::forge::{ForgeConfig, Forges, MergeMethod};
use crate::policy::{self, Period};
use crate::secret::Secret;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A TCP address to serve on, besides the private socket in the state folder.
    pub listen: Option<SocketAddr>,
    /// Needed unless `listen` is a loopback address. `gantry certs` makes the files.
    pub tls: Option<Tls>,
    /// The token named `admin`, which makes the others. `GANTRY_TOKEN` by default.
    pub token: Option<Secret>,
    pub redis: Redis,
    /// The folder for diffs, conversations and output. `blobs` in the state folder by default.
    pub blobs: Option<PathBuf>,
    /// A bucket to use in place of that folder.
    pub s3: Option<S3>,
    pub limits: Limits,
    pub forges: Vec<ForgeConfig>,
    /// What no harness or lane can exceed.
    pub ceiling: policy::Ceiling,
    /// A default image, set-up and lanes, and what else may be read, by repository pattern.
    pub repositories: Vec<policy::RepositoryDefaults>,
    /// By model name, or by a prefix that ends in `*`. They go before the table that workers ship.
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
            tls: None,
            token: None,
            redis: Redis::default(),
            blobs: None,
            s3: None,
            limits: Limits::default(),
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
    /// `redis://host:6379`, `rediss://host:6379` for TLS, or `unix:///path`. With neither this nor `sentinel`,
    /// `gantry up` starts a private server.
    pub url: Option<String>,
    pub sentinel: Option<Sentinel>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    /// The PEM certificate of the authority behind Redis's certificates. The system's by default.
    pub ca: Option<PathBuf>,
    /// How many replicas must have a write before it is acknowledged or acted on. 1 with `sentinel`, else 0.
    pub replicas: Option<u32>,
}

impl Redis {
    pub fn is_named(&self) -> bool {
        self.url.is_some() || self.sentinel.is_some()
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Sentinel {
    /// The Sentinels' name for the primary.
    pub name: String,
    /// Such as `redis://host:26379`. With `rediss://`, the primary is reached over TLS too.
    pub urls: Vec<String>,
    /// The Sentinels' own password.
    pub password: Option<Secret>,
}

/// PEM files.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// With any intermediate certificates after it.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The certificate of a private authority, which join tokens then carry to new workers.
    pub ca: Option<PathBuf>,
}

/// What is left out comes from the usual `AWS_*` variables, or from the machine's role.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct S3 {
    pub bucket: String,
    /// Starts every key.
    #[serde(default)]
    pub prefix: String,
    pub region: Option<String>,
    /// The address of a server other than Amazon's.
    pub endpoint: Option<String>,
    pub access_key_id: Option<Secret>,
    pub secret_access_key: Option<Secret>,
}

/// Past these, callers get RESOURCE_EXHAUSTED.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "CallerLimits")]
pub struct Limits {
    /// Items that are waiting to start, in the whole deployment. 1,000,000 by default.
    pub queue: NonZero<u32>,
    /// For each operator token, on each coordinator. 50,000 by default.
    pub calls_per_second: NonZero<u32>,
    /// Open `Watch` calls on each coordinator. 10,000 by default.
    pub watchers: NonZero<u32>,
}

impl Default for Limits {
    fn default() -> Self {
        let [queue, calls_per_second, watchers] =
            [1_000_000, 50_000, 10_000].map(|most| NonZero::new(most).unwrap_or(NonZero::<u32>::MIN));
        Self { queue, calls_per_second, watchers }
    }
}

/// US dollars for a million tokens.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    /// By default it stands to `input` as in the shipped table, or else equals it.
    pub cache_read: Option<f64>,
    /// By default it stands to `input` as in the shipped table, or else equals it.
    pub cache_write: Option<f64>,
}

impl Settings {
    pub(crate) fn open_forges(&self) -> anyhow::Result<Forges> {
        if self.forges.is_empty() { Forges::from_env() } else { Forges::new(&self.forges) }
    }

    /// What a worker in the same process must keep out of containers and output.
    pub fn secrets(&self) -> Vec<secrecy::SecretString> {
        let usual =
            ["GANTRY_TOKEN", "GANTRY_JOIN_TOKEN", "GITHUB_TOKEN", "GITEA_TOKEN", "AWS_SECRET_ACCESS_KEY"]
                .map(|name| Secret::Env { env: name.into() });
        let named = (self.forges.iter().flat_map(|forge| [&forge.token, &forge.webhook_secret]))
            .chain([&self.token, &self.redis.password])
            .chain(self.redis.sentinel.iter().map(|sentinel| &sentinel.password))
            .chain(self.s3.iter().map(|s3| &s3.secret_access_key));
        usual.iter().chain(named.flatten()).filter_map(|secret| secret.read().ok()).collect()
    }

    /// Every mistake that the types do not rule out.
    pub fn mistakes(&self) -> Vec<String> {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        let mut mistakes = Vec::new();
        let mut mistake = |message: &str| mistakes.push(message.to_owned());
        let starts_well = self.prefix.starts_with(|c: char| c.is_ascii_alphanumeric());
        if !starts_well || !self.prefix.chars().all(is_word) {
            mistake("`coordinator.prefix` must be letters, digits, `-` and `_`, such as `gantry`");
        }
        let exposed = self.listen.filter(|address| !address.ip().is_loopback());
        if let (Some(address), None) = (exposed, &self.tls) {
            let fix = "it needs `coordinator.tls`; `gantry certs` makes the files";
            mistake(&format!("{address} is not a loopback address, so {fix}"));
        }
        if self.blobs.is_some() && self.s3.is_some() {
            mistake("`coordinator.blobs` and `coordinator.s3` both say where blobs go; remove one");
        }
        for (name, is_zero) in [
            ("lease", self.lease.0.is_zero()),
            ("poll_interval", self.poll_interval.0.is_zero()),
            ("max_open_proposals", self.max_open_proposals == 0),
        ] {
            mistakes.extend(is_zero.then(|| format!("`coordinator.{name}` must be above zero")));
        }
        let is_sound = |price: &Price| {
            let rates = [Some(price.input), Some(price.output), price.cache_read, price.cache_write];
            rates.into_iter().flatten().all(|rate| rate.is_finite() && rate >= 0.0)
        };
        for (model, _) in self.prices.iter().filter(|(_, price)| !is_sound(price)) {
            mistakes
                .push(format!("the prices of `{model}` must be dollars for a million tokens, zero or more"));
        }
        mistakes
    }
}
