//! Blobs in a folder. An item's are numbered from zero, so removing them needs no listing.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use gantry_proto::CHUNK_BYTES;
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;
use tokio_util::io::ReaderStream;

use crate::ids::ItemId;
use crate::repo::Chunks;

pub struct Folder(PathBuf);

fn names(item: ItemId) -> impl Iterator<Item = String> {
    (0u64..).map(move |number| format!("{item}-{number}"))
}

impl Folder {
    pub(super) fn open(root: PathBuf) -> Result<Self> {
        fs::create_dir_all(&root)
            .with_context(|| format!("cannot create the blob folder {}", root.display()))?;
        Ok(Self(root))
    }

    pub(super) async fn mark(&self, mark: &str) -> Result<()> {
        fs::create_dir(self.0.join(mark)).with_context(|| format!("cannot write to {}", self.0.display()))?;
        Ok(sync_folder(&self.0).await?)
    }

    pub(super) fn has_mark(&self, mark: &str) -> bool {
        self.0.join(mark).exists()
    }

    /// Items share folders, so that storing a blob seldom has to make one durable.
    fn of(&self, item: ItemId) -> PathBuf {
        self.0.join(&item.to_string()[..5])
    }

    pub(super) async fn put(&self, item: ItemId, mut content: Chunks) -> Result<String> {
        let (root, folder) = (self.0.clone(), self.of(item));
        let (name, file) = spawn_blocking(move || create_next(&root, &folder, item)).await??;
        let (mut file, folder) = (tokio::fs::File::from_std(file), self.of(item));
        let write = async {
            while let Some(chunk) = content.try_next().await? {
                file.write_all(&chunk).await?;
            }
            file.flush().await?;
            anyhow::Ok(tokio::try_join!(file.sync_data(), sync_folder(&folder))?)
        };
        if let Err(error) = write.await {
            // The start of a blob would only fill the disk further at each try.
            self.discard(item, &name).await?;
            return Err(error.context(folder.display().to_string()));
        }
        Ok(name)
    }

    pub(super) fn list(&self, item: ItemId) -> Vec<String> {
        names(item).take_while(|name| self.of(item).join(name).exists()).collect()
    }

    /// The file stays, empty, so that the numbers have no gap.
    pub(super) async fn discard(&self, item: ItemId, name: &str) -> Result<()> {
        Ok(tokio::fs::write(self.of(item).join(name), "").await?)
    }

    pub(super) async fn get(&self, item: ItemId, name: &str) -> Result<Chunks> {
        let path = self.of(item).join(name);
        let file =
            tokio::fs::File::open(&path).await.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(ReaderStream::with_capacity(file, CHUNK_BYTES).map_err(anyhow::Error::from).boxed())
    }

    pub(super) async fn remove_all(&self, item: ItemId) -> Result<()> {
        let folder = self.of(item);
        let paths: Vec<_> = self.list(item).iter().map(|name| folder.join(name)).collect();
        let remove = move || {
            // From the last, so that a crash leaves no gap.
            paths.iter().rev().try_for_each(fs::remove_file)?;
            // This fails, as it should, while other items have blobs there.
            let _ = fs::remove_dir(folder);
            Ok(())
        };
        spawn_blocking(remove).await?
    }
}

fn create_next(root: &Path, folder: &Path, item: ItemId) -> io::Result<(String, File)> {
    let mut names = names(item).peekable();
    while let Some(name) = names.peek() {
        match File::create_new(folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => drop(names.next()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                fs::create_dir_all(folder)?;
                File::open(root)?.sync_all()?;
            }
            file => return Ok((name.clone(), file?)),
        }
    }
    Err(ErrorKind::StorageFull.into())
}

async fn sync_folder(path: &Path) -> io::Result<()> {
    tokio::fs::File::open(path).await?.sync_all().await
}
