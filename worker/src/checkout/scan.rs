//! The one pass over a checkout after a job. It tells both what to report and what to undo.

use std::{collections::HashSet, io, os::fd::BorrowedFd};

use rustix::{
    fs::{FileType, fstat, fstatfs},
    io::Errno,
};

use super::record::{Folder, Node, Stamp, join, or_dot};
use crate::{disk, parallel};

/// Marks what is not as recorded. A folder is listed only if its own stamp has moved.
///
/// No process may be at work in the checkout: each folder is checked to be one before a path leads through it.
pub fn scan(root: BorrowedFd, record: &mut Folder) -> io::Result<()> {
    // On tmpfs a write through a memory mapping moves no time, so every file has to be read.
    let stamps_tell = fstatfs(root)?.f_type != libc::TMPFS_MAGIC;
    parallel::walk((Vec::new(), &mut *record), Default::default, |(): &mut (), (path, folder), more| {
        let here = disk::open_folder(root, or_dot(&path))?;
        if folder.stamp != Some(Stamp::of(&fstat(&here)?)) {
            folder.stamp = None;
            let recorded: HashSet<_> = folder.entries.iter().map(|entry| &entry.name).collect();
            for name in disk::names(&here)? {
                folder.strays.extend(Some(name?).filter(|name| !recorded.contains(name)));
            }
        }
        folder.clean = folder.stamp.is_some();
        for entry in &mut folder.entries {
            let found = match disk::stat(&here, &entry.name) {
                Err(Errno::NOENT) => None,
                found => Some(found?),
            };
            match (&mut entry.node, found) {
                (Node::File(_, stamp), Some(stat)) if stamps_tell && *stamp == Stamp::of(&stat) => {}
                (Node::Folder(child), Some(stat)) if disk::file_type(&stat) == FileType::Directory => {
                    disk::unlock(&here, &entry.name, &stat)?;
                    more.push((join(&path, entry.name.to_bytes()), &mut **child));
                }
                _ => {
                    (entry.lost, folder.clean) = (true, false);
                    folder.strays.extend(found.map(|_| entry.name.clone()));
                }
            }
        }
        Ok(())
    })?;
    settle(record);
    Ok(())
}

/// Makes a folder unclean if one below it is.
fn settle(folder: &mut Folder) -> bool {
    for entry in &mut folder.entries {
        if let Node::Folder(child) = &mut entry.node {
            folder.clean &= settle(child);
        }
    }
    folder.clean
}
