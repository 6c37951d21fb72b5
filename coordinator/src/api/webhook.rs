//! Signed deliveries from a forge. One only ever prompts a fresh look.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::api::Services;
use crate::forge::webhook::Refusal;

/// The body is read before its signature can be checked, and polling covers what this turns away.
const MAX_BYTES: usize = 2 << 20;

pub fn routes(services: Arc<Services>) -> axum::Router {
    axum::Router::new()
        .route("/webhook", post(receive))
        .layer(DefaultBodyLimit::max(MAX_BYTES))
        .with_state(services)
}

async fn receive(
    State(services): State<Arc<Services>>,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, String) {
    match services.forges.webhook(&headers, &body) {
        Ok(delivery) => {
            let intake = services.intake.clone();
            services.runner.spawn(async move { intake.webhook(delivery).await });
            (StatusCode::ACCEPTED, String::new())
        }
        Err(refusal @ Refusal::Signature) => (StatusCode::UNAUTHORIZED, refusal.to_string()),
        Err(refusal) => (StatusCode::BAD_REQUEST, refusal.to_string()),
    }
}
