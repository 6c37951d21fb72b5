//! Delivers an item's outbox: creates its children, and passes its news to other items.

use std::collections::HashMap;

use crate::error::{Error, Result};
use crate::flow::{Event, Item, Message, NewItem, OutboxProgress};
use crate::ids::ItemId;
use crate::items::{Items, Latest, Uniqueness};
use crate::loader::{BranchName, PolicyLoader};
use crate::repo::Branch;
use crate::store::Store;
use crate::workspace::Workspaces;

pub struct Courier<'a> {
    store: &'a Store,
    items: &'a Items,
    workspaces: &'a Workspaces,
    policies: &'a PolicyLoader,
    /// By repository, so that children which are created together have one policy.
    default_branches: HashMap<String, Branch>,
}

impl<'a> Courier<'a> {
    pub fn new(
        store: &'a Store,
        items: &'a Items,
        workspaces: &'a Workspaces,
        policies: &'a PolicyLoader,
    ) -> Self {
        Self { store, items, workspaces, policies, default_branches: HashMap::new() }
    }

    pub async fn deliver(mut self, from: &Item) -> OutboxProgress {
        let mut delivery = OutboxProgress::default();
        for message in &from.family.outbox {
            let sent = match message {
                Message::Create { .. } if delivery.refused.is_some() => Ok(()),
                Message::Create { id, child } => self.create(from, *id, child).await,
                Message::Notify { to, notification } => {
                    self.items.offer(*to, Event::Notified(notification.clone())).await
                }
                Message::Wake(id) => self.store.wake(&[*id]).await.map_err(Error::from),
            };
            match (sent, message.child()) {
                (Err(error), _) if error.may_pass() => {
                    return OutboxProgress { postponed: error.postponement(), ..delivery };
                }
                (Err(error), Some(child)) => delivery.refused = Some((child, error.to_string())),
                (Err(error), None) => tracing::warn!(item = %from.id, "cannot tell another item: {error}"),
                (Ok(()), _) => {}
            }
            delivery.done += 1;
        }
        delivery
    }

    async fn create(&mut self, parent: &Item, id: ItemId, child: &NewItem) -> Result<()> {
        let NewItem { request, kind } = child;
        if self.items.find(id).await?.is_some() {
            return Ok(());
        } else if parent.is_finished() {
            return Err(Error::Refused("the item that asked for it has ended".into()));
        }
        let uniqueness = match kind.key(&request.repository) {
            Some(key) => match self.items.latest(key).await? {
                Latest::Open(other) => return Err(in_the_way(&other)),
                Latest::Free(uniqueness, _) => uniqueness,
            },
            None => Uniqueness::default(),
        };
        let workspace = self.workspaces.for_request(request).await?;
        if !self.default_branches.contains_key(&workspace.name) {
            self.default_branches.insert(workspace.name.clone(), workspace.default_branch().await?);
        }
        let branch = self.policies.branch_name(id, kind, BranchName::Suffixed);
        let default = &self.default_branches[&workspace.name];
        let resolution = self.policies.resolve(&workspace, default, request, kind, branch).await?;
        if let Some(obstacle) = resolution.obstacle {
            return Err(Error::Refused(obstacle.reason()));
        }
        let created = self.items.create(id, child.clone(), resolution, uniqueness).await?;
        if created.id == id { Ok(()) } else { Err(in_the_way(&created)) }
    }
}

fn in_the_way(other: &Item) -> Error {
    Error::Refused(format!("the item {} is still under way", other.id))
}
