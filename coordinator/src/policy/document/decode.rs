//! Nodes to typed values. Serde stops at its first error, so the value at fault is left out and the rest is
//! read again, until all that remains is sound. A clean file is read once.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Node, Problem, Problems, Value, join, unknown};

const MAX_PROBLEMS: usize = 50;

type LeftOut = HashSet<*const Node>;
type Result<T, E = Error> = std::result::Result<T, E>;

impl Node {
    /// `prefix` is this node's own path, for messages.
    pub(in crate::policy) fn decode<T: DeserializeOwned>(&self, prefix: &str) -> Result<T, Problems> {
        let (mut left_out, mut problems) = (LeftOut::new(), Vec::new());
        while problems.len() < MAX_PROBLEMS {
            let reader = Reader { node: self, left_out: &left_out };
            let error = match T::deserialize(reader) {
                Ok(value) if problems.is_empty() => return Ok(value),
                Ok(_) => break,
                Err(error) => reader.locate(error, None),
            };
            let Some((node, mut problem)) = error.located else { break };
            if !error.follows_another {
                problem.path = join(prefix, &problem.path);
                problems.push(*problem);
            }
            if std::ptr::eq(node, self) || !left_out.insert(node) {
                break;
            }
        }
        problems.sort();
        Err(Problems(problems))
    }
}

#[derive(Debug, Default, thiserror::Error)]
#[error("{message}")]
struct Error {
    message: String,
    missing: Option<&'static str>,
    located: Option<(*const Node, Box<Problem>)>,
    /// The key is missing only because its value was left out.
    follows_another: bool,
}

impl de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { message: message.to_string(), ..Self::default() }
    }

    fn invalid_type(found: Unexpected, expected: &dyn de::Expected) -> Self {
        let expected = expected.to_string();
        let expected = match expected.as_str() {
            "a sequence" => "a list",
            "a string" => "text",
            "a boolean" => "true or false",
            "f64" => "a number",
            name if name.starts_with("struct ") => "a map",
            name if name.starts_with(['u', 'i']) && name[1..].parse::<u8>().is_ok() => "a whole number",
            other => other,
        };
        match found {
            Unexpected::Seq => Self::custom(format!("expected {expected}, found a list")),
            Unexpected::Map => Self::custom(format!("expected {expected}, found a map")),
            Unexpected::Unit => Self::custom(format!("expected {expected}, found nothing")),
            Unexpected::Str(text) => Self::custom(format!("expected {expected}, found {text:?}")),
            found => Self::custom(format!("expected {expected}, found {found}")),
        }
    }

    fn invalid_value(found: Unexpected, expected: &dyn de::Expected) -> Self {
        Self::invalid_type(found, expected)
    }

    fn unknown_field(key: &str, choices: &'static [&'static str]) -> Self {
        Self::custom(unknown("key", key, choices.iter().copied()))
    }

    fn unknown_variant(word: &str, choices: &'static [&'static str]) -> Self {
        Self::custom(unknown("name", word, choices.iter().copied()))
    }

    fn missing_field(key: &'static str) -> Self {
        Self { missing: Some(key), ..Self::custom(format!("the key `{key}` is required")) }
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Node,
    left_out: &'a LeftOut,
}

impl<'a> Reader<'a> {
    /// Gives an error this node's place unless it has a deeper one, and adds `key` to its path.
    fn locate(self, mut error: Error, key: Option<&str>) -> Error {
        if error.located.is_none() {
            error.follows_another = error.missing.is_some_and(|key| self.node.child(key).is_some());
            error.located = Some((self.node, Box::new(self.node.problem("", "", &error.message))));
        }
        if let (Some((_, problem)), Some(key)) = (&mut error.located, key) {
            problem.path = join(key, &problem.path);
        }
        error
    }

