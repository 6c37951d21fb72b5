//! Reads the evidence on an open proposal. A webhook only prompts this, and is never believed itself.

use std::fmt::Write;

use crate::Settings;
use crate::ci::{Check, CiVerdict, Waiting};
use crate::error::{Classify, Error, Result};
use crate::flow::{self, Item, Observation, TaskResult};
use crate::forge::{self, CodeHost};
use crate::ids::ObjectId;
use crate::policy::Trigger;
use crate::pull::PullState;
use crate::text::tail;
use crate::workspace::{Workspace, Workspaces};

const MAX_FAILED_CHECKS: usize = 5;
const MAX_OUTPUT_BYTES: usize = 16 << 10;

pub async fn observe(workspaces: &Workspaces, settings: &Settings, item: &Item) -> Result<TaskResult> {
    let workspace = workspaces.for_request(&item.request).await?;
    let forge = workspace.require_forge().or_unavailable()?;
    let host = &*forge.code;
    let number = item.pull().ok_or_else(|| Error::Refused("the item has no pull request".into()))?.number;
    let pull = host.pull(number).await?;
    let mut seen = Observation {
        state: pull.state,
        head: pull.head,
        draft: pull.draft,
        ci: CiVerdict::Waiting(Waiting::NoChecks),
        ci_output: String::new(),
        has_objection: false,
        heard: Default::default(),
        conflicts: false,
        default_commit: None,
        base_dropped: false,
        poll_every: settings.poll_interval.0,
    };
    if pull.state != PullState::Open {
        return Ok(TaskResult::Observed(Box::new(seen)));
    }
    let (lineage, plan, default) = (&item.lineage, &item.policy.plan, workspace.default_branch().await?);
    if pull.base_ref == default.name && lineage.target != default.name {
        return Ok(TaskResult::Retargeted(default.name));
    }
    seen.default_commit = Some(default.commit);
    if seen.head != lineage.parent {
        // A pull request lags behind a push for a moment. The branch does not.
        seen.head =
            workspace.branch_head(lineage.fork.as_deref(), &lineage.branch).await?.unwrap_or(seen.head);
    }
    if default.name == lineage.target && default.commit != item.published_base() {
        workspace.require(seen.head, lineage.fork.as_deref(), &lineage.branch).await?;
        seen.base_dropped =
            !item.adopts() && workspace.brings_back(seen.head, item.published_base(), default.commit).await?;
        seen.conflicts = !seen.base_dropped && conflicts(&workspace, seen.head, default.commit).await?;
    }
    seen.ci =
        flow::ci_verdict(host.ci(seen.head, &lineage.target).await?, &plan.required_ci, &settings.prefix);
    seen.has_objection = host.reviews(number, seen.head).await?.iter().any(|review| !review.approved);
    if let CiVerdict::Failed(checks) = &seen.ci
        && !item.has_handled(Trigger::CiFailed, seen.head)
    {
        seen.ci_output = output_of(host, checks).await?;
    }
    if seen.has_objection || seen.conflicts || !seen.ci_output.is_empty() {
        seen.heard = crate::discussion::news(&*forge.tracker, item).await?;
    }
    Ok(TaskResult::Observed(Box::new(seen)))
}

async fn output_of(host: &dyn CodeHost, failed: &[Check]) -> Result<String> {
    let mut text = String::new();
    for check in failed.iter().take(MAX_FAILED_CHECKS) {
        let output = match host.check_output(check).await {
            Err(forge::Error::Denied(_) | forge::Error::NotFound(_)) => check.summary.clone(),
            output => output?,
        };
        let _ = write!(text, "{}:\n{}\n\n", check.name, tail(&output, MAX_OUTPUT_BYTES));
    }
    Ok(text)
}

/// Asks git instead of the forge, whose answer comes late or never. An edit that follows a rename counts too: the forge
/// would merge it into a path that the gate has not judged.
async fn conflicts(workspace: &Workspace, head: ObjectId, target: ObjectId) -> Result<bool> {
    let merged = workspace.git(move |objects| {
        let base = objects.tree_of(objects.merge_base(head, target)?)?;
        objects.merge(base, objects.tree_of(head)?, objects.tree_of(target)?)
    });
    merged.await.map(|merged| !merged.conflicts.is_empty() || merged.follows_rename)
}
