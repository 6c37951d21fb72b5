//! What a check's exit code and output mean: it passed, it failed, or it could not run.

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::{CheckStatus, Item, JobRole, prompt};
use crate::gate::{Class, classify};
use crate::policy::Tolerance;
use crate::policy::check::{self, Execution, Findings, Status};
use crate::text::tail;

const MAX_FINDING_LINES: usize = 100;
const MAX_FINDING_BYTES: usize = 12 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckReading {
    Judged {
        status: CheckStatus,
        findings: String,
        digest: String,
    },
    AtBase {
        findings: Option<Findings>,
        could_run: bool,
    },
    /// The committed baseline cannot be read.
    Tampered(String),
}

/// `baseline` is what the repository's committed baseline forgives this check. `None` for a job that is no check.
pub fn read_check(
    item: &Item,
    role: JobRole,
    ran: &Execution,
    baseline: Option<&Findings>,
) -> Option<CheckReading> {
    let spec = role.check(&item.policy.plan)?;
    let JobRole::Check { check, .. } = role else {
        let could_run = check::judge(spec, ran, None) != Status::CouldNotRun && !check::lacks_dependency(ran);
        return Some(CheckReading::AtBase { findings: Findings::of(spec, ran), could_run });
    };
    let forgiven = baseline.or_else(|| item.run.at_base.get(&check)?.as_ref());
    let (status, new) = match check::judge(spec, ran, forgiven) {
        Status::Pass => {
            return Some(CheckReading::Judged {
                status: CheckStatus::Pass,
                findings: String::new(),
                digest: String::new(),
            });
        }
        // A dependency that the change itself brought in is the agent's to take back.
        Status::Fail { .. } if check::lacks_dependency(ran) && !changes_dependencies(item) => {
            (CheckStatus::CouldNotRun, Vec::new())
        }
        Status::Fail { new } => (CheckStatus::Fail, new),
        Status::Known => (CheckStatus::Known, Vec::new()),
        Status::Reported => (CheckStatus::Reported, Vec::new()),
        Status::CouldNotRun
            if spec.tolerance == Tolerance::Blocking && names_changed_path(item, ran.output) =>
        {
            (CheckStatus::Fail, Vec::new())
        }
        Status::CouldNotRun => (CheckStatus::CouldNotRun, Vec::new()),
    };
    let text = if new.is_empty() {
        let output = format!("{}\n(exit code {})", ran.output.to_str_lossy().trim_end(), ran.exit_code);
        output.trim_start_matches('\n').to_owned()
    } else {
        new.join("\n")
    };
    let findings = tail(&prompt::last_lines(&text, MAX_FINDING_LINES), MAX_FINDING_BYTES);
    Some(CheckReading::Judged { status, findings, digest: check::digest(ran) })
}

fn changes_dependencies(item: &Item) -> bool {
    item.changed_paths().any(|path| matches!(classify(path.as_bytes()), Class::Manifest | Class::Lockfile))
}

/// A script that the change deleted, or wrote without its executable bit, is no fault of the image.
fn names_changed_path(item: &Item, output: &[u8]) -> bool {
    let complaint = output.trim_ascii_end().lines().next_back().unwrap_or_default();
    item.changed_paths()
        .any(|path| ["/", " "].iter().any(|before| complaint.contains_str(format!("{before}{path}:"))))
}
