//! Why a job could not run, or was stopped.

use gantry_proto::v1::{Fault, FaultKind, Stop, StopKind, job_result::End};

/// Any error that is not given a kind is this worker's own trouble.
#[derive(Clone, Debug)]
pub struct Failure(pub Fault);

impl Failure {
    pub fn new(kind: FaultKind, detail: impl Into<String>) -> Self {
        Self(Fault { kind: kind.into(), detail: detail.into() })
    }

    pub fn worker(detail: impl Into<String>) -> Self {
        Self::new(FaultKind::Worker, detail)
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::worker(format!("{:#}", error.into()))
    }
}

pub fn stop(kind: StopKind, detail: String) -> End {
    End::Stop(Stop { kind: kind.into(), detail, retry_after_ms: 0 })
}
