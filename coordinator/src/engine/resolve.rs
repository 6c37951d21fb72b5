//! Reads policy from the default branch, and works out where an item starts from.

use std::collections::HashMap;
use std::sync::Arc;

use super::guard::unadoptable;
use super::{Engine, Error, Repository, Result, harness};
use crate::flow::{Basis, Item, Lineage, Obstacle, Purpose, Request, Resolution, TaskResult};
use crate::ids::{ItemId, ObjectId};
use crate::offline::{self, LanesReport};
use crate::policy::{self, File, HarnessRef, Kind, Lanes, Plan, Refusal, RepositoryDefaults};
use crate::pull::{Pull, PullNumber};
use crate::repo::Branch;

/// The policy commit, and the submitted lanes if any.
pub(super) type LanesKey = (ObjectId, Option<String>);

/// With the lane, the ticket's labels and the harness's commit.
pub(super) type BasisKey = (LanesKey, String, Vec<String>, Option<ObjectId>);

impl Engine {
    pub(super) async fn lanes(
        &self,
        repository: &Repository,
        policy: ObjectId,
        inline: Option<&str>,
    ) -> Result<Arc<Lanes>> {
        let read = || async {
            let operator =
                RepositoryDefaults::for_repository(&self.settings.repositories, &repository.name).clone();
            let inline = inline.map(String::from);
            let lanes = repository.mirror.with(move |objects| {
                let inline =
                    inline.as_ref().map(|text| File { name: "the submitted lanes", bytes: text.as_bytes() });
                offline::lanes_at(objects, policy, inline, &operator)
            });
            Ok(Arc::new(lanes.await??))
        };
        repository.lanes.get((policy, inline.map(String::from)), read).await
    }

    /// The rules for one request at one policy commit.
    pub(super) async fn basis(
        &self,
        repository: &Repository,
        policy: ObjectId,
        request: &Request,
    ) -> Result<(Arc<Basis>, Option<Obstacle>)> {
        let lanes = self.lanes(repository, policy, request.inline_lanes.as_deref()).await?;
        let lane = lanes.lane(&request.lane).map_err(|refusal| match lanes.declares(&request.lane) {
            true => refusal.into(),
            false => Error::NotFound(refusal.to_string()),
        })?;
        let located = match lane.harness_ref() {
            Some(reference) => self.locate_harness(repository, policy, reference).await?,
            None => harness::Located { source: None, refusal: None },
        };
        let source = located.source;
        let stopped = |obstacle| Ok((blank_basis(&request.lane, policy, source.clone()), Some(obstacle)));
        if !lane.enabled() && !matches!(request.purpose, Purpose::Shadow(_)) {
            return stopped(Obstacle::Disabled(format!("the lane `{}` is disabled", lane.name())));
        }
        if let Some(why) = located.refusal {
            return stopped(Obstacle::Misconfigured(why));
        }
        let resolve = || async {
            let read = source.clone();
            let harness = repository
                .mirror
                .with(move |objects| read.map(|source| harness::read(objects, &source)).transpose())
                .await?;
            let labels = Some(&request.ticket.labels[..]);
            match harness
                .transpose()
                .and_then(|harness| policy::resolve(lane, harness.as_ref(), &self.settings.ceiling, labels))
            {
                Ok(resolved) => {
                    Ok((Arc::new(Basis { plan: resolved.plan, policy, harness: source.clone() }), None))
                }
                Err(Refusal::Unfit(why)) => stopped(Obstacle::Misconfigured(why)),
                Err(refusal) => Err(refusal.into()),
            }
        };
        let harness = source.as_ref().map(|source| source.commit);
        let key = (
            (policy, request.inline_lanes.clone()),
            request.lane.clone(),
            request.ticket.labels.clone(),
            harness,
        );
        repository.bases.get(key, resolve).await
    }

    /// `branch` names the branch of an item that opens its own pull request.
    pub(super) async fn resolve(
        &self,
        repository: &Repository,
        default: &Branch,
        request: &Request,
        branch: String,
    ) -> Result<Resolution> {
        let (basis, mut obstacle) = self.basis(repository, default.commit, request).await?;
        let lanes = self.lanes(repository, default.commit, request.inline_lanes.as_deref()).await?;
        let lane = lanes.lane(&request.lane)?;
        let fork =
            basis.plan.push_to.clone().filter(|_| request.ticket.outsider && lane.kind() == Kind::Originate);
        let commit =
            if let Purpose::Shadow(shadow) = &request.purpose { shadow.base } else { default.commit };
        let mut lineage =
            Lineage { fork, ..untouched(repository, &Branch { commit, ..default.clone() }, branch).await? };
        let mut pull = None;
        if lane.kind() == Kind::Adopt {
            let number = request
                .ticket
                .number
                .ok_or_else(|| Error::Invalid("an adopt lane takes a pull request: OWNER/REPO#N".into()))?;
            let pull = pull.insert(repository.require_forge()?.code.pull(PullNumber(number)).await?);
            match unadoptable(pull) {
                Some(why) => obstacle = obstacle.or(Some(Obstacle::Ineligible(why.into()))),
                None => lineage = adopted(repository, pull).await?,
            }
        }
        if obstacle.is_none() {
            obstacle = self.ask_guard(repository, lane, &request.ticket, pull.as_ref()).await?;
        }
        if obstacle.is_none() && request.purpose == Purpose::Propose {
            obstacle = self.unpublishable(repository, &lineage).await?.map(Obstacle::Misconfigured);
        }
        Ok(Resolution { obstacle, basis, lineage })
    }

