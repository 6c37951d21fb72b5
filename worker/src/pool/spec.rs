//! What a waiting container is fit for.

use std::{path::Path, sync::Arc};

use tokio::sync::OnceCell;

use super::SharedCheckout;
use crate::{
    checkout::{Checkout, Owner},
    docker::{EtcVolume, Image, User, agents_volume},
    environment::Prepared,
    fault::Failure,
    sandbox::{ContainerKind, Sandbox, SandboxFactory},
};

/// Jobs with equal keys can use each other's checkouts and waiting containers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(String, String, User, Option<String>);

pub struct PoolSpec {
    pub key: Key,
    pub factory: Arc<SandboxFactory>,
    image: Arc<Image>,
    user: User,
    /// The image that supplies the agent CLIs, if this one lacks them.
    agents: Option<Arc<Image>>,
    prepared: Option<Arc<Prepared>>,
    etc: OnceCell<Arc<EtcVolume>>,
    agents_volume: OnceCell<String>,
}

impl PoolSpec {
    pub fn new(
        factory: &Arc<SandboxFactory>,
        repository: &str,
        image: Arc<Image>,
        user: User,
        agents: Option<Arc<Image>>,
        prepared: Option<Arc<Prepared>>,
    ) -> Self {
        let image = prepared.as_ref().map_or(image, |prepared| prepared.image.clone());
        let agents_id = agents.as_ref().map(|agents| agents.id.clone());
        let key = Key(repository.into(), image.id.clone(), user.clone(), agents_id);
        let (etc, agents_volume) = Default::default();
        Self { key, factory: factory.clone(), image, user, agents, prepared, etc, agents_volume }
    }

    pub async fn etc(&self) -> Result<Arc<EtcVolume>, Failure> {
        self.etc.get_or_try_init(|| self.factory.etc(&self.image, &self.user)).await.cloned()
    }

    pub async fn owner(&self) -> Result<Owner, Failure> {
        match self.user {
            User::Known(owner) => Ok(owner),
            User::Named(_) => Ok(self.etc().await?.owner),
        }
    }

    pub fn new_checkout(self: &Arc<Self>, owner: Owner) -> std::io::Result<SharedCheckout> {
        let snapshot = self.prepared.as_ref().map(|prepared| prepared.snapshot.clone());
        let checkout = Checkout::new(&self.factory.scratch, owner, snapshot)?;
        let path = checkout.path().into();
        Ok(SharedCheckout { spec: self.clone(), path, files: Arc::new(checkout.into()) })
    }

    pub async fn start(&self, checkout: &Path) -> Result<Sandbox, Failure> {
        let (factory, mut agents) = (&self.factory, None);
        if let Some(image) = &self.agents {
            let fill = || agents_volume(&factory.engine, &factory.settings.agent_image, image);
            agents = Some(self.agents_volume.get_or_try_init(fill).await?.as_str());
        }
        let role = ContainerKind::Job { checkout, agents, prepared: self.prepared.is_some() };
        factory.start(&self.image, self.etc().await?, role).await
    }
}
