//! The coordinator: the only part that decides, holds forge credentials and publishes.

pub mod forge;
pub mod gate;
pub mod policy;
