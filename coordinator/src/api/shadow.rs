//! Shadow mode's service.

use std::sync::Arc;
use std::time::Duration;

use gantry_proto::v1::{self, Grade};
use tonic::{Request, Response, Status};

use super::caller::{Caller, Role};
use super::{Reply, given, view};
use crate::engine::{Engine, ShadowRequest, ShadowRun};
use crate::flow::Item;

const MAX_ATTEMPTS: usize = 500;

pub struct Service(pub Arc<Engine>);

impl Service {
    async fn run(
        &self,
        caller: &Caller,
        role: Role,
        id: &str,
    ) -> Result<(ShadowRun, Vec<(Item, Grade)>), Status> {
        let (run, attempts) = self.0.shadow_run(id).await?;
        caller.require(role, &run.repository)?;
        let graded = |(item, grade): (Item, Option<String>)| {
            let is_empty = item.is_finished() && item.lineage.tree == item.lineage.origin;
            let grade = grade.and_then(|grade| Grade::from_str_name(&grade));
            (item, grade.unwrap_or(if is_empty { Grade::Wrong } else { Grade::Unspecified }))
        };
        Ok((run, attempts.into_iter().map(graded).collect()))
    }

    async fn show(&self, caller: &Caller, id: &str) -> Reply<v1::ShadowRun> {
        let (run, attempts) = self.run(caller, Role::View, id).await?;
        let basis = attempts.first().map(|(item, _)| &item.basis);
        let attempt = |(item, grade): &(Item, Grade)| v1::shadow_run::Attempt {
            item: item.id.to_string(),
            title: item.request.ticket.title.clone(),
            fix: view::text(item.shadow().map(|shadow| shadow.fix)),
            finished: item.is_finished(),
            void: item.is_finished() && !item.trial.as_ref().is_some_and(|trial| trial.counts),
            converged: item.trial.as_ref().is_some_and(|trial| trial.converged),
            passes_fix_tests: item
                .trial
                .as_ref()
                .filter(|_| item.is_finished())
                .and_then(|trial| trial.passes_fix_tests()),
            grade: (*grade).into(),
            model: item.ledger.model.clone(),
            cost_micros: item.ledger.usage.known_cost_micros(),
        };
        Ok(Response::new(v1::ShadowRun {
            policy_commit: view::text(basis.map(|basis| basis.policy)),
            harness_commit: view::text(
                basis.and_then(|basis| basis.harness.as_ref()).map(|harness| harness.commit),
            ),
            attempts: attempts.iter().map(attempt).collect(),
            id: run.id,
            repository: run.repository,
            lane: run.lane,
            skipped: run.skipped,
        }))
    }
}

#[tonic::async_trait]
impl v1::shadow_server::Shadow for Service {
    async fn start(&self, request: Request<v1::StartShadowRequest>) -> Reply<v1::ShadowRun> {
        let caller = Caller::of(&request)?;
        let v1::StartShadowRequest {
            repository,
            lane,
            lanes_yaml,
            tickets,
            commits,
            latest_commits,
            limit,
            days,
        } = request.into_inner();
        caller.require_to_open(&self.0, Role::to_submit(&lanes_yaml), &repository)?;
        let limit = if limit == 0 { 20 } else { limit as usize };
        if limit.max(tickets.len() + commits.len()) > MAX_ATTEMPTS {
            return Err(Status::invalid_argument("a shadow run has at most 500 attempts; start several"));
        }
        let look_back = Duration::from_secs(86_400) * if days == 0 { 90 } else { days };
        let wanted = ShadowRequest {
            repository,
            lane: given(lane),
            inline_lanes: given(lanes_yaml),
            tickets,
            commits,
            latest_commits,
            limit,
            look_back,
        };
        let run = self.0.start_shadow(wanted, caller.name.clone()).await?;
        self.show(&caller, &run.id).await
    }

    async fn get(&self, request: Request<v1::ShadowRunRequest>) -> Reply<v1::ShadowRun> {
        self.show(&Caller::of(&request)?, &request.get_ref().id).await
    }

    async fn next_pair(&self, request: Request<v1::ShadowRunRequest>) -> Reply<v1::Pair> {
        let (run, attempts) = self.run(&Caller::of(&request)?, Role::View, &request.get_ref().id).await?;
        let ungraded =
            attempts.iter().filter(|(item, grade)| item.is_finished() && *grade == Grade::Unspecified);
        let next = ungraded
            .filter_map(|(item, _)| Some((run.blind(item.id), item, item.shadow()?)))
            .min_by_key(|(blind, ..)| blind.clone());
        let ((id, agent_first), item, shadow) =
            next.ok_or_else(|| Status::not_found("every finished attempt is graded"))?;
        let [agent, human] = self.0.patches(item, shadow).await?;
        let (patch_a, patch_b) = if agent_first { (agent, human) } else { (human, agent) };
        let ticket = &item.request.ticket;
        Ok(Response::new(v1::Pair {
            id,
            ticket: format!("{}\n\n{}", ticket.title, ticket.body),
            patch_a,
            patch_b,
        }))
    }

    async fn grade(&self, request: Request<v1::GradeRequest>) -> Reply<v1::GradeResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let (run, attempts) = self.run(&caller, Role::Submit, &request.run).await?;
        let found = attempts
            .iter()
            .map(|(item, _)| (item, run.blind(item.id)))
            .find(|(_, (id, _))| *id == request.pair);
        let (item, (_, agent_first)) = found.ok_or_else(|| Status::not_found("the run has no such pair"))?;
        if [request.a(), request.b()].contains(&Grade::Unspecified) {
            return Err(Status::invalid_argument("grade both patches"));
        }
        self.0.grade(item, if agent_first { request.a() } else { request.b() }.as_str_name()).await?;
        tracing::info!(run = run.id, by = caller.name, "a shadow attempt was graded");
        Ok(Response::new(v1::GradeResponse {}))
    }
}
