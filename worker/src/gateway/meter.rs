//! Reads the token counts out of an answer while it passes.

use bytes::Bytes;
use memchr::memmem;
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::is_limit;
use super::request::{Call, Route};

/// The longest event, or answer that is not streamed, that is read for its counts.
const MAX_EVENT_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
}

pub struct Meter {
    route: Route,
    streamed: bool,
    hide_usage: bool,
    request_bytes: u64,
    answer_bytes: u64,
    /// The unfinished line of a stream, or the whole of another answer.
    pending: Vec<u8>,
    counted: Option<Tokens>,
    /// Whether `counted` is the provider's last word.
    complete: bool,
    has_output: bool,
    error: Option<Value>,
}

/// An answer, or an event of a streamed one, in any of the three protocols.
#[derive(Deserialize)]
struct Event {
    r#type: Option<String>,
    usage: Option<Counts>,
    message: Option<Nested>,
    response: Option<Box<Event>>,
    choices: Option<Vec<serde::de::IgnoredAny>>,
    error: Option<Value>,
    code: Option<Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Nested {
    Text(String),
    Event(Box<Event>),
}

#[derive(Deserialize)]
struct Counts {
    input_tokens: Option<u64>,
    prompt_tokens: Option<u64>,
    output_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    input_tokens_details: Option<Details>,
    prompt_tokens_details: Option<Details>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
}

impl Meter {
    pub fn new(call: &Call, streamed: bool) -> Self {
        Self {
            route: call.route,
            streamed,
            hide_usage: call.hide_usage && streamed,
            request_bytes: call.body_bytes,
            answer_bytes: 0,
            pending: Vec::new(),
            counted: None,
            complete: false,
            has_output: false,
            error: None,
        }
    }

    /// Takes the next piece of the answer, and returns what the client gets.
    pub fn push(&mut self, piece: Bytes) -> Bytes {
        self.answer_bytes += piece.len() as u64;
        let mut shown = Vec::new();
        let mut rest = &piece[..];
        while let Some(end) = self.streamed.then(|| memchr::memchr(b'\n', rest)).flatten() {
            let mut line = std::mem::take(&mut self.pending);
            line.extend_from_slice(&rest[..=end]);
            rest = &rest[end + 1..];
            let only_usage = self.read_line(&line);
            if self.hide_usage && !only_usage {
                shown.append(&mut line);
            }
        }
        if self.pending.len() < MAX_EVENT_BYTES {
            self.pending.extend_from_slice(rest);
        }
        if self.hide_usage { shown.into() } else { piece }
    }

    /// The tokens used, and the error that the answer held. What the provider left uncounted is estimated from
    /// the bytes, so that only a refusal for a limit is free.
    pub fn finish(mut self) -> (Tokens, Option<Value>) {
        let rest = std::mem::take(&mut self.pending);
        if self.streamed {
            self.read_line(&rest);
        } else if let Ok(answer) = serde_json::from_slice(&rest) {
            self.read(answer);
        }
        if self.counted.is_none() && !self.has_output && self.error.as_ref().is_some_and(is_limit) {
            return (Tokens::default(), self.error);
        }
        let mut tokens =
            self.counted.unwrap_or(Tokens { input: self.request_bytes.div_ceil(4), ..Tokens::default() });
        if !self.complete {
            let bytes_per_token = if self.streamed { 32 } else { 4 };
            tokens.output = tokens.output.max(self.answer_bytes / bytes_per_token);
        }
        (tokens, self.error)
    }

    /// Returns whether the line is a Chat chunk with nothing but usage.
    fn read_line(&mut self, line: &[u8]) -> bool {
        let Some(data) = line.strip_prefix(b"data:") else { return false };
        self.has_output = self.has_output || memmem::find(data, b"\"delta\"").is_some();
        if memmem::find(data, b"\"usage\"").is_none() && memmem::find(data, b"\"error\"").is_none() {
            return false;
        }
        let Ok(event) = serde_json::from_slice::<Event>(data) else { return false };
        let only_usage = event.usage.is_some() && event.choices.as_ref().is_none_or(Vec::is_empty);
        self.read(event);
        only_usage
    }

    fn read(&mut self, event: Event) {
        if let Some(counts) = event.usage {
            self.count(counts);
        }
        self.error = event.error.or(self.error.take());
        if let Some(response) = event.response {
            self.read(*response);
        }
        match event.message {
            Some(Nested::Event(start)) => {
                self.read(*start);
                self.complete = false;
            }
            Some(Nested::Text(text)) if event.r#type.as_deref() == Some("error") => {
                self.error = Some(json!({ "message": text, "code": event.code }));
            }
            _ => {}
        }
    }

    /// Counts are running totals, and a later event may leave some out.
    fn count(&mut self, counts: Counts) {
        let before = self.counted.unwrap_or_default();
        let input = counts.input_tokens.or(counts.prompt_tokens).unwrap_or(0);
        let (input, cache_read) = if self.route == Route::Messages {
            (input, counts.cache_read_input_tokens.unwrap_or(0))
        } else {
            let details = counts.input_tokens_details.or(counts.prompt_tokens_details);
            let cached = details.and_then(|details| details.cached_tokens).unwrap_or(0);
            (input.saturating_sub(cached), cached)
        };
        self.counted = Some(Tokens {
            input: before.input.max(input),
            output: before.output.max(counts.output_tokens.or(counts.completion_tokens).unwrap_or(0)),
            cache_read: before.cache_read.max(cache_read),
            cache_write: before.cache_write.max(counts.cache_creation_input_tokens.unwrap_or(0)),
        });
        self.complete = true;
    }
}
