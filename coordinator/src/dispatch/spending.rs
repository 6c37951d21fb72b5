//! What a job may still spend, under its item's caps and its lane's.

use std::sync::Arc;

use super::{Jobs, Lease};
use crate::error::Result;
use crate::flow::{Allowance, Event, Item, JobEvent, Usage};
use crate::ids::JobId;

pub struct Budget {
    pub left: Allowance,
    /// Other jobs have reserved what is left.
    pub is_reserved: bool,
}

impl Budget {
    /// `reserved` is what the lane's other jobs may yet use.
    pub(super) fn of(item: &Item, spent_today: Usage, reserved: &[(JobId, Usage)]) -> Self {
        let (mut by_item, mut by_lane) = (Usage::default(), Usage::default());
        for &(job, more) in reserved {
            by_lane = by_lane.plus(more);
            by_item = if job.item == item.id { by_item.plus(more) } else { by_item };
        }
        let mut left = item.allowance();
        let mut unreserved = left.after(by_item);
        if let Some(caps) = item.daily_caps() {
            let today = caps.after(spent_today);
            (left, unreserved) = (left.tighter(today), unreserved.tighter(today.after(by_lane)));
        }
        Self { left, is_reserved: unreserved.exhausted().is_some() }
    }
}

impl Jobs {
    pub(super) async fn budget(&self, item: &Item, reserved: &[(JobId, Usage)]) -> Result<Budget> {
        let has_daily_caps = item.daily_caps().is_some();
        let spent =
            if has_daily_caps { self.store.spent_today(&item.lane_key()).await? } else { Usage::default() };
        Ok(Budget::of(item, spent, reserved))
    }

    /// Records a job's total, and reserves its `next` request unless the others' could use up a cap. So however
    /// many jobs run, at most one request passes a cap.
    pub async fn spend(
        &self,
        lease: &Lease,
        total: Usage,
        in_flight: Usage,
        next: Option<Usage>,
    ) -> Result<(Arc<Item>, Budget)> {
        let (mut item, job) = self.items.with_job(lease.job).await?;
        if total == job.usage {
            self.holder(lease).await?;
        } else {
            let event = Event::Job { number: job.number, event: JobEvent::Spent(total) };
            item = self.items.apply(item.id, event, &lease.guard()).await?;
        }
        if total.output_tokens > job.usage.output_tokens {
            self.accounts.answered(&item, &job).await?;
        }
        let lane = item.lane_key();
        let reserved = match next.filter(|_| item.shares_caps()) {
            Some(next) => self.store.reserve(&lane, lease.job, next).await?,
            None => Vec::new(),
        };
        // A job's spend is stored before its reservation ends. Read in this order, no request is missed.
        let item = self.items.get(item.id).await?;
        let budget = self.budget(&item, &reserved).await?;
        if item.shares_caps() && (next.is_none() || budget.is_reserved) {
            self.store.unreserve(&lane, lease.job).await?;
        }
        let is_refused = next.is_some() && (budget.is_reserved || budget.left.exhausted().is_some());
        let in_flight = if is_refused { Usage::default() } else { in_flight };
        if item.job(job.number).is_some_and(|job| job.in_flight != in_flight) {
            let event = Event::Job { number: job.number, event: JobEvent::InFlight(in_flight) };
            self.items.apply(item.id, event, &lease.guard()).await?;
        }
        Ok((item, budget))
    }
}
