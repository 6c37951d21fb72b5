//! What is too large for Redis: candidates' objects, conversations and output.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Store, bucket::Bucket, folder::Folder};
use crate::Settings;
use crate::ids::{self, BlobName, ItemId};
use crate::repo::Chunks;

pub enum Blobs {
    Folder(Folder),
    Bucket(Bucket),
}

impl Blobs {
    /// Refuses a place other than the one where this Redis's coordinators keep their blobs.
    pub async fn open(settings: &Settings, state_dir: &Path, store: &Store) -> Result<Self> {
        let blobs = match &settings.s3 {
            Some(s3) => Self::Bucket(Bucket::open(s3)?),
            None => {
                Self::Folder(Folder::open(settings.blobs.clone().unwrap_or_else(|| state_dir.join("blobs")))?)
            }
        };
        // The mark is made before Redis names it, so a crash in between leaves nothing to mend.
        let mark = match redis::AsyncCommands::get(&mut store.confirmed(), "gantry:blobs").await? {
            Some(mark) => mark,
            None => {
                let fresh = format!("deployment-{}", ids::token());
                match &blobs {
                    Self::Folder(folder) => folder.mark(&fresh).await?,
                    Self::Bucket(bucket) => bucket.mark(&fresh).await?,
                }
                let mut agree = redis::pipe();
                agree.set_nx("gantry:blobs", fresh).ignore().get("gantry:blobs");
                agree.query_async::<(String,)>(&mut store.confirmed()).await?.0
            }
        };
        let is_shared = match &blobs {
            Self::Folder(folder) => folder.has_mark(&mark),
            Self::Bucket(bucket) => bucket.has_mark(&mark).await?,
        };
        ensure!(
            is_shared,
            "this coordinator cannot see the blobs of the others on its Redis (it finds no `{mark}`); give them \
             all one shared `coordinator.blobs` folder, or one `coordinator.s3` bucket"
        );
        Ok(blobs)
    }

    /// Returns once the blob would survive a power cut.
    pub async fn put(&self, item: ItemId, content: Chunks) -> Result<BlobName> {
        match self {
            Self::Folder(folder) => folder.put(item, content).await,
            Self::Bucket(bucket) => bucket.put(item, content).await,
        }
        .map(BlobName)
        .context("cannot write to the blob store")
    }

    pub async fn get(&self, item: ItemId, BlobName(name): &BlobName) -> Result<Chunks> {
        match self {
            Self::Folder(folder) => folder.get(item, name).await,
            Self::Bucket(bucket) => bucket.get(item, name).await,
        }
    }

    pub async fn list(&self, item: ItemId) -> Result<Vec<BlobName>> {
        let names = match self {
            Self::Folder(folder) => folder.list(item),
            Self::Bucket(bucket) => bucket.list(item).await?,
        };
        Ok(names.into_iter().map(BlobName).collect())
    }

    /// Frees the room of a blob that nothing names.
    pub async fn discard(&self, item: ItemId, BlobName(name): &BlobName) -> Result<()> {
        match self {
            Self::Folder(folder) => folder.discard(item, name).await,
            Self::Bucket(bucket) => bucket.discard(item, name).await,
        }
    }

    pub async fn remove_all(&self, item: ItemId) -> Result<()> {
        match self {
            Self::Folder(folder) => folder.remove_all(item).await,
            Self::Bucket(bucket) => bucket.remove_all(item).await,
        }
    }
}
