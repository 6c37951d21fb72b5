//! A finished job, ready to be sent as often as it takes.

use std::io::{self, Read};

use gantry_proto::{
    CHUNK_BYTES,
    v1::{JobResult, job_result::End, report_part::Part},
};

use super::output::Spool;
use crate::{checkout::Changes, fault::Failure, pool::ClaimedSlot};

#[derive(Default)]
pub struct Report {
    pub result: JobResult,
    pub(super) changes: Option<Changes>,
    pub(super) conversation: Option<Spool>,
    pub(super) transcript: Option<Spool>,
    /// Keeps the changed files where they are.
    pub(super) claim: Option<ClaimedSlot>,
}

impl Report {
    /// The same job as one that could not run. What it spent still counts.
    pub fn failed(&self, failure: Failure) -> Self {
        let JobResult { lease, usage, model, .. } = self.result.clone();
        let result =
            JobResult { lease, usage, model, end: Some(End::Fault(failure.0)), ..Default::default() };
        Self { result, ..Self::default() }
    }

    /// Reads the parts one at a time, and stops at the first that `send` does not take.
    pub fn send(&self, mut send: impl FnMut(Part) -> io::Result<()>) -> io::Result<()> {
        send(Part::Result(self.result.clone()))?;
        let carried = self.changes.iter().flat_map(|all| all.carried.iter().map(move |one| (all, one)));
        for (changes, change) in carried {
            send(Part::Change(change.clone()))?;
            let mut content = changes.content(change)?;
            for offset in (0..change.size).step_by(CHUNK_BYTES) {
                let mut piece = vec![0; (change.size - offset).min(CHUNK_BYTES as u64) as usize];
                content.read_exact(&mut piece)?;
                send(Part::Content(piece.into()))?;
            }
        }
        for piece in self.conversation.iter().flat_map(Spool::pieces) {
            send(Part::Conversation(piece?.into()))?;
        }
        for piece in self.transcript.iter().flat_map(Spool::pieces) {
            send(Part::Transcript(piece?.into()))?;
        }
        send(Part::End(true))
    }
}
