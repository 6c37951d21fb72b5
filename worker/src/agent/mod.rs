//! How to start each agent CLI and how to read what it prints. No I/O happens here.
#![allow(dead_code, unused_variables)]

use gantry_proto::v1::{Agent, Fault, Job, ModelGrant};

/// The self-contained folder of agent CLIs in `gantry/agent`. Other images get it mounted at the same path.
pub const AGENTS_DIR: &str = "/opt/gantry/agents";

pub const HOME: &str = "/home/gantry";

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
    pub reader: Reader,
}

/// Plans the turn of `agent`, which is the work of `job`.
pub fn launch(job: &Job, agent: &Agent) -> Result<Launch, Fault> {
    todo!()
}

/// The variables that lead a command with a grant to the gateway.
pub fn command_env(grant: &ModelGrant) -> Vec<(String, String)> {
    todo!()
}

/// Reads an agent's standard output, which is hostile, in bounded memory.
pub struct Reader;

impl Reader {
    /// Takes the next piece, and returns short lines of progress.
    pub fn push(&mut self, piece: &[u8]) -> Vec<String> {
        todo!()
    }

    pub fn finish(self) -> Outcome {
        todo!()
    }
}

/// What the agent says of its turn.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub reply: String,
    pub session: String,
    /// The failure that it reported, or that it ended without a result.
    pub error: Option<String>,
}
