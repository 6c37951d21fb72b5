//! The life of an item, as a pure function: `(item, event, now) -> (item, log entries, effects)`.
//!
//! Nothing here does I/O or reads a clock. What the coordinator must do next is read off the item
//! ([`Item::task`]), so whoever picks an item up after a crash does what its first holder would have done.

mod checks;
mod clock;
mod commands;
mod event;
mod follow;
mod item;
mod jobs;
mod named;
mod notice;
mod parking;
mod phase;
pub mod prompt;
pub mod proposal;
mod publish;
mod reactions;
mod request;
mod review;
mod shadow;
mod step;
#[cfg(test)]
mod tests;
mod train;
mod turn;
mod usage;
mod work;

pub use event::*;
pub use item::*;
pub use notice::Notice;
pub use parking::daily_wait;
pub use phase::*;
pub use request::*;
pub use review::{Assessment, criteria_in};
pub use shadow::{Shadow, Subject, Trial};
pub use step::{Effect, Entry, Transition};
pub use train::{Arrival, Car, Coupled, Train, plan_batch};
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

/// A new item. With `paced`, it must be given room before it starts.
pub fn create(id: ItemId, request: Request, resolution: Resolution, paced: bool, now: Time) -> Transition {
    let mut step = Step::new(Item::new(id, request, &resolution, now), now);
    step.submitted(resolution, paced);
    step.finish()
}

pub fn step(item: &Item, event: Event, now: Time) -> Result<Transition, Rejected> {
    let mut step = Step::new(item.clone(), now);
    match event {
        Event::Command { by, command } => step.command(&by, command)?,
        Event::ClosedOnForge => step.closed_on_forge()?,
        Event::Bounced { head, findings } => step.bounced(head, findings)?,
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

impl Step {
    fn task_done(&mut self, result: TaskResult) {
        if !matches!(result, TaskResult::Postponed { .. }) {
            self.item.trouble = None;
        }
        // Any other result of publishing has settled whether the commit was pushed.
        if !matches!(result, TaskResult::Postponed { .. } | TaskResult::Failed(_) | TaskResult::Retargeted(_))
        {
            self.item.push = None;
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
            TaskResult::Withdrawn(reason) => self.withdrawn(reason),
            TaskResult::Retargeted(target) => self.retargeted(target),
            TaskResult::BaseDropped => self.base_dropped(),
            TaskResult::Published(proposal) => self.published(proposal),
            TaskResult::BranchMoved(head) => self.branch_moved(head),
            TaskResult::PushRejected(reason) => self.publishing_failed(reason),
            TaskResult::Observed(observation) => self.observed(*observation),
            TaskResult::Coupled(coupled) => self.coupled(coupled),
            TaskResult::Arrived(arrival) => self.arrived(arrival),
            TaskResult::Postponed { reason, until } => self.postponed(reason, until),
            TaskResult::Failed(reason) => self.task_failed(reason),
        }
    }
}
