//! The workers: their sessions, their failures, and what keeps jobs from them.

use std::collections::HashMap;
use std::time::Duration;

use redis::AsyncCommands;
use serde::{Deserialize, Serialize};

use super::{Account, AccountPause, Lease, Result, Store, readable, script};
use crate::flow::Need;
use crate::ids::Time;

/// A worker that has been silent for this long is forgotten, with its identity.
const REMEMBERED: Duration = Duration::from_secs(30 * 86_400);

/// This many failures in a row, on different items, quarantine a worker.
const STRIKES: u32 = 5;
const MAX_REASON_BYTES: usize = 300;
const QUARANTINE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub name: String,
    pub offers: Vec<Need>,
    #[serde(default)]
    pub accounts: Vec<Account>,
    pub slots: u32,
    /// Why it takes no new jobs. Empty when it does.
    pub paused: String,
}

impl WorkerRecord {
    pub fn fits(&self, needs: &[Need]) -> bool {
        needs.iter().all(|need| matches!(need, Need::DailyBudget(_)) || self.offers.contains(need))
    }

    /// The account that a job with these needs would use here. One that the worker did not name is its own.
    pub fn account_for(&self, needs: &[Need]) -> Option<Account> {
        let provider =
            needs.iter().find_map(|need| if let Need::Provider(it) = need { Some(*it) } else { None })?;
        let named = self.accounts.iter().find(|account| account.provider == provider).cloned();
        Some(named.unwrap_or_else(|| Account {
            provider,
            id: self.name.clone(),
            upstream: "its upstream".into(),
        }))
    }

    pub fn pause_among<'a>(&self, pauses: &'a [AccountPause], needs: &[Need]) -> Option<&'a AccountPause> {
        pauses.iter().find(|pause| self.account_for(needs).as_ref() == Some(&pause.account))
    }

    pub fn can_run(&self, needs: &[Need], pauses: &[AccountPause]) -> bool {
        self.fits(needs) && self.pause_among(pauses, needs).is_none()
    }
}

/// Keeps new jobs from a worker: a drain, or a quarantine if it has an end.
#[derive(Serialize, Deserialize)]
pub struct WorkerBlock {
    pub why: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ends: Option<Time>,
}

pub struct KnownWorker {
    pub record: WorkerRecord,
    pub seen: Time,
    pub block: Option<WorkerBlock>,
}

/// One connection of one worker. Blocking or unblocking the worker ends it, and the worker connects again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerSession {
    pub worker: String,
    pub token: String,
    pub is_blocked: bool,
}

impl Store {
    /// Begins the only session through which the worker is granted jobs, and returns its leases.
    /// `None` if `identity`, the digest of the token that it came with, has been revoked meanwhile.
    pub async fn begin_session(
        &self,
        worker: &WorkerRecord,
        identity: Option<&str>,
    ) -> Result<Option<(WorkerSession, Vec<Lease>)>> {
        let (mut script, token) = (script!("workers", "begin_session"), crate::ids::token());
        script.arg(&worker.name).arg(&token).arg(serde_json::to_string(worker)?);
        script.arg(REMEMBERED.as_millis() as u64).arg(identity);
        let begun: Option<(bool, Vec<String>)> = script.invoke_async(&mut self.confirmed()).await?;
        let read = |(is_blocked, leased): (bool, Vec<String>)| {
            Ok((WorkerSession { worker: worker.name.clone(), token, is_blocked }, leases(&leased)?))
        };
        begun.map(read).transpose()
    }

    /// Extends leases by `term`, and notes that the worker lives. Returns whether the session goes on, and the
    /// leases that are lost.
    pub async fn renew(
        &self,
        session: &WorkerSession,
        leases: &[Lease],
        term: Duration,
    ) -> Result<(bool, Vec<Lease>)> {
        let mut script = script!("workers", "renew");
        script.arg(term.as_millis() as u64).arg(&session.worker).arg(&session.token).arg(session.is_blocked);
        for lease in leases {
            script.arg(lease.job).arg(&lease.token);
        }
        let (goes_on, lost): (bool, Vec<String>) = script.invoke_async(&mut self.heartbeats()).await?;
        Ok((goes_on, leases.iter().filter(|lease| lost.contains(&lease.job.to_string())).cloned().collect()))
    }

