//! A ticket, in terms that every tracker shares. Pure.

mod query;

use std::fmt;

use serde::{Deserialize, Serialize};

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

/// Times are seconds since 1970 on the tracker's clock.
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
