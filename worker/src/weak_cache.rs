//! A cache of values that are costly to make. It keeps each only as long as someone else does.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::OwnedMutexGuard;

use crate::threads::lock;

type Entry<T> = Arc<tokio::sync::Mutex<Weak<T>>>;

pub struct WeakCache<K, T>(Mutex<HashMap<K, Entry<T>>>);

impl<K, T> Default for WeakCache<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, T> WeakCache<K, T> {
    fn cell(&self, key: K) -> Entry<T> {
        let mut cells = lock(&self.0);
        if !cells.contains_key(&key) {
            cells.retain(|_, cell| {
                Arc::strong_count(cell) > 1 || cell.try_lock().is_ok_and(|cached| cached.strong_count() > 0)
            });
        }
        cells.entry(key).or_default().clone()
    }

    /// `make` gets the cached value, if any, and returns it or a new one. Calls for one key take turns.
    pub async fn get<E, F>(&self, key: K, make: impl FnOnce(Option<Arc<T>>) -> F) -> Result<Arc<T>, E>
    where
        F: Future<Output = Result<Arc<T>, E>>,
    {
        let mut cached = self.cell(key).lock_owned().await;
        let value = make(cached.upgrade()).await?;
        *cached = Arc::downgrade(&value);
        Ok(value)
    }

    /// If nobody uses or is making the key's value, returns a guard that keeps anyone from starting to.
    pub fn unused(&self, key: K) -> Option<OwnedMutexGuard<Weak<T>>> {
        self.cell(key).try_lock_owned().ok().filter(|cached| cached.strong_count() == 0)
    }
}
