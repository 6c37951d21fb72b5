//! Gets jobs to workers and their results back: the fleet, grants, spending and reports.

mod accounts;
mod audit;
mod connected;
mod fleet;
mod grants;
mod jobs;
mod report;
mod spending;
mod status;

pub use accounts::Accounts;
pub use audit::Auditor;
pub use connected::Order;
pub use fleet::{Fleet, WorkerChange, WorkerStatus};
pub use grants::Dispatcher;
pub use jobs::{Assignment, Jobs};
pub use report::{Output, Received};
pub use spending::Budget;

pub use crate::store::{Account, AccountPause, Lease, WorkerBlock, WorkerRecord, WorkerSession};

#[cfg(test)]
mod tests;