    pub async fn record_worker(&self, worker: &WorkerRecord) -> Result<()> {
        Ok(self.unconfirmed().hset("gantry:workers", &worker.name, serde_json::to_string(worker)?).await?)
    }

    /// The workers that have been heard from within `term`. A blocked one shows as paused.
    pub async fn live_workers(&self, term: Duration) -> Result<Vec<WorkerRecord>> {
        let workers = self.workers(Time(self.now().0.saturating_sub(term.as_millis() as u64))).await?;
        let shown = |KnownWorker { record, block, .. }| match block {
            Some(block) => WorkerRecord { paused: block.why, ..record },
            None => record,
        };
        Ok(workers.into_iter().map(shown).collect())
    }

    pub async fn workers(&self, seen_since: Time) -> Result<Vec<KnownWorker>> {
        type ByName = HashMap<String, String>;
        let (seen, records, blocks): (Vec<(String, f64)>, ByName, ByName) = redis::pipe()
            .zrangebyscore_withscores("gantry:seen", seen_since.0, "+inf")
            .hgetall("gantry:workers")
            .hgetall("gantry:worker_blocks")
            .query_async(&mut self.unconfirmed())
            .await?;
        let mut known = Vec::new();
        for (name, seen) in seen {
            let Some(record) = records.get(&name).and_then(|it| readable("gantry:workers", it)) else {
                continue;
            };
            let block: Option<WorkerBlock> =
                blocks.get(&name).and_then(|block| readable("gantry:worker_blocks", block));
            let block = block.filter(|block| block.ends.is_none_or(|ends| ends > self.now()));
            known.push(KnownWorker { record, seen: Time(seen as u64), block });
        }
        Ok(known)
    }

    pub async fn jobs_running_on(&self, worker: &str) -> Result<u32> {
        Ok(self.unconfirmed().scard(format!("gantry:worker_jobs:{worker}")).await?)
    }

    /// False if there is no such worker.
    pub async fn set_block(&self, worker: &str, block: Option<WorkerBlock>) -> Result<bool> {
        let block = block.as_ref().map(serde_json::to_string).transpose()?;
        Ok(script!("workers", "set_block").arg(worker).arg(block).invoke_async(&mut self.confirmed()).await?)
    }

    /// Counts a job's failure against its worker, and returns the worker if that quarantines it.
    pub async fn strike(&self, lease: &Lease, why: &str) -> Result<Option<String>> {
        let ends = self.now() + QUARANTINE;
        let why = crate::text::clip(why, MAX_REASON_BYTES);
        let why =
            format!("it is quarantined until {ends}, after {STRIKES} failures in a row; the last: {why}");
        let mut script = script!("workers", "strike");
        script.arg(lease.job).arg(&lease.token).arg(lease.job.item).arg(STRIKES);
        script.arg(serde_json::to_string(&WorkerBlock { why, ends: Some(ends) })?);
        Ok(script.invoke_async(&mut self.confirmed()).await?)
    }

    /// Forgets a worker and its identity, and returns its leases. `None` if it has no identity.
    pub async fn revoke_worker(&self, worker: &str) -> Result<Option<Vec<Lease>>> {
        let leased: Option<Vec<String>> =
            script!("workers", "revoke_worker").arg(worker).invoke_async(&mut self.confirmed()).await?;
        leased.as_deref().map(leases).transpose()
    }
}

fn leases(jobs_and_tokens: &[String]) -> Result<Vec<Lease>> {
    let (pairs, _) = jobs_and_tokens.as_chunks();
    pairs.iter().map(|[job, token]| Ok(Lease { job: job.parse()?, token: token.clone() })).collect()
}
