//! Signed deliveries from a forge. One only ever prompts a fresh look.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::engine::Engine;
use crate::forge::webhook::Refusal;

/// The body is read before its signature can be checked, and polling covers what this turns away.
const MAX_BYTES: usize = 2 << 20;

pub fn routes(engine: Arc<Engine>) -> axum::Router {
    axum::Router::new()
        .route("/webhook", post(receive))
        .layer(DefaultBodyLimit::max(MAX_BYTES))
        .with_state(engine)
}

async fn receive(State(engine): State<Arc<Engine>>, headers: HeaderMap, body: Bytes) -> (StatusCode, String) {
    match engine.forges.webhook(&headers, &body) {
        Ok(delivery) => {
            engine.spawn(engine.clone().delivered(delivery));
            (StatusCode::ACCEPTED, String::new())
        }
        Err(refusal @ Refusal::Signature) => (StatusCode::UNAUTHORIZED, refusal.to_string()),
        Err(refusal) => (StatusCode::BAD_REQUEST, refusal.to_string()),
    }
}
