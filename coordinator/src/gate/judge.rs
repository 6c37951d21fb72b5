//! Applies every rule to every entry.

use std::collections::HashSet;

use super::globs::{Globs, Restriction};
use super::paths::{self, Class, List};
use super::{Contents, Decision, Entry, Finding, Judged, Mode, ObjectId, Rule, Rules, Side, Status, Verdict};
use super::{display_path, inline_tests, links, manifests, markers, secrets};

const LFS_POINTER: &[u8] = b"version https://git-lfs.github.com/spec/";

/// An old version past this size is not read, so all of the new one counts as added.
const LARGEST_OLD: u64 = 64 << 20;

/// Judges a change. It fails only when `contents` does.
pub fn judge<C: Contents>(rules: &Rules, entries: &[Entry], contents: &C) -> Result<Verdict, C::Error> {
    let by_path = PathRules::new(rules);
    let mut findings = over_limits(rules, entries);
    let mut found: Vec<_> = entries.iter().map(|entry| by_path.judge(entry)).collect();

    if findings.is_empty() {
        let moved =
            entries.iter().filter(|entry| entry.new.is_none()).filter_map(|entry| Some(entry.old?.id));
        let moved = moved.collect();
        for (entry, found) in entries.iter().zip(&mut found) {
            found.extend(scan(entry, &moved, contents)?);
        }
        for link in links::escaping(entries, contents)? {
            match link {
                links::Escape::Changed(index) => {
                    found[index]
                        .push(finding(Rule::EscapingLink, "the link does not stay inside the repository"));
                }
                links::Escape::Untouched(path) => findings.push(finding(
                    Rule::EscapingLink,
                    format!("the change makes the link {} lead out of the repository", display_path(&path)),
                )),
            }
        }
    }

    let judged = entries.iter().zip(found).map(|(entry, mut findings)| {
        findings.sort_by_key(|finding| finding.rule);
        Judged {
            path: display_path(&entry.path),
            status: entry.status(),
            decision: strictest(&findings),
            findings,
        }
    });
    let paths: Vec<_> = judged.collect();
    let decision = paths.iter().map(|path| path.decision).fold(strictest(&findings), Decision::max);
    Ok(Verdict { decision, paths, findings })
}

fn finding(rule: Rule, detail: impl Into<String>) -> Finding {
    Finding { rule, detail: detail.into(), line: None }
}

fn strictest(findings: &[Finding]) -> Decision {
    findings.iter().map(|finding| finding.rule.decision()).max().unwrap_or_default()
}

fn over_limits(rules: &Rules, entries: &[Entry]) -> Vec<Finding> {
    let Rules { max_files, max_bytes, .. } = *rules;
    let mut findings = Vec::new();
    if entries.len() > max_files as usize {
        let detail = format!("the change has {} files, and the limit is {max_files}", entries.len());
        findings.push(finding(Rule::TooManyFiles, detail));
    }
    let sizes = entries.iter().filter_map(|entry| Some((entry.new?.size, &entry.path)));
    let bytes = sizes.clone().fold(0, |sum: u64, (size, _)| sum.saturating_add(size));
    if bytes > max_bytes
        && let Some((_, largest)) = sizes.max()
    {
        let largest = display_path(largest);
        let detail = format!(
            "the changed files hold {bytes} bytes, and the limit is {max_bytes}; the largest is {largest}"
        );
        findings.push(finding(Rule::TooLarge, detail));
    }
    findings
}

impl Entry {
    fn status(&self) -> Status {
        let kind = |side: Side| if side.mode == Mode::Executable { Mode::File } else { side.mode };
        match (self.old, self.new) {
            (None, _) => Status::Added,
            (_, None) => Status::Deleted,
            (Some(old), Some(new)) if kind(old) == kind(new) => Status::Modified,
            _ => Status::TypeChanged,
        }
    }

    pub(super) fn involves(&self, mode: Mode) -> bool {
        self.old.iter().chain(&self.new).any(|side| side.mode == mode)
    }
}

/// The rules that need only an entry's path and modes.
struct PathRules<'a> {
    rules: &'a Rules,
    protected: Restriction<'a>,
    allowed: Vec<Globs>,
    append_only: Restriction<'a>,
    review: Restriction<'a>,
}

