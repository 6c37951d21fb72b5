//! What an item is waiting for, with what the fleet adds to the item's own account.

use super::Fleet;
use super::fleet::FleetSnapshot;
use crate::error::Result;
use crate::flow::{self, Item, Job, Need, PauseReason};
use crate::ids::Time;

#[derive(Default)]
pub struct ItemStatus {
    pub waiting_for: String,
    pub out_of_credit: bool,
}

impl From<String> for ItemStatus {
    fn from(waiting_for: String) -> Self {
        Self { waiting_for, out_of_credit: false }
    }
}

impl Fleet {
    pub async fn status(&self, item: &Item) -> Result<ItemStatus> {
        Ok(match item.jobs().iter().find(|job| job.grant.is_none() && item.failure.is_none()) {
            Some(waiting) => self.snapshot().await?.status(item, waiting, self.items.now()),
            None => flow::proposal::next_step(item).into(),
        })
    }
}

impl FleetSnapshot {
    /// `job` has no worker yet.
    pub(super) fn status(&self, item: &Item, job: &Job, now: Time) -> ItemStatus {
        let own_account = || flow::proposal::next_step(item).into();
        let needs = job.role.needs(item);
        let fitting: Vec<_> = self.workers.iter().filter(|worker| worker.fits(&needs)).collect();
        let pauses = fitting
            .iter()
            .filter(|worker| worker.paused.is_empty())
            .map(|it| it.pause_among(&self.pauses, &needs).filter(|pause| pause.until > now));
        if let Some(all) = pauses.collect::<Option<Vec<_>>>()
            && let Some(soonest) = all.iter().min_by_key(|pause| pause.until)
        {
            let out_of_credit = all.iter().all(|pause| pause.cause == PauseReason::NoCredit);
            return ItemStatus { waiting_for: soonest.describe(), out_of_credit };
        }
        match fitting.first() {
            _ if job.parked.is_some() => own_account(),
            _ if self.paused_queues.iter().any(|need| needs.contains(need)) => flow::daily_wait(now).into(),
            None if self.workers.is_empty() => "a worker; none is connected".to_owned().into(),
            None => {
                let wanted = needs.iter().filter(|need| !matches!(need, Need::DailyBudget(_)));
                format!(
                    "a worker with {}; none fits",
                    wanted.map(Need::to_string).collect::<Vec<_>>().join(" and ")
                )
                .into()
            }
            Some(one) if fitting.iter().all(|worker| !worker.paused.is_empty()) => {
                format!("a worker; {} takes no jobs: {}", one.name, one.paused).into()
            }
            Some(_) => own_account(),
        }
    }
}
