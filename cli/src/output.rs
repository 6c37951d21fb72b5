//! Printing. Text from tickets and agents stays text: no escape sequence of theirs reaches a terminal.

use std::io::{self, Write};
use std::sync::OnceLock;

use gantry_proto::v1::{Item, LogEntry, State, Usage};
use serde_json::{Value, json};

use crate::args::Format;
use crate::failure::{Exit, Failure};

/// A longer cell pushes the rest of its own row along, and no other.
const WIDEST_COLUMN: usize = 200;

static LOST_OUTPUT: OnceLock<io::Error> = OnceLock::new();

fn is_unsafe(c: char) -> bool {
    (c.is_control() && !matches!(c, '\n' | '\t'))
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if is_unsafe(c) { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// The first line, cut to `most` characters.
pub fn headline(text: &str, most: usize) -> String {
    let text = text.trim_end();
    let line: String = text.lines().next().unwrap_or_default().chars().take(most).collect();
    printable(&line) + if line.len() < text.len() { " …" } else { "" }
}

/// A reader that has gone away, as `head` does, is no error.
pub fn raw(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    if let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        let _ = LOST_OUTPUT.set(error);
    }
}

/// Fails a command whose output, such as a patch or a new token, did not reach its file.
pub fn unless_lost(exit: Exit) -> Result<Exit, Failure> {
    match LOST_OUTPUT.get() {
        Some(error) => Err(Exit::Unsuccessful.because(format!("cannot write the output: {error}"))),
        None => Ok(exit),
    }
}

pub fn line(text: impl AsRef<str>) {
    raw((printable(text.as_ref()) + "\n").as_bytes());
}

/// Progress and errors, on standard error.
pub fn note(text: impl AsRef<str>) {
    let _ = io::stderr().write_all((printable(text.as_ref()) + "\n").as_bytes());
}

pub fn json(document: &Value) {
    raw(json_text(document).as_bytes());
}

/// JSON itself escapes only the ASCII control characters.
fn json_text(document: &Value) -> String {
    let mut text = String::new();
    for c in format!("{document:#}\n").chars() {
        if is_unsafe(c) { text += &format!("\\u{:04x}", u32::from(c)) } else { text.push(c) }
    }
    text
}

/// Columns as wide as their widest cell.
pub fn table<const N: usize>(rows: &[[String; N]]) {
    aligned(rows).for_each(line);
}

fn aligned<const N: usize>(rows: &[[String; N]]) -> impl Iterator<Item = String> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(WIDEST_COLUMN)
    });
    rows.iter().map(move |row| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    })
}

/// `STATE_IN_REVIEW` as `in_review`, and an unspecified value as nothing.
pub fn enum_name(wire_name: &str) -> String {
    wire_name
        .split_once('_')
        .map(|(_, name)| name.to_lowercase())
        .filter(|name| name != "unspecified")
        .unwrap_or_default()
}

pub fn state_name(item: &Item) -> String {
    enum_name(item.state().as_str_name())
}

pub fn parse_state(name: &str) -> Result<State, String> {
    let states = || (1..).map_while(|number| State::try_from(number).ok());
    let names = || states().map(|state| enum_name(state.as_str_name())).collect::<Vec<_>>().join(", ");
    states()
        .find(|state| enum_name(state.as_str_name()) == name)
        .ok_or_else(|| format!("the states are {}", names()))
}

/// Dollars, unless some model had no price.
fn cost(usage: &Usage) -> Option<f64> {
    (usage.unpriced_requests == 0).then_some(usage.cost_micros as f64 / 1e6)
}

pub fn item_json(item: &Item) -> Value {
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let usage = item.usage.unwrap_or_default();
    let checks = item
        .checks
        .iter()
        .map(|it| json!({ "name": it.name, "status": it.status, "tree": it.tree, "as_is": it.as_is }));
    json!({
        "id": item.id,
        "state": state_name(item),
        "outcome": text(&enum_name(item.outcome().as_str_name())),
        "reason": text(&item.reason),
        "waiting_for": text(&item.waiting_for),
        "repository": item.repository,
        "lane": item.lane,
        "title": item.title,
        "ticket": (item.ticket_number > 0).then_some(item.ticket_number),
        "turns": item.turns,
        "branch": text(&item.branch),
        "commit": text(&item.commit),
        "pull_request": text(&item.pull_request),
        "held": item.held,
        "checks": checks.collect::<Vec<_>>(),
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "requests": usage.requests,
            "cost_usd": cost(&usage),
        },
        "model": text(&item.model),
        "policy_commit": item.policy_commit,
        "base_commit": item.base_commit,
        "harness_commit": text(&item.harness_commit),
        "tree": text(&item.tree),
        "submitted_by": item.submitted_by,
        "created_at": item.created_at,
        "updated_at": item.updated_at,
    })
}

pub fn item(item: &Item, format: Format) {
    if format == Format::Json {
        return json(&item_json(item));
    }
    let outcome = Some(enum_name(item.outcome().as_str_name()))
        .filter(|name| !name.is_empty())
        .map(|name| format!(" ({name})"));
    let checks = item.checks.iter().map(|it| {
        format!(
            "{}: {}{}",
            it.name,
            it.status,
            if it.as_is { "" } else { " with the base's tests and settings" }
        )
    });
    let spent = item.usage.filter(|usage| usage.requests > 0).map(|usage| {
        let cost = cost(&usage).map_or("cost unknown".into(), |dollars| format!("${dollars:.4}"));
        format!(
            "{} tokens of {}, {cost}",
            usage.input_tokens + usage.output_tokens + usage.cache_write_tokens,
            item.model
        )
    });
    let fields = [
        ("item", item.id.clone()),
        ("title", headline(&item.title, 200)),
        ("lane", format!("{} in {}", item.lane, item.repository)),
        ("base", item.base_commit.clone()),
        ("state", state_name(item) + &outcome.unwrap_or_default()),
        ("reason", item.reason.clone()),
        ("waiting for", item.waiting_for.clone()),
        ("turns", item.turns.to_string()),
        ("checks", checks.collect::<Vec<_>>().join("\n")),
        ("held", item.held.join("\n")),
        ("spent", spent.unwrap_or_default()),
        ("branch", item.branch.clone()),
        ("commit", item.commit.clone()),
        ("pull request", item.pull_request.clone()),
    ];
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        line(format!("{name:<14}{}", value.replace('\n', "\n              ")));
    }
}

pub fn entry_json(entry: &LogEntry) -> Value {
    let data: Value = serde_json::from_str(&entry.data_json).unwrap_or_default();
    json!({ "timestamp": entry.timestamp, "type": entry.r#type, "turn": entry.turn, "message": entry.message, "data": data })
}

pub fn entry_text(entry: &LogEntry) -> String {
    let indent = format!("\n{}", " ".repeat(entry.timestamp.len() + 2));
    format!("{}  {}", entry.timestamp, entry.message.trim_end().replace('\n', &indent))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_its_meaning_and_carries_nothing_that_steers_a_terminal() {
        let document = json!({ "title": "é \u{1b}[0m \u{9b}0m \u{7f} \u{202e}\n" });
        let text = json_text(&document);
        assert_eq!(printable(&text), text);
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), document);
    }

    #[test]
    fn a_huge_cell_does_not_widen_its_column_past_the_limit() {
        let rows = [["a".into(), "b".into()], ["x".repeat(70_000), "y".into()]];
        assert_eq!(aligned(&rows).map(|row| row.len()).collect::<Vec<_>>(), [WIDEST_COLUMN + 3, 70_003]);
    }
}
