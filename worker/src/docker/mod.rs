//! The Docker engine, and what the worker keeps in it.

mod images;
mod kit;
mod login;

use std::{collections::HashMap, time::Duration};

use backon::Retryable;
use bollard::{
    Docker,
    errors::Error,
    query_parameters::{
        ListContainersOptions, ListVolumesOptions, RemoveContainerOptions, RemoveVolumeOptions,
    },
};
use futures::{StreamExt, future::try_join_all};
pub use images::{Image, Images, timestamp};
pub use kit::{HOSTS, Kit, SHIM_FILE, User, agents_volume, archive};
use tokio_util::task::TaskTracker;

use crate::StartError;

/// Marks everything that one worker makes, so that workers can share an engine.
const WORKER_LABEL: &str = "gantry.worker";

pub async fn connect() -> Result<Docker, StartError> {
    let connect = async { Docker::connect_with_defaults()?.negotiate_version().await };
    match tokio::time::timeout(Duration::from_secs(10), connect).await {
        Ok(connected) => connected.map_err(StartError::docker),
        Err(_) => Err(StartError::Docker("it does not answer".into())),
    }
}

pub fn has_status(error: &Error, status: u16) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status)
}

/// `None` for what the engine does not have.
pub fn found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    result.map(Some).or_else(|error| if has_status(&error, 404) { Ok(None) } else { Err(error) })
}

pub fn filters(pairs: &[(&str, &str)]) -> Option<HashMap<String, Vec<String>>> {
    Some(pairs.iter().map(|(name, value)| (name.to_string(), vec![value.to_string()])).collect())
}

#[derive(Clone)]
pub struct Engine {
    pub docker: Docker,
    pub worker: String,
    /// Work off the critical path, which a worker finishes before it returns.
    pub chores: TaskTracker,
}

impl Engine {
    /// For clean-up from a destructor. Without a runtime the process is ending, and the next start sweeps.
    pub fn later(&self, chore: impl Future<Output: Send> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.chores.spawn_on(chore, &runtime);
        }
    }

    pub fn labels(&self) -> Option<HashMap<String, String>> {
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
            Err(error) if has_status(&error, 409) => self.wait_until_removed(id).await,
            removed => removed.map(drop),
        }
    }

    pub async fn wait_until_removed(&self, id: &str) -> Result<(), Error> {
        let options = bollard::query_parameters::WaitContainerOptions { condition: "removed".into() };
        match self.docker.wait_container(id, Some(options)).next().await.transpose() {
            // This is how an exit code other than 0 is told.
            Err(Error::DockerContainerWaitError { .. }) => Ok(()),
            waited => found(waited).map(drop),
        }
    }

    pub async fn remove_volume(&self, name: &str) -> Result<(), Error> {
        found(self.docker.remove_volume(name, None::<RemoveVolumeOptions>).await).map(drop)
    }

    /// Removes this worker's containers and volumes. The engine still finishes the calls of a worker that was
    /// killed, so a container can appear, or hold on to a volume, after it has been looked for.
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
