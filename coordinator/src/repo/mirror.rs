//! The coordinator's copy of a repository. It is a cache: the remote and the blob store can refill it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::git::{Git, succeeded};
use super::objects::{object_id, oid};
use super::{Objects, Remote};
use crate::ids::{self, ObjectId};

/// Open handles keep their object caches; more than this many are closed after use.
const IDLE_HANDLES: usize = 4;

const DENIALS: [&str; 4] = ["denied", "error: 403", "Authentication failed", "could not read Username"];

#[derive(Clone, Debug)]
pub struct Branch {
    pub name: String,
    pub commit: ObjectId,
}

pub enum Push {
    Done,
    /// The branch is not where we left it, and stays as it is.
    Moved(Option<ObjectId>),
    /// The remote said no, as a hook or a protection rule does.
    Rejected(String),
}

pub struct Mirror {
    /// Names this repository to workers, which must not learn where it lives.
    pub key: String,
    /// What was fetched.
    kept: Arc<PathBuf>,
    /// What Gantry wrote, on top of `kept`. It goes with this value, so candidates never pile up.
    drafts: Arc<TempDir>,
    /// A repository on this machine. Its objects are borrowed instead of copied.
    local: Option<PathBuf>,
    handles: Arc<std::sync::Mutex<Vec<Objects>>>,
    /// The newest look at the default branch, and when that look began.
    looked: Mutex<Option<(Instant, Branch)>>,
    fetching: Mutex<()>,
}

impl Mirror {
    pub(super) fn new(key: String, drafts: TempDir, kept: PathBuf, local: Option<PathBuf>) -> Self {
        let (handles, looked, fetching) = Default::default();
        Self { key, drafts: Arc::new(drafts), kept: Arc::new(kept), local, handles, looked, fetching }
    }

