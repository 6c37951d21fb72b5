//! Bytes to a tree of nodes, within fixed limits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};

use super::{File, Node, Problems, Value};

pub const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
/// Counts every copy that an anchor or an alias makes.
const MAX_VALUES: usize = 100_000;
/// In one map or list.
const MAX_ENTRIES: usize = 5000;
const MAX_EXPANDED_BYTES: usize = 4 * MAX_BYTES;

impl Node {
    pub(in crate::policy) fn parse(File { name, bytes }: File) -> Result<Self, Problems> {
        if bytes.len() > MAX_BYTES {
            let message = format!("the file has {} bytes, and the limit is {MAX_BYTES}", bytes.len());
            return Err(Problems::one(name, None, message));
        }
        let text = std::str::from_utf8(bytes).map_err(|error| {
            let line = memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count() as u32 + 1;
            Problems::one(name, Some(line), "this is not UTF-8; save the file as UTF-8")
        })?;
        let text = text.trim_start_matches('\u{feff}');
        // Editors let JSON have whole-line comments. No string in JSON spans lines, so none is inside one.
        let is_comment = |line: &&str| name.ends_with(".json") && line.trim_start().starts_with("//");
        let text: String =
            text.split_inclusive('\n').map(|line| if is_comment(&line) { "\n" } else { line }).collect();
        let text = join_surrogates(&text);
        let events = Parser::new_from_str(&text);
        let mut builder =
            Builder { events, file: name.into(), line: 1, anchors: HashMap::new(), values: 0, bytes: 0 };
        builder.document().map_err(|message| Problems::one(name, Some(builder.line), message))
    }
}

