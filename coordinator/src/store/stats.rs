//! What the statistics and the web page read. None of it takes longer as finished items pile up.

use std::collections::HashMap;

use anyhow::Result;
use redis::AsyncCommands;

use super::lanes::stats_key;
use super::{Store, decode};
use crate::flow::Entry;
use crate::ids::ItemId;
use crate::stats::Counts;

impl Store {
    /// The counters of the last `days` days, today included.
    pub async fn counts(&self, days: usize) -> Result<Counts> {
        let today = self.now().day();
        let first_day = today + 1 - days as u64;
        let mut values: HashMap<String, Vec<(usize, u64)>> = HashMap::new();
        // A call for each day, so that a long report never holds up commits.
        for (place, day) in (first_day..=today).enumerate() {
            let fields: Vec<(String, u64)> = self.glance().hgetall(stats_key(day)).await?;
            for (field, value) in fields {
                values.entry(field).or_default().push((place, value));
            }
        }
        let counters = values.into_iter().map(|(field, values)| Ok((decode(&field)?, values)));
        Ok(Counts { first_day, days, counters: counters.collect::<Result<_>>()? })
    }

    /// The last `most` entries past the first `skip`, and how many entries come before them.
    pub async fn log_tail(&self, id: ItemId, skip: usize, most: usize) -> Result<(usize, Vec<Entry>)> {
        let key = format!("gantry:log:{id}");
        let length: usize = self.glance().llen(&key).await?;
        let from = skip.clamp(length.saturating_sub(most), length);
        let entries: Vec<String> =
            self.glance().lrange(key, from as isize, (from + most - 1) as isize).await?;
        Ok((from, entries.iter().map(|entry| decode(entry)).collect::<Result<_>>()?))
    }
}
