//! Applies every rule to every entry.

use super::globs::{Globs, Restriction};
use super::paths::{self, Class, List};
use super::scan::{Earlier, scan};
use super::{Contents, Decision, Entry, Finding, Mode, PathVerdict, Rule, Rules, Side, Status, Verdict};
use super::{display_path, links};

/// Judges a change. It fails only when `contents` does.
pub fn judge<C: Contents>(rules: &Rules, entries: &[Entry], contents: &C) -> Result<Verdict, C::Error> {
    let by_path = PathRules::new(rules);
    let mut findings = over_limits(rules, entries);
    let mut found: Vec<_> = entries.iter().map(|entry| by_path.judge(entry)).collect();

    if findings.is_empty() {
        let mut earlier = Earlier::new(entries);
        for (entry, found) in entries.iter().zip(&mut found) {
            found.extend(scan(entry, &mut earlier, contents)?);
        }
        let escapes = links::escaping(entries, contents)?;
        for index in escapes.changed {
            found[index].push(finding(Rule::EscapingLink, "the link does not stay inside the repository"));
        }
        for path in escapes.untouched {
            let detail =
                format!("the change makes the link {} lead out of the repository", display_path(&path));
            findings.push(finding(Rule::EscapingLink, detail));
        }
    }

    let judged = entries.iter().zip(found).map(|(entry, mut findings)| {
        findings.sort_by_key(|finding| finding.rule);
        let decision = strictest(&findings);
        PathVerdict { path: display_path(&entry.path), status: entry.status(), decision, findings }
    });
    let paths: Vec<_> = judged.collect();
    let decision = paths.iter().map(|path| path.decision).fold(strictest(&findings), Decision::max);
    Ok(Verdict { decision, paths, findings })
}

pub(super) fn finding(rule: Rule, detail: impl Into<String>) -> Finding {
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
            let pattern = pattern.trim_start_matches('/');
            add(Rule::BuiltInProtected, &format!("protected by the built-in rule {pattern}"));
        }
        if let Some(pattern) = listed(&self.protected) {
            add(Rule::ProtectedPaths, &format!("protected by protected_paths {pattern}"));
        }
        if let Some(index) = self.allowed.iter().position(|list| !list.matches(&entry.path)) {
            let patterns = abridged(&self.rules.allowed[index]);
            add(Rule::AllowedPaths, &format!("outside allowed_paths {patterns}"));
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
        let is_in = |list| built_in(list).is_some();
        if is_in(&paths::RULE_FILES) || existed && is_in(&paths::EXISTING_RULE_FILES) {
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
    const MAX_SHOWN: usize = 5;
    let more = if patterns.len() > MAX_SHOWN { ", ..." } else { "" };
    format!("{}{more}", patterns[..patterns.len().min(MAX_SHOWN)].join(", "))
}
