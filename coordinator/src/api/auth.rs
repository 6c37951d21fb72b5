//! Who is calling, and what they may do.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tonic::Status;

use super::{Limits, unavailable};
use crate::engine::Engine;
use crate::gate::Globs;
use crate::ids;
use crate::store::Holder;

/// The callers that need no stored token.
pub const BUILT_IN: [&str; 3] = ["local", "admin", "viewer"];

pub const BAD_INVITATION: &str =
    "the join token is wrong, used up or expired; `gantry workers invite` makes another";
const BAD_IDENTITY: &str =
    "its token is missing, wrong or revoked; join with a token from `gantry workers invite`";

/// The listener that a call came in by.
#[derive(Clone)]
pub enum Door {
    /// Only the coordinator's own user can open it.
    Socket,
    /// The configured token, and the one in the link that `gantry up` prints.
    Tcp { admin: Option<SecretString>, viewer: Option<SecretString> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    View,
    Submit,
    SubmitInline,
    Approve,
    Admin,
}

impl Role {
    pub const ALL: [Self; 5] = [Self::View, Self::Submit, Self::SubmitInline, Self::Approve, Self::Admin];

    pub fn name(self) -> &'static str {
        ["view", "submit", "submit-inline", "approve", "admin"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.name() == name)
    }
}

/// Who calls the worker service.
#[derive(Clone)]
pub enum Machine {
    /// An administrator, who may be any worker.
    Any,
    Joined {
        name: String,
        digest: String,
    },
}

/// A join token.
#[derive(Clone)]
pub struct Invitation {
    pub digest: String,
    pub created_by: String,
}

enum Bearer {
    Operator(Caller),
    Worker(Machine),
    Newcomer(Invitation),
}

/// What [`admit`] found the caller to be.
pub fn admitted<T: Clone + Send + Sync + 'static>(request: &tonic::Request<impl Sized>) -> Result<T, Status> {
    request.extensions().get().cloned().ok_or_else(no_token)
}

/// A person or a CI system.
#[derive(Clone)]
pub struct Caller {
    /// Recorded with every change that it makes.
    pub name: String,
    roles: Vec<Role>,
    /// Globs. Empty: every repository that is served.
    repositories: Vec<String>,
}

impl Caller {
    fn new(name: &str, role: Role) -> Self {
        Self { name: name.into(), roles: vec![role], repositories: Vec::new() }
    }

    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        admitted(request)
    }

    /// The empty name stands for every repository.
    pub fn sees(&self, repository: &str) -> bool {
        let matches = |glob: &String| {
            // `Globs` drops a pattern's leading slash, which here marks a path on this machine.
            let name = if glob.starts_with('/') { repository.strip_prefix('/') } else { Some(repository) };
            name.is_some_and(|name| Globs::new(std::slice::from_ref(glob)).matches(name.as_bytes()))
        };
        self.repositories.is_empty() || (!repository.is_empty() && self.repositories.iter().any(matches))
    }

    fn has(&self, role: Role) -> bool {
        let implies = |held: &Role| {
            matches!((*held, role), (Role::Admin, _) | (_, Role::View) | (Role::SubmitInline, Role::Submit))
        };
        self.roles.contains(&role) || self.roles.iter().any(implies)
    }

    pub fn require(&self, role: Role, repository: &str) -> Result<(), Status> {
        let denied = || {
            let scope = if repository.is_empty() { "every repository" } else { "this repository" };
            Status::permission_denied(format!(
                "the token `{}` lacks the role `{}` on {scope}",
                self.name,
                role.name()
            ))
        };
        (self.has(role) && self.sees(repository)).then_some(()).ok_or_else(denied)
    }

    /// A repository that is on no forge is reached with the coordinator's own access to disks and hosts,
    /// so only an administrator, or a token that names it, may use one.
    pub fn require_to_submit(&self, engine: &Engine, repository: &str, inline: bool) -> Result<(), Status> {
        self.require(
            if inline { Role::SubmitInline } else { Role::Submit },
            &engine.repository_name(repository),
        )?;
        self.require_enrolled(engine, repository)
    }

    pub fn require_enrolled(&self, engine: &Engine, repository: &str) -> Result<(), Status> {
        let is_named = !self.repositories.is_empty() && !repository.contains("..");
        if engine.forges.get(repository).is_some() || is_named {
            Ok(())
        } else {
            self.require(Role::Admin, repository)
        }
    }
}

