//! Follows items as they change. A slow watcher misses signals, reads the log again, and delays nobody.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::broadcast;
use tokio::time::{Instant, timeout_at};

use super::no_such_item;
use crate::error::Result;
use crate::flow::{Entry, Item};
use crate::ids::ItemId;
use crate::lock;
use crate::store::Store;

/// Catches lost signals, and news that is not in the log, such as a worker that has left.
const LOOK_AGAIN: Duration = Duration::from_secs(2);
const MAX_UNREAD: usize = 32;

#[derive(Clone)]
enum WatchEvent {
    Changed,
    Progress(String),
}

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<ItemId, broadcast::Sender<WatchEvent>>>);

pub struct Watch {
    store: Arc<Store>,
    id: ItemId,
    entries_read: usize,
    read_at: Instant,
    events: broadcast::Receiver<WatchEvent>,
}

impl Watchers {
    pub(super) fn watch(&self, store: Arc<Store>, id: ItemId, entries_read: usize) -> Watch {
        let mut channels = lock(&self.0);
        if channels.len() == channels.capacity() {
            channels.retain(|_, channel| channel.receiver_count() > 0);
        }
        let events = channels.entry(id).or_insert_with(|| broadcast::channel(MAX_UNREAD).0).subscribe();
        Watch { store, id, entries_read, read_at: Instant::now(), events }
    }

    pub fn changed(&self, id: ItemId) {
        lock(&self.0).get(&id).map(|channel| channel.send(WatchEvent::Changed));
    }

    pub fn progress(&self, id: ItemId, text: String) {
        lock(&self.0).get(&id).map(|channel| channel.send(WatchEvent::Progress(text)));
    }
}

impl Watch {
    /// The item, and the log entries since the last read.
    pub async fn read(&mut self) -> Result<(Item, Vec<Entry>)> {
        let (item, entries) =
            self.store.watch(self.id, self.entries_read).await?.ok_or_else(|| no_such_item(self.id))?;
        self.entries_read += entries.len();
        self.read_at = Instant::now();
        Ok((item, entries))
    }

    /// A running job's next line of progress. `None` when it is time to read the item again.
    pub async fn progress(&mut self) -> Option<String> {
        let event = timeout_at(self.read_at + LOOK_AGAIN, self.events.recv()).await.ok()?.ok()?;
        if let WatchEvent::Progress(text) = event { Some(text) } else { None }
    }
}
