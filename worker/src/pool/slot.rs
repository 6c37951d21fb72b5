//! A checkout, and the container that waits on it.

use std::{path::PathBuf, sync::Arc};

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    checkout::Checkout,
    disk,
    fault::Failure,
    sandbox::Sandbox,
    source::{Id, Revision, SourceCache},
};

#[derive(Clone)]
pub struct SharedCheckout {
    pub spec: Arc<super::PoolSpec>,
    pub path: PathBuf,
    pub files: Arc<tokio::sync::Mutex<Checkout>>,
}

impl SharedCheckout {
    /// Deletes the checkout in the background. No job's process may be left in it.
    pub fn discard(&self) {
        let files = self.files.clone();
        let background = &self.spec.factory.engine.background;
        background.spawn_blocking(move || disk::discard(files.blocking_lock().path()));
    }
}

/// The revision that a checkout is reset to between jobs.
#[derive(Clone)]
pub struct IdleRevision {
    pub repository: Arc<SourceCache>,
    pub revision: Revision,
}

/// A slot joins the pool at once, while its container is still starting and its checkout being reset.
pub struct Slot {
    pub checkout: SharedCheckout,
    pub sandbox: AbortOnDropHandle<Result<Sandbox, Failure>>,
    pub tree: Option<Id>,
    pub is_new: bool,
    /// Cancelled when a job needs the slot, so that its container starts without waiting for a quiet period.
    pub wanted: CancellationToken,
}

impl Slot {
    pub fn is_ready(&self) -> bool {
        self.sandbox.is_finished() && self.checkout.files.try_lock().is_ok()
    }

    /// Whether the checkout's first layout is running, which takes far longer than a reset.
    pub fn is_filling(&self) -> bool {
        self.is_new && self.checkout.files.try_lock().is_err()
    }
}
