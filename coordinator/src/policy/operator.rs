//! The operator's part of policy: the limits over every lane, and the defaults under them.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use strum::VariantArray;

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
        /// Globs for the addresses that harnesses may be pinned to, which are then read with the coordinator's
        /// credentials. The default is any that needs none.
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
        /// Globs for the other repositories that these may read with the coordinator's credentials or from its
        /// disk: `owner/name` on a configured forge, a URL, or an absolute path. Every entry that matches counts.
        may_read: Vec<Glob>,
    }
}

/// Whether a list of globs admits a name. No list admits everything.
pub(super) fn admits(globs: &Option<Vec<Glob>>, name: &str) -> bool {
    let name = name.trim_start_matches('/').as_bytes();
    globs.as_ref().is_none_or(|globs| Globs::new(&texts(globs)).matches(name))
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

    /// The globs with which the operator has named harnesses.
    pub fn named_harnesses(&self) -> Vec<String> {
        texts(self.harnesses.as_deref().unwrap_or_default())
    }

    /// Those of `hosts` that the operator does not allow.
    pub(super) fn hosts_beyond<'a>(&self, hosts: &'a [String]) -> Vec<&'a str> {
        let presets = || Egress { presets: Preset::VARIANTS.to_vec(), allow: Vec::new() }.hosts();
        let allowed: BTreeSet<_> = self.setup_hosts.as_ref().map_or_else(presets, Egress::hosts);
        let covers = |allowed: &String, host: &str| {
            allowed == host || allowed.strip_prefix('*').is_some_and(|suffix| host.ends_with(suffix))
        };
        let is_allowed = |host: &str| allowed.iter().any(|allowed| covers(allowed, host));
        hosts.iter().map(String::as_str).filter(|host| !is_allowed(host)).collect()
    }
}

impl RepositoryDefaults {
    /// The first entry for the repository that has more than a `may_read`.
    pub fn for_repository<'a>(entries: &'a [Self], name: &str) -> &'a Self {
        static NONE: LazyLock<RepositoryDefaults> = LazyLock::new(RepositoryDefaults::default);
        entries.iter().find(|entry| entry.is_for(name) && !entry.only_lets_read()).unwrap_or(&NONE)
    }

    /// The globs of all the entries for the repository.
    pub fn may_read(entries: &[Self], name: &str) -> Vec<String> {
        entries.iter().filter(|entry| entry.is_for(name)).flat_map(|entry| texts(&entry.may_read)).collect()
    }

    /// Whether this entry applies to the repository, ignoring case.
    fn is_for(&self, name: &str) -> bool {
        let lower = |globs: &Vec<Glob>| globs.iter().map(|glob| Glob(glob.0.to_lowercase())).collect();
        admits(&self.repositories.as_ref().map(lower), &name.to_lowercase())
    }

    fn only_lets_read(&self) -> bool {
        let Self { repositories: _, image, setup, egress, lanes, may_read } = self;
        !may_read.is_empty() && image.is_none() && setup.is_none() && egress.is_none() && lanes.is_none()
    }
}
