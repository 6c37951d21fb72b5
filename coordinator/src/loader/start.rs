//! Where an item starts from, and what would stop it before a turn is paid for.

use super::{PolicyLoader, unadoptable};
use crate::discussion;
use crate::error::{Error, Result};
use crate::flow::{Item, ItemKind, Lineage, Obstacle, Request, Resolution, TaskResult, TicketContext};
use crate::ids::{ItemId, Time};
use crate::policy::Kind;
use crate::pull::Pull;
use crate::repo::Branch;
use crate::ticket::TicketRef;
use crate::workspace::{Workspace, archived};

/// A ticket's later items get a suffix, so that none takes over an earlier one's pull request.
#[derive(Clone, Copy, PartialEq)]
pub enum BranchName {
    Plain,
    Suffixed,
}

impl PolicyLoader {
    pub fn branch_name(&self, id: ItemId, kind: &ItemKind, name: BranchName) -> String {
        let prefix = &self.settings.prefix;
        match kind.reference() {
            Some(ticket) if name == BranchName::Plain => format!("{prefix}/issue-{ticket}"),
            Some(ticket) => format!("{prefix}/issue-{ticket}-{}", id.short()),
            None => format!("{prefix}/adhoc-{}", id.short()),
        }
    }

    /// `branch` names the branch of an item that opens its own pull request.
    pub async fn resolve(
        &self,
        workspace: &Workspace,
        default: &Branch,
        request: &Request,
        kind: &ItemKind,
        branch: String,
    ) -> Result<Resolution> {
        let (policy, mut obstacle) = self.load(workspace, default.commit, request, kind).await?;
        let commit = kind.shadow_attempt().map_or(default.commit, |attempt| attempt.base);
        let mut lineage = workspace.untouched(&Branch { commit, ..default.clone() }, branch).await?;
        let Some(ticket) = kind.ticket() else { return Ok(Resolution::new(policy, lineage, obstacle)) };
        let lanes = self.lanes(workspace, default.commit, request.inline_lanes.as_deref()).await?;
        let (lane, mut pull) = (lanes.lane(&request.lane)?, None);
        if lane.kind() == Kind::Adopt {
            let number = kind.reference().and_then(TicketRef::pull);
            let number = number
                .ok_or_else(|| Error::Invalid("an adopt lane takes a pull request: OWNER/REPO#N".into()))?;
            let pull = pull.insert(workspace.require_forge()?.code.pull(number).await?);
            match unadoptable(pull) {
                Some(why) => obstacle = obstacle.or(Some(Obstacle::Ineligible(why.into()))),
                None => lineage = adopted(workspace, pull).await?,
            }
        } else if ticket.outsider {
            lineage.fork.clone_from(&policy.plan.push_to);
        }
        if obstacle.is_none() {
            obstacle =
                self.ask_guard(workspace, lane, kind.reference(), &ticket.labels, pull.as_ref()).await?;
        }
        if obstacle.is_none() && kind.pushes() {
            obstacle = self.unpublishable(workspace, &lineage).await?.map(Obstacle::Misconfigured);
        }
        Ok(Resolution::new(policy, lineage, obstacle))
    }

    pub async fn resolve_again(&self, workspace: &Workspace, item: &Item) -> Result<TaskResult> {
        let default = workspace.start_for(item).await?;
        // The prefix may be what a person has mended.
        let has_prefix = item.lineage.branch.starts_with(&format!("{}/", self.settings.prefix));
        let branch = match has_prefix || item.ledger.jobs > 0 {
            true => item.lineage.branch.clone(),
            false => self.branch_name(item.id, &item.kind, BranchName::Suffixed),
        };
        match self.resolve(workspace, &default, &item.request, &item.kind, branch).await {
            Err(Error::NotFound(why)) => Ok(TaskResult::Withdrawn(why)),
            resolution => {
                // A wait for room is no new request.
                let asked_at = item.ledger.restarted_at.unwrap_or(item.created_at);
                let context = ticket_context(workspace, &item.kind, Some(item), asked_at).await?;
                Ok(TaskResult::Resolved(Box::new(Resolution { context, ..resolution? })))
            }
        }
    }

    async fn unpublishable(&self, workspace: &Workspace, lineage: &Lineage) -> Result<Option<String>> {
        if let Some(forge) = &workspace.forge
            && forge.code.locate().await?.archived
        {
            return Ok(Some(archived(&workspace.name)));
        }
        let prefix = &self.settings.prefix;
        let is_taken = match &lineage.fork {
            _ if lineage.branch_exists => false,
            None => workspace.mirror.has_prefix_branch(),
            Some(fork) => workspace.branch_head(Some(fork), prefix).await?.is_some(),
        };
        Ok(is_taken.then(|| prefix_taken(prefix)))
    }
}

pub async fn ticket_context(
    workspace: &Workspace,
    kind: &ItemKind,
    item: Option<&Item>,
    asked_at: Time,
) -> Result<TicketContext> {
    match workspace.forge.as_ref().zip(kind.ticket()) {
        Some((forge, ticket)) => {
            discussion::context(&*forge.tracker, &workspace.name, ticket, item, asked_at).await
        }
        None => Ok(TicketContext::default()),
    }
}

pub fn prefix_taken(prefix: &str) -> String {
    format!(
        "the repository has a branch named `{prefix}`, so git can make none below `{prefix}/`; rename that branch, \
         or set another `coordinator.prefix`"
    )
}

async fn adopted(workspace: &Workspace, pull: &Pull) -> Result<Lineage> {
    if pull.head_ref == workspace.default_branch().await?.name {
        return Err(Error::Refused(
            "the pull request's head is the default branch, which Gantry never pushes to".into(),
        ));
    }
    let head = workspace.fetch_branch(None, &pull.head_ref).await?;
    let target = workspace.fetch_branch(None, &pull.base_ref).await?;
    let base = workspace.git(move |objects| objects.merge_base(head, target)).await?;
    let at_head = workspace
        .untouched(&Branch { name: pull.base_ref.clone(), commit: head }, pull.head_ref.clone())
        .await?;
    Ok(Lineage { base, branch_exists: true, ..at_head })
}
