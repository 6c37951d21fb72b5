//! A package server with one tiny library each for Go, Rust, Python and Node, and a project that uses each.

mod archive;
mod libraries;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// The public hosts that the server stands in for.
pub const HOSTS: [&str; 6] = [
    "proxy.golang.org",
    "index.crates.io",
    "static.crates.io",
    "pypi.org",
    "files.pythonhosted.org",
    "registry.npmjs.org",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Go,
    Rust,
    Python,
    Node,
}

impl Language {
    pub const ALL: [Self; 4] = [Self::Go, Self::Rust, Self::Python, Self::Node];
}

/// Paths and contents.
pub type Files = Vec<(&'static str, String)>;

/// Serves until it is dropped.
pub struct Packages {
    url: String,
    shared: Arc<Shared>,
    projects: [Files; 4],
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

struct Shared {
    /// By host and path.
    served: BTreeMap<String, Vec<u8>>,
    authorization: Option<String>,
    requests: AtomicUsize,
}

impl Packages {
    /// With a `token`, every request must carry it as `Bearer`.
    pub async fn start(token: Option<&str>) -> Self {
        let mut served = BTreeMap::new();
        let projects = Language::ALL.map(|language| libraries::publish(language, &mut served));
        let authorization = token.map(|token| format!("Bearer {token}"));
        let shared = Arc::new(Shared { served, authorization, requests: AtomicUsize::new(0) });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let app = Router::new().fallback(handle).with_state(shared.clone());
        let server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, app).into_future()));
        Self { url, shared, projects, _server: server }
    }

    /// The worker's `egress.mirrors` that send each of [`HOSTS`] here.
    pub fn mirrors(&self) -> BTreeMap<String, String> {
        HOSTS.iter().map(|&host| (host.into(), format!("{}/{host}", self.url))).collect()
    }

    /// A project, with its lockfile, whose one test passes once the library `gantrygreet` is installed.
    pub fn project(&self, language: Language) -> &Files {
        &self.projects[language as usize]
    }

    pub fn requests(&self) -> usize {
        self.shared.requests.load(Ordering::SeqCst)
    }
}

async fn handle(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap) -> Response {
    shared.requests.fetch_add(1, Ordering::SeqCst);
    let sent = headers.get("authorization").and_then(|value| value.to_str().ok());
    if shared.authorization.is_some() && sent != shared.authorization.as_deref() {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let Some(content) = shared.served.get(uri.path().trim_start_matches('/')) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let content_type = if uri.path().ends_with('/') { "text/html" } else { "application/octet-stream" };
    ([("content-type", content_type)], content.clone()).into_response()
}
