//! Starting and stopping a coordinator.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::TcpIncoming;

use crate::api::{self, Listener};
use crate::background::Supervisor;
use crate::metrics::Gauges;
use crate::secret::Secret;
use crate::store::{Blobs, OpenError, Store};
use crate::{Settings, tls, wiring};

/// The options of the program that runs a coordinator.
pub struct Host {
    /// A private folder for the socket, mirrors and blobs.
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// Set when only one worker can ever connect, to the providers that it offers.
    pub only_providers: Option<Vec<gantry_proto::v1::Provider>>,
    /// False for a coordinator started for one command, which polls no forge and works only on that command's items.
    pub is_standing: bool,
    /// Whether to make a link to the web page, with a loopback listener for it if there is no other.
    pub page: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Settings(String),
}

impl From<OpenError> for StartError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Unreachable { .. } | OpenError::Interrupted(_) => Self::Unreachable(error.to_string()),
            OpenError::Unfit(why) => Self::Settings(why),
        }
    }
}

/// Serves until it is dropped. It keeps no state that a restart would need.
pub struct Coordinator {
    supervisor: Supervisor,
    socket: PathBuf,
    url: Option<String>,
    viewer: Option<String>,
    _gauges: Arc<Gauges>,
    _lock: File,
}

fn bad_settings(error: impl Into<anyhow::Error>) -> StartError {
    StartError::Settings(format!("{:#}", error.into()))
}

impl Coordinator {
    pub async fn start(settings: Settings, host: Host) -> Result<Self, StartError> {
        let mistakes = settings.mistakes();
        if !mistakes.is_empty() {
            return Err(StartError::Settings(mistakes.join("\n")));
        }
        let tls_files = settings.listen.and(settings.tls.as_ref());
        let acceptor = tls_files.map(tls::acceptor).transpose().map_err(bad_settings)?;
        let forges = settings.open_forges().map_err(bad_settings)?;
        let viewer = host.page.then(crate::ids::token);
        let admin = settings.listen.map(|_| admin_token(&settings)).transpose().map_err(bad_settings)?;
        let tcp = match settings.listen.or(host.page.then(|| ([127, 0, 0, 1], 0).into())) {
            Some(address) => Some(listen(address).await.map_err(bad_settings)?),
            None => None,
        };
        let store = Store::open(&settings).await?;
        let (lock, socket) = listen_privately(&host).map_err(bad_settings)?;
        let blobs = Blobs::open(&settings, &host.state_dir, &store).await.map_err(bad_settings)?;

        store.migrate().await?;

        let (services, gauges) = wiring::start(settings, &host, store, blobs, forges);
        let supervisor = services.supervisor.clone();
        supervisor.spawn(api::serve(services.clone(), Listener::Socket, UnixListenerStream::new(socket)));
        let scheme = if acceptor.is_some() { "https" } else { "http" };
        let url = tcp.as_ref().and_then(|tcp| Some(format!("{scheme}://{}", tcp.local_addr().ok()?)));
        if let Some(socket) = tcp {
            let listener = Listener::Tcp { admin, viewer: viewer.as_deref().map(Into::into) };
            let plain = TcpIncoming::from(socket).with_nodelay(Some(true));
            match acceptor {
                Some(acceptor) => {
                    supervisor.spawn(api::serve(services, listener, tls::accept(acceptor, plain)))
                }
                None => supervisor.spawn(api::serve(services, listener, plain)),
            }
        }
        Ok(Self { supervisor, socket: host.socket, url, viewer, _gauges: gauges, _lock: lock })
    }

    /// The TCP listener's address, with the port that was chosen if the settings left that open.
    pub fn url(&self) -> Option<&str> {
        self.url.as_deref()
    }

    /// Opens the web page, read-only, for as long as this process runs.
    pub fn page_link(&self) -> Option<String> {
        Some(format!("{}/#token={}", self.url()?, self.viewer.as_ref()?))
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.supervisor.stop.cancel();
        let _ = std::fs::remove_file(&self.socket);
    }
}

fn admin_token(settings: &Settings) -> anyhow::Result<secrecy::SecretString> {
    let token = settings.token.clone().unwrap_or(Secret::Env { env: "GANTRY_TOKEN".into() });
    token.read().context("a TCP listener needs a token, in GANTRY_TOKEN or `coordinator.token`")
}

async fn listen(address: std::net::SocketAddr) -> anyhow::Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.map_err(|error| anyhow!("cannot listen on {address} ({error}); choose another address"))
}

fn listen_privately(host: &Host) -> anyhow::Result<(File, UnixListener)> {
    let folder = host.state_dir.display();
    std::fs::create_dir_all(&host.state_dir)
        .with_context(|| format!("cannot create the state folder {folder}"))?;
    let lock = File::create(host.state_dir.join("coordinator.lock"))?;
    lock.try_lock()
        .ok()
        .with_context(|| format!("another coordinator uses {folder}; stop it, or set another GANTRY_HOME"))?;
    // We have the lock, so an existing socket was left by a coordinator that died.
    let _ = std::fs::remove_file(&host.socket);
    let socket = UnixListener::bind(&host.socket)
        .with_context(|| format!("cannot listen on {}; set a shorter GANTRY_HOME", host.socket.display()))?;
    std::fs::set_permissions(&host.socket, std::fs::Permissions::from_mode(0o600))?;
    Ok((lock, socket))
}
