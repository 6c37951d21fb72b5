//! The statistics service.

use std::sync::Arc;

use gantry_proto::v1::statistics_server::Statistics;
use gantry_proto::v1::{self, stats};
use serde::Deserialize;
use tonic::{Request, Response, Status};

use super::caller::{Caller, Role};
use super::{Reply, given};
use crate::api::Services;
use crate::stats::{Failure, Figures, Grouping, Report, Row, STATS_KEPT_DAYS};

const DEFAULT_DAYS: u32 = 30;

/// A `StatsRequest`, from gRPC or from the page's address.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Question {
    days: u32,
    by: Grouping,
    repository: String,
}

pub async fn report(services: &Services, caller: &Caller, question: Question) -> Result<Report, Status> {
    let days = match question.days {
        0 => DEFAULT_DAYS,
        days if u64::from(days) <= STATS_KEPT_DAYS => days,
        _ => {
            let why = format!("statistics are kept for {STATS_KEPT_DAYS} days; ask for no more");
            return Err(Status::invalid_argument(why));
        }
    };
    let only = given(question.repository).map(|name| services.workspaces.canonical_name(&name));
    only.iter().try_for_each(|name| caller.require(Role::View, name))?;
    let mut counts = services.items.statistics(days as usize).await?;
    counts.counters.retain(|(counter, _)| match &only {
        Some(name) => *name == counter.repository,
        None => caller.sees(&counter.repository),
    });
    Ok(counts.report(question.by))
}

pub struct Service(pub Arc<Services>);

#[tonic::async_trait]
impl Statistics for Service {
    async fn get(&self, request: Request<v1::StatsRequest>) -> Reply<v1::Stats> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let by = match request.by() {
            v1::Grouping::Lane => Grouping::Lane,
            v1::Grouping::Model => Grouping::Model,
            v1::Grouping::Harness => Grouping::Harness,
        };
        let question = Question { days: request.days, by, repository: request.repository };
        let Report { total, groups, days, failures } = report(&self.0, &caller, question).await?;
        let row = |Row { name, figures }| stats::Row { name, figures: Some(figures.into()) };
        let failure = |Failure { signature, count }| stats::Failure { signature, count };
        Ok(Response::new(v1::Stats {
            total: Some(total.into()),
            groups: groups.into_iter().map(row).collect(),
            days: days.into_iter().map(row).collect(),
            failures: failures.into_iter().map(failure).collect(),
        }))
    }
}

impl From<Figures> for stats::Figures {
    fn from(figures: Figures) -> Self {
        Self {
            items: figures.items,
            proposed: figures.proposed,
            merged: figures.merged,
            declined: figures.declined,
            turns: figures.turns,
            tokens: figures.tokens,
            cost_usd: figures.cost_usd,
            cost_per_merged_usd: figures.cost_per_merged_usd,
            merged_per_day: figures.merged_per_day,
            r#yield: figures.r#yield,
            turns_per_item: figures.turns_per_item,
            seconds_to_proposal: figures.seconds_to_proposal,
        }
    }
}
