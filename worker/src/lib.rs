//! The worker: runs jobs in containers. It knows no forge.

pub mod agent;
mod budget;
mod checkout;
mod disk;
mod docker;
pub mod doctor;
pub mod egress;
mod environment;
mod fault;
pub mod gateway;
mod held;
mod job;
mod pool;
pub mod redact;
mod sandbox;
mod session;
mod settings;
mod source;
mod spread;
mod state;
#[cfg(test)]
mod testing;
mod threads;
mod values;
mod wire;
mod worker;

pub use settings::{Settings, Size};
pub use worker::{RunError, StartError, Worker};
