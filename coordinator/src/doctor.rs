//! The coordinator's checks for `gantry doctor`. None changes anything on a forge.

use std::path::Path;

use crate::Settings;
use crate::forge::CodeHost;
use crate::repo::{Branch, Mirrors, Objects};
use crate::store::Store;
use crate::workspace::{archived, remote_of};

pub enum Health {
    Fine(String),
    Risky(String),
    /// With the cause and the fix.
    Broken(String),
}

pub async fn redis(settings: &Settings) -> Health {
    match Store::open(settings).await {
        Ok(_) => Health::Fine("reachable, and keeps its keys".into()),
        Err(error) => Health::Broken(error.to_string()),
    }
}

/// One finding, by name, for each enrolled repository and for the one that `clone` came from.
pub async fn forges(settings: &Settings, clone: &Path, scratch: &Path) -> Vec<(String, Health)> {
    let forges = match settings.open_forges() {
        Ok(forges) => forges,
        Err(error) => return vec![("forges".into(), Health::Broken(format!("{error:#}")))],
    };
    let origin = Objects::discover(clone).ok().and_then(|clone| forges.get(&clone.origin_url()?));
    let (mut served, mut found) = (forges.enrolled(), Vec::new());
    served.extend(origin.filter(|origin| served.iter().all(|forge| forge.code.name() != origin.code.name())));
    for forge in served.into_iter().map(|forge| forge.code) {
        let fix = "check the name, and that the credential can write its code, issues and pull requests";
        let health = repository(&*forge, &settings.prefix, scratch)
            .await
            .unwrap_or_else(|error| Health::Broken(format!("{error:#}; {fix}")));
        found.push((forge.name().to_owned(), health));
    }
    found
}

async fn repository(forge: &dyn CodeHost, prefix: &str, scratch: &Path) -> anyhow::Result<Health> {
    if forge.locate().await?.archived {
        return Ok(Health::Broken(archived(forge.name())));
    }
    let remote = remote_of(forge).await?;
    let mirror = Mirrors::new(scratch.into(), prefix).open(&remote.url, "")?;
    let (Branch { name: branch, .. }, has_prefix) = mirror.remote_head(&remote).await?;
    if has_prefix {
        return Ok(Health::Broken(crate::loader::prefix_taken(prefix)));
    }
    Ok(match forge.could_merge_unreviewed(&branch).await? {
        Some(true) => Health::Risky(format!(
            "Gantry's credential could merge into {branch} unreviewed; protect it with a required approval"
        )),
        None => Health::Risky(format!(
            "{branch} has a protection rule that only administrators can read; see that it requires a review"
        )),
        Some(false) => Health::Fine(format!("reachable, and {branch} requires review")),
    })
}
