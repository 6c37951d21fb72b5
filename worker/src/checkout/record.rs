//! What the worker knows to be in a checkout. It lives in memory, where no job can reach it.

use std::ffi::{CStr, CString};

use rustix::fs::Stat;

use crate::{
    disk,
    source::{Id, Mode},
};

/// An entry whose stamp is the same has not been touched: every change moves `changed`, which cannot be set.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub changed: i64,
    pub modified: i64,
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        let (changed, modified) = (disk::changed_at(stat), disk::modified_at(stat));
        Self { inode: stat.st_ino, size: stat.st_size as u64, changed, modified }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Tracked(Mode, Id),
    /// The id of an [`Extra`](super::extra::Extra).
    Extra(u64),
}

pub struct Entry {
    pub name: CString,
    pub node: Node,
    /// Whether the scan found the entry changed or gone. Whatever has its name now is in the folder's `strays`.
    pub lost: bool,
}

pub enum Node {
    /// A file or a link.
    File(Origin, Stamp),
    Folder(Box<Folder>),
}

/// What was last laid out in a folder.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Contents {
    /// A tree, or a submodule's commit.
    pub tracked: Option<(Mode, Id)>,
    pub extra: Option<u64>,
}

#[derive(Default)]
pub struct Folder {
    pub contents: Contents,
    /// `None` when its own names or attributes may have changed.
    pub stamp: Option<Stamp>,
    /// Tracked entries come first, in git's order.
    pub entries: Vec<Entry>,
    /// Names on disk that are new or have changed since the layout.
    pub strays: Vec<CString>,
    /// Whether everything at and below it is as recorded.
    pub clean: bool,
}

impl Folder {
    pub fn is_submodule(&self) -> bool {
        matches!(self.contents.tracked, Some((Mode::Submodule, _)))
    }

    pub fn child(&mut self, name: &CStr) -> Option<&mut Folder> {
        self.entries.iter_mut().rev().find_map(|entry| match &mut entry.node {
            Node::Folder(folder) if *entry.name == *name => Some(&mut **folder),
            _ => None,
        })
    }

    /// Roughly the disk space that it takes.
    pub fn bytes(&self) -> u64 {
        const BLOCK: u64 = 4096;
        let bytes = self.entries.iter().map(|entry| match &entry.node {
            Node::File(_, stamp) => stamp.size.next_multiple_of(BLOCK),
            Node::Folder(folder) => folder.bytes(),
        });
        BLOCK + bytes.sum::<u64>()
    }
}

/// A path within the checkout. The root's is empty.
pub fn join(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.to_vec() } else { [folder, b"/", name].concat() }
}

/// The same path, as a system call takes it.
pub fn or_dot(path: &[u8]) -> &[u8] {
    if path.is_empty() { b"." } else { path }
}
