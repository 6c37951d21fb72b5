//! Finds a repository by name, and keeps what has been worked out about it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::layout::{Scene, SceneKey};
use super::memo::Memo;
use super::reach::Reach;
use super::resolve::{BasisKey, LanesKey};
use super::{Engine, Error, Result};
use crate::flow::{Basis, Item, Lineage, Obstacle, Request};
use crate::forge::{CodeHost, Forge};
use crate::ids::{BlobName, ItemId, ObjectId};
use crate::policy::Lanes;
use crate::repo::{Access, Branch, DETACHED, Lasting, Mirror, Mirrors, Remote};

/// After this many candidates a repository is opened anew, without them. Open items get theirs back from the
/// blob store, as they do on another coordinator.
const MAX_CANDIDATES: usize = 250;

pub struct Repository {
    pub name: String,
    pub mirror: Mirror,
    pub forge: Option<Forge>,
    pub(super) reach: Reach,
    pub(super) lanes: Memo<LanesKey, Arc<Lanes>>,
    pub(super) bases: Memo<BasisKey, (Arc<Basis>, Option<Obstacle>)>,
    pub(super) scenes: Memo<SceneKey, Arc<Scene>>,
    pub(super) lockfiles: Memo<(ObjectId, Vec<String>), String>,
    pub(super) trees: Memo<ObjectId, ObjectId>,
    /// The blob that holds each LFS object, by its SHA-256.
    pub(super) lfs: Memo<String, ObjectId>,
    /// The last tree found not to use LFS.
    pub(super) without_lfs: Mutex<Option<ObjectId>>,
    /// The commits, and the stored packs, that the mirror is known to have.
    pub(super) commits: Memo<ObjectId, ()>,
    packs: Memo<BlobName, ()>,
    candidates: AtomicUsize,
}

pub(super) struct Repositories {
    pub mirrors: Mirrors,
    /// By name, and by whether the caller owns the disk.
    open: Memo<(String, bool), Arc<Repository>>,
}

impl Repositories {
    pub fn new(root: PathBuf, prefix: &str) -> Self {
        Self { mirrors: Mirrors::new(root, prefix), open: Memo::new(256) }
    }

    fn forget(&self, repository: &Repository) {
        self.open.forget(&(repository.name.clone(), repository.reach.owns_disk));
    }
}

/// Where an item's change is meant to go, as things are now.
pub struct Target {
    pub branch: Branch,
    /// The commit whose rules apply.
    pub policy: ObjectId,
}

pub fn archived(repository: &str) -> String {
    format!("the repository {repository} is archived, so nothing can be pushed to it; unarchive it")
}

impl Repository {
    /// Where to fetch from and push to: this repository, or its `fork`.
    pub async fn remote(&self, fork: Option<&str>) -> Result<Remote> {
        match (&self.forge, fork) {
            (Some(forge), Some(fork)) => remote_of(&*forge.code.fork(fork)?).await,
            (Some(forge), None) => remote_of(&*forge.code).await,
            (None, _) => Ok(Remote { url: self.name.clone(), access: Access::Ambient }),
        }
    }

    pub async fn default_branch(&self) -> Result<Branch> {
        let remote = self.remote(None).await?;
        let mut branch = self.mirror.default_branch(&remote).await;
        // A credential follows no redirect, which is all that the old name of a repository answers.
        if let (Err(error), Some(forge)) = (&branch, &self.forge)
            && format!("{error:#}").contains("returned error: 30")
            && forge.code.locate().await.is_ok()
        {
            branch = self.mirror.default_branch(&self.remote(None).await?).await;
        }
        branch.map_err(|error| {
            let is_unusable = matches!(error.downcast_ref(), Some(Lasting::Unusable(_)));
            let error = error.context(format!("cannot read the repository {}", self.name));
            if is_unusable { Error::Invalid(format!("{error:#}")) } else { error.into() }
        })
    }

