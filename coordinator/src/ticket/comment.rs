//! What people write under a ticket or on a pull request.

use serde::{Deserialize, Serialize};

/// Unique among one repository's comments of every kind.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommentId(pub String);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Comment {
    pub id: CommentId,
    pub author: String,
    pub origin: Origin,
    pub kind: CommentKind,
    pub body: String,
    /// Seconds since 1970, on the tracker's clock.
    pub created_at: u64,
    pub updated_at: u64,
    /// For a comment on a line of a pull request.
    pub thread: Option<Thread>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Origin {
    Writer,
    Outsider,
    /// With the key that it was written under.
    Gantry(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommentKind {
    Plain,
    /// Part of a review that approves.
    Approval,
    /// Part of any other review.
    Review,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    /// The thread's first comment.
    pub root: CommentId,
    pub path: String,
    pub line: Option<u64>,
}
