//! The `gantry` command.

mod args;
mod certs;
mod client;
mod config;
mod doctor;
mod failure;
mod follow;
mod home;
mod items;
mod join;
mod land;
mod lanes;
mod output;
mod parts;
mod providers;
mod redis;
mod run;
mod serve;
mod setup;
mod shadow;
mod stats;
mod telemetry;
mod tokens;
mod workers;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tokio::runtime::{Builder, Runtime};
use tracing::level_filters::LevelFilter;

use args::{Cli, Command};
use config::Context;
use failure::{Exit, Result};

/// The system's allocator took a fifth of a busy coordinator's time. This one serves libgit2 too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if cli.command.serves() { LevelFilter::INFO } else { LevelFilter::WARN };
    tracing_subscriber::fmt()
        .with_max_level(cli.global.log.unwrap_or(level))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    let is_gate = matches!(cli.command, Command::Gate(_));
    let home = home::Home::new(cli.global.home.as_deref());
    let result = runtime(&cli.command).map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(execute(cli));
        // A silent connection or a slow disk must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    let exit = result.and_then(output::unless_lost).unwrap_or_else(|failure| {
        output::note(format!("gantry: {}", failure.message));
        // A full disk shows as whatever it broke first, such as a Redis that has gone.
        if let Some(why) = home.ok().and_then(|home| home.lack_of_room()) {
            output::note(format!("gantry: {why}"));
        }
        if is_gate { Exit::Usage } else { failure.exit }
    });
    ExitCode::from(exit as u8)
}

/// Starting a thread for each core would be much of the time of a command that does no waiting.
fn runtime(command: &Command) -> std::io::Result<Runtime> {
    match command {
        Command::Gate(_) => Builder::new_current_thread().enable_all().build(),
        _ => Runtime::new(),
    }
}

async fn execute(cli: Cli) -> Result<Exit> {
    let _telemetry = telemetry::Telemetry::start()?;
    let context = || Context::load(&cli.global);
    match cli.command {
        Command::Up(listen) => serve::up(context()?, listen).await,
        Command::Coordinator(listen) => serve::coordinator(context()?, listen).await,
        Command::Worker(worker) => serve::worker(context()?, worker).await,
        Command::Run(run) => run::run(context()?, *run).await,
        Command::Items(command) => items::execute(context()?, command).await,
        Command::Gate(gate) => lanes::gate(&context()?, &gate),
        Command::Lanes(command) => lanes::execute(context()?, command).await,
        Command::Land(command) => land::execute(context()?, command).await,
        Command::Shadow(command) => shadow::execute(context()?, command).await,
        Command::Stats(arguments) => stats::execute(context()?, arguments).await,
        Command::Tokens(command) => tokens::execute(context()?, command).await,
        Command::Workers(command) => workers::execute(context()?, command).await,
        Command::Providers(command) => providers::execute(context()?, command).await,
        Command::Certs(certs) => certs::make(&certs),
        Command::Doctor => doctor::doctor(context()?).await,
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
