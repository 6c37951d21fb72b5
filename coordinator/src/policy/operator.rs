//! The operator's part of policy: the limits over every lane, and the defaults under them.

use std::collections::BTreeSet;

use super::Refusal;
use super::document::Embedded;
use super::format::{Budgets, Egress, sections};
use super::harness::HarnessRef;
use super::plan::Provider;
use super::presets::Preset;
use super::values::{Amount, Commands, Count, EnvName, Glob, Image, texts};
use crate::gate::Globs;

sections! {
    /// Limits that no harness or lane can loosen.
    #[derive(Default)]
    #[serde(default)]
    pub struct Ceiling {
        pub(super) budgets: Budgets,
        /// Globs for the images that lanes may name. The default is any.
        pub(super) images: Option<Vec<Glob>>,
        /// The default is all.
        pub(super) providers: Option<Vec<Provider>>,
        /// Globs for the addresses that harnesses may be pinned to. The default is any.
        pub(super) harnesses: Option<Vec<Glob>>,
        /// The variables that lanes may copy from a worker's environment. The default is none.
        pub(super) env: Vec<EnvName>,
        /// The hosts that set-up may be given. The default is every preset.
        pub(super) setup_hosts: Option<Egress>,
        pub(super) protected_paths: Vec<Glob>,
        /// The most files in one change.
        pub(super) max_files: Option<Count>,
        /// The most bytes in one change's files.
        pub(super) max_bytes: Option<Amount>,
    }

    /// What some repositories get unless their own lanes file says otherwise.
    #[derive(Default)]
    #[serde(default)]
    pub struct RepositoryDefaults {
        /// Globs for the repositories' names, such as `acme/*`. The default is all.
        repositories: Option<Vec<Glob>>,
        pub(super) image: Option<Image>,
        pub(super) setup: Option<Commands>,
        pub(super) egress: Option<Egress>,
        /// A lanes document that lies under the repository's own.
        #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
        pub(super) lanes: Option<Embedded>,
    }
}

/// Whether a list of globs admits a name. No list admits everything.
pub(super) fn admits(globs: &Option<Vec<Glob>>, name: &str) -> bool {
    globs
        .as_ref()
        .is_none_or(|globs| Globs::new(&texts(globs)).matches(name.trim_start_matches('/').as_bytes()))
}

impl Ceiling {
    /// Whether a harness may be fetched at all.
    pub fn admit_harness(&self, harness: &HarnessRef) -> Result<(), Refusal> {
        match harness {
            HarnessRef::Pin { url, .. } if !admits(&self.harnesses, url) => {
                Err(Refusal::Unfit(format!("the harness {url} is not among the operator's `harnesses`")))
            }
            _ => Ok(()),
        }
    }

    /// Those of `hosts` that the operator does not allow.
    pub(super) fn hosts_beyond<'a>(&self, hosts: &'a [String]) -> Vec<&'a str> {
        let presets = || Egress { presets: Preset::ALL.to_vec(), allow: Vec::new() }.hosts();
        let allowed: BTreeSet<_> = self.setup_hosts.as_ref().map_or_else(presets, Egress::hosts);
        let covers = |allowed: &String, host: &str| {
            allowed == host || allowed.strip_prefix('*').is_some_and(|suffix| host.ends_with(suffix))
        };
        hosts
            .iter()
            .map(String::as_str)
            .filter(|host| !allowed.iter().any(|allowed| covers(allowed, host)))
            .collect()
    }
}

impl RepositoryDefaults {
    /// The first entry that matches the repository's name, whatever its case.
    pub fn for_repository<'a>(entries: &'a [Self], name: &str) -> &'a Self {
        static NONE: RepositoryDefaults =
            RepositoryDefaults { repositories: None, image: None, setup: None, egress: None, lanes: None };
        let lower = |globs: &Vec<Glob>| globs.iter().map(|glob| Glob(glob.0.to_lowercase())).collect();
        let matches = |entry: &&Self| admits(&entry.repositories.as_ref().map(lower), &name.to_lowercase());
        entries.iter().find(matches).unwrap_or(&NONE)
    }
}