    fn children(self, nodes: impl Iterator<Item = (String, &'a Node)>) -> Children<'a> {
        let kept = nodes.filter(|(_, node)| !self.left_out.contains(&std::ptr::from_ref(*node)));
        let readers: Vec<_> = kept.map(|(key, node)| (key, Reader { node, ..self })).collect();
        Children { ahead: readers.into_iter(), current: None }
    }

    fn entries(self) -> Children<'a> {
        self.children(self.node.entries().map(|(key, node)| (key.to_owned(), node)))
    }
}

struct Children<'a> {
    ahead: std::vec::IntoIter<(String, Reader<'a>)>,
    current: Option<(String, Reader<'a>)>,
}

impl<'de> de::SeqAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some((key, reader)) = self.ahead.next() else { return Ok(None) };
        seed.deserialize(reader).map(Some).map_err(|error| reader.locate(error, Some(&key)))
    }
}

impl<'de> de::MapAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.current = self.ahead.next();
        let Some((key, reader)) = &self.current else { return Ok(None) };
        seed.deserialize(StrDeserializer::new(key)).map(Some).map_err(|error| reader.locate(error, Some(key)))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let (key, reader) = self.current.take().ok_or_else(|| Error::custom("a value has no key"))?;
        seed.deserialize(reader).map_err(|error| reader.locate(error, Some(&key)))
    }
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &self.node.value {
            Value::Null => visitor.visit_unit(),
            Value::Quoted(text) => visitor.visit_str(text),
            Value::Plain(text) => match (&**text, text.parse(), text.parse(), text.parse::<f64>()) {
                ("true" | "True" | "TRUE", ..) => visitor.visit_bool(true),
                ("false" | "False" | "FALSE", ..) => visitor.visit_bool(false),
                (_, Ok(whole), ..) => visitor.visit_u64(whole),
                (_, _, Ok(negative), _) => visitor.visit_i64(negative),
                (.., Ok(number)) if number.is_finite() => visitor.visit_f64(number),
                (text, ..) => visitor.visit_str(text),
            },
            Value::List(items) => visitor.visit_seq(
                self.children(items.iter().enumerate().map(|(index, item)| (index.to_string(), item))),
            ),
            Value::Map(_) => visitor.visit_map(self.entries()),
            Value::Broken(message) => Err(Error::custom(message)),
        }
    }

    /// Where text is wanted, `1.10` and `true` are text, exactly as written.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &self.node.value {
            Value::Plain(text) => visitor.visit_str(text),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if matches!(self.node.value, Value::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.node.value {
            Value::Null => visitor.visit_seq(self.entries()),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.node.value {
            Value::Null => visitor.visit_map(self.entries()),
            Value::List(_) => Err(Error::invalid_type(Unexpected::Seq, &visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, names: &[&str], visitor: V) -> Result<V::Value> {
        match &self.node.value {
            Value::Plain(text) | Value::Quoted(text) => visitor.visit_enum(StrDeserializer::new(text)),
            Value::Map(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(self.entries()))
            }
            Value::Broken(message) => Err(Error::custom(message)),
            _ => Err(Error::custom(format!("expected exactly one of {}", names.join(", ")))),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value> {
        if name == EMBEDDED {
            EMBEDDED_NODE.set(Some(self.node.clone()));
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}

/// A document inside another, kept with its lines to be read later.
#[derive(Clone, Debug)]
pub(in crate::policy) struct Embedded(pub Node);

/// The newtype name by which [`Embedded`] asks the reader for a whole node.
const EMBEDDED: &str = "$embedded";

thread_local! {
    /// Carries that node past serde, whose data model has no place for lines.
    static EMBEDDED_NODE: Cell<Option<Node>> = const { Cell::new(None) };
}

impl<'de> Deserialize<'de> for Embedded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(EMBEDDED, de::IgnoredAny)?;
        EMBEDDED_NODE.take().map(Self).ok_or_else(|| D::Error::custom("only a document can embed another"))
    }
}
