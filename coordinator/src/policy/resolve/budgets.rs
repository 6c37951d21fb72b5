//! Each budget is the lowest that any layer sets. A lane that asks for more than a layer above it does not fit.

use std::time::Duration;

use super::Resolver;
use super::origins::{BUILT_IN, CEILING, Origin};
use crate::policy::format;
use crate::policy::plan::{Budgets, DEFAULT_COST_MICROS, Period};

type Read = fn(&format::Budgets) -> Option<u64>;
type Show = fn(u64) -> String;

pub(super) fn resolve(resolver: &mut Resolver) -> Budgets {
    fn period(millis: u64) -> Period {
        Period(Duration::from_millis(millis))
    }
    let number: Show = |number| number.to_string();
    let time: Show = |millis| period(millis).to_string();
    let money: Show = |micros| format!("${}", micros as f64 / 1e6);
    let Budgets { turns, tokens, wall, idle, .. } = Budgets::default();
    let (lane, ceiling) = (&resolver.lane.written, &resolver.ceiling.budgets);
    let mut layers = [&lane.budgets, ceiling].into_iter().chain(lane.run.agent().map(|agent| &agent.budgets));
    let is_cost_set = layers.any(|layer| layer.max_cost.is_some());
    let mut cap = |key, read: Read, default, show| cap(resolver, key, read, default, show);
    Budgets {
        turns: cap("max_turns", |b| Some(b.max_turns?.0), Some(turns.into()), number)
            .map_or(turns, |turns| turns as u32),
        tokens: cap("max_tokens", |b| Some(b.max_tokens?.0), Some(tokens), number).unwrap_or(tokens),
        wall: cap("max_wall", |b| Some(b.max_wall?.millis()), Some(wall.millis()), time).map_or(wall, period),
        cost_micros: cap("max_cost", |b| Some(b.max_cost?.micros), Some(DEFAULT_COST_MICROS), money)
            .filter(|_| is_cost_set),
        daily_tokens: cap("max_daily_tokens", |b| Some(b.max_daily_tokens?.0), None, number),
        daily_cost_micros: cap("max_daily_cost", |b| Some(b.max_daily_cost?.micros), None, money),
        idle: cap("max_idle", |b| Some(b.max_idle?.millis()), Some(idle.millis()), time).map_or(idle, period),
    }
}

fn cap(resolver: &mut Resolver, key: &str, read: Read, default: Option<u64>, show: Show) -> Option<u64> {
    let lane = resolver.lane;
    let ceiling = read(&resolver.ceiling.budgets).map(|value| (value, CEILING.to_owned()));
    let harness = resolver.harness.and_then(|harness| {
        let agent = &harness.manifest.agent;
        let (max_turns, max_tokens, max_wall) = (agent.max_turns, agent.max_tokens, agent.max_wall);
        let value = read(&format::Budgets { max_turns, max_tokens, max_wall, ..Default::default() })?;
        Some((value, harness.node.at(&format!("agent.{key}"))?.place()))
    });
    let above = [("the harness", &harness), ("the operator", &ceiling)];

    let run = &lane.written.run;
    let written = [
        (format!("{}.budgets.{key}", run.agent_key()), run.agent().and_then(|agent| read(&agent.budgets))),
        (format!("budgets.{key}"), read(&lane.written.budgets)),
    ];
    let mut asked = Vec::new();
    for (path, value) in written.into_iter().filter_map(|(path, value)| Some((path, value?))) {
        asked.extend(lane.node.at(&path).map(|node| (value, node.place())));
        let mut limits = above.iter().filter_map(|(who, limit)| Some((who, limit.as_ref()?.0)));
        if let Some((who, limit)) = limits.find(|(_, limit)| value > *limit) {
            resolver
                .misfit(path, format!("the lane asks for {}, and {who} allows {}", show(value), show(limit)));
        } else if value == 0 {
            resolver.misfit(path, "a budget must be more than zero");
        }
    }

    let chosen = asked.into_iter().min().or(harness).or(default.map(|value| (value, BUILT_IN.to_owned())));
    let (value, from) = chosen.into_iter().chain(ceiling).min_by_key(|(value, _)| *value)?;
    resolver.budget_origins.push(Origin { key: format!("budgets.{key}"), value: show(value), from });
    Some(value)
}
