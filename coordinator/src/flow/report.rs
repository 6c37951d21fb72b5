//! What a worker says of a job that has ended.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CheckReading, Conversation, ImagePin, Job, ResultFile, Usage, prompt};
use crate::compact::compact;
use crate::ids::{BlobName, ObjectId};

/// The most lines of a job's output that any message quotes.
pub const TAIL_LINES: usize = 40;

compact! {
    pub struct Report {
        pub end: JobEnd,
        /// The end of its output.
        pub tail: String,
        pub reply: String,
        pub usage: Usage,
        pub model: String,
        pub image: String,
        pub pins: BTreeMap<String, ImagePin>,
        pub wall_ms: u64,
        pub versions: BTreeMap<String, String>,
        pub denied_hosts: Vec<String>,
        pub ran_setup: bool,
        pub transcript: Option<BlobName>,
        pub conversation: Option<Conversation>,
        /// The new candidate, and the pack that holds it, if the job changed anything.
        pub change: Option<(ObjectId, BlobName)>,
        pub uncarried: Vec<String>,
        pub result_file: Option<ResultFile>,
        pub reading: Option<CheckReading>,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobEnd {
    Exited(i32),
    OutOfTime,
    /// At a cap on tokens or cost: the item's own, or the lane's for the day.
    OutOfAllowance,
    Idle,
    Tampered,
    /// The provider serves nothing for now.
    Refused(ProviderRefusal),
    /// Something else that the job needs is down.
    Unavailable(String),
    /// The work failed in a way that says nothing of the change.
    Failed(String),
    /// An operator must mend something, such as an image or a key.
    Misconfigured(String),
    /// Another worker, or another try, may do better.
    WorkerFault(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProviderRefusal {
    pub cause: PauseReason,
    /// With the provider's own words.
    pub reason: String,
    /// How soon the provider said to come back.
    pub reset: Option<Duration>,
}

/// Why a provider serves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PauseReason {
    RateLimit,
    Outage,
    NoCredit,
}

impl JobEnd {
    /// The shell's exit codes for a program that is missing or not executable.
    pub fn lacks_program(&self) -> bool {
        matches!(self, Self::Exited(126 | 127))
    }
}

impl Default for JobEnd {
    fn default() -> Self {
        Self::Exited(0)
    }
}

impl Report {
    /// Whether the provider turned the job away before the model had written anything.
    pub fn got_no_answer(&self) -> bool {
        matches!(self.end, JobEnd::Refused(_)) && self.usage.output_tokens == 0
    }

    /// What the log keeps of every job.
    pub(super) fn record(&self, job: &Job) -> serde_json::Value {
        let worker = job.grant.as_ref().map(|grant| &grant.worker);
        let mut data =
            json!({ "job": job.number, "worker": worker, "image": self.image, "wall_ms": self.wall_ms });
        if !self.usage.is_zero() {
            data["model"] = json!(self.model);
            data["usage"] = json!(self.usage);
        }
        if !self.versions.is_empty() {
            data["versions"] = json!(self.versions);
        }
        data
    }

    /// Why the job gave no answer, unless it ran to a clean end.
    pub(super) fn failure(&self) -> Option<String> {
        match &self.end {
            JobEnd::Exited(0) => None,
            JobEnd::Exited(code) => {
                Some(format!("it exited with {code}\n{}", prompt::quote(&prompt::last_lines(&self.tail, 20))))
            }
            JobEnd::OutOfTime => Some("it ran out of time".into()),
            JobEnd::OutOfAllowance => Some("it reached a spending cap".into()),
            JobEnd::Idle => Some("it showed no traffic, output or file activity for too long".into()),
            JobEnd::Tampered => Some("it altered the harness".into()),
            JobEnd::Refused(ProviderRefusal { reason: why, .. })
            | JobEnd::Unavailable(why)
            | JobEnd::Failed(why)
            | JobEnd::Misconfigured(why)
            | JobEnd::WorkerFault(why) => Some(prompt::with_output(why)),
        }
        .map(|why| why.trim_end().to_owned())
    }
}
