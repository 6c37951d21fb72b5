//! What a waiting container is fit for.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::sync::OnceCell;

use crate::{
    Settings,
    checkout::{Checkout, Owner},
    docker::{Engine, Image, Kit, User, agents_volume},
    environment::Prepared,
    fault::Failure,
    held::Held,
    sandbox::{Blueprint, Role, Sandbox},
};

/// What every container of a worker is made with.
pub struct Yard {
    pub engine: Engine,
    pub settings: Settings,
    pub scratch: PathBuf,
    pub kits: Held<(String, User), Kit>,
}

impl Yard {
    pub async fn kit(&self, image: &Image, user: &User) -> Result<Arc<Kit>, Failure> {
        let make = async |kit| match kit {
            Some(kit) => Ok(kit),
            None => Kit::new(&self.engine, image, user).await,
        };
        let kit = self.kits.get((image.id.clone(), user.clone()), make).await;
        Ok(kit.map_err(|error| error.context("cannot add the shim to the image"))?)
    }

    pub async fn start(&self, image: &Image, kit: Arc<Kit>, role: Role<'_>) -> Result<Sandbox, Failure> {
        Sandbox::start(&self.engine, Blueprint::new(&self.settings, image, kit, role)).await
    }
}

/// Jobs with equal keys can use each other's checkouts and waiting containers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(String, String, User, Option<String>);

pub struct Place {
    pub key: Key,
    image: Arc<Image>,
    user: User,
    /// The image that supplies the agent CLIs, if this one lacks them.
    agents: Option<Arc<Image>>,
    prepared: Option<Arc<Prepared>>,
    kit: OnceCell<Arc<Kit>>,
    agents_volume: OnceCell<String>,
}

impl Place {
    pub fn new(
        repository: &str,
        image: Arc<Image>,
        user: User,
        agents: Option<Arc<Image>>,
        prepared: Option<Arc<Prepared>>,
    ) -> Self {
        let image = prepared.as_ref().map_or(image, |prepared| prepared.image.clone());
        let key = Key(
            repository.into(),
            image.id.clone(),
            user.clone(),
            agents.as_ref().map(|agents| agents.id.clone()),
        );
        Self { key, image, user, agents, prepared, kit: OnceCell::new(), agents_volume: OnceCell::new() }
    }

    pub async fn kit(&self, yard: &Yard) -> Result<Arc<Kit>, Failure> {
        self.kit.get_or_try_init(|| yard.kit(&self.image, &self.user)).await.cloned()
    }

    pub async fn owner(&self, yard: &Yard) -> Result<Owner, Failure> {
        match self.user {
            User::Known(owner) => Ok(owner),
            User::Named(_) => Ok(self.kit(yard).await?.owner),
        }
    }

    pub fn new_checkout(&self, yard: &Yard, owner: Owner) -> std::io::Result<Checkout> {
        Checkout::new(&yard.scratch, owner, self.prepared.as_ref().map(|prepared| prepared.snapshot.clone()))
    }

    pub async fn start(&self, yard: &Yard, checkout: &Path) -> Result<Sandbox, Failure> {
        let mut agents = None;
        if let Some(image) = &self.agents {
            let fill = || agents_volume(&yard.engine, &yard.settings.agent_image, image);
            agents = Some(self.agents_volume.get_or_try_init(fill).await?.as_str());
        }
        let role = Role::Job { checkout, agents, prepared: self.prepared.is_some() };
        yard.start(&self.image, self.kit(yard).await?, role).await
    }
}
