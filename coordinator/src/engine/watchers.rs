//! Tells this coordinator's watchers that an item has news. A slow one misses notices and delays nobody.

use std::collections::HashMap;
use std::sync::Mutex;

use tokio::sync::broadcast;

use crate::ids::ItemId;
use crate::lock;

#[derive(Clone)]
pub enum Tidings {
    Changed,
    Progress(String),
}

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<ItemId, broadcast::Sender<Tidings>>>);

impl Watchers {
    pub fn subscribe(&self, id: ItemId) -> broadcast::Receiver<Tidings> {
        let mut channels = lock(&self.0);
        if channels.len() == channels.capacity() {
            channels.retain(|_, channel| channel.receiver_count() > 0);
        }
        channels.entry(id).or_insert_with(|| broadcast::channel(32).0).subscribe()
    }

    pub(super) fn tell(&self, id: ItemId, notice: Tidings) {
        if let Some(channel) = lock(&self.0).get(&id) {
            let _ = channel.send(notice);
        }
    }
}
