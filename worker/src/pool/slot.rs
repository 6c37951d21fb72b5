//! A checkout, and the container that waits on it.

use std::{path::PathBuf, sync::Arc};

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    checkout::Checkout,
    fault::Failure,
    sandbox::Sandbox,
    source::{Id, Repository, Revision},
};

type Starting = AbortOnDropHandle<Result<Sandbox, Failure>>;

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub checkout: Arc<tokio::sync::Mutex<Checkout>>,
}

impl Folder {
    pub fn new(checkout: Checkout) -> Self {
        Self { path: checkout.path().into(), checkout: Arc::new(checkout.into()) }
    }
}

/// What a checkout holds while it waits.
#[derive(Clone)]
pub struct Rest {
    pub repository: Arc<Repository>,
    pub revision: Revision,
}

/// It goes on its shelf at once, and gets ready there.
pub struct Slot {
    pub folder: Folder,
    pub sandbox: Starting,
    pub tree: Option<Id>,
    pub is_new: bool,
    /// Ends the holding back.
    pub wanted: CancellationToken,
}

impl Slot {
    pub fn is_ready(&self) -> bool {
        self.sandbox.is_finished() && self.folder.checkout.try_lock().is_ok()
    }

    /// A first layout takes as long as the repository is large, and a reset does not.
    pub fn is_filling(&self) -> bool {
        self.is_new && self.folder.checkout.try_lock().is_err()
    }
}
