//! How work arrives: submissions and commands from people, and tickets from polls, webhooks and schedules.

mod poll;
mod submit;
mod tickets;

use std::sync::Arc;

pub use poll::Poller;
pub use submit::{Submission, TicketSource};

use crate::error::{Error, Result};
use crate::flow::Ticket;
use crate::forge::Admission;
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

fn admitted_ticket(admission: Admission, criteria: Vec<String>) -> Result<Ticket> {
    let read = admission.ticket;
    let text = Ticket::new(read.title, read.body, read.labels, criteria).map_err(Error::Invalid)?;
    Ok(Ticket { reference: Some(read.reference), outsider: !admission.author_can_write, ..text })
}
