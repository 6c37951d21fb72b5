//! Turns what the scan found into the change that a job made.

use std::{
    collections::BTreeMap,
    io::{self, Read},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use gantry_proto::v1::{Change, Limits, Uncarried, change::Kind};
use rustix::fs::{FileType, Stat, readlinkat};

use super::{
    Checkout,
    record::{Folder, Node, Origin, join},
    rules::Rules,
};
use crate::{
    Size, disk,
    source::{self, Hasher, Id, Mode},
};

/// After this many refusals the rest of the checkout is not looked at.
const MAX_UNCARRIED: usize = 100;
const MAX_PATH_BYTES: usize = 4000;

/// The content stays in the checkout until it is read.
pub struct Changes {
    root: OwnedFd,
    /// Deletions come first, so that a file and a folder can swap places.
    pub carried: Vec<Change>,
    pub uncarried: Vec<Uncarried>,
    /// The topmost of the new entries that are ignored, if they were asked for.
    pub ignored: Vec<Vec<u8>>,
}

impl Changes {
    pub fn content(&self, change: &Change) -> io::Result<Box<dyn Read + Send>> {
        open(self.root.as_fd(), &change.path, change.kind())
    }
}

fn open(root: BorrowedFd, path: &[u8], kind: Kind) -> io::Result<Box<dyn Read + Send>> {
    Ok(match kind {
        Kind::Deleted => Box::new(io::empty()),
        Kind::Link => Box::new(io::Cursor::new(readlinkat(root, path, [])?.into_bytes())),
        Kind::File | Kind::Executable => Box::new(disk::open_file(root, path)?),
    })
}

/// With `limits`, finds what to carry. Without, finds what is ignored.
pub fn find(checkout: &mut Checkout, root: BorrowedFd, limits: Option<&Limits>) -> io::Result<Changes> {
    let found =
        Changes { root: root.try_clone_to_owned()?, carried: vec![], uncarried: vec![], ignored: vec![] };
    let rules = Rules::new(root, &mut checkout.rules);
    let mut finder = Finder { root, limits, rules, lost: BTreeMap::new(), bytes: 0, found };
    finder.recorded(b"", &checkout.record, 0)?;
    let written = std::mem::take(&mut finder.found.carried);
    let mut files = written.len();
    if !finder.has_given_up() {
        for path in std::mem::take(&mut finder.lost).into_keys() {
            finder.carry(path, Kind::Deleted, 0, files);
            files += 1;
        }
    }
    finder.found.carried.extend(written);
    for path in std::mem::take(&mut finder.rules.refused) {
        finder.refuse(path, "it has too many ignore rules");
    }
    Ok(finder.found)
}

struct Finder<'a> {
    root: BorrowedFd<'a>,
    limits: Option<&'a Limits>,
    rules: Rules<'a>,
    /// Tracked files that are not as recorded, with their sizes. One with no stray at its path was deleted.
    lost: BTreeMap<Vec<u8>, (Mode, Id, u64)>,
    bytes: u64,
    found: Changes,
}

