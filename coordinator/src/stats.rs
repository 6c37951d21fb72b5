//! Statistics, worked out from daily counters. `stats.proto` says what each figure means.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gantry_proto::v1::Stats;
use gantry_proto::v1::stats::{Failure, Figures, Row};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::flow::lane_key;
use crate::ids::Time;

pub const STATS_KEPT_DAYS: u64 = 400;
const TOP_FAILURES: usize = 10;

/// What a counter counts. It is stored as a list, so the order of the fields is part of the format.
#[derive(Deserialize)]
pub struct Counter {
    pub repository: String,
    lane: String,
    model: Option<String>,
    harness: Option<String>,
    name: String,
}

/// Counters, each with its values for a run of days.
pub struct Counts {
    pub first_day: u64,
    pub days: usize,
    /// A value comes with its day's distance from the first.
    pub counters: Vec<(Counter, Vec<(usize, u64)>)>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    Lane,
    Model,
    Harness,
}

/// Totals by the counters' names.
#[derive(Clone, Default)]
struct Sums<'a>(BTreeMap<&'a str, u64>);

impl<'a> Sums<'a> {
    fn add(&mut self, name: &'a str, value: u64) {
        let sum = self.0.entry(name).or_default();
        *sum = sum.saturating_add(value);
    }

    fn figures(&self, days: usize) -> Figures {
        let sum = |name| self.0.get(name).copied().unwrap_or(0);
        let over = |amount: f64, count: u64| (count > 0).then(|| amount / count as f64);
        let (items, proposed, merged, declined) =
            (sum("items"), sum("proposed"), sum("merged"), sum("declined"));
        let cost_usd = (sum("unpriced_requests") == 0).then(|| sum("cost_micros") as f64 / 1e6);
        Figures {
            items,
            proposed,
            merged,
            declined,
            turns: sum("turns"),
            tokens: sum("tokens"),
            cost_usd,
            cost_per_merged_usd: cost_usd.and_then(|cost| over(cost, merged)),
            merged_per_day: merged as f64 / days as f64,
            r#yield: over(merged as f64, merged.saturating_add(declined)),
            turns_per_item: over(sum("turns") as f64, items),
            seconds_to_proposal: over(sum("ms_to_proposal") as f64 / 1e3, proposed),
        }
    }

    fn failures(&self) -> Vec<Failure> {
        let signatures = self.0.iter().filter(|(name, _)| name.starts_with("sig/"));
        let mut failures: Vec<_> =
            signatures.map(|(&name, &count)| Failure { signature: name.into(), count }).collect();
        failures.sort_by_key(|failure| Reverse(failure.count));
        failures.truncate(TOP_FAILURES);
        failures
    }
}

impl Counter {
    fn group(&self, by: Grouping) -> String {
        let or_none = |name: &Option<String>| name.clone().unwrap_or_else(|| "(none)".into());
        match by {
            Grouping::Lane => lane_key(&self.repository, &self.lane),
            Grouping::Model => or_none(&self.model),
            Grouping::Harness => or_none(&self.harness),
        }
    }
}

impl Counts {
    pub fn report(&self, by: Grouping) -> Stats {
        let (mut total, mut groups) = (Sums::default(), BTreeMap::<String, Sums>::new());
        let mut days = vec![Sums::default(); self.days];
        for (counter, values) in &self.counters {
            let sum = values.iter().map(|&(_, value)| value).fold(0, u64::saturating_add);
            total.add(&counter.name, sum);
            groups.entry(counter.group(by)).or_default().add(&counter.name, sum);
            values.iter().for_each(|&(day, value)| days[day].add(&counter.name, value));
        }
        let group = |(name, sums): (String, Sums)| Row { name, figures: Some(sums.figures(self.days)) };
        let mut groups: Vec<_> = groups.into_iter().map(group).collect();
        groups.sort_by_key(|group| Reverse(group.figures.map(|figures| figures.items)));
        let day = |(sums, day): (&Sums, u64)| Row {
            name: format!("{:.10}", Time::start_of(day).to_string()),
            figures: Some(sums.figures(1)),
        };
        let days = days.iter().zip(self.first_day..).map(day).collect();
        Stats { total: Some(total.figures(self.days)), groups, days, failures: total.failures() }
    }
}

