//! The one reader of YAML and JSON files. It keeps every value's line, and reports all mistakes at once.

mod decode;
mod parse;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

pub(super) use decode::Embedded;
pub use parse::MAX_BYTES;

/// Reads a whole file. `name` is only for messages.
pub fn read<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T, Problems> {
    Node::parse(File { name, bytes })?.decode("")
}

/// The first of `paths` that exists. Each `.yaml` is followed by its `.yml`, and both together are refused, since
/// either could hold the rules that their writer relies on.
pub fn find<'a>(paths: &[&'a str], exists: impl Fn(&str) -> bool) -> Result<Option<&'a str>, Problems> {
    for &[long, short] in paths.as_chunks().0 {
        match (exists(long), exists(short)) {
            (true, true) => {
                return Err(Problems::one(long, None, format!("{short} exists too; keep one of them")));
            }
            (false, false) => {}
            (is_long, _) => return Ok(Some(if is_long { long } else { short })),
        }
    }
    Ok(None)
}

#[derive(Clone, Copy, Debug)]
pub struct File<'a> {
    pub name: &'a str,
    pub bytes: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub file: String,
    /// Counted from 1.
    pub line: Option<u32>,
    /// The keys that lead to the value, such as `lanes.fix.run`.
    pub path: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub(super) fn one(file: &str, line: Option<u32>, message: impl Into<String>) -> Self {
        Self(vec![Problem { file: file.to_owned(), line, path: String::new(), message: message.into() }])
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let place = format!("{}{line}", self.file);
        let mut parts = vec![place.as_str(), &self.path, &self.message];
        parts.retain(|part| !part.is_empty());
        // Keys are quoted in messages, and must not drive a terminal.
        f.write_str(&parts.join(": ").replace(char::is_control, "\u{fffd}"))
    }
}

/// A value with its place. Aliases and merge keys are already expanded.
#[derive(Clone, Debug)]
pub(super) struct Node {
    file: Arc<str>,
    line: u32,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    Null,
    /// Unquoted, so it may stand for a number or a boolean.
    Plain(Arc<str>),
    Quoted(Arc<str>),
    List(Vec<Node>),
    Map(Vec<(Arc<str>, Node)>),
    /// A mistake that spoils only what reads this value.
    Broken(String),
}

impl Node {
    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        let entries = if let Value::Map(entries) = &self.value { entries.as_slice() } else { &[] };
        entries.iter().map(|(key, node)| (&**key, node))
    }

    pub(super) fn entries_at(&self, path: &str) -> impl Iterator<Item = (&str, &Node)> {
        self.at(path).into_iter().flat_map(Node::entries)
    }

    /// A map's keys, or a list's indices.
    pub(super) fn keys(&self) -> Vec<String> {
        match &self.value {
            Value::List(items) => (0..items.len()).map(|index| index.to_string()).collect(),
            _ => self.entries().map(|(key, _)| key.to_owned()).collect(),
        }
    }

    fn child(&self, key: &str) -> Option<&Node> {
        match &self.value {
            Value::List(items) => items.get(key.parse::<usize>().ok()?),
            _ => self.entries().find(|(name, _)| *name == key).map(|(_, node)| node),
        }
    }

    /// Follows dotted keys as far as they go, and returns what is left of them. A key may itself hold dots.
    fn descend<'a>(&self, path: &'a str) -> (&Node, &'a str) {
        if path.is_empty() {
            return (self, path);
        }
        let splits =
            path.match_indices('.').map(|(at, _)| (&path[..at], &path[at + 1..])).chain([(path, "")]);
        let mut found = splits.filter_map(|(key, rest)| Some((self.child(key)?, rest)));
        found.next().map_or((self, path), |(child, rest)| child.descend(rest))
    }

    pub(super) fn at(&self, path: &str) -> Option<&Node> {
        let (node, rest) = self.descend(path);
        (rest.is_empty() && !matches!(node.value, Value::Null)).then_some(node)
    }

    pub(super) fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    /// A problem at `path`, or at the nearest value above it. `prefix` is this node's own path.
    pub(super) fn problem(&self, prefix: &str, path: &str, message: impl Into<String>) -> Problem {
        let (Node { file, line, .. }, _) = self.descend(path);
        Problem {
            file: file.to_string(),
            line: Some(*line),
            path: join(prefix, path),
            message: message.into(),
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        if let Value::Map(entries) = &mut self.value {
            entries.retain(|(key, _)| keep(key));
        }
    }

    /// Lays this document over another: maps merge key by key, and otherwise this one wins.
    pub(super) fn over(mut self, under: &Node) -> Node {
        match (&mut self.value, &under.value) {
            (Value::Null, _) => return under.clone(),
            (Value::Map(entries), Value::Map(lower)) => {
                let mut unused: HashMap<_, _> = under.entries().collect();
                let merge = |(key, node): (Arc<str>, Node)| match unused.remove(&*key) {
                    Some(lower) => (key, node.over(lower)),
                    None => (key, node),
                };
                *entries = std::mem::take(entries).into_iter().map(merge).collect();
                entries.extend(lower.iter().filter(|(key, _)| unused.contains_key(&**key)).cloned());
            }
            _ => {}
        }
        self
    }
}

fn join(prefix: &str, path: &str) -> String {
    format!("{prefix}{}{path}", if prefix.is_empty() || path.is_empty() { "" } else { "." })
}

/// The choice that `word` is probably a misspelling of.
pub(super) fn near_miss<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const MAX_WORD_BYTES: usize = 100;
    if word.len() > MAX_WORD_BYTES {
        return None;
    }
    let word = word.to_lowercase();
    let scored = choices.into_iter().map(|choice| (strsim::osa_distance(&word, choice), choice));
    let close = |(distance, choice): &(usize, &str)| {
        *distance <= (choice.len() / 3).max(1) || word.len() > 3 && choice.contains(&word)
    };
    scored.filter(close).min().map(|(_, choice)| choice)
}

/// Says that `word` is not a known `what`, and what would be.
pub(super) fn unknown<'a>(what: &str, word: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let choices: Vec<_> = choices.into_iter().collect();
    match near_miss(word, choices.iter().copied()) {
        Some(choice) => format!("unknown {what} `{word}`; did you mean `{choice}`?"),
        None if choices.is_empty() => format!("unknown {what} `{word}`; there are none"),
        None => format!("unknown {what} `{word}`; the choices are {}", choices.join(", ")),
    }
}
