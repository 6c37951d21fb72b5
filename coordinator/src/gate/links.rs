//! Follows links through the tree's other links, to see whether they stay inside it.

use std::collections::{HashMap, HashSet};

use bstr::{BString, ByteSlice};

use super::paths::{fold, is_git};
use super::{Contents, Entry, Mode, Side};

/// The most names that one link may take to resolve. A loop runs into this, and is refused.
const MAX_STEPS: usize = 256;
/// Linux's `PATH_MAX`.
const MAX_TARGET_BYTES: usize = 4096;

/// The links that lead out of the repository.
#[derive(Default)]
pub(super) struct Escapes {
    /// The indices of changed entries.
    pub changed: Vec<usize>,
    /// Links that stayed inside until other links changed.
    pub untouched: Vec<BString>,
}

pub(super) fn escaping<C: Contents>(entries: &[Entry], contents: &C) -> Result<Escapes, C::Error> {
    let changed: Vec<_> =
        entries.iter().enumerate().filter(|(_, entry)| entry.involves(Mode::Link)).collect();
    if changed.is_empty() {
        return Ok(Escapes::default());
    }
    let changed_paths: HashSet<_> = changed.iter().map(|(_, entry)| &entry.path).collect();
    let mut untouched = contents.links()?;
    untouched.retain(|(path, _)| !changed_paths.contains(path));

    let (mut before, mut after) = (Links::default(), Links::default());
    for (path, id) in &untouched {
        let target = contents.blob(*id)?;
        before.insert(path, target.clone());
        after.insert(path, target);
    }
    let link = |side: Option<Side>| side.filter(|side| side.mode == Mode::Link);
    for (_, entry) in &changed {
        for (links, side) in [(&mut before, entry.old), (&mut after, entry.new)] {
            if let Some(side) = link(side) {
                links.insert(&entry.path, contents.blob(side.id)?);
            }
        }
    }

    let changed = changed.iter().filter(|(_, entry)| link(entry.new).is_some() && after.escapes(&entry.path));
    let untouched = untouched.into_iter().map(|(path, _)| path);
    let untouched = untouched.filter(|path| after.escapes(path) && !before.escapes(path));
    Ok(Escapes { changed: changed.map(|(index, _)| *index).collect(), untouched: untouched.collect() })
}

#[derive(Default)]
struct Links {
    exact: HashMap<Vec<u8>, Vec<u8>>,
    /// The same links as a case-blind file system finds them.
    folded: HashMap<String, Vec<u8>>,
}

impl Links {
    fn insert(&mut self, path: &[u8], target: Vec<u8>) {
        self.folded.insert(fold(path), target.clone());
        self.exact.insert(path.to_vec(), target);
    }

    fn escapes(&self, path: &[u8]) -> bool {
        !stays_inside(path, |path| self.exact.get(path))
            || !stays_inside(path, |path| self.folded.get(&fold(path)))
    }
}

fn stays_inside<'a>(path: &'a [u8], target_of: impl Fn(&[u8]) -> Option<&'a Vec<u8>>) -> bool {
    let mut here: Vec<&[u8]> = Vec::new();
    let mut ahead: Vec<&[u8]> = path.rsplit_str("/").collect();
    for _ in 0..MAX_STEPS {
        match ahead.pop() {
            None => return true,
            Some(b"" | b".") => {}
            Some(b"..") if here.is_empty() => return false,
            Some(b"..") => drop(here.pop()),
            Some(name) if is_git(&fold(name)) => return false,
            Some(name) => {
                here.push(name);
                if let Some(target) = target_of(&here.join(&b'/')) {
                    if target.starts_with(b"/") || target.len() > MAX_TARGET_BYTES {
                        return false;
                    }
                    here.pop();
                    ahead.extend(target.rsplit_str("/"));
                }
            }
        }
    }
    false
}
