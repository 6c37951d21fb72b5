//! The operator's configuration, and what else every command starts from.

use std::io::Read;
use std::path::{Path, PathBuf};

use gantry_coordinator::policy::document;
use gantry_coordinator::repo::Objects;
use gantry_proto::Target;
use schemars::JsonSchema;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;

use crate::failure::{Exit, Result};
use crate::home::Home;
use crate::output::Format;

/// Past every limit on a file that Gantry reads, so that the limit's own message is the one shown.
const MAX_FILE_BYTES: u64 = 3 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
pub struct Global {
    /// With json, one document on standard output and progress on standard error
    #[arg(long, global = true, value_enum, default_value_t)]
    pub format: Format,
    /// The state folder [default: ~/.local/state/gantry]
    #[arg(long, global = true, env = "GANTRY_HOME", value_name = "DIR")]
    pub home: Option<PathBuf>,
    /// The operator's configuration [default: config.yaml in the state folder]
    #[arg(long, global = true, env = "GANTRY_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Coordinators to use, separated by commas; the token comes from GANTRY_TOKEN
    #[arg(long, global = true, env = "GANTRY_URL", value_delimiter = ',')]
    pub url: Vec<String>,
    /// The certificate of the authority behind the coordinators' own [default: the system's authorities]
    #[arg(long, global = true, env = "GANTRY_CA", value_name = "FILE")]
    pub ca: Option<PathBuf>,
    /// error, warn, info, debug or trace
    #[arg(long, global = true, env = "GANTRY_LOG", value_name = "LEVEL")]
    pub log: Option<LevelFilter>,
}

/// Gantry's configuration. A coordinator reads one section and a worker the other.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub coordinator: gantry_coordinator::Settings,
    pub worker: gantry_worker::Settings,
}

pub struct Context {
    pub config: Config,
    /// Whether `config` came from a file.
    pub is_configured: bool,
    pub home: Home,
    pub format: Format,
    /// The coordinators that were named, if any.
    pub targets: Vec<Target>,
}

impl Context {
    pub fn load(global: &Global, home: Home) -> Result<Self> {
        let usual = || document::find(&["config.yaml", "config.yml"], |name| home.path(name).exists());
        let file = match &global.config {
            Some(file) => Some(file.clone()),
            None => usual()
                .map_err(|both| Exit::Invalid.because(format!("in {}, {both}", home.path("").display())))?
                .map(|name| home.path(name)),
        };
        let config = match &file {
            Some(file) => document::read(&file.to_string_lossy(), &read(file)?)
                .map_err(|problems| Exit::Invalid.because(problems))?,
            None => Config::default(),
        };
        let token = std::env::var("GANTRY_TOKEN").ok().filter(|token| !token.is_empty());
        let authority = global.ca.as_deref().map(read_text).transpose()?;
        let target = |url: &String| Target {
            url: url.clone(),
            token: token.as_deref().map(|token| token.trim().into()),
            authority: authority.clone(),
        };
        Ok(Self {
            config,
            is_configured: file.is_some(),
            home,
            format: global.format,
            targets: global.url.iter().filter(|url| !url.is_empty()).map(target).collect(),
        })
    }
}

/// A file that the user named, or standard input for `-`.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().take(MAX_FILE_BYTES).read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)),
    };
    read.map(|_| bytes)
        .map_err(|error| Exit::Invalid.because(format!("cannot read {}: {error}", path.display())))
}

pub fn read_text(path: &Path) -> Result<String> {
    String::from_utf8(read(path)?)
        .map_err(|_| Exit::Invalid.because(format!("{} is not UTF-8; save it as UTF-8", path.display())))
}

/// The top of the repository that holds `path`.
pub fn repository_root(path: &Path) -> Result<PathBuf> {
    let objects = Objects::discover(path).map_err(|_| {
        Exit::Invalid.because(format!("{} is not a git repository; run this in one", path.display()))
    })?;
    Ok(objects.root().canonicalize()?)
}

/// `--repo` as a coordinator needs it: a path becomes its repository's top, and anything else passes as it is.
pub fn repository_name(given: Option<&str>) -> Result<String> {
    match given {
        None => repository_root(&std::env::current_dir()?)
            .map(|root| root.to_string_lossy().into_owned())
            .map_err(|failure| failure.exit.because(format!("{}, or name one with --repo", failure.message))),
        Some(name) if Path::new(name).exists() => {
            let root = repository_root(Path::new(name)).or_else(|_| Path::new(name).canonicalize())?;
            Ok(root.to_string_lossy().into_owned())
        }
        Some(name) if name.starts_with('.') => {
            Err(Exit::Invalid.because(format!("there is no repository at {name}; check --repo")))
        }
        Some(name) => Ok(name.to_owned()),
    }
}