    /// Runs `work` on a thread that may block.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (drafts, handles) = (self.drafts.clone(), self.handles.clone());
        tokio::task::spawn_blocking(move || {
            let idle = crate::lock(&handles).pop();
            let objects = idle.map_or_else(|| Objects::open_bare(drafts.path()), Ok)?;
            let result = work(&objects);
            let mut handles = crate::lock(&handles);
            if handles.len() < IDLE_HANDLES {
                handles.push(objects);
            }
            result
        })
        .await?
    }

    async fn with_kept<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Objects) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let kept = self.kept.clone();
        tokio::task::spawn_blocking(move || work(&Objects::open_bare(&kept)?)).await?
    }

    pub(super) fn git(&self) -> Git {
        Git::new(self.drafts.clone())
    }

    /// The blob that is kept under `name`. Only the first call awaits its `content`.
    pub async fn keep_blob(
        &self,
        name: &str,
        content: impl Future<Output = Result<Vec<u8>>>,
    ) -> Result<ObjectId> {
        let reference = format!("refs/blobs/{name}");
        let wanted = reference.clone();
        if let Some(id) = self.with_kept(move |kept| Ok(kept.git.refname_to_id(&wanted).ok())).await? {
            return object_id(id);
        }
        let content = content.await?;
        self.with_kept(move |kept| {
            let id = kept.write_blob(&content)?;
            kept.git.reference(&reference, oid(id)?, true, "")?;
            Ok(id)
        })
        .await
    }

    pub async fn has(&self, id: ObjectId) -> Result<bool> {
        self.with(move |objects| Ok(objects.has(id))).await
    }

    /// The default branch as it is now, with its objects. Callers that arrive together share one look.
    pub async fn default_branch(&self, remote: &Remote) -> Result<Branch> {
        let asked = Instant::now();
        let mut looked = self.looked.lock().await;
        if let Some((_, branch)) = looked.as_ref().filter(|(began, _)| *began >= asked) {
            return Ok(branch.clone());
        }
        let began = Instant::now();
        let branch = match self.local.clone() {
            Some(path) => tokio::task::spawn_blocking(move || local_default_branch(&path)).await??,
            None => match self.remote_head(remote).await? {
                head if looked.as_ref().is_some_and(|(_, known)| known.commit == head.commit) => head,
                Branch { name, .. } => {
                    Branch { commit: self.fetch(remote, &format!("refs/heads/{name}")).await?, name }
                }
            },
        };
        Ok(looked.insert((began, branch)).1.clone())
    }

    /// The remote's default branch, without its objects.
    pub async fn remote_head(&self, remote: &Remote) -> Result<Branch> {
        let listing = self.git().args(["ls-remote", "--symref"]).remote(remote).args(["HEAD"]).text().await?;
        let mut values = listing.lines().filter_map(|line| line.strip_suffix("\tHEAD"));
        let name = values.next().and_then(|value| value.strip_prefix("ref: refs/heads/"));
        let (name, commit) =
            name.zip(values.next()).context("it has no default branch; push a first commit")?;
        Ok(Branch { name: name.to_owned(), commit: commit.parse()? })
    }

    /// Where a reference points on the remote, if it exists.
    pub async fn look(&self, remote: &Remote, reference: &str) -> Result<Option<ObjectId>> {
        let listing = self.git().args(["ls-remote"]).remote(remote).args([reference]).text().await?;
        let found =
            listing.lines().filter_map(|line| line.split_once('\t')).find(|(_, name)| *name == reference);
        Ok(found.map(|(id, _)| id.parse()).transpose()?)
    }

    /// Fetches a full reference name or a commit id, and returns its commit.
    pub async fn fetch(&self, remote: &Remote, reference: &str) -> Result<ObjectId> {
        let local = format!("refs/fetched/{}", ids::digest(format!("{} {reference}", remote.url)));
        let _one_at_a_time = self.fetching.lock().await;
        let options = ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"];
        let fetch = Git::new(self.kept.clone()).args(options).remote(remote);
        fetch.args([format!("+{reference}:{local}")]).text().await?;
        self.with_kept(move |objects| objects.resolve(&local)).await
    }

    /// Moves `branch` to `commit`, but only from `expected`. Repeating a push that went through is `Done`.
    pub async fn push(
        &self,
        remote: &Remote,
        commit: ObjectId,
        branch: &str,
        expected: Option<ObjectId>,
    ) -> Result<Push> {
        let reference = format!("refs/heads/{branch}");
        let lease = format!(
            "--force-with-lease={reference}:{}",
            expected.map(|id| id.to_string()).unwrap_or_default()
        );
        let options = ["push", "--porcelain", "--no-verify", "--no-follow-tags", "--no-signed", &lease];
        let output =
            self.git().args(options).remote(remote).args([format!("{commit}:{reference}")]).output().await?;
        let refused = output.stdout.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"!"));
        let Err(error) = succeeded(output) else { return Ok(Push::Done) };
        if !refused {
            // A forge's token may be renewed at any moment. Without one, a denial stands until a person acts.
            let said = error.to_string();
            let denied = remote.credential.is_none() && DENIALS.iter().any(|words| said.contains(words));
            return if denied { Ok(Push::Rejected(said)) } else { Err(error) };
        }
        match self.look(remote, &reference).await? {
            found if found == expected => Ok(Push::Rejected(error.to_string())),
            None => Ok(Push::Moved(None)),
            Some(_) => {
                let head = self.fetch(remote, &reference).await?;
                let ours = self.with(move |objects| objects.contains(head, commit)).await?;
                Ok(if ours { Push::Done } else { Push::Moved(Some(head)) })
            }
        }
    }
}

pub(super) fn open_local(path: &Path) -> Result<git2::Repository> {
    git2::Repository::open(path).or_else(|error| match error.code() {
        git2::ErrorCode::NotFound => bail!("it is not a git repository; give a repository's path or URL"),
        _ => bail!("{}", error.message()),
    })
}

fn local_default_branch(path: &Path) -> Result<Branch> {
    let git = open_local(path)?;
    let names = ["HEAD", "refs/heads/main", "refs/heads/master"];
    let branch = names
        .iter()
        .filter_map(|name| git.find_reference(name).ok()?.resolve().ok())
        .find(|it| it.is_branch());
    let branch = branch.context("it has no default branch; make a first commit, or check out a branch")?;
    let name = String::from_utf8_lossy(branch.shorthand_bytes()).into_owned();
    Ok(Branch { name, commit: object_id(branch.target().context("its default branch points nowhere")?)? })
}
