//! What an item was asked to do, and the keys that it is found by. A request is stored with its item.

use serde::{Deserialize, Serialize};

use super::{Car, Shadow};
use crate::is_default;

/// What was asked. Only its ticket changes, when a person starts the item again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// `owner/name` on a forge, else a path or URL.
    pub repository: String,
    pub on_forge: bool,
    pub lane: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub inline_lanes: Option<String>,
    pub ticket: Ticket,
    pub submitted_by: String,
    /// Tells a repeat of a keyed submission from another use of its key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fingerprint: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub purpose: Purpose,
    /// The span that all of the item's spans hang from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub traceparent: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Propose,
    Shadow(Shadow),
    Land(Vec<Car>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ticket {
    pub title: String,
    pub body: String,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub criteria: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub number: Option<u64>,
    /// Its author cannot write to the repository.
    #[serde(skip_serializing_if = "is_default")]
    pub outsider: bool,
}

/// The name of the caller on the coordinator's private socket.
pub const LOCAL_ADMINISTRATOR: &str = "local";

pub fn lane_key(repository: &str, lane: &str) -> String {
    format!("{repository}#{lane}")
}

/// Names an issue or pull request, or with a commit a head, so that news of it finds its item.
pub fn ticket_key(repository: &str, name: impl std::fmt::Display) -> String {
    format!("{repository}#{name}")
}
