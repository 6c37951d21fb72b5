//! The merge train's service.

use std::sync::Arc;

use gantry_proto::v1;
use tonic::{Request, Response};

use super::caller::{Caller, Role};
use super::{Reply, view};
use crate::engine::Engine;
use crate::flow::Item;

pub struct Service(pub Arc<Engine>);

#[tonic::async_trait]
impl v1::landing_server::Landing for Service {
    async fn plan(&self, request: Request<v1::PlanRequest>) -> Reply<v1::LandingPlan> {
        let v1::PlanRequest { repository, pull_requests } = request.get_ref();
        Caller::of(&request)?.require_to_open(&self.0, Role::View, repository)?;
        let plan = self.0.plan_landing(repository, pull_requests).await?;
        let car = |item: &Item| {
            let car = item.car()?;
            Some(v1::landing_plan::Car {
                pull_request: car.pull,
                head: car.head.to_string(),
                title: item.request.ticket.title.clone(),
                held: item.holds(),
            })
        };
        Ok(Response::new(v1::LandingPlan {
            id: view::text(plan.id),
            batch: plan.batch.iter().filter_map(car).collect(),
            left_out: plan.left_out,
        }))
    }

    async fn approve(&self, request: Request<v1::ApproveRequest>) -> Reply<v1::Item> {
        let (caller, plan) = (Caller::of(&request)?, &request.get_ref().plan);
        let batch = self.0.batch(plan).await?;
        caller.require(Role::Approve, &batch.repository)?;
        Ok(Response::new(view::item(&self.0, &*self.0.land(plan, batch, caller.name).await?).await?))
    }
}
