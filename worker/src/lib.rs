//! The worker: runs jobs in containers. It knows no forge.
//!
//! A host program needs [`Worker`], [`Settings`] and [`doctor`]. The rest is public for the benchmark and the fuzzer.

mod agent;
mod checkout;
mod disk;
mod docker;
pub mod doctor;
pub mod egress;
mod environment;
mod eviction;
mod fault;
pub mod gateway;
mod job;
mod parallel;
mod pool;
mod redact;
mod sandbox;
mod session;
mod settings;
pub mod source;
mod state;
#[cfg(test)]
mod testing;
mod threads;
mod values;
mod weak_cache;
mod wire;
mod worker;

pub use sandbox::frame;
pub use settings::{Settings, Size};
pub use worker::{RunError, StartError, Worker};
