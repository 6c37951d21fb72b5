//! The worker as its host program sees it.

use std::path::{Path, PathBuf};

use gantry_proto::Target;
use tokio_util::sync::CancellationToken;

use crate::Settings;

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

/// Why a worker gave up. Any other trouble with a coordinator is retried.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error(transparent)]
    Target(gantry_proto::ConnectError),
    #[error("the coordinator at {url} refused this worker: {reason}")]
    Refused { url: String, reason: String },
}

pub struct Worker {
    welcomed: CancellationToken,
}

impl Worker {
    /// Locks the state folder, checks Docker and removes what an earlier run left behind.
    pub async fn start(settings: Settings, _state_dir: &Path) -> Result<Self, StartError> {
        Err(StartError::Settings(format!("the worker is not built yet {:?}", settings.mistakes())))
    }

    /// Completes once a coordinator has first welcomed this worker.
    pub fn welcomed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.welcomed.clone().cancelled_owned()
    }

    /// Runs jobs until `drain` (finish and report the running ones) or `stop` (abandon them).
    pub async fn run(
        self,
        _targets: Vec<Target>,
        _drain: CancellationToken,
        _stop: CancellationToken,
    ) -> Result<(), RunError> {
        Ok(())
    }
}
