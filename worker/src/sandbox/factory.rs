//! What all of a worker's containers are made with.

use std::{path::PathBuf, sync::Arc};

use super::{ContainerKind, ContainerSpec, Sandbox};
use crate::docker::{Engine, EtcVolume, Image, User};
use crate::{Settings, fault::Failure, weak_cache::WeakCache};

pub struct SandboxFactory {
    pub engine: Engine,
    pub settings: Settings,
    pub scratch: PathBuf,
    pub etc_volumes: WeakCache<(String, User), EtcVolume>,
}

impl SandboxFactory {
    pub async fn etc(&self, image: &Image, user: &User) -> Result<Arc<EtcVolume>, Failure> {
        let make = async |etc| match etc {
            Some(etc) => Ok(etc),
            None => EtcVolume::new(&self.engine, image, user).await,
        };
        let etc = self.etc_volumes.get((image.id.clone(), user.clone()), make).await;
        Ok(etc.map_err(|error| error.context("cannot add the shim to the image"))?)
    }

    pub async fn start(
        &self,
        image: &Image,
        etc: Arc<EtcVolume>,
        kind: ContainerKind<'_>,
    ) -> Result<Sandbox, Failure> {
        Sandbox::start(&self.engine, ContainerSpec::new(&self.settings, image, etc, kind)).await
    }
}
