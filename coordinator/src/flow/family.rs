//! How an item creates, wakes and waits for other items.
//!
//! A step only puts a message in the item's outbox, which is committed with the step. A task then delivers the
//! outbox in order. Any delivery may be repeated after a crash: a child's id is fixed in its message, and a
//! notification that comes twice changes nothing the second time.

use serde::{Deserialize, Serialize};

use super::*;
use crate::compact::compact;
use crate::ids::ObjectId;

/// About half a minute of tries.
const FAILURES_WORTH_A_WAIT: u32 = 7;

compact! {
    pub struct Family {
        /// In the order that they were asked for.
        pub children: Vec<Child>,
        pub outbox: Vec<Message>,
        pub delivery: Retry,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Child {
    pub id: ItemId,
    pub has_ended: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Create { id: ItemId, child: Box<NewItem> },
    Notify { to: ItemId, notification: Notification },
    Wake(ItemId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notification {
    ChildEnded(ChildEnd),
    /// A train turned this head away, with what the checks said if they were the cause.
    SentBack {
        head: ObjectId,
        findings: Option<String>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChildEnd {
    pub id: ItemId,
    pub end: End,
    pub outcome: Option<Outcome>,
    pub policy_commit: ObjectId,
}

/// How far one pass over the outbox got.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutboxProgress {
    /// How many messages, from the first, need no further try.
    pub done: usize,
    /// The first child among them that could not be created, and why. None after it was tried.
    pub refused: Option<(ItemId, String)>,
    /// Why the next message must wait.
    pub postponed: Option<Postponement>,
}

pub(super) enum ChildNews {
    Ended(ChildEnd),
    Refused { count: usize, reason: String },
}

impl Family {
    /// Whether the outbox is worth a caller's wait: it has messages, and they are not stuck behind an outage.
    pub fn is_delivering(&self) -> bool {
        !self.outbox.is_empty() && self.delivery.failures <= FAILURES_WORTH_A_WAIT
    }

    pub fn has_child_to_create(&self) -> bool {
        self.outbox.iter().any(|message| message.child().is_some())
    }
}

impl Message {
    pub fn child(&self) -> Option<ItemId> {
        if let Self::Create { id, .. } = self { Some(*id) } else { None }
    }
}

impl Step {
    /// The child works in the same repository and lane, and tells this item when it ends.
    pub(super) fn create_child(&mut self, kind: ItemKind, submitted_by: String) -> ItemId {
        let Item { id: parent, request, family, .. } = &mut self.item;
        let id = parent.child(family.children.len(), self.now);
        let request = Request {
            parent: Some(*parent),
            submitted_by,
            fingerprint: String::new(),
            ..Request::clone(request)
        };
        family.children.push(Child { id, has_ended: false });
        self.post(Message::Create { id, child: Box::new(NewItem { request, kind }) });
        id
    }

    pub(super) fn notify(&mut self, to: ItemId, notification: Notification) {
        self.post(Message::Notify { to, notification });
    }

    pub(super) fn post(&mut self, message: Message) {
        self.item.family.outbox.push(message);
        self.item.family.delivery.due.get_or_insert(self.now);
    }

    pub(super) fn tell_parent_of_end(&mut self, end: End) {
        let Item { id, outcome, .. } = self.item;
        if let Some(parent) = self.item.request.parent {
            let ended = ChildEnd { id, end, outcome, policy_commit: self.item.policy.commit };
            self.notify(parent, Notification::ChildEnded(ended));
        }
    }

    /// Waits for the children, for at most the lane's `retention`.
    pub(super) fn await_children(&mut self) {
        self.enter(Phase::AwaitingChildren);
        self.item.task_at = Some(self.now + self.item.policy.plan.retention.0);
        self.end_when_children_have();
    }

    pub(super) fn end_when_children_have(&mut self) {
        if self.item.phase == Phase::AwaitingChildren
            && self.item.family.children.iter().all(|it| it.has_ended)
        {
            self.end(End::Closed, "every item that it started has ended".into());
        }
    }

    pub(super) fn notified(&mut self, notification: Notification) -> Result<(), Rejected> {
        match notification {
            Notification::SentBack { head, findings } => self.sent_back_by_train(head, findings)?,
            Notification::ChildEnded(ended) => {
                let child =
                    self.item.family.children.iter_mut().find(|it| it.id == ended.id && !it.has_ended);
                child.ok_or_else(|| Rejected::NotNow("it waits for no such child".into()))?.has_ended = true;
                self.child_settled(ChildNews::Ended(ended));
            }
        }
        Ok(())
    }

    pub(super) fn delivered(&mut self, OutboxProgress { mut done, mut refused, postponed }: OutboxProgress) {
        let Family { children, outbox, delivery } = &mut self.item.family;
        let is_waiting = postponed.as_ref().is_some_and(|postponed| delivery.postpone(postponed, self.now));
        if let Some(Postponement { reason, .. }) = postponed.filter(|_| !is_waiting) {
            refused = refused.or(outbox.get(done).and_then(Message::child).map(|id| (id, reason)));
            done += 1;
        }
        let asked_for = Vec::from_iter(outbox.drain(..done.min(outbox.len())).filter_map(|it| it.child()));
        if !is_waiting {
            *delivery = Retry { due: outbox.first().map(|_| self.now), ..Retry::default() };
        }
        if let Some((first, reason)) = refused {
            let unborn = Vec::from_iter(asked_for.into_iter().skip_while(|id| *id != first));
            children.retain(|child| !unborn.contains(&child.id));
            self.child_settled(ChildNews::Refused { count: unborn.len(), reason });
        }
    }
}
