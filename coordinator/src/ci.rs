//! From the checks on a commit to a verdict. Pure.

use std::collections::BTreeMap;

use globset::Glob;
use serde::{Deserialize, Serialize};

/// How much of a failed check's output is read, and how much of that may be its summary.
pub const MAX_OUTPUT_BYTES: usize = 64 << 10;
pub const MAX_SUMMARY_BYTES: usize = MAX_OUTPUT_BYTES / 4;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ci {
    pub checks: Vec<Check>,
    pub required: Vec<Required>,
    /// The branch's protection is hidden from our credential, so every check counts.
    pub required_unknown: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Required {
    pub name: String,
    /// The name is a glob.
    pub glob: bool,
    /// Only this GitHub App's check will do.
    pub app_id: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub state: CheckState,
    pub url: Option<String>,
    /// A status's description, or a check run's own output.
    pub summary: String,
    /// `None` for a commit status.
    pub run: Option<CheckRun>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckRun {
    pub id: u64,
    pub app: String,
    pub app_id: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckState {
    Running,
    NeedsApproval,
    Passed,
    /// Skipped or neutral: no obstacle, and no evidence.
    Skipped,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CiVerdict {
    Green,
    Failed(Vec<Check>),
    Waiting(Waiting),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Waiting {
    #[error("no check has run on this commit")]
    NoChecks,
    #[error("a person must approve the run of {}", .0.join(", "))]
    Approval(Vec<String>),
    #[error("still running: {}", .0.join(", "))]
    Running(Vec<String>),
    #[error("required, but not started: {}", .0.join(", "))]
    Missing(Vec<String>),
}

impl Ci {
    /// The required checks decide, or all of them when none is known to be required.
    /// Checks named `own_prefix/…` or `own_prefix:…` are Gantry's own, and do not count.
    pub fn verdict(&self, own_prefix: &str) -> CiVerdict {
        let theirs =
            |name: &str| !name.strip_prefix(own_prefix).is_some_and(|rest| rest.starts_with(['/', ':']));
        let checks: Vec<_> = self.checks.iter().filter(|check| theirs(&check.name)).collect();
        let required: Vec<_> = (self.required.iter().filter(|required| theirs(&required.name)))
            .map(|required| (&required.name, required.matcher()))
            .collect();
        let all_count = required.is_empty() || self.required_unknown;
        let counts = |check: &Check| all_count || required.iter().any(|(_, matches)| matches(check));
        let in_state = |state| checks.iter().copied().filter(move |check| check.state == state);
        let missing: Vec<_> =
            (required.iter().filter(|(_, matches)| !checks.iter().any(|check| matches(check))))
                .map(|(name, _)| (*name).clone())
                .collect();

        let failed: Vec<_> = in_state(CheckState::Failed).filter(|check| counts(check)).cloned().collect();
        if !failed.is_empty() {
            return CiVerdict::Failed(failed);
        }
        // A workflow that awaits approval has no jobs yet, so it may be what a missing check waits for.
        let unapproved = in_state(CheckState::NeedsApproval).filter(|it| counts(it) || !missing.is_empty());
        let unapproved: Vec<_> = unapproved.map(|check| check.name.clone()).collect();
        let running = in_state(CheckState::Running).filter(|check| counts(check));
        let running: Vec<_> = running.map(|check| check.name.clone()).collect();
        CiVerdict::Waiting(if !unapproved.is_empty() {
            Waiting::Approval(unapproved)
        } else if !running.is_empty() {
            Waiting::Running(running)
        } else if !missing.is_empty() && !checks.is_empty() {
            Waiting::Missing(missing)
        } else if checks.iter().any(|check| check.state == CheckState::Passed) {
            return CiVerdict::Green;
        } else {
            Waiting::NoChecks
        })
    }
}

impl Required {
    fn matcher(&self) -> impl Fn(&Check) -> bool {
        let glob = self.glob.then(|| Glob::new(&self.name).ok()).flatten().map(|glob| glob.compile_matcher());
        move |check| {
            let named =
                check.name == self.name || glob.as_ref().is_some_and(|glob| glob.is_match(&check.name));
            // A commit status does not say which App set it.
            named && self.app_id.zip(check.run.as_ref()).is_none_or(|(app_id, run)| app_id == run.app_id)
        }
    }
}

/// Of the runs that share a key, the one with the highest id.
pub fn newest<T, K: Ord>(mut runs: Vec<T>, id: impl Fn(&T) -> u64, key: impl Fn(&T) -> K) -> Vec<T> {
    runs.sort_by_key(id);
    let mut by_key = BTreeMap::new();
    by_key.extend(runs.into_iter().map(|run| (key(&run), run)));
    by_key.into_values().collect()
}

#[cfg(test)]
mod tests {
    use CheckState::*;

    use super::*;

    fn ci(checks: &[(&str, CheckState)], required: &[&str]) -> Ci {
        let run = Some(CheckRun { id: 1, app: "ci".into(), app_id: 1 });
        let check = |(name, state): &(&str, _)| Check {
            name: (*name).into(),
            state: *state,
            url: None,
            summary: String::new(),
            run: run.clone(),
        };
        Ci {
            checks: checks.iter().map(check).collect(),
            required: required
                .iter()
                .map(|name| Required { name: (*name).into(), glob: true, app_id: None })
                .collect(),
            required_unknown: false,
        }
    }

    #[test]
    fn green_needs_evidence() {
        let mut other_app = ci(&[("a", Passed)], &["a"]);
        other_app.required[0].app_id = Some(2);
        for (ci, expected) in [
            (ci(&[], &[]), "Waiting(NoChecks)"),
            (ci(&[], &["a"]), "Waiting(NoChecks)"),
            (ci(&[("gantry/gate", Passed)], &[]), "Waiting(NoChecks)"),
            (ci(&[("a", Skipped)], &["a"]), "Waiting(NoChecks)"),
            (ci(&[("a", Passed), ("b", Skipped)], &[]), "Green"),
            (ci(&[("a", Passed), ("b", Running)], &[]), "Waiting(Running([\"b\"]))"),
            (ci(&[("a", Failed), ("b", Running)], &[]), "Failed([Check { name: \"a\""),
            (ci(&[("a", Passed), ("b", Failed)], &["a"]), "Green"),
            (Ci { required_unknown: true, ..ci(&[("a", Passed), ("b", Failed)], &["a"]) }, "Failed"),
            (ci(&[("a", Passed)], &["a", "b"]), "Waiting(Missing([\"b\"]))"),
            (ci(&[("a", Passed), ("CI", NeedsApproval)], &["b"]), "Waiting(Approval([\"CI\"]))"),
            (ci(&[("ci/a", Passed), ("ci/b/c", Failed)], &["ci/*"]), "Failed([Check { name: \"ci/b/c\""),
            (other_app, "Waiting(Missing([\"a\"]))"),
        ] {
            let verdict = format!("{:?}", ci.verdict("gantry"));
            assert!(verdict.starts_with(expected), "{ci:?} gave {verdict}");
        }
    }
}
