//! What the gate decides, and how it says so.

use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

/// Ordered from the most lenient to the strictest.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Decision {
    #[default]
    Pass,
    /// Proposed and labelled, and never landed automatically.
    Held,
    Refused,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub decision: Decision,
    /// Every changed path, in the order given.
    pub paths: Vec<PathVerdict>,
    /// What is wrong with the change as a whole.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathVerdict {
    /// As [`display_path`] writes it.
    pub path: String,
    pub status: Status,
    pub decision: Decision,
    /// The first is the one that decided.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<Finding>,
}

/// Serialised as the letters of `git diff --name-status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    #[serde(rename = "A")]
    Added,
    #[serde(rename = "M")]
    Modified,
    #[serde(rename = "D")]
    Deleted,
    #[serde(rename = "T")]
    TypeChanged,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub rule: Rule,
    /// Why, in words. It never quotes a file's content.
    pub detail: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

/// Every rule that refuses comes before every rule that holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    GitEntry,
    UnsafePath,
    BuiltInProtected,
    ProtectedPaths,
    AllowedPaths,
    AppendOnlyPaths,
    Submodule,
    Lfs,
    EscapingLink,
    Secret,
    TooManyFiles,
    TooLarge,
    ReviewPaths,
    RuleFile,
    CheckConfig,
    ManifestCheckSettings,
    DeletedTest,
    InlineTest,
    Marker,
}

impl Rule {
    pub fn decision(self) -> Decision {
        if self < Self::ReviewPaths { Decision::Refused } else { Decision::Held }
    }
}

impl Verdict {
    /// One line for each path, or limit, that came out as `decision`.
    pub fn reasons(&self, decision: Decision) -> Vec<String> {
        let applies = |finding: &&Finding| finding.rule.decision() == decision;
        let paths = self.paths.iter().filter(|path| path.decision == decision).map(|path| {
            let findings: Vec<_> = path.findings.iter().filter(applies).map(Finding::to_string).collect();
            format!("{}: {}", path.path, findings.join("; "))
        });
        self.findings.iter().filter(applies).map(Finding::to_string).chain(paths).collect()
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)?;
        self.line.map_or(Ok(()), |line| write!(f, " (line {line})"))
    }
}

/// A path as text that is safe to show. Like git, it quotes a path with odd bytes and writes them in octal.
pub fn display_path(path: &[u8]) -> String {
    let mut text = String::with_capacity(path.len());
    let octal = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            let _ = write!(text, "\\{byte:03o}");
        }
    };
    for chunk in path.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\\' => text.extend(['\\', character]),
                _ if character.is_control() || is_invisible(character) => {
                    octal(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
                }
                _ => text.push(character),
            }
        }
        octal(&mut text, chunk.invalid());
    }
    if text.len() == path.len() { text } else { format!("\"{text}\"") }
}

/// Joiners and direction marks, which change how a name reads and which HFS+ ignores.
pub(super) fn is_invisible(character: char) -> bool {
    matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}')
}
