//! The REST calls that GitHub and Gitea have in common. Each passes in whatever it does differently.

mod pages;
pub mod pulls;
pub mod tickets;
pub mod webhook;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::Url;

pub use pages::{Pages, Paging};

use super::client::Client;
use super::reply::Reply;
use super::{Error, Location, Result, wire};

/// How long roles and branch protection are remembered.
const STABLE_FOR: Duration = Duration::from_secs(60);

/// One repository's part of the API. Paths are relative to `repos/OWNER/NAME/`.
pub struct RepoApi {
    pub client: Arc<Client>,
    /// As the operator wrote it.
    pub name: String,
    paging: &'static Paging,
}

impl RepoApi {
    pub fn new(client: Arc<Client>, name: &str, paging: &'static Paging) -> Result<Self> {
        Ok(Self { client, name: owner_and_name(name)?.to_owned(), paging })
    }

    /// The name that the forge has for the repository, as far as we know.
    pub fn current_name(&self) -> String {
        self.client.current_name(&self.name)
    }

    pub fn endpoint(&self, path: &str) -> Result<Url> {
        self.client.endpoint(&format!("repos/{}/{path}", self.current_name()))
    }

    pub async fn get(&self, path: &str) -> Result<Reply> {
        self.client.get(&self.current_name(), &self.endpoint(path)?, Duration::ZERO).await
    }

    /// For what seldom changes.
    pub async fn get_stable(&self, path: &str) -> Result<Reply> {
        self.client.get(&self.current_name(), &self.endpoint(path)?, STABLE_FOR).await
    }

    /// A read that bypasses the cache.
    pub async fn fetch(&self, url: &Url, etag: Option<&str>) -> Result<Reply> {
        self.client.call(&self.current_name(), &Method::GET, url, None, etag).await
    }

    pub async fn write(&self, method: Method, path: &str, body: Option<Value>) -> Result<Reply> {
        self.client.call(&self.current_name(), &method, &self.endpoint(path)?, body.as_ref(), None).await
    }

    pub fn clone_url(&self) -> String {
        format!("{}/{}.git", self.client.url.as_str().trim_end_matches('/'), self.current_name())
    }

    pub async fn git_authorization(&self) -> Result<SecretString> {
        let token = self.client.credential.token(&self.client, &self.current_name()).await?;
        let login = format!("x-access-token:{}", token.expose_secret());
        Ok(format!("Basic {}", BASE64_STANDARD.encode(login)).into())
    }

    pub async fn locate(&self) -> Result<Location> {
        let name = self.current_name();
        let url = self.client.endpoint(&format!("repos/{name}"))?;
        let reply = self.client.get(&name, &url, Duration::ZERO).await?;
        let name: String = reply.json_at("/full_name")?;
        self.client.note_name(&self.name, owner_and_name(&name)?);
        Ok(Location { name, archived: reply.json_at("/archived")? })
    }

    /// The login of the user whose token this is.
    pub async fn user(&self) -> Result<String> {
        self.fetch(&self.client.endpoint("user")?, None).await?.json_at("/login")
    }
}

/// Says who has write access to a repository.
#[async_trait]
pub trait Access: Sync {
    /// Unknown people and deleted accounts have an empty login.
    async fn can_write(&self, login: &str) -> Result<bool>;
}

#[async_trait]
impl Access for RepoApi {
    async fn can_write(&self, login: &str) -> Result<bool> {
        if login.is_empty() {
            return Ok(false);
        }
        let reply = self.get_stable(&format!("collaborators/{}/permission", wire::escape(login))).await?;
        match reply.json_at::<String>("/permission") {
            Err(Error::NotFound(_)) => Ok(false),
            role => Ok(matches!(role?.as_str(), "write" | "admin" | "owner")),
        }
    }
}

/// Checks that a name is safe to put in a path.
fn owner_and_name(name: &str) -> Result<&str> {
    let is_part = |part: &str| {
        !matches!(part, "" | "." | "..")
            && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
    };
    match name.split_once('/') {
        Some((owner, rest)) if is_part(owner) && is_part(rest) => Ok(name),
        _ => Err(Error::Invalid(format!("{name:?} is not a repository; write it as owner/name"))),
    }
}
