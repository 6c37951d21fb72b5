//! Comparing and editing trees, at a cost that follows the change and not the repository.

use std::collections::BTreeMap;

use anyhow::Result;
use bstr::{BStr, BString, ByteSlice, ByteVec};
use git2::ObjectType;

use super::objects::{node, oid};
use super::{Kind, Node, Objects};
use crate::ids::ObjectId;

/// One path that differs between two trees. Neither side is ever a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    pub path: BString,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

/// Puts a node at a path, or removes what is there.
pub type Edit = (BString, Option<Node>);

impl Objects {
    pub fn diff(&self, old: ObjectId, new: ObjectId) -> Result<Vec<Difference>> {
        self.differences(Some(old), Some(new))
    }

    /// Every file, link and submodule in a tree.
    pub fn leaves(&self, tree: ObjectId) -> Result<Vec<(BString, Node)>> {
        let all = self.differences(None, Some(tree))?;
        Ok(all.into_iter().filter_map(|leaf| Some((leaf.path, leaf.new?))).collect())
    }

    /// As `diff`, where a missing tree is an empty one.
    pub fn differences(&self, old: Option<ObjectId>, new: Option<ObjectId>) -> Result<Vec<Difference>> {
        let mut found = Vec::new();
        let mut folders = vec![(BString::default(), old, new)];
        while let Some((prefix, old, new)) = folders.pop() {
            if old == new {
                continue;
            }
            let mut names: BTreeMap<BString, [Option<Node>; 2]> = BTreeMap::new();
            let open = |tree: Option<ObjectId>| {
                anyhow::Ok(tree.map(oid).transpose()?.map(|id| self.git.find_tree(id)).transpose()?)
            };
            let trees = [open(old)?, open(new)?];
            for (side, tree) in trees.iter().enumerate() {
                for (place, entry) in tree.iter().flatten().enumerate() {
                    // Most entries are in the same place on both sides, and need not be copied to be compared.
                    let twin = trees[1 - side].as_ref().and_then(|other| other.get(place));
                    if twin.is_none_or(|twin| {
                        (twin.id(), twin.filemode(), twin.name_bytes())
                            != (entry.id(), entry.filemode(), entry.name_bytes())
                    }) {
                        names.entry(entry.name_bytes().into()).or_default()[side] = Some(node(&entry)?);
                    }
                }
            }
            for (name, sides) in names.into_iter().filter(|(_, [old, new])| old != new) {
                let mut path = prefix.clone();
                path.push_str(name);
                let [old, new] = sides.map(|node| node.filter(|node| node.kind != Kind::Folder));
                if old != new {
                    found.push(Difference { path: path.clone(), old, new });
                }
                let [old, new] =
                    sides.map(|node| node.filter(|node| node.kind == Kind::Folder).map(|node| node.id));
                path.push_byte(b'/');
                folders.push((path, old, new));
            }
        }
        found.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(found)
    }

    /// `tree` with the edits made. A file gives way to a folder that an edit needs, and the reverse.
    pub fn edit(&self, tree: ObjectId, edits: &[Edit]) -> Result<ObjectId> {
        if edits.is_empty() {
            return Ok(tree);
        }
        let edits = edits.iter().map(|(path, node)| (path.as_bstr(), *node)).collect();
        self.edit_folder(Some(tree), edits)?.map_or_else(|| self.empty_tree(), Ok)
    }

    pub fn empty_tree(&self) -> Result<ObjectId> {
        self.write(ObjectType::Tree, &[])
    }

    fn edit_folder(
        &self,
        tree: Option<ObjectId>,
        edits: Vec<(&BStr, Option<Node>)>,
    ) -> Result<Option<ObjectId>> {
        let existing = tree.map(|tree| self.entries(tree)).transpose()?.unwrap_or_default();
        let mut entries: BTreeMap<BString, Node> = existing.into_iter().collect();
        let mut deeper: BTreeMap<&[u8], Vec<_>> = BTreeMap::new();
        for (path, node) in edits {
            match (path.split_once_str("/"), node) {
                (Some((folder, rest)), _) => deeper.entry(folder).or_default().push((rest.as_bstr(), node)),
                (None, Some(node)) => drop(entries.insert(path.into(), node)),
                (None, None) => drop(entries.remove(path)),
            }
        }
        for (name, edits) in deeper {
            let folder =
                entries.get(name.as_bstr()).filter(|node| node.kind == Kind::Folder).map(|node| node.id);
            match self.edit_folder(folder, edits)? {
                Some(id) => drop(entries.insert(name.into(), Node { kind: Kind::Folder, id })),
                None if folder.is_some() => drop(entries.remove(name.as_bstr())),
                None => {}
            }
        }
        if entries.is_empty() {
            return Ok(None);
        }
        // Written by hand, since libgit2 rejects names that the gate must be able to see and refuse.
        let mut entries: Vec<_> = entries.into_iter().collect();
        entries.sort_by_cached_key(|(name, node)| {
            [name.as_slice(), if node.kind == Kind::Folder { b"/" } else { b"" }].concat()
        });
        let mut content = Vec::new();
        for (name, node) in entries {
            for part in [node.kind.mode().as_bytes(), b" ", &name, b"\0", &node.id.0] {
                content.extend_from_slice(part);
            }
        }
        self.write(ObjectType::Tree, &content).map(Some)
    }
}
