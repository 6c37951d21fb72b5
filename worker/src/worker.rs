//! The worker as its host program sees it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use gantry_proto::Target;
use tokio_util::sync::CancellationToken;

use crate::{Settings, eviction, job::Runner, session::Session, threads::spawn};

/// How long Docker gets to remove what is left when the worker ends.
const CLEAN_UP: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// A service is unreachable; the other variants are mistakes in the configuration.
    #[error("cannot reach Docker ({0}); start it, and check that this user may use it (`docker info`)")]
    Docker(String),
    #[error("{0}")]
    Settings(String),
    #[error("another worker uses {0}; stop it, or give this one a state folder of its own")]
    Locked(PathBuf),
    #[error("cannot use the state folder {path}; give the worker one that it may write to")]
    State { path: PathBuf, source: std::io::Error },
}

impl StartError {
    pub(crate) fn docker(error: bollard::errors::Error) -> Self {
        Self::Docker(anyhow::Error::from(error).root_cause().to_string())
    }

    pub(crate) fn settings(error: anyhow::Error) -> Self {
        Self::Settings(format!("{error:#}"))
    }
}

/// Why a worker gave up. Any other trouble with a coordinator is retried.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Target(gantry_proto::ConnectError),
    #[error("the coordinator at {url} refused this worker: {reason}")]
    Refused { url: String, reason: String },
}

pub struct Worker {
    runner: Arc<Runner>,
    welcomed: CancellationToken,
}

impl Worker {
    /// Locks the state folder, checks Docker and removes what an earlier run left behind.
    pub async fn start(settings: Settings, state_dir: &Path) -> Result<Self, StartError> {
        Ok(Self { runner: Runner::start(settings, state_dir).await?, welcomed: CancellationToken::new() })
    }

    /// The name under which coordinators know it.
    pub fn name(&self) -> &str {
        &self.runner.state.worker
    }

    /// Completes once a coordinator has first welcomed this worker.
    pub fn welcomed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.welcomed.clone().cancelled_owned()
    }

    /// Runs jobs until `drain` (finish and report the running ones) or `stop` (abandon them).
    /// Of what it made in Docker, only the caches outlast it.
    pub async fn run(
        self,
        targets: Vec<Target>,
        drain: CancellationToken,
        stop: CancellationToken,
    ) -> Result<(), RunError> {
        let eviction = spawn(eviction::run(self.runner.clone()));
        let served = Session::new(self.runner.clone(), self.welcomed, drain).run(&targets, stop).await;
        drop(eviction);
        if tokio::time::timeout(CLEAN_UP, self.runner.close()).await.is_err() {
            tracing::warn!("Docker is slow to remove this worker's containers; the next start will do it");
        }
        served
    }
}
