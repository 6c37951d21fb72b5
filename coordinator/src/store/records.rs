//! Small records that belong to no item: bookmarks, landing plans, tombstones and harness pins.

use std::time::Duration;

use redis::{AsyncCommands, ExistenceCheck, SetExpiry, SetOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Result, Store};
use crate::ids::ObjectId;

impl Store {
    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let json: Option<String> = self.confirmed().get(format!("gantry:record:{name}")).await?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    pub async fn put(&self, name: &str, value: &impl Serialize, lifetime: Duration) -> Result<()> {
        let json = serde_json::to_string(value)?;
        Ok(self.confirmed().set_ex(format!("gantry:record:{name}"), json, lifetime.as_secs().max(1)).await?)
    }

    /// True for the first caller with this name in each `period`, among all coordinators.
    pub async fn once_per(&self, period: Duration, name: &str) -> Result<bool> {
        let once = SetOptions::default()
            .conditional_set(ExistenceCheck::NX)
            .with_expiration(SetExpiry::PX(period.as_millis().max(1) as u64));
        Ok(self.confirmed().set_options(format!("gantry:once:{name}"), 1, once).await?)
    }

    /// The commit that a harness's tag is trusted at, which is `seen` if the tag is new.
    pub async fn trusted_commit(&self, pin: &str, seen: ObjectId) -> Result<ObjectId> {
        let (trusted,): (String,) = redis::pipe()
            .hset_nx("gantry:pins", pin, seen.to_string())
            .ignore()
            .hget("gantry:pins", pin)
            .query_async(&mut self.confirmed())
            .await?;
        Ok(trusted.parse()?)
    }

    /// False if no lane has ever used this pin.
    pub async fn trust_commit(&self, pin: &str, commit: ObjectId) -> Result<bool> {
        let known: bool = self.confirmed().hexists("gantry:pins", pin).await?;
        if known {
            let () = self.confirmed().hset("gantry:pins", pin, commit.to_string()).await?;
        }
        Ok(known)
    }
}
