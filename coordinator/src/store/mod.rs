//! Everything durable: items, logs, queues, leases and timers in Redis, and blobs beside it.
//!
//! The scripts only compare and write. Every decision about an item is made in [`crate::flow`].

mod blobs;
mod commit;
mod gauges;
mod items;
mod jobs;
mod lanes;
mod signals;
mod stats;
mod timers;

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use lru::LruCache;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};

pub use blobs::{BlobName, Blobs};
pub use commit::{Claim, Committed, Guard};
pub use items::Stored;
pub use jobs::{Lease, Queued, WorkerRecord};
pub use signals::Signal;
pub use timers::CLAIM_TERM;

use crate::ids::{ItemId, Time};

/// The version of what is stored. A coordinator refuses a newer one.
const FORMAT: u32 = 1;

const CACHED_ITEMS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// A Lua script from `scripts/`, after the prelude.
macro_rules! script {
    ($name:literal) => {{
        static SCRIPT: std::sync::LazyLock<redis::Script> = std::sync::LazyLock::new(|| {
            redis::Script::new(concat!(
                include_str!("scripts/prelude.lua"),
                include_str!(concat!("scripts/", $name, ".lua"))
            ))
        });
        SCRIPT.prepare_invoke()
    }};
}
use script;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot reach Redis at {address} ({cause}); start it, or correct `redis.url`")]
    Unreachable { address: String, cause: String },
    #[error("{0}")]
    Unfit(String),
}

pub struct Store {
    client: redis::Client,
    connection: ConnectionManager,
    /// Heartbeats have a connection of their own, so that no backlog of other calls delays them.
    heartbeats: ConnectionManager,
    /// Redis's clock less ours, in milliseconds.
    skew: AtomicI64,
    /// Commits compare versions, so a stale copy costs one more try and never a wrong write.
    cache: Mutex<LruCache<ItemId, Stored>>,
}

impl Store {
    pub async fn open(url: &str) -> Result<Self, OpenError> {
        let client = redis::Client::open(url).map_err(|_| {
            OpenError::Unfit("`redis.url` must look like redis://host:6379 or unix:///path".into())
        })?;
        let address = client.get_connection_info().addr().to_string();
        let unreachable = |error: redis::RedisError| OpenError::Unreachable {
            address: address.clone(),
            cause: error.to_string(),
        };
        let config = ConnectionManagerConfig::new()
            .set_number_of_retries(0)
            .set_response_timeout(Some(Duration::from_secs(10)));
        let connect = || ConnectionManager::new_with_config(client.clone(), config.clone());
        let (connection, heartbeats) = tokio::try_join!(connect(), connect()).map_err(unreachable)?;
        let store = Self {
            client,
            connection,
            heartbeats,
            skew: AtomicI64::new(0),
            cache: Mutex::new(LruCache::new(CACHED_ITEMS)),
        };

        let (info, format, (seconds, micros)): (redis::InfoDict, u32, (u64, u64)) = redis::pipe()
            .cmd("INFO")
            .set_nx("gantry:format", FORMAT)
            .ignore()
            .get("gantry:format")
            .cmd("TIME")
            .query_async(&mut store.redis())
            .await
            .map_err(unreachable)?;
        store.set_clock(Time(seconds * 1000 + micros / 1000));
        refuse_unfit(&info, format).map_err(OpenError::Unfit)?;
        if info.get::<u8>("aof_enabled") != Some(1) {
            tracing::warn!(
                "Redis has no append-only file, so restarting it loses work; set `appendonly yes` and `appendfsync always`"
            );
        }
        Ok(store)
    }

    fn redis(&self) -> ConnectionManager {
        self.connection.clone()
    }

    /// The time on Redis's clock, which all coordinators share.
    pub fn now(&self) -> Time {
        Time(Time::from(SystemTime::now()).0.saturating_add_signed(self.skew.load(Ordering::Relaxed)))
    }

    fn set_clock(&self, now: Time) {
        // A small difference is the reply's travel time, and following it would make the clock jitter.
        if now.0.abs_diff(self.now().0) > 100 {
            self.skew.store(now.0 as i64 - Time::from(SystemTime::now()).0 as i64, Ordering::Relaxed);
        }
    }
}

fn refuse_unfit(info: &redis::InfoDict, format: u32) -> Result<(), String> {
    let version = info.get::<String>("redis_version").unwrap_or_default();
    let release: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    let policy = info.get::<String>("maxmemory_policy").unwrap_or_default();
    if release < vec![6, 2] {
        Err(format!("Redis {version} is too old; Gantry needs 6.2 or later"))
    } else if policy != "noeviction" {
        Err(format!(
            "Redis may evict keys (maxmemory-policy is {policy}), which would lose work; set it to noeviction"
        ))
    } else if format > FORMAT {
        Err(format!(
            "Redis holds data of format {format}, and this Gantry reads format {FORMAT}; upgrade Gantry"
        ))
    } else {
        Ok(())
    }
}

fn decode<T: serde::de::DeserializeOwned>(json: &str) -> anyhow::Result<T> {
    serde_json::from_str(json).context("a record in Redis cannot be read")
}
