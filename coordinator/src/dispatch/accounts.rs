//! Pauses a model account that has met a limit or an outage, and lets jobs probe it now and then.

use std::sync::Arc;
use std::time::Duration;

use super::Fleet;
use crate::error::Result;
use crate::flow::{Item, Job, PauseReason, ProviderRefusal};
use crate::ids::Time;
use crate::policy::Provider;
use crate::store::{Account, AccountPause, Store};

const SHORTEST_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
const MINUTE: Duration = Duration::from_secs(60);

/// Whatever reset a provider states, someone may raise the limit sooner.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// A failure this soon after a pause has ended is the same trouble going on.
const SAME_TROUBLE: Duration = Duration::from_secs(5 * 60);

/// How long to pause an account whose trouble has lasted so long already.
fn pause_for(refusal: &ProviderRefusal, lasted: Duration) -> Duration {
    match (refusal.cause, refusal.reset) {
        (PauseReason::Outage, reset) => {
            let growing = (lasted / 2).clamp(SHORTEST_OUTAGE_PAUSE, MINUTE);
            growing.max(reset.unwrap_or_default().min(lasted.clamp(MINUTE, LONGEST_PAUSE)))
        }
        (_, reset) => lasted.clamp(MINUTE, LONGEST_PAUSE).min(reset.unwrap_or(Duration::MAX)),
    }
}

impl AccountPause {
    /// Completes "waiting for".
    pub fn describe(&self) -> String {
        let Self { account: Account { provider, upstream, .. }, reason, until, .. } = self;
        let state = match self.cause {
            PauseReason::RateLimit => "is over its limit",
            PauseReason::Outage => "is down",
            PauseReason::NoCredit => "has no credit",
        };
        let lift = "or at once after `gantry providers resume`";
        format!(
            "{} at {upstream}, which {state} ({reason}); it is tried again at {until}, {lift}",
            provider.name()
        )
    }

    fn is_forgotten(&self, now: Time) -> bool {
        self.until + SAME_TROUBLE < now
    }
}

pub struct Accounts {
    pub(crate) store: Arc<Store>,
    pub(crate) fleet: Arc<Fleet>,
}

impl Accounts {
    async fn account_of(&self, item: &Item, job: &Job) -> Result<Option<Account>> {
        let snapshot = self.fleet.snapshot().await?;
        let is_its = |name: &str| job.grant.as_ref().is_some_and(|grant| grant.worker == name);
        let worker = snapshot.workers.iter().find(|worker| is_its(&worker.name));
        Ok(worker.and_then(|worker| worker.account_for(&job.role.needs(item))))
    }

    pub async fn pause(&self, item: &Item, job: &Job, refusal: &ProviderRefusal) -> Result<()> {
        let Some(account) = self.account_of(item, job).await? else { return Ok(()) };
        let (now, mut since) = (self.store.now(), None);
        for earlier in self.store.account_pauses().await? {
            if earlier.is_forgotten(now) {
                self.store.resume_account(&earlier.account).await?;
            } else if (&earlier.account, earlier.cause) == (&account, refusal.cause) {
                since = Some(earlier.since);
            }
        }
        // The account has answered others since this job last failed, so the trouble is the job's own.
        if since.is_none() && refusal.cause == PauseReason::Outage && item.outage_since(now).is_some() {
            return Ok(());
        }
        let (is_new, since) = (since.is_none(), since.unwrap_or(now));
        let until = now + pause_for(refusal, now.since(since));
        let pause =
            AccountPause { account, cause: refusal.cause, reason: refusal.reason.clone(), since, until };
        if is_new {
            tracing::warn!("jobs wait for {}", pause.describe());
        }
        self.store.pause_account(&pause).await?;
        self.fleet.forget_snapshot();
        Ok(())
    }

    /// The account has just answered a job, so an outage that another job met is that job's own.
    pub async fn answered(&self, item: &Item, job: &Job) -> Result<()> {
        let (snapshot, now) = (self.fleet.snapshot().await?, self.store.now());
        let is_over = |pause: &AccountPause| pause.cause == PauseReason::Outage || pause.until <= now;
        if snapshot.pauses.iter().any(is_over)
            && let Some(account) = self.account_of(item, job).await?
            && snapshot.pauses.iter().any(|pause| pause.account == account && is_over(pause))
        {
            self.store.resume_account(&account).await?;
            self.fleet.forget_snapshot();
        }
        Ok(())
    }

    /// Those in force, and those whose next try has not yet shown that they are over.
    pub async fn pauses(&self) -> Result<Vec<AccountPause>> {
        let mut pauses = self.store.account_pauses().await?;
        pauses.retain(|pause| !pause.is_forgotten(self.store.now()));
        Ok(pauses)
    }

    pub async fn resume(&self, provider: Option<Provider>) -> Result<Vec<AccountPause>> {
        let mut pauses = self.pauses().await?;
        pauses.retain(|pause| provider.is_none_or(|provider| provider == pause.account.provider));
        for pause in &pauses {
            self.store.resume_account(&pause.account).await?;
        }
        self.fleet.forget_snapshot();
        Ok(pauses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_grows_with_the_trouble_and_never_passes_a_quarter_of_an_hour() {
        let week = Some(7 * 86_400);
        for (cause, reset, lasted, expected) in [
            (PauseReason::Outage, None, 0, 2),
            (PauseReason::Outage, None, 40, 20),
            (PauseReason::Outage, None, 86_400, 60),
            (PauseReason::Outage, Some(30), 0, 30),
            (PauseReason::Outage, week, 86_400, 900),
            (PauseReason::RateLimit, Some(20), 86_400, 20),
            (PauseReason::RateLimit, week, 0, 60),
            (PauseReason::RateLimit, week, 240, 240),
            (PauseReason::NoCredit, None, 86_400, 900),
        ] {
            let refusal =
                ProviderRefusal { cause, reason: String::new(), reset: reset.map(Duration::from_secs) };
            assert_eq!(
                pause_for(&refusal, Duration::from_secs(lasted)).as_secs(),
                expected,
                "{refusal:?} {lasted}"
            );
        }
    }
}
