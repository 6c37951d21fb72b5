//! Lanes, a harness and the operator's ceiling in; one resolved [`Plan`] out. No I/O happens here.

pub mod plan;
mod presets;
mod values;

pub use plan::*;
pub use presets::DEFAULT_IMAGE;
