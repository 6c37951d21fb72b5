//! The process's TLS provider, and TLS for the TCP listener.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{Stream, StreamExt};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::settings::Tls;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Also makes it the process's default, which HTTP, Redis and S3 clients need before they are built.
pub fn crypto() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().cloned().expect("one was just installed")
}

pub fn client_builder() -> reqwest::ClientBuilder {
    crypto();
    reqwest::Client::builder().user_agent(concat!("gantry/", env!("CARGO_PKG_VERSION")))
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn acceptor(tls: &Tls) -> Result<TlsAcceptor> {
    let (chain, key) = (read(&tls.certificate)?, read(&tls.key)?);
    let build = || {
        let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
        let builder = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        anyhow::Ok(builder.with_single_cert(chain, PrivateKeyDer::from_pem_slice(&key)?)?)
    };
    let mut config = build().context("`coordinator.tls` must name a PEM certificate and its own PEM key")?;
    // Forges deliver webhooks over HTTP/1.1.
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

/// Handshakes run side by side, so a silent caller delays nobody.
pub fn accept(
    acceptor: TlsAcceptor,
    connections: impl Stream<Item = io::Result<TcpStream>>,
) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
    let shake = move |connection: io::Result<TcpStream>| {
        let handshake = connection.map(|connection| acceptor.accept(connection));
        async { tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake.ok()?).await.ok()?.ok() }
    };
    connections.map(shake).buffer_unordered(usize::MAX).filter_map(|done| std::future::ready(done.map(Ok)))
}
