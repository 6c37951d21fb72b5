//! Three-way merges of trees, which follow renames.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use bstr::{BString, ByteSlice};
use git2::{MergeFileInput, MergeFileOptions, MergeOptions};

use super::objects::{object_id, oid, regular};
use super::{Difference, Edit, Kind, Node, Objects};
use crate::ids::ObjectId;

const OURS: &str = "this change";
const THEIRS: &str = "upstream";

/// Among more paths than this, only a file that moved unchanged is recognised.
const MAX_RENAME_CANDIDATES: u32 = 1000;

pub struct Merged {
    pub tree: ObjectId,
    /// Paths that hold conflict markers, or where one side had to be chosen.
    pub conflicts: Vec<BString>,
    /// Whether a change of ours followed their rename to another path, where the gate has not judged it.
    pub follows_rename: bool,
}

/// What one path holds in the ancestor, in ours and in theirs.
type Versions = [Option<Node>; 3];

enum Resolution {
    Clean(Option<Node>),
    Conflict(Option<Node>),
}

impl Objects {
    /// Carries the changes from `ancestor` to `ours` over to `theirs`.
    pub fn merge(&self, ancestor: ObjectId, ours: ObjectId, theirs: ObjectId) -> Result<Merged> {
        let mut changed = BTreeMap::<BString, Versions>::new();
        for (side, tree) in [(1, ours), (2, theirs)] {
            for Difference { path, old, new } in self.diff(ancestor, tree)? {
                changed.entry(path).or_insert([old; 3])[side] = new;
            }
        }
        // A rename matters only if both sides changed its source. Any added or deleted path may then be part of it.
        let by_both = |[old, our, their]: &Versions| our != old && their != old;
        let renames_matter = changed.values().any(|it| by_both(it) && it[1..].contains(&None));
        let (contested, one_sided): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|(_, it)| by_both(it) || renames_matter && it.contains(&None));

        let only_ours = one_sided.into_iter().filter(|(_, [old, our, _])| our != old);
        let mut edits: Vec<Edit> = only_ours.map(|(path, [_, our, _])| (path, our)).collect();
        let mut conflicts = BTreeSet::new();
        let mut follows_rename = false;
        for (resolution, (path, [old, our, their])) in
            self.merge_paths(&contested)?.into_iter().zip(contested)
        {
            let (Resolution::Clean(node) | Resolution::Conflict(node)) = resolution;
            conflicts.extend(matches!(resolution, Resolution::Conflict(_)).then(|| path.clone()));
            follows_rename |= our == old && node != their;
            edits.extend((node != their).then_some((path, node)));
        }
        let tree = self.edit(theirs, &edits)?;
        // Where one side made a file and the other a folder, one of the two was displaced.
        let made: HashSet<Edit> = self.diff(theirs, tree)?.into_iter().map(|it| (it.path, it.new)).collect();
        conflicts.extend(made.symmetric_difference(&HashSet::from_iter(edits)).map(|(path, _)| path.clone()));
        Ok(Merged { tree, conflicts: Vec::from_iter(conflicts), follows_rename })
    }

    /// Has libgit2 merge three flat trees that hold only these paths, each under its number. Whole trees would
    /// cost an index of the repository, and an index rejects names that the gate must be able to see and refuse.
    fn merge_paths(&self, paths: &[(BString, Versions)]) -> Result<Vec<Resolution>> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let numbered =
            || paths.iter().zip(0..).map(|((_, versions), number)| (format!("{number:09}"), versions));
        let flat = |side: usize| {
            let entries: Vec<Edit> =
                numbered().map(|(name, versions)| (name.into(), versions[side])).collect();
            anyhow::Ok(self.git.find_tree(oid(self.edit(self.empty_tree()?, &entries)?)?)?)
        };
        let mut options = MergeOptions::new();
        options.find_renames(true).target_limit(MAX_RENAME_CANDIDATES);
        let index = self.git.merge_trees(&flat(0)?, &flat(1)?, &flat(2)?, Some(&options))?;
        let resolve = |(name, versions): (String, &Versions)| {
            // Stage 0 is a merged entry, and stages 1 to 3 are the sides of a conflict.
            Ok(match (0..=3).find_map(|stage| Some((stage, index.get_path(name.as_ref(), stage)?))) {
                None => Resolution::Clean(None),
                Some((0, it)) => {
                    Resolution::Clean(Some(Node { kind: Kind::from_mode(it.mode), id: object_id(it.id)? }))
                }
                Some(_) => self.mark_conflict(*versions)?,
            })
        };
        numbered().map(resolve).collect()
    }

    /// Whether `node` is a file that holds one of Gantry's conflict markers.
    pub fn has_markers(&self, node: Option<Node>) -> Result<bool> {
        let Some(file) = regular(node) else { return Ok(false) };
        let markers = [format!("<<<<<<< {OURS}"), format!(">>>>>>> {THEIRS}")];
        Ok(self.read(file.id)?.lines().any(|line| markers.iter().any(|marker| marker.as_bytes() == line)))
    }

    /// Equal for two changes to the same files that differ only in line numbers and white space.
    pub fn patch_id(&self, old: ObjectId, new: ObjectId) -> Result<git2::Oid> {
        let (old, new) = (self.git.find_tree(oid(old)?)?, self.git.find_tree(oid(new)?)?);
        Ok(self.git.diff_tree_to_tree(Some(&old), Some(&new), None)?.patchid(None)?)
    }

    /// What to leave at a path that libgit2 could not merge: text with markers, or else ours, or else theirs.
    fn mark_conflict(&self, [old, ours, theirs]: Versions) -> Result<Resolution> {
        // libgit2 also reports the source of a rename whose destination conflicts.
        if ours == theirs || old.is_some() && [ours, theirs].contains(&old) {
            return Ok(Resolution::Clean(if ours == old { theirs } else { ours }));
        }
        let (Some(our), Some(their)) = (regular(ours), regular(theirs)) else {
            return Ok(Resolution::Conflict(ours.or(theirs)));
        };
        let before = regular(old).map(|node| self.read(node.id)).transpose()?.unwrap_or_default();
        let contents = [before, self.read(our.id)?, self.read(their.id)?];
        if contents.iter().any(|content| content.contains(&0)) {
            return Ok(Resolution::Conflict(ours));
        }
        let mut inputs = [MergeFileInput::new(), MergeFileInput::new(), MergeFileInput::new()];
        for (input, content) in inputs.iter_mut().zip(&contents) {
            input.content(content);
        }
        let mut options = MergeFileOptions::new();
        options.our_label(OURS)?.their_label(THEIRS)?;
        let merged = git2::merge_file(&inputs[0], &inputs[1], &inputs[2], Some(&mut options))?;
        let kind = if old.is_some_and(|old| old.kind == our.kind) { their.kind } else { our.kind };
        let node = Some(Node { kind, id: self.write_blob(merged.content())? });
        Ok(if merged.is_automergeable() { Resolution::Clean(node) } else { Resolution::Conflict(node) })
    }
}
