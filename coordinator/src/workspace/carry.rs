//! Carries a job's changed files into the item's candidate tree.

use std::io::{Seek, Write};
use std::sync::Arc;

use anyhow::Context;
use bstr::{BStr, BString, ByteSlice};
use tempfile::SpooledTempFile;

use super::Workspaces;
use crate::error::{Classify, Error, Result};
use crate::flow::{Item, JobRole};
use crate::gate::{Rules, display_path};
use crate::ids::{BlobName, ObjectId};
use crate::repo::{Kind, Node};

const MAX_PATH_BYTES: usize = 4096;
const MAX_PATH_DEPTH: usize = 100;

/// A job's changes as they arrive. Contents wait in a spool, so memory stays bounded.
pub struct IncomingChanges {
    /// `None` is a deletion; otherwise the kind and the size.
    entries: Vec<(BString, Option<(Kind, u64)>)>,
    contents: SpooledTempFile,
    announced: u64,
    received: u64,
}

impl IncomingChanges {
    pub fn new(contents: SpooledTempFile) -> Self {
        Self { entries: Vec::new(), contents, announced: 0, received: 0 }
    }

    pub fn entry(&mut self, path: BString, new: Option<(Kind, u64)>, rules: &Rules) -> Result<()> {
        let complete = self.announced == self.received;
        self.announced = self.announced.saturating_add(new.map_or(0, |(_, size)| size));
        self.entries.push((path, new));
        let within_limits =
            self.announced <= rules.max_bytes && self.entries.len() <= rules.max_files as usize;
        (complete && within_limits).then_some(()).ok_or_else(malformed)
    }

    pub fn content(&mut self, bytes: &[u8]) -> Result<()> {
        self.received += bytes.len() as u64;
        if self.received > self.announced {
            return Err(malformed());
        }
        self.contents.write_all(bytes).context("cannot spool a change").or_unavailable()
    }
}

fn malformed() -> Error {
    Error::Invalid("the report's changes do not match their sizes, or pass the job's limits".into())
}

/// Why no tree can hold this path.
fn path_fault(path: &BStr) -> Option<&'static str> {
    if path.len() > MAX_PATH_BYTES || path.split_str("/").count() > MAX_PATH_DEPTH {
        Some("its path is longer than 4,096 bytes or deeper than 100 folders")
    } else if path.contains(&0)
        || path.split_str("/").any(|name| matches!(name, b"" | b"." | b".." | b".git"))
    {
        Some("git cannot hold its name")
    } else {
        None
    }
}

impl Workspaces {
    /// The new candidate with its stored pack, if anything changed, and what had to be left out.
    pub async fn carry(
        &self,
        item: &Arc<Item>,
        incoming: IncomingChanges,
    ) -> Result<(Option<(ObjectId, BlobName)>, Vec<String>)> {
        let IncomingChanges { entries, mut contents, announced, received } = incoming;
        if announced != received {
            return Err(malformed());
        }
        if entries.is_empty() {
            return Ok((None, Vec::new()));
        }
        let workspace = self.for_item(item).await?;
        let view = workspace.current_view(item, JobRole::Turn).await?;
        let before = item.lineage.tree;
        let build = workspace.git(move |objects| {
            contents.rewind()?;
            let sizes: Vec<_> = entries.iter().filter_map(|(_, new)| new.map(|(_, size)| size)).collect();
            let mut ids = objects.write_blobs(&sizes, &mut contents)?.into_iter();
            let (mut edits, mut uncarried) = (Vec::new(), Vec::new());
            for (path, new) in entries {
                let node = new
                    .map(|(kind, _)| {
                        ids.next().map(|id| Node { kind, id }).context("git stored too few blobs")
                    })
                    .transpose()?;
                match path_fault(path.as_ref()).or_else(|| view.unwritable_at(path.as_ref())) {
                    Some(why) => uncarried.push(format!("{}: {why}", display_path(&path))),
                    None => edits.push((path, node)),
                }
            }
            Ok((objects.edit(before, &edits)?, uncarried))
        });
        let (tree, uncarried) = build.await?;
        let pack = self
            .store_pack(&workspace, item.id, vec![item.lineage.baseline_tree, tree], item.lineage.base)
            .await?;
        Ok((Some((tree, pack)), uncarried))
    }
}
