//! Splits an agent's output into JSON events, and keeps what they say within bounds.

use serde_json::Value;

/// A longer line, such as one that carries a whole file, is skipped.
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_ERROR_CHARS: usize = 1000;
const MAX_PROGRESS_CHARS: usize = 120;

/// What one of an agent's events means.
pub(super) enum Event {
    SessionId(String),
    /// A message of the agent. The last one is its reply.
    Said(String),
    /// A tool and what it is used on.
    Used(String, String),
    Succeeded,
    Failed(String),
}

/// What the agent says of its turn.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub reply: String,
    pub session: String,
    /// The failure that it reported, or that it ended without a result.
    pub error: Option<String>,
}

/// Reads an agent's standard output, which is hostile, in bounded memory.
pub struct OutputReader {
    parse_event: fn(&Value) -> Vec<Event>,
    /// `None` while a line is being skipped.
    line: Option<Vec<u8>>,
    outcome: Outcome,
}

impl OutputReader {
    pub(super) fn new(parse_event: fn(&Value) -> Vec<Event>) -> Self {
        let error = Some("the agent ended without a result".into());
        Self { parse_event, line: Some(Vec::new()), outcome: Outcome { error, ..Outcome::default() } }
    }

    /// Takes the next piece, and returns short lines of progress.
    pub fn push(&mut self, piece: &[u8]) -> Vec<String> {
        let mut progress = Vec::new();
        for part in piece.split_inclusive(|&byte| byte == b'\n') {
            self.line.take_if(|line| line.len() + part.len() > MAX_LINE_BYTES);
            if let Some(line) = &mut self.line {
                line.extend_from_slice(part);
            }
            if part.ends_with(b"\n") {
                let line = self.line.replace(Vec::new()).unwrap_or_default();
                let events = serde_json::from_slice(&line).map(|json| (self.parse_event)(&json));
                progress.extend(events.into_iter().flatten().filter_map(|event| self.note(event)));
            }
        }
        progress
    }

    pub fn finish(mut self) -> Outcome {
        self.push(b"\n");
        self.outcome
    }

    fn note(&mut self, event: Event) -> Option<String> {
        match event {
            Event::SessionId(id) if super::is_session_id(&id) => self.outcome.session = id,
            Event::SessionId(_) => {}
            Event::Said(mut text) => {
                text.truncate(text.floor_char_boundary(MAX_REPLY_BYTES));
                // Claude Code repeats its last message in its result.
                if !text.trim().is_empty() && text != self.outcome.reply {
                    self.outcome.reply = text;
                    return Some(one_line(&self.outcome.reply, MAX_PROGRESS_CHARS));
                }
            }
            Event::Used(tool, on) => return Some(one_line(&format!("{tool} {on}"), MAX_PROGRESS_CHARS)),
            Event::Succeeded => self.outcome.error = None,
            Event::Failed(why) => self.outcome.error = Some(one_line(&why, MAX_ERROR_CHARS)),
        }
        None
    }
}

/// The text of a JSON string, and else nothing.
pub(super) fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

/// Shortens text to one line that is safe to show on a terminal.
fn one_line(text: &str, max_chars: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    let mut chars = words.flat_map(|word| std::iter::once(' ').chain(word.chars())).skip(1);
    let mut line: String = chars.by_ref().take(max_chars).collect();
    line.extend(chars.next().map(|_| '…'));
    line
}