    /// What would stop the push, found before a turn is paid for.
    async fn unpublishable(&self, repository: &Repository, lineage: &Lineage) -> Result<Option<String>> {
        if let Some(forge) = &repository.forge
            && forge.code.locate().await?.archived
        {
            return Ok(Some(super::archived(&repository.name)));
        }
        let prefix = &self.settings.prefix;
        let is_taken = match &lineage.fork {
            _ if lineage.branch_exists => false,
            None => repository.mirror.has_prefix_branch(),
            Some(fork) => {
                let remote = repository.remote(Some(fork)).await?;
                repository.mirror.look(&remote, &format!("refs/heads/{prefix}")).await?.is_some()
            }
        };
        Ok(is_taken.then(|| prefix_taken(prefix)))
    }

    pub(super) async fn resolve_again(&self, item: &Item) -> Result<TaskResult> {
        let repository = self.repository_for(&item.request).await?;
        let default = repository.start_for(item).await?;
        // The prefix may be what a person has mended.
        let branch = match item.ledger.jobs == 0
            && !item.lineage.branch.starts_with(&format!("{}/", self.settings.prefix))
        {
            true => self.branch_name(item.id, &item.request, false),
            false => item.lineage.branch.clone(),
        };
        match self.resolve(&repository, &default, &item.request, branch).await {
            Err(Error::NotFound(why)) => Ok(TaskResult::Withdrawn(why)),
            resolution => Ok(TaskResult::Resolved(Box::new(resolution?))),
        }
    }

    /// A ticket's later items get a suffix, so that none takes over an earlier one's pull request.
    pub(super) fn branch_name(&self, id: ItemId, request: &Request, is_first: bool) -> String {
        let prefix = &self.settings.prefix;
        match request.ticket.number {
            Some(number) if is_first => format!("{prefix}/issue-{number}"),
            Some(number) => format!("{prefix}/issue-{number}-{}", id.short()),
            None => format!("{prefix}/adhoc-{}", id.short()),
        }
    }

    pub async fn check_lanes(
        self: &Arc<Self>,
        name: &str,
        by: &str,
        only: Option<&str>,
        labels: &[String],
    ) -> LanesReport {
        let report = async {
            let repository = self.repository_as(name, by).await?;
            let policy = repository.default_branch().await?.commit;
            let lanes = self.lanes(&repository, policy, None).await?;
            let mut located = HashMap::new();
            for reference in lanes.names().filter_map(|name| lanes.lane(name).ok()?.harness_ref()) {
                located.insert(reference.clone(), self.locate_harness(&repository, policy, reference).await?);
            }
            let (engine, only, labels) = (self.clone(), only.map(String::from), labels.to_vec());
            let report = repository.mirror.with(move |objects| {
                let harness = |reference: &HarnessRef| match located.get(reference)? {
                    harness::Located { refusal: Some(why), .. } => Some(Err(Refusal::Unfit(why.clone()))),
                    harness::Located { source, .. } => harness::read(objects, source.as_ref()?).ok(),
                };
                let files: Vec<_> =
                    objects.leaves(objects.tree_of(policy)?)?.into_iter().map(|(path, _)| path).collect();
                Ok(LanesReport::new(
                    &lanes,
                    Some(&engine.settings.ceiling),
                    only.as_deref(),
                    &labels,
                    harness,
                    Some(&files),
                ))
            });
            Ok::<_, Error>(report.await?)
        };
        report.await.unwrap_or_else(LanesReport::failed)
    }
}

pub fn prefix_taken(prefix: &str) -> String {
    format!(
        "the repository has a branch named `{prefix}`, so git can make none below `{prefix}/`; rename that branch, \
         or set another `coordinator.prefix`"
    )
}

/// For an item that is recorded but cannot run.
pub(super) fn blank_basis(
    lane: &str,
    policy: ObjectId,
    harness: Option<crate::flow::HarnessSource>,
) -> Arc<Basis> {
    Arc::new(Basis { plan: Plan { lane: lane.into(), ..Plan::default() }, policy, harness })
}

pub(super) async fn untouched(repository: &Repository, at: &Branch, branch: String) -> Result<Lineage> {
    let commit = at.commit;
    let tree = repository
        .trees
        .get(
            commit,
            || async move { Ok(repository.mirror.with(move |objects| objects.tree_of(commit)).await?) },
        )
        .await?;
    let (merged, pack, fork) = (None, None, None);
    Ok(Lineage {
        target: at.name.clone(),
        base: commit,
        parent: commit,
        merged,
        origin: tree,
        tree,
        pack,
        branch,
        branch_exists: false,
        replaces: None,
        from_dropped: Vec::new(),
        fork,
    })
}

async fn adopted(repository: &Repository, pull: &Pull) -> Result<Lineage> {
    if pull.head_ref == repository.default_branch().await?.name {
        return Err(Error::Refused(
            "the pull request's head is the default branch, which Gantry never pushes to".into(),
        ));
    }
    let head = repository.fetch_branch(None, &pull.head_ref).await?;
    let target = repository.fetch_branch(None, &pull.base_ref).await?;
    let base = repository.mirror.with(move |objects| objects.merge_base(head, target)).await?;
    let at_head =
        untouched(repository, &Branch { name: pull.base_ref.clone(), commit: head }, pull.head_ref.clone())
            .await?;
    Ok(Lineage { base, branch_exists: true, ..at_head })
}
