//! Changed entries and rules in; a verdict out. No I/O happens here.

mod globs;
mod inline_tests;
mod judge;
mod links;
mod manifests;
mod markers;
mod paths;
mod scan;
mod secrets;
#[cfg(test)]
mod tests;
mod verdict;

use bstr::BString;

use crate::compact::compact;
use crate::ids::ObjectId;
pub use globs::{Globs, Restriction};
pub use judge::judge;
pub use paths::{Class, classify, dependency_globs};
pub use verdict::{Decision, Finding, PathVerdict, Rule, Status, Verdict, display_path};

compact! {
    /// A lane's rules. The built-in ones always apply as well.
    pub struct Rules {
        pub protected: Vec<String>,
        /// One list for each layer that has one. A path must match every list.
        pub allowed: Vec<Vec<String>>,
        pub append_only: Vec<String>,
        pub review: Vec<String>,
        /// Scripts that the lane's checks run. They count as check configuration.
        pub check_scripts: Vec<String>,
        pub max_files: u32 = 5000,
        /// The most that the added and modified files may hold in all.
        pub max_bytes: u64 = 64 << 20,
    }
}

impl Rules {
    /// Like [`classify`], and it also knows this lane's check scripts.
    pub fn classify(&self, path: &[u8]) -> Class {
        if self.is_check_script(path) { Class::CheckConfig } else { classify(path) }
    }

    /// What a path is to a check, given what it was and what it has become.
    pub fn classify_change(&self, path: &[u8], old: Option<Mode>, new: Option<Mode>) -> Class {
        // A new Go module takes its folder's tests out of `go test ./...`.
        if old.is_none() && path.ends_with(b"/go.mod") {
            return Class::CheckConfig;
        }
        match self.classify(path) {
            own if own == Class::CheckConfig || ![old, new].contains(&Some(Mode::Link)) => own,
            own => paths::classify_below(path).unwrap_or(own),
        }
    }

    fn is_check_script(&self, path: &[u8]) -> bool {
        // A check may change folders first, so the script may lie in any.
        let path = format!("/{}", paths::fold(path));
        let is_path = |script: &String| path.ends_with(&format!("/{}", paths::fold(script.as_bytes())));
        self.check_scripts.iter().any(is_path)
    }
}

/// One path that differs between two trees. A rename is a deletion and an addition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub path: BString,
    pub old: Option<Side>,
    pub new: Option<Side>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    pub mode: Mode,
    pub id: ObjectId,
    /// The blob's length; 0 for a gitlink.
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    File,
    Executable,
    Link,
    Gitlink,
}

/// What the gate reads on demand.
pub trait Contents {
    type Error;

    /// A blob's exact bytes. Never asked of a gitlink, or of a change that is past its limits.
    fn blob(&self, id: ObjectId) -> Result<Vec<u8>, Self::Error>;

    /// The path and blob of every link in the new tree. Asked only when the change touches a link.
    fn links(&self) -> Result<Vec<(BString, ObjectId)>, Self::Error>;
}
