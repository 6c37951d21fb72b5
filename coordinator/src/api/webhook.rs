//! Signed deliveries from a forge. A delivery is never trusted as evidence: it only prompts a read from the API.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::api::Services;
use crate::forge::webhook::Refusal;

/// Bounds what an unsigned sender can make us read. Polling finds any change whose delivery is larger.
const MAX_BYTES: usize = 2 << 20;

pub fn routes(services: Arc<Services>) -> axum::Router {
    let receive = post(receive).layer(DefaultBodyLimit::max(MAX_BYTES));
    axum::Router::new().route("/webhook", receive).with_state(services)
}

async fn receive(
    State(services): State<Arc<Services>>,
    headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, String) {
    match services.forges.webhook(&headers, &body) {
        Ok(delivery) => {
            let intake = services.intake.clone();
            services.supervisor.spawn(async move { intake.webhook(delivery).await });
            (StatusCode::ACCEPTED, String::new())
        }
        Err(refusal @ Refusal::Signature) => (StatusCode::UNAUTHORIZED, refusal.to_string()),
        Err(refusal) => (StatusCode::BAD_REQUEST, refusal.to_string()),
    }
}
