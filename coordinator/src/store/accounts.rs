//! Model accounts that get no jobs for now, and what jobs have reserved of a shared cap.

use redis::AsyncCommands;
use serde::{Deserialize, Serialize};

use super::{Result, Store, readable, script};
use crate::flow::{PauseReason, Usage};
use crate::ids::{JobId, Time};
use crate::policy::Provider;

pub(super) const PAUSES: &str = "gantry:account_pauses";

/// A credential at an upstream, which several workers may share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub provider: Provider,
    pub id: String,
    pub upstream: String,
}

/// A pause is kept for a while after its end, so that a failure that goes on earns a longer one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AccountPause {
    pub account: Account,
    pub cause: PauseReason,
    pub reason: String,
    pub since: Time,
    pub until: Time,
}

impl Account {
    fn field(&self) -> String {
        format!("{} {}", self.provider.name(), self.id)
    }
}

fn reservations(lane: &str) -> String {
    format!("gantry:reserved:{lane}")
}

impl Store {
    /// Also those that have ended.
    pub async fn account_pauses(&self) -> Result<Vec<AccountPause>> {
        let pauses: Vec<String> = self.unconfirmed().hvals(PAUSES).await?;
        Ok(pauses.iter().filter_map(|pause| readable(PAUSES, pause)).collect())
    }

    pub async fn pause_account(&self, pause: &AccountPause) -> Result<()> {
        Ok(self.unconfirmed().hset(PAUSES, pause.account.field(), serde_json::to_string(pause)?).await?)
    }

    pub async fn resume_account(&self, account: &Account) -> Result<()> {
        let () = self.unconfirmed().hdel(PAUSES, account.field()).await?;
        self.signal_work().await
    }

    /// Returns what the lane's other jobs have reserved. A reservation ends with its job's lease.
    pub async fn reserve(&self, lane: &str, job: JobId, amount: Usage) -> Result<Vec<(JobId, Usage)>> {
        let (mut script, key) = (script!("reserve"), reservations(lane));
        script.arg(&key).arg(job).arg(serde_json::to_string(&amount)?);
        let others: Vec<(String, String)> = script.invoke_async(&mut self.confirmed()).await?;
        Ok(others
            .iter()
            .filter_map(|(job, amount)| Some((job.parse().ok()?, readable(&key, amount)?)))
            .collect())
    }

    pub async fn unreserve(&self, lane: &str, job: JobId) -> Result<()> {
        Ok(self.unconfirmed().hdel(reservations(lane), job.to_string()).await?)
    }
}
