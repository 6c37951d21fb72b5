//! Who is calling.

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tonic::Status;

use crate::ids;

/// The listener that a call came in by.
#[derive(Clone)]
pub enum Door {
    /// Only the coordinator's own user can open it.
    Socket,
    Tcp {
        token_digest: String,
    },
}

impl Door {
    pub fn tcp(token: &SecretString) -> Self {
        Self::Tcp { token_digest: ids::digest(token.expose_secret()) }
    }
}

#[derive(Clone)]
pub struct Caller {
    /// Recorded with every change that it makes.
    pub name: String,
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Status> {
        request.extensions().get().cloned().ok_or_else(no_token)
    }
}

fn no_token() -> Status {
    Status::unauthenticated(
        "the token is missing or wrong; set GANTRY_TOKEN, or send `authorization: Bearer TOKEN`",
    )
}

pub async fn admit(State(door): State<Door>, mut request: Request, next: Next) -> Response {
    let name = match door {
        Door::Socket => "local",
        Door::Tcp { token_digest } => {
            let header = request.headers().get(http::header::AUTHORIZATION);
            let token = header.and_then(|header| header.as_bytes().strip_prefix(b"Bearer "));
            if !token.is_some_and(|token| ids::digest(token).as_bytes().ct_eq(token_digest.as_bytes()).into())
            {
                return no_token().into_http();
            }
            "admin"
        }
    };
    request.extensions_mut().insert(Caller { name: name.into() });
    next.run(request).await
}