    /// It follows the default branch to a new name. In a work tree, switching branches moves nothing.
    pub async fn target(&self, item: &Item) -> Result<Target> {
        let (default, Lineage { target, base, .. }) = (self.default_branch().await?, &item.lineage);
        let at =
            |name: &str, commit, policy| Ok(Target { branch: Branch { name: name.into(), commit }, policy });
        if default.name == *target && target != DETACHED {
            return at(target, default.commit, default.commit);
        }
        let is_work_tree = self.mirror.is_work_tree().await? || target == DETACHED;
        if (is_work_tree || item.pull().is_some() || item.adopts())
            && self.mirror.look(&self.remote(None).await?, &format!("refs/heads/{target}")).await?.is_some()
        {
            let commit = self.fetch_branch(None, target).await?;
            return at(target, commit, if is_work_tree { commit } else { default.commit });
        }
        if is_work_tree && (target == DETACHED || !self.mirror.contains(default.commit, *base).await?) {
            return at(target, *base, item.basis.policy);
        }
        at(&default.name, default.commit, default.commit)
    }

    /// Where an item starts again. On a detached `HEAD`, that follows only commits made on top of its base.
    pub(super) async fn start_for(&self, item: &Item) -> Result<Branch> {
        let (default, Lineage { target, base, .. }) = (self.default_branch().await?, &item.lineage);
        let is_own = match target.as_str() {
            DETACHED => default.name == DETACHED && self.mirror.contains(default.commit, *base).await?,
            _ => item.adopts() || !self.mirror.is_work_tree().await?,
        };
        Ok(if is_own { default } else { self.target(item).await?.branch })
    }

    /// Whether `head` would bring back `base`, which someone has taken off the branch that is now at `target`.
    pub(super) async fn brings_back(&self, head: ObjectId, base: ObjectId, target: ObjectId) -> Result<bool> {
        Ok(!self.mirror.contains(target, base).await? && self.mirror.contains(head, base).await?)
    }

    pub async fn fetch_branch(&self, fork: Option<&str>, branch: &str) -> Result<ObjectId> {
        Ok(self.mirror.fetch(&self.remote(fork).await?, &format!("refs/heads/{branch}")).await?)
    }

    /// Fetches `branch` unless the mirror already has `commit`.
    pub(super) async fn require(&self, commit: ObjectId, fork: Option<&str>, branch: &str) -> Result<()> {
        let fetch = || async {
            if !self.mirror.has(commit).await?
                && (self.fetch_branch(fork, branch).await.is_err() || !self.mirror.has(commit).await?)
            {
                let fetched = self.mirror.fetch(&self.remote(fork).await?, &commit.to_string()).await;
                // Unless the remote gives the branch, its refusal is about the credential and not the commit.
                if fetched.as_ref().is_err_and(|error| error.is::<Lasting>())
                    && self.default_branch().await.is_ok()
                {
                    return Err(Error::Invalid(format!(
                        "the commit {commit}, which this work builds on, is gone from {}; push it to any branch, \
                         or start afresh with `gantry items retry`",
                        self.name
                    )));
                }
                fetched?;
            }
            Ok(())
        };
        self.commits.get(commit, fetch).await
    }

    async fn require_parent(&self, lineage: &Lineage) -> Result<()> {
        self.require(lineage.parent, lineage.fork.as_deref(), &lineage.branch).await
    }

    pub(super) fn require_forge(&self) -> Result<&Forge> {
        let fix = "add it under `coordinator.forges`, or set GITHUB_TOKEN, or GITEA_URL and GITEA_TOKEN";
        self.forge
            .as_ref()
            .ok_or_else(|| Error::NotFound(format!("{} is not on a configured forge; {fix}", self.name)))
    }
}

pub async fn remote_of(forge: &dyn CodeHost) -> Result<Remote> {
    Ok(Remote { url: forge.clone_url(), access: Access::Token(forge.git_authorization().await?) })
}

impl Engine {
    /// The one name of a repository that can be named in several ways.
    pub fn repository_name(&self, name: &str) -> String {
        self.forges.get(name).map_or_else(|| name.to_owned(), |forge| forge.code.name().to_owned())
    }

    /// With what anyone who may name it can reach from it.
    pub async fn repository(&self, name: &str) -> Result<Arc<Repository>> {
        self.repository_as(name, "").await
    }

    pub async fn repository_for(&self, request: &Request) -> Result<Arc<Repository>> {
        let name = &request.repository;
        if request.on_forge && self.forges.get(name).is_none() {
            self.forges.follow_rename(name).await;
            // A forge that has left the configuration may come back.
            self.forges
                .get(name)
                .ok_or_else(|| anyhow::anyhow!("{name} is no longer enrolled; enrol it again"))?;
        }
        self.repository_as(name, &request.submitted_by).await
    }

