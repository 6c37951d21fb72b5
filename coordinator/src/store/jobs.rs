//! Queues and leases.

use redis::AsyncCommands;

use super::{AccountPause, Guard, Result, Store, log_throttled, readable, script};
use crate::flow::Need;
use crate::ids::JobId;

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

impl Queued {
    fn queue(&self) -> Result<String> {
        Ok(format!("gantry:queue:{}", serde_json::to_string(&self.needs)?))
    }
}

fn paused_needs(json: &[String]) -> Vec<Need> {
    json.iter().filter_map(|need| readable("gantry:paused_queues", need)).collect()
}

impl Store {
    /// The first `limit` jobs of each queue that is not paused, in the order to grant them, and the accounts that
    /// must get none.
    pub async fn peek(&self, limit: usize) -> Result<(Vec<Queued>, Vec<AccountPause>)> {
        type Queues = Vec<(String, Vec<(String, f64)>)>;
        let (queues, paused, pauses): (Queues, Vec<String>, Vec<String>) =
            script!("peek").arg(limit).invoke_async(&mut self.unconfirmed()).await?;
        let paused = paused_needs(&paused);
        let mut found = Vec::new();
        for (queue, jobs) in queues {
            let key = format!("gantry:queue:{queue}");
            let Some(needs): Option<Vec<Need>> = readable(&key, &queue) else { continue };
            for (job, place) in jobs.into_iter().filter(|_| !needs.iter().any(|need| paused.contains(need))) {
                match job.parse::<JobId>() {
                    Ok(job) => found.push((place, Queued { job, needs: needs.clone() })),
                    Err(error) => {
                        log_throttled(&key, &error);
                        let () = self.unconfirmed().zrem(&key, job).await?;
                    }
                }
            }
        }
        found.sort_by(|a, b| a.0.total_cmp(&b.0));
        let pauses = pauses.iter().filter_map(|pause| readable(super::accounts::PAUSES, pause));
        let in_force = pauses.filter(|pause: &AccountPause| pause.until > self.now()).collect();
        Ok((found.into_iter().map(|(_, queued)| queued).collect(), in_force))
    }

    /// Takes a job that no item wants off its queue.
    pub async fn discard(&self, queued: &Queued) -> Result<()> {
        let job = queued.job.to_string();
        Ok(redis::pipe()
            .zrem(queued.queue()?, &job)
            .del(format!("gantry:job:{job}"))
            .exec_async(&mut self.confirmed())
            .await?)
    }

    /// Moves a job behind all others, where a coordinator that can read its item still finds it. False if it was
    /// there already.
    pub async fn set_aside(&self, queued: &Queued) -> Result<bool> {
        let mut demote = redis::cmd("ZADD");
        demote.arg(queued.queue()?).arg(&["XX", "CH", "+inf"]).arg(queued.job);
        Ok(demote.query_async(&mut self.unconfirmed()).await?)
    }

    /// The needs whose queues are paused.
    pub async fn paused_queues(&self) -> Result<Vec<Need>> {
        let needs: Vec<String> =
            self.unconfirmed().zrangebyscore("gantry:paused_queues", self.now().0, "+inf").await?;
        Ok(paused_needs(&needs))
    }

    /// The worker that holds a lease, unless the lease is lost.
    pub async fn holder(&self, lease: &Lease) -> Result<Option<String>> {
        let (token, worker): (Option<String>, Option<String>) =
            self.confirmed().hmget(format!("gantry:job:{}", lease.job), &["token", "worker"]).await?;
        Ok(worker.filter(|_| token.as_ref() == Some(&lease.token)))
    }

    pub async fn running_jobs(&self) -> Result<Vec<JobId>> {
        let jobs: Vec<String> = self.unconfirmed().zrange("gantry:leases", 0, -1).await?;
        Ok(jobs.iter().filter_map(|job| job.parse().ok()).collect())
    }

    pub async fn missing_jobs(&self, jobs: &[JobId]) -> Result<Vec<JobId>> {
        let missing: Vec<String> =
            script!("missing_jobs").arg(jobs).invoke_async(&mut self.confirmed()).await?;
        Ok(missing.iter().map(|job| job.parse()).collect::<Result<_, _>>()?)
    }

    pub async fn publish_progress(&self, worker: &str, lease: &Lease, text: &str) -> Result<()> {
        let mut script = script!("publish_progress");
        script.arg(lease.job.item).arg(lease.job).arg(&lease.token).arg(text).arg(worker);
        Ok(script.invoke_async(&mut self.unconfirmed()).await?)
    }
}
