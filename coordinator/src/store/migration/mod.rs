//! Brings format 1 to format 2. Nothing outside this folder knows format 1.
//!
//! Redis says format 2 from the first step on, so no older coordinator starts on half-migrated data, and
//! `gantry:migrating` stays until the last. Each step is atomic and may be repeated, so a coordinator can be killed
//! anywhere, and several can migrate at once.

mod item;

use std::collections::HashMap;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::future::try_join_all;
use redis::{AsyncCommands, Script};
use serde::Deserialize;
use serde_json::{Value, json};

use super::items::{changed_parts, first_record, item_key};
use super::{Claim, Error, Guard, OpenError, Result, Store};
use crate::flow::{
    self, AutoLanding, Child, ChildEnd, Effect, End, Item, ItemKind, LastTrain, Phase, ShadowRun, Transition,
};
use crate::ids::{self, ItemId, ObjectId};

const KEYS_AT_ONCE: usize = 1000;

/// An older coordinator that was cut off during the migration, and comes back, finds none of the timers and queues.
const RENAMED: [(&str, &str); 3] = [
    ("gantry:due", "gantry:timers"),
    ("gantry:queues", "gantry:queue_names"),
    ("gantry:bars", "gantry:worker_blocks"),
];

#[derive(Deserialize)]
struct OldShadowRun {
    id: String,
    items: Vec<ItemId>,
    skipped: Vec<String>,
    salt: String,
}

impl OldShadowRun {
    /// The same for every coordinator that migrates.
    fn item_id(&self) -> Option<ItemId> {
        Some(self.items.first()?.child(0, Default::default()))
    }
}

impl Store {
    pub async fn migrate(&self) -> Result<(), OpenError> {
        // Redis takes a moment to see that a coordinator which has just stopped is gone.
        let patience = ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(30);
        let begin = || async {
            match self.run::<String>("begin", None::<&str>).await.map_err(interrupted)?.as_str() {
                "in use" => Err(OpenError::Unfit(
                    "an older coordinator is connected to this Redis, whose data this one must migrate; stop every \
                     coordinator, then start the new ones"
                        .into(),
                )),
                answer => Ok(answer == "migrate"),
            }
        };
        if begin.retry(patience).await? {
            tracing::warn!("migrating Redis's data to format 2; this can be interrupted safely");
            self.migrate_all().await.map_err(interrupted)?;
        }
        Ok(())
    }

    async fn migrate_all(&self) -> Result<()> {
        for names in RENAMED {
            self.run::<()>("rename", names).await?;
        }
        for key in self.keys("gantry:held:*").await? {
            self.run::<()>("rename", (&key, key.replacen("held", "worker_jobs", 1))).await?;
        }
        for key in self.keys("gantry:token:*").await? {
            self.run::<()>("token", key).await?;
        }
        let mut runs = Vec::new();
        for key in self.keys("gantry:kept:shadow:*").await? {
            runs.extend(self.old_record::<OldShadowRun>(&key).await?);
        }
        let parents =
            HashMap::from_iter(runs.iter().flat_map(|run| run.items.iter().map(|id| (*id, run.item_id()))));
        for keys in self.keys("gantry:item:*").await?.chunks(KEYS_AT_ONCE) {
            let ids = keys.iter().filter_map(|key| key.rsplit(':').next()?.parse().ok());
            try_join_all(ids.map(|id| self.migrate_item(id, &parents))).await?;
        }
        for run in runs {
            self.migrate_shadow_run(run).await?;
        }
        for keys in self.keys("gantry:kept:*").await?.chunks(KEYS_AT_ONCE) {
            try_join_all(keys.iter().map(|key| self.migrate_record(key))).await?;
        }
        // An item that still waits for its daily budget pauses its queue again.
        Ok(self.confirmed().del(&["gantry:holds", "gantry:migrating"]).await?)
    }

    async fn run<T: redis::FromRedisValue>(
        &self,
        step: &str,
        arguments: impl redis::ToRedisArgs,
    ) -> Result<T> {
        Ok(Script::new(include_str!("steps.lua"))
            .arg(step)
            .arg(arguments)
            .invoke_async(&mut self.confirmed())
            .await?)
    }

    async fn keys(&self, pattern: &str) -> Result<Vec<String>> {
        let (mut cursor, mut keys) = (0, Vec::new());
        loop {
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(KEYS_AT_ONCE);
            let (next, page): (u64, Vec<String>) = scan.query_async(&mut self.unconfirmed()).await?;
            keys.extend(page);
            cursor = next;
            if cursor == 0 {
                return Ok(keys);
            }
        }
    }

