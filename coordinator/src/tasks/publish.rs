//! The only code that pushes or opens a pull request. Any step of it may be repeated.

use crate::error::{Classify, Error, Result};
use crate::flow::{self, Event, Item, PolicyChange, Proposal, Publication, PullRef, TaskResult, proposal};
use crate::forge::{self, Forge, NewPull};
use crate::ids::ObjectId;
use crate::items::Items;
use crate::loader::PolicyLoader;
use crate::pull::{PullNumber, PullState};
use crate::repo::{NewCommit, Objects, Push};
use crate::store::Guard;
use crate::ticket::TicketRef;
use crate::workspace::{Workspace, Workspaces};

pub async fn publish(
    items: &Items,
    workspaces: &Workspaces,
    policies: &PolicyLoader,
    prefix: &str,
    item: &Item,
    publication: &Publication,
) -> Result<TaskResult> {
    let (workspace, lineage) = (workspaces.for_item(item).await?, &item.lineage);
    let target = workspace.target(item).await?;
    if target.branch.name != lineage.target {
        return Ok(TaskResult::Retargeted(target.branch.name));
    }
    let Publication { verdict, message, time, push } = publication.clone();
    let parents = Vec::from_iter([lineage.parent].into_iter().chain(lineage.merged));
    let tree = verdict.tree();
    let write = move |objects: &Objects| {
        objects.write_commit(&NewCommit { tree, parents: &parents, message: &message, time })
    };
    let commit = workspace.git(write).await?;
    // Refused once the item has been cancelled.
    let note = |push| items.apply(item.id, Event::Pushing { epoch: item.epoch, push }, &Guard::Anyone);
    if !was_pushed(&workspace, item, push, commit).await? {
        if let Some(objection) =
            under_present_policy(policies, &workspace, target.policy_commit, item).await?
        {
            return Ok(objection);
        }
        // The last look for a writer's word, which no webhook may have brought.
        if let Some(forge) = &workspace.forge {
            let heard = crate::discussion::news(&*forge.tracker, item).await?;
            if !heard.new.is_empty() {
                return Ok(TaskResult::Heard(heard));
            }
        }
        let is_own_base = !item.adopts() || lineage.merged.is_some();
        if is_own_base && !workspace.contains(target.branch.commit, lineage.base).await? {
            return Ok(TaskResult::BaseDropped);
        }
        let (remote, branch) = (workspace.remote(lineage.fork.as_deref()).await?, &lineage.branch);
        note(flow::Push::Begun).await?;
        match workspace.mirror.push(&remote, commit, branch, lineage.branch_head()).await.or_unavailable()? {
            Push::Done => {}
            Push::Moved(head) => return Ok(TaskResult::BranchMoved(head)),
            Push::Rejected(why) => {
                return Ok(TaskResult::PushRejected(format!("the push to {branch} was rejected: {why}")));
            }
        }
    }
    let mut pull = item.pull().cloned();
    if let Some(forge) = &workspace.forge {
        match note(flow::Push::Done).await {
            Ok(_) => pull = Some(open_pull(forge, prefix, item).await?),
            Err(Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(TaskResult::Published(Proposal { commit, pull }))
}

/// Gates the change again if the default branch, or the operator, has other rules by now.
async fn under_present_policy(
    policies: &PolicyLoader,
    workspace: &Workspace,
    commit: ObjectId,
    item: &Item,
) -> Result<Option<TaskResult>> {
    let (present, obstacle) = match policies.load(workspace, commit, &item.request, &item.kind).await {
        Err(Error::NotFound(why)) => return Ok(Some(TaskResult::Withdrawn(why))),
        loaded => loaded?,
    };
    match flow::policy_change(&item.policy.plan.rules, &present.plan.rules, obstacle) {
        PolicyChange::None => Ok(None),
        PolicyChange::Withdraw(why) => Ok(Some(TaskResult::Withdrawn(why))),
        PolicyChange::Misconfigured(why) => Err(Error::Invalid(why)),
        PolicyChange::GateAgain(rules) => {
            let (baseline, tree) = (item.lineage.baseline_tree, item.lineage.tree);
            let gated = workspace.git(move |objects| {
                let verdict = objects.judge(&rules, &objects.diff(baseline, tree)?, tree)?;
                Ok(Some(TaskResult::RulesChanged { rules, verdict }))
            });
            gated.await
        }
    }
}

async fn open_pull(forge: &Forge, prefix: &str, item: &Item) -> Result<PullRef> {
    let (host, body) = (&forge.code, proposal::pull_body(item));
    let adopted = item.kind.reference().and_then(TicketRef::pull).filter(|_| item.adopts());
    let pull = match (item.pull(), adopted) {
        (Some(pull), Some(_)) => pull.clone(),
        (Some(pull), None) => host.set_pull_body(pull.number, &body).await.map(|()| pull.clone())?,
        (None, Some(number)) => PullRef { number, url: host.pull(number).await?.url },
        (None, None) => {
            let lineage = item.lineage.clone();
            let new = NewPull {
                marker: item.id.to_string(),
                branch: lineage.branch,
                fork: lineage.fork,
                base: lineage.target,
                title: proposal::pull_title(item),
                body,
            };
            let pull = host.open_pull(&new).await?;
            if pull.draft && pull.state == PullState::Open && !item.policy.plan.draft {
                host.mark_ready(pull.number).await?;
            }
            request_reviews(forge, item, pull.number).await?;
            PullRef { number: pull.number, url: pull.url }
        }
    };
    if !item.holds().is_empty() {
        let label = format!("{prefix}:review-paths");
        forge.tracker.relabel(&TicketRef::Pull(pull.number), &[label], &[]).await?;
    }
    Ok(pull)
}

/// One at a time, since a forge refuses a whole list that names the pull request's author or a stranger.
async fn request_reviews(forge: &Forge, item: &Item, pull: PullNumber) -> Result<()> {
    let of_lane = item.policy.plan.pr_reviewers.as_deref();
    for login in of_lane.unwrap_or(item.request.asked_by.as_slice()) {
        match forge.code.request_review(pull, login).await {
            Err(error @ (forge::Error::Transient(_) | forge::Error::RateLimited { .. })) => {
                return Err(error.into());
            }
            Err(error) => tracing::warn!(item = %item.id, "cannot ask {login} for a review: {error}"),
            Ok(()) => {}
        }
    }
    Ok(())
}

/// Whether an earlier attempt got the commit onto the branch, whatever people have made of it since.
async fn was_pushed(
    workspace: &Workspace,
    item: &Item,
    push: Option<flow::Push>,
    commit: ObjectId,
) -> Result<bool> {
    let (Some(push), lineage) = (push, &item.lineage) else { return Ok(false) };
    let head = workspace.branch_head(lineage.fork.as_deref(), &lineage.branch).await?;
    if head == lineage.branch_head() {
        return Ok(false);
    } else if push == flow::Push::Done || head.is_none() {
        return Ok(push == flow::Push::Done);
    }
    let head = workspace.fetch_branch(lineage.fork.as_deref(), &lineage.branch).await?;
    // On a branch that is new, any commit of the item's is this one, rebased.
    let (base, trailer) = (lineage.base, (!lineage.branch_exists).then(|| proposal::trailer(item)));
    let found = workspace.git(move |objects| {
        Ok(objects.contains(head, commit)?
            || trailer.map_or(Ok(false), |line| objects.says(head, base, &line))?)
    });
    found.await
}
