//! Takes other people's commits into an item's two trees, or moves its change onto a rewritten target branch.

use std::collections::HashSet;

use crate::error::{Error, Result};
use crate::flow::{Conflict, Item, Lineage, MergeFrom, TaskResult};
use crate::gate::display_path;
use crate::ids::ObjectId;
use crate::repo::Objects;
use crate::workspace::Workspaces;

pub async fn merge(workspaces: &Workspaces, item: &Item, from: MergeFrom) -> Result<TaskResult> {
    let workspace = workspaces.for_item(item).await?;
    let (mut lineage, target) = (item.lineage.clone(), workspace.target(item).await?.branch);
    if target.name != lineage.target {
        return Ok(TaskResult::Retargeted(target.name));
    }
    let target = target.commit;
    let head = match lineage.branch_exists {
        true => Some(workspace.fetch_branch(lineage.fork.as_deref(), &lineage.branch).await?),
        false => None,
    };
    let is_ours = head == lineage.branch_head() && !item.ledger.shares_branch && !item.adopts();
    let is_dropped = !workspace.contains(target, lineage.base).await?;
    let moves = is_ours && (is_dropped || lineage.replaces.is_some() || head.is_none());
    // Other people's commits are never rewritten, and an adopted branch's history is its author's.
    if let Some(head) = head.filter(|_| !moves && !item.adopts())
        && (lineage.replaces.is_some() || workspace.brings_back(head, item.published_base(), target).await?)
    {
        let Lineage { branch, target, .. } = &lineage;
        return Err(Error::Refused(format!(
            "{branch} holds people's commits, and others that {target} has dropped; rebase it onto {target}, then retry"
        )));
    }
    let with_target = from == MergeFrom::BranchAndTarget;
    let merged = workspace.git(move |objects| {
        let mut conflicts = Vec::new();
        if let Some(head) = head.filter(|_| !moves) {
            conflicts = take_pushes(objects, head, &mut lineage)?;
            if lineage.merged.is_none() {
                lineage.base = objects.merge_base(head, target)?;
            }
        }
        if moves && is_dropped {
            let files = from_dropped(objects, target, &lineage)?;
            lineage.from_dropped.extend(files);
        }
        if (moves || with_target) && lineage.base != target {
            conflicts.extend(take_target(objects, target, &mut lineage)?);
        }
        if moves {
            (lineage.parent, lineage.merged, lineage.replaces) = (target, None, head);
        }
        Ok((lineage, conflicts))
    });
    let (mut lineage, conflicts) = merged.await?;
    let trees = vec![lineage.baseline_tree, lineage.tree];
    lineage.pack = Some(workspaces.store_pack(&workspace, item.id, trees, lineage.base).await?);
    Ok(TaskResult::Merged { lineage, conflicts })
}

/// Of the files whose content left `target` with the base, those that the change touches or holds a copy of.
fn from_dropped(objects: &Objects, target: ObjectId, lineage: &Lineage) -> anyhow::Result<Vec<String>> {
    let (base, now) = (objects.tree_of(lineage.base)?, objects.tree_of(target)?);
    let shared = objects.merge_base(lineage.base, target).ok().map(|id| objects.tree_of(id)).transpose()?;
    let change = objects.diff(base, lineage.tree)?;
    let paths: HashSet<_> = change.iter().map(|it| &it.path).collect();
    let contents: HashSet<_> = change.iter().filter_map(|it| Some(it.new?.id)).collect();
    let mut found = Vec::new();
    for dropped in objects.differences(shared, Some(base))? {
        if let Some(node) = dropped.new
            && (paths.contains(&dropped.path) || contents.contains(&node.id))
            && objects.find(now, dropped.path.as_ref())? != Some(node)
        {
            found.push(display_path(&dropped.path));
        }
    }
    Ok(found)
}

/// A file that someone has pushed to the branch is theirs, whole.
fn take_pushes(objects: &Objects, head: ObjectId, lineage: &mut Lineage) -> anyhow::Result<Vec<Conflict>> {
    let (old, new) = (objects.tree_of(lineage.parent)?, objects.tree_of(head)?);
    let theirs: Vec<_> =
        objects.diff(old, new)?.into_iter().map(|change| (change.path, change.new)).collect();
    (lineage.baseline_tree, lineage.parent) = (objects.edit(lineage.baseline_tree, &theirs)?, head);
    merge_candidate(objects, old, new, lineage)
}

/// People's edits on the branch stay theirs too, unless they conflict with the target's.
fn take_target(objects: &Objects, target: ObjectId, lineage: &mut Lineage) -> anyhow::Result<Vec<Conflict>> {
    let (old, new) = (objects.tree_of(lineage.base)?, objects.tree_of(target)?);
    let theirs = objects.merge(old, lineage.baseline_tree, new)?;
    let as_in_target =
        theirs.conflicts.iter().map(|path| Ok((path.clone(), objects.find(new, path.as_ref())?)));
    lineage.baseline_tree = objects.edit(theirs.tree, &as_in_target.collect::<anyhow::Result<Vec<_>>>()?)?;
    (lineage.base, lineage.merged) = (target, Some(target));
    merge_candidate(objects, old, new, lineage)
}

fn merge_candidate(
    objects: &Objects,
    old: ObjectId,
    new: ObjectId,
    lineage: &mut Lineage,
) -> anyhow::Result<Vec<Conflict>> {
    let merged = objects.merge(old, lineage.tree, new)?;
    lineage.tree = merged.tree;
    let conflicts = merged.conflicts.iter().map(|path| {
        let is_marked = objects.has_markers(objects.find(merged.tree, path.as_ref())?)?;
        Ok(Conflict { path: display_path(path), is_marked })
    });
    conflicts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_the_target_is_merged_the_change_is_still_only_gantrys() {
        let repo = gantry_testkit::Repo::new(&[]);
        let commit = |script: &str| -> ObjectId {
            repo.shell(&format!("{script}; git add -A; git commit -qm Next; git rev-parse HEAD"))
                .parse()
                .unwrap()
        };
        let base = commit(r"seq 9 > shared; seq 9 > text; printf '\0a' > image");
        let target = commit(r"sed -i 9s/^/upstream/ shared; echo upstream > text; printf '\0b' > image");
        let person = commit(&format!("git reset -q --hard {base}; sed -i 1s/^/person/ shared"));
        let parent = commit(r"echo ours > text; printf '\0c' > image");
        let objects = Objects::discover(repo.path()).unwrap();
        let [origin, tree] = [person, parent].map(|commit| objects.tree_of(commit).unwrap());
        let untouched = Lineage::untouched(String::new(), base, origin, String::new());
        let mut lineage = Lineage { parent, tree, branch_exists: true, ..untouched };

        let conflicts = take_target(&objects, target, &mut lineage).unwrap();
        let conflicts: Vec<_> = conflicts.iter().map(|it| (&*it.path, it.is_marked)).collect();
        assert_eq!(conflicts, [("image", false), ("text", true)]);
        let changes = objects.diff(lineage.baseline_tree, lineage.tree).unwrap();
        assert_eq!(Vec::from_iter(changes.into_iter().map(|change| change.path)), ["image", "text"]);
    }
}
