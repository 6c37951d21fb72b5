//! Moves files in and out of the container, and changes their owner.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File, Metadata, Permissions},
    io::{self, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use crate::{
    Worker,
    frame::{self, Frame, Kind, PIECE},
};

/// What each file counts against the limit of a `Get`, apart from its content.
const FILE_COST: u64 = 512;

pub struct Files {
    open: Option<File>,
    /// In seconds, and rounded down far enough for coarse file times.
    started: i64,
    sealed: Option<BTreeSet<(PathBuf, u64, i64, i64)>>,
}

impl Files {
    pub fn new() -> Self {
        let started = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64 - 1);
        Self { open: None, started, sealed: None }
    }

    /// A program cannot be run while it is open for writing.
    pub fn close(&mut self) {
        self.open = None;
    }

    pub fn put(&mut self, order: &Frame) -> io::Result<()> {
        if order.kind == Kind::Content {
            return self.open.as_mut().map_or(Ok(()), |file| file.write_all(&order.data));
        }
        self.close();
        let fields: Vec<_> = order.fields().into_iter().map(path).collect();
        let mode = Permissions::from_mode(order.number);
        let made = fields[0].parent().map_or(Ok(()), fs::create_dir_all);
        made.and_then(|()| match (order.kind, &fields[..]) {
            (Kind::File, [path]) => self.open.insert(File::create(path)?).set_permissions(mode),
            (Kind::Folder, [path]) => fs::create_dir_all(path).and_then(|()| fs::set_permissions(path, mode)),
            (Kind::Link, [path, target]) => symlink(target, path),
            _ => Err(frame::malformed()),
        })
        .map_err(|error| io::Error::other(format!("cannot make {}: {error}", fields[0].display())))
    }

    /// Whether the seal is broken. Read-only files need a `chmod` before any write, and nobody can set the
    /// change time that it leaves, so a file that was put back as it was still shows.
    pub fn seal(&mut self, order: &Frame) -> bool {
        const COARSEST_TICK: Duration = Duration::from_millis(10);
        self.close();
        let state =
            walk(path(&order.data)).map(|(path, it)| (path, it.ino(), it.ctime(), it.ctime_nsec())).collect();
        if self.sealed.is_none() {
            std::thread::sleep(COARSEST_TICK);
        }
        *self.sealed.get_or_insert_with(|| BTreeSet::clone(&state)) != state
    }

    /// Older files are left alone: a change of owner would copy them out of the image's layers.
    pub fn own(&self, order: &Frame) -> io::Result<()> {
        let id = |field: &[u8]| String::from_utf8_lossy(field).parse().map_err(|_| frame::malformed());
        let [uid, gid, ref roots @ ..] = order.fields()[..] else { return Err(frame::malformed()) };
        let (uid, gid) = (id(uid)?, id(gid)?);
        for (path, metadata) in roots.iter().flat_map(|root| walk(path(root))) {
            if metadata.ctime() >= self.started && metadata.uid() != uid {
                lchown(path, Some(uid), Some(gid))?;
            }
        }
        Ok(())
    }
}

/// Sends the regular files at or under a path, each named relative to it.
pub fn get(order: &Frame, worker: &mut Worker) -> io::Result<()> {
    let root = path(&order.data);
    let mut left = u64::from(order.number) + FILE_COST;
    for (path, metadata) in walk(root).filter(|(_, metadata)| metadata.is_file()) {
        let name = path.strip_prefix(root).unwrap_or(&path).as_os_str().as_bytes();
        let Some(rest) = left.checked_sub(metadata.len() + name.len() as u64 + FILE_COST) else {
            return worker.send(Frame::bare(Kind::Done, 1));
        };
        left = rest;
        let Ok(file) = File::open(&path) else { continue };
        worker.send(Frame::new(Kind::File, 0o600, name))?;
        let (mut file, mut buffer) = (file.take(metadata.len()), vec![0; PIECE]);
        while let Ok(count @ 1..) = file.read(&mut buffer) {
            worker.send(Frame::new(Kind::Content, 0, &buffer[..count]))?;
        }
    }
    worker.send(Frame::bare(Kind::Done, 0))
}

/// Everything readable at or under `root`. Links are not followed.
fn walk(root: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let mut pending = vec![root.to_owned()];
    std::iter::from_fn(move || {
        loop {
            let path = pending.pop()?;
            let Ok(metadata) = path.symlink_metadata() else { continue };
            if metadata.is_dir() {
                pending.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
            }
            return Some((path, metadata));
        }
    })
}

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
