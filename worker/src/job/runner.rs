//! What all of a worker's jobs share.

use std::{fs::File, path::Path, sync::Arc, time::SystemTime};

use gantry_proto::v1::FaultKind;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::output::{Output, Spool};
use crate::{
    Settings, StartError, disk,
    docker::{self, Engine, Images},
    egress::Egress,
    environment::Prepared,
    fault::Failure,
    gateway::{self, Gateway},
    pool::Pool,
    redact::Redactor,
    sandbox::SandboxFactory,
    source::SourceCache,
    state::State,
    threads::blocking,
    values::process_env,
    weak_cache::WeakCache,
};

pub struct Runner {
    pub state: State,
    pub factory: Arc<SandboxFactory>,
    pub pool: Arc<Pool>,
    pub images: Images,
    pub gateway: Gateway,
    pub egress: Egress,
    pub redactor: Redactor,
    secrets: Vec<SecretString>,
    pub repositories: WeakCache<String, SourceCache>,
    pub environments: WeakCache<String, Prepared>,
    /// Wakes the eviction task.
    pub caches_grew: Notify,
}

impl Runner {
    pub async fn start(mut settings: Settings, state_dir: &Path) -> Result<Arc<Self>, StartError> {
        let mistakes = settings.mistakes();
        if !mistakes.is_empty() {
            return Err(StartError::Settings(mistakes.join("; ")));
        }
        let gateway = Gateway::new(&settings.providers, &process_env).map_err(StartError::settings)?;
        let egress = Egress::new(&settings.egress, &process_env).map_err(StartError::settings)?;
        let secrets =
            [gateway.secrets(), egress.secrets.clone(), std::mem::take(&mut settings.secrets)].concat();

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
            Engine { docker: docker.clone(), worker: state.worker.clone(), background: TaskTracker::new() };
        // A leftover container or volume harms no job, and its removal is tried again when the worker ends.
        if !state.is_new && swept(&engine).await {
            let leftovers = state.leftovers();
            engine.background.spawn_blocking(move || leftovers.iter().for_each(|run| disk::discard(run)));
        }
        let (scratch, etc_volumes) = (state.scratch.clone(), WeakCache::default());
        Ok(Arc::new(Self {
            pool: Pool::new(settings.slots.get() as usize),
            factory: Arc::new(SandboxFactory { engine, settings, scratch, etc_volumes }),
            state,
            images: Images::new(docker),
            gateway,
            egress,
            redactor: Redactor::new(&secrets),
            secrets,
            repositories: WeakCache::default(),
            environments: WeakCache::default(),
            caches_grew: Notify::new(),
        }))
    }

    /// Removes all but the caches. No job may be running.
    pub async fn close(&self) {
        let engine = &self.factory.engine;
        self.pool.close();
        engine.background.close();
        engine.background.wait().await;
        if swept(engine).await {
            self.state.leftovers().iter().chain([&self.state.scratch]).for_each(|run| disk::discard(run));
        }
    }

    pub fn settings(&self) -> &Settings {
        &self.factory.settings
    }

    pub fn output(&self) -> Output {
        Output::new(&self.redactor, self.spool())
    }

    pub fn spool(&self) -> Spool {
        Spool::new(self.state.scratch.clone())
    }

    pub async fn repository(&self, name: &str) -> Result<Arc<SourceCache>, Failure> {
        if name.is_empty() || !name.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(Failure::worker(format!("{name:?} does not name a repository")));
        }
        let open = |cached: Option<Arc<SourceCache>>| async move {
            let is_stale = match cached {
                Some(repository) if !repository.is_stale() => return Ok(repository),
                cached => cached.is_some(),
            };
            let (folder, scratch) = (self.state.sources.join(name), self.state.scratch.clone());
            blocking(move || {
                if is_stale {
                    disk::remove_path(&folder)?;
                }
                let repository = SourceCache::open(folder.clone(), scratch)?;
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

/// Removes this worker's containers, and says whether all are gone. Only then can their checkouts be deleted.
async fn swept(engine: &Engine) -> bool {
    let warn =
        |error: &_| tracing::warn!(%error, "cannot remove all of this worker's containers and volumes");
    engine.sweep().await.inspect_err(warn).is_ok()
}

/// Caches are evicted in the order of their folders' times.
pub fn mark_used(folder: &Path) -> std::io::Result<()> {
    File::open(folder)?.set_modified(SystemTime::now())
}
