//! A workspace's branches and commits: where they are now, and fetching them.

use super::Workspace;
use crate::error::{Classify, Error, Result};
use crate::flow::{Item, Lineage, Request};
use crate::forge::{CodeHost, Forge};
use crate::ids::ObjectId;
use crate::repo::{self, Access, Branch, DETACHED, Objects, PermanentError, Remote};

/// Where an item's change is meant to go, as things are now.
pub struct Target {
    pub branch: Branch,
    /// The commit whose rules apply.
    pub policy_commit: ObjectId,
}

pub fn archived(repository: &str) -> String {
    format!("the repository {repository} is archived, so nothing can be pushed to it; unarchive it")
}

pub async fn remote_of(host: &dyn CodeHost) -> Result<Remote> {
    Ok(Remote { url: host.clone_url(), access: Access::Token(host.git_authorization().await?) })
}

impl Workspace {
    pub fn require_forge(&self) -> Result<&Forge> {
        let fix = "add it under `coordinator.forges`, or set GITHUB_TOKEN, or GITEA_URL and GITEA_TOKEN";
        self.forge
            .as_ref()
            .ok_or_else(|| Error::NotFound(format!("{} is not on a configured forge; {fix}", self.name)))
    }

    pub fn request(&self, lane: &str, submitted_by: String) -> Request {
        let on_forge = self.forge.is_some();
        Request {
            repository: self.name.clone(),
            on_forge,
            lane: lane.into(),
            submitted_by,
            ..Request::default()
        }
    }

    /// Works on the mirror's objects. No remote is involved.
    pub async fn git<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.mirror.with(work).await.or_unexpected()
    }

    pub async fn has(&self, id: ObjectId) -> Result<bool> {
        self.mirror.has(id).await.or_unexpected()
    }

    pub async fn contains(&self, commit: ObjectId, ancestor: ObjectId) -> Result<bool> {
        self.mirror.contains(commit, ancestor).await.or_unexpected()
    }

    pub async fn tree_of(&self, commit: ObjectId) -> Result<ObjectId> {
        self.trees.get(commit, || self.git(move |objects| objects.tree_of(commit))).await
    }

    /// A lineage with no change, on `at`.
    pub async fn untouched(&self, at: &Branch, branch: String) -> Result<Lineage> {
        Ok(Lineage::untouched(at.name.clone(), at.commit, self.tree_of(at.commit).await?, branch))
    }

    /// Where to fetch from and push to: this repository, or its `fork`.
    pub async fn remote(&self, fork: Option<&str>) -> Result<Remote> {
        match (&self.forge, fork) {
            (Some(forge), Some(fork)) => remote_of(&*forge.code.fork(fork)?).await,
            (Some(forge), None) => remote_of(&*forge.code).await,
            (None, _) => Ok(Remote { url: self.name.clone(), access: Access::Ambient }),
        }
    }

    pub async fn default_branch(&self) -> Result<Branch> {
        let mut branch = self.mirror.default_branch(&self.remote(None).await?).await;
        // A credential follows no redirect, which is all that the old name of a repository answers.
        if let (Err(error), Some(forge)) = (&branch, &self.forge)
            && repo::is_redirect(error)
            && forge.code.locate().await.is_ok()
        {
            branch = self.mirror.default_branch(&self.remote(None).await?).await;
        }
        branch.map_err(|error| {
            let is_unusable = matches!(error.downcast_ref(), Some(PermanentError::Unusable(_)));
            let error = error.context(format!("cannot read the repository {}", self.name));
            if is_unusable { Error::Invalid(format!("{error:#}")) } else { Error::Unavailable(error) }
        })
    }

    /// The target follows the default branch to a new name. In a work tree, switching branches moves nothing.
    pub async fn target(&self, item: &Item) -> Result<Target> {
        let (default, Lineage { target, base, .. }) = (self.default_branch().await?, &item.lineage);
        let at = |name: &str, commit, policy_commit| {
            Ok(Target { branch: Branch { name: name.into(), commit }, policy_commit })
        };
        if default.name == *target && target != DETACHED {
            return at(target, default.commit, default.commit);
        }
        let is_work_tree = self.mirror.is_work_tree().await.or_unavailable()? || target == DETACHED;
        if (is_work_tree || item.pull().is_some() || item.adopts())
            && self.branch_head(None, target).await?.is_some()
        {
            let commit = self.fetch_branch(None, target).await?;
            return at(target, commit, if is_work_tree { commit } else { default.commit });
        }
        if is_work_tree && (target == DETACHED || !self.contains(default.commit, *base).await?) {
            return at(target, *base, item.policy.commit);
        }
        at(&default.name, default.commit, default.commit)
    }

    /// Where an item starts again. On a detached `HEAD`, that follows only commits made on top of its base.
    pub async fn start_for(&self, item: &Item) -> Result<Branch> {
        let (default, Lineage { target, base, .. }) = (self.default_branch().await?, &item.lineage);
        let starts_at_default = match target.as_str() {
            DETACHED => default.name == DETACHED && self.contains(default.commit, *base).await?,
            _ => item.adopts() || !self.mirror.is_work_tree().await.or_unavailable()?,
        };
        Ok(if starts_at_default { default } else { self.target(item).await?.branch })
    }

    /// Whether `head` would bring back `base`, which someone has taken off the branch that is now at `target`.
    pub async fn brings_back(&self, head: ObjectId, base: ObjectId, target: ObjectId) -> Result<bool> {
        Ok(!self.contains(target, base).await? && self.contains(head, base).await?)
    }

    /// Asks the remote, and fetches nothing.
    pub async fn branch_head(&self, fork: Option<&str>, branch: &str) -> Result<Option<ObjectId>> {
        let remote = self.remote(fork).await?;
        self.mirror.remote_ref(&remote, &format!("refs/heads/{branch}")).await.or_unavailable()
    }

    pub async fn fetch_branch(&self, fork: Option<&str>, branch: &str) -> Result<ObjectId> {
        self.mirror.fetch(&self.remote(fork).await?, &format!("refs/heads/{branch}")).await.or_unavailable()
    }

    /// Fetches `branch` unless the mirror already has `commit`.
    pub async fn require(&self, commit: ObjectId, fork: Option<&str>, branch: &str) -> Result<()> {
        let fetch = || async {
            if self.has(commit).await?
                || (self.fetch_branch(fork, branch).await.is_ok() && self.has(commit).await?)
            {
                return Ok(());
            }
            let fetched = self.mirror.fetch(&self.remote(fork).await?, &commit.to_string()).await;
            // Unless the remote gives the branch, its refusal is about the credential and not the commit.
            if fetched.as_ref().is_err_and(|error| error.is::<PermanentError>())
                && self.default_branch().await.is_ok()
            {
                return Err(Error::Invalid(format!(
                    "the commit {commit}, which this work builds on, is gone from {}; push it to any branch, \
                     or start afresh with `gantry items retry`",
                    self.name
                )));
            }
            fetched.map(drop).or_unavailable()
        };
        self.commits.get(commit, fetch).await
    }

    pub(super) async fn require_parent(&self, lineage: &Lineage) -> Result<()> {
        self.require(lineage.parent, lineage.fork.as_deref(), &lineage.branch).await
    }
}
