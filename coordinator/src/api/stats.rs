//! Statistics.

use std::sync::Arc;

use tonic::service::Routes;

use crate::engine::Engine;

pub fn add_service(routes: Routes, _engine: Arc<Engine>) -> Routes {
    routes
}