    /// With what the caller `by` can reach from it. A mirror that has turned out damaged is made anew first.
    pub async fn repository_as(&self, name: &str, by: &str) -> Result<Arc<Repository>> {
        let repository = self.open_repository(name, by).await?;
        if self.mend(&repository).await? { self.open_repository(name, by).await } else { Ok(repository) }
    }

    /// Says whether what has just failed on the repository may work once it is opened again.
    pub(super) async fn mend(&self, repository: &Repository) -> Result<bool> {
        let mended = self.repositories.mirrors.mend(&repository.mirror).await?;
        if mended {
            self.repositories.forget(repository);
        }
        Ok(mended)
    }

    pub(super) async fn open_repository(&self, name: &str, by: &str) -> Result<Arc<Repository>> {
        let (forge, name) = (self.forges.get(name), self.repository_name(name));
        let open = || async {
            let url = forge.as_ref().map_or_else(|| plain_url(&name), |forge| Ok(forge.code.clone_url()))?;
            let reach = Reach::new(&self.settings, &name, by);
            let mirror = self.repositories.mirrors.open(&url, &reach.scope()).map_err(|error| {
                let is_missing = error.is::<Lasting>();
                let error = error.context(format!("cannot read the repository {name}"));
                if is_missing { Error::NotFound(format!("{error:#}")) } else { error.into() }
            })?;
            Ok(Arc::new(Repository {
                name: name.clone(),
                mirror,
                forge: forge.clone(),
                reach,
                lanes: Memo::new(16),
                bases: Memo::new(64),
                scenes: Memo::new(32),
                lockfiles: Memo::new(32),
                commits: Memo::new(256),
                packs: Memo::new(1024),
                trees: Memo::new(16),
                lfs: Memo::new(65_536),
                without_lfs: Mutex::default(),
                candidates: AtomicUsize::new(0),
            }))
        };
        self.repositories.open.get((name.clone(), Reach::owns_disk(&name, by)), open).await
    }

    /// The item's repository, with every object that the item names, whichever coordinator made them.
    pub async fn repository_of(&self, item: &Item) -> Result<Arc<Repository>> {
        let repository = self.repository_with_change(item).await?;
        // Without a pack, the parent is the change.
        if item.lineage.pack.is_some() {
            repository.require_parent(&item.lineage).await?;
        }
        Ok(repository)
    }

    /// The item's repository, with both sides of its change. The item's branch may be gone.
    pub async fn repository_with_change(&self, item: &Item) -> Result<Arc<Repository>> {
        let (repository, lineage) = (self.repository_for(&item.request).await?, &item.lineage);
        repository.require(lineage.base, None, &lineage.target).await?;
        match &lineage.pack {
            Some(pack) => {
                let unpack =
                    || async { Ok(repository.mirror.unpack(self.blobs.get(item.id, pack).await?).await?) };
                repository.packs.get(pack.clone(), unpack).await?;
            }
            None => repository.require_parent(lineage).await?,
        }
        Ok(repository)
    }

    /// Makes what the trees add to `base` durable, before any state names them.
    pub(super) async fn store_pack(
        &self,
        repository: &Repository,
        item: ItemId,
        trees: Vec<ObjectId>,
        base: ObjectId,
    ) -> Result<BlobName> {
        let pack = repository.mirror.pack(trees, vec![base], Vec::new()).await?;
        let name = self.blobs.put(item, pack).await?;
        repository.packs.get(name.clone(), || async { Ok(()) }).await?;
        if repository.candidates.fetch_add(1, Ordering::Relaxed) + 1 == MAX_CANDIDATES {
            self.repositories.forget(repository);
        }
        Ok(name)
    }
}

fn plain_url(name: &str) -> Result<String> {
    let url = url::Url::parse(name).ok();
    if url.as_ref().is_some_and(|url| {
        url.password().is_some() || (url.scheme().starts_with("http") && !url.username().is_empty())
    }) {
        let fix = "give git a credential helper, or configure the forge";
        return Err(Error::Invalid(format!(
            "the repository's URL holds a credential, which the log would keep; {fix}"
        )));
    }
    if name.starts_with('-') || !(name.starts_with('/') || name.contains(':')) {
        let fix = "list it in a forge's `repositories` under `coordinator.forges` (or set GITHUB_TOKEN, or GITEA_URL and GITEA_TOKEN), or give a path or URL";
        return Err(Error::NotFound(format!("the repository `{name}` is not known; {fix}")));
    }
    Ok(name.to_owned())
}
