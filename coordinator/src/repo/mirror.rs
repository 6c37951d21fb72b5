//! The coordinator's copy of a repository. It is a cache: the remote and the blob store can refill it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tempfile::TempDir;

use super::git::{Cause, Git};
use super::mirrors::usage_ref;
use super::objects::{object_id, oid};
use super::transfer::Transfers;
use super::{Objects, local};
use crate::ids::ObjectId;

/// Open handles keep their object caches; more than this many are closed after use.
const MAX_IDLE_HANDLES: usize = 4;

pub struct Mirror {
    /// Names this repository to workers, which must not learn where it lives.
    pub key: String,
    /// The repository that holds what was fetched. It outlasts this value.
    pub(super) fetched: Arc<PathBuf>,
    /// What Gantry wrote, on top of `fetched`. It is deleted with this value, so candidates never pile up.
    pub(super) scratch: Arc<TempDir>,
    /// A repository on this machine. Its objects are borrowed instead of copied.
    pub(super) local: Option<PathBuf>,
    pub(super) handles: Arc<std::sync::Mutex<Vec<Objects>>>,
    pub(super) transfers: Transfers,
    /// Set by a failure that damage to the mirror would explain.
    pub(super) suspect: Arc<AtomicBool>,
}

impl Mirror {
    /// Runs `work` on a thread that may block.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (scratch, handles) = (self.scratch.clone(), self.handles.clone());
        let done = tokio::task::spawn_blocking(move || {
            let idle = crate::lock(&handles).pop();
            let objects = idle.map_or_else(|| Objects::open_bare(scratch.path()), Ok)?;
            let result = work(&objects);
            let mut handles = crate::lock(&handles);
            if handles.len() < MAX_IDLE_HANDLES {
                handles.push(objects);
            }
            result
        });
        self.note_failure(done.await?)
    }

    pub(super) async fn with_fetched<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let fetched = self.fetched.clone();
        self.note_failure(tokio::task::spawn_blocking(move || work(&Objects::open_bare(&fetched)?)).await?)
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
        Git::new(self.scratch.clone())
    }

    /// Passes a result on. A failure that is not the remote's marks the mirror as possibly damaged.
    pub(super) fn note_failure<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if !error.is::<super::PermanentError>() && !Cause::Unreachable.is_in(&format!("{error:#}")) {
                self.suspect.store(true, Ordering::Relaxed);
            }
        })
    }

    /// The blob that is cached under `name`. `content` is awaited only if the cache lacks it.
    pub async fn keep_blob(
        &self,
        name: &str,
        content: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<ObjectId> {
        let references = [usage_ref(name, 0), usage_ref(name, 1)];
        let reference = references[0].clone();
        let find = move |fetched: &Objects| {
            Ok(references.iter().find_map(|name| fetched.git.refname_to_id(name).ok()))
        };
        let found = match self.with_fetched(find).await? {
            Some(id) => object_id(id)?,
            None => {
                let content = content.await?;
                self.with_fetched(move |fetched| fetched.write_blob(&content)).await?
            }
        };
        self.with_fetched(move |fetched| {
            Ok(fetched.git.reference(&reference, oid(found)?, true, "").map(|_| found)?)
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
