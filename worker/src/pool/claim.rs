//! One job's hold on a checkout and its container.

use std::{io, path::Path, sync::Arc};

use gantry_proto::v1::Limits;

use super::{Folder, Place, Pool, Rest, Slot};
use crate::{
    checkout::{Changes, Owner},
    docker::Kit,
    fault::Failure,
    sandbox::Sandbox,
    source::{Repository, Revision},
    threads::blocking,
};

/// Dropping it, at any point of the job, ends the container and recycles the checkout.
pub struct Claim {
    pool: Arc<Pool>,
    place: Arc<Place>,
    folder: Folder,
    /// Until the job takes its container.
    unused: Option<Slot>,
    sandbox: Option<Sandbox>,
    rest: Option<Rest>,
    /// The owner of a further slot that the place should get.
    spare: Option<Owner>,
}

/// A checkout that is laid out, and the container on it.
pub struct Workplace<'a> {
    pub sandbox: &'a mut Sandbox,
    pub path: &'a Path,
    /// Whatever the job changes has a later `ctime`.
    pub since: i64,
    pub kit: Arc<Kit>,
}

impl Claim {
    pub(super) fn new(pool: Arc<Pool>, place: Arc<Place>, slot: Slot, spare: Option<Owner>) -> Self {
        Self {
            pool,
            place,
            folder: slot.folder.clone(),
            unused: Some(slot),
            sandbox: None,
            rest: None,
            spare,
        }
    }

    pub async fn enter(
        &mut self,
        repository: Arc<Repository>,
        revision: Revision,
    ) -> Result<Workplace<'_>, Failure> {
        let mut checkout = self.folder.checkout.clone().lock_owned().await;
        let (since, rest) = blocking(move || {
            checkout.lay_out(&repository, &revision)?;
            // Most jobs are at the anchor, or near it.
            let revision =
                if revision.history { revision } else { Revision::at(revision.anchor, &repository)? };
            Ok((checkout.expose(), Rest { repository, revision }))
        })
        .await
        .map_err(Failure::of_checkout)?;
        self.rest = Some(rest);

        let (pool, place) = (&self.pool, &self.place);
        let waiting = match self.unused.take() {
            Some(slot) => slot.sandbox.await?.ok().filter(Sandbox::is_alive),
            None => None,
        };
        let sandbox = match waiting {
            Some(sandbox) => sandbox,
            // It may have failed long ago, as when Docker restarted. If this fails too, the place is made anew.
            None => {
                place.start(&pool.yard, &self.folder.path).await.inspect_err(|_| pool.forget(&place.key))?
            }
        };
        if let Some(owner) = self.spare.take() {
            let spare = Folder::new(place.new_checkout(&pool.yard, owner)?);
            pool.shelve(place, spare, self.rest.clone(), |folder, rest| pool.slot(place, folder, None, rest));
        }
        let kit = place.kit(&pool.yard).await?;
        Ok(Workplace { sandbox: self.sandbox.insert(sandbox), path: &self.folder.path, since, kit })
    }

    /// What the job changed, once no process of it is left.
    pub async fn changes(&mut self, limits: Limits) -> Result<Changes, Failure> {
        self.sandbox.as_mut().ok_or(io::Error::from(io::ErrorKind::NotFound))?.silence().await?;
        let mut checkout = self.folder.checkout.clone().lock_owned().await;
        let changes = blocking(move || checkout.changes(&limits)).await;
        changes.map_err(|error| Failure::worker(format!("cannot read the checkout: {error}")))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Without a runtime the process is ending, and the next start sweeps.
        if tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        let (pool, place, folder, rest) =
            (self.pool.clone(), self.place.clone(), self.folder.clone(), self.rest.take());
        match (self.unused.take(), self.sandbox.take()) {
            (Some(slot), _) => pool.shelve(&place, folder, rest, |_, _| slot),
            (None, Some(busy)) if !busy.is_quiet() => {
                self.pool.yard.engine.chores.spawn(async move {
                    // Otherwise a process may be left, and the folder stays untouched until the next start.
                    if busy.end().await {
                        pool.shelve(&place, folder, rest, |folder, rest| {
                            pool.slot(&place, folder, None, rest)
                        });
                    }
                });
            }
            (None, used) => {
                pool.shelve(&place, folder, rest, |folder, rest| pool.slot(&place, folder, used, rest))
            }
        }
        self.pool.release(&self.place);
    }
}
