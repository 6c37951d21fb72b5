//! Reading items and their logs.

use std::sync::Arc;

use anyhow::Result;
use redis::AsyncCommands;

use super::{Store, complain, decode, script};
use crate::flow::{Entry, Item, State, ticket_key};
use crate::ids::ItemId;

/// An item at one version. Versions are random, since a counter could repeat after a failover.
#[derive(Clone)]
pub struct Stored {
    pub(super) version: String,
    pub item: Arc<Item>,
}

fn item_key(id: impl std::fmt::Display) -> String {
    format!("gantry:item:{id}")
}

/// The fields of an item's hash that hold it.
const PARTS: [&str; 3] = ["request", "basis", "json"];

fn assemble(parts: &[Option<String>]) -> Result<Option<Item>> {
    let [Some(request), Some(basis), Some(rest)] = parts else { return Ok(None) };
    let rest = rest.trim_start_matches('{');
    decode(&format!(r#"{{"request":{request},"basis":{basis},{rest}"#)).map(Some)
}

impl Store {
    pub async fn load(&self, id: ItemId) -> Result<Option<Stored>> {
        let mut fields: Vec<Option<String>> = self.redis().hmget(item_key(id), (&PARTS, "version")).await?;
        let Some((version, item)) = fields.pop().flatten().zip(assemble(&fields)?) else { return Ok(None) };
        let stored = Stored { version, item: Arc::new(item) };
        self.remember(stored.clone());
        Ok(Some(stored))
    }

    /// A recent copy, which another coordinator may have outdated.
    pub fn cached(&self, id: ItemId) -> Option<Stored> {
        crate::lock(&self.cache).get(&id).cloned()
    }

    pub(super) fn remember(&self, stored: Stored) {
        let mut cache = crate::lock(&self.cache);
        if stored.item.is_finished() {
            cache.pop(&stored.item.id)
        } else {
            cache.put(stored.item.id, stored)
        };
    }

    pub async fn load_many(&self, ids: &[String]) -> Result<Vec<Item>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut pipe = redis::pipe();
        for id in ids {
            pipe.hmget(item_key(id), &PARTS);
        }
        let found: Vec<Vec<Option<String>>> = pipe.query_async(&mut self.redis()).await?;
        let read = |(id, parts): (_, &Vec<_>)| {
            assemble(parts).inspect_err(|error| complain(&item_key(id), error)).ok()?
        };
        Ok(ids.iter().zip(&found).filter_map(read).collect())
    }

    /// The newest items in any of `states`, or of all items, that are older than `before`.
    pub async fn list(&self, states: &[State], before: Option<ItemId>, most: usize) -> Result<Vec<Item>> {
        let indexes = match states {
            [] => vec!["gantry:items".to_owned()],
            states => states.iter().map(|state| format!("gantry:items:{}", state.name())).collect(),
        };
        let from = before.map_or("+".into(), |id| format!("({id}"));
        let mut pipe = redis::pipe();
        for index in indexes {
            pipe.zrevrangebylex_limit(index, &from, "-", 0, most as isize);
        }
        let mut ids = pipe.query_async::<Vec<Vec<String>>>(&mut self.redis()).await?.concat();
        ids.sort_by(|a, b| b.cmp(a));
        ids.dedup();
        ids.truncate(most);
        self.load_many(&ids).await
    }

    /// An item with its log from `skip` on, read as one. Its later commits are signalled.
    pub async fn watch(&self, id: ItemId, skip: usize) -> Result<Option<(Item, Vec<Entry>)>> {
        let found: Option<(Vec<Option<String>>, Vec<String>)> =
            script!("watch").arg(id.to_string()).arg(skip).invoke_async(&mut self.redis()).await?;
        let (parts, log) = found.unwrap_or_default();
        // Followers count the entries, so one that cannot be read keeps its place.
        let log =
            log.iter().map(|entry| decode(entry).unwrap_or_else(|error| Entry::unreadable(&error))).collect();
        Ok(assemble(&parts)?.map(|item| (item, log)))
    }

    /// The latest item of a ticket, a pull request or a head.
    pub async fn item_of(&self, ticket_key: &str) -> Result<Option<ItemId>> {
        let id: Option<String> = self.redis().hget("gantry:tickets", ticket_key).await?;
        Ok(id.map(|id| id.parse()).transpose()?)
    }

    pub async fn item_with_key(&self, idempotency_key: &str) -> Result<Option<ItemId>> {
        let id: Option<String> = self.redis().get(format!("gantry:key:{idempotency_key}")).await?;
        Ok(id.map(|id| id.parse()).transpose()?)
    }

    pub async fn forget(&self, id: ItemId, item: Option<&Item>) -> Result<()> {
        let ticket =
            item.and_then(|item| Some(ticket_key(&item.request.repository, item.request.ticket.number?)));
        Ok(script!("forget")
            .arg(id.to_string())
            .arg(ticket.unwrap_or_default())
            .invoke_async(&mut self.redis())
            .await?)
    }
}