fn no_token() -> Status {
    Status::unauthenticated(
        "the token is missing or wrong; set GANTRY_TOKEN, or send `authorization: Bearer TOKEN`",
    )
}

impl Door {
    /// The operator who holds a token.
    pub async fn identify(&self, engine: &Engine, token: Option<&[u8]>) -> Result<Caller, Status> {
        match self.bearer(engine, token).await?.ok_or_else(no_token)? {
            Bearer::Operator(caller) => Ok(caller),
            _ => Err(Status::permission_denied(
                "that token is a worker's; `gantry tokens create` makes others",
            )),
        }
    }

    /// The one place where a token becomes a caller, for gRPC and for the web page.
    async fn bearer(&self, engine: &Engine, token: Option<&[u8]>) -> Result<Option<Bearer>, Status> {
        let built_in = |name, role| Ok(Some(Bearer::Operator(Caller::new(name, role))));
        let Self::Tcp { admin, viewer } = self else { return built_in("local", Role::Admin) };
        let Some(digest) = token.map(ids::digest) else { return Ok(None) };
        for (known, name, role) in [(admin, "admin", Role::Admin), (viewer, "viewer", Role::View)] {
            let is_it =
                |known: &SecretString| ids::digest(known.expose_secret()).as_bytes().ct_eq(digest.as_bytes());
            if known.as_ref().is_some_and(|known| is_it(known).into()) {
                return built_in(name, role);
            }
        }
        Ok(engine.store.token(&digest).await.map_err(unavailable)?.map(|token| match token.holder {
            Holder::Operator { roles, repositories } => {
                let roles = roles.iter().filter_map(|role| Role::named(role)).collect();
                Bearer::Operator(Caller { name: token.name, roles, repositories })
            }
            Holder::Worker => Bearer::Worker(Machine::Joined { name: token.name, digest }),
            Holder::Newcomers { .. } => Bearer::Newcomer(Invitation { digest, created_by: token.created_by }),
        }))
    }
}

/// Lets each kind of token reach its own services and no others.
pub async fn admit(
    State((engine, door, limits)): State<(Arc<Engine>, Door, Arc<Limits>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let answer = async {
        let (header, uri) =
            (request.headers().get(http::header::AUTHORIZATION).cloned(), request.uri().clone());
        let token = header.as_ref().and_then(|header| header.as_bytes().strip_prefix(b"Bearer "));
        let found = request.extensions_mut();
        if uri.path().starts_with("/gantry.v1.Worker/") {
            found.insert(match door.bearer(&engine, token).await? {
                Some(Bearer::Worker(machine)) => machine,
                Some(Bearer::Operator(caller)) => caller.require(Role::Admin, "").map(|()| Machine::Any)?,
                _ => return Err(Status::unauthenticated(BAD_IDENTITY)),
            });
        } else if uri.path().starts_with("/gantry.v1.Joining/") {
            let Some(Bearer::Newcomer(invitation)) = door.bearer(&engine, token).await? else {
                return Err(Status::unauthenticated(BAD_INVITATION));
            };
            found.insert(invitation);
        } else {
            let caller = door.identify(&engine, token).await?;
            limits.call(&caller.name)?;
            found.insert(caller);
        }
        if uri.path() != "/gantry.v1.Operator/Watch" {
            return Ok(next.run(request).await);
        }
        let place = limits.watcher()?;
        let hold_place = move |frame| (frame, &place).0;
        Ok(next.run(request).await.map(|body| Body::new(body.map_frame(hold_place))))
    };
    answer.await.unwrap_or_else(Status::into_http)
}
