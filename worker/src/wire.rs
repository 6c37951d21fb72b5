//! The HTTP plumbing that the gateway and set-up's proxy share.

use std::{convert::Infallible, io, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_HEAD_BYTES: usize = 64 << 10;

pub type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// Serves HTTP/1.1 until the connection closes or is upgraded.
pub async fn serve<F: Future<Output = Reply> + Send>(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request<Incoming>) -> F + Send,
) {
    let service = service_fn(move |request| {
        let reply = answer(request);
        async { Ok::<_, Infallible>(reply.await) }
    });
    let mut server = http1::Builder::new();
    let connection = server.max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(io), service);
    if let Err(error) = connection.with_upgrades().await {
        tracing::debug!(%error, "a container's connection broke");
    }
}

pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the gRPC stack already uses it")]
pub fn crypto() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Starts a client that follows no redirect, which could carry a credential to another host.
pub fn client() -> reqwest::ClientBuilder {
    // This fails only when a provider is already installed.
    let _ = crypto().install_default();
    reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT)
}

/// The error with its causes, and without the URL, which may contain a password.
pub fn describe(error: reqwest::Error) -> anyhow::Error {
    error.without_url().into()
}