impl Finder<'_> {
    fn recorded(&mut self, path: &[u8], folder: &Folder, depth: usize) -> io::Result<()> {
        let strays = folder.strays.iter().map(|name| name.to_bytes()).filter(|name| *name != b".git");
        if folder.is_submodule() {
            strays.for_each(|name| self.refuse(join(path, name), "it is inside a submodule"));
            return Ok(());
        }
        self.rules.enter(path);
        for entry in &folder.entries {
            match &entry.node {
                _ if entry.name.to_bytes() == b".git" => {}
                node if entry.lost => self.lose(join(path, entry.name.to_bytes()), node),
                Node::Folder(child) if !child.clean => {
                    self.recorded(&join(path, entry.name.to_bytes()), child, depth + 1)?;
                }
                _ => {}
            }
        }
        for name in strays {
            self.stray(path, name, depth)?;
        }
        self.rules.leave();
        Ok(())
    }

    fn lose(&mut self, path: Vec<u8>, node: &Node) {
        match node {
            Node::File(Origin::Tracked(mode, id), stamp) => {
                self.lost.insert(path, (*mode, *id, stamp.size));
            }
            Node::Folder(folder) if folder.is_submodule() => self.refuse(path, "a submodule was removed"),
            Node::Folder(folder) if folder.contents.tracked.is_some() => {
                for entry in &folder.entries {
                    self.lose(join(&path, entry.name.to_bytes()), &entry.node);
                }
            }
            _ => {}
        }
    }

    fn stray(&mut self, folder: &[u8], name: &[u8], depth: usize) -> io::Result<()> {
        let path = join(folder, name);
        if name == b".git" || self.has_given_up() {
            return Ok(());
        }
        if path.len() > MAX_PATH_BYTES || depth >= disk::MAX_DEPTH {
            if !self.rules.ignores(&path, FileType::Unknown)? {
                self.refuse(path, "its path is too long or too deep");
            }
            return Ok(());
        }
        let stat = disk::stat(self.root, &path)?;
        let is_folder = disk::file_type(&stat) == FileType::Directory;
        let tracked = if is_folder { None } else { self.lost.remove(&path) };
        disk::unlock(self.root, &path, &stat)?;
        if tracked.is_none() && self.rules.ignores(&path, disk::file_type(&stat))? {
            self.found.ignored.extend(self.limits.is_none().then_some(path));
        } else if name.eq_ignore_ascii_case(b".git") {
            self.refuse(path, "git refuses this name");
        } else if is_folder {
            self.rules.enter(&path);
            for name in disk::names(disk::open_folder(self.root, &path)?)? {
                self.stray(&path, name?.to_bytes(), depth + 1)?;
            }
            self.rules.leave();
        } else if self.limits.is_some() {
            self.file(path, &stat, tracked)?;
        }
        Ok(())
    }

    fn file(&mut self, path: Vec<u8>, stat: &Stat, tracked: Option<(Mode, Id, u64)>) -> io::Result<()> {
        let (kind, mode) = match disk::file_type(stat) {
            FileType::Symlink => (Kind::Link, Mode::Link),
            FileType::RegularFile if stat.st_mode & 0o100 != 0 => (Kind::Executable, Mode::Executable),
            FileType::RegularFile => (Kind::File, Mode::File),
            other => {
                let what = match other {
                    FileType::Fifo => "a FIFO",
                    FileType::Socket => "a socket",
                    _ => "a device",
                };
                self.refuse(path, format!("it is {what}, which git cannot carry"));
                return Ok(());
            }
        };
        let size = stat.st_size as u64;
        if let Some((old_mode, id, old_size)) = tracked
            && (old_mode, old_size) == (mode, size)
        {
            let mut hasher = Hasher::object(source::Kind::Blob, size);
            io::copy(&mut open(self.root, &path, kind)?, &mut hasher)?;
            if hasher.finish() == id {
                return Ok(());
            }
        }
        self.carry(path, kind, size, self.found.carried.len());
        Ok(())
    }

    fn carry(&mut self, path: Vec<u8>, kind: Kind, size: u64, files_so_far: usize) {
        let Some(&Limits { change_files, change_bytes, .. }) = self.limits else { return };
        if files_so_far >= change_files as usize {
            self.refuse(path, format!("the change has more than {change_files} files"));
        } else if size > change_bytes - self.bytes {
            self.refuse(path, format!("its {} take the change past {}", Size(size), Size(change_bytes)));
        } else {
            self.bytes += size;
            self.found.carried.push(Change { path: path.into(), kind: kind.into(), size });
        }
    }

    fn refuse(&mut self, path: Vec<u8>, why: impl Into<String>) {
        if self.limits.is_some() && !self.has_given_up() {
            self.found.uncarried.push(Uncarried { path: path.into(), why: why.into() });
        }
    }

    fn has_given_up(&self) -> bool {
        self.found.uncarried.len() >= MAX_UNCARRIED
    }
}
