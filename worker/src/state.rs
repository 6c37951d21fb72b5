//! The state folder.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::{StartError, disk};

pub struct State {
    pub worker: String,
    /// Whether no worker has used the folder before.
    pub is_new: bool,
    pub sources: PathBuf,
    pub environments: PathBuf,
    /// This run's checkouts and temporary files.
    pub scratch: PathBuf,
    _lock: File,
}

impl State {
    pub fn lock(folder: &Path) -> Result<Self, StartError> {
        let open = || {
            let root = private(folder.into())?;
            let mut identity =
                File::options().read(true).append(true).create(true).open(root.join("identity"))?;
            match identity.try_lock() {
                Err(TryLockError::WouldBlock) => return Ok(None),
                locked => locked?,
            }
            let mut worker = String::new();
            let is_new = identity.read_to_string(&mut worker)? == 0;
            if is_new {
                worker = new_name();
                identity.write_all(worker.as_bytes())?;
            }
            io::Result::Ok(Some(Self {
                worker: worker.trim().into(),
                is_new,
                sources: private(root.join("sources"))?,
                environments: private(root.join("environments"))?,
                scratch: private(root.join("scratch").join(random_name()))?,
                _lock: identity,
            }))
        };
        let state = open().map_err(|source| StartError::State { path: folder.into(), source })?;
        state.ok_or_else(|| StartError::Locked(folder.into()))
    }

    /// The scratch folders of runs that did not end in order.
    pub fn leftovers(&self) -> Vec<PathBuf> {
        let runs = self.scratch.parent().into_iter().flat_map(children);
        runs.filter(|run| *run != self.scratch).collect()
    }

    /// Makes the folders that someone has deleted, and says whether there were any.
    pub fn restore(&self) -> io::Result<bool> {
        let folders = [&self.sources, &self.environments, &self.scratch];
        let missing: Vec<_> = folders.into_iter().filter(|folder| !folder.exists()).collect();
        missing.iter().try_for_each(|folder| private(folder.into()).map(drop))?;
        Ok(!missing.is_empty())
    }

    /// On the disk that holds the folder, or would.
    pub fn free_bytes(&self) -> u64 {
        self.scratch.ancestors().find_map(|folder| disk::free_bytes(folder).ok()).unwrap_or(0)
    }
}

fn private(path: PathBuf) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(&path).and_then(|()| path.canonicalize())
}

pub fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn random_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// Starts with the host's name, for people who list the workers.
fn new_name() -> String {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().to_lowercase();
    let host: String = host.chars().take_while(|c| c.is_ascii_alphanumeric() || *c == '-').take(32).collect();
    format!("{host}-{}", &random_name()[..12]).trim_start_matches('-').into()
}
