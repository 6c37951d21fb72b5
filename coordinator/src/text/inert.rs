//! Makes a ticket's or an agent's text inert: it closes nothing, notifies nobody and loads nothing. Pure.
//!
//! An invisible word joiner (U+2060) goes inside each live construct, so the text reads as it did.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::LazyLock;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};
use regex::Regex;

use super::{CUT, clip, tail};

/// In bytes. Gitea cuts a title near 255, and needs room for `WIP: `.
pub const MAX_TITLE: usize = 240;
/// In characters. GitHub refuses a body over 65,536, and a comment needs room for its marker.
pub const MAX_BODY: usize = 65_000;
/// What [`markdown`] and [`commit_message`] keep of their input, in bytes.
pub const MAX_TEXT: usize = 30_000;

const JOINER: char = '\u{2060}';

fn patterns<const N: usize>(sources: [&str; N]) -> [Regex; N] {
    sources.map(|source| Regex::new(source).expect("the patterns are constants"))
}

// In each pattern, the joiner goes at the end of the first group.

static EVERYWHERE: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    patterns([
        // A reference. Gitea's closing keywords are a setting, so the reference itself is broken.
        r"([#!])[0-9]",
        r"(?i)(gh-)[0-9]",
        // A closing keyword before a link, which should still work as one.
        r"(?i)(clo|fi|resol|reop)(?:se[sd]?|x(?:e[sd])?|ve[sd]?|en(?:s|ed)?)[^a-z0-9\[]*(?:\[|https?:|www\.)",
        r"(?:^|[^A-Za-z0-9@])(@+)[A-Za-z0-9_\\]",
        // A request to skip CI. Titles become commit messages when a pull request is squashed.
        r"(?i)(\[)(?:skip[ -](?:ci|actions)|(?:ci|actions)[ -]skip|no ci)\]",
    ])
});

static MARKUP: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    // HTML, an entity that could spell any of the others, an image, and Gitea's `[[image]]`.
    patterns([r"(<)[A-Za-z/!?]", r"(&)#?[A-Za-z0-9]+;", r"(!)\[", r"(\[)\["])
});

static TRAILERS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
    // A subject such as `fix: this` is left alone. After `---`, git looks for no trailers, not even ours.
    patterns([r"\n[ \t]*([A-Za-z0-9-]+)[ \t]*:", r"^\s*([A-Za-z0-9]*-[A-Za-z0-9-]*)[ \t]*:", r"(?m)^(-)--"])
});

/// One line, for a title or for use inside a sentence.
pub fn title(text: &str) -> String {
    let line = one_line(&clip(text, MAX_TEXT));
    clip(&defuse(defuse(line, &*EVERYWHERE), &*MARKUP), MAX_TITLE)
}

/// Markdown, with its code spans and fenced blocks unchanged.
/// Set it off with blank lines, outside any list or quote, and do not cut it afterwards.
pub fn markdown(text: &str) -> String {
    let original = printable(&clip(text, MAX_TEXT));
    let mut text = original.clone();
    // Defusing HTML can change what is code, so it is done until nothing changes.
    for _ in 0..4 {
        let Some(code) = code_ranges(&text) else { break };
        let (mut next, mut at) = (String::new(), 0);
        for range in code.into_iter().chain(std::iter::once(text.len()..text.len())) {
            next += &defuse(defuse(text[at..range.start].to_owned(), &*EVERYWHERE), &*MARKUP);
            at = range.end;
            next += &text[range];
        }
        if next == text {
            return text;
        }
        text = next;
    }
    fence(&original, MAX_TEXT)
}

/// A subject or a body. Forges read no Markdown in a commit, so code spans are defused too.
pub fn commit_message(text: &str) -> String {
    defuse(defuse(printable(&clip(text, MAX_TEXT)), &*EVERYWHERE), &*TRAILERS)
}

/// A code span, for a name or a path. In a table, use [`title`] and escape `|`.
pub fn code(text: &str) -> String {
    let line = one_line(&clip(text, 1024));
    let ticks = "`".repeat(longest_backtick_run(&line) + 1);
    let pad = if line.is_empty() || line.contains('`') { " " } else { "" };
    format!("{ticks}{pad}{line}{pad}{ticks}")
}

/// A fenced block that the text cannot close. It keeps the last `max_bytes`, where output says what failed.
pub fn fence(text: &str, max_bytes: usize) -> String {
    // Some parsers count a fence's length in a byte, so a long run of backticks is broken up.
    let text =
        printable(&tail(text, max_bytes)).replace(&"`".repeat(32), &format!("{}{JOINER}", "`".repeat(32)));
    let ticks = "`".repeat((longest_backtick_run(&text) + 1).max(3));
    format!("{ticks}text\n{}\n{ticks}", text.trim_end_matches('\n'))
}

/// Cuts a finished body to [`MAX_BODY`] at a blank line, since a cut code span would make its text live.
pub fn fit_body(body: &str) -> String {
    match body.char_indices().nth(MAX_BODY) {
        None => body.to_owned(),
        Some((end, _)) => format!("{}\n\n{CUT}", &body[..body[..end].rfind("\n\n").unwrap_or(0)]),
    }
}

fn defuse(mut text: String, patterns: &[Regex]) -> String {
    for pattern in patterns {
        let (mut defused, mut at) = (String::new(), 0);
        // The search resumes at the joiner, so constructs that overlap are all found.
        while let Some(group) = pattern.captures_at(&text, at).and_then(|found| found.get(1)) {
            defused.push_str(&text[at..group.end()]);
            defused.push(JOINER);
            at = group.end();
        }
        text = defused + &text[at..];
    }
    text
}

/// `None` if a fence is left open, and would swallow whatever follows the text.
fn code_ranges(text: &str) -> Option<Vec<Range<usize>>> {
    let followed = format!("{text}\n\n.");
    // An indented block is not taken for code: whether it is depends on what comes before it.
    let is_code = |event: &Event| {
        matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(_))))
    };
    let events = Parser::new_ext(&followed, Options::ENABLE_TABLES).into_offset_iter();
    let ranges = events.filter(|(event, _)| is_code(event)).map(|(_, range)| range);
    ranges.map(|range| (range.end < followed.len()).then(|| range.start..range.end.min(text.len()))).collect()
}

/// Without control characters, or those that reorder text.
fn printable(text: &str) -> String {
    let hidden = |c: char| {
        (c.is_control() && c != '\n' && c != '\t')
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.replace("\r\n", "\n").replace('\r', "\n").replace(hidden, "")
}

fn one_line(text: &str) -> String {
    printable(text).split_whitespace().collect::<Vec<_>>().join(" ")
}

fn longest_backtick_run(text: &str) -> usize {
    text.split(|c| c != '`').map(str::len).max().unwrap_or(0)
}
