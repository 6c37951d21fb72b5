//! The folder that holds a coordinator's mirrors.

use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::Result;
use tempfile::TempDir;

use super::Mirror;
use super::mirror::open_local;
use crate::ids;

pub struct Mirrors {
    root: PathBuf,
    drafts: PathBuf,
}

impl Mirrors {
    /// Removes the drafts of an earlier run, so no other process may use `root`.
    pub fn new(root: PathBuf) -> Self {
        LIMIT_MAPPING.call_once(limit_mapping);
        let drafts = root.join("drafts");
        let _ = std::fs::remove_dir_all(&drafts);
        Self { root, drafts }
    }

    pub fn open(&self, url: &str) -> Result<Mirror> {
        let key = ids::digest(url)[..32].to_owned();
        let kept = self.root.join(&key);
        let local = url.starts_with('/').then(|| PathBuf::from(url));
        let source = local.as_deref().map(open_local).transpose()?;
        if !kept.exists() {
            let fresh = self.make(source.as_ref().map(git2::Repository::commondir))?;
            std::fs::rename(&fresh, &kept)
                .or_else(|error| if kept.exists() { Ok(()) } else { Err(error) })?;
        }
        Ok(Mirror::new(key, self.make(Some(&kept))?, kept, local))
    }

    /// An empty repository that also has the objects of `lender`.
    fn make(&self, lender: Option<&Path>) -> Result<TempDir> {
        std::fs::create_dir_all(&self.drafts)?;
        let fresh = tempfile::tempdir_in(&self.drafts)?;
        let mut options = git2::RepositoryInitOptions::new();
        git2::Repository::init_opts(&fresh, options.bare(true).external_template(false))?;
        if let Some(lender) = lender.map(std::path::absolute).transpose()? {
            let objects = lender.join("objects");
            std::fs::write(
                fresh.path().join("objects/info/alternates"),
                objects.as_os_str().as_encoded_bytes(),
            )?;
            std::os::unix::fs::symlink(lender.join("shallow"), fresh.path().join("shallow"))?;
        }
        Ok(fresh)
    }
}

static LIMIT_MAPPING: Once = Once::new();

/// Left alone, libgit2 keeps gigabytes of packs mapped, so memory would follow the size of the changes.
#[allow(unsafe_code)]
fn limit_mapping() {
    // SAFETY: each call sets one global number, before the coordinator's threads open any repository.
    let set =
        unsafe { git2::opts::set_mwindow_size(8 << 20).and(git2::opts::set_mwindow_mapped_limit(64 << 20)) };
    if let Err(error) = set {
        tracing::warn!(%error, "cannot limit libgit2's memory");
    }
}
