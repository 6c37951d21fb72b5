//! Carries one admitted call to the provider, and its answer back.

use std::{
    io,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use gantry_proto::{trace, v1::Reservation};
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use opentelemetry::KeyValue;
use reqwest::Response as Answer;
use secrecy::ExposeSecret;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Call,
    dialect::failure::ProviderFailure,
    dialect::meter::{Framing, Meter, Tokens},
    job::{Shared, error_reply, halt_reply},
};
use crate::{
    redact::Redactor,
    wire::{self, Reply},
};

/// The headers of the provider that an agent sees.
const ANSWER_HEADERS: [&str; 6] =
    ["content-type", "request-id", "retry-after", "retry-after-ms", "x-request-id", "x-should-retry"];

/// Dummy keys for servers that need none. They are not redacted from answers, where they can be ordinary code.
const STAND_IN_KEYS: [&str; 7] =
    ["placeholder", "anything", "whatever", "not-needed", "not_needed", "lm-studio", "sk-no-key-required"];

const MAX_ERROR_BYTES: usize = 64 << 10;

/// How long an answer may go on after the job has ended, for the sake of its token counts.
const GRACE: Duration = Duration::from_millis(500);

/// How often, and for how long, a request is sent again under a rate limit. The CLIs wait five minutes or more.
const MAX_TRIES: u32 = 6;
const MAX_PAUSED: Duration = Duration::from_secs(180);

type Frames = mpsc::Sender<io::Result<Frame<Bytes>>>;

pub struct Relay<'a> {
    shared: &'a Shared,
    call: Call,
    reserved: Reservation,
    started: SystemTime,
    /// For errors and headers. The body of an answer keeps any [`STAND_IN_KEYS`].
    redactor: Redactor,
}

impl<'a> Relay<'a> {
    pub fn new(shared: &'a Shared, call: Call, reserved: Reservation) -> Self {
        let redactor = Redactor::new(&shared.upstream.credential.secrets());
        Self { shared, call, reserved, started: SystemTime::now(), redactor }
    }

    pub async fn run(self, head: Parts, body: Bytes, reply: oneshot::Sender<Reply>) {
        let Shared { upstream, ended, .. } = self.shared;
        let (mut tries, mut paused) = (0, Duration::ZERO);
        loop {
            self.shared.touch();
            let Some(sent) = ended.run_until_cancelled(upstream.send(&self.call, &head, body.clone())).await
            else {
                let (estimate, _) = self.meter(Framing::Json).finish();
                return self.settle(Some(estimate), None);
            };
            let answer = match sent {
                Ok(answer) => answer,
                Err(error) => {
                    let why = self.redactor.text(&format!("cannot reach {}: {error:#}", upstream.origin()));
                    let error = error_reply(StatusCode::BAD_GATEWAY, "api_error", &why);
                    return self.fail(ProviderFailure::outage(why), error, reply);
                }
            };
            self.shared.touch();
            let mut headers = super::only(answer.headers(), &ANSWER_HEADERS);
            if headers.values().any(|value| self.redactor.bytes(value.as_bytes()) != value.as_bytes()) {
                headers = super::only(&headers, &["content-type"]);
            }
            if answer.status().is_success() {
                return self.pass_answer(answer, headers, reply).await;
            }
            let (failure, error) = self.read_error(answer, headers).await;
            tries += 1;
            let pause = failure.pause(tries).filter(|_| !self.call.route.is_free());
            paused += pause.unwrap_or_default();
            match pause.filter(|_| tries < MAX_TRIES && paused <= MAX_PAUSED) {
                Some(pause) if ended.run_until_cancelled(self.shared.pause(pause)).await.is_some() => {}
                _ => return self.fail(failure, error, reply),
            }
        }
    }

    fn meter(&self, framing: Framing) -> Meter {
        Meter::new(&self.call, framing, self.shared.account.borrow().last_prompt)
    }

