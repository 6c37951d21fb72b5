//! Manifests mix dependencies with settings that decide what a check runs. This picks out the settings.

use bstr::ByteSlice;
use serde_json::Value;

const NODE_KEYS: &str = "scripts workspaces jest vitest mocha ava tap nyc c8 eslintConfig eslintIgnore prettier xo standard babel";
const CARGO_WORDS: &str =
    "lints profile test bench harness doctest autotests required-features default-members members exclude";
const PYTHON_WORDS: &str = "pytest pytest11 coverage tox nox ruff mypy pyright ty pylint flake8 pycodestyle black isort bandit poe envs";

#[derive(Clone, Copy)]
pub(super) enum Manifest {
    Node,
    /// TOML or INI, with the words that mark a section or a key as a check setting.
    Sections(&'static str),
}

impl Manifest {
    pub(super) fn named(folded_name: &str) -> Option<Self> {
        match folded_name {
            "package.json" => Some(Self::Node),
            "cargo.toml" => Some(Self::Sections(CARGO_WORDS)),
            "pyproject.toml" | "setup.cfg" => Some(Self::Sections(PYTHON_WORDS)),
            _ => None,
        }
    }

    /// The settings in a form that can be compared.
    pub(super) fn check_settings(self, bytes: &[u8]) -> Vec<String> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).to_str_lossy();
        match self {
            _ if text.is_empty() => Vec::new(),
            Self::Node => match serde_json::from_str::<Value>(&text) {
                Ok(json) => {
                    NODE_KEYS.split(' ').filter_map(|key| Some(format!("{key} {}", json.get(key)?))).collect()
                }
                Err(_) => vec![text.into_owned()],
            },
            Self::Sections(words) => settings_lines(&text, words),
        }
    }
}

fn settings_lines(text: &str, words: &str) -> Vec<String> {
    let names_setting = |text: &str| {
        let mut parts = text.split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '-' | '_'));
        // An escape in a quoted key could spell any word.
        text.contains('\\')
            || parts.any(|part| part.starts_with("mypy-") || words.split(' ').any(|word| word == part))
    };
    let names_packages =
        |text: &str| ["dependenc", "require]", "features]"].iter().any(|word| text.contains(word));
    let (mut settings, mut section, mut setting) = (Vec::new(), "", false);
    for raw in text.lines() {
        let line = raw.trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if line.starts_with('[') && !line.ends_with(',') {
            section = line.split('#').next().unwrap_or(line).trim_end();
            setting = !names_packages(section) && names_setting(section);
        } else if let Some((key, value)) = line.split_once('=').filter(|(key, _)| is_key(key, raw)) {
            let named = if value.trim_start().starts_with('{') { line } else { key };
            setting = !names_packages(section)
                && (names_setting(section) || !names_packages(key) && names_setting(named));
        }
        if setting {
            settings.push(format!("{section} {line}"));
        }
    }
    settings
}

/// Tells `name = value` from a list's line such as `"pytest>=8",` or an indented `pytest==8`.
fn is_key(key: &str, line: &str) -> bool {
    !key.ends_with(['<', '>', '~', '!']) && !line.contains("==")
        || !line.starts_with([' ', '\t']) && line.contains(" = ")
}
