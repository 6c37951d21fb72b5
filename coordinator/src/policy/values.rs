//! Values that are checked as they are read, so that a mistake gets its line number.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, SeqAccess};
use serde::{Deserialize, Deserializer, Serialize};

use crate::gate::Globs;

/// A length of time, written like `90s`, `30m`, `1h30m` or `90d`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(description = "", extend("pattern" = "^([0-9.]+ ?[a-z]+ ?)+$", "examples" = ["30m", "1h30m", "90d"]))]
pub struct Period(pub Duration);

impl Period {
    /// Keeps every deadline far from overflow.
    const MAX: Duration = Duration::from_secs(36_500 * 86_400);

    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn millis(self) -> u64 {
        self.0.as_millis() as u64
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let duration = humantime::parse_duration(&text).ok().filter(|duration| *duration <= Self::MAX);
        let what = "a duration of up to 100 years; write it like 90s, 30m, 2h or 7d";
        duration.map(Self).ok_or_else(|| format!("{text:?} is not {what}"))
    }
}

impl From<Period> for Duration {
    fn from(period: Period) -> Self {
        period.0
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.millis();
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
        let (size, unit) =
            units.into_iter().find(|(size, _)| millis.is_multiple_of(*size)).unwrap_or((1, "ms"));
        write!(f, "{}{unit}", millis / size)
    }
}

/// Declares text with a rule: a pattern for the schema, and then either a description with a predicate, or a
/// function that says what is wrong.
macro_rules! checked {
    ($name:ident, $pattern:literal, $what:literal, $is_valid:expr) => {
        checked!($name, $pattern, |text| {
            let is_valid: fn(&str) -> bool = $is_valid;
            if is_valid(text) { Ok(()) } else { Err(format!("{text:?} is not {}", $what)) }
        });
    };
    ($name:ident, $pattern:literal, $check:expr) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
        #[serde(try_from = "String")]
        #[schemars(extend("pattern" = $pattern))]
        pub struct $name(pub String);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                let check: fn(&str) -> Result<(), String> = $check;
                check(&text).map(|()| Self(text))
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }
    };
}

