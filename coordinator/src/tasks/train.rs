//! A merge train's work on git and the forge.

use crate::error::{Error, Result};
use crate::flow::{Batch, BeforeMerge, Item, MergeResult, TaskResult, Train};
use crate::forge::{self, MergeMethod};
use crate::ids::ObjectId;
use crate::items::Items;
use crate::pull::PullState;
use crate::repo::Objects;
use crate::workspace::Workspaces;

/// How often a forge may say "not now" to a merge, as it does for a moment after each one.
const MAX_MERGE_TRIES: u32 = 8;

/// Works out the tree that each pull request would leave on the default branch as it is now.
pub async fn build_batch(
    items: &Items,
    workspaces: &Workspaces,
    item: &Item,
    train: &Train,
) -> Result<TaskResult> {
    let workspace = workspaces.for_request(&item.request).await?;
    let (host, default) = (&workspace.require_forge()?.code, workspace.default_branch().await?);
    let mut batch = Batch::on(workspace.untouched(&default, default.name.clone()).await?);
    let is_reviewed = !item.policy.plan.review.reviewers.is_empty();
    for queued in &train.queue {
        let pull = host.pull(queued.pull).await?;
        if pull.state == PullState::Merged {
            batch.already_landed.push(queued.pull);
            continue;
        } else if let Some(why) = queued.voided_by(&pull, &default.name) {
            batch.dropped.push((queued.pull, why.into()));
            continue;
        }
        let (proposal, head, onto) = (items.get(queued.item).await?, queued.head, batch.lineage.tree);
        workspace.require(head, proposal.lineage.fork.as_deref(), &proposal.lineage.branch).await?;
        if workspace.brings_back(head, proposal.published_base(), default.commit).await? {
            batch.dropped.push((queued.pull, "it holds commits that the default branch has dropped".into()));
            batch.send_back.push(queued.clone());
            continue;
        }
        match workspace.git(move |objects| stack(objects, head, default.commit, onto, is_reviewed)).await? {
            Ok(tree) => {
                batch.trees.push(tree);
                batch.lineage.tree = tree;
            }
            Err(why) => {
                batch.dropped.push((queued.pull, why.into()));
                // A conflict with others of the batch can be mended only after those have landed.
                batch.send_back.extend((batch.trees.len() == 1).then(|| queued.clone()));
            }
        }
    }
    batch.lineage.pack =
        Some(workspaces.store_pack(&workspace, item.id, batch.trees.clone(), default.commit).await?);
    Ok(TaskResult::BatchBuilt(batch))
}

pub async fn land_first(
    items: &Items,
    workspaces: &Workspaces,
    method: MergeMethod,
    item: &Item,
    train: &Train,
) -> Result<TaskResult> {
    let tried = |result| Ok(TaskResult::MergeTried(result));
    let Some(first) = train.queue.front().filter(|_| train.first_passes()) else {
        return tried(MergeResult::FailsChecks);
    };
    let workspace = workspaces.for_request(&item.request).await?;
    let host = &workspace.require_forge()?.code;
    let pull = host.pull(first.pull).await?;
    if pull.state != PullState::Merged {
        let has_objection = host.reviews(first.pull, pull.head).await?.iter().any(|review| !review.approved);
        let default = workspace.default_branch().await?;
        let now = BeforeMerge {
            pull: &pull,
            has_objection,
            green_head: items.get(first.item).await?.green_head(),
            default_branch: &default.name,
            default_tree: workspace.tree_of(default.commit).await?,
            is_rewritten: !workspace.contains(default.commit, item.lineage.base).await?,
        };
        if let Some(instead) = train.obstacle_to_merge(first, &now) {
            return tried(instead);
        } else if pull.draft {
            match host.mark_ready(first.pull).await {
                Err(denied @ forge::Error::Denied(_)) => {
                    return tried(MergeResult::Dropped(denied.to_string()));
                }
                marked => marked?,
            }
        }
    }
    let is_patient = item.failure.as_ref().is_none_or(|failure| failure.failures < MAX_MERGE_TRIES);
    match host.merge(first.pull, first.head, method).await {
        Ok(commit) => {
            let tree = workspace.tree_of(workspace.default_branch().await?.commit).await?;
            tried(MergeResult::Landed { commit, as_predicted: train.trees.get(1) == Some(&tree) })
        }
        Err(error @ forge::Error::Conflict(_)) if is_patient => Err(Error::from(error)),
        Err(error @ (forge::Error::Transient(_) | forge::Error::RateLimited { .. })) => Err(error.into()),
        Err(refusal) => tried(MergeResult::Dropped(refusal.to_string())),
    }
}

/// The tree `onto` with the changes of `head`, or why they cannot go there.
fn stack(
    objects: &Objects,
    head: ObjectId,
    default: ObjectId,
    onto: ObjectId,
    is_reviewed: bool,
) -> anyhow::Result<Result<ObjectId, &'static str>> {
    let (base, head) = (objects.tree_of(objects.merge_base(head, default)?)?, objects.tree_of(head)?);
    let merged = objects.merge(base, head, onto)?;
    Ok(if !merged.conflicts.is_empty() {
        Err("it conflicts with what is ahead of it")
    } else if merged.follows_rename {
        Err("it edits a file that has been renamed since it was gated")
    } else if is_reviewed && objects.patch_id(base, head)? != objects.patch_id(onto, merged.tree)? {
        Err("its patch is no longer the one that was reviewed")
    } else {
        Ok(merged.tree)
    })
}
