//! The built-in path lists, and how a path is compared with them.
//!
//! A pattern applies at any depth unless it starts with `/`, and covers a folder's contents if it ends with
//! `/`. `*` stands for any part of one name.

use std::ops::Range;
use std::sync::LazyLock;

use super::verdict::is_invisible;

/// What runs with secrets on a push, what decides who reviews, and Gantry's own policy.
pub(super) static PROTECTED: List = list!(
    "/.github/workflows/ /.github/actions/ /.agents/ /.ynh/ /.ynm/ /.ynf/ /.ynh-plugin/
     /CODEOWNERS /docs/CODEOWNERS /.github/CODEOWNERS /.gitlab/CODEOWNERS /.bitbucket/CODEOWNERS
     /.gitea/ /.forgejo/ /.gitlab-ci.yml /.gitlab/ci/ /.woodpecker* /.woodpecker*/ /.buildkite/ /.circleci/
     Jenkinsfile* /.drone.y*ml /.travis.yml /.cirrus.yml /.semaphore/ /.teamcity/ /.tekton/
     /azure-pipelines*.y*ml /bitbucket-pipelines.yml /appveyor.yml /.appveyor.yml /cloudbuild.y*ml /.ci/"
);

/// What steers agents or automation.
pub(super) static RULE_FILES: List = list!(
    "CLAUDE.md CLAUDE.local.md AGENTS.md AGENTS.override.md GEMINI.md .mcp.json .gitattributes .gitmodules
     CODEOWNERS /.github/ .claude/ .codex/ .cursor/ .gemini/ .cursorrules .windsurfrules /.githooks/ /.husky/
     /.pre-commit-config.y*ml /lefthook.y*ml /.lfsconfig /.devcontainer/ /.vscode/tasks.json /.envrc"
);

/// Rule files once they exist: a new script passes, and an edit to an old one waits.
pub(super) static EXISTING_RULE_FILES: List = list!("/scripts/ /skills/");

pub(super) static TESTS: List = list!(
    "*_test.go test_*.py *_test.py tests.py conftest.py *_spec.rb *_test.rb *.snap
     *.test.js *.test.jsx *.test.mjs *.test.cjs *.test.ts *.test.tsx *.test.mts *.test.cts
     *.spec.js *.spec.jsx *.spec.mjs *.spec.cjs *.spec.ts *.spec.tsx *.spec.mts *.spec.cts
     test/ tests/ __tests__/ e2e/ testdata/ spec/ __snapshots__/ __mocks__/ __fixtures__/"
);

pub(super) static CHECK_CONFIG: List = list!(
    "Makefile GNUmakefile *.mk justfile .justfile Taskfile.y*ml codecov.y*ml .codecov.y*ml
     .golangci.* staticcheck.conf
     clippy.toml .clippy.toml rustfmt.toml .rustfmt.toml rust-toolchain rust-toolchain.toml deny.toml
     .cargo/config .cargo/config.toml .config/nextest.toml
     tox.ini pytest.ini .pytest.ini pytest.toml .pytest.toml noxfile.py .coveragerc ruff.toml .ruff.toml .flake8
     mypy.ini .mypy.ini pylintrc .pylintrc pyrightconfig.json sitecustomize.py usercustomize.py
     *test*.sh *check*.sh *lint*.sh *verify*.sh go.work node_modules/ .venv/ /venv/
     /pytest.py /pytest/ /unittest.py /unittest/
     jest.config.* jest.setup.* vitest.config.* vitest.setup.* vitest.workspace.* playwright.config.* vite.config.*
     karma.conf.* cypress.config.* eslint.config.* .eslintrc* .eslintignore .mocharc* .nycrc* .c8rc* biome.json*
     .prettierrc* .prettierignore tsconfig*.json .npmrc .rspec .rubocop.yml"
);

