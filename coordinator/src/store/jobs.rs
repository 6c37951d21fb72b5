//! Queues, leases, and the workers that hold them.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use redis::AsyncCommands;
use serde::{Deserialize, Serialize};

use super::{Guard, Store, decode, script};
use crate::flow::Need;
use crate::ids::{JobId, Time};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub job: JobId,
    pub token: String,
}

impl Lease {
    pub fn guard(&self) -> Guard {
        Guard::Lease { job: self.job, token: self.token.clone() }
    }
}

pub struct Queued {
    pub job: JobId,
    pub needs: Vec<Need>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub name: String,
    pub offers: Vec<Need>,
    pub slots: u32,
    /// Why it takes no new jobs. Empty when it does.
    pub paused: String,
}

impl WorkerRecord {
    pub fn fits(&self, needs: &[Need]) -> bool {
        needs.iter().all(|need| matches!(need, Need::DailyBudget(_)) || self.offers.contains(need))
    }
}

impl Store {
    /// The first `most` jobs of each queue that is not on hold, in the order to grant them.
    pub async fn peek(&self, most: usize) -> Result<Vec<Queued>> {
        type Queues = Vec<(String, Vec<(String, f64)>)>;
        let (queues, held): (Queues, Vec<String>) =
            script!("peek").arg(most).invoke_async(&mut self.redis()).await?;
        let held: Vec<Need> = held.iter().map(|need| decode(need)).collect::<Result<_>>()?;
        let mut found = Vec::new();
        for (needs, jobs) in queues {
            let needs: Vec<Need> = decode(&needs)?;
            for (job, place) in jobs.into_iter().filter(|_| !needs.iter().any(|need| held.contains(need))) {
                found.push((place, Queued { job: job.parse()?, needs: needs.clone() }));
            }
        }
        found.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(found.into_iter().map(|(_, queued)| queued).collect())
    }

    /// Takes a job that no item wants off its queue.
    pub async fn discard(&self, queued: &Queued) -> Result<()> {
        let queue = format!("gantry:queue:{}", serde_json::to_string(&queued.needs)?);
        let job = queued.job.to_string();
        Ok(redis::pipe()
            .zrem(queue, &job)
            .del(format!("gantry:job:{job}"))
            .exec_async(&mut self.redis())
            .await?)
    }

    /// The needs that are on hold, each with the hold's end.
    pub async fn holds(&self) -> Result<Vec<(Need, Time)>> {
        let holds: Vec<(String, f64)> =
            self.redis().zrangebyscore_withscores("gantry:holds", self.now().0, "+inf").await?;
        holds.into_iter().map(|(need, until)| Ok((decode(&need)?, Time(until as u64)))).collect()
    }

    /// The worker that holds a lease, unless the lease is lost.
    pub async fn holder(&self, lease: &Lease) -> Result<Option<String>> {
        let (token, worker): (Option<String>, Option<String>) =
            self.redis().hmget(format!("gantry:job:{}", lease.job), &["token", "worker"]).await?;
        Ok(worker.filter(|_| token.as_ref() == Some(&lease.token)))
    }

    /// Extends leases by `term`, notes that the worker lives, and returns the leases that it has lost.
    pub async fn renew(&self, worker: &str, leases: &[Lease], term: Duration) -> Result<Vec<Lease>> {
        let mut script = script!("renew");
        script.arg(term.as_millis() as u64).arg(worker);
        for lease in leases {
            script.arg(lease.job.to_string()).arg(&lease.token);
        }
        let lost: Vec<String> = script.invoke_async(&mut self.heartbeats.clone()).await?;
        Ok(leases.iter().filter(|lease| lost.contains(&lease.job.to_string())).cloned().collect())
    }

    pub async fn missing_jobs(&self, jobs: &[JobId]) -> Result<Vec<JobId>> {
        let jobs: Vec<_> = jobs.iter().map(JobId::to_string).collect();
        let missing: Vec<String> = script!("missing_jobs").arg(jobs).invoke_async(&mut self.redis()).await?;
        Ok(missing.iter().map(|job| job.parse()).collect::<Result<_, _>>()?)
    }

    /// Makes `session` the only one through which the worker is granted jobs, and returns what it holds.
    pub async fn begin_session(&self, worker: &WorkerRecord, session: &str) -> Result<Vec<Lease>> {
        self.record_worker(worker).await?;
        let (held,): (Vec<String>,) = redis::pipe()
            .hset("gantry:sessions", &worker.name, session)
            .ignore()
            .smembers(format!("gantry:held:{}", worker.name))
            .query_async(&mut self.redis())
            .await?;
        let mut leases = Vec::new();
        for job in held {
            match self.redis().hget(format!("gantry:job:{job}"), "token").await? {
                Some(token) => leases.push(Lease { job: job.parse()?, token }),
                None => self.redis().srem(format!("gantry:held:{}", worker.name), job).await?,
            }
        }
        Ok(leases)
    }

    pub async fn record_worker(&self, worker: &WorkerRecord) -> Result<()> {
        Ok(self.redis().hset("gantry:workers", &worker.name, serde_json::to_string(worker)?).await?)
    }

    /// The workers that have been heard from within `term`.
    pub async fn live_workers(&self, term: Duration) -> Result<Vec<WorkerRecord>> {
        let since = self.now().0.saturating_sub(term.as_millis() as u64);
        let (live, records): (Vec<String>, HashMap<String, String>) = redis::pipe()
            .zrangebyscore("gantry:seen", since, "+inf")
            .hgetall("gantry:workers")
            .query_async(&mut self.redis())
            .await?;
        live.iter().filter_map(|name| records.get(name)).map(|record| decode(record)).collect()
    }

    pub async fn say(&self, lease: &Lease, text: &str) -> Result<()> {
        let mut script = script!("say");
        script.arg(lease.job.item.to_string()).arg(lease.job.to_string()).arg(&lease.token).arg(text);
        Ok(script.invoke_async(&mut self.redis()).await?)
    }
}
