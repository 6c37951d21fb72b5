//! One job's use of a pooled checkout and its container.

use std::{path::Path, sync::Arc};

use gantry_proto::v1::Limits;

use super::{IdleRevision, Leftover, Pool, SharedCheckout, Slot};
use crate::{
    checkout::{Changes, Owner},
    docker::EtcVolume,
    fault::Failure,
    sandbox::Sandbox,
    source::{Revision, SourceCache},
    threads::blocking,
};

/// Dropping the slot, at any point of the job, ends the container and recycles the checkout.
pub struct ClaimedSlot {
    pub(super) pool: Arc<Pool>,
    pub(super) checkout: SharedCheckout,
    /// The slot, until the job takes its container.
    pub(super) unused: Option<Slot>,
    pub(super) sandbox: Option<Sandbox>,
    pub(super) idle: Option<IdleRevision>,
    /// Set when the pool should get one more slot, whose checkout has this owner.
    pub(super) spare: Option<Owner>,
}

/// A checkout that is laid out, and the container on it.
pub struct JobSandbox<'a> {
    pub sandbox: &'a mut Sandbox,
    pub path: &'a Path,
    /// Whatever the job changes has a later `ctime`.
    pub since: i64,
    pub etc: Arc<EtcVolume>,
}

impl ClaimedSlot {
    pub async fn enter(
        &mut self,
        repository: Arc<SourceCache>,
        revision: Revision,
    ) -> Result<JobSandbox<'_>, Failure> {
        let mut checkout = self.checkout.files.clone().lock_owned().await;
        let (since, idle) = blocking(move || {
            checkout.lay_out(&repository, &revision)?;
            // The checkout will idle at the anchor commit, since most jobs start at or near it.
            let revision =
                if revision.history { revision } else { Revision::at(revision.anchor, &repository)? };
            Ok((checkout.expose(), IdleRevision { repository, revision }))
        })
        .await
        .map_err(Failure::of_checkout)?;
        self.idle = Some(idle);

        let (pool, spec) = (&self.pool, &self.checkout.spec);
        let warn = |failure: &Failure| tracing::warn!("a pooled container failed: {}", failure.0.detail);
        let waiting = match self.unused.take() {
            Some(slot) => slot.sandbox.await?.inspect_err(warn).ok().filter(Sandbox::is_alive),
            None => None,
        };
        let sandbox = match waiting {
            Some(sandbox) => sandbox,
            // The pooled container may be long dead, as after a Docker restart. A second failure drops the entry.
            None => spec.start(&self.checkout.path).await.inspect_err(|_| pool.forget(&spec.key))?,
        };
        if let Some(owner) = self.spare.take() {
            pool.put_back(spec.new_checkout(owner)?, self.idle.clone(), Leftover::Used(None));
        }
        let etc = spec.etc().await?;
        Ok(JobSandbox { sandbox: self.sandbox.insert(sandbox), path: &self.checkout.path, since, etc })
    }

    /// What the job changed, once no process of it is left.
    pub async fn changes(&mut self, limits: Limits) -> Result<Changes, Failure> {
        if let Some(sandbox) = self.sandbox.as_mut().filter(|sandbox| !sandbox.is_idle()) {
            sandbox.remove().await?;
        }
        let mut checkout = self.checkout.files.clone().lock_owned().await;
        let changes = blocking(move || checkout.changes(&limits)).await;
        changes.map_err(|error| Failure::worker(format!("cannot read the checkout: {error}")))
    }
}

impl Drop for ClaimedSlot {
    fn drop(&mut self) {
        // Without a runtime the process is ending, and the next start sweeps.
        if tokio::runtime::Handle::try_current().is_err() {
            return;
        }
        let (pool, checkout, idle) = (self.pool.clone(), self.checkout.clone(), self.idle.take());
        match (self.unused.take(), self.sandbox.take()) {
            (Some(slot), _) => pool.put_back(checkout, idle, Leftover::Unused(slot)),
            (None, Some(mut busy)) if !busy.is_idle() => {
                self.checkout.spec.factory.engine.background.spawn(async move {
                    // If a process may be left, the checkout stays untouched until the worker's next start.
                    if busy.remove().await.is_ok() {
                        pool.put_back(checkout, idle, Leftover::Used(None));
                    }
                });
            }
            (None, used) => pool.put_back(checkout, idle, Leftover::Used(used)),
        }
        self.pool.release(&self.checkout.spec);
    }
}
