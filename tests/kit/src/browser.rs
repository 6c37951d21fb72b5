//! A headless Chromium, driven over WebDriver. It can reach nothing but 127.0.0.1.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::forges::client;
use crate::{Process, eventually, free_port, in_time};

const FLAGS: [&str; 7] = [
    "--headless",
    // Chromium's sandbox does not start as root or in most containers, and only our own page is loaded.
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// What WebDriver types as the Enter key.
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    session: String,
    driver: Process,
    _home: TempDir,
}

async fn try_post(url: &str, body: Value) -> Result<Value, Value> {
    let response = in_time(url, client().post(url).json(&body).send()).await.unwrap();
    let (status, mut answer) = (response.status(), response.json::<Value>().await.unwrap());
    if status.is_success() { Ok(answer["value"].take()) } else { Err(answer["value"].take()) }
}

async fn post(url: &str, body: Value) -> Value {
    try_post(url, body).await.unwrap_or_else(|error| panic!("{url}: {error}"))
}

impl Browser {
    pub async fn start() -> Self {
        let home = TempDir::new().unwrap();
        // Left to choose, it takes a port that is free for IPv6, and exits if it is not for IPv4.
        let (mut command, port) = (Command::new("chromedriver"), free_port());
        command.arg(format!("--port={port}")).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.env("HOME", home.path()).env("TMPDIR", home.path());
        let driver = Process::spawn(command);
        driver.line_with("started successfully").await;
        let url = format!("http://127.0.0.1:{port}/session");
        let wanted =
            json!({ "goog:chromeOptions": { "args": FLAGS }, "goog:loggingPrefs": { "browser": "SEVERE" } });
        let session = post(&url, json!({ "capabilities": { "alwaysMatch": wanted } })).await;
        let session = format!("{url}/{}", session["sessionId"].as_str().unwrap());
        Self { session, driver, _home: home }
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), body).await
    }

    pub async fn open(&self, url: &str) {
        self.call("url", json!({ "url": url })).await;
    }

    /// The value of a JavaScript expression.
    pub async fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({ "script": format!("return {expression}"), "args": [] })).await
    }

    /// The text of the first element that `selector` finds, once it holds `wanted`.
    pub async fn shows(&self, selector: &str, wanted: &str) -> String {
        let expression = format!("document.querySelector({})?.textContent", json!(selector));
        eventually(&format!("`{selector}` to show `{wanted}`"), async || {
            self.evaluate(&expression).await.as_str().filter(|text| text.contains(wanted)).map(String::from)
        })
        .await
    }

    /// Focuses an element, once it is there, and types.
    pub async fn press(&self, selector: &str, keys: &str) {
        let url = format!("{}/element", self.session);
        let attempt = async || {
            let found = try_post(&url, json!({ "using": "css selector", "value": selector })).await?;
            let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
            try_post(&format!("{url}/{element}/value"), json!({ "text": keys })).await
        };
        eventually(selector, async || {
            let Err(error) = attempt().await else { return Some(()) };
            // The page may redraw between the two calls.
            let may_pass = error["error"] == "no such element" || error["error"] == "stale element reference";
            assert!(may_pass, "{selector}: {error}");
            None
        })
        .await;
    }

    /// The console's errors since the last call: exceptions, failed requests and policy violations.
    pub async fn errors(&self) -> Value {
        self.call("se/log", json!({ "type": "browser" })).await
    }
}

impl Drop for Browser {
    /// The browser outlives its driver unless its session is ended.
    fn drop(&mut self) {
        let session = self.session.clone();
        let quit = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async { drop(client().delete(session).timeout(crate::DEADLINE).send().await) });
        };
        let _ = std::thread::spawn(quit).join();
        // The driver has no handler for the usual interrupt, which a background job ignores.
        self.driver.signal(Signal::TERM);
    }
}
