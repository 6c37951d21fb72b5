//! Secrets and addresses, as the operator's settings name them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use secrecy::SecretString;
use url::Url;

/// Looks up a variable of the worker's environment.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The worker's real environment. An empty variable counts as unset.
pub fn process_env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Reads a secret from the file or the variable that a setting names.
pub fn read_secret(file: Option<&Path>, variable: Option<&str>, env: Env) -> Result<Option<SecretString>> {
    let text = match (file, variable) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => bail!("both a file and a variable are named: keep one"),
        (Some(file), None) => {
            std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?
        }
        (None, Some(name)) => {
            env(name).with_context(|| format!("{name} is not set: export it for the worker"))?
        }
    };
    let secret = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !secret.is_empty() && !secret.contains(char::is_control),
        "the secret is empty or has several lines: give the value alone"
    );
    Ok(Some(secret.into()))
}

/// Parses the address of a server that the operator names.
pub fn http_url(text: &str) -> Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.context("the address must be a URL that starts with http:// or https://")
}
