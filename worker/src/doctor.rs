//! Checks for `gantry doctor`. None changes anything.

use gantry_proto::v1::Provider;

use crate::{
    Settings, StartError,
    docker::{self, Image},
    gateway::Gateway,
    values::process_env,
};

/// The version of the Docker engine.
pub async fn docker() -> Result<String, StartError> {
    let version = docker::connect().await?.version().await.map_err(StartError::docker)?;
    Ok(version.version.unwrap_or_default())
}

/// Whether the engine gives containers other user ids than they ask for, so that no job owns its checkout.
pub async fn remaps_users() -> Result<bool, StartError> {
    let options = docker::connect().await?.info().await.map_err(StartError::docker)?.security_options;
    Ok(options.iter().flatten().any(|option| ["name=rootless", "name=userns"].contains(&option.as_str())))
}

/// Whether the engine has the image, without pulling it.
pub async fn has_image(name: &str) -> Result<bool, StartError> {
    Ok(Image::inspect(&docker::connect().await?, name).await.map_err(StartError::docker)?.is_some())
}

/// The providers that jobs can be granted.
pub fn providers(settings: &Settings) -> Result<Vec<Provider>, StartError> {
    Ok(Gateway::new(&settings.providers, &process_env).map_err(StartError::settings)?.providers())
}
