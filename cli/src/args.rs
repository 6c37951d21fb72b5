//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use tokio::time::Instant;
use tracing::level_filters::LevelFilter;

#[derive(Parser)]
#[command(version, about = "A ticket goes in, and a checked draft pull request comes out.")]
#[command(after_help = "Example:\n  gantry run --title 'Fix the date parser' --check 'make test'")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args)]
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

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Submit one ticket and follow it
    #[command(
        after_help = "Examples:\n  gantry run acme/shop#42 --lane fix\n  gantry run --title 'Fix the date parser' --check 'make test'\n\n\
        Exits 0 proposed, 1 escalated, 2 usage, 20 a service is unreachable, 30 invalid configuration,\n31 timed out, 33 start refused."
    )]
    Run(Box<Run>),
    /// Run a coordinator, a worker and a private Redis in the foreground
    #[command(after_help = "Example:\n  ANTHROPIC_API_KEY=... gantry up")]
    Up(Listen),
    /// Run a coordinator of a fleet
    #[command(
        after_help = "Example:\n  gantry coordinator --redis redis://127.0.0.1:6379 --listen 127.0.0.1:7420"
    )]
    Coordinator(Listen),
    /// Run a worker of a fleet
    #[command(after_help = "Example:\n  gantry worker --url https://gantry.example.com:7420")]
    Worker(Worker),
    /// List, inspect and steer items
    #[command(subcommand, after_help = "Example:\n  gantry items ls --state escalated")]
    Items(Items),
    /// Judge a change with the gate alone, offline
    #[command(
        after_help = "Example:\n  gantry gate --base origin/main --head HEAD --lane fix\n\nExits 0 pass, 1 refused or held, 2 could not run."
    )]
    Gate(Gate),
    /// Check, explain and pause lanes
    #[command(subcommand, after_help = "Example:\n  gantry lanes check")]
    Lanes(Lanes),
    /// Land green proposals with the merge train
    #[command(subcommand, after_help = "Example:\n  gantry land plan acme/shop")]
    Land(crate::land::Land),
    /// Measure a lane on work that people have already done
    #[command(subcommand, after_help = "Example:\n  gantry shadow run --repo acme/shop --lane fix")]
    Shadow(crate::shadow::Shadow),
    /// Report yield, cost and failures
    #[command(after_help = "Example:\n  gantry stats")]
    Stats(crate::stats::Stats),
    /// List, invite, drain and revoke workers
    #[command(subcommand, after_help = "Example:\n  gantry workers ls")]
    Workers(crate::workers::Workers),
    /// List and resume the model accounts that a limit or an outage has paused
    #[command(subcommand, after_help = "Example:\n  gantry providers ls")]
    Providers(crate::providers::Providers),
    /// Make, list and revoke operators' tokens
    #[command(subcommand, after_help = "Example:\n  gantry tokens create ci --role submit --repo 'acme/*'")]
    Tokens(crate::tokens::Tokens),
    /// Make a certificate for the coordinators, and an authority unless the folder has one
    #[command(after_help = "Example:\n  gantry certs --dir /etc/gantry/tls gantry.example.com 10.0.0.5")]
    Certs(crate::certs::Certs),
    /// Write a lanes file for the Go, Rust, Python or Node repository that you are in
    #[command(after_help = "Example:\n  gantry init && git add .agents && git commit -m 'Add lanes'")]
    Init,
    /// Check Docker, Redis, images, keys, forge access and lanes
    #[command(after_help = "Example:\n  gantry doctor")]
    Doctor,
    /// Build the default image, gantry/agent
    #[command(after_help = "Example:\n  gantry image")]
    Image,
    /// Print a JSON Schema
    #[command(after_help = "Example:\n  gantry schema lanes > lanes.schema.json")]
    Schema { of: Schema },
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  gantry completions bash > ~/.local/share/bash-completion/completions/gantry"
    )]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn serves(&self) -> bool {
        matches!(self, Self::Up(_) | Self::Coordinator(_) | Self::Worker(_))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Schema {
    Lanes,
    Plugin,
    Config,
}

#[derive(Args)]
pub struct Listen {
    /// Also serve on this TCP address, to callers that send the token
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// The Redis to keep state in
    #[arg(long, env = "GANTRY_REDIS_URL", value_name = "URL", hide_env_values = true)]
    pub redis: Option<String>,
}

#[derive(Args)]
pub struct Worker {
    /// How many jobs run at once
    #[arg(long)]
    pub slots: Option<std::num::NonZero<u32>>,
    /// A name that lanes can require of a worker
    #[arg(long = "label", value_name = "LABEL")]
    pub labels: Vec<String>,
    /// A file with a token from `gantry workers invite`, or - for standard input [default: $GANTRY_JOIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    pub join: Option<PathBuf>,
}

#[derive(Args)]
pub struct Run {
    /// An issue or pull request on a configured forge
    #[arg(value_name = "OWNER/REPO#N", value_parser = forge_ticket, required_unless_present = "title")]
    #[arg(conflicts_with_all = ["repo", "title", "body_file", "labels"])]
    pub ticket: Option<(String, u64)>,
    /// The lane; needed when there are several
    #[arg(long)]
    pub lane: Option<String>,
    /// The repository [default: the one that you are in]
    #[arg(long, value_name = "PATH_OR_URL")]
    pub repo: Option<String>,
    /// The ticket's title
    #[arg(long, allow_hyphen_values = true)]
    pub title: Option<String>,
    /// The ticket's text, or - for standard input
    #[arg(long, value_name = "FILE")]
    pub body_file: Option<PathBuf>,
    /// A label on the ticket
    #[arg(long = "label", value_name = "LABEL")]
    pub labels: Vec<String>,
    /// An acceptance criterion, in place of the ticket's checklist
    #[arg(long = "criterion", value_name = "TEXT")]
    pub criteria: Vec<String>,
    /// A lanes file to use in place of the repository's
    #[arg(long, value_name = "FILE")]
    pub lanes: Option<PathBuf>,
    /// With no lanes file: a command that the change must pass
    #[arg(long = "check", value_name = "COMMAND", conflicts_with_all = ["lanes", "lane"])]
    pub checks: Vec<String>,
    /// With --check: the agent
    #[arg(long, value_enum, requires = "checks")]
    pub agent: Option<Agent>,
    /// Repeating a command with the same key returns the first one's item
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// Submit, and do not follow
    #[arg(long, conflicts_with_all = ["until", "timeout"])]
    pub detach: bool,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Agent {
    Claude,
    Codex,
}

fn forge_ticket(text: &str) -> Result<(String, u64), &'static str> {
    let parts = text
        .rsplit_once('#')
        .and_then(|(repository, number)| Some((repository.to_owned(), number.parse().ok()?)));
    parts.ok_or("write it as OWNER/REPO#NUMBER, or give --title")
}

#[derive(Args, Clone, Copy, Default)]
#[group(skip)]
pub struct Wait {
    /// How far to follow the item
    #[arg(long, value_enum, default_value_t)]
    pub until: Until,
    /// Give up after this long in all, such as 30m
    #[arg(long = "timeout", id = "timeout", value_name = "DURATION", value_parser = from_now)]
    pub deadline: Option<Instant>,
}

fn from_now(text: &str) -> Result<Instant, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    Instant::now().checked_add(duration).ok_or_else(|| "it is too long; leave it out to wait for ever".into())
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Until {
    #[default]
    Proposed,
    Green,
    Done,
}

#[derive(Subcommand)]
pub enum Items {
    /// List items, newest first
    #[command(after_help = "Example:\n  gantry items ls --state escalated --state quarantined")]
    Ls {
        /// Only items in this state
        #[arg(long = "state", value_name = "STATE", value_parser = crate::output::parse_state)]
        states: Vec<gantry_proto::v1::State>,
        /// The most items to list
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
    /// Show an item, and what it is waiting for
    #[command(after_help = "Example:\n  gantry items show ID --format json")]
    Show { id: String },
    /// Print an item's log
    #[command(after_help = "Example:\n  gantry items log ID --trajectory > trajectory.jsonl")]
    Log {
        id: String,
        /// Keep printing, with a running turn's progress, until the item stops
        #[arg(long)]
        follow: bool,
        /// As JSON lines, with everything that each job printed
        #[arg(long, conflicts_with = "follow")]
        trajectory: bool,
    },
    /// Print an item's latest change, even a refused one
    #[command(after_help = "Example:\n  gantry items diff ID | git apply")]
    Diff { id: String },
    /// Follow an item, and exit as `gantry run` would
    #[command(after_help = "Example:\n  gantry items wait ID --until green --timeout 1h")]
    Wait {
        id: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Stop an item for good
    #[command(after_help = "Example:\n  gantry items cancel ID")]
    Cancel { id: String },
    /// Start an escalated item afresh, with new budgets
    #[command(after_help = "Example:\n  gantry items retry ID")]
    Retry { id: String },
    /// Let an escalated item's agent go on from where it stopped, with new budgets
    #[command(after_help = "Example:\n  gantry items resume ID --guidance 'Keep the old flag working'")]
    Resume {
        id: String,
        /// What to tell the agent
        #[arg(long, default_value = "", hide_default_value = true)]
        guidance: String,
    },
    /// Propose a change that waits for approval
    #[command(after_help = "Example:\n  gantry items diff ID && gantry items approve ID")]
    Approve {
        /// With @TREE, only if the change is still that tree
        #[arg(value_name = "ID[@TREE]")]
        id: String,
    },
}

#[derive(Args)]
pub struct Gate {
    /// The repository
    #[arg(long, default_value = ".", value_name = "PATH")]
    pub repo: PathBuf,
    /// The revision that gives the policy; the change is measured from the merge base with it
    #[arg(long, value_name = "REV")]
    pub base: String,
    /// The revision to judge
    #[arg(long, value_name = "REV")]
    pub head: String,
    /// A lanes file to use in place of the base's
    #[arg(long, value_name = "FILE")]
    pub lanes: Option<PathBuf>,
    /// The lane; needed when there are several
    #[arg(long)]
    pub lane: Option<String>,
}

#[derive(Subcommand)]
pub enum Lanes {
    /// Report every mistake, and every key that has no effect
    #[command(
        after_help = "Example:\n  gantry lanes check .agents/factory/lanes.yaml\n\nExits 0, or 30 if there is a mistake."
    )]
    Check(LanesSource),
    /// Print what each lane resolves to, and where each value came from
    #[command(after_help = "Example:\n  gantry lanes show --lane fix --label pkg:parser")]
    Show {
        #[command(flatten)]
        source: LanesSource,
        /// Only this lane
        #[arg(long)]
        lane: Option<String>,
        /// Fills {label.x} placeholders
        #[arg(long = "label", value_name = "LABEL")]
        labels: Vec<String>,
    },
    /// Keep a lane from starting new work
    #[command(after_help = "Example:\n  gantry lanes pause fix --repo acme/shop")]
    Pause(LaneIn),
    /// Let a paused lane start work again
    #[command(after_help = "Example:\n  gantry lanes resume fix --repo acme/shop")]
    Resume(LaneIn),
    /// Trust the commit that a harness's tag has moved to
    #[command(after_help = "Example:\n  gantry lanes accept https://github.com/acme/harness@v1 COMMIT")]
    Accept { pin: String, commit: String },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct LanesSource {
    /// A lanes file, read offline [default: that of the repository you are in]
    pub file: Option<PathBuf>,
    /// Read a repository's default branch instead, with its pinned harnesses
    #[arg(long, value_name = "NAME_PATH_OR_URL")]
    pub repo: Option<String>,
    /// The same for every enrolled repository
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct LaneIn {
    pub lane: String,
    /// The repository [default: the one that you are in]
    #[arg(long, value_name = "NAME_PATH_OR_URL")]
    pub repo: Option<String>,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_is_well_formed_and_has_an_example_and_help_for_each_option() {
        let mut commands: Vec<_> = vec![super::Cli::command()];
        while let Some(command) = commands.pop() {
            assert!(
                command.get_after_help().is_some_and(|help| help.to_string().contains("gantry ")),
                "{command}"
            );
            for option in command.get_opts() {
                assert!(option.get_help().is_some(), "{command} --{}", option.get_id());
            }
            commands.extend(command.get_subcommands().cloned());
        }
        super::Cli::command().debug_assert();
    }
}
