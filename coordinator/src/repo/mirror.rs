//! The coordinator's copy of a repository. It is a cache: the remote and the blob store can refill it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tempfile::TempDir;

use super::git::Git;
use super::mirrors::keeping;
use super::objects::{object_id, oid};
use super::transfer::Transfers;
use super::{Objects, local};
use crate::ids::ObjectId;

/// Open handles keep their object caches; more than this many are closed after use.
const IDLE_HANDLES: usize = 4;

/// How git says that it could not reach a remote, or was turned away. Any other failure may be the mirror's.
const REMOTE_TROUBLE: [&str; 4] = ["unable to access", "unable to connect", "did not answer", "ssh: "];

pub struct Mirror {
    /// Names this repository to workers, which must not learn where it lives.
    pub key: String,
    /// What was fetched.
    pub(super) kept: Arc<PathBuf>,
    /// What Gantry wrote, on top of `kept`. It goes with this value, so candidates never pile up.
    drafts: Arc<TempDir>,
    /// A repository on this machine. Its objects are borrowed instead of copied.
    pub(super) local: Option<PathBuf>,
    handles: Arc<std::sync::Mutex<Vec<Objects>>>,
    pub(super) transfers: Transfers,
    /// Set by a failure that damage to the mirror would explain.
    pub(super) suspect: Arc<AtomicBool>,
}

impl Mirror {
    pub(super) fn new(
        key: String,
        drafts: TempDir,
        kept: PathBuf,
        local: Option<PathBuf>,
        prefix: &str,
    ) -> Self {
        let (drafts, kept, transfers) = (Arc::new(drafts), Arc::new(kept), Transfers::new(prefix));
        Self { key, drafts, kept, local, transfers, handles: Arc::default(), suspect: Arc::default() }
    }

    /// Runs `work` on a thread that may block.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (drafts, handles) = (self.drafts.clone(), self.handles.clone());
        let done = tokio::task::spawn_blocking(move || {
            let idle = crate::lock(&handles).pop();
            let objects = idle.map_or_else(|| Objects::open_bare(drafts.path()), Ok)?;
            let result = work(&objects);
            let mut handles = crate::lock(&handles);
            if handles.len() < IDLE_HANDLES {
                handles.push(objects);
            }
            result
        });
        self.watch(done.await?)
    }

    pub(super) async fn with_kept<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let kept = self.kept.clone();
        self.watch(tokio::task::spawn_blocking(move || work(&Objects::open_bare(&kept)?)).await?)
    }

    /// `None` for a repository that is not on this machine.
    pub(super) async fn with_local<T: Send + 'static>(
        &self,
        work: impl FnOnce(&git2::Repository) -> Result<T> + Send + 'static,
    ) -> Option<Result<T>> {
        let path = self.local.clone()?;
        let done = tokio::task::spawn_blocking(move || work(&local::open(&path)?)).await;
        Some(done.unwrap_or_else(|error| Err(error.into())))
    }

    /// Whether its default branch is just whatever someone has checked out.
    pub async fn is_work_tree(&self) -> Result<bool> {
        self.with_local(|git| Ok(!git.is_bare())).await.unwrap_or(Ok(false))
    }

    pub(super) fn git(&self) -> Git {
        Git::new(self.drafts.clone())
    }

    /// Passes a result on, and takes note of a failure that may be the mirror's.
    pub(super) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            let said = format!("{error:#}");
            if !error.is::<super::Lasting>() && !REMOTE_TROUBLE.iter().any(|words| said.contains(words)) {
                self.suspect.store(true, Ordering::Relaxed);
            }
        })
    }

    /// The blob that is kept under `name`. Only the first call awaits its `content`.
    pub async fn keep_blob(
        &self,
        name: &str,
        content: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<ObjectId> {
        let references = [keeping(name, 0), keeping(name, 1)];
        let reference = references[0].clone();
        let find =
            move |kept: &Objects| Ok(references.iter().find_map(|name| kept.git.refname_to_id(name).ok()));
        let found = match self.with_kept(find).await? {
            Some(id) => object_id(id)?,
            None => {
                let content = content.await?;
                self.with_kept(move |kept| kept.write_blob(&content)).await?
            }
        };
        self.with_kept(move |kept| {
            Ok(kept.git.reference(&reference, oid(found)?, true, "").map(|_| found)?)
        })
        .await
    }

    pub async fn has(&self, id: ObjectId) -> Result<bool> {
        self.with(move |objects| Ok(objects.has(id))).await
    }

    /// Whether `commit` is `ancestor` or descends from it.
    pub async fn contains(&self, commit: ObjectId, ancestor: ObjectId) -> Result<bool> {
        let walk = move |objects: &Objects| Ok(objects.has(ancestor) && objects.contains(commit, ancestor)?);
        Ok(commit == ancestor || self.with(walk).await?)
    }
}