    async fn pass_answer(self, answer: Answer, headers: HeaderMap, reply: oneshot::Sender<Reply>) {
        let is_stream = |kind: &HeaderValue| kind.as_bytes().starts_with(b"text/event-stream");
        let streamed = headers.get(CONTENT_TYPE).is_some_and(is_stream);
        let (frames, received) = mpsc::channel(2);
        let mut response = Response::new(StreamBody::new(ReceiverStream::new(received)).boxed_unsync());
        *response.headers_mut() = headers;
        let _ = reply.send(response);

        let mut meter = self.meter(if streamed { Framing::EventStream } else { Framing::Json });
        let broken = tokio::select! {
            result = self.pump(answer, &mut meter, &frames) => result.err().map(wire::describe),
            () = async { self.shared.ended.cancelled().await; tokio::time::sleep(GRACE).await } => None,
        };
        let (tokens, error) = meter.finish();
        let detail = |why: &str| format!("the answer broke off: {:.300}", self.redactor.text(why));
        let failure = match error {
            Some(error) => {
                let why = error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned);
                Some(ProviderFailure::within_answer(&error, detail(&why)))
            }
            None => broken.as_ref().map(|why| ProviderFailure::outage(detail(&format!("{why:#}")))),
        };
        self.settle(Some(tokens), failure);
        if broken.is_some() {
            let _ = frames.send(Err(io::ErrorKind::UnexpectedEof.into())).await;
        }
    }

    /// Reads to the end even when the client has gone, since the counts come last.
    async fn pump(&self, mut answer: Answer, meter: &mut Meter, frames: &Frames) -> reqwest::Result<()> {
        let mut secrets = self.shared.upstream.credential.secrets();
        secrets.retain(|key| !STAND_IN_KEYS.contains(&key.expose_secret()));
        let mut redactor = Redactor::new(&secrets);
        let send = async |piece: Vec<u8>| {
            if !piece.is_empty() {
                let _ = frames.send(Ok(Frame::data(piece.into()))).await;
            }
        };
        while let Some(piece) = answer.chunk().await? {
            self.shared.touch();
            send(redactor.push(&meter.push(piece))).await;
        }
        send(redactor.finish()).await;
        Ok(())
    }

    async fn read_error(&self, mut answer: Answer, headers: HeaderMap) -> (ProviderFailure, Reply) {
        let mut redactor = self.redactor.clone();
        let mut body = Vec::new();
        let read = async {
            while body.len() < MAX_ERROR_BYTES {
                match answer.chunk().await {
                    Ok(Some(piece)) => body.extend(redactor.push(&piece)),
                    Ok(None) => return body.extend(redactor.finish()),
                    Err(_) => return,
                }
            }
        };
        self.shared.ended.run_until_cancelled(read).await;
        let failure = ProviderFailure::of(answer.status(), answer.headers(), &body, SystemTime::now());
        let status = if answer.status().is_redirection() { StatusCode::BAD_GATEWAY } else { answer.status() };
        let mut error = wire::reply(status, "application/json", body);
        error.headers_mut().extend(headers);
        (failure, error)
    }

    fn fail(self, failure: ProviderFailure, error: Reply, reply: oneshot::Sender<Reply>) {
        let account = &self.shared.account;
        // The gateway has waited for this limit already, so the agent need not.
        let is_waited_out = failure.pause(0).is_some() && !self.call.route.is_free();
        self.settle(None, Some(failure));
        if is_waited_out {
            account.send_modify(super::account::Account::give_up);
        }
        let halt = account.borrow().halt.as_ref().map(halt_reply);
        let _ = reply.send(halt.unwrap_or(error));
    }

    /// By the GenAI conventions, in which input includes cached tokens. The agent chooses the model's name,
    /// so it is exported only once the provider has answered to it.
    fn trace(&self, tokens: Option<&Tokens>, failed: bool) {
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", "chat"),
            KeyValue::new("gen_ai.provider.name", self.call.route.dialect().to_string()),
        ];
        let mut name = "chat".to_owned();
        if let Some(&tokens @ Tokens { output, cache_read, cache_write, .. }) = tokens {
            let counts = [
                ("gen_ai.usage.input_tokens", tokens.prompt()),
                ("gen_ai.usage.output_tokens", output),
                ("gen_ai.usage.cache_read.input_tokens", cache_read),
                ("gen_ai.usage.cache_creation.input_tokens", cache_write),
            ];
            attributes.extend(counts.map(|(key, count)| KeyValue::new(key, count as i64)));
            if !failed && !self.shared.ended.is_cancelled() {
                let model = format!("{:.100}", self.call.model);
                name = format!("chat {model}");
                attributes.push(KeyValue::new("gen_ai.request.model", model));
            }
        }
        let span = trace::span_since(self.started, &name, &self.shared.job_span, attributes);
        if failed {
            trace::mark_failed(&span, "provider");
        }
    }

    fn settle(self, tokens: Option<Tokens>, failure: Option<ProviderFailure>) {
        let free = self.call.route.is_free();
        if !free {
            self.trace(tokens.as_ref(), failure.is_some());
        }
        self.shared.account.send_modify(|account| {
            account.release(self.reserved);
            if !free || failure == Some(ProviderFailure::KeyRejected) {
                account.record(&self.call, tokens, failure);
            }
        });
    }
}
