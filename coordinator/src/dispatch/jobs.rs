//! Gathers what a granted job's worker is told, and serves the job's source.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Accounts, Budget, Fleet, Lease, WorkerSession};
use crate::error::{Classify, Error, Result};
use crate::flow::{Item, Job, JobEvent, JobRole, prompt};
use crate::ids::ObjectId;
use crate::items::Items;
use crate::policy::Runner;
use crate::repo::Chunks;
use crate::store::{Blobs, Store};
use crate::workspace::{Layout, Workspace, Workspaces, evidence};

/// How long a job may occupy a slot while its source is fetched. After that the fetch goes on without the slot.
const SOURCE_PATIENCE: Duration = Duration::from_secs(5);

/// A job that is ready this soon is sent without a second look at its lease.
const QUICK_PREPARATION: Duration = Duration::from_millis(100);

pub struct Jobs {
    pub(crate) store: Arc<Store>,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) items: Arc<Items>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) accounts: Arc<Accounts>,
}

/// What a job needs besides its item.
pub struct Assignment {
    pub job: Job,
    /// Names the repository's objects on the worker.
    pub mirror_key: String,
    pub layout: Layout,
    /// The prompt, or a command's task file.
    pub task: String,
    /// The repository's own, for an agent.
    pub instructions: String,
    /// `None` for a job that uses no model.
    pub budget: Option<Budget>,
}

impl Jobs {
    /// `None` if the job cannot start now. Its item has then been told, and its worker has the credit back.
    pub async fn assign(
        &self,
        session: &WorkerSession,
        item: &Arc<Item>,
        lease: &Lease,
    ) -> Option<Assignment> {
        // The worker cannot renew what it has not got.
        let keep_leased = async {
            loop {
                sleep(self.fleet.lease_term / 3).await;
                if let Err(error) = self.fleet.renew(session, std::slice::from_ref(lease)).await {
                    tracing::warn!(job = %lease.job, "cannot renew a job that is being prepared: {error}");
                }
            }
        };
        let prepared = tokio::select! {
            prepared = self.prepare(item, lease) => prepared,
            never = keep_leased => never,
        };
        let event = match prepared {
            Ok(Some(assignment)) => return Some(assignment),
            Ok(None) => JobEvent::OverDailyCap,
            Err(error) => JobEvent::Deferred(error.to_string()),
        };
        self.fleet.end_lease(lease, event).await;
        self.fleet.credit(session, 1);
        None
    }

    /// `None` when the job needs a model and nothing is left to spend.
    async fn prepare(&self, item: &Arc<Item>, lease: &Lease) -> Result<Option<Assignment>> {
        let (job, started) = (item.job(lease.job.number).ok_or(Error::Fenced)?.clone(), Instant::now());
        let fetch = async {
            let workspace = self.workspaces.for_item(item).await?;
            workspace.prefetch(item, job.role).await.map(|()| workspace)
        };
        let late = |_| Error::Unavailable(anyhow::anyhow!("its source is still being fetched"));
        let workspace = timeout(SOURCE_PATIENCE, fetch).await.map_err(late)??;
        let mut budget = None;
        if job.role.grant(&item.policy.plan).is_some()
            && budget.insert(self.budget(item, &[]).await?).left.exhausted().is_some()
        {
            return Ok(None);
        }
        let instructions = match job.role.runner(&item.policy.plan) {
            Some(Runner::Agent(_)) => workspace.view(item, item.lineage.base).await?.instructions.clone(),
            _ => String::new(),
        };
        let layout = workspace.layout(item, job.role).await?;
        let task = self.task(&workspace, item, &job).await?;
        // An order to kill the job may have gone ahead meanwhile, and found nothing to kill.
        if started.elapsed() > QUICK_PREPARATION {
            self.holder(lease).await?;
        }
        Ok(Some(Assignment {
            job,
            mirror_key: workspace.mirror.key.clone(),
            layout,
            task,
            instructions,
            budget,
        }))
    }

    async fn task(&self, workspace: &Workspace, item: &Item, job: &Job) -> Result<String> {
        let (plan, seal) = (&item.policy.plan, job.grant.as_ref().map_or("", |grant| &grant.seal));
        let task = match job.role {
            JobRole::Turn => Some(prompt::turn(item)),
            JobRole::Triage { again } => {
                plan.triage.as_ref().map(|stage| prompt::triage(item, stage, seal, again))
            }
            JobRole::Review { reviewer, again } => {
                let proposals = self.items.open_proposals(&workspace.name).await?;
                let context = evidence::for_review(workspace, item, &proposals).await?;
                plan.review
                    .reviewers
                    .get(reviewer)
                    .map(|stage| prompt::review(item, stage, &context, seal, again))
            }
            JobRole::BaseCheck { .. } | JobRole::Check { .. } | JobRole::FixTests { .. } => None,
        };
        Ok(task.unwrap_or_default())
    }

    /// The worker that has the lease, unless the lease is lost.
    pub async fn holder(&self, lease: &Lease) -> Result<String> {
        self.store.holder(lease).await?.ok_or(Error::Fenced)
    }

    /// A pack of what the job needs, less the snapshots and the history that its worker has.
    pub async fn objects(
        &self,
        lease: &Lease,
        have: Vec<ObjectId>,
        have_history: &[ObjectId],
    ) -> Result<Chunks> {
        let (item, job) = self.items.with_job(lease.job).await?;
        let workspace = self.workspaces.for_item(&item).await?;
        let layout = workspace.layout(&item, job.role).await?;
        let history = match item.policy.plan.environment.history {
            true => workspace.mirror.history(layout.head, have_history).await.or_unexpected()?,
            false => Vec::new(),
        };
        workspace.mirror.pack(layout.snapshots(), have, history).await.or_unexpected()
    }

    pub async fn conversation(&self, lease: &Lease) -> Result<Chunks> {
        let (item, job) = self.items.with_job(lease.job).await?;
        match item.carryover.conversation.as_ref().filter(|_| job.role == JobRole::Turn) {
            Some(conversation) => self.workspaces.blob(item.id, &conversation.saved).await,
            None => Err(Error::NotFound("the job resumes no conversation".into())),
        }
    }

    /// Passes a line on to the item's watchers. The job goes on whether or not it arrives.
    pub async fn progress(&self, worker: &str, lease: &Lease, text: &str) {
        if let Err(error) = self.store.publish_progress(worker, lease, text).await {
            tracing::debug!(job = %lease.job, "cannot pass progress on: {error}");
        }
    }
}
