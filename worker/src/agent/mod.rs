//! How to start each agent CLI and how to read what it prints. No I/O happens here.
//!
//! To add an agent, write one file like `codex.rs` and name it in [`launch`].

mod claude;
mod codex;
mod reader;
#[cfg(test)]
mod tests;

use gantry_proto::v1::{Agent, Fault, FaultKind, Job, ModelGrant};
pub use reader::OutputReader;

use crate::gateway::{self, dialect::Dialect};

/// The self-contained folder of agent CLIs in `gantry/agent`. Other images get it mounted at the same path.
pub const AGENTS_DIR: &str = "/opt/gantry/agents";

pub const HOME: &str = "/home/gantry";

/// Clients insist on a key. The gateway ignores it.
const MADE_UP_KEY: &str = "gantry-has-the-key";

/// One turn of an agent, to be run in the checkout.
pub struct Launch {
    pub argv: Vec<String>,
    pub env: Vec<(String, String)>,
    /// Absolute path and content. Their folders must be created, writable for the job's user.
    pub files: Vec<(String, Vec<u8>)>,
    /// Written to standard input, which is then closed.
    pub stdin: Vec<u8>,
    /// The folder to save after the turn, and to restore before a turn that resumes it.
    pub conversation_dir: &'static str,
    /// Takes the agent's standard output.
    pub reader: OutputReader,
}

/// What a vendor's file needs to know of a job.
struct Turn<'a> {
    agent: &'a Agent,
    prompt: &'a str,
    /// Empty for the agent's default.
    model: &'a str,
    /// The session to resume.
    session: Option<&'a str>,
}

/// Plans the turn of `agent`, which is the work of `job`.
pub fn launch(job: &Job, agent: &Agent) -> Result<Launch, Fault> {
    let turn = Turn {
        agent,
        prompt: &job.task,
        model: job.grant.as_ref().map_or("", |grant| &grant.model),
        session: Some(agent.resume_session.as_str()).filter(|id| is_session_id(id)),
    };
    let mut launch = match agent.vendor.as_str() {
        "claude" => claude::launch(&turn),
        "codex" => codex::launch(&turn),
        other => {
            let detail = format!("this worker knows no agent {other:?}: use claude, codex or a command");
            return Err(Fault { kind: FaultKind::MissingTool.into(), detail });
        }
    };
    launch.env.extend(pairs(&[("HOME", HOME)]));
    Ok(launch)
}

/// The variables that lead a command with a grant to the gateway.
pub fn command_env(grant: &ModelGrant) -> Vec<(String, String)> {
    let dialect = Dialect::of(grant.provider());
    let url = gateway_url(dialect);
    // LiteLLM, which many agents use, calls the address API_BASE.
    let own = [("BASE_URL", url.as_str()), ("API_BASE", &url), ("API_KEY", MADE_UP_KEY)];
    let mut env: Vec<_> = own.map(|(name, value)| (dialect.variable(name), value.into())).into();
    if !grant.model.is_empty() {
        env.extend(pairs(&[("GANTRY_MODEL", &grant.model)]));
    }
    env
}

fn gateway_url(dialect: Dialect) -> String {
    format!("http://127.0.0.1:{}{}", gateway::PORT, dialect.base_path())
}

/// A session's id comes out of one container and goes onto the command line of the next.
fn is_session_id(text: &str) -> bool {
    uuid::Uuid::try_parse(text).is_ok()
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split_ascii_whitespace().map(str::to_owned)
}

fn pairs(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}
