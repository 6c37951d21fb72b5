//! Environments: an image and a snapshot of ignored files, which set-up makes once and many jobs use.

mod setup;

use std::{fs, io, path::Path, sync::Arc};

use bollard::query_parameters::{ListImagesOptions, RemoveImageOptions};
use gantry_proto::v1::{JobResult, Setup};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::{
    checkout::Snapshot,
    disk,
    docker::{self, Image, User},
    fault::Failure,
    job::{Coordinator, Runner, mark_used},
    source::SourceCache,
    threads::blocking,
};

const IMAGE_NAME: &str = "gantry-environment";
const FILES: &str = "files";
/// This file is written last, so a folder without it is an unfinished environment.
const RECORD: &str = "environment.json";

pub struct Prepared {
    pub image: Arc<Image>,
    pub snapshot: Arc<Snapshot>,
}

#[derive(Deserialize, Serialize)]
pub struct Record {
    image: String,
    /// The tree that set-up saw, and the time that its files had.
    tree: String,
    tree_time: i64,
    /// The snapshot and the image's own layer.
    pub bytes: u64,
}

impl Record {
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(RECORD)).ok()?).ok()
    }
}

/// All that goes into an environment. It has no ticket text and no secret.
pub struct Recipe<'a> {
    pub runner: &'a Runner,
    pub coordinator: &'a dyn Coordinator,
    /// The repository's name.
    pub name: &'a str,
    pub repository: &'a Arc<SourceCache>,
    pub image: &'a Arc<Image>,
    pub user: &'a User,
    pub setup: &'a Setup,
    pub idle: Option<std::time::Duration>,
}

impl Recipe<'_> {
    /// Runs set-up unless it has run before. Jobs that need the same environment wait for the first.
    pub async fn prepare(&self, result: &mut JobResult) -> Result<Arc<Prepared>, Failure> {
        let Self { runner, coordinator, .. } = *self;
        // `cpus` is in the key because the saved image keeps set-up's core-count variables.
        let parts =
            format!("{:?}", (self.name, &self.image.id, self.user, &self.setup.key, runner.settings().cpus));
        let key = hex::encode(&digest(&SHA256, parts.as_bytes()).as_ref()[..16]);
        let (folder, tag) = (runner.state.environments.join(&key), tag(runner, &key));
        let make = |cached: Option<Arc<Prepared>>| async move {
            if let Some(cached) = cached
                && folder.exists()
                && runner.images.local(&cached.image.id).await?.is_some()
            {
                return Ok(cached);
            }
            if let Some(saved) = load(runner, &folder).await? {
                return Ok(saved);
            }
            result.ran_setup = true;
            coordinator.progress("setting up the environment".into());
            self.set_up(&folder, &tag, &mut result.denied_hosts).await?;
            load(runner, &folder).await?.ok_or_else(|| Failure::worker("the new environment has vanished"))
        };
        runner.environments.get(key, make).await
    }
}

fn tag(runner: &Runner, key: &str) -> String {
    format!("{}-{key}", runner.state.worker)
}

async fn load(runner: &Runner, folder: &Path) -> Result<Option<Arc<Prepared>>, Failure> {
    let Some(record) = Record::read(folder) else { return Ok(None) };
    let Some(image) = runner.images.local(&record.image).await? else { return Ok(None) };
    let folder = folder.to_owned();
    let snapshot = blocking(move || {
        mark_used(&folder)?;
        Snapshot::load(&folder.join(FILES), record.tree.parse()?, record.tree_time)
    });
    match snapshot.await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        snapshot => Ok(Some(Arc::new(Prepared { image, snapshot: Arc::new(snapshot?) }))),
    }
}

/// Removes an environment unless it is in use, and tells whether it did.
pub async fn evict(runner: &Runner, key: &str) -> bool {
    let Some(_unused) = runner.environments.unused(key.into()) else { return false };
    let (image, folder) = (format!("{IMAGE_NAME}:{}", tag(runner, key)), runner.state.environments.join(key));
    let removed = runner.factory.engine.docker.remove_image(&image, None::<RemoveImageOptions>, None).await;
    // The record goes first, so that half a snapshot is never taken for a whole one.
    let discard = move || {
        [folder.join(RECORD), folder].iter().for_each(|path| disk::discard(path));
        Ok(())
    };
    let warn = |error: &_| tracing::warn!(%error, image, "cannot remove an environment's image");
    docker::found(removed).inspect_err(warn).is_ok() && blocking(discard).await.is_ok()
}

/// Removes this worker's images whose folders are gone.
pub async fn evict_orphans(runner: &Runner) -> Result<(), bollard::errors::Error> {
    let engine = &runner.factory.engine;
    let own = ListImagesOptions { filters: engine.own(), ..Default::default() };
    let prefix = format!("{IMAGE_NAME}:{}", tag(runner, ""));
    for image in engine.docker.list_images(Some(own)).await? {
        if let Some(key) = image.repo_tags.iter().find_map(|name| name.strip_prefix(&prefix))
            && Record::read(&runner.state.environments.join(key)).is_none()
        {
            evict(runner, key).await;
        }
    }
    Ok(())
}
