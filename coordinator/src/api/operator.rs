//! The service that people and CI systems call.

use std::sync::Arc;

use gantry_proto::trace;
use gantry_proto::v1::{self, submit_request};
use strum::VariantArray;
use tonic::{Request, Response, Status};

use super::caller::{Caller, Role};
use super::{Reply, Streamed, download, non_empty, unavailable, view, watch};
use crate::api::Services;
use crate::flow::{self, Command, State};
use crate::intake::{Submission, TicketSource};
use crate::offline::LanesReport;

const DEFAULT_PAGE: usize = 50;
const MAX_PAGE: usize = 1000;
const MAX_GUIDANCE_BYTES: usize = 64 << 10;

pub struct Service(pub Arc<Services>);

impl Service {
    async fn show(&self, item: &flow::Item) -> Reply<v1::Item> {
        Ok(Response::new(view::item(&self.0, item).await?))
    }

    async fn command(&self, caller: Caller, id: &str, command: Command) -> Reply<v1::Item> {
        let role = if matches!(command, Command::Approve { .. }) { Role::Approve } else { Role::Submit };
        let item = caller.item(&self.0, role, id).await?;
        self.show(&*self.0.intake.command(&item, caller.name, command).await?).await
    }
}

#[tonic::async_trait]
impl v1::operator_server::Operator for Service {
    type WatchStream = Streamed<v1::WatchResponse>;
    type DownloadStream = Streamed<v1::DownloadResponse>;

    async fn submit(&self, request: Request<v1::SubmitRequest>) -> Reply<v1::Item> {
        let caller = Caller::of(&request)?;
        let traceparent =
            view::text(request.metadata().get(trace::HEADER).and_then(|header| header.to_str().ok()));
        let v1::SubmitRequest { idempotency_key, repository, lane, lanes_yaml, ticket, criteria } =
            request.into_inner();
        let ticket = match ticket {
            Some(submit_request::Ticket::Number(number)) => TicketSource::Forge(number),
            Some(submit_request::Ticket::Text(submit_request::Text { title, body, labels })) => {
                TicketSource::Text { title, body, labels }
            }
            None => return Err(Status::invalid_argument("give the ticket, as `number` or `text`")),
        };
        caller.require_to_open(&self.0, Role::to_submit(&lanes_yaml), &repository)?;
        let submission = Submission {
            repository,
            lane: non_empty(lane),
            inline_lanes: non_empty(lanes_yaml),
            ticket,
            criteria,
            traceparent,
            command: None,
        };
        self.show(&*self.0.intake.submit(submission, non_empty(idempotency_key), caller.name).await?).await
    }

    async fn get(&self, request: Request<v1::ItemRequest>) -> Reply<v1::Item> {
        self.show(&*Caller::of(&request)?.item(&self.0, Role::View, &request.get_ref().id).await?).await
    }

