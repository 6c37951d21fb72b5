//! Which objects a job's `.git` holds: a large pack that many jobs share, and a small one for the rest.

use std::{
    collections::{HashMap, HashSet},
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use super::{
    Revision,
    object::{Id, Mode},
    pack::Pack,
    store::Reader,
};
use crate::threads::lock;

/// Past this many objects, a new shared pack is cheaper than topping up an old one for every job.
const MAX_TOP_UP: usize = 1000;
const KEPT_BASES: usize = 3;
const KEPT_TOP_UPS: usize = 8;

/// The snapshot of one commit, or its whole history.
struct SharedPack {
    tip: Id,
    /// Empty for a snapshot, whose pack has only trees and blobs.
    commits: HashSet<Id>,
    pack: Arc<Pack>,
    top_ups: Mutex<Vec<(Id, Arc<Pack>)>>,
}

pub struct JobPacks {
    folder: PathBuf,
    /// The newest first.
    bases: Mutex<Vec<Arc<SharedPack>>>,
}

impl JobPacks {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, bases: Mutex::default() }
    }

    pub fn packs(&self, reader: &mut Reader, revision: &Revision) -> io::Result<[Arc<Pack>; 2]> {
        let Revision { head, anchor, history, .. } = *revision;
        let mut tried = Vec::new();
        loop {
            // The lock is held while a base is written, so that jobs which start together write one.
            let mut bases = lock(&self.bases);
            let suits = |base: &&Arc<SharedPack>| {
                !tried.contains(&base.tip)
                    && base.commits.is_empty() != history
                    && (history || [head, anchor].iter().chain(&revision.earlier).any(|id| *id == base.tip))
            };
            let (base, is_new) = match bases.iter().find(suits) {
                Some(base) => (base.clone(), false),
                None => {
                    let base = Arc::new(self.write_base(reader, revision)?);
                    bases.insert(0, base.clone());
                    bases.truncate(KEPT_BASES);
                    (base, true)
                }
            };
            drop(bases);
            if let Some((_, top_up)) = lock(&base.top_ups).iter().find(|(commit, _)| *commit == head) {
                return Ok([base.pack.clone(), top_up.clone()]);
            }
            let is_best = is_new || base.tip == anchor;
            match missing_from(&base, reader, head)?.filter(|ids| is_best || ids.len() <= MAX_TOP_UP) {
                None => tried.push(base.tip),
                Some(ids) => {
                    let top_up = Arc::new(Pack::write(reader, &ids, &self.folder)?);
                    let mut top_ups = lock(&base.top_ups);
                    top_ups.insert(0, (head, top_up.clone()));
                    top_ups.truncate(KEPT_TOP_UPS);
                    return Ok([base.pack.clone(), top_up]);
                }
            }
        }
    }

    fn write_base(&self, reader: &mut Reader, revision: &Revision) -> io::Result<SharedPack> {
        let (mut tip, mut commits, mut ids) = (revision.anchor, HashSet::new(), HashSet::new());
        if revision.history {
            commits = ancestry(reader, revision.head, &HashSet::new())?.0;
            if !commits.contains(&tip) {
                tip = revision.head;
            } else if tip != revision.head {
                commits = ancestry(reader, tip, &HashSet::new())?.0;
            }
            ids = objects_of(reader, &commits)?;
        } else {
            let tree = reader.read(tip)?.tree()?;
            add_difference(reader, tree, None, &mut ids)?;
        }
        let pack = Arc::new(Pack::write(reader, &ids, &self.folder)?);
        Ok(SharedPack { tip, commits, pack, top_ups: Mutex::default() })
    }
}

/// What a job at `head` needs beyond the base. `None` if the base is a history that `head` does not have.
fn missing_from(base: &SharedPack, reader: &mut Reader, head: Id) -> io::Result<Option<HashSet<Id>>> {
    if base.commits.is_empty() {
        let (new, old, mut ids) = (reader.read(head)?.tree()?, reader.read(base.tip)?.tree()?, [head].into());
        add_difference(reader, new, Some(old), &mut ids)?;
        return Ok(Some(ids));
    }
    let (commits, met) = ancestry(reader, head, &base.commits)?;
    met.contains(&base.tip).then(|| objects_of(reader, &commits)).transpose()
}

/// The commits that lead to `head` and are not `known`, and the known ones that the walk met.
fn ancestry(reader: &mut Reader, head: Id, known: &HashSet<Id>) -> io::Result<(HashSet<Id>, HashSet<Id>)> {
    let (mut commits, mut met, mut pending) = (HashSet::new(), HashSet::new(), vec![head]);
    while let Some(commit) = pending.pop() {
        if known.contains(&commit) {
            met.insert(commit);
        } else if commits.insert(commit) {
            pending.extend(reader.read(commit)?.parents()?);
        }
    }
    Ok((commits, met))
}

/// The commits, and what each adds to its first parent.
fn objects_of(reader: &mut Reader, commits: &HashSet<Id>) -> io::Result<HashSet<Id>> {
    // In the order of the pack, neighbours share their deltas' bases.
    let mut ordered: Vec<_> = commits.iter().copied().collect();
    ordered.sort_by_cached_key(|commit| reader.store.span(*commit).map(|span| span.offset));
    let mut ids = commits.clone();
    for commit in ordered {
        let commit = reader.read(commit)?;
        let old = commit.parents()?.first().map(|parent| reader.read(*parent)?.tree()).transpose()?;
        add_difference(reader, commit.tree()?, old, &mut ids)?;
    }
    Ok(ids)
}

/// Adds the objects of the tree `new` that `old` does not have at the same path.
fn add_difference(reader: &mut Reader, new: Id, old: Option<Id>, ids: &mut HashSet<Id>) -> io::Result<()> {
    // A tree is read again for each tree it is compared with: what it shares with one, another may lack.
    let (mut pending, mut compared) = (vec![(new, old)], HashSet::new());
    while let Some((new, old)) = pending.pop() {
        if Some(new) == old || !compared.insert((new, old)) {
            continue;
        }
        ids.insert(new);
        let (new, old) = (reader.read(new)?, reader.read(old.unwrap_or(Id::EMPTY_TREE))?);
        let old: HashMap<_, _> =
            old.entries()?.into_iter().map(|old| ((old.name, old.mode as u32), old.id)).collect();
        for entry in new.entries()? {
            let old = old.get(&(entry.name, entry.mode as u32)).copied();
            if entry.mode == Mode::Folder {
                pending.push((entry.id, old));
            } else if entry.mode != Mode::Submodule && old != Some(entry.id) {
                ids.insert(entry.id);
            }
        }
    }
    Ok(())
}
