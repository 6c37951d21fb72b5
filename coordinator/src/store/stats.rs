//! The lanes' daily counters. Reading them takes no longer as finished items pile up.

use std::collections::HashMap;

use redis::AsyncCommands;

use super::{Result, Store};
use crate::flow::Item;
use crate::stats::Counts;

pub(super) fn stats_key(day: u64) -> String {
    format!("gantry:stats:{day}")
}

/// The repository, lane, model, harness and statistic, as a JSON list.
pub(super) fn stats_field(item: &Item, name: &str) -> String {
    let plan = &item.policy.plan;
    let model = plan
        .runner
        .grant()
        .map(|grant| grant.model.unwrap_or_else(|| format!("{} default", grant.provider.name())));
    let harness = plan.harness.as_ref().map(|harness| format!("{}@{}", harness.name, harness.version));
    serde_json::json!([item.request.repository, item.request.lane, model, harness, name]).to_string()
}

impl Store {
    /// The counters of the last `days` days, today included.
    pub async fn counts(&self, days: usize) -> Result<Counts> {
        let today = self.now().day();
        let first_day = today + 1 - days as u64;
        let mut values: HashMap<String, Vec<(usize, u64)>> = HashMap::new();
        // A call for each day, so that a long report never holds up commits.
        for (place, day) in (first_day..=today).enumerate() {
            let fields: Vec<(String, u64)> = self.unconfirmed().hgetall(stats_key(day)).await?;
            for (field, value) in fields {
                values.entry(field).or_default().push((place, value));
            }
        }
        let counters = values.into_iter().map(|(field, values)| Ok((serde_json::from_str(&field)?, values)));
        Ok(Counts { first_day, days, counters: counters.collect::<Result<_>>()? })
    }
}
