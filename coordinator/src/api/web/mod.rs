//! The read-only web page.

use std::sync::Arc;

use super::Door;
use crate::engine::Engine;

pub fn routes(_engine: Arc<Engine>, _door: Door) -> axum::Router {
    axum::Router::new()
}