const MANIFEST_NAMES: &str =
    "go.mod go.work Cargo.toml package.json pnpm-workspace.yaml pyproject.toml setup.cfg setup.py Pipfile
     requirements*.txt *-requirements.txt requirements/*.txt constraints*.txt Gemfile";
const LOCKFILE_NAMES: &str =
    "go.sum go.work.sum Cargo.lock package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock
     poetry.lock uv.lock pdm.lock Pipfile.lock Gemfile.lock";
const TOOLCHAIN_NAMES: &str = "rust-toolchain rust-toolchain.toml .npmrc .yarnrc.yml";
static MANIFESTS: List = list!(MANIFEST_NAMES);
static LOCKFILES: List = list!(LOCKFILE_NAMES);

/// Files that can hold tests and assertions beside the code.
pub(super) static SOURCE: List = list!(
    "*.rs *.py *.go *.js *.jsx *.mjs *.cjs *.ts *.tsx *.java *.kt *.rb *.c *.cc *.cpp *.h *.cs *.swift"
);

/// Files that talk about markers without obeying them.
pub(super) static PROSE: List = list!("*.md *.mdx *.rst *.txt *.adoc");

/// What a path is to a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Tests and their fixtures.
    Test,
    CheckConfig,
    Manifest,
    Lockfile,
    RuleFile,
    Other,
}

pub fn classify(path: &[u8]) -> Class {
    let folded = fold(path);
    let names: Vec<_> = folded.split('/').collect();
    let classes = [
        (&CHECK_CONFIG, Class::CheckConfig),
        (&TESTS, Class::Test),
        (&MANIFESTS, Class::Manifest),
        (&LOCKFILES, Class::Lockfile),
        (&RULE_FILES, Class::RuleFile),
    ];
    classes.into_iter().find(|(list, _)| list.has(&names)).map_or(Class::Other, |(_, class)| class)
}

/// The class of the folder that a link at this path would stand in for, if checks take it from the base.
pub(super) fn classify_below(path: &[u8]) -> Option<Class> {
    let folded = fold(path);
    let names: Vec<_> = folded.split('/').collect();
    let classes = [(&CHECK_CONFIG, Class::CheckConfig), (&TESTS, Class::Test)];
    classes.into_iter().find(|(list, _)| list.find_below(&names).is_some()).map(|(_, class)| class)
}

/// The files that declare or lock dependencies, or say what installs them, as globs.
pub fn dependency_globs() -> Vec<String> {
    let names = [MANIFEST_NAMES, LOCKFILE_NAMES, TOOLCHAIN_NAMES].into_iter().flat_map(str::split_whitespace);
    names.map(|name| format!("**/{name}")).collect()
}

/// One spelling for all the paths that a case-blind file system takes for the same.
pub(super) fn fold(path: &[u8]) -> String {
    let text = String::from_utf8_lossy(path);
    if text.is_ascii() {
        return text.to_ascii_lowercase();
    }
    let visible = text.chars().filter(|c| !is_invisible(*c));
    visible.flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect()
}

/// Whether a folded name means `.git` on some file system. NTFS also has short names, streams and backslashes.
pub(super) fn is_git(name: &str) -> bool {
    name.split('\\').any(|part| {
        let stem = part.split(':').next().unwrap_or(part).trim_end_matches(['.', ' ']);
        stem == ".git" || stem == "git~1"
    })
}

pub(super) struct List(LazyLock<Vec<Pattern>>);

macro_rules! list {
    ($patterns:expr) => {
        List(LazyLock::new(|| $patterns.split_whitespace().map(Pattern::new).collect()))
    };
}
use list;

struct Pattern {
    text: &'static str,
    /// Each name, split at its stars.
    names: Vec<Vec<String>>,
}

impl List {
    /// The first pattern that covers a path, given as its folded names.
    pub(super) fn find(&self, names: &[&str]) -> Option<&'static str> {
        self.0.iter().find(|pattern| pattern.covers(names)).map(|pattern| pattern.text)
    }

    pub(super) fn has(&self, names: &[&str]) -> bool {
        self.find(names).is_some()
    }

    /// The first pattern for which a link at this path would stand in as a folder.
    pub(super) fn find_below(&self, names: &[&str]) -> Option<&'static str> {
        let found = self.0.iter().find(|pattern| {
            let folders = pattern.names.len() - usize::from(!pattern.text.ends_with('/'));
            pattern.starts_at_any(names.len().saturating_sub(folders)..names.len(), names)
        });
        found.map(|pattern| pattern.text)
    }
}

impl Pattern {
    fn new(text: &'static str) -> Self {
        let names = text.trim_matches('/').split('/');
        Self { text, names: names.map(|name| name.split('*').map(str::to_lowercase).collect()).collect() }
    }

    fn covers(&self, names: &[&str]) -> bool {
        let Some(spare) = names.len().checked_sub(self.names.len()) else { return false };
        let starts = if self.text.ends_with('/') { 0..spare } else { spare..spare + 1 };
        self.starts_at_any(starts, names)
    }

    fn starts_at_any(&self, starts: Range<usize>, names: &[&str]) -> bool {
        let rooted = self.text.starts_with('/');
        starts.take_while(|start| !rooted || *start == 0).any(|start| self.starts(&names[start..]))
    }

    fn starts(&self, names: &[&str]) -> bool {
        self.names.iter().zip(names).all(|(parts, name)| match parts.as_slice() {
            [first, middle @ .., last] => {
                let inner = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
                middle.iter().fold(inner, |rest, part| Some(rest?.split_once(part)?.1)).is_some()
            }
            whole => whole == [*name],
        })
    }
}
