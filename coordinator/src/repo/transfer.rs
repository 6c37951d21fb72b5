//! A mirror's dealings with remotes: looking, fetching and pushing.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bstr::ByteSlice;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};

use super::git::{Cause, Git, succeeded};
use super::{Access, Mirror, PermanentError, Remote, local};
use crate::ids::{self, ObjectId};

/// How long a remote may take to list its references.
const LISTING_DEADLINE: Duration = Duration::from_secs(30);

/// A remote that took this long to fail is not asked again for as long, so its callers do not each wait in turn.
const SLOW_FAILURE: Duration = Duration::from_secs(10);

/// The most `git` processes that wait on one repository's remotes.
const MAX_AT_ONCE: usize = 16;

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

/// The default branch at one moment, and whether a branch was named exactly as Gantry's branch prefix.
#[derive(Clone)]
struct Listing {
    began: Instant,
    default: Branch,
    has_prefix: bool,
}

pub(super) struct Transfers {
    /// Gantry's branch prefix as a reference. While that exists, git can make no branch below it.
    prefix: String,
    /// Locked while the default branch is read, so that callers share the result.
    listing: Mutex<()>,
    latest: std::sync::Mutex<Option<Listing>>,
    fetching: Mutex<()>,
    permits: Semaphore,
    /// When a remote was last slow to fail, its URL, and how it failed.
    slow_failure: std::sync::Mutex<Option<(Instant, String, String)>>,
}

impl Transfers {
    pub fn new(prefix: &str) -> Self {
        Self {
            prefix: format!("refs/heads/{prefix}"),
            listing: Mutex::default(),
            latest: Default::default(),
            fetching: Mutex::default(),
            permits: Semaphore::new(MAX_AT_ONCE),
            slow_failure: Default::default(),
        }
    }

    async fn run<T>(&self, remote: &Remote, transfer: impl Future<Output = Result<T>>) -> Result<T> {
        let _permit = self.permits.acquire().await?;
        if let Some((at, url, why)) = &*crate::lock(&self.slow_failure)
            && *url == remote.url
            && at.elapsed() < SLOW_FAILURE
        {
            bail!("{why}");
        }
        let began = Instant::now();
        transfer.await.inspect_err(|error| {
            if began.elapsed() > SLOW_FAILURE && !error.is::<PermanentError>() {
                *crate::lock(&self.slow_failure) =
                    Some((Instant::now(), remote.url.clone(), format!("{error:#}")));
            }
        })
    }
}

impl Mirror {
    /// The default branch as it is now, with its objects. Callers that arrive together share one listing.
    pub async fn default_branch(&self, remote: &Remote) -> Result<Branch> {
        let (asked, transfers) = (Instant::now(), &self.transfers);
        let _one_at_a_time = transfers.listing.lock().await;
        let (known, began) = (crate::lock(&transfers.latest).clone(), Instant::now());
        if let Some(listing) = known.as_ref().filter(|listing| listing.began >= asked) {
            return Ok(listing.default.clone());
        }
        let prefix = transfers.prefix.clone();
        let read = move |git: &_| Ok((local::default_branch(git)?, local::find(git, &prefix)?.is_some()));
        let (default, has_prefix) = match self.with_local(read).await {
            Some(read) => read?,
            None => {
                let (mut head, has_prefix) = self.remote_head(remote).await?;
                if known.is_none_or(|known| known.default.commit != head.commit) {
                    head.commit = self.fetch(remote, &format!("refs/heads/{}", head.name)).await?;
                }
                (head, has_prefix)
            }
        };
        *crate::lock(&transfers.latest) = Some(Listing { began, default: default.clone(), has_prefix });
        Ok(default)
    }

    /// Whether the latest listing had a branch that is named exactly as Gantry's branch prefix.
    pub fn has_prefix_branch(&self) -> bool {
        crate::lock(&self.transfers.latest).as_ref().is_some_and(|listing| listing.has_prefix)
    }

