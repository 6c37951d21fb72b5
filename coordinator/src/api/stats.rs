//! The statistics service.

use std::sync::Arc;

use gantry_proto::v1;
use gantry_proto::v1::statistics_server::Statistics;
use serde::Deserialize;
use tonic::{Request, Response, Status};

use super::caller::{Caller, Role};
use super::{Reply, non_empty};
use crate::api::Services;
use crate::stats::{Grouping, STATS_KEPT_DAYS};

const DEFAULT_DAYS: u32 = 30;

/// A `StatsRequest`, from gRPC or from the page's address.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StatsQuery {
    days: u32,
    by: Grouping,
    repository: String,
}

pub async fn report(services: &Services, caller: &Caller, query: StatsQuery) -> Result<v1::Stats, Status> {
    let days = match query.days {
        0 => DEFAULT_DAYS,
        days if u64::from(days) <= STATS_KEPT_DAYS => days,
        _ => {
            let why = format!("statistics are kept for {STATS_KEPT_DAYS} days; ask for no more");
            return Err(Status::invalid_argument(why));
        }
    };
    let only = non_empty(query.repository).map(|name| services.workspaces.canonical_name(&name));
    only.iter().try_for_each(|name| caller.require(Role::View, name))?;
    let mut counts = services.items.statistics(days as usize).await?;
    counts.counters.retain(|(counter, _)| match &only {
        Some(name) => *name == counter.repository,
        None => caller.sees(&counter.repository),
    });
    Ok(counts.report(query.by))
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
        let query = StatsQuery { days: request.days, by, repository: request.repository };
        report(&self.0, &caller, query).await.map(Response::new)
    }
}
