//! What is too large for Redis: candidates' objects, conversations and output.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use gantry_proto::CHUNK_BYTES;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::ids::{self, ItemId};
use crate::repo::Chunks;

/// A blob's name within its item. It is random, so a late writer never replaces what a state names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlobName(String);

#[derive(Clone)]
pub struct Blobs {
    root: PathBuf,
}

impl Blobs {
    pub fn open(root: &Path) -> Result<Self> {
        std::fs::create_dir_all(root)
            .with_context(|| format!("cannot create the blob folder {}", root.display()))?;
        Ok(Self { root: root.to_owned() })
    }

    /// Items share folders, so that storing a blob seldom has to make one durable.
    fn folder(&self, item: ItemId) -> PathBuf {
        self.root.join(&item.to_string()[..5])
    }

    fn path(&self, item: ItemId, name: &BlobName) -> PathBuf {
        self.folder(item).join(format!("{item}-{}", name.0))
    }

    /// Returns once the blob would survive a power cut.
    pub async fn put(&self, item: ItemId, mut content: Chunks) -> Result<BlobName> {
        let name = BlobName(ids::token()[..12].to_owned());
        let folder = self.folder(item);
        if !folder.exists() {
            tokio::fs::create_dir_all(&folder).await?;
            sync_folder(&self.root).await?;
        }
        let mut file = tokio::fs::File::create_new(self.path(item, &name)).await?;
        while let Some(chunk) = content.try_next().await? {
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        tokio::try_join!(file.sync_data(), sync_folder(&folder))?;
        Ok(name)
    }

    pub async fn get(&self, item: ItemId, name: &BlobName) -> Result<Chunks> {
        let path = self.path(item, name);
        let file =
            tokio::fs::File::open(&path).await.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(ReaderStream::with_capacity(file, CHUNK_BYTES).map_err(anyhow::Error::from).boxed())
    }

    pub async fn remove_all(&self, item: ItemId) -> Result<()> {
        let folder = self.folder(item);
        if folder.exists() {
            let (mut entries, prefix) = (tokio::fs::read_dir(&folder).await?, item.to_string());
            while let Some(entry) = entries.next_entry().await? {
                if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
                    tokio::fs::remove_file(entry.path()).await?;
                }
            }
        }
        Ok(())
    }
}

async fn sync_folder(path: &Path) -> std::io::Result<()> {
    tokio::fs::File::open(path).await?.sync_all().await
}
