//! Printing. Text from tickets and agents stays text: no escape sequence of theirs reaches a terminal.

use std::io::{self, Write};
use std::sync::OnceLock;

use serde_json::Value;

use crate::failure::{Exit, Failure};

/// A longer cell pushes the rest of its own row along, and no other.
const MAX_COLUMN_WIDTH: usize = Width::Line as usize;

/// How many digits of a commit's id are shown.
pub const COMMIT_WIDTH: usize = 12;

/// The most characters that are shown of someone else's text.
pub enum Width {
    /// A title that shares its line with much else.
    Title = 50,
    /// A title or a value that has most of its line.
    Summary = 70,
    /// An address or a list in the middle of a table.
    Cell = 80,
    Line = 200,
    ProviderReason = 300,
    Progress = 500,
}

static LOST_OUTPUT: OnceLock<io::Error> = OnceLock::new();

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

fn is_unsafe(c: char) -> bool {
    (c.is_control() && !matches!(c, '\n' | '\t'))
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn printable(text: &str) -> String {
    text.chars().map(|c| if is_unsafe(c) { char::REPLACEMENT_CHARACTER } else { c }).collect()
}

/// The first line, cut to `width`.
pub fn headline(text: &str, width: Width) -> String {
    let text = text.trim_end();
    let line: String = text.lines().next().unwrap_or_default().chars().take(width as usize).collect();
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

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    columns(&Vec::from_iter([header.map(String::from)].into_iter().chain(rows)));
}

/// Each column is as wide as its widest cell.
pub fn columns<const N: usize>(rows: &[[String; N]]) {
    aligned(rows).for_each(line);
}

fn aligned<const N: usize>(rows: &[[String; N]]) -> impl Iterator<Item = String> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
    });
    rows.iter().map(move |row| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    })
}

/// `STATE_IN_REVIEW` as `in_review`, and an unspecified value as nothing.
pub fn enum_name(wire_name: &str) -> String {
    let name = wire_name.split_once('_').map(|(_, name)| name.to_lowercase());
    name.filter(|name| name != "unspecified").unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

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
        assert_eq!(aligned(&rows).map(|row| row.len()).collect::<Vec<_>>(), [MAX_COLUMN_WIDTH + 3, 70_003]);
    }
}
