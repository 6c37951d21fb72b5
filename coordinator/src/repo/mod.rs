//! Git: mirrors, trees, merges and packs. It knows nothing of items, and never opens a job's `.git`.

mod git;
mod judge;
mod local;
mod merge;
mod mirror;
mod mirrors;
mod objects;
mod pack;
#[cfg(test)]
mod tests;
mod transfer;
mod tree;

pub use git::{Access, Chunks, PermanentError, Remote, is_disk_full, is_local, is_redirect, web_address};
pub use local::DETACHED;
pub use mirror::Mirror;
pub use mirrors::Mirrors;
pub use objects::{Kind, NewCommit, Node, Objects};
pub use pack::once;
pub use transfer::{Branch, Push};
pub use tree::{Difference, Edit};