/// As the web page reads them: a row's figures stand beside its name.
pub fn to_json(stats: &Stats) -> Value {
    let figures = |it: Figures| {
        json!({
            "items": it.items, "proposed": it.proposed, "merged": it.merged, "declined": it.declined,
            "turns": it.turns, "tokens": it.tokens, "cost_usd": it.cost_usd,
            "cost_per_merged_usd": it.cost_per_merged_usd, "merged_per_day": it.merged_per_day,
            "yield": it.r#yield, "turns_per_item": it.turns_per_item, "seconds_to_proposal": it.seconds_to_proposal,
        })
    };
    let row = |row: &Row| {
        let mut fields = row.figures.map(figures).unwrap_or_default();
        fields["name"] = row.name.as_str().into();
        fields
    };
    let failure = |it: &Failure| json!({ "signature": it.signature, "count": it.count });
    json!({
        "total": stats.total.map(figures),
        "groups": Value::from_iter(stats.groups.iter().map(row)),
        "days": Value::from_iter(stats.days.iter().map(row)),
        "failures": Value::from_iter(stats.failures.iter().map(failure)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two days from 2024-10-04. Each lane has a model of its own name, and no harness.
    fn report(by: Grouping, counters: &[(&str, &str, [u64; 2])]) -> Value {
        let counter = |&(lane, name, values): &(&str, &str, [u64; 2])| {
            let counter = serde_json::from_value(json!(["acme/shop", lane, lane, null, name])).unwrap();
            (counter, values.into_iter().enumerate().collect())
        };
        let counts = Counts { first_day: 20_000, days: 2, counters: counters.iter().map(counter).collect() };
        to_json(&counts.report(by))
    }

    #[test]
    fn figures_add_up_by_day_and_group_and_an_unpriced_request_makes_only_its_own_costs_unknown() {
        let counters = [
            ("fix", "items", [3, 5]),
            ("fix", "turns", [4, 8]),
            ("fix", "proposed", [1, 3]),
            ("fix", "ms_to_proposal", [1000, 9000]),
            ("fix", "merged", [1, 2]),
            ("fix", "declined", [0, 1]),
            ("fix", "cost_micros", [2_000_000, 4_000_000]),
            ("fix", "sig/budget/turns", [1, 0]),
            ("fix", "sig/gate/refused", [1, 0]),
            ("docs", "items", [0, 1]),
            ("docs", "unpriced_requests", [0, 1]),
            ("docs", "sig/gate/refused", [0, 1]),
        ];
        for (by, pointer, wanted) in [
            (Grouping::Lane, "/groups/0/name", json!("acme/shop#fix")),
            (Grouping::Lane, "/groups/0/cost_per_merged_usd", json!(2.0)),
            (Grouping::Lane, "/groups/0/merged_per_day", json!(1.5)),
            (Grouping::Lane, "/groups/0/yield", json!(0.75)),
            (Grouping::Lane, "/groups/0/turns_per_item", json!(1.5)),
            (Grouping::Lane, "/groups/0/seconds_to_proposal", json!(2.5)),
            (Grouping::Lane, "/groups/1/yield", Value::Null),
            (Grouping::Lane, "/groups/1/cost_usd", Value::Null),
            (Grouping::Lane, "/total/cost_per_merged_usd", Value::Null),
            (Grouping::Lane, "/days/0/cost_usd", json!(2.0)),
            (Grouping::Lane, "/days/1/cost_usd", Value::Null),
            (Grouping::Lane, "/days/1/name", json!("2024-10-05")),
            (Grouping::Lane, "/failures/0", json!({ "signature": "sig/gate/refused", "count": 2 })),
            (Grouping::Model, "/groups/1/name", json!("docs")),
            (Grouping::Harness, "/groups/0/items", json!(9)),
        ] {
            assert_eq!(report(by, &counters).pointer(pointer), Some(&wanted), "{pointer}");
        }
    }
}
