//! How an item is laid out in its hash, and reading it with its log and its history.

use std::sync::Arc;

use redis::AsyncCommands;

use serde::Serialize;

use super::{Error, Result, Store, log_throttled, script};
use crate::flow::{Entry, Item, Recorded, State};
use crate::ids::ItemId;

/// An item at one version. Versions are random, since a counter could repeat after a failover.
#[derive(Clone)]
pub struct Stored {
    pub(super) version: String,
    pub item: Arc<Item>,
}

pub(super) fn item_key(id: impl std::fmt::Display) -> String {
    format!("gantry:item:{id}")
}

/// The hash's fields that make up an item. `json` is an object with all of the item that the others lack.
/// Add fields and never drop one: an older coordinator that has missed an upgrade deletes an item that lacks one of its own.
const PARTS: [&str; 7] = ["request", "kind", "basis", "results", "ledger", "discussion", "json"];

/// How many of [`PARTS`] the history's first record leaves out, since the hash has their first versions.
const KEPT_IN_HASH: usize = 3;

/// The parts of `item` that differ from `before`, as JSON.
pub(super) fn changed_parts(item: &Item, before: Option<&Item>) -> Result<Vec<(&'static str, String)>> {
    fn part<T: Serialize + PartialEq>(new: &T, old: Option<&T>) -> Option<serde_json::Result<String>> {
        (Some(new) != old).then(|| serde_json::to_string(new))
    }
    let parts = [
        part(&item.request, before.map(|it| &it.request)),
        part(&item.kind, before.map(|it| &it.kind)),
        part(&item.policy, before.map(|it| &it.policy)),
        part(&item.results, before.map(|it| &it.results)),
        part(&item.ledger, before.map(|it| &it.ledger)),
        part(&item.discussion, before.map(|it| &it.discussion)),
        Some(serde_json::to_string(item)),
    ];
    let changed =
        PARTS.into_iter().zip(parts).filter_map(|(name, json)| Some(json?.map(|json| (name, json))));
    Ok(changed.collect::<Result<_, _>>()?)
}

/// What an item's history starts with, given all of the item's parts.
pub(super) fn first_record(parts: &[(&str, String)]) -> String {
    join(parts[KEPT_IN_HASH..].iter().map(|(name, json)| (*name, json.as_str())))
}

/// One object of the parts. The last is an object itself, whose fields go in as they are.
fn join<'a>(parts: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let pieces = parts.flat_map(|(name, json)| match name {
        "json" => [json.trim_start_matches('{'), "", "", "", ""],
        _ => ["\"", name, "\":", json, ","],
    });
    ["{"].into_iter().chain(pieces).collect()
}

/// `None` if there is no such item. One that lacks some of its parts is an error, so that nobody takes it for gone.
pub(super) fn assemble(parts: &[Option<String>]) -> Result<Option<Item>> {
    let present = PARTS.into_iter().zip(parts).filter_map(|(name, json)| Some((name, json.as_deref()?)));
    Ok(parts.iter().any(Option::is_some).then(|| serde_json::from_str(&join(present))).transpose()?)
}

impl Store {
    pub async fn load(&self, id: ItemId) -> Result<Option<Stored>> {
        let mut fields: Vec<Option<String>> =
            self.confirmed().hmget(item_key(id), (&PARTS, "version")).await?;
        let Some((version, item)) = fields.pop().flatten().zip(assemble(&fields)?) else { return Ok(None) };
        let stored = Stored { version, item: Arc::new(item) };
        self.remember(stored.clone());
        Ok(Some(stored))
    }

    /// The item as it is, as it first was, and the events that led from the one to the other.
    pub async fn history(&self, id: ItemId) -> Result<Option<(Item, Item, Vec<Recorded>)>> {
        type Parts = Vec<Option<String>>;
        let first_parts = Vec::from_iter(PARTS[..KEPT_IN_HASH].iter().map(|name| format!("first_{name}")));
        let (parts, replaced, records): (Parts, Parts, Vec<String>) = redis::pipe()
            .atomic()
            .hmget(item_key(id), &PARTS)
            .hmget(item_key(id), first_parts)
            .lrange(format!("gantry:history:{id}"), 0, -1)
            .query_async(&mut self.unconfirmed())
            .await?;
        let (Some(item), Some((rest, events))) = (assemble(&parts)?, records.split_first()) else {
            return Ok(None);
        };
        let first =
            replaced.iter().zip(&parts).filter_map(|(first, now)| first.as_deref().or(now.as_deref()));
        let first =
            serde_json::from_str(&join(PARTS.into_iter().zip(first).chain([("json", rest.as_str())])))?;
        let events = events.iter().map(|event| serde_json::from_str(event)).collect::<Result<_, _>>()?;
        Ok(Some((item, first, events)))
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

    pub async fn load_many(&self, ids: &[impl std::fmt::Display]) -> Result<Vec<Item>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let mut pipe = redis::pipe();
        for id in ids {
            pipe.hmget(item_key(id), &PARTS);
        }
        let found: Vec<Vec<Option<String>>> = pipe.query_async(&mut self.confirmed()).await?;
        let read = |(id, parts): (_, &Vec<_>)| {
            assemble(parts).inspect_err(|error| log_throttled(&item_key(id), error)).ok()?
        };
        Ok(ids.iter().zip(&found).filter_map(read).collect())
    }

