//! What the ticket on its tracker has yet to be told. Telling it never delays the item.

use serde_json::json;

use super::step::Step;
use super::{Announced, Item, Place, Retry, State};
use crate::compact::compact;
use crate::policy::{LabelChange, Moment};
use crate::text::inert;
use crate::ticket::{CommentId, TicketRef};

compact! {
    pub struct Notice {
        pub retry: Retry,
        /// Grows with each thing to tell, so that one that comes up during an update is not missed.
        pub revision: u32,
        /// The label changes that are still to make, in order.
        pub moments: Vec<Moment>,
        /// The latest moment reached, told or not.
        pub reached: Option<Moment>,
        pub comment: Option<CommentId>,
        /// What a `comment` reaction has to say.
        pub remark: String,
        /// New comments that are still to write, in order. Unlike an edit of the status comment, they notify people.
        pub posts: Vec<Post>,
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Post {
    pub place: Place,
    /// Writing a second time under one key makes no second comment.
    pub key: String,
    pub body: String,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub closes_pull: bool,
}

impl Item {
    /// The net effect of the label changes that are still to make.
    pub fn pending_labels(&self) -> LabelChange {
        let mut net = LabelChange::default();
        for change in self.notice.moments.iter().filter_map(|moment| self.policy.plan.labels.get(moment)) {
            net.add.retain(|label| !change.remove.contains(label) && !change.add.contains(label));
            net.remove.retain(|label| !change.remove.contains(label) && !change.add.contains(label));
            net.add.extend(change.add.iter().cloned());
            net.remove.extend(change.remove.iter().cloned());
        }
        net
    }
}

impl Step {
    pub(super) fn announce_state(&mut self) {
        let moment = match self.item.state() {
            State::Ready | State::Running => Moment::Claim,
            State::Proposed => Moment::Propose,
            State::InReview => Moment::Review,
            State::Escalated | State::Quarantined => Moment::Escalate,
            State::Done | State::Closed | State::Ignored => Moment::Done,
        };
        if self.item.kind.reference().is_some() && self.item.notice.reached.replace(moment) != Some(moment) {
            self.item.notice.moments.push(moment);
            self.item.notice.remark.clear();
            self.revise_notice();
        }
    }

    pub(super) fn remark(&mut self, text: String) {
        self.log("comment", text.clone(), json!({}));
        if self.item.kind.reference().is_some() {
            // The state may change in this same step, which would wipe the remark.
            self.announce_state();
            self.item.notice.remark = text;
            self.revise_notice();
        }
    }

    /// Writes on the pull request, or on the ticket while there is none.
    pub(super) fn say(&mut self, key: String, body: String) {
        if let Some(ticket) = self.item.places().pop() {
            self.say_at(Place { ticket, thread: None }, key, body);
        }
    }

    pub(super) fn say_at(&mut self, place: Place, key: String, body: String) {
        self.item.notice.posts.push(Post { place, key, body, closes_pull: false });
        self.revise_notice();
    }

    /// An adopted pull request is its author's to close.
    pub(super) fn close_own_pull(&mut self, by: &str) {
        let Some(pull) = self.item.pull().filter(|_| !self.item.adopts()) else { return };
        let place = Place { ticket: TicketRef::Pull(pull.number), thread: None };
        let body =
            format!("**Gantry:** closed, since {} cancelled this work. The branch is kept.", inert::code(by));
        self.item.notice.posts.push(Post {
            place,
            key: format!("{}-cancel", self.item.id),
            body,
            closes_pull: true,
        });
        self.revise_notice();
    }

    fn revise_notice(&mut self) {
        self.item.notice.revision += 1;
        self.item.notice.retry.due = Some(self.now);
    }

    pub(super) fn announced(&mut self, announced: Announced) {
        let notice = &mut self.item.notice;
        match announced {
            Announced::Done { revision, moments, posts, comment } => {
                notice.posts.drain(..posts.min(notice.posts.len()));
                notice.moments.drain(..moments.min(notice.moments.len()));
                notice.comment = comment.or(notice.comment.take());
                notice.retry = Retry {
                    due: notice.retry.due.filter(|_| revision != notice.revision),
                    ..Retry::default()
                };
            }
            Announced::Postponed(postponement) => {
                notice.retry.postpone(&postponement, self.now);
            }
        }
    }
}
