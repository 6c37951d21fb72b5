//! What happens to an item, and to its ticket's labels, as things turn out.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// What a lane can react to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    Converged,
    CiFailed,
    NoCi,
    ChangesRequested,
    #[serde(rename = "outcome.budget")]
    Budget,
    #[serde(rename = "outcome.stuck")]
    Stuck,
    #[serde(rename = "outcome.tamper")]
    Tamper,
    #[serde(rename = "outcome.operator_error")]
    OperatorError,
    #[serde(rename = "outcome.error")]
    Error,
    #[serde(rename = "outcome.aborted")]
    Aborted,
}

impl Trigger {
    /// Its key under `when`.
    pub fn key(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// `open_pr` in an originate lane, `push_commit` in an adopt lane.
    Propose,
    Escalate,
    Quarantine,
    /// Comments and leaves the state as it is.
    Comment,
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reaction {
    Act(Action),
    /// Run again this many times.
    Retry {
        times: u32,
        then: Action,
    },
    /// Hand the trigger's evidence to the agent, at most `max` times.
    Resume {
        max: u32,
        then: Action,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reactions(pub BTreeMap<Trigger, Reaction>);

impl Reactions {
    /// Unless the lane says otherwise, converging proposes and everything else escalates.
    pub fn on(&self, trigger: Trigger) -> Reaction {
        let default = if trigger == Trigger::Converged { Action::Propose } else { Action::Escalate };
        self.0.get(&trigger).copied().unwrap_or(Reaction::Act(default))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum Moment {
    #[serde(rename = "on_claim")]
    Claim,
    #[serde(rename = "on_propose")]
    Propose,
    #[serde(rename = "on_review")]
    Review,
    #[serde(rename = "on_escalate")]
    Escalate,
    #[serde(rename = "on_done")]
    Done,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LabelChange {
    #[serde(skip_serializing_if = "is_default")]
    pub add: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub remove: Vec<String>,
}

/// How the ticket's labels change as its item moves.
pub type Labels = BTreeMap<Moment, LabelChange>;
