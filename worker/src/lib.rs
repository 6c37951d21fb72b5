//! The worker: runs jobs in containers. It knows no forge.

pub mod egress;
pub mod gateway;
pub mod redact;

pub mod doctor;
mod settings;
mod worker;

pub use settings::{Settings, Size};
pub use worker::{RunError, StartError, Worker};
