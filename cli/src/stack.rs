//! A coordinator, its Redis and perhaps a worker, in this process.

use std::fs::File;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, LocalBoxFuture, OptionFuture, Shared, TryFutureExt};
use gantry_coordinator::{Coordinator, Host};
use gantry_proto::Target;
use gantry_worker::Worker;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Context};
use crate::failure::{Exit, Failure, Result};
use crate::home::{Home, STANDING_SOCKET, TEMPORARY_SOCKET};
use crate::redis::PrivateRedis;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// `gantry up`.
    Serve,
    /// To take one item as far as it goes.
    Work,
    /// To answer one question, which needs no Docker.
    Answer,
}

pub struct LocalStack {
    pub target: Target,
    pub coordinator: Coordinator,
    pub worker: Option<RunningWorker>,
    redis: Option<PrivateRedis>,
    _lock: File,
}

/// Locks the state folder for a [`LocalStack`], unless another process has locked it.
pub fn try_lock(home: &Home) -> Result<Option<File>> {
    let lock = File::create(home.private("")?.join("parts.lock"))?;
    Ok(lock.try_lock().is_ok().then_some(lock))
}

/// How often to look whether another process has let go of the state folder.
pub const LOCK_RETRY: Duration = Duration::from_millis(25);

impl LocalStack {
    pub async fn start(context: &Context, purpose: Purpose, lock: File) -> Result<Self> {
        let Config { mut coordinator, mut worker } = context.config.clone();
        let home = &context.home;
        worker.secrets = coordinator.secrets();
        let providers = gantry_worker::doctor::providers(&worker)?;
        coordinator.listen = coordinator.listen.filter(|_| purpose == Purpose::Serve);
        let start_redis = async {
            match coordinator.redis.is_named() {
                true => Ok(None),
                false => PrivateRedis::start(home, lock.try_clone()?).await.map(Some),
            }
        };
        let start_worker = async {
            match purpose {
                Purpose::Answer => Ok::<_, Failure>(None),
                _ => Ok(Some(Worker::start(worker, &home.private("worker")?).await?)),
            }
        };
        let (worker, redis) = tokio::try_join!(start_worker, start_redis)?;

        let socket = if purpose == Purpose::Serve { STANDING_SOCKET } else { TEMPORARY_SOCKET };
        let host = Host {
            state_dir: home.private("coordinator")?,
            socket: home.socket(socket),
            only_providers: (redis.is_some() && coordinator.listen.is_none()).then_some(providers),
            is_standing: purpose == Purpose::Serve,
            page: purpose == Purpose::Serve,
        };
        coordinator.redis.url = coordinator.redis.url.or(redis.as_ref().map(|redis| redis.url.clone()));
        let coordinator = Coordinator::start(coordinator, host).await?;
        let target = home.target(socket);
        let worker = worker.map(|worker| RunningWorker::start(worker, vec![target.clone()]));
        Ok(Self { target, coordinator, worker, redis, _lock: lock })
    }

    /// Completes when the worker has drained, or with the reason why the stack cannot go on.
    pub async fn ended(&mut self) -> Result<()> {
        let worker = OptionFuture::from(self.worker.as_ref().map(|worker| worker.run.clone()));
        let redis = OptionFuture::from(self.redis.as_mut().map(|redis| redis.server.wait()));
        tokio::select! {
            Some(ended) = worker => ended,
            Some(_) = redis => Err(Exit::Unreachable.because("the private redis-server stopped; start Gantry again, and no work is lost")),
            else => std::future::pending().await,
        }
    }

    pub async fn stop(self) {
        if let Some(worker) = self.worker {
            worker.stop().await;
        }
        drop(self.coordinator);
        if let Some(mut redis) = self.redis {
            // Every write is already on disk, and a polite stop would only wait for the server's next tick.
            let _ = redis.server.kill().await;
        }
    }
}

#[derive(Clone)]
pub struct RunningWorker {
    /// Completes once a coordinator has welcomed the worker.
    pub welcomed: Shared<BoxFuture<'static, ()>>,
    /// Cancel it to have the worker finish its jobs and take no more.
    pub drain: CancellationToken,
    stop: CancellationToken,
    /// The worker runs while this is awaited.
    pub run: Shared<LocalBoxFuture<'static, Result<()>>>,
}

/// Past this, a Docker that does not answer is left to remove the containers, which end with this process.
const STOP_DEADLINE: Duration = Duration::from_secs(20);

impl RunningWorker {
    pub fn start(worker: Worker, targets: Vec<Target>) -> Self {
        let welcomed = worker.welcomed().boxed().shared();
        let (drain, stop) = (CancellationToken::new(), CancellationToken::new());
        let run = worker.run(targets, drain.clone(), stop.clone()).err_into().boxed_local().shared();
        Self { welcomed, drain, stop, run }
    }

    pub async fn stop(self) {
        if self.run.peek().is_some() {
            return;
        }
        self.stop.cancel();
        match tokio::time::timeout(STOP_DEADLINE, self.run).await {
            Ok(Ok(())) => {}
            Ok(Err(failure)) => tracing::info!("the worker failed as it stopped: {}", failure.message),
            Err(_) => tracing::info!("the worker did not stop in time"),
        }
    }
}
