//! Looks after an item's jobs: finds lost ones, readies parked ones, and keeps checks from taking every slot.

use std::sync::Arc;
use std::time::Duration;

use super::Fleet;
use crate::error::{Error, Result};
use crate::flow::{Audit, DailyBudget, Item, Job, TaskResult};
use crate::ids::JobId;
use crate::items::{Focus, Items};
use crate::loader::PolicyLoader;
use crate::store::Store;
use crate::workspace::Workspaces;

/// A job that has waited this long is kept out, and not just next in line.
const KEPT_OUT: Duration = Duration::from_secs(10);

/// How far down each queue to look for such a job.
const QUEUE_DEPTH: usize = 64;

pub struct Auditor {
    pub(crate) store: Arc<Store>,
    pub(crate) items: Arc<Items>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) focus: Arc<Focus>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) policies: Arc<PolicyLoader>,
}

impl Auditor {
    pub async fn audit(&self, item: &Item) -> Result<TaskResult> {
        let (parked, stored): (Vec<_>, Vec<_>) = item.jobs().iter().partition(|job| job.parked.is_some());
        let ids: Vec<_> = stored.iter().map(|job| JobId { item: item.id, number: job.number }).collect();
        let missing = self.store.missing_jobs(&ids).await?.iter().map(|job| job.number).collect();
        let mut audit = Audit { missing, share: self.share(item).await?, ..Audit::default() };
        let is_due = |job: &&Job| job.parked.as_ref().is_some_and(|delay| delay.until <= self.store.now());
        for job in parked.into_iter().filter(is_due) {
            match async { self.workspaces.for_item(item).await?.prefetch(item, job.role).await }.await {
                Err(Error::Invalid(why)) => return Ok(TaskResult::Misconfigured(why)),
                prepared => prepared?,
            }
            audit.ready.push(job.number);
        }
        if !audit.ready.is_empty() {
            audit.daily = self.daily_budget(item).await?;
        }
        Ok(TaskResult::Audited(audit))
    }

    /// How many checks the item may run. While others wait, an item's checks get half of the slots that could run
    /// them, and so do those of a repository together.
    async fn share(&self, item: &Item) -> Result<Option<usize>> {
        let Some(first) = item.jobs().iter().find(|job| job.role.is_check()) else {
            return Ok(None);
        };
        let (snapshot, needs) = (self.fleet.snapshot().await?, first.role.needs(item));
        let workers: Vec<_> =
            snapshot.workers.iter().filter(|it| it.paused.is_empty() && it.fits(&needs)).collect();
        let slots: usize = workers.iter().map(|worker| worker.slots as usize).sum();
        let half = slots.div_ceil(2).max(1);
        let (mut others, pauses) = self.store.peek(item.jobs().len() + QUEUE_DEPTH).await?;
        others.retain(|it| it.job.item != item.id && self.focus.has(it.job.item));
        others.retain(|it| workers.iter().any(|worker| worker.can_run(&it.needs, &pauses)));
        for queued in &others {
            if let Ok((other, job)) = self.items.with_job(queued.job).await
                && other.request.repository != item.request.repository
                && self.store.now().since(job.queued_at) > KEPT_OUT
            {
                return Ok(Some(half - self.earlier_checks(item, half).await?));
            }
        }
        Ok((!others.is_empty()).then_some(half))
    }

    /// Counts, up to `limit`, the checks that the repository's other items have been running since before this one's.
    async fn earlier_checks(&self, item: &Item, limit: usize) -> Result<usize> {
        let own = item.jobs().iter().filter(|job| job.is_running_check()).map(|job| job.queued_at).min();
        let (own, mut count) = ((own.unwrap_or(self.store.now()), item.id), 0);
        for id in self.store.running_jobs().await?.into_iter().filter(|id| id.item != item.id) {
            if count == limit {
                break;
            } else if let Ok((other, job)) = self.items.with_job(id).await
                && other.request.repository == item.request.repository
                && job.role.is_check()
            {
                count += usize::from((job.queued_at, other.id) < own);
            }
        }
        Ok(count)
    }

    /// An item keeps the policy that it began under, but a daily cap that stops it is read again.
    async fn daily_budget(&self, item: &Item) -> Result<Option<DailyBudget>> {
        let Some(caps) = item.daily_caps() else { return Ok(None) };
        let spent = self.store.spent_today(&item.lane_key()).await?;
        let mut policy = item.policy.clone();
        if caps.after(spent).exhausted().is_some() {
            let read = async {
                let workspace = self.workspaces.for_request(&item.request).await?;
                let commit = workspace.target(item).await?.policy_commit;
                self.policies.load(&workspace, commit, &item.request, &item.kind).await
            };
            match read.await {
                Ok((current, None)) => policy = current,
                Ok((_, Some(_))) => {}
                Err(error) => tracing::debug!(item = %item.id, "cannot read the daily caps again: {error}"),
            }
        }
        let budgets = &policy.plan.budgets;
        Ok(Some(DailyBudget { tokens: budgets.daily_tokens, cost_micros: budgets.daily_cost_micros, spent }))
    }
}
