//! How work arrives: submissions and commands from people, and tickets from polls, webhooks and schedules.

mod commands;
mod poll;
mod submit;
mod tickets;

use std::sync::Arc;

pub use poll::Poller;
pub use submit::{Submission, TicketSource};

use crate::items::{Focus, Items};
use crate::loader::PolicyLoader;
use crate::store::Store;
use crate::workspace::Workspaces;

pub struct Intake {
    pub(crate) store: Arc<Store>,
    pub(crate) items: Arc<Items>,
    pub(crate) focus: Arc<Focus>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) policies: Arc<PolicyLoader>,
}