    async fn list(&self, request: Request<v1::ListRequest>) -> Reply<v1::ListResponse> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let wanted = |state: &State| request.states().any(|wanted| wanted == view::state(*state));
        let states: Vec<_> = State::VARIANTS.iter().copied().filter(wanted).collect();
        let before = non_empty(request.page_token).map(|token| token.parse()).transpose()?;
        let size =
            if request.page_size == 0 { DEFAULT_PAGE } else { MAX_PAGE.min(request.page_size as usize) };
        let found = self.0.items.list(&states, before, size + 1).await?;
        let mut items = Vec::new();
        for item in found.iter().take(size).filter(|item| caller.sees(&item.request.repository)) {
            items.push(view::item(&self.0, item).await?);
        }
        let next_page_token =
            view::text(found.get(size - 1).filter(|_| found.len() > size).map(|last| last.id));
        Ok(Response::new(v1::ListResponse { items, next_page_token }))
    }

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Self::WatchStream> {
        let (caller, request) = (Caller::of(&request)?, request.into_inner());
        let id = caller.item(&self.0, Role::View, &request.id).await?.id;
        if request.until() != v1::Until::Now {
            self.0.items.attend_to(id).await?;
        }
        Ok(Response::new(watch::stream(self.0.clone(), id, request.skip as usize, request.until())))
    }

    async fn cancel(&self, request: Request<v1::ItemRequest>) -> Reply<v1::Item> {
        self.command(Caller::of(&request)?, &request.get_ref().id, Command::Cancel).await
    }

    async fn retry(&self, request: Request<v1::ItemRequest>) -> Reply<v1::Item> {
        self.command(Caller::of(&request)?, &request.get_ref().id, Command::Retry).await
    }

    async fn resume(&self, request: Request<v1::ResumeRequest>) -> Reply<v1::Item> {
        let caller = Caller::of(&request)?;
        let v1::ResumeRequest { id, guidance } = request.into_inner();
        self.command(caller, &id, Command::Resume { guidance: bounded(guidance)? }).await
    }

    async fn tell(&self, request: Request<v1::TellRequest>) -> Reply<v1::Item> {
        let caller = Caller::of(&request)?;
        let v1::TellRequest { id, text } = request.into_inner();
        if text.trim().is_empty() {
            return Err(Status::invalid_argument("the text is empty; write what the agent should hear"));
        }
        self.command(caller, &id, Command::Tell { text: bounded(text)? }).await
    }

    async fn approve(&self, request: Request<v1::ApproveItemRequest>) -> Reply<v1::Item> {
        let v1::ApproveItemRequest { id, tree } = request.get_ref();
        self.command(Caller::of(&request)?, id, Command::Approve { tree: tree.clone() }).await
    }

    async fn download(&self, request: Request<v1::DownloadRequest>) -> Reply<Self::DownloadStream> {
        let item = Caller::of(&request)?.item(&self.0, Role::View, &request.get_ref().id).await?;
        let chunks = match request.get_ref().artifact() {
            v1::Artifact::Diff => self.0.workspaces.patch(&item).await?,
            v1::Artifact::Trajectory => download::trajectory(&self.0, item.id).await?,
        };
        Ok(Response::new(super::chunked(chunks, |data| v1::DownloadResponse { data })))
    }

    async fn check_lanes(&self, request: Request<v1::CheckLanesRequest>) -> Reply<v1::CheckLanesResponse> {
        let caller = Caller::of(&request)?;
        let v1::CheckLanesRequest { repository, lane, labels } = request.into_inner();
        let enrolled = self.0.forges.enrolled().into_iter().map(|forge| forge.code.name().to_owned());
        let visible = enrolled.filter(|name| caller.sees(name));
        let mut reports = Vec::new();
        for repository in non_empty(repository).map_or_else(|| visible.collect(), |named| vec![named]) {
            caller.require_to_open(&self.0, Role::View, &repository)?;
            let check = async {
                let workspace = self.0.workspaces.open_as(&repository, &caller.name).await?;
                self.0.policies.check_lanes(&workspace, non_empty(lane.clone()), labels.clone()).await
            };
            let report = check.await.unwrap_or_else(LanesReport::failed);
            let json = serde_json::to_string(&report).map_err(unavailable)?;
            reports.push(v1::check_lanes_response::Report { repository, json });
        }
        Ok(Response::new(v1::CheckLanesResponse { reports }))
    }

    async fn pause_lane(&self, request: Request<v1::PauseLaneRequest>) -> Reply<v1::PauseLaneResponse> {
        let caller = Caller::of(&request)?;
        let v1::PauseLaneRequest { repository, lane, paused } = request.into_inner();
        caller.require_to_open(&self.0, Role::Admin, &repository)?;
        let by = caller.name;
        let workspace = self.0.workspaces.open(&repository).await?;
        match paused {
            true => self.0.pacer.pause(&workspace, &lane, &by).await?,
            false => self.0.pacer.resume(&workspace, &lane).await?,
        }
        tracing::info!(lane = flow::lane_key(&workspace.name, &lane), by, paused, "a lane's pause was set");
        Ok(Response::new(v1::PauseLaneResponse {}))
    }

    async fn accept_harness(
        &self,
        request: Request<v1::AcceptHarnessRequest>,
    ) -> Reply<v1::AcceptHarnessResponse> {
        let caller = Caller::of(&request)?;
        // A pin affects every repository that names it.
        caller.require_admin()?;
        let by = caller.name;
        let v1::AcceptHarnessRequest { pin, commit } = request.into_inner();
        self.0.policies.accept_harness(&pin, commit.parse()?).await?;
        tracing::info!(pin, commit, by, "a harness's moved tag was accepted");
        Ok(Response::new(v1::AcceptHarnessResponse {}))
    }
}

fn bounded(guidance: String) -> Result<String, Status> {
    match guidance.len() {
        ..=MAX_GUIDANCE_BYTES => Ok(guidance),
        _ => Err(Status::invalid_argument("the guidance is longer than 64 KiB; shorten it")),
    }
}
