//! Joins the pure flow to the world: loads an item, steps it, commits it, and runs what is then due.

mod accounts;
mod announce;
mod audit;
mod carry;
mod evidence;
mod fleet;
mod focus;
mod guard;
mod harness;
mod intake;
mod landing;
mod layout;
mod lfs;
mod memo;
mod merge;
mod metrics;
mod news;
mod observe;
mod pacing;
mod publish;
mod reach;
mod repositories;
mod resolve;
mod scheduler;
mod shadow;
mod spending;
mod status;
mod submit;
mod supervisor;
mod tasks;
mod vendored;
mod watchers;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

pub use carry::Incoming;
pub use fleet::{Order, Session};
pub use layout::Layout;
pub use repositories::{Repository, archived, remote_of};
pub use resolve::prefix_taken;
pub use shadow::{ShadowRequest, ShadowRun};
pub use spending::Budget;
pub use submit::{Submission, TicketSource};
pub use watchers::Tidings;

use crate::flow::{self, Event, Item, Rejected};
use crate::forge::{self, Forges};
use crate::ids::ItemId;
use crate::store::{Blobs, Claim, Committed, Guard, Store, Stored};
use crate::{Host, Settings};

/// A failure, named by what the caller should do about it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// Well-formed, but not as things stand.
    #[error("{0}")]
    Refused(String),
    #[error("the lease is lost")]
    Fenced,
    #[error("the worker has connected again")]
    Replaced,
    /// Trying again later may work.
    #[error("{}", with_full_disk(.0))]
    Unavailable(#[from] anyhow::Error),
}

/// The system's words for it do not say whose disk it is. Redis and remotes name themselves.
fn with_full_disk(error: &anyhow::Error) -> String {
    let said = format!("{error:#}");
    let is_full = ["No space left on device", "Disk quota exceeded", "Out of diskspace"]
        .iter()
        .any(|words| said.contains(words));
    if is_full && !said.contains("Redis") && !said.contains("remote:") {
        format!("the coordinator's disk is full; make room in its state folder and its `blobs` ({said})")
    } else {
        said
    }
}

fn number_of(ticket: &crate::ticket::TicketRef) -> u64 {
    ticket.to_string().parse().unwrap_or_default()
}

impl From<forge::Error> for Error {
    fn from(error: forge::Error) -> Self {
        match error {
            forge::Error::NotFound(_) => Self::NotFound(error.to_string()),
            forge::Error::Invalid(_) => Self::Invalid(error.to_string()),
            _ => Self::Unavailable(error.into()),
        }
    }
}

