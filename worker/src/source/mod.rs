//! The worker's cache of each repository's objects, filled from the coordinator.

pub mod entry;
mod job_packs;
mod object;
mod pack;
mod store;

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use futures::stream::BoxStream;
use gantry_proto::v1::{Source, fetch_source_request::Objects};
use job_packs::JobPacks;
pub use object::{Hasher, Id, Kind, Mode, Object, TreeEntry};
pub use pack::Pack;
pub use store::{Fetched, Reader, Store};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{disk, threads::blocking};

/// A cache only grows. Fetching it anew once in this many fetches costs little, and bounds it.
const MAX_PACKS: usize = 1000;
/// How many older commits a request offers when the anchor is missing.
const MAX_OLDER_COMMITS: usize = 4;

/// A file that tells the next job, or the next run, to fetch the cache anew.
const DAMAGED: &str = "damaged";

pub type Download = BoxStream<'static, io::Result<Bytes>>;

/// What a checkout shows. The fields are those of [`Source`].
#[derive(Clone, PartialEq)]
pub struct Revision {
    pub head: Id,
    pub tree: Id,
    pub anchor: Id,
    pub earlier: Vec<Id>,
    pub history: bool,
}

impl Revision {
    pub fn parse(source: &Source) -> io::Result<Self> {
        Ok(Self {
            head: source.head.parse()?,
            tree: source.tree.parse()?,
            anchor: source.anchor.parse()?,
            earlier: source.earlier.iter().map(|id| id.parse()).collect::<Result<_, _>>()?,
            history: source.history,
        })
    }

    /// A commit as it stands, with no history.
    pub fn at(commit: Id, repository: &SourceCache) -> io::Result<Self> {
        let read = repository.store.reader().read(commit);
        let tree = read.inspect_err(|error| repository.note_error(error))?.tree()?;
        Ok(Self { head: commit, tree, anchor: commit, earlier: Vec::new(), history: false })
    }
}

pub struct SourceCache {
    pub store: Store,
    job_packs: JobPacks,
    /// Jobs that start together mostly lack the same objects, so one fetches while the others wait.
    fetching: tokio::sync::Mutex<()>,
    damaged: AtomicBool,
    folder: PathBuf,
}

impl SourceCache {
    pub fn open(folder: PathBuf, scratch: PathBuf) -> io::Result<Self> {
        if folder.join(DAMAGED).exists() {
            disk::remove_path(&folder)?;
        }
        let (store, job_packs) = (Store::open(&folder)?, JobPacks::new(scratch));
        Ok(Self { store, job_packs, fetching: Default::default(), damaged: false.into(), folder })
    }

    /// The packs for the `.git` of a job at this revision.
    pub fn packs(&self, revision: &Revision) -> io::Result<[Arc<Pack>; 2]> {
        self.job_packs.packs(&mut self.store.reader(), revision)
    }

    /// Makes sure of the revision and of the snapshots of `others`, with at most one download.
    pub async fn complete<F: Future<Output = io::Result<Download>>>(
        self: &Arc<Self>,
        revision: &Revision,
        others: &[Id],
        download: impl FnOnce(Objects) -> F,
    ) -> io::Result<()> {
        if self.request(revision, others).is_none() {
            return Ok(());
        }
        let _fetching = self.fetching.lock().await;
        let Some(request) = self.request(revision, others) else { return Ok(()) };
        let pack = SyncIoBridge::new(StreamReader::new(download(request).await?));
        let commit = if revision.history { revision.head } else { revision.anchor };
        let (this, fetched) = (self.clone(), Fetched { commit, with_history: revision.history });
        blocking(move || this.store.add(pack, fetched)).await
    }

    /// `None` when nothing is missing.
    fn request(&self, revision: &Revision, others: &[Id]) -> Option<Objects> {
        let named = [revision.anchor, revision.head, revision.tree].into_iter().chain(others.iter().copied());
        let (mut have, missing): (Vec<_>, Vec<_>) = named.partition(|id| self.store.has(*id));
        let fetched = self.store.fetched();
        let histories: Vec<_> =
            fetched.iter().filter(|old| old.with_history && revision.history).map(|old| old.commit).collect();
        if missing.is_empty() && (!revision.history || histories.contains(&revision.head)) {
            return None;
        }
        if missing.contains(&revision.anchor) {
            let older = revision.earlier.iter().copied().chain(fetched.iter().map(|old| old.commit));
            have.splice(..0, older.filter(|id| self.store.has(*id)).take(MAX_OLDER_COMMITS));
        }
        let mut seen = std::collections::HashSet::from([Id::EMPTY_TREE]);
        have.retain(|id| seen.insert(*id));
        let digits = |ids: Vec<Id>| ids.iter().map(Id::to_string).collect();
        Some(Objects { have: digits(have), have_history: digits(histories) })
    }

    /// Takes note of an error from reading the objects, so that a damaged cache is fetched anew.
    pub fn note_error(&self, error: &io::Error) {
        if error.kind() == io::ErrorKind::InvalidData && !self.damaged.swap(true, Ordering::Relaxed) {
            let marked = std::fs::write(self.folder.join(DAMAGED), "");
            tracing::warn!(%error, ?marked, folder = ?self.folder, "a source cache will be fetched anew");
        }
    }

    /// Whether the cache should be fetched anew: it is damaged, deleted or full of past jobs' candidates.
    pub fn is_stale(&self) -> bool {
        self.damaged.load(Ordering::Relaxed) || self.store.packs() > MAX_PACKS || !self.folder.exists()
    }
}
