//! Finds a repository by name, and keeps what has been worked out about it.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::layout::{Scene, SceneKey};
use super::memo::Memo;
use super::resolve::{BasisKey, LanesKey};
use super::{Engine, Error, Result};
use crate::flow::{Basis, Item, Lineage, Obstacle};
use crate::forge::Forge;
use crate::ids::{BlobName, ItemId, ObjectId};
use crate::policy::Lanes;
use crate::repo::{Branch, Mirror, Mirrors, Remote};

/// After this many candidates a repository is opened anew, without them. Open items get theirs back from the
/// blob store, as they do on another coordinator.
const MOST_CANDIDATES: usize = 250;

pub struct Repository {
    pub name: String,
    pub mirror: Mirror,
    pub forge: Option<Arc<dyn Forge>>,
    pub(super) lanes: Memo<LanesKey, Arc<Lanes>>,
    pub(super) bases: Memo<BasisKey, (Arc<Basis>, Option<Obstacle>)>,
    pub(super) scenes: Memo<SceneKey, Arc<Scene>>,
    pub(super) lockfiles: Memo<(ObjectId, Vec<String>), String>,
    pub(super) trees: Memo<ObjectId, ObjectId>,
    /// The blob that holds each LFS object, by its SHA-256.
    pub(super) lfs: Memo<String, ObjectId>,
    /// The commits, and the stored packs, that the mirror is known to have.
    pub(super) commits: Memo<ObjectId, ()>,
    packs: Memo<BlobName, ()>,
    candidates: AtomicUsize,
}

pub(super) struct Repositories {
    mirrors: Mirrors,
    open: Memo<String, Arc<Repository>>,
}

impl Repositories {
    pub fn new(root: PathBuf) -> Self {
        Self { mirrors: Mirrors::new(root), open: Memo::new(256) }
    }
}

impl Repository {
    /// Where to fetch from and push to: this repository, or its `fork`.
    pub async fn remote(&self, fork: Option<&str>) -> Result<Remote> {
        match (&self.forge, fork) {
            (Some(forge), Some(fork)) => remote_of(&*forge.fork(fork)?).await,
            (Some(forge), None) => remote_of(&**forge).await,
            (None, _) => Ok(Remote { url: self.name.clone(), credential: None }),
        }
    }

    pub async fn default_branch(&self) -> Result<Branch> {
        let branch = self.mirror.default_branch(&self.remote(None).await?).await;
        Ok(branch.map_err(|error| error.context(format!("cannot read the repository {}", self.name)))?)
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
                self.mirror.fetch(&self.remote(fork).await?, &commit.to_string()).await?;
            }
            Ok(())
        };
        self.commits.get(commit, fetch).await
    }

    async fn require_parent(&self, lineage: &Lineage) -> Result<()> {
        self.require(lineage.parent, lineage.fork.as_deref(), &lineage.branch).await
    }

    pub(super) fn require_forge(&self) -> Result<&Arc<dyn Forge>> {
        let fix = "add it under `coordinator.forges`, or set GITHUB_TOKEN, or GITEA_URL and GITEA_TOKEN";
        self.forge
            .as_ref()
            .ok_or_else(|| Error::NotFound(format!("{} is not on a configured forge; {fix}", self.name)))
    }
}

pub async fn remote_of(forge: &dyn Forge) -> Result<Remote> {
    Ok(Remote { url: forge.clone_url(), credential: Some(forge.git_authorization().await?) })
}

impl Engine {
    /// The one name of a repository that can be named in several ways.
    pub fn repository_name(&self, name: &str) -> String {
        self.forges.get(name).map_or_else(|| name.to_owned(), |forge| forge.name().to_owned())
    }

    pub async fn repository(&self, name: &str) -> Result<Arc<Repository>> {
        let (forge, name) = (self.forges.get(name), self.repository_name(name));
        let open = || async {
            let url = forge.as_ref().map_or_else(|| plain_url(&name), |forge| Ok(forge.clone_url()))?;
            let mirror =
                self.repositories.mirrors.open(&url).map_err(|error| {
                    Error::NotFound(format!("cannot read the repository {name}: {error:#}"))
                })?;
            Ok(Arc::new(Repository {
                name: name.clone(),
                mirror,
                forge: forge.clone(),
                lanes: Memo::new(16),
                bases: Memo::new(64),
                scenes: Memo::new(32),
                lockfiles: Memo::new(32),
                commits: Memo::new(256),
                packs: Memo::new(1024),
                trees: Memo::new(16),
                lfs: Memo::new(65_536),
                candidates: AtomicUsize::new(0),
            }))
        };
        self.repositories.open.get(name.clone(), open).await
    }

    /// A remote for any URL. It has a credential only if it is an enrolled repository's.
    pub(super) async fn remote_at(&self, url: &str) -> Result<Remote> {
        match self.forges.get(url) {
            Some(forge) => remote_of(&*forge).await,
            None => Ok(Remote { url: url.to_owned(), credential: None }),
        }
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
        let repository = self.repository(&item.request.repository).await?;
        if item.request.on_forge {
            // A forge that has left the configuration may come back.
            repository.require_forge().map_err(anyhow::Error::from)?;
        }
        let lineage = &item.lineage;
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
        if repository.candidates.fetch_add(1, Ordering::Relaxed) + 1 == MOST_CANDIDATES {
            self.repositories.open.forget(&repository.name);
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
        let fix = "enrol it under `coordinator.forges` (or set GITHUB_TOKEN, or GITEA_URL and GITEA_TOKEN), or give a path or URL";
        return Err(Error::NotFound(format!("the repository `{name}` is not known; {fix}")));
    }
    Ok(name.to_owned())
}
