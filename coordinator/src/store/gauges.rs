//! How much is waiting and running, across all coordinators.

use anyhow::Result;
use redis::AsyncCommands;

use super::Store;
use crate::flow::State;

impl Store {
    pub async fn queued_jobs(&self) -> Result<u64> {
        let mut depth = 0;
        for queue in self.redis().smembers::<_, Vec<String>>("gantry:queues").await? {
            depth += self.redis().zcard::<_, u64>(format!("gantry:queue:{queue}")).await?;
        }
        Ok(depth)
    }

    pub async fn leased_jobs(&self) -> Result<u64> {
        Ok(self.redis().zcard("gantry:leases").await?)
    }

    pub async fn items_in(&self, state: State) -> Result<u64> {
        Ok(self.redis().zcard(format!("gantry:items:{}", state.name())).await?)
    }
}
