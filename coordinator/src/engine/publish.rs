//! The only code that pushes or opens a pull request. Any step of it may be repeated.

use std::sync::Arc;

use super::{Engine, Error, Repository, Result};
use crate::flow::{self, Event, Item, Obstacle, Phase, Proposal, PullRef, TaskResult, proposal};
use crate::forge::{Forge, NewPull};
use crate::gate::Decision;
use crate::ids::ObjectId;
use crate::pull::{PullNumber, PullState};
use crate::repo::{NewCommit, Push};
use crate::store::Guard;
use crate::ticket::TicketRef;

impl Engine {
    pub(super) async fn publish(self: &Arc<Self>, item: &Arc<Item>) -> Result<TaskResult> {
        let lineage = &item.lineage;
        let gated = item
            .judged
            .as_ref()
            .is_some_and(|it| it.tree == lineage.tree && it.verdict.decision != Decision::Refused);
        let (Phase::Publishing { message, time }, true) = (item.phase.clone(), gated) else {
            return Err(Error::Refused("the tree to publish is not the tree that was gated".into()));
        };
        let repository = self.repository_of(item).await?;
        let target = repository.target(item).await?;
        if target.branch.name != lineage.target {
            return Ok(TaskResult::Retargeted(target.branch.name));
        }
        let (tree, parents) =
            (lineage.tree, Vec::from_iter([lineage.parent].into_iter().chain(lineage.merged)));
        let commit = repository.mirror.with(move |objects| {
            objects.write_commit(&NewCommit { tree, parents: &parents, message: &message, time })
        });
        let commit = commit.await?;
        if !was_pushed(&repository, item, commit).await? {
            if let Some(objection) = self.under_policy(&repository, target.policy, item).await? {
                return Ok(objection);
            }
            let is_own_base = !item.adopts() || lineage.merged.is_some();
            if is_own_base && !repository.mirror.contains(target.branch.commit, lineage.base).await? {
                return Ok(TaskResult::BaseDropped);
            }
            let remote = repository.remote(lineage.fork.as_deref()).await?;
            self.note_push(item, flow::Push::Begun).await?;
            match repository.mirror.push(&remote, commit, &lineage.branch, lineage.branch_head()).await? {
                Push::Done => {}
                Push::Moved(head) => return Ok(TaskResult::BranchMoved(head)),
                Push::Rejected(why) => {
                    return Ok(TaskResult::PushRejected(format!(
                        "the push to {} was rejected: {why}",
                        lineage.branch
                    )));
                }
            }
        }
        let mut pull = item.pull().cloned();
        if let Some(forge) = &repository.forge {
            match self.note_push(item, flow::Push::Done).await {
                // It was cancelled during the push.
                Err(Error::Refused(_)) => {}
                noted => {
                    noted?;
                    pull = Some(self.open_pull(forge, item).await?);
                }
            }
        }
        Ok(TaskResult::Published(Proposal { commit, pull }))
    }

    /// Fails once the item has been cancelled.
    async fn note_push(self: &Arc<Self>, item: &Item, push: flow::Push) -> Result<()> {
        self.apply(item.id, Event::Pushing { epoch: item.epoch, push }, &Guard::Anyone).await.map(drop)
    }

    /// Gates the change again if the default branch, or the operator, has other rules by now.
    async fn under_policy(
        &self,
        repository: &Repository,
        policy: ObjectId,
        item: &Arc<Item>,
    ) -> Result<Option<TaskResult>> {
        let (basis, obstacle) = match self.basis(repository, policy, &item.request).await {
            Err(Error::NotFound(why)) => return Ok(Some(TaskResult::Withdrawn(why))),
            found => found?,
        };
        match obstacle {
            Some(Obstacle::Ineligible(why) | Obstacle::Disabled(why)) => Ok(Some(TaskResult::Withdrawn(why))),
            Some(Obstacle::Misconfigured(why)) => Err(Error::Invalid(why)),
            None if basis.plan.rules == item.basis.plan.rules => Ok(None),
            None => {
                let (origin, tree, rules) =
                    (item.lineage.origin, item.lineage.tree, basis.plan.rules.clone());
                let judged = repository.mirror.with(move |objects| {
                    let verdict = objects.judge(&rules, &objects.diff(origin, tree)?, tree)?;
                    Ok(TaskResult::RulesChanged { rules, verdict })
                });
                Ok(Some(judged.await?))
            }
        }
    }

    async fn open_pull(&self, forge: &Forge, item: &Item) -> Result<PullRef> {
        let body = proposal::pull_body(item);
        let pull = match (item.pull(), item.request.ticket.number.filter(|_| item.adopts())) {
            (Some(pull), Some(_)) => pull.clone(),
            (Some(pull), None) => {
                forge.code.set_pull_body(PullNumber(pull.number), &body).await.map(|()| pull.clone())?
            }
            (None, Some(number)) => PullRef { number, url: forge.code.pull(PullNumber(number)).await?.url },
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
                let pull = forge.code.open_pull(&new).await?;
                if pull.draft && pull.state == PullState::Open && !item.basis.plan.draft {
                    forge.code.mark_ready(pull.number).await?;
                }
                PullRef { number: pull.number.0, url: pull.url }
            }
        };
        if !item.holds().is_empty() {
            forge
                .tracker
                .relabel(
                    &TicketRef::Pull(PullNumber(pull.number)),
                    &[format!("{}:review-paths", self.settings.prefix)],
                    &[],
                )
                .await?;
        }
        Ok(pull)
    }
}

/// Whether an earlier attempt got the commit onto the branch, whatever people have made of it since.
async fn was_pushed(repository: &Repository, item: &Item, commit: ObjectId) -> Result<bool> {
    let (lineage, mirror) = (&item.lineage, &repository.mirror);
    let Some(push) = item.push else { return Ok(false) };
    let remote = repository.remote(lineage.fork.as_deref()).await?;
    let head = mirror.look(&remote, &format!("refs/heads/{}", lineage.branch)).await?;
    if head == lineage.branch_head() {
        return Ok(false);
    } else if push == flow::Push::Done || head.is_none() {
        return Ok(push == flow::Push::Done);
    }
    let head = repository.fetch_branch(lineage.fork.as_deref(), &lineage.branch).await?;
    // On a branch that is new, any commit of the item's is this one, rebased.
    let (base, trailer) = (lineage.base, (!lineage.branch_exists).then(|| proposal::trailer(item)));
    let found = mirror.with(move |objects| {
        Ok(objects.contains(head, commit)?
            || trailer.map_or(Ok(false), |line| objects.says(head, base, &line))?)
    });
    Ok(found.await?)
}
