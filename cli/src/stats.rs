//! `gantry stats`.

use crate::config::Context;
use crate::failure::{Exit, Result};

#[derive(clap::Args)]
pub struct Stats {}

pub async fn execute(_context: Context, _stats: Stats) -> Result<Exit> {
    Err(Exit::Usage.because("statistics are not available yet"))
}
