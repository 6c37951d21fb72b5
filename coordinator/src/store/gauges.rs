//! How much is waiting and running, across all coordinators.

use redis::AsyncCommands;

use super::{Result, Store};
use crate::flow::State;

impl Store {
    pub async fn queued_jobs(&self) -> Result<u64> {
        let mut depth = 0;
        for queue in self.confirmed().smembers::<_, Vec<String>>("gantry:queue_names").await? {
            depth += self.confirmed().zcard::<_, u64>(format!("gantry:queue:{queue}")).await?;
        }
        Ok(depth)
    }

    pub async fn leased_jobs(&self) -> Result<u64> {
        Ok(self.confirmed().zcard("gantry:leases").await?)
    }

    pub async fn items_in(&self, state: State) -> Result<u64> {
        Ok(self.confirmed().zcard(format!("gantry:items:{state}")).await?)
    }
}