    async fn old_record<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let json: Option<String> = self.unconfirmed().get(key).await?;
        Ok(json.and_then(|json| super::readable(key, &json)))
    }

    /// The item in today's form with the version that it was read at, if it is still in format 1. One that cannot be
    /// read is left as it is.
    async fn old_item(&self, id: ItemId) -> Result<Option<(Item, String)>> {
        let fields: Vec<Option<String>> =
            self.unconfirmed().hmget(item_key(id), &["request", "basis", "json", "version", "kind"]).await?;
        let [Some(request), Some(basis), Some(rest), Some(version), None] = &fields[..] else {
            return Ok(None);
        };
        let converted = item::convert(request, basis, rest);
        let converted =
            converted.inspect_err(|error| tracing::error!(item = %id, "cannot migrate an item: {error}"));
        Ok(converted.ok().map(|item| (item, version.clone())))
    }

    async fn migrate_item(&self, id: ItemId, parents: &HashMap<ItemId, Option<ItemId>>) -> Result<()> {
        let Some((mut item, version)) = self.old_item(id).await? else { return Ok(()) };
        if let Some(run) = parents.get(&id) {
            std::sync::Arc::make_mut(&mut item.request).parent = *run;
        }
        if let Phase::Following(following) = &mut item.phase
            && item.policy.plan.landing.on_green
        {
            (following.landing, item.family.children) = self.own_trains(id, following.head).await?;
        }
        // Format 1 kept no record of the reviews that it had acted on.
        item.discussion = flow::Discussion { heeds_from: Some(item.updated_at), ..Default::default() }.into();
        let parts = changed_parts(&item, None)?;
        let arguments = (
            id.to_string(),
            version,
            ids::token(),
            first_record(&parts),
            item::new_keys(&item).to_string(),
            parts,
        );
        self.run("item", arguments).await
    }

    /// Format 1 found the trains of `landing.on_green` by a chain of idempotency keys.
    async fn own_trains(&self, id: ItemId, head: ObjectId) -> Result<(AutoLanding, Vec<Child>)> {
        let (mut landing, mut trains, mut approval) = (AutoLanding::default(), Vec::new(), head.to_string());
        while let Some(train) = self.item_with_key(&ids::digest(format!("landing {approval}"))).await? {
            let Some(train) = self.item_in_either_format(train).await? else { break };
            if let Phase::Finished { end, .. } = train.phase {
                let ended = ChildEnd {
                    id: train.id,
                    end,
                    outcome: train.outcome,
                    policy_commit: train.policy.commit,
                };
                landing.ended.push(train.updated_at);
                landing.last = ended.into();
            }
            landing.train = Some(train.id);
            trains.push(Child { id: train.id, has_ended: train.is_finished() });
            approval = format!("{head} after {}", train.id);
        }
        if self.unconfirmed().exists(format!("gantry:kept:stopped:{id}:{head}")).await? {
            landing.last = LastTrain::Final;
        }
        Ok((landing, trains))
    }

    async fn item_in_either_format(&self, id: ItemId) -> Result<Option<Item>> {
        Ok(match self.old_item(id).await? {
            Some((item, _)) => Some(item),
            None => self.load_many(&[id]).await?.pop(),
        })
    }

    /// The run becomes an item, and the parent of its attempts.
    async fn migrate_shadow_run(&self, old: OldShadowRun) -> Result<()> {
        let attempts = self.load_many(&old.items).await?;
        let (Some(id), Some(first)) = (old.item_id(), attempts.first()) else { return Ok(()) };
        let mut run =
            ShadowRun { name: old.id, salt: old.salt, skipped: old.skipped, ..ShadowRun::default() };
        for attempt in &attempts {
            let grade = self.old_record(&format!("gantry:kept:grade:{}", attempt.id)).await?;
            run.grades.extend(grade.map(|grade| (attempt.id, grade)));
        }
        let effects = vec![Effect::Alias(flow::shadow_run_key(&run.name))];
        let new = flow::NewItem {
            request: flow::Request { parent: None, ..flow::Request::clone(&first.request) },
            kind: ItemKind::ShadowRun(run),
        };
        let (policy, lineage) = (
            first.policy.clone(),
            flow::Lineage { tree: first.lineage.baseline_tree, pack: None, ..first.lineage.clone() },
        );
        let mut item = Item::new(id, new, &flow::Resolution::new(policy, lineage, None), first.created_at);
        item.family.children =
            attempts.iter().map(|it| Child { id: it.id, has_ended: it.is_finished() }).collect();
        item.task_at = Some(self.now() + item.policy.plan.retention.0);
        item.phase = match attempts.iter().all(Item::is_finished) {
            true => Phase::Finished { end: End::Closed, reason: String::new() },
            false => Phase::AwaitingChildren,
        };
        // A conflict means that the run has been migrated already.
        self.commit(None, Transition { item, entries: Vec::new(), effects }, &Guard::Anyone, &Claim::fresh())
            .await
            .map(drop)
    }

    /// Shadow runs, grades and cancelled landings are in items by now.
    async fn migrate_record(&self, key: &str) -> Result<()> {
        let name = key.trim_start_matches("gantry:kept:");
        let mut record: Value = self.old_record(key).await?.unwrap_or_default();
        let names = match name.split_once(':') {
            // An issue and a pull request shared one space of numbers.
            Some(("taken", _)) => vec![name.into(), item::as_pull_key(name)],
            Some(("poll", _)) if let Some(numbers) = record["recheck"].as_array() => {
                record["recheck"] =
                    numbers.iter().map(|number| json!({ "issue": number.to_string() })).collect();
                vec![name.into()]
            }
            Some(("landing", _)) if record.is_object() => {
                record["heads"] = record["cars"].take();
                vec![name.into()]
            }
            _ => Vec::new(),
        };
        self.run("record", (key, record.to_string(), names)).await
    }
}

fn interrupted(error: Error) -> OpenError {
    OpenError::Interrupted(error.to_string())
}
