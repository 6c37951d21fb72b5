//! The forges that the operator configured, and the repositories enrolled on them.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, bail};
use http::HeaderMap;
use url::Url;

use super::client::Client;
use super::webhook::{Delivery, Refusal};
use super::{Forge, ForgeConfig, Kind, gitea, github};
use crate::secret::Secret;
use crate::text::same_name;

/// Building it makes no call and loads no certificates.
#[derive(Default)]
pub struct Forges(Vec<Entry>);

struct Entry {
    client: Arc<Client>,
    webhook_secret: Option<Secret>,
    /// By lower-case name.
    enrolled: BTreeMap<String, Forge>,
    /// A forge from the environment serves whichever repository is asked for.
    serves_any: bool,
}

impl Forges {
    pub fn new(configs: &[ForgeConfig]) -> anyhow::Result<Self> {
        let mut forges = Self::default();
        for (index, config) in configs.iter().enumerate() {
            let entry = forges.entry(config).with_context(|| format!("forges[{index}] is not usable"))?;
            forges.0.push(entry);
        }
        Ok(forges)
    }

    /// `GITEA_URL` with `GITEA_TOKEN`, and `GITHUB_TOKEN` with the optional `GITHUB_SERVER_URL`.
    /// Any repository is served and none is polled, so look up only what an operator named.
    pub fn from_env() -> anyhow::Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let github = variable("GITHUB_SERVER_URL").unwrap_or_else(|| "https://github.com".into());
        let mut forges = Self::default();
        for (kind, url, token) in [
            (Kind::Gitea, variable("GITEA_URL"), "GITEA_TOKEN"),
            (Kind::GitHub, Some(github), "GITHUB_TOKEN"),
        ] {
            if variable(token).is_some() {
                let config = ForgeConfig {
                    kind,
                    url: url.context("GITEA_TOKEN is set; set GITEA_URL to the server's address too")?,
                    api_url: None,
                    token: Some(Secret::Env { env: token.into() }),
                    app: None,
                    webhook_secret: None,
                    repositories: Vec::new(),
                };
                let entry =
                    forges.entry(&config).with_context(|| format!("the forge of {token} is not usable"))?;
                forges.0.push(Entry { serves_any: true, ..entry });
            }
        }
        Ok(forges)
    }

    fn entry(&self, config: &ForgeConfig) -> anyhow::Result<Entry> {
        let driver = match config.kind {
            Kind::GitHub => &github::DRIVER,
            Kind::Gitea => &gitea::DRIVER,
        };
        let client = Arc::new(Client::new(config, driver)?);
        config.webhook_secret.as_ref().map(Secret::read).transpose()?;
        let mut enrolled = BTreeMap::new();
        for name in &config.repositories {
            let Ok(forge) = client.open(name) else {
                bail!("{name:?} is not a repository; write it as owner/name");
            };
            if self.get(name).is_some() {
                bail!("{name} is enrolled on two forges; keep one");
            }
            enrolled.insert(name.to_lowercase(), forge);
        }
        Ok(Entry { client, webhook_secret: config.webhook_secret.clone(), enrolled, serves_any: false })
    }

    /// An enrolled repository, by `owner/name` or by its HTTP address, with or without `.git`.
    pub fn get(&self, name_or_url: &str) -> Option<Forge> {
        let url = Url::parse(name_or_url).ok();
        self.0.iter().find_map(|entry| {
            let name = url.as_ref().map_or(Some(name_or_url), |url| entry.name_in(url))?;
            let enrolled = |name: &str| entry.enrolled.get(&name.to_lowercase());
            match enrolled(name).or_else(|| enrolled(&entry.client.current_name(name))) {
                None if entry.serves_any => entry.client.open(name).ok(),
                enrolled => enrolled.cloned(),
            }
        })
    }

    /// Any repository on a configured forge, enrolled or not, by an address of git's in any protocol.
    pub fn at(&self, address: &str) -> Option<Forge> {
        let (url, is_web) = (crate::repo::web_address(address)?, address.starts_with("http"));
        let found = self.0.iter().filter_map(|entry| {
            // An ssh address has neither the port nor the leading folders of the web's.
            let by_ssh = url.path().trim_matches('/').trim_end_matches(".git");
            let by_ssh = (url.host() == entry.client.url.host()).then_some(by_ssh);
            let name = if is_web { entry.name_in(&url) } else { by_ssh }?;
            let is_enrolled = entry.enrolled.contains_key(&name.to_lowercase());
            Some((!is_enrolled, entry.client.open(name).ok()?))
        });
        Some(found.min_by_key(|(is_stranger, _)| *is_stranger)?.1)
    }

    /// Asks whether a name that is no longer enrolled has become one that is. If so, [`Forges::get`] then finds it.
    pub async fn follow_rename(&self, name: &str) {
        for forge in self.0.iter().filter_map(|entry| entry.client.open(name).ok()) {
            if let Err(error) = forge.code.locate().await {
                tracing::debug!(repository = name, "not found under another name: {error}");
            }
        }
    }

    /// The repositories to poll.
    pub fn enrolled(&self) -> Vec<Forge> {
        self.0.iter().flat_map(|entry| entry.enrolled.values().cloned()).collect()
    }

    /// Verifies a delivery. A forge's secret speaks only for the repositories enrolled on that forge.
    pub fn webhook(&self, headers: &HeaderMap, body: &[u8]) -> Result<Delivery, Refusal> {
        let mut refusal = Refusal::Signature;
        for entry in &self.0 {
            let Some(secret) = &entry.webhook_secret else { continue };
            let warn = |error: &_| tracing::warn!("cannot verify a webhook: {error:#}");
            let Ok(secret) = secret.read().inspect_err(warn) else { continue };
            match (entry.client.driver.verify_webhook)(&secret, headers, body) {
                Ok(delivery) => match entry.enrolled_as(&delivery.repository) {
                    Some(name) => return Ok(Delivery { repository: name.into(), ..delivery }),
                    None => refusal = Refusal::NotEnrolled,
                },
                Err(Refusal::Signature) => {}
                Err(other) => return Err(other),
            }
        }
        Err(refusal)
    }
}

