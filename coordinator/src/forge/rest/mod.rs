//! The REST calls that GitHub and Gitea have in common. Each says what it does differently, as a [`RestForge`].

pub mod comments;
mod pages;
pub mod pulls;
pub mod tickets;
pub mod webhook;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::Method;
use serde_json::Value;
use url::Url;

pub use pages::Pages;

use super::admission::Evidence;
use super::client::Client;
use super::reply::Reply;
use super::wire::{self, Label};
use super::{Changes, Cursor, Error, Merging, NewPull, Result};
use crate::pull::PullNumber;
use crate::ticket::{Query, Thread, TicketRef};

/// How long roles and branch protection are remembered.
const STABLE_FOR: Duration = Duration::from_secs(60);

/// The calls that a forge makes in its own way. `Tracker` and `CodeHost` are implemented once, on top of these.
#[async_trait]
pub trait RestForge: Merging {
    fn api(&self) -> &RepoApi;

    async fn can_write(&self, login: &str) -> Result<bool> {
        self.api().can_write(login).await
    }

    /// The login that our comments carry.
    async fn own_login(&self) -> Result<String> {
        self.api().user().await
    }

    /// Returns all of the ticket's labels, unless there is nothing to add or remove.
    async fn add_labels(&self, ticket: &TicketRef, add: &[String], remove: &[String]) -> Result<Vec<Label>> {
        tickets::add_labels(self.api(), ticket, add, remove).await
    }

    async fn evidence(&self, ticket: &TicketRef) -> Result<Evidence>;

    async fn changes(&self, cursor: Option<&Cursor>) -> Result<Changes>;

    /// The comments that these reviews have on lines, and perhaps others. Each has its `line`, and each but a thread's
    /// first has `in_reply_to_id`.
    async fn line_comments(&self, number: PullNumber, of: &[wire::Review]) -> Result<Vec<wire::LineComment>>;

    /// The path and the body of the call that adds `text` to a thread.
    fn reply_request(&self, number: PullNumber, thread: &Thread, text: String) -> (String, Value);

    /// The pull request that closed an issue.
    async fn closer(&self, ticket: &TicketRef) -> Result<Option<PullNumber>>;

    /// The body of the call that opens `new` as a draft.
    fn draft_request(&self, new: &NewPull) -> Value;

    /// The pull requests from the branch of `new`, and perhaps others.
    async fn pulls_from(&self, new: &NewPull) -> Result<Vec<wire::PullRequest>>;
}

/// How a forge spells the calls that are otherwise the same.
pub struct Dialect {
    /// Added to the query of a list's first page.
    pub first_page: &'static [(&'static str, &'static str)],
    /// The query of the next page, given the reply for this one and its number of entries.
    pub next_page: fn(&Pages, &Reply, usize) -> Option<String>,
    /// Those that only this forge's list of issues takes, each after a `&`.
    pub search_parameters: fn(&Query) -> &'static str,
    /// What names a label in a path.
    pub label_key: fn(&Label) -> String,

    pub normalise_pull: fn(wire::PullRequest) -> wire::PullRequest,
}

/// One repository's part of the API. Paths are relative to `repos/OWNER/NAME/`.
pub struct RepoApi {
    pub client: Arc<Client>,
    /// As the operator wrote it.
    pub name: String,
    dialect: &'static Dialect,
}

impl RepoApi {
    pub fn new(client: Arc<Client>, name: &str, dialect: &'static Dialect) -> Result<Self> {
        Ok(Self { client, name: owner_and_name(name)?.to_owned(), dialect })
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

    /// The login of the user whose token this is.
    pub async fn user(&self) -> Result<String> {
        self.fetch(&self.client.endpoint("user")?, None).await?.json_at("/login")
    }

    /// Unknown people and deleted accounts have an empty login.
    pub async fn can_write(&self, login: &str) -> Result<bool> {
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
