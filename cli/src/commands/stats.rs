//! `gantry stats`.

use std::time::Duration;

use gantry_proto::v1::statistics_client::StatisticsClient;
use gantry_proto::v1::stats::{Figures, Row};
use gantry_proto::v1::{self, Grouping, StatsRequest};
use serde_json::{Value, json};

use crate::choice::one_of;
use crate::client::ask;
use crate::config::{Context, repository_name};
use crate::failure::{Exit, Result};
use crate::output::{self, Format, Width, enum_name, headline};

const GROUPINGS: [(&str, Grouping); 3] =
    [("lane", Grouping::Lane), ("model", Grouping::Model), ("harness", Grouping::Harness)];

#[derive(clap::Args)]
pub struct Stats {
    /// How many days, in UTC, ending with today
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    days: u32,
    /// What to give a row each
    #[arg(long, default_value = "lane", value_parser = one_of(&GROUPINGS))]
    by: Grouping,
    /// Only this repository
    #[arg(long, value_name = "NAME_PATH_OR_URL")]
    repo: Option<String>,
}

pub async fn execute(context: Context, Stats { days, by, repo }: Stats) -> Result<Exit> {
    let repository = repo.map(|name| repository_name(Some(&name))).transpose()?.unwrap_or_default();
    let request = StatsRequest { days, by: by.into(), repository };
    let stats =
        ask(&context, async |it| Ok(StatisticsClient::new(it.connection.clone()).get(request).await?));
    let stats = stats.await?.into_inner();
    match context.format {
        Format::Json => output::json(&stats_json(&stats)),
        Format::Text => print(&stats, by),
    }
    Ok(Exit::Success)
}

fn stats_json(stats: &v1::Stats) -> Value {
    let row = |row: &Row| {
        let mut json = figures_json(row.figures.unwrap_or_default());
        json["name"] = json!(row.name);
        json
    };
    let failures = stats.failures.iter().map(|it| json!({ "signature": it.signature, "count": it.count }));
    json!({
        "total": figures_json(stats.total.unwrap_or_default()),
        "groups": stats.groups.iter().map(row).collect::<Value>(),
        "days": stats.days.iter().map(row).collect::<Value>(),
        "failures": failures.collect::<Value>(),
    })
}

fn figures_json(figures: Figures) -> Value {
    json!({
        "items": figures.items,
        "proposed": figures.proposed,
        "merged": figures.merged,
        "declined": figures.declined,
        "turns": figures.turns,
        "tokens": figures.tokens,
        "cost_usd": figures.cost_usd,
        "cost_per_merged_usd": figures.cost_per_merged_usd,
        "merged_per_day": figures.merged_per_day,
        "yield": figures.r#yield,
        "turns_per_item": figures.turns_per_item,
        "seconds_to_proposal": figures.seconds_to_proposal,
    })
}

fn print(stats: &v1::Stats, by: Grouping) {
    let since = stats.days.first().map_or("", |day| &day.name);
    if stats.groups.is_empty() {
        return output::line(format!("Nothing has run since {since} (UTC)."));
    }
    output::line(format!("Since {since} (UTC)\n"));
    let by = enum_name(by.as_str_name()).to_uppercase();
    let header =
        [&*by, "ITEMS", "PROPOSED", "MERGED", "A DAY", "YIELD", "COST", "PER MERGED", "TURNS", "TO PROPOSAL"];
    let groups = stats.groups.iter().map(|group| cells(&group.name, group.figures.unwrap_or_default()));
    let total = (stats.groups.len() > 1).then(|| cells("all", stats.total.unwrap_or_default()));
    output::table(header, groups.chain(total));
    if !stats.failures.is_empty() {
        let rows =
            stats.failures.iter().map(|it| [it.count.to_string(), headline(&it.signature, Width::Line)]);
        output::line("");
        output::table(["TIMES", "FAILURE"], rows);
    }
}

fn cells(name: &str, figures: Figures) -> [String; 10] {
    let or_dash = |value: Option<f64>, show: fn(f64) -> String| value.map_or("-".into(), show);
    let dollars = |value| match figures.cost_usd {
        Some(_) => or_dash(value, |cost| format!("${cost:.*}", if cost < 1.0 { 4 } else { 2 })),
        None => "unknown".into(),
    };
    [
        headline(name, Width::Line),
        figures.items.to_string(),
        figures.proposed.to_string(),
        figures.merged.to_string(),
        format!("{:.2}", figures.merged_per_day),
        or_dash(figures.r#yield, |share| format!("{:.0}%", share * 100.0)),
        dollars(figures.cost_usd),
        dollars(figures.cost_per_merged_usd),
        or_dash(figures.turns_per_item, |turns| format!("{turns:.1}")),
        or_dash(figures.seconds_to_proposal, |seconds| match seconds {
            ..60.0 => format!("{seconds:.1}s"),
            _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
        }),
    ]
}
