//! The kinds of item, and every point at which they differ. All share one machine for jobs, checks and tasks.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::*;
use crate::ticket::TicketRef;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ItemKind {
    /// Turns a ticket into a pull request, or a branch.
    Proposal(Arc<Ticket>),
    Train(Train),
    ShadowAttempt(ShadowAttempt),
    /// The parent of shadow attempts.
    ShadowRun(ShadowRun),
}

impl ItemKind {
    pub fn ticket(&self) -> Option<&Ticket> {
        match self {
            Self::Proposal(ticket) | Self::ShadowAttempt(ShadowAttempt { ticket, .. }) => Some(ticket),
            Self::Train(_) | Self::ShadowRun(_) => None,
        }
    }

    /// The ticket's name on its tracker, if it is on one.
    pub fn reference(&self) -> Option<&TicketRef> {
        self.ticket()?.reference.as_ref()
    }

    pub fn is_from_outsider(&self) -> bool {
        self.ticket().is_some_and(|ticket| ticket.outsider)
    }

    pub fn title(&self) -> String {
        match self {
            Self::Proposal(ticket) | Self::ShadowAttempt(ShadowAttempt { ticket, .. }) => {
                ticket.title.clone()
            }
            Self::Train(train) => train.title(),
            Self::ShadowRun(run) => format!("Shadow run {}", run.name),
        }
    }

    /// The labels that fill the lane's placeholders.
    pub fn labels(&self) -> &[String] {
        match self {
            Self::Proposal(ticket) | Self::ShadowAttempt(ShadowAttempt { ticket, .. }) => &ticket.labels,
            Self::Train(train) => &train.labels,
            Self::ShadowRun(_) => &[],
        }
    }

    /// The key under which at most one item is open at a time.
    pub fn key(&self, repository: &str) -> Option<String> {
        match self {
            Self::Proposal(ticket) => Some(ticket_key(repository, ticket.reference.as_ref()?)),
            Self::Train(_) => Some(train_key(repository)),
            Self::ShadowAttempt(_) => None,
            Self::ShadowRun(run) => Some(shadow_run_key(&run.name)),
        }
    }

    /// Only an item that pushes is paced, follows the lane's reactions, and counts in its statistics.
    pub fn pushes(&self) -> bool {
        matches!(self, Self::Proposal(_))
    }

    /// Whether lists, the board and the queue's limit count it.
    pub fn is_listed(&self) -> bool {
        !matches!(self, Self::ShadowRun(_))
    }

    /// What the board calls an item that is no proposal.
    pub fn badge(&self) -> Option<&'static str> {
        match self {
            Self::Proposal(_) => None,
            Self::Train(_) => Some("merge train"),
            Self::ShadowAttempt(_) | Self::ShadowRun(_) => Some("shadow run"),
        }
    }

    /// Its tree is made of approved heads only, so the tree's submodule pins may be fetched.
    pub fn has_approved_tree(&self) -> bool {
        matches!(self, Self::Train(_))
    }

    pub fn shadow_attempt(&self) -> Option<&ShadowAttempt> {
        if let Self::ShadowAttempt(attempt) = self { Some(attempt) } else { None }
    }

    pub fn shadow_run(&self) -> Option<&ShadowRun> {
        if let Self::ShadowRun(run) = self { Some(run) } else { None }
    }

    pub fn train(&self) -> Option<&Train> {
        if let Self::Train(train) = self { Some(train) } else { None }
    }
}

impl Step {
    pub(super) fn start(&mut self) {
        match &mut self.item.kind {
            ItemKind::Proposal(_) | ItemKind::ShadowAttempt(_) => self.start_on_ticket(),
            ItemKind::Train(_) => self.start_train(),
            ItemKind::ShadowRun(run) => {
                let attempts = std::mem::take(&mut run.to_start);
                self.start_attempts(attempts);
            }
        }
    }

    /// The blocking checks have all run on the item's tree.
    pub(super) fn checks_ended(&mut self, results: &TreeResults) {
        match self.item.kind {
            ItemKind::Train(_) => self.probed(results),
            _ => self.judge_checks(results),
        }
    }

    /// The tree has passed the gate, the checks and the reviewers.
    pub(super) fn passed(&mut self) {
        match self.item.kind {
            ItemKind::ShadowAttempt(_) => self.grade(Attempted::Converged),
            _ => self.react_to_passing(),
        }
    }

    /// The item cannot go on by itself. Only a proposal waits for a person: a waiting train would block the next.
    pub(super) fn stop(&mut self, ask: Ask, reason: String) {
        match self.item.kind {
            ItemKind::Proposal(_) => self.wait_for_person(ask, reason),
            ItemKind::ShadowAttempt(_) => self.grade(Attempted::Stopped(reason)),
            ItemKind::Train(_) | ItemKind::ShadowRun(_) => self.end(End::Closed, reason),
        }
    }

    /// A child has ended, or could not be created. `family.children` already says so.
    pub(super) fn child_settled(&mut self, news: ChildNews) {
        match &mut self.item.kind {
            ItemKind::Proposal(_) => self.own_train_settled(news),
            ItemKind::ShadowRun(run) => {
                run.note_refusal(&news, self.item.family.children.len());
                self.end_when_children_have();
            }
            ItemKind::Train(_) | ItemKind::ShadowAttempt(_) => {}
        }
    }
}
