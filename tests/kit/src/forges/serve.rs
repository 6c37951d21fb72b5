//! What the servers here share: a runtime of their own, an HTTP client, and git.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use axum::serve::ListenerExt;
use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// The servers keep answering while a test blocks its own thread.
pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

/// A free loopback port, and its address as a URL.
pub fn listen() -> (std::net::TcpListener, String) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

pub fn serve(listener: std::net::TcpListener, router: axum::Router) -> AbortOnDropHandle<()> {
    listener.set_nonblocking(true).unwrap();
    AbortOnDropHandle::new(RUNTIME.spawn(async {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router).await.unwrap();
    }))
}

pub fn client() -> reqwest::Client {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, and this client speaks no TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    builder.redirect(reqwest::redirect::Policy::none()).build().unwrap()
}

/// Git, deaf to the user's configuration and proxies.
pub fn git_command(folder: &Path) -> Command {
    let mut git = Command::new("git");
    git.current_dir(folder).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    git.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_TERMINAL_PROMPT", "0")]);
    git.args(["-c", "user.name=Writer", "-c", "user.email=writer@example.invalid"]);
    git
}

/// What git printed, or its complaint.
pub fn try_git(folder: &Path, arguments: &[&str]) -> Result<String, String> {
    let output = git_command(folder).args(arguments).output().expect("git is on PATH");
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

pub fn git(folder: &Path, arguments: &[&str]) -> String {
    try_git(folder, arguments).unwrap_or_else(|error| panic!("git {}: {error}", arguments[0]))
}
