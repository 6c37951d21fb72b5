//! The `gantry` command.

mod choice;
mod client;
mod commands;
mod config;
mod failure;
mod follow;
mod home;
mod join;
mod lanes_file;
mod output;
mod redis;
mod stack;
mod telemetry;
mod view;
mod wait;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

use commands::{Cli, Command};
use failure::Exit;

/// The system's allocator took a fifth of a busy coordinator's time. This one serves libgit2 too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let serves = matches!(cli.command, Command::Up(_) | Command::Coordinator(_) | Command::Worker(_));
    let level = if serves { LevelFilter::INFO } else { LevelFilter::WARN };
    tracing_subscriber::fmt()
        .with_max_level(cli.global.log.unwrap_or(level))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    let is_gate = matches!(cli.command, Command::Gate(_));
    let home = home::Home::new(cli.global.home.as_deref());
    // Starting a thread for each core would be much of the time of a command that does no waiting.
    let mut runtime = if is_gate { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let result = runtime.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(commands::execute(cli, &home));
        // A silent connection or a slow disk must not keep the process alive.
        runtime.shutdown_background();
        result
    });
    let exit = result.and_then(output::unless_lost).unwrap_or_else(|failure| {
        output::note(format!("gantry: {}", failure.message));
        // A full disk shows as whatever it broke first, such as a Redis that has gone.
        if let Some(why) = home.ok().and_then(|home| home.full_disk()) {
            output::note(format!("gantry: {why}"));
        }
        if is_gate { Exit::Usage } else { failure.exit }
    });
    ExitCode::from(exit as u8)
}
