//! A proxy in front of a forge that records API calls and makes them fail.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use tokio_util::task::AbortOnDropHandle;

use super::serve::{client, listen, serve};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// 503, and the forge never sees the call.
    Before,
    /// The call takes effect, and the caller gets 504.
    After,
    /// 429, with `Retry-After`.
    RateLimit { seconds: u32 },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub method: String,
    /// With the query.
    pub path: String,
    /// What the caller got; 0 until then.
    pub status: u16,
}

/// Git's transfers pass through uncounted.
pub struct Proxy {
    pub(super) url: String,
    state: Arc<Mutex<State>>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    calls: Vec<Call>,
    faults: HashMap<usize, Fault>,
    faults_by_method: HashMap<String, Fault>,
    down: bool,
    git_released: Option<tokio_util::sync::CancellationToken>,
}

impl Proxy {
    pub(super) fn start(upstream: &str) -> Self {
        let (listener, url) = listen();
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::new((state.clone(), client(), upstream.to_owned()));
        let router = axum::Router::new()
            .fallback(|request| async move { relay(&shared.0, &shared.1, &shared.2, request).await });
        Self { url, state, _server: serve(listener, router) }
    }

    /// Every API call so far, in order of arrival. On GitHub, a 304 costs no quota.
    pub fn calls(&self) -> Vec<Call> {
        self.state.lock().unwrap().calls.clone()
    }

    /// Fails one API call, after letting `skip` more through.
    pub fn fail(&self, skip: usize, fault: Fault) {
        let mut state = self.state.lock().unwrap();
        let index = state.calls.len() + skip;
        state.faults.insert(index, fault);
    }

    /// Fails the next API call with this method.
    pub fn fail_next(&self, method: &str, fault: Fault) {
        self.state.lock().unwrap().faults_by_method.insert(method.into(), fault);
    }

    /// Git's requests get no answer until the result is dropped.
    pub fn hold_git(&self) -> tokio_util::sync::DropGuard {
        self.state.lock().unwrap().git_released.insert(Default::default()).clone().drop_guard()
    }

    /// While it is down, everything fails with 503, git included.
    pub fn set_down(&self, down: bool) {
        self.state.lock().unwrap().down = down;
    }
}

async fn relay(state: &Mutex<State>, client: &reqwest::Client, upstream: &str, request: Request) -> Response {
    let path = request.uri().path_and_query().unwrap().to_string();
    let held = state.lock().unwrap().git_released.clone().filter(|_| !path.starts_with("/api/"));
    futures::future::OptionFuture::from(held.map(|released| released.cancelled_owned())).await;
    let (index, fault) = {
        let mut state = state.lock().unwrap();
        let index = path.starts_with("/api/").then_some(state.calls.len());
        state.calls.extend(index.map(|_| Call {
            method: request.method().to_string(),
            path: path.clone(),
            status: 0,
        }));
        let fault = match index {
            _ if state.down => Some(Fault::Before),
            Some(index) => state
                .faults
                .remove(&index)
                .or_else(|| state.faults_by_method.remove(request.method().as_str())),
            None => None,
        };
        (index, fault)
    };
    // The call ends even if its caller is killed: Gitea would stop halfway through a merge or a push.
    let forwarded =
        async { tokio::spawn(forward(client.clone(), format!("{upstream}{path}"), request)).await? };
    let response = match fault {
        None => forwarded.await.unwrap_or_else(|_| StatusCode::BAD_GATEWAY.into_response()),
        Some(Fault::Before) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        Some(Fault::After) => {
            drop(forwarded.await);
            StatusCode::GATEWAY_TIMEOUT.into_response()
        }
        Some(Fault::RateLimit { seconds }) => {
            (StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, seconds.to_string())]).into_response()
        }
    };
    if let Some(index) = index {
        state.lock().unwrap().calls[index].status = response.status().as_u16();
    }
    response
}

async fn forward(client: reqwest::Client, url: String, request: Request) -> anyhow::Result<Response> {
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::TRANSFER_ENCODING);
    let body = to_bytes(body, usize::MAX).await?;
    let reply = client.request(head.method, url).headers(head.headers).body(body).send().await?;
    let (status, mut headers) = (reply.status(), reply.headers().clone());
    headers.remove(header::TRANSFER_ENCODING);
    Ok((status, headers, Body::from(reply.bytes().await?)).into_response())
}
