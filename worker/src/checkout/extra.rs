//! What a checkout holds beside its tree: `.git`, and the files that set-up left.

use std::{
    collections::BTreeMap,
    ffi::CString,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, FileType, readlinkat};

use crate::{disk, source::Id};

pub struct Extra {
    /// At one path of one checkout, the same id means the same content.
    pub id: u64,
    pub modified: Option<i64>,
    pub body: Body,
}

pub enum Body {
    Bytes(Vec<u8>),
    Copy(PathBuf),
    /// A copy of the file at the same path in the snapshot, with this mode.
    Snapshot(u32),
    Link(CString),
    Folder(BTreeMap<CString, Extra>),
}

impl Extra {
    pub fn new(identity: impl Hash, body: Body) -> Self {
        Self { id: BuildHasherDefault::<DefaultHasher>::new().hash_one(identity), modified: None, body }
    }

    pub fn text(text: String) -> Self {
        Self::new(text.clone(), Body::Bytes(text.into()))
    }

    pub fn folder(children: impl IntoIterator<Item = (CString, Self)>) -> Self {
        let children = BTreeMap::from_iter(children);
        let identity: Vec<_> = children.iter().map(|(name, child)| (name.clone(), child.id)).collect();
        Self::new(identity, Body::Folder(children))
    }

    /// `None` for what cannot be copied, such as a socket.
    fn load(parent: BorrowedFd, name: &CString, depth: usize) -> io::Result<Option<Self>> {
        let stat = disk::stat(parent, name)?;
        disk::unlock(parent, name, &stat)?;
        let extra = match disk::file_type(&stat) {
            FileType::RegularFile => Self::new((), Body::Snapshot(stat.st_mode & 0o755 | 0o600)),
            FileType::Symlink => Self::new((), Body::Link(readlinkat(parent, name, [])?)),
            FileType::Directory => Self::load_folder(disk::open_folder(parent, name)?.as_fd(), depth + 1)?,
            _ => return Ok(None),
        };
        Ok(Some(Self { modified: Some(disk::modified_at(&stat)), ..extra }))
    }

    fn load_folder(folder: BorrowedFd, depth: usize) -> io::Result<Self> {
        if depth > disk::MAX_DEPTH {
            return Err(io::Error::other(format!("folders are nested more than {} deep", disk::MAX_DEPTH)));
        }
        let mut children = Vec::new();
        for name in disk::names(folder)? {
            let name = name?;
            children.extend(Self::load(folder, &name, depth)?.map(|child| (name, child)));
        }
        Ok(Self::folder(children))
    }
}

/// What set-up left in its checkout.
pub struct Snapshot {
    pub(super) root: OwnedFd,
    pub(super) files: Extra,
    /// The tree that set-up saw. A file that is the same in a job's tree gets the time that it had then, and
    /// any other a new one, so build tools redo just what has changed.
    pub(super) tree: Id,
    pub(super) tree_time: i64,
}

impl Snapshot {
    pub fn load(folder: &Path, tree: Id, tree_time: i64) -> io::Result<Self> {
        let root = disk::open_folder(CWD, folder)?;
        Ok(Self { files: Extra::load_folder(root.as_fd(), 0)?, root, tree, tree_time })
    }
}
