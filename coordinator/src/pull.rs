//! A pull request and its reviews, in terms that every code host shares. Pure.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::ObjectId;

/// Unique among one repository's pull requests. An issue may have the same number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PullNumber(pub u64);

impl fmt::Display for PullNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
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
    pub number: PullNumber,
    pub url: String,
    pub state: PullState,
    /// Only once it is merged.
    pub merge_commit: Option<ObjectId>,
    pub draft: bool,
    pub head: ObjectId,
    pub head_ref: String,
    /// The head is in another repository.
    pub fork: bool,
    pub base_ref: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Review {
    pub author: String,
    /// Otherwise it requests changes.
    pub approved: bool,
}
