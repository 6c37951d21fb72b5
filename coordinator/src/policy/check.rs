//! Judges what a check printed, against what is forgiven.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use gantry_proto::paths::CHECKOUT;
use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::document::File;
use super::plan::{Check, Ratchet, Tolerance};

/// The folder of the target repository that holds committed baselines.
pub const BASELINE_DIR: &str = ".ynh/baseline";

/// Past this many different findings, only their number is compared.
const MAX_FINGERPRINTS: usize = 2000;

/// The most memory that a compiled `match` pattern may take.
const MAX_PATTERN_BYTES: usize = 2 << 20;

/// The shell's exit codes. Higher ones mean that a signal ended the program.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

#[derive(Clone, Copy, Debug)]
pub struct Execution<'a> {
    pub exit_code: i32,
    pub output: &'a [u8],
    /// Whether part of the output was dropped.
    pub cut: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pass,
    /// Blocks the change. `new` has the findings that are not forgiven; when it is empty, show the whole output.
    Fail {
        new: Vec<String>,
    },
    /// It failed with forgiven findings only.
    Known,
    /// It failed, and its tolerance lets the change through.
    Reported,
    /// The shell could not find or run a tool.
    CouldNotRun,
}

/// What a failing check found: a baseline's entry, or a run at the base.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// The number of different findings.
    count: usize,
    /// The number of findings, repeats included.
    total: usize,
    truncated: bool,
    fingerprints: BTreeSet<String>,
    /// How often each fingerprint came, if more than once. A baseline knows only its `total`.
    repeats: Option<BTreeMap<String, usize>>,
    /// Most tools exit with a higher code for a crash than for findings. A baseline has none.
    exit_code: Option<i32>,
}

impl Findings {
    /// `None` unless the run failed in the ordinary way, with all its output kept and at least one finding.
    pub fn of(check: &Check, run: &Execution) -> Option<Self> {
        Some(Self { exit_code: Some(run.exit_code), ..Self::from_lines(&finding_lines(check, run)?) })
    }

    fn from_lines(lines: &[(String, String)]) -> Self {
        let mut times = BTreeMap::<String, usize>::new();
        lines.iter().for_each(|(fingerprint, _)| *times.entry(fingerprint.clone()).or_default() += 1);
        let (count, truncated) = (times.len(), times.len() > MAX_FINGERPRINTS);
        times.retain(|_, _| !truncated);
        let fingerprints = times.keys().cloned().collect();
        times.retain(|_, times| *times > 1);
        Self { count, total: lines.len(), truncated, fingerprints, repeats: Some(times), exit_code: None }
    }

    /// Whether these findings account for every finding of `found` that has this fingerprint.
    fn forgives(&self, fingerprint: &String, found: &Self) -> bool {
        let times = |findings: &Self| findings.repeats.as_ref()?.get(fingerprint).copied();
        self.fingerprints.contains(fingerprint)
            && match self.repeats {
                Some(_) => times(found) <= times(self),
                None => times(found).is_none() || found.total <= self.total,
            }
    }
}

pub fn judge(check: &Check, run: &Execution, forgiven: Option<&Findings>) -> Status {
    let fail =
        |new| if check.tolerance == Tolerance::Blocking { Status::Fail { new } } else { Status::Reported };
    match run.exit_code {
        0 => return Status::Pass,
        NOT_EXECUTABLE | NOT_FOUND => return Status::CouldNotRun,
        _ => {}
    }
    let forgiven = forgiven.filter(|it| it.exit_code.is_none_or(|code| run.exit_code <= code));
    let Some(forgiven) = forgiven else { return fail(Vec::new()) };
    let Some(mut lines) = finding_lines(check, run) else { return fail(Vec::new()) };
    let found = Findings::from_lines(&lines);
    lines.retain(|(fingerprint, _)| !forgiven.truncated && !forgiven.forgives(fingerprint, &found));
    let known = match check.ratchet {
        Ratchet::Count => found.total <= forgiven.total,
        Ratchet::Fingerprint if forgiven.truncated => {
            found.count <= forgiven.count && found.total <= forgiven.total
        }
        Ratchet::Fingerprint => lines.is_empty(),
    };
    if known { Status::Known } else { fail(lines.into_iter().map(|(_, line)| line).collect()) }
}

