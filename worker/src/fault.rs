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

    /// A tree that no file system takes is its repository's trouble, and no other worker would do better.
    pub fn of_checkout(error: std::io::Error) -> Self {
        let why = format!("cannot lay out the checkout: {error}");
        match error.kind() {
            std::io::ErrorKind::InvalidFilename | std::io::ErrorKind::InvalidInput => {
                Self::new(FaultKind::Source, format!("{why}; rename or remove that in the repository"))
            }
            _ => Self::worker(why),
        }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::worker(format!("{:#}", error.into()))
    }
}

pub fn stop(kind: StopKind, detail: String) -> End {
    End::Stop(Stop { kind: kind.into(), detail, ..Stop::default() })
}
