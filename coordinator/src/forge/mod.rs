//! The forges, behind one interface. This module knows HTTP and nothing of items, lanes, Redis or git.

mod admission;
mod auth;
mod config;
#[cfg(test)]
mod contract;
mod gitea;
mod github;
mod host;
mod registry;
mod reply;
mod repository;
mod types;
pub mod webhook;
pub(crate) mod wire;

use async_trait::async_trait;
use secrecy::SecretString;

pub use config::{AppConfig, ForgeConfig, Kind};
pub use registry::Forges;
pub use types::*;

use crate::text::{inert, same_name};
use crate::ticket::Query;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One repository on one forge. Every write may be repeated after a failure.
#[async_trait]
pub trait Forge: Send + Sync {
    fn kind(&self) -> Kind;

    /// `owner/name`.
    fn name(&self) -> &str;

    /// Where git fetches and pushes. It holds no credential.
    fn clone_url(&self) -> String;

    /// The value of git's `Authorization` header for [`Forge::clone_url`]. Ask again for each transfer.
    async fn git_authorization(&self) -> Result<SecretString>;

    /// Asks what has become of the repository. After a rename, every later call and transfer uses its new name.
    async fn locate(&self) -> Result<Location>;

    /// Another repository (`owner/name`) on the same host, to push a proposal to.
    fn fork(&self, name: &str) -> Result<std::sync::Arc<dyn Forge>>;

    /// An issue, or a pull request seen as one.
    async fn ticket(&self, number: u64) -> Result<Ticket>;

    /// Whether the ticket may start work on the strength of `labels`, with the text that this holds for.
    /// Each label must have been applied by a writer. With no labels, the author must be one.
    async fn admission(&self, number: u64, labels: &[String]) -> Result<Admission>;

    /// The issues and pull requests, open or closed, that changed since `cursor`; with none, all open ones.
    /// A change may be reported twice. CI results are no such change: ask [`Forge::ci`] again.
    async fn poll(&self, cursor: Option<&Cursor>) -> Result<Changes>;

    /// Up to `limit` tickets that match, newest first.
    async fn search(&self, query: &Query, limit: usize) -> Result<Vec<Ticket>>;

    /// The open pull request from `new.branch`, else a closed one that has `new.marker`, else a new draft.
    async fn open_pull(&self, new: &NewPull) -> Result<Pull>;

    async fn set_pull_body(&self, number: u64, body: &str) -> Result<()>;

    /// Turns a draft into a pull request that can be merged.
    async fn mark_ready(&self, number: u64) -> Result<()>;

    async fn pull(&self, number: u64) -> Result<Pull>;

    /// The newest run of each check on the commit `head`, and what the branch `base` requires.
    async fn ci(&self, head: &str, base: &str) -> Result<Ci>;

    /// What a failed check said, at most 64 KiB of it. It is hostile text.
    async fn check_output(&self, check: &Check) -> Result<String>;

    /// Each writer's standing approval of, or objection to, the commit `head`.
    async fn reviews(&self, number: u64, head: &str) -> Result<Vec<Review>>;

    /// Adds labels, creating those that the repository lacks, and removes those of `remove` that are there.
    async fn relabel(&self, number: u64, add: &[String], remove: &[String]) -> Result<()>;

    /// Writes the one comment that is known by `key` (an item's id), and returns its id.
    async fn upsert_comment(&self, number: u64, key: &str, previous: Previous, body: &str) -> Result<u64>;

    /// Merges if the head is still `head`, and returns the merge commit. A repeat returns the same commit.
    async fn merge(&self, number: u64, head: &str, method: MergeMethod) -> Result<String>;

    /// Whether nothing would stop our credential from merging into `base` without a review.
    /// `None` when the credential may not read the rule that decides it.
    async fn could_merge_unreviewed(&self, base: &str) -> Result<Option<bool>>;

    /// The merged pull request that closed an issue, if one did.
    async fn closing_pull(&self, number: u64) -> Result<Option<Pull>>;

    /// What the forge's last reply said of our quota. It makes no call.
    fn quota(&self) -> Option<Quota>;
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
