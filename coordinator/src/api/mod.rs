//! gRPC and webhooks. This layer alone knows the wire format, and turns it into domain types at once.

mod admin;
mod auth;
mod caller;
mod download;
mod job;
mod landing;
mod limits;
mod operator;
mod report;
mod shadow;
mod stats;
mod view;
mod watch;
mod web;
mod webhook;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use futures::stream::BoxStream;
use gantry_proto::v1;
use gantry_proto::v1::operator_server::OperatorServer;
use gantry_proto::v1::statistics_server::StatisticsServer;
use gantry_proto::v1::worker_server::WorkerServer;
use gantry_proto::v1::{admin_server::AdminServer, joining_server::JoiningServer};
use gantry_proto::v1::{landing_server::LandingServer, shadow_server::ShadowServer};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::Status;
use tonic::service::Routes;
use tonic::transport::server::{Connected, Server};
use tonic_health::ServingStatus;

pub use auth::Door;
pub use limits::Limits;

use crate::engine::{Engine, Error};
use crate::ids::Malformed;

type Reply<T> = Result<tonic::Response<T>, Status>;
type Streamed<T> = BoxStream<'static, Result<T, Status>>;

pub async fn serve<Io>(
    engine: Arc<Engine>,
    door: Door,
    limits: Arc<Limits>,
    connections: impl Stream<Item = std::io::Result<Io>>,
) where
    Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
{
    let failing = engine.failing.clone();
    let served = async {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(gantry_proto::DESCRIPTOR)
        };
        let (health, health_service) = tonic_health::server::health_reporter();
        let mut failing = engine.failing.subscribe();
        let mut report_health = async move || {
            let status = if *failing.borrow_and_update() == 0 {
                ServingStatus::Serving
            } else {
                ServingStatus::NotServing
            };
            for service in ["", v1::operator_server::SERVICE_NAME, v1::worker_server::SERVICE_NAME] {
                health.set_service_status(service, status).await;
            }
            failing.changed().await
        };
        engine.spawn(async move { while report_health().await.is_ok() {} });
        let guarded = Routes::new(OperatorServer::new(operator::Service(engine.clone())))
            .add_service(StatisticsServer::new(stats::Service(engine.clone())))
            .add_service(AdminServer::new(admin::Service(engine.clone())))
            .add_service(JoiningServer::new(admin::Service(engine.clone())))
            .add_service(LandingServer::new(landing::Service(engine.clone())))
            .add_service(ShadowServer::new(shadow::Service(engine.clone())))
            .add_service(WorkerServer::new(worker::Service(engine.clone())))
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?)
            .into_axum_router()
            .layer(axum::middleware::from_fn_with_state(
                (engine.clone(), door.clone(), limits.clone()),
                auth::admit,
            ));
        let routes = Routes::from(
            guarded.merge(webhook::routes(engine.clone())).merge(web::routes(engine, door, limits)),
        )
        .add_service(health_service);
        Server::builder()
            .accept_http1(true)
            .http2_keepalive_interval(Some(Duration::from_secs(20)))
            .add_routes(routes)
            .serve_with_incoming(connections)
            .await?;
        anyhow::Ok(())
    };
    if let Err(error) = served.await {
        tracing::error!("stopped serving: {error:#}");
        failing.send_modify(|count| *count += 1);
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        // A status travels in a header, which clients cut off at 8 KiB and which escaping can triple.
        let message = crate::text::clip(&error.to_string(), 2500);
        match error {
            Error::NotFound(_) => Self::not_found(message),
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::Refused(_) => Self::failed_precondition(message),
            Error::Fenced => Self::aborted(message),
            Error::Unavailable(error) if error.is::<crate::store::QueueFull>() => {
                Self::resource_exhausted(message)
            }
            Error::Replaced | Error::Unavailable(_) => Self::unavailable(message),
        }
    }
}

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// A text field that was filled in.
fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn unavailable(error: impl Into<anyhow::Error>) -> Status {
    Error::from(error.into()).into()
}

/// Bytes of any length, in pieces that fit a message.
fn in_pieces<T: Send + 'static>(chunks: crate::repo::Chunks, message: fn(bytes::Bytes) -> T) -> Streamed<T> {
    use futures::{StreamExt, TryStreamExt, stream};
    let split = move |bytes: bytes::Bytes| {
        let pieces: Vec<_> = bytes
            .chunks(gantry_proto::CHUNK_BYTES)
            .map(|piece| Ok(message(bytes.slice_ref(piece))))
            .collect();
        stream::iter(pieces)
    };
    chunks.map_err(unavailable).map_ok(split).try_flatten().boxed()
}
