//! How a lane names its harness.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::policy::values::made_of;

/// A folder of the repository (`.` is its root), or `REPOSITORY@REF` with a tag or a commit.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub enum HarnessRef {
    /// Empty for the repository's root.
    Folder(String),
    Pin {
        url: String,
        reference: String,
    },
}

impl TryFrom<String> for HarnessRef {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Some((repository, reference)) = text.rsplit_once('@').filter(|_| !text.starts_with("./")) else {
            let folder = inside("", &text).filter(|_| !text.is_empty() && !text.contains("://"));
            let neither = format!("{text:?} is neither a folder of the repository nor REPOSITORY@TAG");
            return folder.map(Self::Folder).ok_or(neither);
        };
        if !made_of(reference, "._/+-") || reference.starts_with(['/', '+', '-']) || reference.contains("..")
        {
            return Err(format!("{text:?} must end with @ and a tag or a commit"));
        }
        let host = repository.split('/').next().unwrap_or_default();
        let is_odd = repository.starts_with('-') || repository.contains("::") || repository.contains("..");
        let url = match repository.split_once("://") {
            _ if is_odd || repository.contains(|c: char| c.is_whitespace() || c.is_control()) => None,
            Some(("https" | "http" | "ssh" | "git" | "file", _)) => Some(repository.to_owned()),
            Some(_) => None,
            None if repository.starts_with('/') || host.contains(':') => Some(repository.to_owned()),
            None => (host.contains('.') && host != repository).then(|| format!("https://{repository}")),
        };
        let pin = url.map(|url| Self::Pin { url, reference: reference.to_owned() });
        pin.ok_or(format!("{repository:?} is not a git address such as github.com/acme/harness"))
    }
}

/// `path` as seen from `folder`, unless it leaves the root.
pub(super) fn inside(folder: &str, path: &str) -> Option<String> {
    let mut names = Vec::new();
    for name in folder.split('/').chain(path.split('/')) {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()?),
            name => names.push(name),
        }
    }
    (!path.starts_with('/')).then(|| names.join("/"))
}
