//! The worker: runs jobs in containers. It knows no forge.

pub mod egress;
pub mod gateway;
pub mod redact;
