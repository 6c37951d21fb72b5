//! The coordinator: the only part that decides, holds forge credentials and publishes.
//!
//! [`policy`], [`gate`] and `flow` are pure. `store`, [`repo`] and [`forge`] do the I/O. `engine` joins them,
//! and `api` alone knows the wire format.

mod api;
pub mod ci;
mod compact;
pub mod doctor;
mod engine;
mod flow;
pub mod forge;
pub mod gate;
pub mod ids;
pub mod offline;
pub mod policy;
pub mod pull;
pub mod repo;
mod secret;
mod server;
mod settings;
mod stats;
mod store;
pub mod text;
pub mod ticket;
mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use server::{Coordinator, Host, StartError};
pub use settings::Settings;
pub use tls::crypto;

/// The mutexes here guard caches and registries, which stay usable after a panic elsewhere.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a field out of the stored form.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
