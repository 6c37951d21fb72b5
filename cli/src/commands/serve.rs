//! The commands that run until they are told to stop.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use gantry_coordinator::{Coordinator, Host};
use gantry_worker::Worker;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::home::STANDING_SOCKET;
use crate::join;
use crate::output::note;
use crate::stack::{LOCK_RETRY, LocalStack, Purpose, RunningWorker, try_lock};

/// Long enough for the Redis of a killed `gantry up` to let go of the state folder.
const MAX_LOCK_WAIT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Listen {
    /// Also serve on this TCP address, to callers that send the token
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// The Redis to keep state in
    #[arg(long, env = "GANTRY_REDIS_URL", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// How many jobs run at once
    #[arg(long)]
    slots: Option<std::num::NonZero<u32>>,
    /// A name that lanes can require of a worker
    #[arg(long = "label", value_name = "LABEL")]
    labels: Vec<String>,
    /// A file with a token from `gantry workers invite`, or - for standard input [default: $GANTRY_JOIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    join: Option<PathBuf>,
}

pub async fn up(mut context: Context, listen: Listen) -> Result<Exit> {
    listen.apply(&mut context);
    let home = context.home.path("");
    let in_use = format!("Gantry already runs in {}; stop it, or set another GANTRY_HOME", home.display());
    let began = Instant::now();
    let lock = loop {
        match try_lock(&context.home)? {
            Some(lock) => break lock,
            None if began.elapsed() < MAX_LOCK_WAIT => tokio::time::sleep(LOCK_RETRY).await,
            None => return Err(Exit::Invalid.because(in_use)),
        }
    };
    let mut stack = LocalStack::start(&context, Purpose::Serve, lock).await?;
    let ready = ready_line(&context, &stack.coordinator);
    let worker = stack.worker.clone();
    let ended = until_stopped(stack.ended(), worker, &ready).await;
    stack.stop().await;
    ended
}

pub async fn coordinator(mut context: Context, listen: Listen) -> Result<Exit> {
    listen.apply(&mut context);
    let home = &context.home;
    let host = Host {
        state_dir: home.private("coordinator")?,
        socket: home.socket(STANDING_SOCKET),
        only_providers: None,
        is_standing: true,
        page: false,
    };
    let coordinator = Coordinator::start(context.config.coordinator.clone(), host).await?;
    until_stopped(std::future::pending(), None, &ready_line(&context, &coordinator)).await
}

pub async fn worker(context: Context, arguments: WorkerArgs) -> Result<Exit> {
    let mut settings = context.config.worker;
    settings.secrets = context.config.coordinator.secrets();
    settings.slots = arguments.slots.unwrap_or(settings.slots);
    settings.labels.extend(arguments.labels);
    let state = context.home.private("worker")?;
    let invitation = join::token(arguments.join.as_deref())?;
    if invitation.is_some() && context.targets.is_empty() {
        return Err(Exit::Invalid.because("a join token names no coordinator; set GANTRY_URL, or give --url"));
    }
    let worker = Worker::start(settings, &state).await?;
    let targets = match context.targets {
        named if named.is_empty() => vec![context.home.target(STANDING_SOCKET)],
        named => join::identify(named, invitation, worker.name(), &state).await?,
    };
    let worker = RunningWorker::start(worker, targets);
    let ended = until_stopped(worker.run.clone(), Some(worker.clone()), "gantry: the worker is ready").await;
    worker.stop().await;
    ended
}

impl Listen {
    fn apply(self, context: &mut Context) {
        let settings = &mut context.config.coordinator;
        settings.listen = self.listen.or(settings.listen);
        settings.redis.url = self.redis.or(settings.redis.url.take());
    }
}

fn ready_line(context: &Context, coordinator: &Coordinator) -> String {
    let tcp = coordinator.url().map(|url| format!(" and {url}")).unwrap_or_default();
    let page =
        coordinator.page_link().map(|link| format!("gantry: the board is at {link}\n")).unwrap_or_default();
    format!("{page}gantry: ready on unix://{}{tcp}", context.home.path(STANDING_SOCKET).display())
}

/// The first SIGTERM drains the worker. A second one, or Ctrl-C, stops at once, and so does a lone coordinator.
async fn until_stopped(
    ended: impl Future<Output = Result<()>>,
    worker: Option<RunningWorker>,
    ready_line: &str,
) -> Result<Exit> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (welcomed, drain) = worker.map(|worker| (worker.welcomed, worker.drain)).unzip();
    let mut ready = OptionFuture::from(welcomed);
    let (mut ended, mut announced) = (std::pin::pin!(ended), false);
    loop {
        tokio::select! {
            ended = &mut ended => return ended.map(|()| Exit::Success),
            _ = &mut ready, if !announced => {
                announced = true;
                note(ready_line);
            }
            _ = interrupt.recv() => return Ok(Exit::Success),
            _ = terminate.recv() => {
                let Some(drain) = drain.as_ref().filter(|drain| !drain.is_cancelled()) else {
                    return Ok(Exit::Success);
                };
                note("gantry: stopping once running jobs have finished; signal again to stop now");
                drain.cancel();
            }
        }
    }
}
