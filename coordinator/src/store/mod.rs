//! Everything durable: items, logs, queues, leases and timers in Redis, and blobs beside it.
//!
//! What becomes of an item is decided in [`crate::flow`]. The scripts decide only what must be atomic across items:
//! places in queues, admission, a worker's quarantine, and the extension of leases after an outage.

mod accounts;
mod blobs;
mod bucket;
mod commit;
mod folder;
mod gauges;
mod items;
mod jobs;
mod link;
mod locator;
mod migration;
mod pacing;
mod records;
mod signals;
mod stats;
mod timers;
mod tokens;
mod workers;

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant, SystemTime};

use lru::LruCache;

pub use accounts::{Account, AccountPause};
pub use blobs::Blobs;
pub use commit::{Claim, Committed, Guard};
pub use items::Stored;
pub use jobs::{Lease, Queued};
pub use pacing::PlaceInLine;
pub use signals::Signal;

pub use timers::CLAIM_TERM;
pub use tokens::{Enrolment, Holder, Token};
pub use workers::{KnownWorker, WorkerBlock, WorkerRecord, WorkerSession};

use crate::Settings;
use crate::ids::{ItemId, JobId, Malformed, Time};
use link::{Connection, Link, Purpose};

/// The version of what is stored. A coordinator refuses a newer one.
const FORMAT: u32 = 2;

const CACHED_ITEMS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// A Lua script from `scripts/`, after the prelude and any other that it shares.
macro_rules! script {
    ($($name:literal),+) => {{
        static SCRIPT: std::sync::LazyLock<redis::Script> = std::sync::LazyLock::new(|| {
            redis::Script::new(concat!(
                include_str!("scripts/prelude.lua"),
                $(include_str!(concat!("scripts/", $name, ".lua"))),+
            ))
        });
        SCRIPT.prepare_invoke()
    }};
}
use script;

macro_rules! as_redis_argument {
    ($($id:ty),*) => {$(
        impl redis::ToRedisArgs for $id {
            fn write_redis_args<W: ?Sized + redis::RedisWrite>(&self, out: &mut W) {
                out.write_arg_fmt(self);
            }
        }
    )*};
}
as_redis_argument!(ItemId, JobId);

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot reach Redis at {address} ({cause}); start it, or correct `redis.url`")]
    Unreachable { address: String, cause: String },
    #[error("the migration of Redis's data was interrupted ({0}); start again to finish it")]
    Interrupted(String),
    #[error("{0}")]
    Unfit(String),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Redis(#[from] redis::RedisError),
    #[error("a record in Redis cannot be read ({0}); if a newer Gantry wrote it, upgrade this one")]
    Unreadable(String),
    #[error("{0} items are waiting already; submit again later, add workers, or raise `limits.queue`")]
    QueueFull(u32),
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

impl From<Malformed> for Error {
    fn from(error: Malformed) -> Self {
        Self::Unreadable(error.to_string())
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

pub struct Store {
    link: Arc<Link>,
    /// The most items that may wait to start.
    max_queued: u32,
    /// Redis's clock less ours, in milliseconds.
    skew: AtomicI64,
    /// Commits compare versions, so a stale copy costs one more try and never a wrong write.
    cache: Mutex<LruCache<ItemId, Stored>>,
}

impl Store {
    pub async fn open(settings: &Settings) -> Result<Self, OpenError> {
        crate::tls::crypto();
        let locator =
            locator::Locator::new(&settings.redis).map_err(|error| OpenError::Unfit(format!("{error:#}")))?;
        let address = locator.address();
        let unreachable = |error: redis::RedisError| match error.kind() {
            kind if kind == redis::ErrorKind::AuthenticationFailed
                || error.to_string().contains("NOAUTH") =>
            {
                OpenError::Unfit(format!("Redis at {address} refuses the login; correct `redis.password`"))
            }
            _ => OpenError::Unreachable { address: address.clone(), cause: error.to_string() },
        };
        let replicas = settings.redis.replicas.unwrap_or(locator.has_sentinels().into());
        let store = Self {
            link: Link::new(locator, replicas),
            max_queued: settings.limits.queue.get(),
            skew: AtomicI64::new(0),
            cache: Mutex::new(LruCache::new(CACHED_ITEMS)),
        };

        let (info, format, (seconds, micros)): (redis::InfoDict, u32, (u64, u64)) = redis::pipe()
            .cmd("INFO")
            .set_nx("gantry:format", FORMAT)
            .ignore()
            .get("gantry:format")
            .cmd("TIME")
            .query_async(&mut store.unconfirmed())
            .await
            .map_err(unreachable)?;
        store.set_clock(Time(seconds * 1000 + micros / 1000));
        refuse_unfit(&info, format).map_err(OpenError::Unfit)?;
        if info.get::<u8>("aof_enabled") != Some(1) {
            tracing::warn!(
                "Redis has no append-only file, so restarting it loses work; set `appendonly yes` and `appendfsync always`"
            );
        }
        if settings.redis.replicas.is_none() && replicas == 0 && info.get("connected_slaves") > Some(0) {
            tracing::warn!("Redis has replicas; set `redis.replicas`, or promoting one may lose work");
        }
        Ok(store)
    }

    fn confirmed(&self) -> Connection {
        Connection(self.link.clone(), Purpose::Confirmed)
    }

    fn unconfirmed(&self) -> Connection {
        Connection(self.link.clone(), Purpose::Unconfirmed)
    }

    fn heartbeats(&self) -> Connection {
        Connection(self.link.clone(), Purpose::Heartbeat)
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

/// One record among many, which must not keep the others from being read.
fn readable<T: serde::de::DeserializeOwned>(key: &str, json: &str) -> Option<T> {
    serde_json::from_str(json).map_err(|error| log_throttled(key, &Error::from(error))).ok()
}

/// Logs an error about one record, once a minute however often it is met.
pub fn log_throttled(key: &str, error: &dyn std::fmt::Display) {
    static LOGGED: LazyLock<Mutex<LruCache<String, Instant>>> =
        LazyLock::new(|| Mutex::new(LruCache::sparse(CACHED_ITEMS)));
    let mut logged = crate::lock(&LOGGED);
    if logged.get(key).is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
        logged.put(key.into(), Instant::now());
        tracing::error!(record = key, "{error:#}");
    }
}
