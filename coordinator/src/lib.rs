//! The coordinator: the only part that decides, holds forge credentials and publishes.
//!
//! [`policy`], [`gate`] and `flow` are pure. `store`, [`repo`] and [`forge`] do the I/O. The services between them
//! are joined in `wiring`, and `api` alone knows the wire format.

mod api;
mod background;
mod compact;
mod discussion;
mod dispatch;
pub mod doctor;
mod error;
pub mod forge;
pub mod history;
pub mod ids;
mod intake;
mod items;
mod landing;
mod loader;
mod memo;
mod metrics;
pub mod offline;
mod pacing;
pub mod repo;
mod secret;
mod server;
mod settings;
mod shadow;
mod store;
mod tasks;
mod tls;
mod tokens;
mod wiring;
mod workspace;

// The pure modules: no clock and no I/O.
#[deny(clippy::disallowed_types)]
pub mod ci;
#[deny(clippy::disallowed_types)]
mod flow;
#[deny(clippy::disallowed_types)]
pub mod gate;
#[deny(clippy::disallowed_types)]
pub mod policy;
#[deny(clippy::disallowed_types)]
pub mod pull;
#[deny(clippy::disallowed_types)]
mod stats;
#[deny(clippy::disallowed_types)]
pub mod text;
#[deny(clippy::disallowed_types)]
pub mod ticket;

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
