//! Checks JSON against an allow-list in one pass, without building a tree.
//!
//! The provider reads the same bytes, so anything that two parsers could read differently is refused: a field
//! given twice, a field's name in another case, and bytes that are not UTF-8.

use std::fmt;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

/// What a value may be. `null` and `false` always pass, and a list passes when each of its items does.
pub enum Shape {
    /// Nothing else.
    Off,
    /// The number 1.
    One,
    /// One of these words, which are separated by spaces. A word that ends in `*` is a prefix.
    Word(&'static str),
    /// A `data:` URL, alone or as an object's `url`.
    Inline,
    /// Plain text, or such an object.
    Object(&'static Object),
    /// A value that the gateway needs to know.
    Keep(Slot),
}

pub struct Object {
    /// Fields whose values are checked. At most 64.
    pub checked: &'static [(&'static str, Shape)],
    /// Fields that may contain anything, as in [`Shape::Word`]. All others are refused.
    pub free: &'static str,
    /// When not empty, one of these checked fields must be there.
    pub needs: &'static str,
}

#[derive(Clone, Copy)]
pub enum Slot {
    Model,
    Stream,
    IncludeUsage,
    Store,
    MaxOutput,
}

#[derive(Debug, Default)]
pub struct Kept {
    pub model: String,
    pub stream: bool,
    pub include_usage: bool,
    pub store: Option<bool>,
    pub max_output: Option<u64>,
}

static INLINE: Object = Object { checked: &[("url", Shape::Inline)], free: "detail", needs: "" };

pub fn check(json: &[u8], object: &'static Object) -> serde_json::Result<Kept> {
    let mut kept = Kept::default();
    let mut parser = serde_json::Deserializer::from_str(str::from_utf8(json).map_err(Error::custom)?);
    parser.deserialize_map(Check { field: "", shape: &Shape::Object(object), kept: &mut kept })?;
    parser.end()?;
    Ok(kept)
}

fn listed(words: &str, text: &str) -> bool {
    words.split_ascii_whitespace().any(|word| crate::gateway::matches(word, text))
}

struct Check<'a> {
    field: &'static str,
    shape: &'a Shape,
    kept: &'a mut Kept,
}

impl Check<'_> {
    fn allow<E: Error>(&self, allowed: bool, value: impl fmt::Display) -> Result<(), E> {
        if allowed { Ok(()) } else { Err(E::custom(format!("`{}` may not be {value:.60}", self.field))) }
    }
}

impl<'de> DeserializeSeed<'de> for Check<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        match self.shape {
            Shape::Keep(Slot::Model) => self.kept.model = String::deserialize(value)?,
            Shape::Keep(Slot::Stream) => self.kept.stream = Option::deserialize(value)?.unwrap_or(false),
            Shape::Keep(Slot::IncludeUsage) => {
                self.kept.include_usage = Option::deserialize(value)?.unwrap_or(false);
            }
            Shape::Keep(Slot::Store) => {
                self.kept.store = Option::deserialize(value)?;
                self.allow(self.kept.store != Some(true), true)?;
            }
            Shape::Keep(Slot::MaxOutput) => {
                self.kept.max_output = self.kept.max_output.max(Option::deserialize(value)?);
            }
            _ => value.deserialize_any(self)?,
        }
        Ok(())
    }
}

impl<'de> Visitor<'de> for Check<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value that the API defines")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.allow(!value, value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.allow(matches!(self.shape, Shape::One) && value == 1, value)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        let allowed = match self.shape {
            Shape::Word(words) => listed(words, text),
            Shape::Inline => text.starts_with("data:"),
            shape => matches!(shape, Shape::Object(_)),
        };
        self.allow(allowed, text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        // Nothing in a list is kept: to a provider, `[{"include_usage": true}]` asks for no usage.
        while items.next_element_seed(Check { kept: &mut Kept::default(), ..self })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let object = match self.shape {
            Shape::Object(object) => object,
            Shape::Inline => &INLINE,
            _ => return self.allow(false, "set"),
        };
        let mut seen = 0u64;
        let mut complete = object.needs.is_empty();
        while let Some(name) = fields.next_key::<String>()? {
            if let Some(index) = object.checked.iter().position(|(checked, _)| *checked == name) {
                if seen & (1 << index) != 0 {
                    return Err(A::Error::custom(format!("`{name}` is given twice")));
                }
                seen |= 1 << index;
                complete |= listed(object.needs, &name);
                let (field, shape) = &object.checked[index];
                fields.next_value_seed(Check { field, shape, kept: &mut *self.kept })?;
            } else if is_lower_case(&name) && listed(object.free, &name) {
                fields.next_value::<IgnoredAny>()?;
            } else {
                return Err(A::Error::custom(format!("the field `{name:.60}` is not allowed")));
            }
        }
        self.allow(complete, "a reference to something stored")
    }
}

fn is_lower_case(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase())
}