/// Whether `text` has only ASCII letters, digits and the `extra` characters, and at least one.
pub fn made_of(text: &str, extra: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

fn word(text: &str, extra: &str) -> bool {
    made_of(text, extra) && text.starts_with(|c: char| c.is_ascii_alphanumeric())
}

checked!(
    LaneName,
    "^[a-z][a-z0-9-]{0,62}$",
    "a lane name: a lower-case letter, then up to 62 lower-case letters, digits or dashes",
    |text| text.starts_with(char::is_lowercase)
        && text == text.to_lowercase()
        && made_of(text, "-")
        && text.len() <= 63
);
checked!(
    Name,
    "^[A-Za-z0-9][A-Za-z0-9._:-]{0,99}$",
    "a name of up to 100 letters, digits and . _ : -",
    |text| { word(text, "._:-") && text.len() <= 100 }
);
checked!(LaneId, "^[A-Za-z0-9._~:@/#-]+$", "an id of letters, digits and . _ ~ : @ / # -", |text| {
    made_of(text, "._~:@/#-")
});
checked!(Model, "^[A-Za-z0-9][A-Za-z0-9._/:-]*$", "a model's name", |text| word(text, "._/:-"));
checked!(Image, "^[A-Za-z0-9][A-Za-z0-9._/:@-]*$", "an image, such as golang:1.25", |it| word(it, "._/:@-"));
checked!(EnvName, "^[A-Z_][A-Z0-9_]*$", "the name of an environment variable, in capitals", |text| {
    text == text.to_uppercase() && !text.starts_with(|c: char| c.is_ascii_digit()) && made_of(text, "_")
});
checked!(
    Host,
    r"^(\*\.)?[A-Za-z0-9][A-Za-z0-9._-]*$",
    "a host such as example.com or *.example.com, with no scheme or port",
    |text| word(text.strip_prefix("*.").unwrap_or(text), "._-")
);
checked!(Fork, "^[A-Za-z0-9._-]+/[A-Za-z0-9._-]+$", "a repository written as OWNER/REPO", |text| {
    let part = |part| made_of(part, "._-") && !matches!(part, "." | "..");
    text.split_once('/').is_some_and(|(owner, name)| part(owner) && part(name))
});
checked!(Login, "^[A-Za-z0-9._-]+$", "a user's name on the forge, with no @", |text| made_of(text, "._-"));
checked!(Shell, r"\S", "a command", |text| !text.trim().is_empty() && !text.contains('\0'));
checked!(Glob, "^[^!]", Globs::validate);
checked!(Pattern, "", |text| {
    let reason =
        |error: regex::Error| error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
    super::check::compile(text)
        .map(drop)
        .map_err(|error| format!("{text:?} is not a regular expression: {}", reason(error)))
});

pub fn texts<T: AsRef<str>>(values: &[T]) -> Vec<String> {
    values.iter().map(|value| value.as_ref().to_owned()).collect()
}

pub fn text<T: AsRef<str>>(value: &Option<T>) -> Option<String> {
    value.as_ref().map(|value| value.as_ref().to_owned())
}

/// A whole number from 1 to `MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "u64")]
pub struct UpTo<const MAX: u64>(pub u64);

pub type Count = UpTo<1_000_000_000>;
/// Exact in Lua and in JavaScript too.
pub type Amount = UpTo<{ 1 << 53 }>;

impl<const MAX: u64> UpTo<MAX> {
    pub fn small(self) -> u32 {
        u32::try_from(self.0).unwrap_or(u32::MAX)
    }
}

impl<const MAX: u64> TryFrom<u64> for UpTo<MAX> {
    type Error = String;

    fn try_from(number: u64) -> Result<Self, String> {
        let fits = (1..=MAX).contains(&number);
        fits.then_some(Self(number)).ok_or_else(|| format!("{number} is not from 1 to {MAX}"))
    }
}

impl<const MAX: u64> JsonSchema for UpTo<MAX> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("UpTo{MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "integer", "minimum": 1, "maximum": MAX})
    }
}

/// An amount of US dollars, such as 2.50.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(with = "f64")]
pub struct Dollars {
    pub micros: u64,
}

impl TryFrom<f64> for Dollars {
    type Error = String;

    fn try_from(dollars: f64) -> Result<Self, String> {
        let micros = (dollars * 1e6).round();
        let amount = (1.0..=1e15).contains(&micros).then_some(Self { micros: micros as u64 });
        amount.ok_or_else(|| format!("{dollars} is not a positive amount of dollars"))
    }
}

/// A setting with a short form that is one scalar, and a long form that is a map or a list.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(untagged, inline)]
pub enum Either<S, L> {
    Short(S),
    Long(L),
}

/// Serde's `untagged` would replace every precise error with "matches no variant".
impl<'de, S: Deserialize<'de>, L: Deserialize<'de>> Deserialize<'de> for Either<S, L> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Forms<S, L>(PhantomData<(S, L)>);

        impl<'de, S: Deserialize<'de>, L: Deserialize<'de>> de::Visitor<'de> for Forms<S, L> {
            type Value = Either<S, L>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("text")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                S::deserialize(StrDeserializer::new(text)).map(Either::Short)
            }

            /// `true` and `false` are commands too.
            fn visit_bool<E: de::Error>(self, value: bool) -> Result<Self::Value, E> {
                self.visit_str(&value.to_string())
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                L::deserialize(MapAccessDeserializer::new(map)).map(Either::Long)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                L::deserialize(SeqAccessDeserializer::new(list)).map(Either::Long)
            }
        }

        deserializer.deserialize_any(Forms(PhantomData))
    }
}

/// One command, or a list of them.
pub type Commands = Either<Shell, Vec<Shell>>;

impl Commands {
    pub fn texts(&self) -> Vec<String> {
        match self {
            Self::Short(command) => vec![command.0.clone()],
            Self::Long(commands) => texts(commands),
        }
    }
}
