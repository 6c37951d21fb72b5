//! Makes a folder contain what is wanted, touching only what the record says is different.

use std::{
    collections::{HashMap, HashSet},
    ffi::{CStr, CString},
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd},
};

use rustix::fs::{self, AtFlags, Gid, IFlags, OFlags, Timespec, Timestamps, Uid};

use super::{
    Owner,
    extra::{Body, Extra, Snapshot},
    record::{Contents, Entry, Folder, Node, Origin, Stamp, join, or_dot},
};
use crate::{
    disk, parallel,
    source::{Id, Mode, Reader, SourceCache},
};

pub const DOT_GIT: &CStr = c".git";

/// Writes a new file's content.
type Fill<'a> = &'a mut dyn FnMut(&mut File) -> io::Result<()>;

/// What is wanted at one path.
#[derive(Clone, Copy, Default)]
pub struct Want<'a> {
    pub tracked: Option<(Mode, Id)>,
    /// What was tracked at this path when set-up ran.
    pub seen: Option<(Mode, Id)>,
    pub extra: Option<&'a Extra>,
}

impl Want<'_> {
    /// `None` for a folder.
    fn file(&self) -> Option<Origin> {
        match (self.tracked, self.extra) {
            (Some((Mode::Folder | Mode::Submodule, _)), _) => None,
            (Some((mode, id)), _) => Some(Origin::Tracked(mode, id)),
            (None, Some(Extra { body: Body::Folder(_), .. }) | None) => None,
            (None, Some(extra)) => Some(Origin::Extra(extra.id)),
        }
    }

    fn is_met_by(&self, folder: &Folder) -> bool {
        folder.clean && folder.contents == self.contents()
    }

    fn contents(&self) -> Contents {
        Contents { tracked: self.tracked, extra: self.extra.map(|extra| extra.id) }
    }
}

struct Task<'a> {
    path: Vec<u8>,
    folder: &'a mut Folder,
    want: Want<'a>,
}

pub struct Syncer<'a> {
    pub root: BorrowedFd<'a>,
    pub owner: Owner,
    pub repository: &'a SourceCache,
    pub snapshot: Option<&'a Snapshot>,
}

