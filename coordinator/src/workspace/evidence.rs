//! What jobs are judged by and shown, read from the repository: baselines, and a reviewer's context.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use futures::TryStreamExt;

use super::Workspace;
use crate::error::{Classify, Result};
use crate::flow::Item;
use crate::flow::prompt::ReviewContext;
use crate::gate::{Globs, display_path};
use crate::policy::File;
use crate::policy::check::{self, BASELINE_DIR, Findings, Tamper};
use crate::repo::Kind;

const MAX_DIFF_BYTES: usize = 300 << 10;
const MAX_RECORD_BYTES: usize = 200 << 10;
const MAX_OTHER_PATHS: usize = 300;

/// What the policy commit's baseline forgives one check.
pub async fn baseline(
    workspace: &Workspace,
    item: &Item,
    check: &str,
) -> Result<Result<Option<Findings>, Tamper>> {
    let Some(harness) = item.policy.plan.harness.clone() else { return Ok(Ok(None)) };
    let policy = item.policy.commit;
    workspace.require(policy, None, &item.lineage.target).await?;
    let read = workspace.git(move |objects| {
        let folder = objects
            .find(objects.tree_of(policy)?, BASELINE_DIR.into())?
            .filter(|node| node.kind == Kind::Folder);
        let mut files = Vec::new();
        for (path, node) in folder.map(|folder| objects.leaves(folder.id)).transpose()?.unwrap_or_default() {
            files.push((format!("{BASELINE_DIR}/{}", display_path(&path)), objects.read(node.id)?));
        }
        Ok(check::baseline(&harness.name, files.iter().map(|(name, bytes)| File { name, bytes })))
    });
    Ok(read.await?.map(|mut by_check| by_check.remove(check)))
}

/// `proposals` are the repository's open ones.
pub async fn for_review(workspace: &Workspace, item: &Item, proposals: &[Item]) -> Result<ReviewContext> {
    let mut patch = workspace.mirror.patch(item.lineage.baseline_tree, item.lineage.tree).or_unexpected()?;
    let mut diff = Vec::new();
    while diff.len() <= MAX_DIFF_BYTES
        && let Some(chunk) = patch.try_next().await.or_unexpected()?
    {
        diff.extend_from_slice(&chunk);
    }
    if diff.len() > MAX_DIFF_BYTES {
        diff.truncate(MAX_DIFF_BYTES);
        diff.extend_from_slice(b"\n[The diff is cut here. Read the rest in the checkout.]");
    }

    let (base, globs) = (item.lineage.base, item.policy.plan.review.decision_records.clone());
    let decision_records = workspace.git(move |objects| {
        let leaves = if globs.is_empty() { Vec::new() } else { objects.leaves(objects.tree_of(base)?)? };
        let (globs, mut room, mut records) = (Globs::new(&globs), MAX_RECORD_BYTES, Vec::new());
        for (path, node) in
            leaves.into_iter().filter(|(path, node)| node.kind != Kind::Submodule && globs.matches(path))
        {
            let text = match room.checked_sub(objects.size(node.id)? as usize) {
                Some(left) => {
                    room = left;
                    objects.read(node.id)?.to_str_lossy().into_owned()
                }
                None => "[Left out for length. Read it in the checkout.]".into(),
            };
            records.push((display_path(&path), text));
        }
        Ok(records)
    });

    let others = proposals.iter().filter(|other| other.id != item.id);
    let paths: BTreeSet<_> = others.flat_map(Item::changed_paths).collect();
    Ok(ReviewContext {
        diff: diff.to_str_lossy().into_owned(),
        decision_records: decision_records.await?,
        other_proposals: paths.into_iter().take(MAX_OTHER_PATHS).map(String::from).collect(),
    })
}
