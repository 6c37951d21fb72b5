//! File operations on folders that a job could write to. None follows a link.

use std::{
    ffi::CString,
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat},
    io::Errno,
    path::Arg,
};

/// The deepest nesting that is laid out, carried or measured.
pub const MAX_DEPTH: usize = 256;
pub const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;
/// Empty files use up a disk too.
const MIN_ENTRY_BYTES: u64 = 1024;

pub fn open_folder(parent: impl AsFd, path: impl Arg) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, path, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Opens a path that is known to be a regular file.
pub fn open_file(parent: impl AsFd, path: impl Arg) -> io::Result<std::fs::File> {
    Ok(fs::openat(parent, path, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}

pub fn stat(parent: impl AsFd, path: impl Arg) -> rustix::io::Result<Stat> {
    fs::statat(parent, path, AtFlags::SYMLINK_NOFOLLOW)
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// When the entry last changed, in nanoseconds. No job can set this.
pub fn changed_at(stat: &Stat) -> i64 {
    nanoseconds(stat.st_ctime, stat.st_ctime_nsec as i64)
}

pub fn modified_at(stat: &Stat) -> i64 {
    nanoseconds(stat.st_mtime, stat.st_mtime_nsec as i64)
}

fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.saturating_mul(NANOS_PER_SECOND).saturating_add(fraction)
}

/// Gives the owner back the access that a worker which is not root needs. No process may be at work there.
pub fn unlock(parent: impl AsFd, path: impl Arg, stat: &Stat) -> io::Result<()> {
    let needed = match file_type(stat) {
        FileType::Directory => 0o700,
        FileType::RegularFile => 0o400,
        _ => 0,
    };
    if stat.st_mode & needed != needed {
        fs::chmodat(parent, path, Mode::from_raw_mode(stat.st_mode & 0o777 | needed), AtFlags::empty())?;
    }
    Ok(())
}

pub fn names(folder: impl AsFd) -> io::Result<impl Iterator<Item = io::Result<CString>>> {
    let names = Dir::read_from(folder)?.map(|entry| Ok(entry?.file_name().to_owned()));
    Ok(names.filter(|name| !name.as_ref().is_ok_and(|name| matches!(name.to_bytes(), b"." | b".."))))
}

/// Removes an entry, whatever its modes and depth. No process may be at work there.
pub fn remove(parent: impl AsFd, name: impl Arg) -> io::Result<()> {
    let name = name.into_c_str()?.into_owned();
    if !is_left_as_folder(&parent, &name)? {
        return Ok(());
    }
    // One folder is open at a time. Each level holds the folders still to empty; its last is the way down.
    let mut here = open_folder(&parent, c".")?;
    let mut levels = vec![vec![name]];
    while let Some(level) = levels.last() {
        if let Some(name) = level.last() {
            unlock(&here, name, &stat(&here, name)?)?;
            here = open_folder(&here, name)?;
            let mut folders = Vec::new();
            for name in names(&here)? {
                let name = name?;
                if is_left_as_folder(&here, &name)? {
                    folders.push(name);
                }
            }
            levels.push(folders);
        } else {
            levels.pop();
            if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
                here = open_folder(&here, c"..")?;
                fs::unlinkat(&here, emptied, AtFlags::REMOVEDIR)?;
            }
        }
    }
    Ok(())
}

/// Removes the entry unless it is a folder.
fn is_left_as_folder(parent: impl AsFd, name: &CString) -> io::Result<bool> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(false),
        Err(Errno::ISDIR) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

pub fn remove_path(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    remove(std::fs::File::open(parent)?, name)
}

/// Removes one of the worker's own folders, and logs a failure. The next start tries again.
pub fn discard(path: &Path) {
    match remove_path(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!(path = %path.display(), %error, "cannot remove a folder; remove it as root");
        }
        _ => {}
    }
}

pub fn free_bytes(path: &Path) -> io::Result<u64> {
    let space = fs::statvfs(path)?;
    Ok(space.f_bavail.saturating_mul(space.f_frsize))
}

/// What has been written to a folder.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Written {
    pub bytes: u64,
    pub last_change: i64,
}

/// Adds up the entries that changed after `since`, as far as they can be read. A job may be at work there.
pub fn written(path: &Path, since: i64) -> Written {
    fn add(parent: impl AsFd, name: impl Arg + Copy, since: i64, depth: usize, sum: &mut Written) {
        let Ok(stat) = stat(&parent, name) else { return };
        if changed_at(&stat) > since {
            sum.bytes += (stat.st_blocks as u64 * BLOCK_BYTES).max(MIN_ENTRY_BYTES);
            sum.last_change = sum.last_change.max(changed_at(&stat));
        }
        if file_type(&stat) == FileType::Directory
            && depth <= MAX_DEPTH
            && let Ok(folder) = open_folder(parent, name)
        {
            for name in names(folder.as_fd()).into_iter().flatten().map_while(Result::ok) {
                add(folder.as_fd(), name.as_c_str(), since, depth + 1, sum);
            }
        }
    }
    let mut sum = Written::default();
    add(CWD, path, since, 0, &mut sum);
    sum
}
