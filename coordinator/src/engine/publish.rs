//! The only code that pushes or opens a pull request. Any step of it may be repeated.

use std::sync::Arc;

use super::{Engine, Error, Repository, Result};
use crate::flow::{Item, Obstacle, Phase, Proposal, PullRef, TaskResult, proposal};
use crate::forge::{Forge, NewPull, PullState};
use crate::gate::Decision;
use crate::repo::{NewCommit, Push};

impl Engine {
    pub(super) async fn publish(&self, item: &Arc<Item>) -> Result<TaskResult> {
        let lineage = &item.lineage;
        let gated = item
            .judged
            .as_ref()
            .is_some_and(|it| it.tree == lineage.tree && it.verdict.decision != Decision::Refused);
        let (Phase::Publishing { message, time }, true) = (item.phase.clone(), gated) else {
            return Err(Error::Refused("the tree to publish is not the tree that was gated".into()));
        };
        let repository = self.repository_of(item).await?;
        if let Some(objection) = self.under_current_policy(&repository, item).await? {
            return Ok(objection);
        }
        let (tree, parents) =
            (lineage.tree, Vec::from_iter([lineage.parent].into_iter().chain(lineage.merged)));
        let commit = repository.mirror.with(move |objects| {
            objects.write_commit(&NewCommit { tree, parents: &parents, message: &message, time })
        });
        let (commit, remote) = (commit.await?, repository.remote(lineage.fork.as_deref()).await?);
        let expected = lineage.branch_exists.then_some(lineage.parent);
        match repository.mirror.push(&remote, commit, &lineage.branch, expected).await? {
            Push::Done => {}
            Push::Moved(head) => return Ok(TaskResult::BranchMoved(head)),
            Push::Rejected(why) => {
                return Ok(TaskResult::PushRejected(format!(
                    "the push to {} was rejected: {why}",
                    lineage.branch
                )));
            }
        }
        let pull = match &repository.forge {
            Some(forge) => Some(self.open_pull(&**forge, item).await?),
            None => None,
        };
        Ok(TaskResult::Published(Proposal { commit, pull }))
    }

    /// Gates the change again if the default branch, or the operator, has other rules by now.
    async fn under_current_policy(
        &self,
        repository: &Repository,
        item: &Arc<Item>,
    ) -> Result<Option<TaskResult>> {
        let policy = repository.default_branch().await?.commit;
        let (basis, obstacle) = match self.basis(repository, policy, &item.request).await {
            Err(Error::NotFound(why)) => return Ok(Some(TaskResult::Withdrawn(why))),
            found => found?,
        };
        match obstacle {
            Some(Obstacle::Ineligible(why)) => Ok(Some(TaskResult::Withdrawn(why))),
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

    async fn open_pull(&self, forge: &dyn Forge, item: &Item) -> Result<PullRef> {
        let body = proposal::pull_body(item);
        let pull = match (item.pull(), item.request.ticket.number.filter(|_| item.adopts())) {
            (Some(pull), Some(_)) => pull.clone(),
            (Some(pull), None) => forge.set_pull_body(pull.number, &body).await.map(|()| pull.clone())?,
            (None, Some(number)) => PullRef { number, url: forge.pull(number).await?.url },
            (None, None) => {
                let lineage = item.lineage.clone();
                let new = NewPull {
                    branch: lineage.branch,
                    fork: lineage.fork,
                    base: lineage.target,
                    title: proposal::pull_title(item),
                    body,
                };
                let pull = forge.open_pull(&new).await?;
                if pull.draft && pull.state == PullState::Open && !item.basis.plan.draft {
                    forge.mark_ready(pull.number).await?;
                }
                PullRef { number: pull.number, url: pull.url }
            }
        };
        if !item.holds().is_empty() {
            forge.relabel(pull.number, &[format!("{}:review-paths", self.settings.prefix)], &[]).await?;
        }
        Ok(pull)
    }
}
