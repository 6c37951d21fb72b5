//! What does the work of a turn.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::compact::compact;
use crate::is_default;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Runner {
    Agent(Agent),
    Command(Command),
}

impl Default for Runner {
    fn default() -> Self {
        Self::Agent(Agent::default())
    }
}

impl Runner {
    /// The model access that a turn gets. A runner with a grant also gets feedback turns.
    pub fn grant(&self) -> Option<Grant> {
        match self {
            Self::Agent(agent) => {
                Some(Grant { provider: agent.vendor.provider(), model: agent.model.clone() })
            }
            Self::Command(command) => command.grant.clone(),
        }
    }
}

compact! {
    pub struct Agent {
        pub vendor: Vendor,
        pub model: Option<String>,
        pub effort: Option<Effort>,
        pub tools: Tools,
        /// The harness's `AGENTS.md`, for the system prompt.
        pub instructions: String,
        /// The focus's prompt, or a stage's own. It goes before the ticket.
        pub prompt: String,
    }
}

compact! {
    pub struct Command {
        pub argv: Vec<String>,
        /// A file in the container that holds `{outcome, detail, model, session}`.
        pub result_file: Option<String>,
        pub grant: Option<Grant>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub provider: Provider,
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Vendor {
    #[default]
    Claude,
    Codex,
}

impl Vendor {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn provider(self) -> Provider {
        match self {
            Self::Claude => Provider::Anthropic,
            Self::Codex => Provider::Openai,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Provider {
    Anthropic,
    Openai,
}

impl Provider {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The environment variable from which a worker reads this provider's key by default.
    pub fn key_variable(self) -> &'static str {
        match self {
            Self::Anthropic => "ANTHROPIC_API_KEY",
            Self::Openai => "OPENAI_API_KEY",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Effort {
    Low,
    Medium,
    High,
}

impl Effort {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tools {
    #[default]
    All,
    Edits,
    ReadOnly,
}
