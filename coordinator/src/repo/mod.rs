//! Git: mirrors, trees, merges and packs. It knows nothing of items, and never opens a job's `.git`.

mod git;
mod judge;
mod merge;
mod mirror;
mod mirrors;
mod objects;
mod pack;
#[cfg(test)]
mod tests;
mod tree;

pub use git::{Chunks, Remote, is_local};
pub use mirror::{Branch, Mirror, Push};
pub use mirrors::Mirrors;
pub use objects::{Kind, NewCommit, Node, Objects};
pub use pack::once;
pub use tree::{Difference, Edit};
