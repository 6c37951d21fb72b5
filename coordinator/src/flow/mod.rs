//! The life of an item, as a pure function: `(item, event, now) -> (item, log entries, effects)`.
//!
//! Nothing here does I/O or reads a clock. What the coordinator must do next is read off the item
//! ([`Item::task`]), so whoever picks an item up after a crash does what the first coordinator would have done.

mod check_reading;
mod check_spans;
mod checks;
mod ci;
mod commands;
mod discussion;
mod event;
mod family;
mod follow;
mod item;
mod job;
mod jobs;
mod kind;
mod landing;
mod notice;
mod pacing;
mod parking;
mod phase;
pub mod prompt;
pub mod proposal;
mod publish;
mod reactions;
mod report;
mod request;
mod results;
mod review;
mod shadow;
mod steering;
mod step;
#[cfg(test)]
pub mod tests;
mod ticket;
mod train;
mod turn;
mod turn_report;
mod usage;
mod work;

pub use check_reading::{CheckReading, read_check};
pub use ci::ci_verdict;
pub use discussion::*;
pub use event::*;
pub use family::*;
pub use item::*;
pub use job::*;
pub use kind::ItemKind;
pub use landing::*;
pub use notice::{Notice, Post};
pub use pacing::{Slot, below_yield_floor, slot_limits};
pub use parking::daily_wait;
pub use phase::*;
pub use publish::{PolicyChange, policy_change};
pub use report::*;
pub use request::*;
pub use results::*;
pub use review::Assessment;
pub use shadow::*;
pub use step::{Effect, Entry, Retry, Statistic, Transition};
pub use ticket::Ticket;
pub use train::*;
pub use turn_report::{ResultFile, Summary};
pub use usage::{Allowance, Usage};
pub use work::*;

use crate::ids::{ItemId, Time};
use step::Step;

/// Why an event changed nothing.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("the item no longer has this job")]
    NoSuchJob,
    #[error("{0}")]
    NotNow(String),
}

pub fn create(id: ItemId, new: NewItem, resolution: Resolution, start: Start, now: Time) -> Transition {
    let mut step = Step::new(Item::new(id, new, &resolution, now), now);
    step.submitted(resolution, start);
    step.finish()
}

pub fn step(item: &Item, event: Event, now: Time) -> Result<Transition, Rejected> {
    let mut step = Step::new(item.clone(), now);
    match event {
        Event::Command { by, command } => step.command(&by, command)?,
        Event::ClosedOnForge => step.closed_on_forge()?,
        Event::Notified(notification) => step.notified(notification)?,
        Event::Delivered(delivery) => step.delivered(delivery),
        Event::Graded { attempt, grade } => step.graded(attempt, grade),
        Event::Nudged => step.nudged()?,
        Event::Listened { revision, heard } => step.listened(revision, heard),
        Event::Job { number, event } => step.job_event(number, event)?,
        Event::Announced(announced) => step.announced(announced),
        Event::TicketRead(ticket) => step.ticket_read(ticket),
        Event::Pushing { epoch, push } => step.pushing(epoch, push)?,
        Event::Abandoned => step.abandoned(),
        Event::Task { epoch, result } if epoch == item.epoch => step.task_done(result),
        // The item was cancelled while its push was under way, and the push cannot be taken back.
        Event::Task { result: TaskResult::Published(proposal), .. } => step.record_proposal(proposal),
        Event::Task { .. } | Event::Nothing => {}
    }
    Ok(step.finish())
}

/// The item that `first` becomes through its recorded events. Only its timers may differ from the stored item's.
pub fn replay(first: Item, events: Vec<Recorded>) -> Result<Item, Rejected> {
    events.into_iter().try_fold(first, |item, Recorded { time, event }| Ok(step(&item, event, time)?.item))
}

impl Step {
    fn task_done(&mut self, result: TaskResult) {
        if !matches!(result, TaskResult::Postponed(_)) {
            self.item.failure = None;
        }
        match result {
            TaskResult::Admitted => self.admitted(),
            TaskResult::Blocked(reason) => self.blocked(reason),
            TaskResult::Resolved(resolution) => self.resolved(*resolution),
            TaskResult::Audited(audit) => self.audited(audit),
            TaskResult::Misconfigured(reason) => self.fail(Outcome::OperatorError, reason),
            TaskResult::Gated(gated) => self.gated(gated),
            TaskResult::Merged { lineage, conflicts } => self.merged(lineage, conflicts),
            TaskResult::RulesChanged { rules, verdict } => self.rules_changed(rules, verdict),
            TaskResult::Withdrawn(reason) | TaskResult::PushRejected(reason) => self.withdrawn(reason),
            TaskResult::Retargeted(target) => self.retargeted(target),
            TaskResult::BaseDropped => self.base_dropped(),
            TaskResult::Heard(heard) => self.hear(heard),
            TaskResult::Published(proposal) => self.published(proposal),
            TaskResult::BranchMoved(head) => self.branch_moved(head),
            TaskResult::Observed(observation) => self.observed(*observation),
            TaskResult::BatchBuilt(batch) => self.batch_built(batch),
            TaskResult::MergeTried(result) => self.merge_tried(result),
            TaskResult::Postponed(postponement) => self.postponed(postponement),
            TaskResult::Failed(reason) => self.task_failed(reason),
        }
    }
}
