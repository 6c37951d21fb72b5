//! Runs the gate on an item's tree, and builds the trees that its checks run on.

use std::sync::Arc;

use crate::error::Result;
use crate::flow::{Gated, Item, TaskResult};
use crate::gate::{Globs, display_path};
use crate::workspace::{Workspaces, check_trees};

pub async fn gate(workspaces: &Workspaces, item: &Arc<Item>) -> Result<TaskResult> {
    let (workspace, item) = (workspaces.for_item(item).await?, item.clone());
    let gated = workspace.git(move |objects| {
        let (lineage, plan) = (&item.lineage, &item.policy.plan);
        let changes = objects.diff(lineage.baseline_tree, lineage.tree)?;
        let [with_base_config, with_base_tests] = check_trees(objects, &plan.rules, &changes, lineage.tree)?;
        let mut unsettled = Vec::new();
        for change in
            changes.iter().filter(|change| item.carryover.conflicts.contains(&display_path(&change.path)))
        {
            unsettled.extend(objects.has_markers(change.new)?.then(|| display_path(&change.path)));
        }
        let dependencies = plan.environment.allow_dependency_changes && {
            let manifests = Globs::new(&plan.environment.lockfile_globs());
            changes.iter().any(|change| manifests.matches(&change.path))
        };
        Ok(Gated {
            verdict: objects.judge(&plan.rules, &changes, lineage.tree)?,
            unchanged: lineage.merged.is_none() && lineage.tree == objects.tree_of(lineage.parent)?,
            with_base_config,
            with_base_tests,
            unsettled,
            dependencies,
        })
    });
    Ok(TaskResult::Gated(gated.await?))
}
