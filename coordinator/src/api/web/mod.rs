//! The read-only web page. Its files contain no data and need no token; everything under `/api` needs one.

mod data;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::{StatusCode, header};
use tonic::{Code, Status};

use super::auth::{AuthState, Listener};
use crate::api::Services;

const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Each file's path, type and content.
const FILES: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/base.css", STYLE, include_str!("page/base.css")),
    ("/views.css", STYLE, include_str!("page/views.css")),
    ("/api.js", SCRIPT, include_str!("page/api.js")),
    ("/app.js", SCRIPT, include_str!("page/app.js")),
    ("/board.js", SCRIPT, include_str!("page/board.js")),
    ("/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/format.js", SCRIPT, include_str!("page/format.js")),
    ("/item.js", SCRIPT, include_str!("page/item.js")),
    ("/stats.js", SCRIPT, include_str!("page/stats.js")),
    ("/workers.js", SCRIPT, include_str!("page/workers.js")),
];

/// With trusted types required and none allowed, the browser itself refuses to turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 7] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

pub fn routes(services: Arc<Services>, listener: Listener) -> Router {
    let mut routes = Router::new()
        .route("/api/board", get(data::board))
        .route("/api/items/{id}", get(data::item))
        .route("/api/items/{id}/diff", get(data::diff))
        .route("/api/stats", get(data::stats))
        .route("/api/workers", get(data::workers))
        .route_layer(from_fn_with_state((services.clone(), listener), admit))
        .with_state(services);
    for (path, kind, content) in FILES {
        routes = routes.route(path, get(([(header::CONTENT_TYPE, kind)], content)));
    }
    routes.route_layer(map_response(async |response: Response| (HEADERS, response)))
}

async fn admit(
    State((services, listener)): AuthState,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let caller = listener.identify(&services, request.headers()).await?;
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

/// A gRPC status, answered as plain HTTP.
struct HttpError(Status);

impl<T: Into<Status>> From<T> for HttpError {
    fn from(error: T) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let code = match self.0.code() {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        let challenge = (code == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (code, challenge, self.0.message().to_owned()).into_response()
    }
}
