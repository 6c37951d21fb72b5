//! Looks after an item's jobs: finds lost ones, readies parked ones, and keeps one item from taking every slot.

use super::{Engine, Error, Result};
use crate::flow::{Audit, DailyBudget, Item, Job, Role, TaskResult};
use crate::ids::JobId;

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

    /// Half of the slots that could run the item's jobs, while another item waits for one of those.
    async fn share(&self, item: &Item) -> Result<Option<usize>> {
        let [first, _, ..] = item.jobs() else { return Ok(None) };
        let (outlook, needs) = (self.outlook().await?, first.role.needs(item));
        let workers: Vec<_> =
            outlook.workers.iter().filter(|it| it.paused.is_empty() && it.fits(&needs)).collect();
        let slots: usize = workers.iter().map(|worker| worker.slots as usize).sum();
        let half = slots.div_ceil(2).max(1);
        if item.jobs().len() <= half {
            return Ok(None);
        }
        let (queued, pauses) = self.store.peek(item.jobs().len() + 1).await?;
        let mut others = queued.iter().filter(|it| it.job.item != item.id && self.focus.has(it.job.item));
        Ok(others.any(|job| workers.iter().any(|worker| worker.can_run(&job.needs, &pauses))).then_some(half))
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
