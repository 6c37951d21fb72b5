//! A mirror's dealings with remotes: looking, fetching and pushing.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bstr::ByteSlice;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, timeout};

use super::git::{Git, succeeded};
use super::{Access, Lasting, Mirror, Remote, local};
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

/// One look at the default branch, and at whether a branch has the name that Gantry's own start with.
#[derive(Clone)]
struct Look {
    began: Instant,
    default: Branch,
    has_prefix: bool,
}

pub(super) struct Transfers {
    /// The reference that would keep Gantry's branches from being made.
    prefix: String,
    /// Held for the length of a look, which callers share.
    looking: Mutex<()>,
    latest: std::sync::Mutex<Option<Look>>,
    fetching: Mutex<()>,
    room: Semaphore,
    /// When a remote was last slow to fail, its URL, and how it failed.
    silence: std::sync::Mutex<Option<(Instant, String, String)>>,
}

impl Transfers {
    pub fn new(prefix: &str) -> Self {
        let (looking, latest, fetching, silence) = Default::default();
        let (prefix, room) = (format!("refs/heads/{prefix}"), Semaphore::new(MAX_AT_ONCE));
        Self { prefix, looking, latest, fetching, room, silence }
    }

    async fn run<T>(&self, remote: &Remote, transfer: impl Future<Output = Result<T>>) -> Result<T> {
        let _place = self.room.acquire().await?;
        if let Some((at, url, why)) = &*crate::lock(&self.silence)
            && *url == remote.url
            && at.elapsed() < SLOW_FAILURE
        {
            bail!("{why}");
        }
        let began = Instant::now();
        transfer.await.inspect_err(|error| {
            if began.elapsed() > SLOW_FAILURE && !error.is::<Lasting>() {
                *crate::lock(&self.silence) =
                    Some((Instant::now(), remote.url.clone(), format!("{error:#}")));
            }
        })
    }
}

impl Mirror {
    /// The default branch as it is now, with its objects. Callers that arrive together share one look.
    pub async fn default_branch(&self, remote: &Remote) -> Result<Branch> {
        let (asked, transfers) = (Instant::now(), &self.transfers);
        let _one_at_a_time = transfers.looking.lock().await;
        let (known, began) = (crate::lock(&transfers.latest).clone(), Instant::now());
        if let Some(look) = known.as_ref().filter(|look| look.began >= asked) {
            return Ok(look.default.clone());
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
        *crate::lock(&transfers.latest) = Some(Look { began, default: default.clone(), has_prefix });
        Ok(default)
    }

    /// Whether the latest look found a branch that is named as Gantry's prefix, below which git can put no other.
    pub fn has_prefix_branch(&self) -> bool {
        crate::lock(&self.transfers.latest).as_ref().is_some_and(|look| look.has_prefix)
    }

    /// The remote's default branch, without its objects, and whether it has a branch named as the prefix.
    pub async fn remote_head(&self, remote: &Remote) -> Result<(Branch, bool)> {
        let listing = self.list(remote, &["HEAD", &self.transfers.prefix]).await?;
        let mut values = values_of(&listing, "HEAD");
        let name = values.next().and_then(|value| value.strip_prefix("ref: refs/heads/"));
        let Some((name, commit)) = name.zip(values.next()) else {
            bail!(Lasting::Unusable("it has no default branch; push a first commit".into()));
        };
        let has_prefix = values_of(&listing, &self.transfers.prefix).next().is_some();
        Ok((Branch { name: name.to_owned(), commit: commit.parse()? }, has_prefix))
    }

    /// Where a reference points on the remote, if it exists.
    pub async fn look(&self, remote: &Remote, reference: &str) -> Result<Option<ObjectId>> {
        let listing = self.list(remote, &[reference]).await?;
        Ok(values_of(&listing, reference).last().map(str::parse).transpose()?)
    }

    async fn list(&self, remote: &Remote, references: &[&str]) -> Result<String> {
        let list = self.git().args(["ls-remote", "--symref"]).remote(remote).args(references).text();
        let silent = || format!("the remote did not answer within {} seconds", LISTING_DEADLINE.as_secs());
        let listed = self
            .transfers
            .run(remote, async { timeout(LISTING_DEADLINE, list).await.ok().with_context(silent)? });
        self.watch(listed.await)
    }

    /// Fetches a full reference name or a commit id, and returns its commit.
    pub async fn fetch(&self, remote: &Remote, reference: &str) -> Result<ObjectId> {
        let local = super::mirrors::keeping(&ids::digest(format!("{} {reference}", remote.url)), 0);
        let _one_at_a_time = self.transfers.fetching.lock().await;
        let options = ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"];
        let fetch = Git::new(self.kept.clone()).args(options).remote(remote);
        self.watch(self.transfers.run(remote, fetch.args([format!("+{reference}:{local}")]).text()).await)?;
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
        let push = async {
            let output = self
                .git()
                .args(options)
                .remote(remote)
                .args([format!("{commit}:{reference}")])
                .output()
                .await?;
            // The reason for a refusal is the last field of its line, and a hook's own words go to standard error.
            let refusal = output.stdout.lines().find(|line| line.starts_with(b"!"));
            let reason = refusal
                .and_then(|line| line.rsplit_str("\t").next())
                .map(|it| it.to_str_lossy().into_owned());
            match (succeeded(output), reason) {
                (Ok(_), _) => Ok(None),
                (Err(error), Some(reason)) => Ok(Some(format!("{reason}; {error}"))),
                (Err(error), None) => Err(error),
            }
        };
        let refusal = match self.watch(self.transfers.run(remote, push).await) {
            Ok(None) => return Ok(Push::Done),
            Ok(Some(refusal)) => refusal,
            // A forge's token may be renewed at any moment. Without one, a denial stands until a person acts.
            Err(error) if error.is::<Lasting>() && !matches!(remote.access, Access::Token(_)) => {
                return Ok(Push::Rejected(error.to_string()));
            }
            Err(error) => return Err(anyhow!("{error:#}")),
        };
        // A remote also refuses the broken pack that a damaged mirror sends.
        if refusal.contains("unpacker error") {
            self.watch(
                self.git().args(["rev-list", "--objects", "--quiet", &commit.to_string()]).text().await,
            )?;
        }
        match self.look(remote, &reference).await? {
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
