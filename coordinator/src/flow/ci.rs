//! What a head's CI results come to, under the forge's rules and the lane's.

use crate::ci::{Check, Ci, CiVerdict, Required};
use crate::policy::RequiredCi;

/// No App has this id, so a requirement that names it stays unmet.
const UNKNOWN_APP: u64 = 0;

/// `own_prefix` starts the names of Gantry's own checks, which count for nothing.
pub fn ci_verdict(mut ci: Ci, lane_requires: &[RequiredCi], own_prefix: &str) -> CiVerdict {
    // With no required check, every check counts. Naming one in the lane must not excuse the others.
    let of_all = ci.required.is_empty().then(|| ci.verdict(own_prefix));
    for wanted in lane_requires {
        let is_from_app = |check: &&Check| {
            wanted.app.as_ref().is_none_or(|app| check.run.as_ref().is_some_and(|run| run.app == *app))
        };
        let found = ci.checks.iter().filter(|check| check.name == wanted.name).find(is_from_app);
        let found_app = found.and_then(|check| check.run.as_ref()).map_or(UNKNOWN_APP, |run| run.app_id);
        if found.is_some() || !wanted.may_be_missing {
            let app_id = wanted.app.as_ref().map(|_| found_app);
            ci.required.push(Required { name: wanted.name.clone(), glob: false, app_id });
        }
    }
    of_all.filter(|verdict| *verdict != CiVerdict::Green).unwrap_or_else(|| ci.verdict(own_prefix))
}
