//! Recycled checkouts. A job costs what it changed, one pass of `stat`, and the difference to the next tree.

mod changes;
mod dotgit;
mod extra;
mod record;
mod rules;
mod scan;
mod sync;
#[cfg(test)]
mod tests;

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use changes::Changes;
pub use extra::Snapshot;
use gantry_proto::v1::Limits;
use record::Folder;
use rustix::fs::{CWD, fstat, futimens};
use sync::{DOT_GIT, Syncer, Want};

use crate::{
    disk,
    source::{Id, Mode, Revision, SourceCache},
    state::random_name,
};

/// The user that jobs run as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

pub struct Checkout {
    /// The folder is never replaced, since a waiting container has it mounted.
    path: PathBuf,
    owner: Owner,
    snapshot: Option<Arc<Snapshot>>,
    record: Folder,
    /// Whether a job may have changed the files since `record` was updated.
    exposed: bool,
    /// The head and the packs that `.git` was last given.
    git: Option<(Id, [Id; 2])>,
    rules: rules::Compiled,
    /// A nameless file on the same file system, whose times are that file system's clock.
    clock: File,
    settled_at: i64,
}

impl Checkout {
    /// Makes an empty checkout under `parent`.
    pub fn new(parent: &Path, owner: Owner, snapshot: Option<Arc<Snapshot>>) -> io::Result<Self> {
        let (clock, path) = (tempfile::tempfile_in(parent)?, parent.join(random_name()));
        fs::create_dir(&path)?;
        let (record, rules) = Default::default();
        Ok(Self { path, owner, snapshot, record, exposed: false, git: None, rules, clock, settled_at: 0 })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_empty(&self) -> bool {
        self.record.entries.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.record.bytes()
    }

    /// Makes the folder equal to a fresh checkout of the revision, whatever a job did to it.
    pub fn lay_out(&mut self, repository: &SourceCache, revision: &Revision) -> io::Result<()> {
        self.with_record(|this, root| {
            let snapshot = this.snapshot.as_deref();
            let sync = Syncer { root, owner: this.owner, repository, snapshot };
            let seen = snapshot.map(|snapshot| snapshot.tree).filter(|tree| repository.store.has(*tree));
            let want = Want {
                tracked: Some((Mode::Folder, revision.tree)),
                seen: seen.map(|tree| (Mode::Folder, tree)),
                extra: snapshot.map(|snapshot| &snapshot.files),
            };
            let altered = sync.run(b"", &mut this.record, want)?;

            let packs = repository.packs(revision)?;
            let git = Some((revision.head, packs.each_ref().map(|pack| pack.name)));
            if !altered && this.git == git {
                return Ok(());
            }
            let mut reader = repository.store.reader();
            let head_tree = reader.read(revision.head)?.tree()?;
            let index = dotgit::index(&mut reader, head_tree, &this.record, this.owner)?;
            let want = Want { extra: Some(&dotgit::layout(revision, &packs, index)?), ..Want::default() };
            sync.run(DOT_GIT.to_bytes(), this.record.child(DOT_GIT).ok_or(io::ErrorKind::NotFound)?, want)?;
            this.git = git;
            this.wait_for_clock_tick()
        })
        .inspect_err(|error| repository.note_error(error))
    }

    /// Call before a job starts. Whatever the job changes will have a later `ctime` than the one returned.
    pub fn expose(&mut self) -> i64 {
        self.exposed = true;
        self.settled_at
    }

    /// What the job changed. Its processes must be gone.
    pub fn changes(&mut self, limits: &Limits) -> io::Result<Changes> {
        self.with_record(|this, root| changes::find(this, root, Some(limits)))
    }

    /// Moves the ignored files that the job left into another folder, which uses the checkout up.
    pub fn move_ignored(&mut self, into: &Path) -> io::Result<()> {
        let found = self.with_record(|this, root| changes::find(this, root, None))?;
        self.forget();
        for path in found.ignored.iter().map(|path| Path::new(OsStr::from_bytes(path))) {
            fs::create_dir_all(into.join(path.parent().unwrap_or(path)))?;
            fs::rename(self.path.join(path), into.join(path))?;
        }
        Ok(())
    }

    /// Updates the record, then runs `work`. A failure discards the record, so the next layout starts afresh.
    fn with_record<T>(&mut self, work: impl FnOnce(&mut Self, BorrowedFd) -> io::Result<T>) -> io::Result<T> {
        let attempt = || {
            disk::unlock(CWD, &self.path, &disk::stat(CWD, &self.path)?)?;
            let root = disk::open_folder(CWD, &self.path)?;
            if std::mem::take(&mut self.exposed) {
                scan::scan(root.as_fd(), &mut self.record)?;
            }
            work(self, root.as_fd())
        };
        attempt().inspect_err(|_| self.forget())
    }

    fn forget(&mut self) {
        (self.record, self.exposed) = (Folder::default(), true);
    }

    /// File times can be coarse, and a write in the tick in which a stamp was taken would not show.
    fn wait_for_clock_tick(&mut self) -> io::Result<()> {
        let now = || {
            futimens(&self.clock, &sync::times(None))?;
            io::Result::Ok(disk::changed_at(&fstat(&self.clock)?))
        };
        let last_write = now()?;
        while now()? == last_write {
            std::thread::sleep(Duration::from_micros(200));
        }
        self.settled_at = last_write;
        Ok(())
    }
}