/// Whether a package manager failed for want of a network, which no job has.
pub fn lacks_dependency(run: &Execution) -> bool {
    const COMPLAINTS: [&str; 10] = [
        "could not download file from 'https://static.rust-lang.org",
        "lookup proxy.golang.org",
        "module lookup disabled by GOPROXY=off",
        "Could not resolve host: index.crates.io",
        "Could not resolve host: static.crates.io",
        "but --offline was specified",
        "No matching distribution found for",
        "EAI_AGAIN registry.",
        "ENOTFOUND registry.",
        "repo.maven.apache.org: Temporary failure",
    ];
    run.exit_code != 0
        && COMPLAINTS.iter().any(|complaint| memchr::memmem::find(run.output, complaint.as_bytes()).is_some())
}

/// The same for two failures that differ only in line numbers, timings, addresses and order.
pub fn digest(run: &Execution) -> String {
    static VOLATILE: LazyLock<Regex> = LazyLock::new(|| built_in(r"0x[0-9a-f]+|/tmp/[^ ]+|\([0-9]+\)"));
    let output = String::from_utf8_lossy(run.output);
    let lines: BTreeSet<_> =
        output.lines().map(|line| VOLATILE.replace_all(&normalise(line), "").into_owned()).collect();
    short_hash(&lines.into_iter().fold(run.exit_code.to_string(), |text, line| text + "\n" + &line))
}

/// Each finding's fingerprint and text. A program that was killed may not have got to its new findings.
fn finding_lines(check: &Check, run: &Execution) -> Option<Vec<(String, String)>> {
    if run.cut || !(1..NOT_EXECUTABLE).contains(&run.exit_code) {
        return None;
    }
    let pattern = check.matches.as_deref().map(compile).transpose().ok()?;
    let output = String::from_utf8_lossy(run.output);
    let chosen = |line: &&str| {
        !line.trim().is_empty()
            && pattern.as_ref().is_none_or(|it| it.is_match(line.trim()) || it.is_match(line))
    };
    let finding = |line: &str| (short_hash(&normalise(line)), line.trim().to_owned());
    let lines: Vec<_> = output.lines().filter(chosen).map(finding).collect();
    (!lines.is_empty()).then_some(lines)
}

fn normalise(line: &str) -> String {
    static POSITION: LazyLock<Regex> = LazyLock::new(|| built_in(r":[0-9]+(:[0-9]+)?"));
    static DURATION: LazyLock<Regex> = LazyLock::new(|| {
        built_in(r"(?-u:\b)([0-9]+m)?([0-9]+\.[0-9]+ ?(ns|µs|us|ms|s)|[0-9]+ ?(ns|µs|us|ms))(?-u:\b)")
    });
    let line = line.trim().replace(&format!("{CHECKOUT}/"), "");
    DURATION.replace_all(&POSITION.replace_all(&line, ":N"), "Ns").into_owned()
}

fn built_in(pattern: &'static str) -> Regex {
    Regex::new(pattern).expect("a built-in pattern is valid")
}

pub(super) fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build()
}

fn short_hash(text: &str) -> String {
    crate::ids::digest(text)[..12].to_owned()
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the baseline {file} cannot be trusted: {why}; restore it or record it again")]
pub struct Tamper {
    pub file: String,
    pub why: String,
}

/// Reads the files under [`BASELINE_DIR`], and returns what they forgive for one harness, by check.
pub fn baseline<'a>(
    harness: &str,
    files: impl IntoIterator<Item = File<'a>>,
) -> Result<BTreeMap<String, Findings>, Tamper> {
    #[derive(Deserialize)]
    struct Entry {
        version: u32,
        harness: String,
        sensor: String,
        status: Option<String>,
        count: Option<usize>,
        total: Option<usize>,
        truncated: Option<bool>,
        fingerprints: Option<BTreeSet<String>>,
    }

    let mut forgiven = BTreeMap::new();
    for file in files.into_iter().filter(|file| file.name.ends_with(".json")) {
        let tamper = |why: String| Tamper { file: file.name.to_owned(), why };
        let text = String::from_utf8_lossy(file.bytes);
        if text.lines().any(|line| line.starts_with("<<<<<<<")) {
            return Err(tamper("it has conflict markers".to_owned()));
        }
        let entry: Entry = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| tamper(error.to_string()))?;
        if entry.version != 2 {
            return Err(tamper(format!("its version is {}, not 2", entry.version)));
        }
        // ynh records an id such as `local/demo`, which ends with the harness's name.
        if entry.harness.rsplit('/').next() == Some(harness) && entry.status.as_deref() != Some("pass") {
            let fingerprints = entry.fingerprints.unwrap_or_default();
            let count = entry.count.unwrap_or(fingerprints.len());
            let (total, truncated) = (entry.total.unwrap_or(count), entry.truncated.unwrap_or(false));
            let findings = Findings { count, total, truncated, fingerprints, ..Findings::default() };
            forgiven.insert(entry.sensor, findings);
        }
    }
    Ok(forgiven)
}
