//! TLS in front of plain servers, reached directly or as an HTTP proxy.

use std::path::Path;
use std::sync::{Arc, Mutex};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

pub struct Front {
    pub port: u16,
    tunnels: Arc<Mutex<Vec<String>>>,
    _server: AbortOnDropHandle<()>,
}

impl Front {
    /// `folder` is from `gantry certs`. `route` gives the server's URL for the name in the TLS greeting.
    pub async fn start(folder: &Path, route: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        // It sets the process's TLS provider.
        crate::forges::client();
        let certificate = CertificateDer::from_pem_file(folder.join("server.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(folder.join("server.key")).unwrap();
        let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
        let config =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let config = config.unwrap().with_no_client_auth().with_single_cert(vec![certificate], key).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, tunnels) = (listener.local_addr().unwrap().port(), Arc::<Mutex<Vec<String>>>::default());
        let shared = Arc::new((TlsAcceptor::from(Arc::new(config)), tunnels.clone(), route));
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let shared = shared.clone();
                tokio::spawn(
                    async move { relay(BufReader::new(stream), &shared.0, &shared.1, &shared.2).await },
                );
            }
        });
        Self { port, tunnels, _server: AbortOnDropHandle::new(server) }
    }

    /// The `CONNECT` requests since the last call.
    pub fn take_tunnels(&self) -> String {
        std::mem::take(&mut *self.tunnels.lock().unwrap()).concat()
    }
}

async fn relay(
    mut stream: BufReader<TcpStream>,
    acceptor: &TlsAcceptor,
    tunnels: &Mutex<Vec<String>>,
    route: &impl Fn(&str) -> String,
) -> std::io::Result<()> {
    if stream.fill_buf().await?.starts_with(b"C") {
        let mut head = String::new();
        while stream.read_line(&mut head).await? > "\r\n".len() {}
        tunnels.lock().unwrap().push(head);
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    let mut stream = acceptor.accept(stream).await?;
    let url = route(stream.get_ref().1.server_name().unwrap_or_default());
    let mut server = TcpStream::connect(url.trim_start_matches("http://").trim_end_matches('/')).await?;
    tokio::io::copy_bidirectional(&mut stream, &mut server).await.map(drop)
}
