//! A harness: its `plugin.json`, its instructions and what it includes.

mod manifest;
mod reference;

use std::collections::BTreeMap;

use super::document::{File, Node, Problem, Problems, near_miss};
use super::{Refusal, ynf};
pub(super) use manifest::{Focus, Manifest, OnMissing, SensorRole, Source};
use manifest::{Include, Sensor};
pub use reference::HarnessRef;
use reference::inside;

/// Where a manifest is looked for, from the harness's root.
pub const MANIFEST_PATHS: [&str; 2] = [".agents/harness/plugin.json", ".ynh-plugin/plugin.json"];
const INSTRUCTIONS: &str = "AGENTS.md";
const MAX_INSTRUCTIONS_BYTES: usize = 100 << 10;
const MAX_INCLUDES: usize = 32;
const MAX_PROFILES: usize = 64;

const KEYS: &str = "$schema name version description author keywords default_vendor agent env_passthrough focuses \
    profiles includes sensors sensor_overrides";

/// Sensors by name, each with the place where it is declared.
pub(super) type Sensors = BTreeMap<String, (Sensor, String)>;

#[derive(Debug)]
pub struct Harness {
    pub(super) manifest: Manifest,
    pub(super) node: Node,
    pub(super) instructions: String,
    /// What has no effect in Gantry.
    pub(super) notes: Vec<Problem>,
    /// The sensors with no profile and with each one, or why they cannot all be had.
    pub(super) sensors: BTreeMap<Option<String>, Result<Sensors, Problems>>,
}

impl Harness {
    /// `read` gives a file by its path from the harness's root.
    pub fn read(mut read: impl FnMut(&str) -> Option<Vec<u8>>) -> Result<Self, Refusal> {
        let mut loader = Loader { read: &mut read, notes: Vec::new(), included: 0 };
        let Some((manifest, node)) = loader.manifest("")? else {
            let message = "the harness has no such file; `harness` takes a folder of the repository or REPOSITORY@TAG, not an installed id";
            return Err(Problems::one(MANIFEST_PATHS[0], None, message).into());
        };
        if manifest.profiles.len() > MAX_PROFILES {
            let message = format!("there are more than the limit of {MAX_PROFILES}");
            return Err(Problems(vec![node.problem("", "profiles", message)]).into());
        }
        let profiles = manifest.profiles.keys().cloned().map(Some).chain([None]);
        let sensors = profiles.map(|profile| {
            loader.included = 0;
            let sensors = loader.sensors("", &manifest, &node, profile.as_deref());
            (profile, sensors)
        });
        let sensors = sensors.collect();
        let notes = loader.notes;

        let instructions = read(INSTRUCTIONS).unwrap_or_default();
        if instructions.len() > MAX_INSTRUCTIONS_BYTES {
            let message = format!("the file is past the limit of {MAX_INSTRUCTIONS_BYTES} bytes");
            return Err(Problems::one(INSTRUCTIONS, None, message).into());
        }
        let instructions =
            String::from_utf8_lossy(&instructions).trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Ok(Self { manifest, node, instructions, notes, sensors })
    }
}

struct Loader<'a> {
    read: &'a mut dyn FnMut(&str) -> Option<Vec<u8>>,
    notes: Vec<Problem>,
    included: usize,
}

impl Loader<'_> {
    fn manifest(&mut self, folder: &str) -> Result<Option<(Manifest, Node)>, Problems> {
        let mut paths = MANIFEST_PATHS.iter().filter_map(|path| inside(folder, path));
        let Some((bytes, name)) = paths.find_map(|path| Some(((self.read)(&path)?, path))) else {
            return Ok(None);
        };
        let node = Node::parse(File { name: &name, bytes: &bytes })?;

        // ynh may add keys, so an unknown one is an error only when it looks like a misspelt one.
        let mut problems = Vec::new();
        for (key, _) in node.entries().filter(|(key, _)| !KEYS.split(' ').any(|known| known == *key)) {
            match near_miss(key, KEYS.split(' ')).filter(|_| !ynf::UNREAD_MANIFEST_KEYS.contains(&key)) {
                Some(known) => problems.push(node.problem("", key, format!("unknown key `{key}`; did you mean `{known}`?"))),
                None => self.notes.push(node.problem("", key, "no effect: Gantry runs no hooks, servers or delegates, and reads only the keys that it knows")),
            }
        }
        self.notes.extend(ynf::harness_notes(&node));
        match node.decode("") {
            Ok(manifest) if problems.is_empty() => Ok(Some((manifest, node))),
            decoded => Err(Problems([problems, decoded.err().unwrap_or_default().0].concat())),
        }
    }

    fn sensors(
        &mut self,
        folder: &str,
        manifest: &Manifest,
        node: &Node,
        profile: Option<&str>,
    ) -> Result<Sensors, Problems> {
        let refuse = |path: &str, message: &str| Problems(vec![node.problem("", path, message)]);
        let mut lists = vec![("includes".to_owned(), &manifest.includes)];
        let profile = profile.and_then(|name| manifest.profiles.get_key_value(name));
        lists.extend(profile.map(|(name, profile)| (format!("profiles.{name}.includes"), &profile.includes)));

        let mut sensors = Sensors::new();
        for (key, list) in lists {
            for (index, include) in list.iter().enumerate() {
                let path = format!("{key}.{index}");
                let included = self.include(folder, include).map_err(|why| refuse(&path, why))?;
                let Some((manifest, inner)) = self.manifest(&included)? else {
                    let message = "no effect: the folder has no plugin.json, and Gantry installs no skills";
                    self.notes.push(node.problem("", &path, message));
                    continue;
                };
                for (name, sensor) in self.sensors(&included, &manifest, &inner, None)? {
                    if sensors.insert(name.clone(), sensor).is_some() {
                        return Err(refuse(&path, &format!("the sensor `{name}` is included twice")));
                    }
                }
            }
        }
        for (name, change) in &manifest.sensor_overrides {
            match sensors.get_mut(name) {
                Some((sensor, _)) => {
                    sensor.tolerance = change.tolerance.unwrap_or(sensor.tolerance);
                    sensor.ratchet = change.ratchet.unwrap_or(sensor.ratchet);
                }
                // The sensor may come with a profile that this lane does not use.
                None if manifest.profiles.values().any(|profile| !profile.includes.is_empty()) => {}
                None => {
                    let path = format!("sensor_overrides.{name}");
                    return Err(refuse(&path, "no included sensor has this name"));
                }
            }
        }
        for (name, written) in node.entries_at("sensors") {
            let Some(sensor) = manifest.sensors.get(name) else { continue };
            if sensors.insert(name.to_owned(), (sensor.clone(), written.place())).is_some() {
                return Err(refuse(&format!("sensors.{name}"), "an included sensor has the same name"));
            }
        }
        Ok(sensors)
    }

    /// The folder that an include names.
    fn include(&mut self, folder: &str, include: &Include) -> Result<String, &'static str> {
        self.included += 1;
        match (&include.git, &include.local) {
            _ if self.included > MAX_INCLUDES => Err("the includes form a loop, or are past the limit of 32"),
            (Some(_), _) => Err(
                "Gantry fetches no git includes, and this one may bring sensors; copy it into the harness and include it with `local`",
            ),
            (None, Some(local)) => inside(folder, local)
                .and_then(|local| inside(&local, include.path.as_deref().unwrap_or_default()))
                .ok_or("a local include must lie inside the harness"),
            (None, None) => Err("an include needs `local` or `git`"),
        }
    }
}
