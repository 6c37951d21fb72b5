//! A stateful stand-in for GitHub Enterprise Server, over real HTTP and real git.
//!
//! Gantry's calls under `/api/v3` are validated. The people use the same routes, and a few more, under `/people`.

mod app;
mod graphql;
mod issues;
mod pulls;
mod repo;
mod routes;
mod schema;
mod transport;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::extract::Request;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::Person;
use super::serve::{listen, serve};

pub struct GitHub {
    pub url: String,
    /// In the order of [`Person::ALL`].
    pub tokens: Vec<String>,
    world: Arc<Mutex<World>>,
    _folder: tempfile::TempDir,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct World {
    url: String,
    folder: std::path::PathBuf,
    repos: HashMap<String, repo::Repo>,
    grants: HashMap<String, Grant>,
    app_key: Option<Vec<u8>>,
    quota_used: u64,
    violations: Vec<String>,
}

/// What a token stands for.
#[derive(Clone)]
struct Grant {
    login: String,
    /// An App's token is good for one repository.
    only: Option<String>,
}

/// A call, with its path split and unescaped.
struct Call<'a> {
    who: &'a Grant,
    method: &'a str,
    path: &'a [&'a str],
    query: &'a HashMap<String, String>,
    body: &'a Value,
}

/// A status and a body; the error is a refusal.
type Answer = Result<(u16, Value), (u16, &'static str)>;

const NOT_FOUND: (u16, &str) = (404, "Not Found");
const FORBIDDEN: (u16, &str) = (403, "Resource not accessible by this token");

impl GitHub {
    pub fn start() -> Self {
        let (listener, url) = listen();
        let folder = tempfile::tempdir().unwrap();
        let tokens: Vec<_> = Person::ALL.iter().map(|_| new_token("ghp")).collect();
        let grants = tokens
            .iter()
            .cloned()
            .zip(Person::ALL.map(|person| Grant { login: person.login().into(), only: None }));
        let world = World {
            url: url.clone(),
            folder: folder.path().into(),
            grants: grants.collect(),
            ..World::default()
        };
        let world = Arc::new(Mutex::new(world));
        let shared = world.clone();
        let router = axum::Router::new().fallback(|request: Request| async move {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
            tokio::task::spawn_blocking(move || transport::respond(&shared, &head, &body)).await.unwrap()
        });
        Self { url, tokens, world, _folder: folder, _server: serve(listener, router) }
    }

    /// Writes the App's private key to `key_file`, and returns the App's id.
    pub fn install_app(&self, key_file: &Path) -> u64 {
        self.world.lock().unwrap().app_key = Some(app::generate_key(key_file));
        app::ID
    }

    pub fn expire_app_tokens(&self) {
        self.world.lock().unwrap().grants.retain(|_, grant| grant.only.is_none());
    }
}

impl Drop for GitHub {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let violations = &self.world.lock().expect("the stand-in panicked").violations;
            assert!(violations.is_empty(), "traffic that GitHub would not have:\n{}", violations.join("\n"));
        }
    }
}

fn new_token(prefix: &str) -> String {
    format!("{prefix}_{}", std::iter::repeat_with(fastrand::alphanumeric).take(36).collect::<String>())
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn time(seconds: u64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

fn user(login: &str) -> Value {
    json!({ "login": login })
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
