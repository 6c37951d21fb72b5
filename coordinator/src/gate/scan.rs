//! The rules that read a changed file.

use std::collections::HashSet;

use super::judge::finding;
use super::{Contents, Entry, Finding, Mode, ObjectId, Rule, Side};
use super::{inline_tests, manifests, markers, paths, secrets};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// An old version past this size is not read, so all of the new one counts as added.
const MAX_OLD_BYTES: u64 = 64 << 20;

impl Entry {
    fn readable_old(&self) -> Option<Side> {
        self.old.filter(|old| old.mode != Mode::Gitlink && old.size <= MAX_OLD_BYTES)
    }
}

/// The old content of the changed files. Content that has only moved does not count as added.
pub struct Earlier<'a> {
    entries: &'a [Entry],
    deleted: HashSet<ObjectId>,
    secrets: Option<HashSet<Vec<u8>>>,
}

impl<'a> Earlier<'a> {
    pub fn new(entries: &'a [Entry]) -> Self {
        let deleted =
            entries.iter().filter(|entry| entry.new.is_none()).filter_map(|entry| Some(entry.old?.id));
        Self { entries, deleted: deleted.collect(), secrets: None }
    }

    fn secrets<C: Contents>(&mut self, contents: &C) -> Result<&HashSet<Vec<u8>>, C::Error> {
        if self.secrets.is_none() {
            let mut known = HashSet::new();
            for old in self.entries.iter().filter_map(Entry::readable_old) {
                known.extend(secrets::within(&contents.blob(old.id)?));
            }
            self.secrets = Some(known);
        }
        Ok(self.secrets.get_or_insert_default())
    }
}

pub fn scan<C: Contents>(
    entry: &Entry,
    earlier: &mut Earlier,
    contents: &C,
) -> Result<Vec<Finding>, C::Error> {
    let folded = paths::fold(&entry.path);
    let names: Vec<_> = folded.split('/').collect();
    let name = names.last().copied().unwrap_or_default();
    let (source, manifest) = (paths::SOURCE.has(&names), manifests::Manifest::named(name));
    let (old, new) = (entry.readable_old(), entry.new.filter(|new| new.mode != Mode::Gitlink));
    if old.map(|old| old.id) == new.map(|new| new.id) || new.is_none() && !source && manifest.is_none() {
        return Ok(Vec::new());
    }
    let read = |side: Option<Side>| side.map_or(Ok(Vec::new()), |side| contents.blob(side.id));
    let (before, after) = (read(old)?, read(new)?);
    let mut findings = Vec::new();
    let mut add = |rule, detail: &str, line| findings.push(Finding { line, ..finding(rule, detail) });

    if before.starts_with(LFS_POINTER) && new.is_some() && !after.starts_with(LFS_POINTER) {
        add(Rule::Lfs, "a file kept in Git LFS cannot be changed", None);
    }
    if new.is_some_and(|new| old.is_some() || !earlier.deleted.contains(&new.id)) {
        for (kind, line) in secrets::added(&after, || earlier.secrets(contents))? {
            add(Rule::Secret, &format!("adds what looks like {kind}"), Some(line));
        }
        if source || !paths::PROSE.has(&names) && memchr::memchr(0, &after).is_none() {
            for (marker, line) in markers::added(&before, &after) {
                add(Rule::Marker, &format!("adds the skip or suppression marker {marker}"), Some(line));
            }
        }
    }
    if manifest.is_some_and(|manifest| manifest.check_settings(&before) != manifest.check_settings(&after)) {
        add(Rule::ManifestCheckSettings, "the manifest's check settings are changed", None);
    }
    if source && !paths::TESTS.has(&names) && inline_tests::weakened(name, &before, &after) {
        add(Rule::InlineTest, "a test or assertion in a source file is edited or removed", None);
    }
    Ok(findings)
}
