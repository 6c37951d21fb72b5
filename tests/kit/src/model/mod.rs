//! A scripted model behind real HTTP, for Anthropic Messages, OpenAI Responses and Chat Completions.

mod answer;
mod request;

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
pub use request::{Protocol, Request};
use tokio::{net::TcpListener, sync::watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

/// The key that [`Model::env`] gives to a worker.
pub const KEY: &str = "sk-made-up-model-key-5f0c1e7a";

/// What every answer counts as. The input leaves out cached tokens, and only Anthropic has cache writes.
pub const INPUT_TOKENS: u64 = 100;
pub const OUTPUT_TOKENS: u64 = 10;
pub const CACHE_READ_TOKENS: u64 = 30;
pub const CACHE_WRITE_TOKENS: u64 = 20;

#[derive(Clone, Debug)]
pub enum Reply {
    /// Calls the agent's shell tool.
    Shell(String),
    /// Calls the agent's editing tool. The path is relative to the checkout.
    Write {
        path: String,
        content: String,
    },
    /// Calls a tool by the name that the agent gave it.
    Tool(&'static str, serde_json::Value),
    /// Ends the turn.
    Text(String),
    Error {
        status: u16,
        headers: Vec<(String, String)>,
        message: String,
    },
    /// Sends nothing until [`Model::release`].
    Hang(Box<Reply>),
    /// Sends the first event of a stream, and the rest after [`Model::release`].
    Stall(Box<Reply>),
}

impl Reply {
    pub fn shell(command: impl Into<String>) -> Self {
        Self::Shell(command.into())
    }

    pub fn write(path: impl Into<String>, content: impl Into<String>) -> Self {
        Self::Write { path: path.into(), content: content.into() }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn error(status: u16, headers: &[(&str, &str)], message: impl Into<String>) -> Self {
        let headers = headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self::Error { status, headers, message: message.into() }
    }

    pub fn hang(self) -> Self {
        Self::Hang(Box::new(self))
    }

    pub fn stall(self) -> Self {
        Self::Stall(Box::new(self))
    }
}

/// Serves until it is dropped.
pub struct Model {
    url: String,
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

struct Shared {
    script: Box<dyn Fn(&Request) -> Reply + Send + Sync>,
    requests: watch::Sender<Vec<Arc<Request>>>,
    released: CancellationToken,
}

impl Model {
    pub async fn start(script: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST, script).await
    }

    /// `address` is one of this machine's.
    pub async fn start_on(
        address: Ipv4Addr,
        script: impl Fn(&Request) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let shared = Arc::new(Shared {
            script: Box::new(script),
            requests: watch::Sender::default(),
            released: CancellationToken::new(),
        });
        let app =
            Router::new().fallback(handle).layer(DefaultBodyLimit::disable()).with_state(shared.clone());
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, app).into_future()));
        Self { url, shared, _server: server }
    }

    /// Each turn runs its shell command and then ends with its text. Further turns repeat the last one.
    pub async fn turns(turns: &[(&str, &str)]) -> Self {
        let turns: Vec<_> =
            turns.iter().map(|&(command, text)| [Reply::shell(command), Reply::text(text)]).collect();
        let prompts = Mutex::new(Vec::new());
        Self::start(move |request| {
            let mut turn = request.turn;
            // mini-swe-agent cannot resume, so each new prompt counts as its next turn.
            if request.is_mini_swe() {
                let mut prompts = prompts.lock().unwrap();
                if prompts.last() != Some(&request.prompt) {
                    prompts.push(request.prompt.clone());
                }
                turn = prompts.len() - 1;
            }
            turns[turn.min(turns.len() - 1)][request.tool_results.len().min(1)].clone()
        })
        .await
    }

    /// The address without `/v1`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The variables that point a worker at this server for both providers.
    pub fn env(&self) -> [(&'static str, String); 4] {
        [
            ("ANTHROPIC_BASE_URL", self.url.clone()),
            ("ANTHROPIC_API_KEY", KEY.into()),
            ("OPENAI_BASE_URL", format!("{}/v1", self.url)),
            ("OPENAI_API_KEY", KEY.into()),
        ]
    }

    /// Every inference request so far, in order.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.shared.requests.borrow().clone()
    }

    /// The first request, past or future, that is `wanted`.
    pub async fn wait_for(&self, wanted: impl Fn(&Request) -> bool) -> Arc<Request> {
        let mut requests = self.shared.requests.subscribe();
        let mut found = None;
        let arrived = requests.wait_for(|all| {
            found = all.iter().find(|request| wanted(request)).cloned();
            found.is_some()
        });
        drop(crate::in_time("a request to the model", arrived).await);
        found.unwrap()
    }

    /// Lets every reply that hangs or stalls go on, now and later.
    pub fn release(&self) {
        self.shared.released.cancel();
    }
}

async fn handle(State(shared): State<Arc<Shared>>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    let protocol = match uri.path() {
        "/v1/messages" => Protocol::Messages,
        "/v1/responses" => Protocol::Responses,
        "/v1/chat/completions" => Protocol::Chat,
        "/v1/messages/count_tokens" => {
            return axum::Json(serde_json::json!({ "input_tokens": INPUT_TOKENS })).into_response();
        }
        _ => return StatusCode::NOT_FOUND.into_response(),
    };
    let Ok(body) = serde_json::from_slice(&body) else { return StatusCode::BAD_REQUEST.into_response() };
    let request = Arc::new(Request::parse(protocol, headers, body));
    let reply = (shared.script)(&request);
    shared.requests.send_modify(|all| all.push(request.clone()));
    answer::respond(&request, reply, shared.released.clone()).await
}
