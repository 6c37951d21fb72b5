//! Looks after an item's jobs: finds lost ones, readies parked ones, and keeps checks from taking every slot.

use std::time::Duration;

use super::{Engine, Error, Result};
use crate::flow::{Audit, DailyBudget, Item, Job, Role, TaskResult};
use crate::ids::JobId;

/// A job that has waited this long is kept out, and not just next in line.
const KEPT_OUT: Duration = Duration::from_secs(10);

/// How far down each queue to look for such a job.
const QUEUE_DEPTH: usize = 64;

impl Engine {
    pub(super) async fn audit(&self, item: &Item) -> Result<TaskResult> {
        let (parked, stored): (Vec<_>, Vec<_>) = item.jobs().iter().partition(|job| job.parked.is_some());
        let ids: Vec<_> = stored.iter().map(|job| JobId { item: item.id, number: job.number }).collect();
        let missing = self.store.missing_jobs(&ids).await?.iter().map(|job| job.number).collect();
        let mut audit = Audit { missing, share: self.share(item).await?, ..Audit::default() };
        let is_due = |job: &&Job| job.parked.as_ref().is_some_and(|delay| delay.until <= self.store.now());
        for job in parked.into_iter().filter(is_due) {
            match self.prepare(item, job.role).await {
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

    /// Fetches all that a job's checkout needs from any remote. It is kept, so a second call is quick.
    pub async fn prepare(&self, item: &Item, role: Role) -> Result<()> {
        let repository = self.repository_of(item).await?;
        self.present_scene(&repository, item, role).await?;
        self.scene(&repository, item, item.lineage.base).await?;
        if role.check(&item.basis.plan).is_some() {
            self.require_harness(&repository, item).await?;
        }
        Ok(())
    }

    /// How many checks the item may run. While others wait, an item's checks get half of the slots that could run
    /// them, and so do those of a repository together.
    async fn share(&self, item: &Item) -> Result<Option<usize>> {
        let Some(first) = item.jobs().iter().find(|job| job.role.check(&item.basis.plan).is_some()) else {
            return Ok(None);
        };
        let (outlook, needs) = (self.outlook().await?, first.role.needs(item));
        let workers: Vec<_> =
            outlook.workers.iter().filter(|it| it.paused.is_empty() && it.fits(&needs)).collect();
        let slots: usize = workers.iter().map(|worker| worker.slots as usize).sum();
        let half = slots.div_ceil(2).max(1);
        let (mut others, pauses) = self.store.peek(item.jobs().len() + QUEUE_DEPTH).await?;
        others.retain(|it| it.job.item != item.id && self.focus.has(it.job.item));
        others.retain(|it| workers.iter().any(|worker| worker.can_run(&it.needs, &pauses)));
        for queued in &others {
            if let Ok((other, job)) = self.item_with_job(queued.job).await
                && other.request.repository != item.request.repository
                && self.store.now().since(job.queued_at) > KEPT_OUT
            {
                return Ok(Some(half - self.earlier_checks(item, half).await?));
            }
        }
        Ok((!others.is_empty()).then_some(half))
    }

    /// Counts, up to `most`, the checks that the repository's other items have been running since before this one's.
    async fn earlier_checks(&self, item: &Item, most: usize) -> Result<usize> {
        let own = item.jobs().iter().filter(|job| job.is_running_check(item)).map(|job| job.queued_at).min();
        let (own, mut count) = ((own.unwrap_or(self.store.now()), item.id), 0);
        for id in self.store.running_jobs().await?.into_iter().filter(|id| id.item != item.id) {
            if count == most {
                break;
            } else if let Ok((other, job)) = self.item_with_job(id).await
                && other.request.repository == item.request.repository
                && job.role.check(&other.basis.plan).is_some()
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
        let mut basis = item.basis.clone();
        if caps.after(spent).exhausted().is_some() {
            let read = async {
                let repository = self.repository_for(&item.request).await?;
                self.basis(&repository, repository.target(item).await?.policy, &item.request).await
            };
            match read.await {
                Ok((current, None)) => basis = current,
                Ok((_, Some(_))) => {}
                Err(error) => tracing::debug!(item = %item.id, "cannot read the daily caps again: {error}"),
            }
        }
        let budgets = &basis.plan.budgets;
        Ok(Some(DailyBudget { tokens: budgets.daily_tokens, cost_micros: budgets.daily_cost_micros, spent }))
    }
}