/// JSON writes an emoji as two `\u` escapes, which YAML lacks. In a JSON file, each pair becomes its character.
fn join_surrogates(text: &str) -> String {
    if !text.trim_start().starts_with('{') {
        return text.to_owned();
    }
    let (mut joined, mut rest) = (String::new(), text);
    while let Some(at) = rest.find('\\') {
        joined.push_str(&rest[..at]);
        rest = &rest[at..];
        let unit = |at: usize| u16::from_str_radix(rest.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
        let pair =
            unit(0).zip(unit(6)).and_then(|pair| char::decode_utf16(<[u16; 2]>::from(pair)).next()?.ok());
        let (character, length) = match pair.filter(|character| character.len_utf16() == 2) {
            Some(character) => (character.to_string(), 12),
            None if rest.starts_with("\\\\") => ("\\\\".to_owned(), 2),
            None => ("\\".to_owned(), 1),
        };
        joined.push_str(&character);
        rest = &rest[length..];
    }
    joined + rest
}

struct Builder<'a> {
    events: Parser<'a, StrInput<'a>>,
    file: Arc<str>,
    line: u32,
    anchors: HashMap<usize, Node>,
    values: usize,
    bytes: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self) -> Result<Event<'a>, String> {
        match self.events.next_event() {
            Some(Ok((event, span))) => {
                self.line = span.start.line() as u32;
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line() as u32;
                Err(format!("invalid YAML: {}", error.info()))
            }
            None => Ok(Event::StreamEnd),
        }
    }

    fn document(&mut self) -> Result<Node, String> {
        let mut root = Node { file: self.file.clone(), line: 1, value: Value::Null };
        loop {
            match self.next()? {
                Event::StreamEnd => return Ok(root),
                Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                event => match (self.node(event, 0)?, &root.value) {
                    (node, Value::Null) => root = node,
                    (Node { value: Value::Null, .. }, _) => {}
                    _ => {
                        return Err("the file holds more than one YAML document; remove the `---`".to_owned());
                    }
                },
            }
        }
    }

    fn node(&mut self, event: Event<'a>, depth: usize) -> Result<Node, String> {
        let line = self.line;
        self.count(depth, if let Event::Scalar(text, ..) = &event { text.len() } else { 0 })?;
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).cloned();
                let node = node.ok_or("an alias cannot be used inside its own anchor")?;
                self.count_copy(&node, depth)?;
                return Ok(node);
            }
            Event::Scalar(text, style, anchor, tag) => {
                let plain = style == ScalarStyle::Plain && tag.as_ref().is_none_or(|tag| tag.suffix != "str");
                let value = match &*text {
                    "" | "~" | "null" | "Null" | "NULL" if plain => Value::Null,
                    text if plain => Value::Plain(text.into()),
                    text => Value::Quoted(text.into()),
                };
                (value, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (self.list(depth + 1)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.map(depth + 1)?, anchor, tag),
            _ => return Err("invalid YAML: the document ends early".to_owned()),
        };
        if matches!(&value, Value::List(items) if items.len() > MAX_ENTRIES)
            || matches!(&value, Value::Map(entries) if entries.len() > MAX_ENTRIES)
        {
            self.line = line;
            return Err(format!("this map or list is past the limit of {MAX_ENTRIES} entries"));
        }
        // Otherwise `! grep TODO` would silently become `grep TODO`.
        let value = match tag.filter(|tag| !tag.is_yaml_core_schema()) {
            Some(_) => Value::Broken("YAML reads a leading `!` as a tag; put the value in quotes".to_owned()),
            None => value,
        };
        let node = Node { file: self.file.clone(), line, value };
        if anchor != 0 {
            self.count_copy(&node, depth)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn list(&mut self, depth: usize) -> Result<Value, String> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(Value::List(items)),
                event => items.push(self.node(event, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value, String> {
        let mut entries: Vec<(Arc<str>, Node)> = Vec::new();
        let (mut positions, mut merged) = (HashMap::new(), Vec::new());
        loop {
            let key = match self.next()? {
                Event::MappingEnd => break,
                event => self.node(event, depth)?,
            };
            let event = self.next()?;
            let node = Node { line: key.line, ..self.node(event, depth)? };
            match key.value {
                Value::Plain(name) if &*name == "<<" => match node.value {
                    Value::List(sources) => merged.extend(sources),
                    _ => merged.push(node),
                },
                Value::Plain(name) | Value::Quoted(name) => match positions.entry(name.clone()) {
                    Entry::Vacant(position) => {
                        position.insert(entries.len());
                        entries.push((name, node));
                    }
                    Entry::Occupied(position) => {
                        let (_, first) = &mut entries[*position.get()];
                        let message =
                            format!("this key is already set on line {}; merge the two", first.line);
                        *first = Node { value: Value::Broken(message), ..node };
                    }
                },
                _ => return Err("a key must be text; put a value that starts with `{` in quotes".to_owned()),
            }
        }
        for source in merged {
            let Value::Map(source) = source.value else {
                self.line = source.line;
                return Err("`<<` takes a map or a list of maps".to_owned());
            };
            entries
                .extend(source.into_iter().filter(|(name, _)| positions.insert(name.clone(), 0).is_none()));
        }
        Ok(Value::Map(entries))
    }

    fn count(&mut self, depth: usize, bytes: usize) -> Result<(), String> {
        self.values += 1;
        self.bytes += bytes;
        if depth > MAX_DEPTH {
            Err(format!("values are nested past the limit of {MAX_DEPTH} levels"))
        } else if self.values > MAX_VALUES || self.bytes > MAX_EXPANDED_BYTES {
            Err(format!(
                "with its aliases expanded, the file is past the limit of {MAX_VALUES} values or {MAX_EXPANDED_BYTES} bytes"
            ))
        } else {
            Ok(())
        }
    }

    fn count_copy(&mut self, node: &Node, depth: usize) -> Result<(), String> {
        match &node.value {
            Value::Plain(text) | Value::Quoted(text) => self.count(depth, text.len()),
            Value::Null | Value::Broken(_) => self.count(depth, 0),
            Value::List(items) => {
                self.count(depth, 0)?;
                items.iter().try_for_each(|item| self.count_copy(item, depth + 1))
            }
            Value::Map(entries) => entries.iter().try_for_each(|(key, node)| {
                self.count(depth, key.len())?;
                self.count_copy(node, depth + 1)
            }),
        }
    }
}
