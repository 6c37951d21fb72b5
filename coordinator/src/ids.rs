//! The names and instants that every layer shares.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// No two blobs share one, so a late writer never replaces what a state names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BlobName(pub String);

#[derive(Debug, thiserror::Error)]
#[error("`{text}` is not {expected}")]
pub struct Malformed {
    text: String,
    expected: &'static str,
}

impl Malformed {
    fn new(text: &str, expected: &'static str) -> Self {
        Self { text: text.chars().take(64).collect(), expected }
    }
}

/// Stores a name as the text that it displays and parses.
macro_rules! as_text {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    )*};
}
as_text!(ItemId, JobId, ObjectId);

/// Sixteen base-32 digits that sort by creation time.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ItemId([u8; 16]);

const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

impl ItemId {
    pub fn new(now: Time) -> Self {
        Self::of(now, fastrand::u64(..))
    }

    /// The id of this item's nth child. It needs no randomness, so a pure step can name a child.
    pub fn child(&self, nth: usize, now: Time) -> Self {
        let first = u64::from_str_radix(&digest(self.0)[..15], 16).unwrap_or_default();
        Self::of(now, first + nth as u64)
    }

    /// `None` for a whole id, and for what starts none.
    pub fn last_with_prefix(prefix: &str) -> Option<Self> {
        format!("{prefix:z<16}").parse().ok().filter(|_| (1..16).contains(&prefix.len()))
    }

    fn of(time: Time, serial: u64) -> Self {
        const SERIAL_BITS: u32 = 35;
        let bits = u128::from(time.0) << SERIAL_BITS | u128::from(serial % (1 << SERIAL_BITS));
        Self(std::array::from_fn(|place| DIGITS[(bits >> (75 - 5 * place)) as usize % 32]))
    }

    /// The last eight digits, for branch names.
    pub fn short(&self) -> String {
        self.to_string().split_off(8)
    }
}

impl fmt::Display for ItemId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0))
    }
}

impl FromStr for ItemId {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let digits = <[u8; 16]>::try_from(text.as_bytes()).ok();
        digits
            .filter(|digits| digits.iter().all(|digit| DIGITS.contains(digit)))
            .map(Self)
            .ok_or_else(|| Malformed::new(text, "an item id; `gantry items ls` lists them"))
    }
}

/// An item's nth job. A job that is queued again gets a new number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct JobId {
    pub item: ItemId,
    pub number: u32,
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.item, self.number)
    }
}

impl FromStr for JobId {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        text.split_once('.')
            .and_then(|(item, number)| Some(Self { item: item.parse().ok()?, number: number.parse().ok()? }))
            .ok_or_else(|| Malformed::new(text, "a job id"))
    }
}

/// The SHA-1 name of a commit, tree or blob.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(pub [u8; 20]);

impl ObjectId {
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl FromStr for ObjectId {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| Malformed::new(text, "a SHA-1 object id"))
    }
}

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

pub const DAY: Duration = Duration::from_secs(86_400);
const DAY_MS: u64 = DAY.as_millis() as u64;

impl Time {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// Days since 1970, in UTC.
    pub fn day(self) -> u64 {
        self.0 / DAY_MS
    }

    pub fn start_of(day: u64) -> Self {
        Self(day * DAY_MS)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    /// Stops at the year 9999, past which a time cannot be written.
    fn add(self, span: Duration) -> Self {
        const LAST: u128 = 253_402_300_799_000;
        Self((u128::from(self.0) + span.as_millis()).min(LAST) as u64)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(self.0)).fmt(f)
    }
}

/// A value that nobody can guess and that no failover repeats, as a counter could.
pub fn token() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// A token that is short enough to type.
pub fn short_token() -> String {
    token()[..12].to_owned()
}

/// SHA-256, in hex.
pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()))
}
