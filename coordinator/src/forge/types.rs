//! What the forges say, in one vocabulary. Times are seconds since 1970 on the forge's clock.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub number: u64,
    pub title: String,
    pub body: String,
    pub open: bool,
    pub is_pull: bool,
    /// Only a pull request can be one.
    pub draft: bool,
    pub labels: Vec<String>,
    pub author: String,
    pub assignees: Vec<String>,
    pub milestone: Option<String>,
    pub url: String,
    pub created_at: u64,
    pub updated_at: u64,
    pub closed_at: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Admission {
    /// The text that the evidence is about. Use this, and no earlier or later reading.
    pub ticket: Ticket,
    pub author_can_write: bool,
    /// `None` admits the ticket.
    pub refusal: Option<NotAdmitted>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NotAdmitted {
    #[error("the label `{0}` was not applied by someone with write access; have such a person apply it")]
    Label(String),
    #[error(
        "someone without write access may have edited the ticket since it was labelled; \
         read it, then remove the label and apply it again"
    )]
    Edited,
    #[error("the author has no write access and no label vouches for the ticket; add `label:` to the search")]
    Author,
}

/// Where a poll left off. Any process may continue from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub(super) since: u64,
    pub(super) etag: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Changes {
    pub tickets: Vec<Ticket>,
    pub cursor: Cursor,
}

/// The title and body are sent as they are: pass untrusted text through `inert` first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewPull {
    /// Text in `body` that no earlier pull request from a branch of this name has.
    pub marker: String,
    pub branch: String,
    /// The `owner/name` that holds the branch, when it is not this repository.
    pub fork: Option<String>,
    pub base: String,
    pub title: String,
    pub body: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PullState {
    Open,
    /// Closed without being merged.
    Closed,
    Merged,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub number: u64,
    pub url: String,
    pub state: PullState,
    /// Only once it is merged.
    pub merge_commit: Option<String>,
    pub draft: bool,
    pub head_sha: String,
    pub head_ref: String,
    /// The head is in another repository.
    pub fork: bool,
    pub base_ref: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ci {
    pub checks: Vec<Check>,
    pub required: Vec<Required>,
    /// The branch's protection is hidden from our credential, so every check counts.
    pub required_unknown: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Required {
    /// A name; on Gitea, a glob.
    pub name: String,
    pub glob: bool,
    /// Only this GitHub App's check will do.
    pub app_id: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub state: CheckState,
    pub url: Option<String>,
    /// A status's description, or a check run's own output.
    pub summary: String,
    /// `None` for a commit status.
    pub run: Option<CheckRun>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckRun {
    pub id: u64,
    pub app: String,
    pub app_id: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckState {
    Running,
    NeedsApproval,
    Passed,
    /// Skipped or neutral: no obstacle, and no evidence.
    Skipped,
    Failed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Green,
    Failed(Vec<Check>),
    Waiting(Waiting),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Waiting {
    #[error("no check has run on this commit")]
    NoChecks,
    #[error("a person must approve the run of {}", .0.join(", "))]
    Approval(Vec<String>),
    #[error("still running: {}", .0.join(", "))]
    Running(Vec<String>),
    #[error("required, but not started: {}", .0.join(", "))]
    Missing(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Review {
    pub author: String,
    /// Otherwise it requests changes.
    pub approved: bool,
    pub body: String,
    /// Read only for a review that requests changes.
    pub comments: Vec<ReviewComment>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReviewComment {
    pub path: String,
    pub line: Option<u64>,
    pub body: String,
}

/// What the caller knows of an earlier write of the same comment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Previous {
    /// None was ever attempted, which saves the search.
    Never,
    Unknown,
    Id(u64),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MergeMethod {
    #[default]
    Merge,
    Squash,
    Rebase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quota {
    pub remaining: u64,
    pub limit: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// Its `owner/name` today.
    pub name: String,
    pub archived: bool,
}
