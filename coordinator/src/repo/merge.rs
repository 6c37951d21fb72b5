//! Three-way merges of trees.

use std::collections::HashMap;

use anyhow::Result;
use bstr::{BString, ByteSlice};
use git2::{MergeFileInput, MergeFileOptions};

use super::objects::oid;
use super::{Difference, Kind, Node, Objects};
use crate::ids::ObjectId;

const OURS: &str = "this change";
const THEIRS: &str = "upstream";

pub struct Merged {
    pub tree: ObjectId,
    /// Paths that hold conflict markers, or where one side had to be chosen.
    pub conflicts: Vec<BString>,
}

impl Objects {
    /// Carries the changes from `ancestor` to `ours` over to `theirs`.
    pub fn merge(&self, ancestor: ObjectId, ours: ObjectId, theirs: ObjectId) -> Result<Merged> {
        let their_changes = self.diff(ancestor, theirs)?;
        let their_nodes: HashMap<_, _> =
            their_changes.iter().map(|change| (&change.path, change.new)).collect();
        let (mut edits, mut conflicts) = (Vec::new(), Vec::new());
        for Difference { path, old, new } in self.diff(ancestor, ours)? {
            let (node, clean) = match their_nodes.get(&path) {
                Some(&their) if their != new => self.merge_file(old, new, their)?,
                _ => (new, true),
            };
            if !clean {
                conflicts.push(path.clone());
            }
            edits.push((path, node));
        }
        let tree = self.edit(theirs, &edits)?;
        // Where one side made a file and the other a folder, one of the two was displaced.
        let mut intended = their_nodes;
        intended.extend(edits.iter().map(|(path, node)| (path, *node)));
        let actual = self.diff(ancestor, tree)?;
        let actual: HashMap<_, _> = actual.iter().map(|change| (&change.path, change.new)).collect();
        for (path, node) in intended {
            if node.is_some() && actual.get(path).copied().flatten().is_none() && !conflicts.contains(path) {
                let kept = self.find(tree, path.as_ref())? == node;
                conflicts.extend((!kept).then(|| path.clone()));
            }
        }
        conflicts.sort();
        Ok(Merged { tree, conflicts })
    }

    /// Whether it is a file that holds one of our conflict markers.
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

    /// The merged node, and whether it merged cleanly.
    fn merge_file(
        &self,
        old: Option<Node>,
        ours: Option<Node>,
        theirs: Option<Node>,
    ) -> Result<(Option<Node>, bool)> {
        let (Some(our), Some(their)) = (regular(ours), regular(theirs)) else {
            return Ok((ours.or(theirs), false));
        };
        let before = regular(old).map(|node| self.read(node.id)).transpose()?.unwrap_or_default();
        let contents = [before, self.read(our.id)?, self.read(their.id)?];
        if contents.iter().any(|content| content.contains(&0)) {
            return Ok((ours, false));
        }
        let mut inputs = [MergeFileInput::new(), MergeFileInput::new(), MergeFileInput::new()];
        for (input, content) in inputs.iter_mut().zip(&contents) {
            input.content(content);
        }
        let mut options = MergeFileOptions::new();
        options.our_label(OURS)?.their_label(THEIRS)?;
        let merged = git2::merge_file(&inputs[0], &inputs[1], &inputs[2], Some(&mut options))?;
        let kind = if old.is_some_and(|old| old.kind == our.kind) { their.kind } else { our.kind };
        Ok((Some(Node { kind, id: self.write_blob(merged.content())? }), merged.is_automergeable()))
    }
}

fn regular(node: Option<Node>) -> Option<Node> {
    node.filter(|node| matches!(node.kind, Kind::File | Kind::Executable))
}
