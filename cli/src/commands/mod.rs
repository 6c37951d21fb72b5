//! The command line, and one module for each command. No command imports another, and only `main` imports these.

mod certs;
mod doctor;
mod gate;
mod items;
mod land;
mod lanes;
mod providers;
mod run;
mod serve;
mod setup;
mod shadow;
mod stats;
mod tokens;
mod workers;

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{Context, Global};
use crate::failure::{Exit, Result};
use crate::home::Home;
use crate::output;
use crate::telemetry::Telemetry;

#[derive(Parser)]
#[command(version, about = "A ticket goes in, and a checked draft pull request comes out.")]
#[command(after_help = "Example:\n  gantry run --title 'Fix the date parser' --check 'make test'")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Subcommand)]
pub enum Command {
    /// Submit one ticket and follow it
    #[command(
        after_help = "Examples:\n  gantry run acme/shop#42 --lane fix\n  gantry run --title 'Fix the date parser' --check 'make test'\n\n\
        Exits 0 proposed, 1 escalated, 2 usage, 20 a service is unreachable, 30 invalid configuration,\n31 timed out, 33 start refused."
    )]
    Run(Box<run::RunArgs>),
    /// Run a coordinator, a worker and a private Redis in the foreground
    #[command(after_help = "Example:\n  ANTHROPIC_API_KEY=... gantry up")]
    Up(serve::Listen),
    /// Run a coordinator of a fleet
    #[command(
        after_help = "Example:\n  gantry coordinator --redis redis://127.0.0.1:6379 --listen 127.0.0.1:7420"
    )]
    Coordinator(serve::Listen),
    /// Run a worker of a fleet
    #[command(after_help = "Example:\n  gantry worker --url https://gantry.example.com:7420")]
    Worker(serve::WorkerArgs),
    /// List, inspect and steer items
    #[command(subcommand, after_help = "Example:\n  gantry items ls --state escalated")]
    Items(items::Items),
    /// Judge a change with the gate alone, offline
    #[command(
        after_help = "Example:\n  gantry gate --base origin/main --head HEAD --lane fix\n\nExits 0 pass, 1 refused or held, 2 could not run."
    )]
    Gate(gate::Gate),
    /// Check, explain and pause lanes
    #[command(subcommand, after_help = "Example:\n  gantry lanes check")]
    Lanes(lanes::Lanes),
    /// Land green proposals with the merge train
    #[command(subcommand, after_help = "Example:\n  gantry land plan acme/shop")]
    Land(land::Land),
    /// Measure a lane on work that people have already done
    #[command(subcommand, after_help = "Example:\n  gantry shadow run --repo acme/shop --lane fix")]
    Shadow(shadow::Shadow),
    /// Report yield, cost and failures
    #[command(after_help = "Example:\n  gantry stats")]
    Stats(stats::Stats),
    /// List, invite, drain and revoke workers
    #[command(subcommand, after_help = "Example:\n  gantry workers ls")]
    Workers(workers::Workers),
    /// List and resume the model accounts that a limit or an outage has paused
    #[command(subcommand, after_help = "Example:\n  gantry providers ls")]
    Providers(providers::Providers),
    /// Make, list and revoke operators' tokens
    #[command(subcommand, after_help = "Example:\n  gantry tokens create ci --role submit --repo 'acme/*'")]
    Tokens(tokens::Tokens),
    /// Make a certificate for the coordinators, and an authority unless the folder has one
    #[command(after_help = "Example:\n  gantry certs --dir /etc/gantry/tls gantry.example.com 10.0.0.5")]
    Certs(certs::Certs),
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
    Schema { of: setup::Schema },
    /// Print a shell's completion script
    #[command(
        after_help = "Example:\n  gantry completions bash > ~/.local/share/bash-completion/completions/gantry"
    )]
    Completions { shell: clap_complete::Shell },
}

/// A `home` that could not be found fails only the commands that need one.
pub async fn execute(cli: Cli, home: &Result<Home>) -> Result<Exit> {
    let _telemetry = Telemetry::start()?;
    let context = || Context::load(&cli.global, home.clone()?);
    match cli.command {
        Command::Up(listen) => serve::up(context()?, listen).await,
        Command::Coordinator(listen) => serve::coordinator(context()?, listen).await,
        Command::Worker(worker) => serve::worker(context()?, worker).await,
        Command::Run(run) => run::execute(context()?, *run).await,
        Command::Items(command) => items::execute(context()?, command).await,
        Command::Gate(gate) => gate::execute(&context()?, &gate),
        Command::Lanes(command) => lanes::execute(context()?, command).await,
        Command::Land(command) => land::execute(context()?, command).await,
        Command::Shadow(command) => shadow::execute(context()?, command).await,
        Command::Stats(arguments) => stats::execute(context()?, arguments).await,
        Command::Tokens(command) => tokens::execute(context()?, command).await,
        Command::Workers(command) => workers::execute(context()?, command).await,
        Command::Providers(command) => providers::execute(context()?, command).await,
        Command::Certs(certs) => certs::execute(&certs),
        Command::Doctor => doctor::execute(context()?).await,
        Command::Init => setup::init(),
        Command::Image => setup::image(),
        Command::Schema { of } => setup::schema(of),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gantry", &mut script);
            output::raw(&script);
            Ok(Exit::Success)
        }
    }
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
