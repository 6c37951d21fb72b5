//! gRPC, webhooks and the web page. This layer converts, authorises and calls a service. It has no way to the store.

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
use tonic_health::ServingStatus::{NotServing, Serving};
use tonic_reflection::server::Builder as Reflection;

pub use auth::Listener;
pub use limits::Limits;
pub use view::providers;

use crate::Settings;
use crate::background::Supervisor;
use crate::dispatch::{Accounts, Fleet, Jobs};
use crate::error::Error;
use crate::forge::Forges;
use crate::ids::Malformed;
use crate::intake::Intake;
use crate::items::Items;
use crate::landing::Landing;
use crate::loader::PolicyLoader;
use crate::pacing::Pacer;
use crate::shadow::Shadows;
use crate::tokens::Tokens;
use crate::workspace::Workspaces;

/// A status travels in a header, which clients cut off at 8 KiB and which escaping can triple.
const MAX_STATUS_BYTES: usize = 2500;
const KEEPALIVE: Duration = Duration::from_secs(20);

/// The services that handlers call.
pub struct Services {
    pub(crate) settings: Arc<Settings>,
    pub(crate) supervisor: Supervisor,
    pub(crate) forges: Arc<Forges>,
    pub(crate) items: Arc<Items>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) policies: Arc<PolicyLoader>,
    pub(crate) fleet: Arc<Fleet>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) pacer: Arc<Pacer>,
    pub(crate) intake: Arc<Intake>,
    pub(crate) jobs: Jobs,
    pub(crate) landing: Landing,
    pub(crate) shadows: Shadows,
    pub(crate) tokens: Tokens,
    pub(crate) limits: Limits,
    /// Where a large report is spooled while it arrives.
    pub(crate) spool_dir: std::path::PathBuf,
}

type Reply<T> = Result<tonic::Response<T>, Status>;
type Streamed<T> = BoxStream<'static, Result<T, Status>>;

pub async fn serve<Io>(
    services: Arc<Services>,
    listener: Listener,
    connections: impl Stream<Item = std::io::Result<Io>>,
) where
    Io: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
{
    let served = async {
        let mut server = Server::builder().accept_http1(true).http2_keepalive_interval(Some(KEEPALIVE));
        anyhow::Ok(server.add_routes(routes(&services, listener)?).serve_with_incoming(connections).await?)
    };
    if let Err(error) = served.await {
        tracing::error!("stopped serving: {error:#}");
        services.supervisor.failing.send_modify(|count| *count += 1);
    }
}

fn routes(services: &Arc<Services>, listener: Listener) -> anyhow::Result<Routes> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let mut failing = services.supervisor.failing.subscribe();
    let mut report_health = async move || {
        let status = if *failing.borrow_and_update() == 0 { Serving } else { NotServing };
        for service in ["", v1::operator_server::SERVICE_NAME, v1::worker_server::SERVICE_NAME] {
            health.set_service_status(service, status).await;
        }
        failing.changed().await
    };
    services.supervisor.spawn(async move { while report_health().await.is_ok() {} });
    let reflection =
        || Reflection::configure().register_encoded_file_descriptor_set(gantry_proto::DESCRIPTOR);
    let routes = Routes::new(OperatorServer::new(operator::Service(services.clone())))
        .add_service(StatisticsServer::new(stats::Service(services.clone())))
        .add_service(AdminServer::new(admin::Service(services.clone())))
        .add_service(JoiningServer::new(admin::Service(services.clone())))
        .add_service(LandingServer::new(landing::Service(services.clone())))
        .add_service(ShadowServer::new(shadow::Service(services.clone())))
        .add_service(WorkerServer::new(worker::Service(services.clone())))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .into_axum_router()
        // The layer covers only the services above. Webhooks and the page make their own checks.
        .layer(axum::middleware::from_fn_with_state((services.clone(), listener.clone()), auth::admit))
        .merge(webhook::routes(services.clone()))
        .merge(web::routes(services.clone(), listener));
    Ok(Routes::from(routes).add_service(health_service))
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = crate::text::clip(&error.to_string(), MAX_STATUS_BYTES);
        match error {
            Error::NotFound(_) => Self::not_found(message),
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::Refused(_) => Self::failed_precondition(message),
            Error::Fenced => Self::aborted(message),
            Error::Exhausted(_) => Self::resource_exhausted(message),
            Error::Replaced | Error::Store(_) | Error::Unavailable(_) | Error::Unexpected(_) => {
                Self::unavailable(message)
            }
        }
    }
}

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// Protobuf writes an absent text as an empty one.
fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn unavailable(error: impl Into<anyhow::Error>) -> Status {
    Error::Unavailable(error.into()).into()
}

/// Splits chunks of any length so that each fits in one message.
fn chunked<T: Send + 'static>(chunks: crate::repo::Chunks, message: fn(bytes::Bytes) -> T) -> Streamed<T> {
    use futures::{StreamExt, TryStreamExt, stream};
    let split = move |bytes: bytes::Bytes| {
        let pieces = bytes.chunks(gantry_proto::CHUNK_BYTES).map(|piece| Ok(message(bytes.slice_ref(piece))));
        stream::iter(Vec::from_iter(pieces))
    };
    chunks.map_err(unavailable).map_ok(split).try_flatten().boxed()
}
