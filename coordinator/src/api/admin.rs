//! The services that manage tokens, workers and providers.

use std::sync::Arc;
use std::time::Duration;

use gantry_proto::v1::{self, change_worker_request::Change};
use strum::VariantNames;
use tonic::{Request, Response, Status};

use super::auth::{self, JoinToken};
use super::caller::{Caller, Role};
use super::{Reply, unavailable, view, worker};
use crate::api::Services;
use crate::dispatch::{AccountPause, WorkerBlock, WorkerChange, WorkerStatus};
use crate::gate::Globs;
use crate::ids;
use crate::tokens::{Enrolment, Holder, Token};

const MAX_REPOSITORIES: usize = 100;

pub struct Service(pub Arc<Services>);

/// The caller's name, if the caller is an administrator of every repository.
fn admin<T>(request: &Request<T>) -> Result<String, Status> {
    let caller = Caller::of(request)?;
    caller.require_admin().map(|()| caller.name)
}

impl From<Token> for v1::Token {
    fn from(token: Token) -> Self {
        let (roles, repositories) = match token.holder {
            Holder::Operator { roles, repositories } => (roles, repositories),
            Holder::JoinToken { .. } | Holder::Worker => (vec!["join".into()], Vec::new()),
        };
        let (created_at, expires_at) = (token.created.to_string(), view::text(token.expires));
        Self { name: token.name, roles, repositories, created_by: token.created_by, created_at, expires_at }
    }
}

fn pauses(pauses: Vec<AccountPause>) -> Reply<v1::ProviderPauses> {
    let shown = |pause: AccountPause| v1::ProviderPause {
        provider: pause.account.provider.name().into(),
        upstream: pause.account.upstream,
        account: pause.account.id,
        cause: pause.cause.to_string(),
        reason: pause.reason,
        since: pause.since.to_string(),
        next_try: pause.until.to_string(),
    };
    Ok(Response::new(v1::ProviderPauses { pauses: pauses.into_iter().map(shown).collect() }))
}

impl Service {
    async fn issue(
        &self,
        name: String,
        holder: Holder,
        expires_in_ms: Option<u64>,
        by: String,
    ) -> Result<(Option<v1::Token>, String), Status> {
        let issued = self.0.tokens.issue(&name, holder, expires_in_ms.map(Duration::from_millis), by).await?;
        let kind = if crate::tokens::BUILT_IN.contains(&name.as_str()) { "built-in token" } else { "token" };
        let taken =
            || Status::already_exists(format!("there is a {kind} named `{name}`; choose another name"));
        issued.map(|(token, secret)| (Some(token.into()), secret)).ok_or_else(taken)
    }
}

impl From<WorkerStatus> for v1::WorkerStatus {
    fn from(WorkerStatus { record, seen, block, running, is_gone }: WorkerStatus) -> Self {
        let (state, reason) = match block {
            _ if is_gone => ("gone", String::new()),
            Some(WorkerBlock { why, ends: Some(_) }) => ("quarantined", why),
            Some(WorkerBlock { why, ends: None }) => ("drained", why),
            None => (if record.paused.is_empty() { "ready" } else { "paused" }, record.paused),
        };
        Self {
            running,
            name: record.name,
            state: state.into(),
            reason,
            offers: record.offers.iter().map(ToString::to_string).collect(),
            slots: record.slots,
            last_seen: seen.to_string(),
        }
    }
}

fn validate(request: &v1::CreateTokenRequest) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
    if !(1..=64).contains(&request.name.len()) || !request.name.chars().all(is_plain) {
        Err("a token's name is 1 to 64 letters, digits, `-`, `_`, `.` and `@`".into())
    } else if request.roles.is_empty() || request.roles.iter().any(|role| role.parse::<Role>().is_err()) {
        Err(format!("give one or more of the roles {}", Role::VARIANTS.join(", ")))
    } else if request.repositories.len() > MAX_REPOSITORIES {
        Err(format!("a token names at most {MAX_REPOSITORIES} repositories; use a glob, such as acme/*"))
    } else {
        request.repositories.iter().try_for_each(|glob| Globs::validate(glob))
    }
}

