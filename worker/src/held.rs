//! Things that are costly to make, made once for as long as anyone uses them.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::OwnedMutexGuard;

use crate::threads::lock;

type Cell<T> = Arc<tokio::sync::Mutex<Weak<T>>>;

pub struct Held<K, T>(Mutex<HashMap<K, Cell<T>>>);

impl<K, T> Default for Held<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, T> Held<K, T> {
    fn cell(&self, key: K) -> Cell<T> {
        let mut cells = lock(&self.0);
        if !cells.contains_key(&key) {
            cells.retain(|_, cell| {
                Arc::strong_count(cell) > 1 || cell.try_lock().is_ok_and(|held| held.strong_count() > 0)
            });
        }
        cells.entry(key).or_default().clone()
    }

    /// `make` gets the one in use, if any, and returns it or a new one. Calls for one key take turns.
    pub async fn get<E, F>(&self, key: K, make: impl FnOnce(Option<Arc<T>>) -> F) -> Result<Arc<T>, E>
    where
        F: Future<Output = Result<Arc<T>, E>>,
    {
        let mut held = self.cell(key).lock_owned().await;
        let value = make(held.upgrade()).await?;
        *held = Arc::downgrade(&value);
        Ok(value)
    }

    /// If nobody uses or is making the thing, keeps it so for as long as the guard lives.
    pub fn unused(&self, key: K) -> Option<OwnedMutexGuard<Weak<T>>> {
        self.cell(key).try_lock_owned().ok().filter(|held| held.strong_count() == 0)
    }
}