impl From<crate::policy::Refusal> for Error {
    fn from(refusal: crate::policy::Refusal) -> Self {
        match refusal {
            crate::policy::Refusal::Label(why) => Self::Refused(why),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl Error {
    /// When the forge said that trying again makes sense.
    fn retry_at(&self) -> Option<crate::ids::Time> {
        let Self::Unavailable(error) = self else { return None };
        let forge::Error::RateLimited { until } = error.downcast_ref()? else { return None };
        Some((*until).into())
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Engine {
    pub settings: Settings,
    pub host: Host,
    pub store: Store,
    pub blobs: Blobs,
    pub forges: Forges,
    pub fleet: fleet::Fleet,
    pub watchers: watchers::Watchers,
    pub stop: CancellationToken,
    pub failing: supervisor::Failing,
    focus: focus::Focus,
    repositories: repositories::Repositories,
    scheduler: scheduler::Scheduler,
}

impl Engine {
    pub fn start(settings: Settings, host: Host, store: Store, blobs: Blobs, forges: Forges) -> Arc<Self> {
        let engine = Arc::new(Self {
            repositories: repositories::Repositories::new(host.state_dir.join("mirrors"), &settings.prefix),
            focus: if host.is_standing {
                focus::Focus::Everything
            } else {
                focus::Focus::Only(Default::default())
            },
            failing: Default::default(),
            settings,
            host,
            store,
            blobs,
            forges,
            fleet: Default::default(),
            watchers: Default::default(),
            stop: CancellationToken::new(),
            scheduler: Default::default(),
        });
        metrics::watch_gauges(&engine);
        engine.keep_running("signal", Self::listen);
        engine.keep_running("timer", Self::tick);
        engine.keep_running("claim", Self::keep_claims);
        engine.keep_running("dispatch", Self::dispatch);
        engine.keep_running("mirror", Self::remove_unused_mirrors);
        for forge in engine.forges.enrolled().into_iter().filter(|_| engine.host.is_standing) {
            engine.keep_running("poll", move |engine| engine.poll(forge.clone()));
        }
        engine
    }

    fn keep_running<Loop>(
        self: &Arc<Self>,
        name: &'static str,
        start: impl Fn(Arc<Self>) -> Loop + Send + Sync + 'static,
    ) where
        Loop: Future<Output = ()> + Send + 'static,
    {
        let engine = self.clone();
        self.spawn(supervisor::supervise(name, self.failing.clone(), move || start(engine.clone())));
    }

    /// Has a coordinator that serves one command work on this item too.
    pub async fn attend_to(&self, id: ItemId) -> Result<()> {
        if self.focus.add(id) {
            self.fleet.nudge();
            self.store.wake(&[id]).await?;
        }
        Ok(())
    }

    /// Work may be dropped at any await, as a crash would drop it: the store is all that counts.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    pub async fn item(&self, id: ItemId) -> Result<Arc<Item>> {
        Ok(self.load(id).await?.item)
    }

    async fn load(&self, id: ItemId) -> Result<Stored> {
        self.store.load(id).await?.ok_or_else(|| no_such_item(id))
    }

    /// The item as it is while it has this job, without a round trip if our copy has it.
    pub async fn item_with_job(&self, job: crate::ids::JobId) -> Result<(Arc<Item>, flow::Job)> {
        let with_job = |stored: Stored| stored.item.job(job.number).cloned().map(|job| (stored.item, job));
        match self.store.cached(job.item).and_then(with_job) {
            Some(found) => Ok(found),
            None => self.store.load(job.item).await?.and_then(with_job).ok_or(Error::Fenced),
        }
    }

    /// Steps an item and commits it. If a task is then due, this coordinator starts it at once.
    pub async fn apply(self: &Arc<Self>, id: ItemId, event: Event, guard: &Guard) -> Result<Arc<Item>> {
        let claim = Claim::fresh();
        let (item, claimed) = self.advance(id, event, guard, &claim).await?;
        if claimed {
            self.drive(item.clone(), claim);
        }
        Ok(item)
    }

    async fn advance(
        &self,
        id: ItemId,
        event: Event,
        guard: &Guard,
        claim: &Claim,
    ) -> Result<(Arc<Item>, bool)> {
        let mut cached = self.store.cached(id);
        loop {
            let is_fresh = cached.is_none();
            let stored = match cached.take() {
                Some(stored) => stored,
                None => self.load(id).await?,
            };
            let transition = match flow::step(&stored.item, event.clone(), self.store.now()) {
                Ok(transition) => transition,
                Err(_) if !is_fresh => continue,
                Err(Rejected::NoSuchJob) => return Err(Error::Fenced),
                Err(Rejected::NotNow(why)) => return Err(Error::Refused(why)),
            };
            match self.commit(Some(&stored), transition, guard, claim).await? {
                Committed::Done { item, claimed, .. } => return Ok((item, claimed)),
                Committed::Conflict => {}
                Committed::Replaced => return Err(Error::Replaced),
                Committed::Fenced | Committed::Exists(_) => return Err(Error::Fenced),
            }
        }
    }

    /// Only what was committed is measured.
    async fn commit(
        &self,
        from: Option<&Stored>,
        transition: flow::Transition,
        guard: &Guard,
        claim: &Claim,
    ) -> Result<Committed> {
        let committed = self.store.commit(from, transition, guard, claim).await?;
        if let Committed::Done { item, effects, .. } = &committed {
            metrics::METRICS.count(effects);
            if let Guard::Grant { job, .. } = guard
                && let Some(job) = item.job(job.number)
            {
                metrics::METRICS.left_queue(item, job, self.store.now());
            }
        }
        Ok(committed)
    }
}

pub fn no_such_item(id: ItemId) -> Error {
    Error::NotFound(format!("there is no item {id}; `gantry items ls` lists them"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_full_disk_is_called_the_coordinators_unless_it_is_anothers() {
        let written = std::fs::write("/dev/full", "more").unwrap_err().to_string();
        for (said, is_ours) in [
            (written.as_str(), true),
            ("git: fatal: sha1 file 'tmp_pack' write error. Out of diskspace", true),
            ("git: remote: fatal: write error: No space left on device", false),
        ] {
            let message = super::Error::from(anyhow::anyhow!("{said}")).to_string();
            assert_eq!(message.starts_with("the coordinator's disk is full"), is_ours, "{message}");
        }
    }
}
