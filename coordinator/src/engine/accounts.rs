//! Pauses a model account that has met a limit or an outage, and lets jobs probe it now and then.

use std::time::Duration;

use super::{Engine, Result};
use crate::flow::{Cause, Item, Job, ProviderTrouble};
use crate::ids::Time;
use crate::policy::Provider;
use crate::store::{Account, AccountPause};

const SHORTEST_OUTAGE_PAUSE: Duration = Duration::from_secs(2);
const MINUTE: Duration = Duration::from_secs(60);

/// Whatever reset a provider states, someone may raise the limit sooner.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// A failure this soon after a pause has ended is the same trouble going on.
const SAME_TROUBLE: Duration = Duration::from_secs(5 * 60);

/// How long to pause an account whose trouble has lasted so long already.
fn pause_for(trouble: &ProviderTrouble, lasted: Duration) -> Duration {
    match (trouble.cause, trouble.reset) {
        (Cause::Outage, reset) => {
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
            Cause::RateLimit => "is over its limit",
            Cause::Outage => "is down",
            Cause::NoCredit => "has no credit",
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

impl Engine {
    async fn account_of(&self, item: &Item, job: &Job) -> Result<Option<Account>> {
        let outlook = self.outlook().await?;
        let is_its = |name: &str| job.grant.as_ref().is_some_and(|grant| grant.worker == name);
        let worker = outlook.workers.iter().find(|worker| is_its(&worker.name));
        Ok(worker.and_then(|worker| worker.account_for(&job.role.needs(item))))
    }

    pub async fn pause_account(&self, item: &Item, job: &Job, trouble: &ProviderTrouble) -> Result<()> {
        let Some(account) = self.account_of(item, job).await? else { return Ok(()) };
        let (now, mut since) = (self.store.now(), None);
        for earlier in self.store.account_pauses().await? {
            if earlier.is_forgotten(now) {
                self.store.resume_account(&earlier.account).await?;
            } else if (&earlier.account, earlier.cause) == (&account, trouble.cause) {
                since = Some(earlier.since);
            }
        }
        // The account has answered others since this job last failed, so the trouble is the job's own.
        if since.is_none() && trouble.cause == Cause::Outage && item.outage_since(now).is_some() {
            return Ok(());
        }
        let (is_new, since) = (since.is_none(), since.unwrap_or(now));
        let until = now + pause_for(trouble, now.since(since));
        let pause =
            AccountPause { account, cause: trouble.cause, reason: trouble.reason.clone(), since, until };
        if is_new {
            tracing::warn!("jobs wait for {}", pause.describe());
        }
        self.store.pause_account(&pause).await?;
        self.fleet.forget_outlook();
        Ok(())
    }

    /// The account has just answered a job, so an outage that another job met is that job's own.
    pub async fn account_answered(&self, item: &Item, job: &Job) -> Result<()> {
        let (outlook, now) = (self.outlook().await?, self.store.now());
        let is_over = |pause: &AccountPause| pause.cause == Cause::Outage || pause.until <= now;
        if outlook.pauses.iter().any(is_over)
            && let Some(account) = self.account_of(item, job).await?
            && outlook.pauses.iter().any(|pause| pause.account == account && is_over(pause))
        {
            self.store.resume_account(&account).await?;
            self.fleet.forget_outlook();
        }
        Ok(())
    }

    /// Those in force, and those whose next try has not yet shown that they are over.
    pub async fn account_pauses(&self) -> Result<Vec<AccountPause>> {
        let mut pauses = self.store.account_pauses().await?;
        pauses.retain(|pause| !pause.is_forgotten(self.store.now()));
        Ok(pauses)
    }

    pub async fn resume_accounts(&self, provider: Option<Provider>) -> Result<Vec<AccountPause>> {
        let mut pauses = self.account_pauses().await?;
        pauses.retain(|pause| provider.is_none_or(|provider| provider == pause.account.provider));
        for pause in &pauses {
            self.store.resume_account(&pause.account).await?;
        }
        self.fleet.forget_outlook();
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
            (Cause::Outage, None, 0, 2),
            (Cause::Outage, None, 40, 20),
            (Cause::Outage, None, 86_400, 60),
            (Cause::Outage, Some(30), 0, 30),
            (Cause::Outage, week, 86_400, 900),
            (Cause::RateLimit, Some(20), 86_400, 20),
            (Cause::RateLimit, week, 0, 60),
            (Cause::RateLimit, week, 240, 240),
            (Cause::NoCredit, None, 86_400, 900),
        ] {
            let trouble =
                ProviderTrouble { cause, reason: String::new(), reset: reset.map(Duration::from_secs) };
            assert_eq!(
                pause_for(&trouble, Duration::from_secs(lasted)).as_secs(),
                expected,
                "{trouble:?} {lasted}"
            );
        }
    }
}
