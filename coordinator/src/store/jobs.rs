//! Queues and leases.

use anyhow::Result;
use redis::AsyncCommands;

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

impl Store {
    /// The first `most` jobs of each queue that is not on hold, in the order to grant them.
    pub async fn peek(&self, most: usize) -> Result<Vec<Queued>> {
        type Queues = Vec<(String, Vec<(String, f64)>)>;
        let (queues, held): (Queues, Vec<String>) =
            script!("peek").arg(most).invoke_async(&mut self.glance()).await?;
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
            self.glance().zrangebyscore_withscores("gantry:holds", self.now().0, "+inf").await?;
        holds.into_iter().map(|(need, until)| Ok((decode(&need)?, Time(until as u64)))).collect()
    }

    /// The worker that holds a lease, unless the lease is lost.
    pub async fn holder(&self, lease: &Lease) -> Result<Option<String>> {
        let (token, worker): (Option<String>, Option<String>) =
            self.redis().hmget(format!("gantry:job:{}", lease.job), &["token", "worker"]).await?;
        Ok(worker.filter(|_| token.as_ref() == Some(&lease.token)))
    }

    pub async fn missing_jobs(&self, jobs: &[JobId]) -> Result<Vec<JobId>> {
        let jobs: Vec<_> = jobs.iter().map(JobId::to_string).collect();
        let missing: Vec<String> = script!("missing_jobs").arg(jobs).invoke_async(&mut self.redis()).await?;
        Ok(missing.iter().map(|job| job.parse()).collect::<Result<_, _>>()?)
    }

    pub async fn say(&self, worker: &str, lease: &Lease, text: &str) -> Result<()> {
        let mut script = script!("say");
        script
            .arg(lease.job.item.to_string())
            .arg(lease.job.to_string())
            .arg(&lease.token)
            .arg(text)
            .arg(worker);
        Ok(script.invoke_async(&mut self.glance()).await?)
    }
}
