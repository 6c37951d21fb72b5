//! Reads the token counts out of an answer while it passes.

use bytes::Bytes;
use memchr::memmem;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Dialect, request::Call};

/// The longest event, or answer that is not streamed, that is read for its counts.
const MAX_EVENT_BYTES: usize = 16 << 20;

/// For text that the provider has not counted.
const BYTES_PER_TOKEN: u64 = 4;

/// An event with none of these is not parsed.
const METERED_KEYS: [&str; 3] = ["\"delta\"", "\"usage\"", "\"error\""];

/// The fields of a streamed delta that contain what the model wrote.
const WRITTEN: [&str; 7] =
    ["text", "thinking", "partial_json", "content", "reasoning", "reasoning_content", "arguments"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    /// Leaves out cache reads and writes.
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// The part of `cache_write` that is kept for an hour.
    pub cache_write_1h: u64,
}

impl Tokens {
    pub fn prompt(self) -> u64 {
        self.input.saturating_add(self.cache_read).saturating_add(self.cache_write)
    }
}

/// The size of a request that the provider has answered, and so has cached.
#[derive(Clone, Copy, Default)]
pub struct Prompt {
    pub bytes: u64,
    pub tokens: u64,
}

impl Prompt {
    /// An estimate of the job's next prompt, which repeats this one and adds to it.
    pub fn grown_to(self, call: &Call) -> Tokens {
        let repeated = Some(self).filter(|previous| previous.bytes <= call.body_bytes).unwrap_or_default();
        let input = (call.body_bytes - repeated.bytes).div_ceil(BYTES_PER_TOKEN);
        Tokens { input, cache_read: repeated.tokens, ..Tokens::default() }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Framing {
    #[default]
    Json,
    EventStream,
}

#[derive(Default)]
pub struct Meter {
    framing: Framing,
    /// Only Anthropic's count of the input leaves the cache out.
    input_includes_cache: bool,
    hide_usage: bool,
    /// The prompt's tokens, for an answer that does not count them.
    estimate: Tokens,
    deltas: u64,
    /// What the model wrote: the text of a stream's deltas, or the whole of another answer.
    written_bytes: u64,
    /// The unfinished line of a stream, or the whole of another answer.
    pending: Vec<u8>,
    counted: Option<Tokens>,
    /// Whether `counted` is the provider's final count.
    complete: bool,
    error: Option<Value>,
}

/// An answer, or an event of a streamed one, in any of the three protocols.
#[derive(Deserialize)]
struct Event {
    r#type: Option<String>,
    usage: Option<Counts>,
    message: Option<Nested>,
    response: Option<Box<Event>>,
    choices: Option<Vec<Choice>>,
    delta: Option<Value>,
    error: Option<Value>,
    code: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Value>,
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
    cache_creation: Option<Lifetimes>,
    input_tokens_details: Option<Details>,
    prompt_tokens_details: Option<Details>,
}

/// OpenAI says `cache_write_tokens`, and LiteLLM `cache_creation_tokens`.
#[derive(Default, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    cache_creation_tokens: Option<u64>,
    cache_creation_token_details: Option<Lifetimes>,
}

#[derive(Deserialize)]
struct Lifetimes {
    ephemeral_1h_input_tokens: Option<u64>,
}

impl Meter {
    /// `previous` is the job's last answered request.
    pub fn new(call: &Call, framing: Framing, previous: Prompt) -> Self {
        Self {
            framing,
            input_includes_cache: call.route.dialect() != Dialect::Anthropic,
            hide_usage: call.hide_usage && framing == Framing::EventStream,
            estimate: previous.grown_to(call),
            ..Self::default()
        }
    }

    /// Takes the next piece of the answer, and returns what the client gets.
    pub fn push(&mut self, piece: Bytes) -> Bytes {
        let streamed = self.framing == Framing::EventStream;
        self.written_bytes += if streamed { 0 } else { piece.len() as u64 };
        let mut shown = Vec::new();
        let mut rest = &piece[..];
        while let Some(end) = streamed.then(|| memchr::memchr(b'\n', rest)).flatten() {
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

    /// The tokens used, and the error that the answer had. What the provider left uncounted is estimated, so
    /// that only its own failure before any output is free.
    pub fn finish(mut self) -> (Tokens, Option<Value>) {
        let rest = std::mem::take(&mut self.pending);
        if self.framing == Framing::EventStream {
            self.read_line(&rest);
        } else if let Ok(answer) = serde_json::from_slice(&rest) {
            self.read(answer);
        }
        if !self.complete && self.deltas == 0 && self.error.is_some() {
            return (Tokens::default(), self.error);
        }
        let mut tokens = self.counted.unwrap_or(self.estimate);
        if !self.complete {
            tokens.output = tokens.output.max(self.deltas).max(self.written_bytes / BYTES_PER_TOKEN);
        }
        (tokens, self.error)
    }

    /// Returns whether the line is a Chat chunk with nothing but usage.
    fn read_line(&mut self, line: &[u8]) -> bool {
        let Some(data) = line.strip_prefix(b"data:") else { return false };
        if !METERED_KEYS.iter().any(|key| memmem::find(data, key.as_bytes()).is_some()) {
            return false;
        }
        let Ok(event) = serde_json::from_slice::<Event>(data) else { return false };
        let has_more = event.error.is_some() || event.choices.as_ref().is_some_and(|all| !all.is_empty());
        let only_usage = event.usage.is_some() && !has_more;
        self.read(event);
        only_usage
    }

    fn read(&mut self, event: Event) {
        let of_choices = event.choices.iter().flatten().filter_map(|choice| choice.delta.as_ref());
        for bytes in event.delta.iter().chain(of_choices).map(written).filter(|bytes| *bytes > 0) {
            (self.deltas, self.written_bytes) = (self.deltas + 1, self.written_bytes + bytes);
        }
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
        let details = counts.input_tokens_details.or(counts.prompt_tokens_details).unwrap_or_default();
        let most = |counts: &[Option<u64>]| counts.iter().flatten().copied().max().unwrap_or(0);
        let cache_read = most(&[counts.cache_read_input_tokens, details.cached_tokens]);
        let cache_write = most(&[
            counts.cache_creation_input_tokens,
            details.cache_write_tokens,
            details.cache_creation_tokens,
        ]);
        let lifetimes = counts.cache_creation.or(details.cache_creation_token_details);
        let cache_write_1h = lifetimes.and_then(|it| it.ephemeral_1h_input_tokens).unwrap_or(0);
        let within_input = if self.input_includes_cache { cache_read.saturating_add(cache_write) } else { 0 };
        self.counted = Some(Tokens {
            input: before.input.max(input.saturating_sub(within_input)),
            output: before.output.max(counts.output_tokens.or(counts.completion_tokens).unwrap_or(0)),
            cache_read: before.cache_read.max(cache_read),
            cache_write: before.cache_write.max(cache_write),
            cache_write_1h: before.cache_write_1h.max(cache_write_1h),
        });
        self.complete = true;
    }
}

/// The bytes of text in a delta.
fn written(delta: &Value) -> u64 {
    match delta {
        Value::String(text) => text.len() as u64,
        Value::Array(parts) => parts.iter().map(written).sum(),
        Value::Object(fields) => {
            let holds_text =
                |(name, value): &(&String, &Value)| !value.is_string() || WRITTEN.contains(&name.as_str());
            fields.iter().filter(holds_text).map(|(_, value)| written(value)).sum()
        }
        _ => 0,
    }
}
