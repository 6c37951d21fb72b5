//! What all of a worker's jobs share.

use std::{fs::File, path::Path, sync::Arc, time::SystemTime};

use gantry_proto::v1::FaultKind;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::output::Spool;
use crate::{
    Settings, StartError, disk,
    docker::{self, Engine, Images},
    egress::Egress,
    environment::Prepared,
    fault::Failure,
    gateway::{self, Gateway},
    held::Held,
    pool::{Pool, Yard},
    redact::Redactor,
    source::Repository,
    state::State,
    threads::blocking,
    values::process_env,
};

pub struct Runner {
    pub state: State,
    pub pool: Arc<Pool>,
    pub images: Images,
    pub gateway: Gateway,
    pub egress: Egress,
    pub redactor: Redactor,
    secrets: Vec<SecretString>,
    pub repositories: Held<String, Repository>,
    pub environments: Held<String, Prepared>,
    /// Told when the caches may have grown.
    pub grown: Notify,
}

impl Runner {
    pub async fn start(mut settings: Settings, state_dir: &Path) -> Result<Arc<Self>, StartError> {
        let mistakes = settings.mistakes();
        if !mistakes.is_empty() {
            return Err(StartError::Settings(mistakes.join("; ")));
        }
        let gateway = Gateway::new(&settings.providers, &process_env).map_err(StartError::settings)?;
        let egress = Egress::new(&settings.egress, &process_env).map_err(StartError::settings)?;
        let secrets = [gateway.secrets(), egress.secrets(), std::mem::take(&mut settings.secrets)].concat();

        let docker = docker::connect().await?;
        if let Some(runtime) = &settings.runtime {
            let known = docker.info().await.map_err(StartError::docker)?.runtimes.unwrap_or_default();
            if !known.contains_key(runtime) {
                let fix = "add it to Docker's daemon.json, or remove worker.runtime";
                return Err(StartError::Settings(format!("Docker has no runtime `{runtime}`; {fix}")));
            }
        }
        let state = State::lock(state_dir)?;
        let engine =
            Engine { docker: docker.clone(), worker: state.worker.clone(), chores: TaskTracker::new() };
        // What cannot be removed harms no job, and is tried again when the worker ends.
        if !state.is_new && swept(&engine).await {
            let leftovers = state.leftovers();
            engine.chores.spawn_blocking(move || leftovers.iter().for_each(|run| disk::discard(run)));
        }
        Ok(Arc::new(Self {
            pool: Pool::new(Yard { engine, settings, scratch: state.scratch.clone(), kits: Held::default() }),
            state,
            images: Images::new(docker),
            gateway,
            egress,
            redactor: Redactor::new(&secrets),
            secrets,
            repositories: Held::default(),
            environments: Held::default(),
            grown: Notify::new(),
        }))
    }

    /// Removes all but the caches. No job may be running.
    pub async fn close(&self) {
        let engine = &self.pool.yard.engine;
        self.pool.close();
        engine.chores.close();
        engine.chores.wait().await;
        if swept(engine).await {
            self.state.leftovers().iter().chain([&self.state.scratch]).for_each(|run| disk::discard(run));
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.pool.yard.settings
    }

    pub fn spool(&self) -> Spool {
        Spool::new(self.state.scratch.clone())
    }

    pub async fn repository(&self, name: &str) -> Result<Arc<Repository>, Failure> {
        if name.is_empty() || !name.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(Failure::worker(format!("{name:?} does not name a repository")));
        }
        let open = |held: Option<Arc<Repository>>| async move {
            let is_worn = match held {
                Some(repository) if !repository.is_worn() => return Ok(repository),
                held => held.is_some(),
            };
            let (folder, scratch) = (self.state.sources.join(name), self.state.scratch.clone());
            blocking(move || {
                if is_worn {
                    disk::remove_path(&folder)?;
                }
                let repository = Repository::open(folder.clone(), scratch)?;
                mark_used(&folder).map(|()| Arc::new(repository))
            })
            .await
        };
        Ok(self.repositories.get(name.into(), open).await?)
    }

    /// The named variables of the worker's own environment. Those that are not set are left out.
    pub fn pass_env(&self, names: &[String]) -> Result<Vec<(String, String)>, Failure> {
        let mut passed = Vec::new();
        for (name, value) in names.iter().filter_map(|name| Some((name, std::env::var(name).ok()?))) {
            let is_ours = name.starts_with("GANTRY_") || gateway::is_key_variable(name);
            let is_secret = self.secrets.iter().any(|secret| secret.expose_secret() == value.trim());
            if is_ours || is_secret || self.redactor.text(&value) != value {
                let detail =
                    format!("{name} may hold a secret, and none enters a container; take it out of `env`");
                return Err(Failure::new(FaultKind::Credential, detail));
            }
            passed.push((name.clone(), value));
        }
        Ok(passed)
    }
}

/// Whether no container is left, and so no process that could be at work in a checkout.
async fn swept(engine: &Engine) -> bool {
    let warn =
        |error: &_| tracing::warn!(%error, "cannot remove all of this worker's containers and volumes");
    engine.sweep().await.inspect_err(warn).is_ok()
}

/// Caches are evicted in the order of their folders' times.
pub fn mark_used(folder: &Path) -> std::io::Result<()> {
    File::open(folder)?.set_modified(SystemTime::now())
}
