//! Which items a coordinator works on. One that a command started for itself takes only those of that command.

use std::collections::HashSet;
use std::sync::Mutex;

use crate::ids::ItemId;
use crate::lock;

pub enum Focus {
    Everything,
    Only(Mutex<HashSet<ItemId>>),
}

impl Focus {
    /// Whether the coordinator serves one command, and so takes in no tickets.
    pub fn is_narrow(&self) -> bool {
        matches!(self, Self::Only(_))
    }

    /// Says whether the item is new to it.
    pub fn add(&self, id: ItemId) -> bool {
        matches!(self, Self::Only(ids) if lock(ids).insert(id))
    }

    pub fn has(&self, id: ItemId) -> bool {
        match self {
            Self::Everything => true,
            Self::Only(ids) => lock(ids).contains(&id),
        }
    }
}
