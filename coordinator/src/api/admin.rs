//! The services that manage tokens, workers and providers.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use gantry_proto::v1::{self, change_worker_request::Change};
use tonic::{Request, Response, Status};

use super::auth::{self, Invitation};
use super::caller::{Caller, Role};
use super::{Reply, unavailable, view, worker};
use crate::engine::Engine;
use crate::gate::Globs;
use crate::ids::{self, Time};
use crate::policy::Provider;
use crate::store::{AccountPause, Bar, Enrolment, Holder, KnownWorker, Token};

const MAX_REPOSITORIES: usize = 100;

pub struct Service(pub Arc<Engine>);

/// The administrator's name.
fn admin<T>(request: &Request<T>) -> Result<String, Status> {
    let caller = Caller::of(request)?;
    caller.require(Role::Admin, "").map(|()| caller.name)
}

impl From<Token> for v1::Token {
    fn from(token: Token) -> Self {
        let (roles, repositories) = match token.holder {
            Holder::Operator { roles, repositories } => (roles, repositories),
            Holder::Newcomers { .. } | Holder::Worker => (vec!["join".into()], Vec::new()),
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
        cause: pause.cause.name().into(),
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
        let (secret, created) = (format!("gantry_{}", ids::token()), self.0.store.now());
        let expires = expires_in_ms.map(|ms| created + Duration::from_millis(ms));
        let token = Token { name, holder, created_by: by, created, expires };
        if auth::BUILT_IN.contains(&token.name.as_str())
            || !self.0.store.add_token(&ids::digest(&secret), &token).await.map_err(unavailable)?
        {
            let why = format!("there is a token named `{}`; choose another name", token.name);
            return Err(Status::already_exists(why));
        }
        tracing::info!(token = token.name, by = token.created_by, "a token was made");
        Ok((Some(token.into()), secret))
    }

    async fn status(&self, worker: KnownWorker) -> anyhow::Result<v1::WorkerStatus> {
        let KnownWorker { record, seen, bar } = worker;
        let (state, reason) = match bar {
            _ if self.0.store.now().since(seen) > self.0.settings.lease.0 => ("gone", String::new()),
            Some(Bar { why, ends: Some(_) }) => ("quarantined", why),
            Some(Bar { why, ends: None }) => ("drained", why),
            None => (if record.paused.is_empty() { "ready" } else { "paused" }, record.paused),
        };
        Ok(v1::WorkerStatus {
            running: self.0.store.jobs_held(&record.name).await?,
            name: record.name,
            state: state.into(),
            reason,
            offers: record.offers.iter().map(ToString::to_string).collect(),
            slots: record.slots,
            last_seen: seen.to_string(),
        })
    }
}

fn mistake(request: &v1::CreateTokenRequest) -> Option<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
    if !(1..=64).contains(&request.name.len()) || !request.name.chars().all(is_plain) {
        Some("a token's name is 1 to 64 letters, digits, `-`, `_`, `.` and `@`".into())
    } else if request.roles.is_empty() || request.roles.iter().any(|role| Role::named(role).is_none()) {
        Some(format!("give one or more of the roles {}", Role::ALL.map(Role::name).join(", ")))
    } else if request.repositories.len() > MAX_REPOSITORIES {
        Some(format!("a token names at most {MAX_REPOSITORIES} repositories; use a glob, such as acme/*"))
    } else {
        request.repositories.iter().find_map(|glob| Globs::validate(glob).err())
    }
}

#[tonic::async_trait]
impl v1::admin_server::Admin for Service {
    async fn create_token(&self, request: Request<v1::CreateTokenRequest>) -> Reply<v1::CreateTokenResponse> {
        let by = admin(&request)?;
        mistake(request.get_ref()).map_or(Ok(()), |why| Err(Status::invalid_argument(why)))?;
        let v1::CreateTokenRequest { name, roles, repositories, expires_in_ms } = request.into_inner();
        let (token, secret) =
            self.issue(name, Holder::Operator { roles, repositories }, expires_in_ms, by).await?;
        Ok(Response::new(v1::CreateTokenResponse { token, secret }))
    }

