//! Who is calling, and which services they may reach.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use futures::stream;
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tonic::Status;

use super::caller::{Caller, Role};
use crate::api::Services;
use crate::flow::LOCAL_ADMINISTRATOR;
use crate::ids;
use crate::tokens::{BUILT_IN, Holder};

const WATCH: &str = "/gantry.v1.Operator/Watch";

/// The streaming calls, which may outlast their token.
const STREAMS: [&str; 4] =
    [WATCH, "/gantry.v1.Operator/Download", "/gantry.v1.Worker/Attend", "/gantry.v1.Worker/FetchSource"];

/// How often the token of a stream with nothing to send is looked up again.
const RECHECK_EVERY: Duration = Duration::from_secs(2);

pub const BAD_JOIN_TOKEN: &str =
    "the join token is wrong, used up or expired; `gantry workers invite` makes another";
const BAD_IDENTITY: &str =
    "its token is missing, wrong or revoked; join with a token from `gantry workers invite`";

/// The listener that a call came in by.
#[derive(Clone)]
pub enum Listener {
    /// Only the coordinator's own user can open it.
    Socket,
    /// `admin` is the configured token, and `viewer` the one in the link that `gantry up` prints.
    Tcp { admin: Option<SecretString>, viewer: Option<SecretString> },
}

/// Who calls the worker service.
#[derive(Clone)]
pub enum WorkerIdentity {
    /// An administrator, who may be any worker.
    Any,
    Joined {
        name: String,
        digest: String,
    },
}

#[derive(Clone)]
pub struct JoinToken {
    pub digest: String,
    pub created_by: String,
}

/// The state of the middleware that checks tokens.
pub type AuthState = State<(Arc<Services>, Listener)>;

enum Bearer {
    Operator(Caller),
    Worker(WorkerIdentity),
    Joining(JoinToken),
}

/// The identity that [`admit`] attached to the request.
pub fn admitted<T: Clone + Send + Sync + 'static>(request: &tonic::Request<impl Sized>) -> Result<T, Status> {
    request.extensions().get().cloned().ok_or_else(no_token)
}

fn no_token() -> Status {
    Status::unauthenticated(
        "the token is missing or wrong; set GANTRY_TOKEN, or send `authorization: Bearer TOKEN`",
    )
}

impl Listener {
    /// Identifies an operator, and counts the call against their rate limit.
    pub async fn identify(&self, services: &Services, headers: &HeaderMap) -> Result<Caller, Status> {
        match self.bearer(services, headers).await?.ok_or_else(no_token)? {
            Bearer::Operator(caller) => services.limits.call(&caller.name).map(|()| caller),
            _ => Err(Status::permission_denied(
                "that token is a worker's; `gantry tokens create` makes others",
            )),
        }
    }

    /// The one place where a token becomes a caller, for gRPC and for the web page.
    async fn bearer(&self, services: &Services, headers: &HeaderMap) -> Result<Option<Bearer>, Status> {
        let built_in = |name: &str, role| {
            Ok(Some(Bearer::Operator(Caller { name: name.into(), roles: vec![role], repositories: vec![] })))
        };
        let Self::Tcp { admin, viewer } = self else { return built_in(LOCAL_ADMINISTRATOR, Role::Admin) };
        let Some(digest) = token_digest(headers) else { return Ok(None) };
        for (known, name, role) in [(admin, "admin", Role::Admin), (viewer, "viewer", Role::View)] {
            let is_it =
                |known: &SecretString| ids::digest(known.expose_secret()).as_bytes().ct_eq(digest.as_bytes());
            if known.as_ref().is_some_and(|known| is_it(known).into()) {
                return built_in(name, role);
            }
        }
        Ok(services.tokens.find(&digest).await?.map(|token| match token.holder {
            Holder::Operator { roles, repositories } => {
                let roles = roles.iter().filter_map(|role| role.parse().ok()).collect();
                Bearer::Operator(Caller { name: token.name, roles, repositories })
            }
            Holder::Worker => Bearer::Worker(WorkerIdentity::Joined { name: token.name, digest }),
            Holder::JoinToken { .. } => Bearer::Joining(JoinToken { digest, created_by: token.created_by }),
        }))
    }
}

fn token_digest(headers: &HeaderMap) -> Option<String> {
    headers.get(http::header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ").map(ids::digest)
}

/// Ends a stream once its token is revoked or expires. A failed lookup does not: revoking needs Redis too.
fn until_revoked(services: Arc<Services>, digest: String, body: Body) -> Body {
    let frames = stream::unfold(Some((services, digest, body)), async |open| {
        let (services, digest, mut body) = open?;
        loop {
            let frame = tokio::time::timeout(RECHECK_EVERY, body.frame()).await;
            if matches!(services.tokens.find(&digest).await, Ok(None)) {
                let mut trailers = HeaderMap::new();
                let status = Status::unauthenticated("the token has been revoked, or has expired");
                status.add_header(&mut trailers).ok()?;
                return Some((Ok(Frame::trailers(trailers)), None));
            } else if let Ok(frame) = frame {
                return Some((frame?, Some((services, digest, body))));
            }
        }
    });
    Body::new(StreamBody::new(frames))
}

/// Lets each kind of token reach its own services and no others.
pub async fn admit(State((services, listener)): AuthState, request: Request, next: Next) -> Response {
    let answer = async {
        let (mut parts, body) = request.into_parts();
        let (path, headers, found) = (parts.uri.path(), &parts.headers, &mut parts.extensions);
        // Only an operator's streams need rechecking: revoking a worker ends its session and its leases.
        let mut operator = None;
        if path.starts_with("/gantry.v1.Worker/") {
            found.insert(match listener.bearer(&services, headers).await? {
                Some(Bearer::Worker(identity)) => identity,
                Some(Bearer::Operator(caller)) => {
                    operator.insert(caller).require_admin().map(|()| WorkerIdentity::Any)?
                }
                _ => return Err(Status::unauthenticated(BAD_IDENTITY)),
            });
        } else if path.starts_with("/gantry.v1.Joining/") {
            let Some(Bearer::Joining(join_token)) = listener.bearer(&services, headers).await? else {
                return Err(Status::unauthenticated(BAD_JOIN_TOKEN));
            };
            found.insert(join_token);
        } else {
            found.insert(operator.insert(listener.identify(&services, headers).await?).clone());
        }
        let is_stored = operator.is_some_and(|caller| !BUILT_IN.contains(&caller.name.as_str()));
        let revocable = (is_stored && STREAMS.contains(&path)).then(|| token_digest(headers)).flatten();
        let permit = (path == WATCH).then(|| services.limits.watcher()).transpose()?;
        let mut response = next.run(Request::from_parts(parts, body)).await;
        // A response with its status in the headers has no body to cut short.
        if let Some(digest) = revocable.filter(|_| !response.headers().contains_key(Status::GRPC_STATUS)) {
            response = response.map(|body| until_revoked(services, digest, body));
        }
        if let Some(permit) = permit {
            // The body owns the permit, which is therefore released when the stream ends.
            response = response.map(|body| Body::new(body.map_frame(move |frame| (frame, &permit).0)));
        }
        Ok(response)
    };
    answer.await.unwrap_or_else(Status::into_http)
}
