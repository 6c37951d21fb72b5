//! The merge train's service.

use std::sync::Arc;

use gantry_proto::v1;
use tonic::{Request, Response};

use super::caller::{Caller, Role};
use super::{Reply, view};
use crate::api::Services;
use crate::flow::Item;

pub struct Service(pub Arc<Services>);

#[tonic::async_trait]
impl v1::landing_server::Landing for Service {
    async fn plan(&self, request: Request<v1::PlanRequest>) -> Reply<v1::LandingPlan> {
        let v1::PlanRequest { repository, pull_requests } = request.get_ref();
        Caller::of(&request)?.require_to_open(&self.0, Role::View, repository)?;
        let only = Vec::from_iter(pull_requests.iter().copied().map(crate::pull::PullNumber));
        let plan = self.0.landing.plan(repository, &only).await?;
        let planned = |item: &Item| {
            let green = item.green_head()?;
            Some(v1::landing_plan::Car {
                pull_request: green.pull.0,
                head: green.head.to_string(),
                title: item.kind.title(),
                held: item.holds(),
            })
        };
        Ok(Response::new(v1::LandingPlan {
            id: view::text(plan.id),
            batch: plan.batch.iter().filter_map(planned).collect(),
            left_out: plan.left_out,
        }))
    }

    async fn approve(&self, request: Request<v1::ApproveRequest>) -> Reply<v1::Item> {
        let (caller, plan) = (Caller::of(&request)?, &request.get_ref().plan);
        let planned = self.0.landing.planned(plan).await?;
        caller.require(Role::Approve, &planned.repository)?;
        let train = self.0.landing.approve(plan, planned, caller.name).await?;
        Ok(Response::new(view::item(&self.0, &train).await?))
    }
}