    async fn list_tokens(&self, request: Request<v1::ListTokensRequest>) -> Reply<v1::ListTokensResponse> {
        admin(&request)?;
        let tokens = self.0.store.tokens().await.map_err(unavailable)?;
        Ok(Response::new(v1::ListTokensResponse { tokens: tokens.into_iter().map(Into::into).collect() }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Reply<v1::RevokeTokenResponse> {
        let (by, name) = (admin(&request)?, &request.get_ref().name);
        if !self.0.store.revoke_token(name).await.map_err(unavailable)? {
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
            self.issue(name, Holder::Newcomers { most: uses }, Some(expires_in_ms), by).await?;
        Ok(Response::new(v1::InviteResponse {
            token,
            secret,
            authority: String::from_utf8_lossy(&authority).into(),
        }))
    }

    async fn list_workers(&self, _: Request<v1::ListWorkersRequest>) -> Reply<v1::ListWorkersResponse> {
        let known = self.0.store.workers(Time(0)).await.map_err(unavailable)?;
        let mut workers =
            try_join_all(known.into_iter().map(|it| self.status(it))).await.map_err(unavailable)?;
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Response::new(v1::ListWorkersResponse { workers }))
    }

    async fn change_worker(
        &self,
        request: Request<v1::ChangeWorkerRequest>,
    ) -> Reply<v1::ChangeWorkerResponse> {
        let (by, change, name) = (admin(&request)?, request.get_ref().change(), &request.get_ref().name);
        let set_bar = async |bar| {
            let unknown = || Status::not_found("there is no such worker; `gantry workers ls` lists them");
            self.0.store.set_bar(name, bar).await.map_err(unavailable)?.then_some(()).ok_or_else(unknown)
        };
        match change {
            Change::Drain => set_bar(Some(Bar { why: format!("{by} drained it"), ends: None })).await?,
            Change::Resume => set_bar(None).await?,
            Change::Revoke => {
                let held = self.0.store.revoke_worker(name).await.map_err(unavailable)?.ok_or_else(|| {
                    Status::not_found(
                        "no worker of that name joined with a join token; any other can be drained",
                    )
                })?;
                held.into_iter().for_each(|lease| self.0.give_up(lease, format!("{by} revoked its worker")));
            }
            Change::Unspecified => return Err(Status::invalid_argument("name the change")),
        }
        tracing::info!(worker = name, ?change, by, "a worker's standing was changed");
        Ok(Response::new(v1::ChangeWorkerResponse {}))
    }

    async fn list_provider_pauses(
        &self,
        _: Request<v1::ListProviderPausesRequest>,
    ) -> Reply<v1::ProviderPauses> {
        pauses(self.0.account_pauses().await?)
    }

    async fn resume_provider(
        &self,
        request: Request<v1::ResumeProviderRequest>,
    ) -> Reply<v1::ProviderPauses> {
        let (by, name) = (admin(&request)?, &request.get_ref().provider);
        let provider = [Provider::Anthropic, Provider::Openai].into_iter().find(|it| it.name() == name);
        if provider.is_none() && !name.is_empty() {
            return Err(Status::invalid_argument("the providers are anthropic and openai"));
        }
        let resumed = self.0.resume_accounts(provider).await?;
        tracing::info!(provider = name, by, accounts = resumed.len(), "a provider was resumed");
        pauses(resumed)
    }
}

#[tonic::async_trait]
impl v1::joining_server::Joining for Service {
    async fn join(&self, request: Request<v1::JoinRequest>) -> Reply<v1::JoinResponse> {
        let invitation: Invitation = auth::admitted(&request)?;
        let v1::JoinRequest { worker: name, token_digest } = request.into_inner();
        worker::check_name(&name)?;
        let digest: [u8; 32] = hex::FromHex::from_hex(token_digest)
            .map_err(|_| Status::invalid_argument("`token_digest` must be a SHA-256 in hex"))?;
        let (store, created_by) = (&self.0.store, invitation.created_by);
        let token = Token { name, holder: Holder::Worker, created_by, created: store.now(), expires: None };
        match store.enrol(&invitation.digest, &hex::encode(digest), &token).await.map_err(unavailable)? {
            Enrolment::Done => {
                tracing::info!(worker = token.name, by = token.created_by, "a worker joined");
                Ok(Response::new(v1::JoinResponse {}))
            }
            Enrolment::NameTaken => Err(Status::already_exists(format!(
                "a worker named {0} is known already; run `gantry workers revoke {0}`, or use a new state folder",
                token.name
            ))),
            Enrolment::UsedUp => Err(Status::unauthenticated(auth::BAD_INVITATION)),
        }
    }
}
