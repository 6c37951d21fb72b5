//! What an item was asked to do, and the keys that it is found by.

use serde::{Deserialize, Serialize};

use super::ItemKind;
use crate::compact::compact;
use crate::ids::{ItemId, ObjectId};
use crate::ticket::TicketRef;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewItem {
    pub request: Request,
    pub kind: ItemKind,
}

compact! {
    /// Where an item works, and for whom. It never changes.
    pub struct Request {
        /// `owner/name` on a forge, else a path or URL.
        pub repository: String,
        pub on_forge: bool,
        pub lane: String,
        pub inline_lanes: Option<String>,
        pub submitted_by: String,
        /// The login, on the forge, of the writer who asked for the work.
        pub asked_by: Option<String>,
        pub parent: Option<ItemId>,
        /// Tells a repeat of a keyed submission from another use of its key.
        pub fingerprint: String,
        /// The span that all of the item's spans hang from.
        pub traceparent: String,
    }
}

/// The name of the caller on the coordinator's private socket.
pub const LOCAL_ADMINISTRATOR: &str = "local";

pub fn lane_key(repository: &str, lane: &str) -> String {
    format!("{repository}#{lane}")
}

/// News of an issue or a pull request finds its item by this key.
pub fn ticket_key(repository: &str, ticket: &TicketRef) -> String {
    match ticket {
        TicketRef::Issue(key) => format!("{repository}#{key}"),
        TicketRef::Pull(number) => format!("{repository}!{number}"),
    }
}

/// News of CI on a commit finds its item by this key.
pub fn head_key(repository: &str, head: ObjectId) -> String {
    format!("{repository}#{head}")
}

pub fn train_key(repository: &str) -> String {
    format!("{repository}#train")
}

pub fn shadow_run_key(name: &str) -> String {
    format!("shadow:{name}")
}
