//! What an item is waiting for, with what the fleet adds to the item's own account.

use super::{Engine, Result};
use crate::flow::{self, Cause, Item, Need};

#[derive(Default)]
pub struct Status {
    pub waiting_for: String,
    pub out_of_credit: bool,
}

impl From<String> for Status {
    fn from(waiting_for: String) -> Self {
        Self { waiting_for, out_of_credit: false }
    }
}

impl Engine {
    pub async fn status(&self, item: &Item) -> Result<Status> {
        let own_account = || flow::proposal::next_step(item).into();
        let Some(job) = item.jobs().iter().find(|job| job.grant.is_none() && item.trouble.is_none()) else {
            return Ok(own_account());
        };
        let (needs, outlook, now) = (job.role.needs(item), self.outlook().await?, self.store.now());
        let fitting: Vec<_> = outlook.workers.iter().filter(|worker| worker.fits(&needs)).collect();
        let pauses = fitting
            .iter()
            .filter(|worker| worker.paused.is_empty())
            .map(|it| it.pause_among(&outlook.pauses, &needs).filter(|pause| pause.until > now));
        if let Some(all) = pauses.collect::<Option<Vec<_>>>()
            && let Some(soonest) = all.iter().min_by_key(|pause| pause.until)
        {
            let out_of_credit = all.iter().all(|pause| pause.cause == Cause::NoCredit);
            return Ok(Status { waiting_for: soonest.describe(), out_of_credit });
        }
        Ok(match fitting.first() {
            _ if job.parked.is_some() => own_account(),
            _ if outlook.holds.iter().any(|need| needs.contains(need)) => flow::daily_wait(now).into(),
            None if outlook.workers.is_empty() => "a worker; none is connected".to_owned().into(),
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
        })
    }
}
