//! A lane's doublestar globs. The common shapes are compared directly; the rest are compiled once and kept.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex};

use globset::{Candidate, GlobBuilder, GlobSet};
use lru::LruCache;

use super::paths::fold;
use crate::lock;

const SPECIAL: [char; 5] = ['*', '?', '[', '{', '\\'];
const MAX_BYTES: usize = 512;
const MAX_COMPILED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

static COMPILED: LazyLock<Mutex<LruCache<String, Matcher>>> =
    LazyLock::new(|| Mutex::new(LruCache::new(MAX_COMPILED)));

/// Globs over whole paths: `*` stops at `/`, and `**` spans folders.
pub struct Globs(Vec<Matcher>);

#[derive(Clone)]
enum Matcher {
    Exact(String),
    Under(String),
    Named(String),
    UnderNamed(String),
    Compiled(Arc<GlobSet>),
    Broken,
}

impl Globs {
    pub fn new(patterns: &[String]) -> Self {
        Self(patterns.iter().map(|pattern| Matcher::new(pattern)).collect())
    }

    /// Says what is wrong with a pattern.
    pub fn validate(pattern: &str) -> Result<(), String> {
        if pattern.is_empty() || pattern.len() > MAX_BYTES {
            return Err(format!("a glob has 1 to {MAX_BYTES} bytes"));
        }
        let mistake = |why: &str| format!("{pattern:?}: {why}");
        if pattern.starts_with('!') {
            return Err(mistake("globs cannot be negated; write \\! for a name that starts with it"));
        }
        if pattern.contains("[:") {
            return Err(mistake("named classes are not read; write a range such as [0-9]"));
        }
        GlobBuilder::new(pattern).build().map(drop).map_err(|error| mistake(&error.kind().to_string()))
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.0.iter().any(|matcher| matcher.matches(path) == Some(true))
    }
}

/// Globs that restrict, and so match in every doubtful case: all that they would in `.gitignore`, another
/// spelling, or a pattern that is broken.
pub struct Restriction<'a>(Vec<Reading<'a>>);

/// One of the globs that a restricting `pattern` stands for, as it is and with its case folded.
struct Reading<'a> {
    pattern: &'a str,
    exact: Matcher,
    folded_glob: String,
    folded: Matcher,
}

impl<'a> Restriction<'a> {
    pub fn new(patterns: &'a [String]) -> Self {
        let compile = |pattern: &'a String| {
            readings(pattern).into_iter().map(|reading| {
                let folded_glob = fold(reading.as_bytes());
                let (exact, folded) = (Matcher::new(&reading), Matcher::new(&folded_glob));
                Reading { pattern, exact, folded_glob, folded }
            })
        };
        Self(patterns.iter().flat_map(compile).collect())
    }

    pub fn covers(&self, path: &[u8]) -> bool {
        self.find(path, &fold(path), false).is_some()
    }

    /// The first pattern that covers a path. A link also stands for all that could be reached through it.
    pub(super) fn find(&self, path: &[u8], folded: &str, link: bool) -> Option<&'a str> {
        // No real name is a NUL, so only a pattern that takes any name below the link matches this.
        let below = link.then(|| format!("{folded}/\0"));
        let found = self.0.iter().find(|it| {
            it.exact.matches(path) != Some(false)
                || it.folded.matches(folded.as_bytes()) == Some(true)
                || below.as_ref().is_some_and(|below| it.folded.matches(below.as_bytes()) == Some(true))
                || link && it.folded_glob.strip_prefix(folded).is_some_and(|rest| rest.starts_with('/'))
        });
        found.map(|reading| reading.pattern)
    }
}

/// The globs that a restricting pattern stands for. As in `.gitignore`, one that names a folder covers what is in
/// it, and one with no slash before its end applies at any depth. Brackets may also be part of a name.
fn readings(pattern: &str) -> Vec<String> {
    let pattern = if pattern.ends_with("\\ ") { pattern } else { pattern.trim_end() };
    let is_anchored = pattern.trim_end_matches('/').contains('/');
    let literally = pattern.contains(['[', '{']).then(|| globset::escape(pattern).replace("[*]", "*"));
    let spellings = literally.as_deref().into_iter().chain([pattern]).map(tidy);
    let placed = spellings.map(|glob| if is_anchored { glob } else { format!("**/{glob}") });
    placed
        .flat_map(|glob| (!glob.ends_with("/**")).then(|| format!("{glob}/**")).into_iter().chain([glob]))
        .collect()
}

/// Reads `/docs/`, `./docs/` and `docs/` as `docs/**`: taken literally they would match nothing.
fn tidy(pattern: &str) -> String {
    let pattern = pattern.trim_start_matches("./").trim_start_matches('/');
    if pattern.is_empty() || pattern.ends_with('/') { format!("{pattern}**") } else { pattern.to_owned() }
}

impl Matcher {
    fn new(pattern: &str) -> Self {
        let pattern = tidy(pattern);
        let literal = |text: &&str| !text.contains(SPECIAL);
        let at_any_depth = pattern.strip_prefix("**/");
        if literal(&pattern.as_str()) {
            Self::Exact(pattern)
        } else if let Some(folder) = pattern.strip_suffix("/**").filter(literal) {
            Self::Under(format!("{folder}/"))
        } else if let Some(name) = at_any_depth.filter(literal) {
            Self::Named(format!("/{name}"))
        } else if let Some(name) = at_any_depth.and_then(|it| it.strip_suffix("/**")).filter(literal) {
            Self::UnderNamed(format!("/{name}/"))
        } else {
            lock(&COMPILED).get_or_insert_ref(&pattern, || Self::compile(&pattern)).clone()
        }
    }

    fn compile(pattern: &str) -> Self {
        let glob = GlobBuilder::new(pattern).literal_separator(true).empty_alternates(true).build();
        glob.and_then(|glob| GlobSet::new([glob])).map_or(Self::Broken, |set| Self::Compiled(Arc::new(set)))
    }

    fn matches(&self, path: &[u8]) -> Option<bool> {
        Some(match self {
            Self::Exact(whole) => path == whole.as_bytes(),
            Self::Under(folder) => path.starts_with(folder.as_bytes()),
            Self::Named(name) => path.ends_with(name.as_bytes()) || path == &name.as_bytes()[1..],
            Self::UnderNamed(name) => {
                path.starts_with(&name.as_bytes()[1..])
                    || memchr::memmem::find(path, name.as_bytes()).is_some()
            }
            Self::Compiled(set) => set.is_match_candidate(&Candidate::from_bytes(path)),
            Self::Broken => return None,
        })
    }
}
