//! A ticket, in terms that every tracker shares. Pure.

mod comment;
mod query;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use comment::{Comment, CommentId, CommentKind, Origin, Thread};
pub use query::{Query, QueryError};

use crate::pull::PullNumber;

/// Names a ticket within its project. A pull request is a ticket when a lane adopts it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TicketRef {
    /// The tracker's own key, such as `42` or `PLAT-881`.
    Issue(String),
    Pull(PullNumber),
}

impl TicketRef {
    pub fn issue(key: impl ToString) -> Self {
        Self::Issue(key.to_string())
    }

    /// `None` for a key that is no number.
    pub fn number(&self) -> Option<u64> {
        self.to_string().parse().ok()
    }

    pub fn pull(&self) -> Option<PullNumber> {
        if let Self::Pull(number) = self { Some(*number) } else { None }
    }
}

/// The key or number alone.
impl fmt::Display for TicketRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Issue(key) => key.fmt(f),
            Self::Pull(number) => number.fmt(f),
        }
    }
}

#[cfg(test)]
impl Default for TicketRef {
    fn default() -> Self {
        Self::issue(1)
    }
}

/// Seconds since 1970, from RFC 3339 in any zone.
pub fn parse_time(text: &str) -> Option<u64> {
    text.parse::<jiff::Timestamp>().ok()?.as_second().try_into().ok()
}

/// Times are seconds since 1970 on the tracker's clock.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub struct Ticket {
    pub reference: TicketRef,
    pub title: String,
    pub body: String,
    pub open: bool,
    /// Only a pull request can be a draft.
    pub draft: bool,
    pub labels: Vec<String>,
    pub author: String,
    pub assignees: Vec<String>,
    pub milestone: Option<String>,
    #[serde(skip)]
    pub has_comments: bool,
    pub url: String,
    pub created_at: u64,
    pub updated_at: u64,
    pub closed_at: Option<u64>,
}

impl Ticket {
    /// Sorts the oldest first. Numbers order the tickets of one second.
    pub fn age_order(&self) -> (u64, Option<u64>) {
        (self.created_at, self.reference.number())
    }
}
