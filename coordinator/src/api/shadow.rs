//! Shadow mode's service.

use std::sync::Arc;
use std::time::Duration;

use gantry_proto::v1::{self, Grade};
use tonic::{Request, Response, Status};

use super::caller::{Caller, Role};
use super::{Reply, non_empty, view};
use crate::api::Services;
use crate::flow::Item;
use crate::shadow::{ShadowProgress, ShadowRequest};
use crate::ticket::TicketRef;

const MAX_ATTEMPTS: usize = 500;
const DEFAULT_ATTEMPTS: usize = 20;
const DEFAULT_DAYS: u32 = 90;
const DAY: Duration = Duration::from_secs(86_400);

pub struct Service(pub Arc<Services>);

/// An attempt that changed nothing is graded wrong without a person seeing it.
fn grade_of(progress: &ShadowProgress, attempt: &Item) -> Grade {
    let is_empty = attempt.is_finished() && attempt.lineage.tree == attempt.lineage.baseline_tree;
    let given = progress.run.grades.get(&attempt.id).and_then(|grade| Grade::from_str_name(grade));
    given.unwrap_or(if is_empty { Grade::Wrong } else { Grade::Unspecified })
}

impl Service {
    async fn progress(&self, caller: &Caller, role: Role, id: &str) -> Result<ShadowProgress, Status> {
        let progress = self.0.shadows.get(id).await?;
        caller.require(role, &progress.request.repository).map(|()| progress)
    }

    async fn show(&self, caller: &Caller, id: &str) -> Reply<v1::ShadowRun> {
        let progress = self.progress(caller, Role::View, id).await?;
        let policy = progress.attempts.first().map(|item| &item.policy);
        let attempt = |item: &Item| {
            let attempt = item.kind.shadow_attempt()?;
            let (grading, finished) = (attempt.grading.as_ref(), item.is_finished());
            Some(v1::shadow_run::Attempt {
                item: item.id.to_string(),
                title: item.kind.title(),
                fix: attempt.fix.to_string(),
                finished,
                void: finished && !grading.is_some_and(|grading| grading.counts),
                converged: grading.is_some_and(|grading| grading.converged),
                passes_fix_tests: grading.filter(|_| finished).and_then(|grading| grading.passes_fix_tests()),
                grade: grade_of(&progress, item).into(),
                model: item.ledger.model.clone(),
                cost_micros: item.ledger.usage.known_cost_micros(),
            })
        };
        Ok(Response::new(v1::ShadowRun {
            policy_commit: view::text(policy.map(|policy| policy.commit)),
            harness_commit: view::text(policy.and_then(|policy| Some(policy.harness.as_ref()?.commit))),
            attempts: progress.attempts.iter().filter_map(attempt).collect(),
            id: progress.run.name,
            repository: progress.request.repository.clone(),
            lane: progress.request.lane.clone(),
            skipped: progress.run.skipped,
        }))
    }
}

#[tonic::async_trait]
impl v1::shadow_server::Shadow for Service {
    async fn start(&self, request: Request<v1::StartShadowRequest>) -> Reply<v1::ShadowRun> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        caller.require_to_open(&self.0, Role::to_submit(&request.lanes_yaml), &request.repository)?;
        let limit = if request.limit == 0 { DEFAULT_ATTEMPTS } else { request.limit as usize };
        if limit.max(request.tickets.len() + request.commits.len()) > MAX_ATTEMPTS {
            return Err(Status::invalid_argument("a shadow run has at most 500 attempts; start several"));
        }
        let wanted = ShadowRequest {
            repository: request.repository,
            lane: non_empty(request.lane),
            inline_lanes: non_empty(request.lanes_yaml),
            tickets: request.tickets.into_iter().map(TicketRef::issue).collect(),
            commits: request.commits,
            latest_commits: request.latest_commits,
            limit,
            look_back: DAY * if request.days == 0 { DEFAULT_DAYS } else { request.days },
        };
        self.show(&caller, &self.0.shadows.start(wanted, caller.name.clone()).await?).await
    }

    async fn get(&self, request: Request<v1::ShadowRunRequest>) -> Reply<v1::ShadowRun> {
        self.show(&Caller::of(&request)?, &request.get_ref().id).await
    }

    async fn next_pair(&self, request: Request<v1::ShadowRunRequest>) -> Reply<v1::Pair> {
        let progress = self.progress(&Caller::of(&request)?, Role::View, &request.get_ref().id).await?;
        let next = (progress.attempts.iter())
            .filter(|item| item.is_finished() && grade_of(&progress, item) == Grade::Unspecified)
            .filter_map(|item| Some((progress.run.blind(item.id), item, item.kind.shadow_attempt()?)))
            .min_by_key(|(blind, ..)| blind.clone());
        let ((id, agent_first), item, shadow) =
            next.ok_or_else(|| Status::not_found("every finished attempt is graded"))?;
        let [agent, human] = self.0.shadows.patches(item, shadow).await?;
        let (patch_a, patch_b) = if agent_first { (agent, human) } else { (human, agent) };
        let ticket = format!("{}\n\n{}", shadow.ticket.title, shadow.ticket.body);
        Ok(Response::new(v1::Pair { id, ticket, patch_a, patch_b }))
    }

    async fn grade(&self, request: Request<v1::GradeRequest>) -> Reply<v1::GradeResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let progress = self.progress(&caller, Role::Submit, &request.run).await?;
        let mut pairs = progress.attempts.iter().map(|item| (item.id, progress.run.blind(item.id)));
        let found = pairs.find(|(_, (id, _))| *id == request.pair);
        let (item, (_, agent_first)) = found.ok_or_else(|| Status::not_found("the run has no such pair"))?;
        if [request.a(), request.b()].contains(&Grade::Unspecified) {
            return Err(Status::invalid_argument("grade both patches"));
        }
        let grade = if agent_first { request.a() } else { request.b() };
        self.0.shadows.grade(&progress, item, grade.as_str_name()).await?;
        tracing::info!(run = request.run, by = caller.name, "a shadow attempt was graded");
        Ok(Response::new(v1::GradeResponse {}))
    }
}