impl<'a> PathRules<'a> {
    fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            protected: Restriction::new(&rules.protected),
            allowed: rules.allowed.iter().map(|list| Globs::new(list)).collect(),
            append_only: Restriction::new(&rules.append_only),
            review: Restriction::new(&rules.review),
        }
    }

    fn judge(&self, entry: &Entry) -> Vec<Finding> {
        let folded = paths::fold(&entry.path);
        let names: Vec<_> = folded.split('/').collect();
        let (link, existed) = (entry.involves(Mode::Link), entry.old.is_some());
        let built_in = |list: &List| list.find(&names).or_else(|| list.find_below(&names).filter(|_| link));
        let listed = |list: &Restriction<'a>| list.find(&entry.path, &folded, link);
        let mut findings = Vec::new();
        let mut add = |rule, detail: &str| findings.push(finding(rule, detail));

        if names.iter().any(|name| paths::is_git(name)) {
            add(Rule::GitEntry, "a name that git takes for .git");
        }
        if names.iter().any(|name| matches!(*name, "" | "." | "..") || name.contains('\0')) {
            add(Rule::UnsafePath, "not a plain path inside the repository");
        }
        if let Some(pattern) = built_in(&paths::PROTECTED) {
            add(
                Rule::BuiltInProtected,
                &format!("protected by the built-in rule {}", pattern.trim_start_matches('/')),
            );
        }
        if let Some(pattern) = listed(&self.protected) {
            add(Rule::ProtectedPaths, &format!("protected by protected_paths {pattern}"));
        }
        if let Some(index) = self.allowed.iter().position(|list| !list.matches(&entry.path)) {
            add(
                Rule::AllowedPaths,
                &format!("outside allowed_paths {}", abridged(&self.rules.allowed[index])),
            );
        }
        if let Some(pattern) = listed(&self.append_only).filter(|_| existed) {
            add(Rule::AppendOnlyPaths, &format!("append_only_paths {pattern} takes new files only"));
        }
        if entry.involves(Mode::Gitlink) {
            add(Rule::Submodule, "a submodule cannot be added, moved or removed");
        }
        if let Some(pattern) = listed(&self.review) {
            add(Rule::ReviewPaths, &format!("in review_paths {pattern}"));
        }
        if built_in(&paths::RULE_FILES).is_some()
            || existed && built_in(&paths::EXISTING_RULE_FILES).is_some()
        {
            add(Rule::RuleFile, "a rule file, which steers agents or automation");
        }
        let [old, new] = [entry.old, entry.new].map(|side| side.map(|side| side.mode));
        if self.rules.classify_change(&entry.path, old, new) == Class::CheckConfig {
            add(Rule::CheckConfig, "check configuration is changed");
        }
        if matches!(entry.status(), Status::Deleted | Status::TypeChanged) && paths::TESTS.has(&names) {
            add(Rule::DeletedTest, "a test or fixture is deleted");
        }
        findings
    }
}

fn abridged(patterns: &[String]) -> String {
    const SHOWN: usize = 5;
    let more = if patterns.len() > SHOWN { ", ..." } else { "" };
    format!("{}{more}", patterns[..patterns.len().min(SHOWN)].join(", "))
}

/// The rules that read a file. `moved` holds the blobs of deleted files, which are not new under another name.
fn scan<C: Contents>(
    entry: &Entry,
    moved: &HashSet<ObjectId>,
    contents: &C,
) -> Result<Vec<Finding>, C::Error> {
    let folded = paths::fold(&entry.path);
    let names: Vec<_> = folded.split('/').collect();
    let name = names.last().copied().unwrap_or_default();
    let (source, manifest) = (paths::SOURCE.has(&names), manifests::Manifest::named(name));
    let blob = |side: Option<Side>| side.filter(|side| side.mode != Mode::Gitlink);
    let (old, new) = (blob(entry.old).filter(|old| old.size <= LARGEST_OLD), blob(entry.new));
    if old.map(|old| old.id) == new.map(|new| new.id) || new.is_none() && !source && manifest.is_none() {
        return Ok(Vec::new());
    }
    let read = |side: Option<Side>| side.map_or(Ok(Vec::new()), |side| contents.blob(&side.id));
    let (before, after) = (read(old)?, read(new)?);
    let mut findings = Vec::new();
    let mut add = |rule, detail: &str, line| findings.push(Finding { line, ..finding(rule, detail) });

    if before.starts_with(LFS_POINTER) && new.is_some() && !after.starts_with(LFS_POINTER) {
        add(Rule::Lfs, "a file kept in Git LFS cannot be changed", None);
    }
    if new.is_some_and(|new| old.is_some() || !moved.contains(&new.id)) {
        for (kind, line) in secrets::added(&before, &after) {
            add(Rule::Secret, &format!("adds what looks like {kind}"), Some(line));
        }
        if source || !paths::PROSE.has(&names) && memchr::memchr(0, &after).is_none() {
            for (marker, line) in markers::added(&before, &after) {
                add(Rule::Marker, &format!("adds the skip or suppression marker {marker}"), Some(line));
            }
        }
    }
    if manifest.is_some_and(|manifest| manifest.check_settings(&before) != manifest.check_settings(&after)) {
        add(Rule::ManifestCheckSettings, "the manifest's check settings are changed", None);
    }
    if source && !paths::TESTS.has(&names) && inline_tests::weakened(name, &before, &after) {
        add(Rule::InlineTest, "a test or assertion in a source file is edited or removed", None);
    }
    Ok(findings)
}
