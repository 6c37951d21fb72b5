//! When each item is next looked at, and by whom.

use std::time::Duration;

use super::{Claim, Lease, Result, Store, log_throttled, script};
use crate::ids::{ItemId, Time};

/// How long a dead coordinator's items wait before another takes them over.
pub const CLAIM_TERM: Duration = Duration::from_secs(3);

pub struct Tick {
    pub claimed: Vec<ItemId>,
    pub expired: Vec<Lease>,
    pub next_due: Option<Time>,
}

impl Store {
    /// Claims up to `limit` items that are due, and finds expired leases.
    pub async fn tick(&self, claim: &Claim, limit: usize, lease_term: Duration) -> Result<Tick> {
        let mut script = script!("tick");
        script.arg(&claim.0).arg(CLAIM_TERM.as_millis() as u64).arg(limit).arg(lease_term.as_millis() as u64);
        type Reply = (u64, Option<u64>, Vec<String>, Vec<Vec<String>>);
        let (now, next_due, claimed, expired): Reply = script.invoke_async(&mut self.heartbeats()).await?;
        self.set_clock(Time(now));
        let lease = |pair: &Vec<String>| {
            Some(Lease { job: pair.first()?.parse().ok()?, token: pair.get(1)?.clone() })
        };
        let id =
            |id: &String| id.parse::<ItemId>().map_err(|error| log_throttled("gantry:timers", &error)).ok();
        let claimed = claimed.iter().filter_map(id).collect();
        Ok(Tick {
            claimed,
            expired: expired.iter().filter_map(lease).collect(),
            next_due: next_due.map(Time),
        })
    }

    pub async fn keep_claims(&self, claims: &[(ItemId, Claim)]) -> Result<()> {
        let mut script = script!("keep_claims");
        script.arg(CLAIM_TERM.as_millis() as u64);
        for (id, claim) in claims {
            script.arg(id).arg(&claim.0);
        }
        Ok(script.invoke_async(&mut self.heartbeats()).await?)
    }

    pub async fn wake(&self, ids: &[ItemId]) -> Result<()> {
        Ok(script!("wake").arg(ids).invoke_async(&mut self.confirmed()).await?)
    }
}
