//! The Docker engine, and what the worker keeps in it.

mod images;
mod login;
mod volumes;

use std::{collections::HashMap, fmt::Display, time::Duration};

use backon::Retryable;
use bollard::{
    Docker,
    errors::Error,
    query_parameters::{
        ListContainersOptions, ListVolumesOptions, RemoveContainerOptions, RemoveVolumeOptions,
    },
};
use futures::{StreamExt, TryFutureExt, future::try_join_all};
use http::StatusCode;
pub use images::{Image, Images, timestamp};
use tokio_util::task::TaskTracker;
pub use volumes::{EtcFile, EtcVolume, HOSTS, SHIM_FILE, User, agents_volume, upload_to_etc};

use crate::StartError;

/// Marks everything that one worker makes, so that workers can share an engine.
const WORKER_LABEL: &str = "gantry.worker";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Labels = Option<HashMap<String, String>>;

pub async fn connect() -> Result<Docker, StartError> {
    let connect = async { Docker::connect_with_defaults()?.negotiate_version().await };
    match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
        Ok(connected) => connected.map_err(StartError::docker),
        Err(_) => Err(StartError::Docker("it does not answer".into())),
    }
}

pub fn has_status(error: &Error, status: StatusCode) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status.as_u16())
}

/// `None` for what the engine does not have.
pub fn found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    let is_missing = |error: &Error| has_status(error, StatusCode::NOT_FOUND);
    if result.as_ref().is_err_and(is_missing) { Ok(None) } else { result.map(Some) }
}

pub fn filters(pairs: &[(&str, &str)]) -> Option<HashMap<String, Vec<String>>> {
    Some(pairs.iter().map(|(name, value)| (name.to_string(), vec![value.to_string()])).collect())
}

#[derive(Clone)]
pub struct Engine {
    pub docker: Docker,
    pub worker: String,
    /// Tasks off the critical path. The worker waits for them before it ends.
    pub background: TaskTracker,
}

impl Engine {
    /// For clean-up from a destructor. Without a runtime the process is ending, and the next start sweeps.
    pub fn later<E: Display>(&self, clean_up: impl Future<Output = Result<(), E>> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let logged = clean_up.unwrap_or_else(|error| tracing::warn!(%error, "cannot clean up in Docker"));
            self.background.spawn_on(logged, &runtime);
        }
    }

    pub fn labels(&self) -> Labels {
        Some([(WORKER_LABEL.to_owned(), self.worker.clone())].into())
    }

    pub fn own(&self) -> Option<HashMap<String, Vec<String>>> {
        filters(&[("label", &format!("{WORKER_LABEL}={}", self.worker))])
    }

    /// Returns once the container and its processes are gone.
    pub async fn remove_container(&self, id: &str) -> Result<(), Error> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        match found(self.docker.remove_container(id, Some(options)).await) {
            // The engine is removing it already.
            Err(error) if has_status(&error, StatusCode::CONFLICT) => self.wait_until_removed(id).await,
            removed => removed.map(drop),
        }
    }

    pub async fn wait_until_removed(&self, id: &str) -> Result<(), Error> {
        let options = bollard::query_parameters::WaitContainerOptions { condition: "removed".into() };
        match self.docker.wait_container(id, Some(options)).next().await.transpose() {
            // bollard reports an exit code other than 0 as this error.
            Err(Error::DockerContainerWaitError { .. }) => Ok(()),
            waited => found(waited).map(drop),
        }
    }

    pub async fn remove_volume(&self, name: &str) -> Result<(), Error> {
        found(self.docker.remove_volume(name, None::<RemoveVolumeOptions>).await).map(drop)
    }

    /// Removes this worker's containers and volumes. The engine still finishes the calls of a worker that was
    /// killed, so a container can appear, or keep a volume in use, after it has been looked for.
    pub async fn sweep(&self) -> Result<(), Error> {
        let pauses = [100, 400, 1500].map(Duration::from_millis);
        (|| self.sweep_once()).retry(pauses.into_iter()).await
    }

    async fn sweep_once(&self) -> Result<(), Error> {
        let containers = ListContainersOptions { all: true, filters: self.own(), ..Default::default() };
        let containers = self.docker.list_containers(Some(containers)).await?;
        try_join_all(containers.iter().flat_map(|found| &found.id).map(|id| self.remove_container(id)))
            .await?;
        let volumes = self.docker.list_volumes(Some(ListVolumesOptions { filters: self.own() })).await?;
        try_join_all(volumes.volumes.iter().flatten().map(|volume| self.remove_volume(&volume.name))).await?;
        Ok(())
    }
}
