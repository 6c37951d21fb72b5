//! Repositories as the coordinator works in them: mirrors, items' objects, and what jobs see. It knows no Redis.

mod branches;
mod carry;
pub mod evidence;
mod layout;
mod lfs;
mod reach;
mod vendored;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use branches::{archived, remote_of};
pub use carry::IncomingChanges;
pub use layout::{Layout, check_trees};
pub use reach::Referrer;

use crate::Settings;
use crate::background::BackgroundTask;
use crate::error::{Classify, Error, Result};
use crate::flow::{Item, Request};
use crate::forge::{Forge, Forges};
use crate::ids::{BlobName, ItemId, ObjectId};
use crate::memo::Memo;
use crate::repo::{Chunks, Mirror, Mirrors, PermanentError};
use crate::store::Blobs;
use layout::{CheckoutView, ViewKey};
use reach::ReadRights;

/// After this many candidates a workspace is opened anew, without them. Open items get theirs back from the
/// blob store, as they do on another coordinator.
const MAX_CANDIDATES: usize = 250;
pub const MAX_OPEN: usize = 256;

/// One repository under one set of rights to others, with what has been worked out about it.
pub struct Workspace {
    pub name: String,
    pub mirror: Mirror,
    pub forge: Option<Forge>,
    forges: Arc<Forges>,
    rights: ReadRights,
    views: Memo<ViewKey, Arc<CheckoutView>>,
    lockfiles: Memo<(ObjectId, Vec<String>), String>,
    trees: Memo<ObjectId, ObjectId>,
    /// The blob that holds each LFS object, by its SHA-256.
    lfs: Memo<String, ObjectId>,
    /// The last tree found not to use LFS.
    without_lfs: Mutex<Option<ObjectId>>,
    /// The commits, and the stored packs, that the mirror is known to have.
    commits: Memo<ObjectId, ()>,
    packs: Memo<BlobName, ()>,
    candidates: AtomicUsize,
}

pub struct Workspaces {
    settings: Arc<Settings>,
    forges: Arc<Forges>,
    blobs: Arc<Blobs>,
    mirrors: Mirrors,
    /// By name, and by whether the caller owns the disk.
    open: Memo<(String, bool), Arc<Workspace>>,
}

impl Workspaces {
    pub fn new(settings: Arc<Settings>, forges: Arc<Forges>, blobs: Arc<Blobs>, root: PathBuf) -> Self {
        Self {
            mirrors: Mirrors::new(root, &settings.prefix),
            open: Memo::new(MAX_OPEN),
            settings,
            forges,
            blobs,
        }
    }

    /// With what anyone who may name the repository can read from it.
    pub async fn open(&self, name: &str) -> Result<Arc<Workspace>> {
        self.open_as(name, "").await
    }

    /// With what the caller `by` can read from it. A mirror that has turned out damaged is made anew first.
    pub async fn open_as(&self, name: &str, by: &str) -> Result<Arc<Workspace>> {
        self.repair(name, by).await?;
        self.cached(name, by).await
    }

    pub async fn for_request(&self, request: &Request) -> Result<Arc<Workspace>> {
        let name = &request.repository;
        if request.on_forge && self.forges.get(name).is_none() {
            self.forges.follow_rename(name).await;
            // A forge that has left the configuration may come back.
            let gone = || Error::Unavailable(anyhow::anyhow!("{name} is no longer enrolled; enrol it again"));
            self.forges.get(name).ok_or_else(gone)?;
        }
        self.open_as(name, &request.submitted_by).await
    }

    /// With every object that the item names, whichever coordinator made them.
    pub async fn for_item(&self, item: &Item) -> Result<Arc<Workspace>> {
        let workspace = self.with_change(item).await?;
        workspace.require_parent(&item.lineage).await?;
        Ok(workspace)
    }

    /// The item's change as a patch. Its branch may be gone.
    pub async fn patch(&self, item: &Item) -> Result<Chunks> {
        let workspace = self.with_change(item).await?;
        workspace.mirror.patch(item.lineage.baseline_tree, item.lineage.tree).or_unexpected()
    }