impl Entry {
    /// The operator's name for a repository that may have been renamed since.
    fn enrolled_as(&self, name: &str) -> Option<&str> {
        let mut names = self.enrolled.values().map(|forge| forge.code.name());
        names.find(|ours| same_name(ours, name) || same_name(&self.client.current_name(ours), name))
    }

    fn name_in<'a>(&self, url: &'a Url) -> Option<&'a str> {
        let root = self.client.url.path().trim_end_matches('/');
        let (prefix, rest) = url.path().split_at_checked(root.len())?;
        let name = rest.strip_prefix('/')?.trim_end_matches('/');
        (url.origin() == self.client.url.origin() && same_name(prefix, root))
            .then(|| name.strip_suffix(".git").unwrap_or(name))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn config(changes: Value) -> ForgeConfig {
        let mut config = json!({ "kind": "gitea", "url": "https://git.invalid/sub/", "token": { "env": "PATH" },
            "repositories": ["Acme/App"] });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        serde_json::from_value(config).unwrap()
    }

    #[test]
    fn only_enrolled_repositories_on_their_own_host_are_found() {
        let forges = Forges::new(&[config(json!({}))]).unwrap();
        for name in
            ["acme/app", "https://git.invalid/sub/Acme/App.git", "https://GIT.invalid:443/sub/acme/app/"]
        {
            assert_eq!(forges.get(name).unwrap().code.clone_url(), "https://git.invalid/sub/Acme/App.git");
        }
        for name in [
            "acme/other",
            "/acme/app",
            "http://git.invalid/sub/acme/app",
            "https://git.invalid/acme/app",
            "https://git.invalid@other.invalid/sub/acme/app",
        ] {
            assert!(forges.get(name).is_none(), "{name}");
        }
    }

    #[test]
    fn a_forge_from_the_environment_serves_any_name_and_polls_none() {
        let mut forges = Forges::new(&[config(json!({ "repositories": [] }))]).unwrap();
        forges.0[0].serves_any = true;
        assert_eq!(forges.get("any/thing").unwrap().code.name(), "any/thing");
        assert!(forges.enrolled().is_empty());
        assert!(["../app", "./app", "a/b/c", "a/b?c"].iter().all(|name| forges.get(name).is_none()));
    }

    #[test]
    fn the_api_is_found_from_the_web_address() {
        for (url, api) in [
            ("https://github.com", "https://api.github.com/"),
            ("https://acme.ghe.com/", "https://api.acme.ghe.com/"),
            ("https://git.invalid", "https://git.invalid/api/v3"),
        ] {
            let forges = Forges::new(&[config(json!({ "kind": "github", "url": url }))]).unwrap();
            assert_eq!(forges.0[0].client.api.as_str(), api);
        }
    }

    #[test]
    fn mistakes_name_their_fix() {
        let app = json!({ "id": 1, "private_key_file": "Cargo.toml" });
        for (changes, fix) in [
            (json!({ "url": "git.invalid" }), "starts with https://"),
            (json!({ "url": "https://me:pw@git.invalid" }), "move its credential"),
            (json!({ "token": null }), "exactly one of"),
            (json!({ "token": { "env": "GANTRY_UNSET" } }), "$GANTRY_UNSET: it is not set"),
            (json!({ "app": app }), "only GitHub"),
            (json!({ "kind": "github", "token": null, "app": app }), "holds no RSA key"),
            (json!({ "repositories": ["app"] }), "owner/name"),
            (json!({}), "two forges"),
        ] {
            let error = Forges::new(&[config(json!({})), config(changes)]).err().unwrap();
            assert!(format!("{error:#}").contains(fix), "{error:#}");
        }
    }
}
