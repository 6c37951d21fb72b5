//! Lanes, a harness and the operator's ceiling in; one resolved [`Plan`] out. No I/O happens here.
//!
//! [`Lanes::read`] comes first. The caller fetches the harness that a lane names, [`Harness::read`] reads it,
//! and [`resolve`] merges the layers for one ticket.

pub mod check;
pub mod document;
mod format;
mod guard;
mod harness;
mod lanes;
mod lint;
mod operator;
mod placeholders;
pub mod plan;
mod presets;
mod resolve;
mod scope;
mod scripts;

pub mod starter;
#[cfg(test)]
mod tests;
mod values;
pub mod ynf;

pub use document::{File, Problem, Problems};
pub use harness::{Harness, HarnessRef, MANIFEST_PATHS};
pub use lanes::{Intake, LANES_PATHS, Lane, Lanes};
pub use lint::{Lint, lint, unmatched_patterns};
pub use operator::{Ceiling, RepositoryDefaults};
pub use plan::*;
pub use presets::DEFAULT_IMAGE;
pub use resolve::{Origin, Resolved, resolve};

/// Why an item cannot have a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// A file is missing or has mistakes, or the lane does not exist.
    #[error(transparent)]
    Invalid(#[from] Problems),
    /// The lane asks for more than its harness or the operator allows: the outcome is `operator_error`.
    #[error("{0}")]
    Unfit(String),
    /// A label that the lane needs is missing or unsafe: the start is refused.
    #[error("{0}")]
    Label(String),
}

/// The JSON Schemas of the lanes file and of a harness's manifest, by file name.
pub fn schemas() -> [(&'static str, schemars::Schema); 2] {
    [
        ("lanes.schema.json", schemars::schema_for!(format::Document)),
        ("plugin.schema.json", schemars::schema_for!(harness::Manifest)),
    ]
}
