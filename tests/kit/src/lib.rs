//! Servers and fixtures for the tests, the demo and the benchmark.

// A fixture that cannot be set up should stop its test at once.
#![allow(clippy::unwrap_used)]

pub mod forges;
pub mod model;
pub mod packages;
