//! The services' one error, named by what the caller should do about it.

use crate::flow::Postponement;
use crate::{forge, policy, repo, store};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    /// Well-formed, but not as things stand.
    #[error("{0}")]
    Refused(String),
    /// There is no room for it now.
    #[error("{0}")]
    Exhausted(String),
    #[error("the lease is lost")]
    Fenced,
    #[error("the worker has connected again")]
    Replaced,
    #[error(transparent)]
    Store(store::Error),
    /// A remote, a forge or a disk is down, and is waited for.
    #[error("{}", describe(.0))]
    Unavailable(anyhow::Error),
    /// The coordinator's own work has failed with nothing known to be down. It is tried only a few times more.
    #[error("{0:#}")]
    Unexpected(anyhow::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The system's words for a full disk do not say whose it is.
fn describe(error: &anyhow::Error) -> String {
    if repo::is_disk_full(error) {
        format!("the coordinator's disk is full; make room in its state folder and its `blobs` ({error:#})")
    } else {
        format!("{error:#}")
    }
}

/// An untyped error does not convert by itself: its call site says which it is.
pub trait Classify<T> {
    fn or_unavailable(self) -> Result<T>;
    fn or_unexpected(self) -> Result<T>;
}

impl<T, E: Into<anyhow::Error>> Classify<T> for Result<T, E> {
    fn or_unavailable(self) -> Result<T> {
        self.map_err(|error| Error::Unavailable(error.into()))
    }

    fn or_unexpected(self) -> Result<T> {
        self.map_err(|error| match error.into() {
            error if repo::is_disk_full(&error) => Error::Unavailable(error),
            error => Error::Unexpected(error),
        })
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::QueueFull(_) => Self::Exhausted(error.to_string()),
            _ => Self::Store(error),
        }
    }
}

impl From<forge::Error> for Error {
    fn from(error: forge::Error) -> Self {
        match error {
            forge::Error::NotFound(_) => Self::NotFound(error.to_string()),
            forge::Error::Invalid(_) => Self::Invalid(error.to_string()),
            _ => Self::Unavailable(error.into()),
        }
    }
}

impl From<policy::Refusal> for Error {
    fn from(refusal: policy::Refusal) -> Self {
        match refusal {
            policy::Refusal::Label(why) => Self::Refused(why),
            other => Self::Invalid(other.to_string()),
        }
    }
}

impl Error {
    /// Whether the same call may work later.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Store(_) | Self::Unavailable(_) | Self::Unexpected(_))
    }

    /// How to wait for the error to pass, if it may.
    pub fn postponement(&self) -> Option<Postponement> {
        let forge_error = if let Self::Unavailable(error) = self { error.downcast_ref() } else { None };
        let until = if let Some(forge::Error::RateLimited { until }) = forge_error {
            Some((*until).into())
        } else {
            None
        };
        let is_unexpected = matches!(self, Self::Unexpected(_));
        self.may_pass().then(|| Postponement { reason: self.to_string(), until, is_unexpected })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_known_to_be_down_is_waited_for_at_length() {
        let said = |words: &str| Err::<(), _>(anyhow::anyhow!("{words}"));
        let full = std::fs::write("/dev/full", "more").or_unexpected().unwrap_err();
        assert!(full.to_string().starts_with("the coordinator's disk is full"), "{full}");
        for (error, is_unexpected) in [
            (full, Some(false)),
            (said("connection refused").or_unavailable().unwrap_err(), Some(false)),
            (said("object not found").or_unexpected().unwrap_err(), Some(true)),
            (forge::Error::Transient("502".into()).into(), Some(false)),
            (forge::Error::Invalid("422".into()).into(), None),
            (store::Error::QueueFull(1).into(), None),
        ] {
            assert_eq!(error.postponement().map(|it| it.is_unexpected), is_unexpected, "{error}");
        }
    }
}
