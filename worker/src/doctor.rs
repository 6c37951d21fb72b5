//! Checks for `gantry doctor`. None changes anything.

use gantry_proto::v1::Provider;

use crate::{Settings, StartError};

/// The version of the Docker engine.
pub async fn docker() -> Result<String, StartError> {
    Err(StartError::Docker("not built yet".into()))
}

/// Whether the engine has the image, without pulling it.
pub async fn has_image(_name: &str) -> Result<bool, StartError> {
    Err(StartError::Docker("not built yet".into()))
}

/// The providers that have a key.
pub fn providers(_settings: &Settings) -> Result<Vec<Provider>, StartError> {
    Ok(Vec::new())
}