    async fn with_change(&self, item: &Item) -> Result<Arc<Workspace>> {
        let (workspace, lineage) = (self.for_request(&item.request).await?, &item.lineage);
        workspace.require(lineage.base, None, &lineage.target).await?;
        match &lineage.pack {
            Some(pack) => {
                let unpack = || async {
                    workspace.mirror.unpack(self.blob(item.id, pack).await?).await.or_unavailable()
                };
                workspace.packs.get(pack.clone(), unpack).await?;
            }
            None => workspace.require_parent(lineage).await?,
        }
        Ok(workspace)
    }

    pub async fn blob(&self, item: ItemId, name: &BlobName) -> Result<Chunks> {
        self.blobs.get(item, name).await.or_unavailable()
    }

    /// Makes what the trees add to `base` durable, before any state names them.
    pub async fn store_pack(
        &self,
        workspace: &Workspace,
        item: ItemId,
        trees: Vec<ObjectId>,
        base: ObjectId,
    ) -> Result<BlobName> {
        let pack = workspace.mirror.pack(trees, vec![base], Vec::new()).await.or_unexpected()?;
        let name = self.blobs.put(item, pack).await.or_unavailable()?;
        workspace.packs.get(name.clone(), || async { Ok(()) }).await?;
        if workspace.candidates.fetch_add(1, Ordering::Relaxed) + 1 == MAX_CANDIDATES {
            self.close(workspace);
        }
        Ok(name)
    }

    /// Says whether the mirror was damaged, so that what has just failed may work now.
    pub async fn repair(&self, name: &str, by: &str) -> Result<bool> {
        let workspace = self.cached(name, by).await?;
        let was_damaged = self.mirrors.repair(&workspace.mirror).await.or_unexpected()?;
        if was_damaged {
            self.close(&workspace);
        }
        Ok(was_damaged)
    }

    fn close(&self, workspace: &Workspace) {
        self.open.forget(&(workspace.name.clone(), workspace.rights.owns_disk));
    }

    /// The one name of a repository that can be named in several ways.
    pub fn canonical_name(&self, name: &str) -> String {
        self.forges.get(name).map_or_else(|| name.to_owned(), |forge| forge.code.name().to_owned())
    }

    async fn cached(&self, name: &str, by: &str) -> Result<Arc<Workspace>> {
        let name = self.canonical_name(name);
        let open = || async {
            let forge = self.forges.get(&name);
            let url = forge.as_ref().map_or_else(|| plain_url(&name), |forge| Ok(forge.code.clone_url()))?;
            let rights = ReadRights::new(&self.settings, &name, by);
            let mirror = self.mirrors.open(&url, &rights.scope()).map_err(|error| {
                let error = error.context(format!("cannot read the repository {name}"));
                if error.is::<PermanentError>() {
                    Error::NotFound(format!("{error:#}"))
                } else {
                    Error::Unavailable(error)
                }
            })?;
            Ok(Arc::new(Workspace {
                name: name.clone(),
                mirror,
                forge,
                forges: self.forges.clone(),
                rights,
                views: Memo::new(32),
                lockfiles: Memo::new(32),
                commits: Memo::new(256),
                packs: Memo::new(1024),
                trees: Memo::new(16),
                lfs: Memo::new(65_536),
                without_lfs: Mutex::default(),
                candidates: AtomicUsize::new(0),
            }))
        };
        self.open.get((name.clone(), ReadRights::owns_disk(&name, by)), open).await
    }
}

pub struct MirrorSweep(pub Arc<Workspaces>);

impl BackgroundTask for MirrorSweep {
    const DEADLINE: Duration = Duration::from_secs(3600);

    fn name(&self) -> String {
        "remove unused mirrors".into()
    }

    async fn pass(&mut self) -> Result<Duration> {
        let workspaces = self.0.clone();
        let removal = tokio::task::spawn_blocking(move || workspaces.mirrors.remove_unused());
        removal.await.or_unexpected()?.or_unexpected()?;
        Ok(crate::ids::DAY)
    }

    fn rest_after_failure(&self) -> Duration {
        Self::DEADLINE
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