#[tonic::async_trait]
impl v1::admin_server::Admin for Service {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::CreateTokenResponse> {
        let by = admin(&request)?;
        validate(request.get_ref()).map_err(Status::invalid_argument)?;
        let v1::CreateTokenRequest { name, roles, repositories, expires_in_ms } = request.into_inner();
        let (token, secret) =
            self.issue(name, Holder::Operator { roles, repositories }, expires_in_ms, by).await?;
        Ok(Response::new(v1::CreateTokenResponse { token, secret }))
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<v1::ListTokensResponse> {
        admin(&request)?;
        let tokens = self.0.tokens.list().await?;
        Ok(Response::new(v1::ListTokensResponse { tokens: tokens.into_iter().map(Into::into).collect() }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Reply<v1::RevokeTokenResponse> {
        let (by, name) = (admin(&request)?, &request.get_ref().name);
        if !self.0.tokens.revoke(name).await? {
            return Err(Status::not_found("there is no such token; `gantry tokens ls` lists them"));
        }
        tracing::info!(token = name, by, "a token was revoked");
        Ok(Response::new(v1::RevokeTokenResponse {}))
    }

    async fn invite(&self, request: Request<v1::InviteRequest>) -> Reply<v1::InviteResponse> {
        let (by, v1::InviteRequest { expires_in_ms, uses }) = (admin(&request)?, request.into_inner());
        if expires_in_ms == 0 || uses == 0 {
            return Err(Status::invalid_argument("a join token needs a lifetime and at least one use"));
        }
        let file = self.0.settings.tls.as_ref().and_then(|tls| tls.ca.as_deref());
        let authority = file.map(crate::tls::read).transpose().map_err(unavailable)?.unwrap_or_default();
        let name = format!("join-{}", &ids::token()[..8]);
        let (token, secret) =
            self.issue(name, Holder::JoinToken { max_uses: uses }, Some(expires_in_ms), by).await?;
        let authority = String::from_utf8_lossy(&authority).into();
        Ok(Response::new(v1::InviteResponse { token, secret, authority }))
    }

    async fn list_workers(&self, _: Request<v1::ListWorkersRequest>) -> Reply<v1::ListWorkersResponse> {
        let workers = self.0.fleet.workers().await?.into_iter().map(Into::into).collect();
        Ok(Response::new(v1::ListWorkersResponse { workers }))
    }

    async fn change_worker(
        &self,
        request: Request<v1::ChangeWorkerRequest>,
    ) -> Reply<v1::ChangeWorkerResponse> {
        let (by, change, name) = (admin(&request)?, request.get_ref().change(), &request.get_ref().name);
        let change = match change {
            Change::Drain => WorkerChange::Drain,
            Change::Resume => WorkerChange::Resume,
            Change::Revoke => WorkerChange::Revoke,
            Change::Unspecified => return Err(Status::invalid_argument("name the change")),
        };
        self.0.fleet.change_worker(name, change, &by).await?;
        tracing::info!(worker = name, ?change, by, "a worker's standing was changed");
        Ok(Response::new(v1::ChangeWorkerResponse {}))
    }

    async fn list_provider_pauses(
        &self,
        _: Request<v1::ListProviderPausesRequest>,
    ) -> Reply<v1::ProviderPauses> {
        pauses(self.0.accounts.pauses().await?)
    }

    async fn resume_provider(
        &self,
        request: Request<v1::ResumeProviderRequest>,
    ) -> Reply<v1::ProviderPauses> {
        let (by, name) = (admin(&request)?, &request.get_ref().provider);
        let provider = view::PROVIDERS.into_iter().find(|it| it.name() == name);
        if provider.is_none() && !name.is_empty() {
            return Err(Status::invalid_argument("the providers are anthropic and openai"));
        }
        let resumed = self.0.accounts.resume(provider).await?;
        tracing::info!(provider = name, by, accounts = resumed.len(), "a provider was resumed");
        pauses(resumed)
    }
}

#[tonic::async_trait]
impl v1::joining_server::Joining for Service {
    async fn join(&self, request: Request<v1::JoinRequest>) -> Reply<v1::JoinResponse> {
        let JoinToken { digest: join_digest, created_by: by } = auth::admitted(&request)?;
        let v1::JoinRequest { worker: name, token_digest } = request.into_inner();
        worker::check_name(&name)?;
        let digest: [u8; 32] = hex::FromHex::from_hex(token_digest)
            .map_err(|_| Status::invalid_argument("`token_digest` must be a SHA-256 in hex"))?;
        match self.0.tokens.enrol(&join_digest, &name, &hex::encode(digest), &by).await? {
            Enrolment::Done => {
                tracing::info!(worker = name, by, "a worker joined");
                Ok(Response::new(v1::JoinResponse {}))
            }
            Enrolment::NameTaken => Err(Status::already_exists(format!(
                "a worker named {name} is known already; run `gantry workers revoke {name}`, or use a new state folder"
            ))),
            Enrolment::UsedUp => Err(Status::unauthenticated(auth::BAD_JOIN_TOKEN)),
        }
    }
}
