//! Where tickets live ([`Tracker`]) and where code lives ([`CodeHost`]). Nothing here knows items, lanes or Redis.
//!
//! `client` is HTTP for any forge. `rest` implements both traits with the calls that GitHub and Gitea have in common,
//! and `github` and `gitea` supply the rest. Another forge needs a `Driver` and a [`Kind`].

mod admission;
mod client;
mod config;
#[cfg(test)]
mod contract;
mod gitea;
mod github;
mod registry;
mod reply;
mod rest;
mod section;
mod types;
pub mod webhook;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use secrecy::SecretString;

pub use config::{AppConfig, ForgeConfig, Kind};
pub use registry::Forges;
pub use types::*;

use crate::ci::{Check, Ci};
use crate::ids::ObjectId;
use crate::pull::{Pull, PullNumber, Review};
use crate::ticket::{Comment, CommentId, Query, Thread, Ticket, TicketRef};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One repository's tickets and code.
#[derive(Clone)]
pub struct Forge {
    pub tracker: Arc<dyn Tracker>,
    pub code: Arc<dyn CodeHost>,
}

impl Forge {
    fn new(both: impl Tracker + CodeHost + 'static) -> Self {
        let both = Arc::new(both);
        Self { tracker: both.clone(), code: both }
    }
}

/// One project's tickets. Every write may be repeated after a failure.
#[async_trait]
pub trait Tracker: Send + Sync {
    /// Where issues and pull requests are numbered together, the answer may be of the other kind than `ticket`.
    async fn ticket(&self, ticket: &TicketRef) -> Result<Ticket>;

    /// Whether the ticket may start work on the strength of `labels`, with the text that was judged.
    /// Each label must have been applied by a writer. With no labels, the author must be one.
    async fn admission(&self, ticket: &TicketRef, labels: &[String]) -> Result<Admission>;

    /// The tickets, open or closed, that changed since `cursor`; with none, all open ones. A forge lists its pull
    /// requests too. A change may be reported twice. CI results are no such change: ask [`Merging::ci`] again.
    async fn poll(&self, cursor: Option<&Cursor>) -> Result<Changes>;

    /// Up to `limit` tickets that match, newest first.
    async fn search(&self, query: &Query, limit: usize) -> Result<Vec<Ticket>>;

    /// Adds labels, creating those that the project lacks, and removes those of `remove` that are there.
    async fn relabel(&self, ticket: &TicketRef, add: &[String], remove: &[String]) -> Result<()>;

    /// Everything that people have written on the ticket. For a pull request that includes its reviews.
    async fn comments(&self, ticket: &TicketRef) -> Result<Vec<Comment>>;

    /// The login that our comments carry.
    async fn login(&self) -> Result<String>;

    /// Writes the one comment that is known by `key`, such as an item's id.
    async fn upsert_comment(
        &self,
        ticket: &TicketRef,
        key: &str,
        previous: Previous,
        body: &str,
    ) -> Result<CommentId>;

    /// The merged pull request that closed an issue, if one did.
    async fn closing_pull(&self, ticket: &TicketRef) -> Result<Option<Pull>>;
}

/// One repository, with its pull requests and CI. Every write may be repeated after a failure.
#[async_trait]
pub trait CodeHost: Merging {
    /// Such as `owner/name`, as the operator wrote it.
    fn name(&self) -> &str;

    /// Where git fetches and pushes. It has no credential in it.
    fn clone_url(&self) -> String;

    /// The value of git's `Authorization` header for [`CodeHost::clone_url`]. Ask again for each transfer.
    async fn git_authorization(&self) -> Result<SecretString>;

    /// Asks whether the repository was renamed or archived. Every later call and transfer uses its new name.
    async fn locate(&self) -> Result<Location>;

    /// Another repository on the same host, to push a proposal to.
    fn fork(&self, name: &str) -> Result<Arc<dyn CodeHost>>;

    /// The git ref of a pull request's head, which outlives its branch.
    fn pull_ref(&self, number: PullNumber) -> String;

    /// The open pull request from `new.branch`, else a closed one that has `new.marker`, else a new draft.
    async fn open_pull(&self, new: &NewPull) -> Result<Pull>;

    /// Replaces what we wrote in the body, and keeps whatever people have written or changed there.
    async fn set_pull_body(&self, number: PullNumber, body: &str) -> Result<()>;

    async fn request_review(&self, number: PullNumber, login: &str) -> Result<()>;

    async fn close_pull(&self, number: PullNumber) -> Result<()>;

    /// Adds a comment to a review thread, unless there is one that is known by `key`.
    async fn reply(&self, number: PullNumber, thread: &Thread, key: &str, body: &str) -> Result<()>;

    async fn pull(&self, number: PullNumber) -> Result<Pull>;

    /// Each writer's standing approval of, or objection to, the commit `head`.
    async fn reviews(&self, number: PullNumber, head: ObjectId) -> Result<Vec<Review>>;

    /// What the host's last reply said of our quota. It makes no call.
    fn quota(&self) -> Option<Quota>;
}

/// A pull request's way from a draft to a merge, which no two code hosts do alike.
#[async_trait]
pub trait Merging: Send + Sync {
    /// Turns a draft into a pull request that can be merged.
    async fn mark_ready(&self, number: PullNumber) -> Result<()>;

    /// The newest run of each check on the commit `head`, and what the branch `base` requires.
    async fn ci(&self, head: ObjectId, base: &str) -> Result<Ci>;

    /// What a failed check said, at most 64 KiB of it. It is hostile text.
    async fn check_output(&self, check: &Check) -> Result<String>;

    /// Merges if the head is still `head`, and returns the merge commit. A repeat returns the same commit.
    async fn merge(&self, number: PullNumber, head: ObjectId, method: MergeMethod) -> Result<ObjectId>;

    /// Whether nothing would stop our credential from merging into `base` without a review.
    /// `None` when the credential may not read the rule that decides it.
    async fn could_merge_unreviewed(&self, base: &str) -> Result<Option<bool>>;
}

/// A failure, named by what the caller should do about it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Try again later. A write may or may not have taken effect.
    #[error("the forge is unavailable: {0}")]
    Transient(String),
    /// Every call to this forge fails at once until then.
    #[error("the forge's rate limit holds until {}", humantime::format_rfc3339_seconds(*until))]
    RateLimited { until: std::time::SystemTime },
    #[error("not found on the forge, or hidden from this credential: {0}")]
    NotFound(String),
    /// The credential is bad or lacks a permission. An operator can mend that, so work should be kept.
    #[error("the forge denied access: {0}")]
    Denied(String),
    /// The head moved, or the pull request cannot be merged as it stands.
    #[error("the forge reports a conflict: {0}")]
    Conflict(String),
    /// The same request will never succeed.
    #[error("the forge refused the request: {0}")]
    Invalid(String),
}