    /// The remote's default branch, without its objects, and whether it has a branch named as the prefix.
    pub async fn remote_head(&self, remote: &Remote) -> Result<(Branch, bool)> {
        let listing = self.list(remote, &["HEAD", &self.transfers.prefix]).await?;
        let mut values = values_of(&listing, "HEAD");
        let name = values.next().and_then(|value| value.strip_prefix("ref: refs/heads/"));
        let Some((name, commit)) = name.zip(values.next()) else {
            bail!(PermanentError::Unusable("it has no default branch; push a first commit".into()));
        };
        let has_prefix = values_of(&listing, &self.transfers.prefix).next().is_some();
        Ok((Branch { name: name.to_owned(), commit: commit.parse()? }, has_prefix))
    }

    /// Where a reference points on the remote, if it exists.
    pub async fn remote_ref(&self, remote: &Remote, reference: &str) -> Result<Option<ObjectId>> {
        let listing = self.list(remote, &[reference]).await?;
        Ok(values_of(&listing, reference).last().map(str::parse).transpose()?)
    }

    async fn list(&self, remote: &Remote, references: &[&str]) -> Result<String> {
        let list = self.git().args(["ls-remote", "--symref"]).remote(remote).args(references).text();
        let silent = || format!("the remote did not answer within {} seconds", LISTING_DEADLINE.as_secs());
        let listed = async { timeout(LISTING_DEADLINE, list).await.ok().with_context(silent)? };
        self.note_failure(self.transfers.run(remote, listed).await)
    }

    /// Fetches a full reference name or a commit id, and returns its commit.
    pub async fn fetch(&self, remote: &Remote, reference: &str) -> Result<ObjectId> {
        let local = super::mirrors::usage_ref(&ids::digest(format!("{} {reference}", remote.url)), 0);
        let _one_at_a_time = self.transfers.fetching.lock().await;
        let options = ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"];
        let refspec = format!("+{reference}:{local}");
        let fetch = Git::new(self.fetched.clone()).args(options).remote(remote).args([refspec]);
        self.note_failure(self.transfers.run(remote, fetch.text()).await)?;
        self.with_fetched(move |objects| objects.resolve(&local)).await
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
        let old = expected.map(|id| id.to_string()).unwrap_or_default();
        let lease = format!("--force-with-lease={reference}:{old}");
        let options = ["push", "--porcelain", "--no-verify", "--no-follow-tags", "--no-signed", &lease];
        let push = async {
            let refspec = format!("{commit}:{reference}");
            let output = self.git().args(options).remote(remote).args([refspec]).output().await?;
            // The reason for a refusal is the last field of its line, and a hook's own words go to standard error.
            let refusal = output.stdout.lines().find(|line| line.starts_with(b"!"));
            let reason = refusal.and_then(|line| Some(line.rsplit_str("\t").next()?.as_bstr().to_string()));
            match (succeeded(output), reason) {
                (Ok(_), _) => Ok(None),
                (Err(error), Some(reason)) => Ok(Some(format!("{reason}; {error}"))),
                (Err(error), None) => Err(error),
            }
        };
        let refusal = match self.note_failure(self.transfers.run(remote, push).await) {
            Ok(None) => return Ok(Push::Done),
            Ok(Some(refusal)) => refusal,
            // A forge's token may be renewed at any moment. Without one, a denial stands until a person acts.
            Err(error) if error.is::<PermanentError>() && !matches!(remote.access, Access::Token(_)) => {
                return Ok(Push::Rejected(error.to_string()));
            }
            Err(error) => return Err(anyhow!("{error:#}")),
        };
        // A remote also refuses the broken pack that a damaged mirror sends.
        if Cause::BrokenPack.is_in(&refusal) {
            let walk = self.git().args(["rev-list", "--objects", "--quiet", &commit.to_string()]);
            self.note_failure(walk.text().await)?;
        }
        match self.remote_ref(remote, &reference).await? {
            found if found == expected => Ok(Push::Rejected(refusal)),
            None => Ok(Push::Moved(None)),
            Some(_) => {
                let head = self.fetch(remote, &reference).await?;
                let ours = self.with(move |objects| objects.contains(head, commit)).await?;
                Ok(if ours { Push::Done } else { Push::Moved(Some(head)) })
            }
        }
    }
}

/// What `git ls-remote` says of one reference: the name that it stands for if it is symbolic, and then its id.
fn values_of<'a>(listing: &'a str, reference: &'a str) -> impl Iterator<Item = &'a str> {
    listing.lines().filter_map(move |line| line.strip_suffix(reference)?.strip_suffix('\t'))
}