impl Syncer<'_> {
    /// Whether anything had to be done. The root gets a `.git` folder, whose content is left for a second call.
    pub fn run(&self, path: &[u8], folder: &mut Folder, want: Want) -> io::Result<bool> {
        if want.is_met_by(folder) {
            return Ok(false);
        }
        let first = Task { path: path.to_vec(), folder, want };
        let new_reader = || self.repository.store.reader();
        parallel::walk(first, new_reader, |reader, task, more| self.folder(reader, task, more))?;
        Ok(true)
    }

    fn folder<'t>(&self, reader: &mut Reader, task: Task<'t>, more: &mut Vec<Task<'t>>) -> io::Result<()> {
        let Task { path, folder, want } = task;
        if path.iter().filter(|byte| **byte == b'/').count() >= disk::MAX_DEPTH {
            let why = format!("the tree is nested more than {} deep", disk::MAX_DEPTH);
            return Err(io::Error::new(io::ErrorKind::InvalidFilename, why));
        }
        let here = disk::open_folder(self.root, or_dot(&path))?;
        let here = here.as_fd();
        let mut altered =
            folder.stamp.is_none() || !folder.strays.is_empty() || folder.contents != want.contents();
        if folder.stamp.is_none() {
            self.scrub(here)?;
        }
        for stray in std::mem::take(&mut folder.strays) {
            disk::remove(here, stray)?;
        }

        let mut wanted = self.children(reader, want)?;
        wanted.extend(path.is_empty().then(|| (DOT_GIT.into(), Want::default())));
        let present = folder.entries.drain(..).filter(|entry| !entry.lost);
        let mut present: HashMap<_, _> = present.map(|entry| (entry.name, entry.node)).collect();
        folder.entries.reserve_exact(wanted.len());
        let mut wants = Vec::with_capacity(wanted.len());
        for (name, want) in wanted {
            let node = match (present.remove(&name), want.file()) {
                (Some(Node::File(origin, stamp)), file) if file == Some(origin) => Node::File(origin, stamp),
                (Some(node @ Node::Folder(_)), None) => node,
                (other, _) => {
                    altered = true;
                    other.map_or(Ok(()), |_| disk::remove(here, &name))?;
                    self.create(reader, here, &path, &name, want).map_err(|error| {
                        let path = join(&path, name.to_bytes());
                        io::Error::new(error.kind(), format!("{}: {error}", path.escape_ascii()))
                    })?
                }
            };
            folder.entries.push(Entry { name, node, lost: false });
            wants.push(want);
        }
        present.into_keys().try_for_each(|name| disk::remove(here, name))?;
        if altered {
            fs::futimens(here, &times(self.time(want)))?;
            folder.stamp = Some(Stamp::of(&fs::fstat(here)?));
        }
        (folder.contents, folder.clean) = (want.contents(), true);

        for (entry, want) in folder.entries.iter_mut().zip(wants) {
            if let Node::Folder(folder) = &mut entry.node
                && want.contents() != Contents::default()
                && !want.is_met_by(folder)
            {
                more.push(Task { path: join(&path, entry.name.to_bytes()), folder, want });
            }
        }
        Ok(())
    }

    /// The tree's entries, then the extra entries whose names the tree does not use.
    fn children<'t>(&self, reader: &mut Reader, want: Want<'t>) -> io::Result<Vec<(CString, Want<'t>)>> {
        let mut read = |at: Option<(Mode, Id)>| match at {
            Some((Mode::Folder, tree)) => reader.read(tree),
            _ => reader.read(Id::EMPTY_TREE),
        };
        let (tree, seen) = (read(want.tracked)?, read(want.seen)?);
        let seen: HashMap<_, _> = seen.entries()?.iter().map(|old| (old.name, (old.mode, old.id))).collect();
        let extras = match want.extra {
            Some(Extra { body: Body::Folder(extras), .. }) => Some(extras),
            _ => None,
        };
        let mut children = Vec::new();
        for entry in tree.entries()? {
            let name = CString::new(entry.name)?;
            let extra = extras.filter(|_| entry.mode == Mode::Folder).and_then(|extras| extras.get(&name));
            let (tracked, seen) = (Some((entry.mode, entry.id)), seen.get(entry.name).copied());
            children.push((name, Want { tracked, seen, extra }));
        }
        if let Some(extras) = extras {
            let taken: HashSet<_> = children.iter().map(|(name, _)| name.clone()).collect();
            for (name, extra) in extras.iter().filter(|(name, _)| !taken.contains(*name)) {
                children.push((name.clone(), Want { extra: Some(extra), ..Want::default() }));
            }
        }
        Ok(children)
    }

    /// Never opens what is there already, so no link is followed and no inode is shared.
    fn create(
        &self,
        reader: &mut Reader,
        here: BorrowedFd,
        path: &[u8],
        name: &CStr,
        want: Want,
    ) -> io::Result<Node> {
        let Some(origin) = want.file() else {
            fs::mkdirat(here, name, fs::Mode::RWXU)?;
            return Ok(Node::Folder(Box::default()));
        };
        let file = |mode, fill: Fill| self.write_file(here, name, mode, want, fill);
        let copy = |mode, mut from: File| file(mode, &mut |to| io::copy(&mut from, to).map(drop));
        let stamp = match (origin, want.extra.map(|extra| &extra.body), self.snapshot) {
            (Origin::Tracked(Mode::Link, id), ..) => {
                self.write_link(here, name, &reader.read(id)?.data, want)
            }
            (Origin::Tracked(mode, id), ..) => file(mode as u32 & 0o777, &mut |to| reader.copy(id, to)),
            (_, Some(Body::Link(target)), _) => self.write_link(here, name, target.to_bytes(), want),
            (_, Some(Body::Bytes(bytes)), _) => file(0o644, &mut |to| to.write_all(bytes)),
            (_, Some(Body::Copy(from)), _) => copy(0o644, File::open(from)?),
            (_, Some(Body::Snapshot(mode)), Some(snapshot)) => {
                copy(*mode, disk::open_file(&snapshot.root, join(path, name.to_bytes()))?)
            }
            _ => Err(io::ErrorKind::InvalidInput.into()),
        };
        Ok(Node::File(origin, stamp?))
    }

    fn write_file(
        &self,
        here: BorrowedFd,
        name: &CStr,
        mode: u32,
        want: Want,
        fill: Fill,
    ) -> io::Result<Stamp> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = fs::Mode::from(mode);
        let mut file = File::from(fs::openat(here, name, flags, mode)?);
        fill(&mut file)?;
        self.give(file.as_fd())?;
        if let Some(time) = self.time(want) {
            fs::futimens(&file, &times(Some(time)))?;
        }
        let mut stat = fs::fstat(&file)?;
        // The worker's umask took some of the mode.
        if fs::Mode::from_raw_mode(stat.st_mode) != mode {
            fs::fchmod(&file, mode)?;
            stat = fs::fstat(&file)?;
        }
        Ok(Stamp::of(&stat))
    }

    fn write_link(&self, here: BorrowedFd, name: &CStr, target: &[u8], want: Want) -> io::Result<Stamp> {
        let (uid, gid) = self.ids();
        fs::symlinkat(target, here, name)?;
        fs::chownat(here, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
        fs::utimensat(here, name, &times(self.time(want)), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(Stamp::of(&disk::stat(here, name)?))
    }

    /// Gives a folder the attributes of a new one.
    fn scrub(&self, folder: BorrowedFd) -> io::Result<()> {
        // A file system without extended attributes or flags has none to remove.
        let mut names = vec![0; fs::flistxattr_query(folder).unwrap_or(0)];
        if !names.is_empty() {
            let length = fs::flistxattr(folder, &mut names[..])?;
            for name in names[..length].split(|byte| *byte == 0) {
                if name.starts_with(b"user.") || name.starts_with(b"system.posix_acl") {
                    fs::fremovexattr(folder, name)?;
                }
            }
        }
        let settable = IFlags::SYNC | IFlags::DIRSYNC | IFlags::NOATIME | IFlags::NODUMP | IFlags::TOPDIR;
        if let Some(flags) = fs::ioctl_getflags(folder).ok().filter(|flags| flags.intersects(settable)) {
            fs::ioctl_setflags(folder, flags - settable)?;
        }
        self.give(folder)?;
        Ok(fs::fchmod(folder, 0o755.into())?)
    }

    fn give(&self, file: BorrowedFd) -> io::Result<()> {
        let (uid, gid) = self.ids();
        Ok(fs::fchown(file, uid, gid)?)
    }

    fn ids(&self) -> (Option<Uid>, Option<Gid>) {
        (Some(Uid::from_raw(self.owner.uid)), Some(Gid::from_raw(self.owner.gid)))
    }

    /// `None` for the present time.
    fn time(&self, want: Want) -> Option<i64> {
        match want.tracked {
            Some(_) => self.snapshot.filter(|_| want.seen == want.tracked).map(|snapshot| snapshot.tree_time),
            None => want.extra?.modified,
        }
    }
}

pub fn times(nanoseconds: Option<i64>) -> Timestamps {
    let time = nanoseconds.map_or(Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW }, |time| Timespec {
        tv_sec: time.div_euclid(disk::NANOS_PER_SECOND),
        tv_nsec: time.rem_euclid(disk::NANOS_PER_SECOND),
    });
    Timestamps { last_access: time, last_modification: time }
}
