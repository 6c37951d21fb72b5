//! The `worker:` section of the operator's configuration.

use std::{borrow::Cow, fmt, num::NonZero, str::FromStr, thread};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use secrecy::SecretString;
use serde::{Deserialize, Deserializer, de};

use crate::{egress, gateway};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "WorkerSettings")]
pub struct Settings {
    /// How many jobs run at once. Default: one for each core, and at least 4.
    pub slots: NonZero<u32>,
    /// Names that a lane can require of a worker.
    pub labels: Vec<String>,
    /// Memory for each container, with no swap beyond it. Default: 4GiB.
    pub memory: Size,
    /// Cores for each container. Default: 4, or as many as the machine has if that is fewer.
    pub cpus: f64,
    /// Processes and threads for each container. Default: 2048.
    pub processes: NonZero<u32>,
    /// How much one job may write. Default: 20GiB.
    pub disk: Size,
    /// With less free space in the state folder than this, the worker takes no job. Default: 2GiB.
    pub min_free_disk: Size,
    /// What sources, environments and idle checkouts may hold in all. Default: 50GiB.
    pub cache: Size,
    /// A container runtime that Docker knows, such as `runsc`. Default: Docker's own.
    pub runtime: Option<String>,
    /// The image that supplies the agent CLIs to other images. Default: `gantry/agent`.
    pub agent_image: String,
    /// Where model calls go, and with which keys.
    pub providers: gateway::Providers,
    /// How set-up reaches package hosts.
    pub egress: egress::Settings,
    /// Other secrets that this process holds, such as forge tokens. They are redacted from
    /// output, and `pass_env` refuses a value that contains one.
    #[serde(skip)]
    pub secrets: Vec<SecretString>,
}

impl Default for Settings {
    fn default() -> Self {
        const MIN_SLOTS: NonZero<u32> = NonZero::new(4).unwrap();
        const PROCESSES: NonZero<u32> = NonZero::new(2048).unwrap();
        let cores = thread::available_parallelism().ok().and_then(|cores| cores.try_into().ok());
        Self {
            slots: cores.unwrap_or(MIN_SLOTS).max(MIN_SLOTS),
            labels: Vec::new(),
            memory: Size(4 << 30),
            cpus: 4.0,
            processes: PROCESSES,
            disk: Size(20 << 30),
            min_free_disk: Size(2 << 30),
            cache: Size(50 << 30),
            runtime: None,
            agent_image: "gantry/agent".into(),
            providers: Default::default(),
            egress: Default::default(),
            secrets: Vec::new(),
        }
    }
}

impl Settings {
    /// Every setting that Docker would refuse, each with its fix.
    pub(crate) fn mistakes(&self) -> Vec<&'static str> {
        [
            (self.memory.0 < 16 << 20, "worker.memory must be 16MiB or more"),
            (self.cpus.is_nan() || self.cpus < 0.01, "worker.cpus must be 0.01 or more"),
            (self.processes.get() < 16, "worker.processes must be 16 or more"),
            (self.disk.0 < 1 << 20, "worker.disk must be 1MiB or more"),
        ]
        .into_iter()
        .filter_map(|(wrong, fix)| wrong.then_some(fix))
        .collect()
    }
}

/// A number of bytes, written like `512MiB` or `2GB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("`{text}` is not a size; write one like 512MiB or 2GB");
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0).ok_or_else(wrong)?;
        let unit = unit.trim().to_lowercase();
        let (prefix, rest) = unit.split_at(usize::from(unit.starts_with(['k', 'm', 'g', 't'])));
        let power = ["", "k", "m", "g", "t"].iter().take_while(|known| **known != prefix).count();
        let base: f64 = match rest {
            "b" => 1000.0,
            "" | "i" | "ib" => 1024.0,
            _ => return Err(wrong()),
        };
        Ok(Self((number * base.powi(power as i32)) as u64))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(4);
        let tenths = (self.0 as f64 * 10.0 / (1u64 << (power * 10)) as f64).round();
        write!(f, "{} {}", tenths / 10.0, ["bytes", "KiB", "MiB", "GiB", "TiB"][power as usize])
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a size like 512MiB or 2GB")]
        enum Written {
            Bytes(u64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Bytes(bytes) => Ok(Self(bytes)),
            Written::Text(text) => text.parse().map_err(de::Error::custom),
        }
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "WorkerSize".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "integer"], "examples": ["512MiB", "2GB"] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for (text, bytes) in [
            ("0", Some(0)),
            ("512MiB", Some(512 << 20)),
            ("1.5 gib", Some(3 << 29)),
            ("4g", Some(4 << 30)),
            ("2GB", Some(2_000_000_000)),
            ("7b", Some(7)),
            ("-1", None),
            ("big", None),
            ("3 apples", None),
        ] {
            assert_eq!(text.parse().ok(), bytes.map(Size), "{text}");
        }
        assert_eq!(Size(3 << 29).to_string(), "1.5 GiB");
    }
}
