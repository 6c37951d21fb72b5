//! Gantry as its users run it: the real program on real Redis, Docker, git and Gitea, with the real agent
//! CLIs. Only the model and GitHub are stand-ins.

// Outside a test function too, a fixture that fails should stop its test at once.
#![allow(clippy::unwrap_used, clippy::disallowed_methods)]

mod agents;
mod api;
mod board;
mod carrying;
mod checks;
mod containers;
mod docs;
mod fixture;
mod fleet;
mod following;
mod gate;
mod intake;
mod interruptions;
mod isolation;
mod landing;
mod leaks;
mod leases;
mod main_job;
mod mistakes;
mod policy;
mod providers;
mod review;
mod setup;
mod shadow;
mod stage;
mod talking;
mod telemetry;
mod verdicts;
mod walls;
