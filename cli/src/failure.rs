//! Why a command failed, and the exit code that says so.

use gantry_proto::ConnectError;
use tonic::Code;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    /// Escalated, refused, or otherwise not what was hoped for.
    Unsuccessful = 1,
    Usage = 2,
    Unreachable = 20,
    Invalid = 30,
    TimedOut = 31,
    StartRefused = 33,
    Interrupted = 130,
}

impl Exit {
    /// The message names the cause and the fix.
    pub fn because(self, message: impl ToString) -> Failure {
        Failure { exit: self, message: message.to_string() }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

fn with_causes(error: impl Into<anyhow::Error>) -> String {
    let error = error.into();
    match error.chain().skip(1).last() {
        Some(cause) => format!("{error} ({cause})"),
        None => error.to_string(),
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Exit::Unsuccessful.because(error)
    }
}

impl From<tonic::Status> for Failure {
    fn from(status: tonic::Status) -> Self {
        let exit = match status.code() {
            Code::NotFound
            | Code::AlreadyExists
            | Code::InvalidArgument
            | Code::OutOfRange
            | Code::Unauthenticated => Exit::Invalid,
            Code::FailedPrecondition | Code::PermissionDenied | Code::ResourceExhausted => Exit::StartRefused,
            _ => Exit::Unreachable,
        };
        exit.because(status.message())
    }
}

impl From<ConnectError> for Failure {
    fn from(error: ConnectError) -> Self {
        let is_service = matches!(error, ConnectError::Unreachable { .. });
        if is_service { Exit::Unreachable } else { Exit::Invalid }.because(with_causes(error))
    }
}

impl From<gantry_coordinator::StartError> for Failure {
    fn from(error: gantry_coordinator::StartError) -> Self {
        let is_service = matches!(error, gantry_coordinator::StartError::Unreachable(_));
        if is_service { Exit::Unreachable } else { Exit::Invalid }.because(error)
    }
}

impl From<gantry_worker::StartError> for Failure {
    fn from(error: gantry_worker::StartError) -> Self {
        let is_service = matches!(error, gantry_worker::StartError::Docker(_));
        if is_service { Exit::Unreachable } else { Exit::Invalid }.because(with_causes(error))
    }
}

impl From<gantry_worker::RunError> for Failure {
    fn from(error: gantry_worker::RunError) -> Self {
        Exit::Invalid.because(with_causes(error))
    }
}
