//! The arguments and answers of trackers and code hosts.

use serde::{Deserialize, Serialize};

use crate::ticket::{CommentId, Ticket};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Admission {
    /// The text that was judged. Work from this, since any other reading may include an outsider's edit.
    pub ticket: Ticket,
    pub author_can_write: bool,
    /// The writer who applied the latest of the labels, or else who wrote the ticket.
    pub vouched_by: Option<String>,
    /// When someone without write access may last have changed the text, if that is since it was labelled.
    pub outside_edit_at: Option<u64>,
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
    /// Seconds since 1970 on the tracker's clock.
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
    /// The repository that has the branch, when it is not this one.
    pub fork: Option<String>,
    pub base: String,
    pub title: String,
    pub body: String,
}

/// What the caller knows of an earlier write of the same comment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Previous {
    /// None was ever attempted, which saves the search.
    Never,
    Unknown,
    Id(CommentId),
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
    /// The repository's name today.
    pub name: String,
    pub archived: bool,
}
