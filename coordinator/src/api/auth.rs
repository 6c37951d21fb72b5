//! Who is calling, and what they may do.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tonic::Status;

use crate::engine::Engine;
use crate::gate::Globs;
use crate::ids;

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
        request.extensions().get().cloned().ok_or_else(no_token)
    }

    pub fn sees(&self, repository: &str) -> bool {
        self.repositories.is_empty() || Globs::new(&self.repositories).matches(repository.as_bytes())
    }

    fn has(&self, role: Role) -> bool {
        let implies = |held: &Role| {
            matches!((*held, role), (Role::Admin, _) | (_, Role::View) | (Role::SubmitInline, Role::Submit))
        };
        self.roles.contains(&role) || self.roles.iter().any(implies)
    }

    pub fn require(&self, role: Role, repository: &str) -> Result<(), Status> {
        let denied = || {
            Status::permission_denied(format!(
                "the token `{}` lacks the role {role:?} on this repository",
                self.name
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
    /// The one place where a token becomes a caller, for gRPC and for the web page.
    pub async fn identify(&self, _engine: &Engine, token: Option<&[u8]>) -> Result<Caller, Status> {
        let Self::Tcp { admin, viewer } = self else { return Ok(Caller::new("local", Role::Admin)) };
        let given = ids::digest(token.ok_or_else(no_token)?);
        let is = |known: &Option<SecretString>| {
            known.as_ref().is_some_and(|known| {
                ids::digest(known.expose_secret()).as_bytes().ct_eq(given.as_bytes()).into()
            })
        };
        match (is(admin), is(viewer)) {
            (true, _) => Ok(Caller::new("admin", Role::Admin)),
            (_, true) => Ok(Caller::new("viewer", Role::View)),
            _ => Err(no_token()),
        }
    }
}

pub async fn admit(
    State((engine, door)): State<(Arc<Engine>, Door)>,
    mut request: Request,
    next: Next,
) -> Response {
    let header = request.headers().get(http::header::AUTHORIZATION).cloned();
    match door
        .identify(&engine, header.as_ref().and_then(|header| header.as_bytes().strip_prefix(b"Bearer ")))
        .await
    {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(status) => status.into_http(),
    }
}
