//! A bounded cache of asynchronous results.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lru::LruCache;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::error::Result;
use crate::lock;

const REMEMBERED_FOR: Duration = Duration::from_secs(86_400);

/// Remembers results by key. Callers that ask together wait for one computation.
pub struct Memo<K, V>(Mutex<LruCache<K, Dated<V>>>);

type Dated<V> = (Instant, Arc<OnceCell<V>>);

impl<K: Hash + Eq, V: Clone> Memo<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self(Mutex::new(LruCache::sparse(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN))))
    }

    pub async fn get<F: Future<Output = Result<V>>>(&self, key: K, compute: impl FnOnce() -> F) -> Result<V> {
        let cell = {
            let mut cells = lock(&self.0);
            let (made, cell) = cells.get_or_insert_mut(key, || (Instant::now(), Arc::default()));
            if made.elapsed() > REMEMBERED_FOR {
                (*made, *cell) = (Instant::now(), Arc::default());
            }
            cell.clone()
        };
        // These futures are large and seldom needed. Inline, every caller would copy them about.
        cell.get_or_try_init(|| Box::pin(compute())).await.cloned()
    }

    pub fn forget(&self, key: &K) {
        lock(&self.0).pop(key);
    }
}