    /// The newest items in any of `states`, or of all items, that are older than `before`.
    pub async fn list(&self, states: &[State], before: Option<ItemId>, limit: usize) -> Result<Vec<Item>> {
        let indexes = match states {
            [] => vec!["gantry:items".to_owned()],
            states => states.iter().map(|state| format!("gantry:items:{state}")).collect(),
        };
        let from = before.map_or("+".into(), |id| format!("({id}"));
        let mut pipe = redis::pipe();
        for index in indexes {
            pipe.zrevrangebylex_limit(index, &from, "-", 0, limit as isize);
        }
        let mut ids = pipe.query_async::<Vec<Vec<String>>>(&mut self.confirmed()).await?.concat();
        ids.sort_by(|a, b| b.cmp(a));
        ids.dedup();
        ids.truncate(limit);
        self.load_many(&ids).await
    }

    /// An item with its log from `skip` on, read as one. Its later commits are signalled.
    pub async fn watch(&self, id: ItemId, skip: usize) -> Result<Option<(Item, Vec<Entry>)>> {
        let (parts, log): (Vec<Option<String>>, Vec<String>) =
            script!("watch").arg(id).arg(skip).arg(&PARTS).invoke_async(&mut self.confirmed()).await?;
        Ok(assemble(&parts)?.map(|item| (item, entries(&log))))
    }

    /// The last `limit` entries past the first `skip`, and how many entries come before them.
    pub async fn log_tail(&self, id: ItemId, skip: usize, limit: usize) -> Result<(usize, Vec<Entry>)> {
        let key = format!("gantry:log:{id}");
        let length: usize = self.unconfirmed().llen(&key).await?;
        let from = skip.clamp(length.saturating_sub(limit), length);
        let log: Vec<String> =
            self.unconfirmed().lrange(key, from as isize, (from + limit - 1) as isize).await?;
        Ok((from, entries(&log)))
    }

    /// The latest item of a ticket, a pull request or a head.
    pub async fn item_of(&self, ticket_key: &str) -> Result<Option<ItemId>> {
        let id: Option<String> = self.confirmed().hget("gantry:tickets", ticket_key).await?;
        Ok(id.map(|id| id.parse()).transpose()?)
    }

    pub async fn item_with_key(&self, idempotency_key: &str) -> Result<Option<ItemId>> {
        let id: Option<String> = self.confirmed().get(format!("gantry:key:{idempotency_key}")).await?;
        Ok(id.map(|id| id.parse()).transpose()?)
    }

    pub async fn forget(&self, id: ItemId, item: Option<&Item>) -> Result<()> {
        let key = item.and_then(|item| item.kind.key(&item.request.repository));
        Ok(script!("forget").arg(id).arg(key).invoke_async(&mut self.confirmed()).await?)
    }
}

/// Followers count the entries, so one that cannot be read keeps its place.
fn entries(log: &[String]) -> Vec<Entry> {
    let read =
        |entry| serde_json::from_str(entry).unwrap_or_else(|error| Entry::unreadable(&Error::from(error)));
    log.iter().map(|entry| read(entry)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::tests::new_item;

    #[test]
    fn an_item_is_whole_in_its_parts_and_a_new_timer_rewrites_only_the_small_one() {
        let item = new_item(Default::default());
        let mut stored =
            Vec::from_iter(changed_parts(&item, None).unwrap().into_iter().map(|(_, json)| Some(json)));
        assert_eq!(assemble(&stored).unwrap().as_ref(), Some(&item));
        let later = Item { task_at: None, ..item.clone() };
        assert!(matches!(changed_parts(&later, Some(&item)).unwrap()[..], [("json", _)]));
        stored[2] = None;
        assert!(assemble(&stored).is_err());
    }
}
