//! Lanes files for people who have none yet.

mod toolchains;

use serde_json::json;
use toolchains::Toolchain;

use super::plan::Vendor;

/// The one lane in each file written here.
pub const LANE: &str = "fix";

/// The lanes for `gantry run --check`.
pub fn for_checks(checks: &[String], vendor: Vendor) -> String {
    let name = |index| if checks.len() == 1 { "check".to_owned() } else { format!("check-{index}") };
    let checks: serde_json::Map<_, _> =
        (1..).map(name).zip(checks.iter().map(|command| json!(command))).collect();
    json!({"version": 1, "lanes": {LANE: {"run": {"agent": {"vendor": vendor}}, "checks": checks}}})
        .to_string()
}

#[derive(Clone, Debug)]
pub struct Starter {
    /// `go`, `rust`, `python` or `node`.
    pub ecosystem: &'static str,
    pub lanes: String,
    /// Guesses that its user should check.
    pub doubts: Vec<String>,
}

/// The lanes for `gantry init`. `read` gives a file by its path from the repository's root.
pub fn for_repository(mut read: impl FnMut(&str) -> Option<Vec<u8>>) -> Option<Starter> {
    let mut read =
        |path: &str| Some(String::from_utf8_lossy(&read(path)?).trim_start_matches('\u{feff}').to_owned());
    let mut found = toolchains::ALL.into_iter().filter_map(|detect| detect(&mut read));
    let Toolchain { ecosystem, image, setup, checks, doubt } = found.next()?;
    let others = found.map(|other| {
        format!("there is also a {} project here, which these checks leave out", other.ecosystem)
    });
    let doubts = doubt.map(String::from).into_iter().chain(others).collect();
    let setup: String = setup.iter().map(|command| format!("        - {command}\n")).collect();
    let checks: String = checks.iter().map(|(name, command)| format!("      {name}: {command}\n")).collect();
    let lanes = format!(
        "\
# Gantry reads this file from the default branch, so commit it there.
# `gantry lanes check` validates it, and `gantry lanes show` prints what it amounts to.
version: 1
lanes:
  {LANE}:
    run:
      agent: {{ vendor: claude }} # or codex
      image: {image}
      # Runs once, and again when a lockfile changes. Nothing else has a network.
      setup:
{setup}      egress: {{ presets: [{ecosystem}] }}
    # A change is proposed only when all of these pass.
    checks:
{checks}    # A change that needs existing tests changed is proposed, and held for a person to read.
    changed_tests: hold
    # On a forge, the agent mends failed CI and answers reviews.
    when:
      ci_failed: {{ resume_with: ci_output, max: 2 }}
      changes_requested: {{ resume_with: review_comments, max: 5 }}
    labels:
      on_claim: {{ add: [gantry-working], remove: [gantry-proposed, gantry-needs-you] }}
      on_propose: {{ add: [gantry-proposed], remove: [gantry-working, gantry-needs-you] }}
      on_review: {{ add: [gantry-proposed], remove: [gantry-working, gantry-needs-you] }}
      on_escalate: {{ add: [gantry-needs-you], remove: [gantry-working, gantry-proposed] }}
      on_done: {{ remove: [gantry-working, gantry-proposed, gantry-needs-you] }}
    # budgets: {{ max_turns: 10, max_cost: 5.00 }}
    # pr:
    #   protected_paths: ['deploy/**']
    # intake:
    #   - {{ github.search: 'is:issue is:open label:gantry', every: 1m }}
"
    );
    Some(Starter { ecosystem, lanes, doubts })
}
