//! One transition in the making, and the moves that every stage shares.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::follow::RERUN_LOOK;
use super::*;
use crate::compact::compact;

/// Committed together, or not at all.
#[derive(Debug)]
pub struct Transition {
    pub item: Item,
    pub entries: Vec<Entry>,
    pub effects: Vec<Effect>,
}

/// One line of an item's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub time: Time,
    #[serde(rename = "type")]
    pub kind: String,
    pub turn: u32,
    pub message: String,
    pub data: Value,
}

impl Transition {
    /// Whether the item's history needs the event that made this of `before`. A look that finds no news is left out.
    pub fn is_news(&self, before: &Item) -> bool {
        !self.entries.is_empty() || self.item.without_timers() != before.without_timers()
    }
}

impl Entry {
    pub fn unreadable(why: &impl ToString) -> Self {
        Self { time: Time(0), kind: "unreadable".into(), turn: 0, message: why.to_string(), data: json!({}) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// Jobs of items that have started go before any new item's.
    Enqueue {
        number: u32,
        needs: Vec<Need>,
        starts_item: bool,
    },
    /// With `kill`, its worker is told to stop it.
    Withdraw {
        number: u32,
        kill: bool,
    },
    /// Keeps the jobs with this need in their queue.
    PauseQueue {
        need: Need,
        until: Time,
    },
    ResumeQueue(Need),
    Release(Slot),
    /// News of this pull request or commit should wake the item.
    Alias(String),
    Spend(Usage),
    /// Adds to a statistic of the item's lane.
    Count(Statistic, u64),
}

/// Its name is stored.
#[derive(Clone, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Statistic {
    Items,
    Turns,
    GateRefusals,
    Proposed,
    MsToProposal,
    Merged,
    Declined,
    #[strum(to_string = "outcome/{0}")]
    Outcome(Outcome),
    #[strum(to_string = "{0}")]
    Signature(String),
}

compact! {
    /// When work beside the phase's own is next due, how often in a row it has failed, and how many of
    /// the latest failures were unexpected.
    pub struct Retry {
        pub due: Option<Time>,
        pub failures: u32,
        pub unexpected: u32,
    }
}

impl Retry {
    /// False when it is time to give up.
    pub(super) fn postpone(&mut self, postponement: &Postponement, now: Time) -> bool {
        self.failures += 1;
        self.unexpected = if postponement.is_unexpected { self.unexpected + 1 } else { 0 };
        let backoff = FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(self.failures - 1)).min(MAX_BACKOFF);
        let is_patient = self.failures <= MAX_FAILURES && self.unexpected <= MAX_UNEXPECTED_FAILURES;
        self.due = is_patient.then(|| postponement.until.unwrap_or_default().max(now + backoff));
        self.due.is_some()
    }
}

pub(super) struct Step {
    pub item: Item,
    pub now: Time,
    was: State,
    entries: Vec<Entry>,
    effects: Vec<Effect>,
}

/// About a day of tries. What fails for longer is unlikely to mend itself.
pub(super) const MAX_FAILURES: u32 = 1450;

/// About five minutes of tries, in which a damaged mirror has long been fetched again.
const MAX_UNEXPECTED_FAILURES: u32 = 12;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_SIGNATURE_BYTES: usize = 200;

impl Step {
    pub fn new(item: Item, now: Time) -> Self {
        Self { was: item.state(), item, now, entries: Vec::new(), effects: Vec::new() }
    }

    pub fn finish(mut self) -> Transition {
        if self.item.state() != self.was {
            self.announce_state();
        }
        if !self.entries.is_empty() {
            self.item.updated_at = self.now;
        }
        Transition { item: self.item, entries: self.entries, effects: self.effects }
    }

    pub fn log(&mut self, kind: &str, message: impl Into<String>, data: Value) {
        self.log_in_turn(self.item.ledger.turns, kind, message, data);
    }

    pub fn log_in_turn(&mut self, turn: u32, kind: &str, message: impl Into<String>, data: Value) {
        self.entries.push(Entry { time: self.now, kind: kind.into(), turn, message: message.into(), data });
    }

    pub fn effect(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn count(&mut self, statistic: Statistic, by: u64) {
        if self.item.kind.pushes() {
            self.effect(Effect::Count(statistic, by));
        }
    }

    pub fn results_mut(&mut self) -> Option<&mut TreeResults> {
        self.item.results.as_mut().map(Arc::make_mut)
    }

    /// The one way that a run begins, with new budgets of turns and time.
    pub fn new_run(&mut self, restart: Restart, feedback: String) {
        self.item.run = Run { feedback, ..Run::default() };
        if restart == Restart::Afresh {
            self.item.carryover = Carryover::default();
            if self.item.proposal.is_none() {
                self.item.ledger.latest = Summary::default();
            }
        }
        if let Phase::Following(following) = &self.item.phase {
            self.item.carryover.following = Some(following.clone());
        }
    }

    /// Counts a kind of failure, such as `stuck/sensor:lint`.
    pub fn signature(&mut self, name: &str) {
        let mut name = format!("sig/{}", name.to_lowercase().replace(char::is_whitespace, "-"));
        name.truncate(name.floor_char_boundary(MAX_SIGNATURE_BYTES));
        self.log("signature", name.clone(), json!({ "signature": name }));
        self.count(Statistic::Signature(name), 1);
    }

    /// Changes phase, stops the jobs of the old one, and makes the new one's task due.
    pub fn enter(&mut self, phase: Phase) {
        if let Phase::Working { jobs } = std::mem::replace(&mut self.item.phase, phase) {
            for job in jobs.iter().filter(|job| job.parked.is_none()) {
                self.spend(job.in_flight);
                self.effect(Effect::Withdraw { number: job.number, kill: true });
            }
        }
        self.item.epoch += 1;
        self.item.task_at = Some(self.now);
        self.item.failure = None;
    }

    pub fn postponed(&mut self, postponement: Postponement) {
        let earlier = self.item.failure.take();
        let (failures, unexpected) = earlier.as_ref().map_or((0, 0), |it| (it.failures, it.unexpected));
        let mut retry = Retry { due: None, failures, unexpected };
        retry.postpone(&postponement, self.now);
        let (Retry { due, mut failures, unexpected }, reason) = (retry, postponement.reason);
        // An item that has called for help has nothing more to give up, so its count stops where the backoff does.
        if matches!(self.item.phase, Phase::Waiting { .. }) {
            failures = failures.min(MAX_UNEXPECTED_FAILURES);
        }
        if due.is_none() {
            return self.task_failed(format!("gave up after {failures} tries: {reason}"));
        }
        if earlier.is_none() {
            self.log("postponed", format!("will try again: {reason}"), json!({ "reason": reason }));
        }
        self.item.task_at = due;
        self.item.failure = Some(TaskFailure { failures, unexpected, reason });
    }

    pub fn task_failed(&mut self, reason: String) {
        match &self.item.phase {
            Phase::Publishing(publication) => self.stop(Ask::Publish(publication.clone()), reason),
            // The pull request is as good as it was, and the forge may come back.
            Phase::Following(Following { closing: false, .. }) => self.stop(Ask::OpenPull, reason),
            Phase::Waiting { ask: Ask::OpenPull, .. } => self.item.task_at = Some(self.now + RERUN_LOOK),
            _ => self.escalate(Outcome::Error, reason),
        }
    }

    /// Whatever the tree becomes, a person must read it before it lands.
    pub fn hold_proposal(&mut self, why: String) {
        if !self.item.ledger.holds.contains(&why) {
            self.item.ledger.holds.push(why);
        }
    }

    pub fn set_outcome(&mut self, outcome: Outcome) {
        self.item.outcome = Some(outcome);
        self.count(Statistic::Outcome(outcome), 1);
    }

    /// Hands the item to a person, whatever the lane's reactions say.
    pub fn escalate(&mut self, outcome: Outcome, reason: String) {
        self.set_outcome(outcome);
        self.stop(Ask::Help, reason);
    }

    pub fn wait_for_person(&mut self, ask: Ask, reason: String) {
        let look_again =
            if ask == Ask::OpenPull { RERUN_LOOK } else { self.item.policy.plan.retention.into() };
        let in_flight = matches!(ask, Ask::Approval(_) | Ask::Publish(_)) || self.item.pull().is_some();
        self.enter(Phase::Waiting { ask, reason: reason.clone() });
        self.item.task_at = Some(self.now + look_again);
        self.say(self.item.ask_key(), proposal::call_for_help(&self.item));
        self.release_running_slot();
        if !in_flight {
            self.release_proposal_slots();
        }
        self.log_stop(&reason);
    }

    /// Only a person ends an item that has a change, so that keeps its diff and can still be resumed.
    pub fn abandoned(&mut self) {
        if self.item.task(self.now, Woken::No) != Some(Task::Abandon) {
            return;
        }
        let why = format!("nobody came back to it for {}", self.item.policy.plan.retention);
        if !self.item.has_change() {
            return self.end(End::Closed, why);
        }
        self.log("abandoned", format!("{why}; its change is kept, without its output"), json!({}));
        self.item.ledger.transcripts.clear();
        self.item.carryover.conversation = None;
        self.item.task_at = None;
    }

    pub fn end(&mut self, end: End, reason: String) {
        self.enter(Phase::Finished { end, reason: reason.clone() });
        self.item.task_at = Some(self.now + self.item.policy.plan.retention.into());
        self.release_running_slot();
        self.release_proposal_slots();
        self.tell_parent_of_end(end);
        // Nothing will read these again, and finished items are kept for months.
        self.new_run(Restart::Afresh, String::new());
        self.item.restart_from = None;
        self.item.ledger.summary.clear();
        self.item.ledger.latest.description.clear();
        self.item.ledger.latest.changed_tests.clear();
        let discussion = Arc::make_mut(&mut self.item.discussion);
        discussion.background.clear();
        discussion.remarks.iter_mut().for_each(|remark| remark.text.clear());
        self.log_stop(&reason);
    }

    fn log_stop(&mut self, reason: &str) {
        let (state, usage) = (self.item.state(), self.item.ledger.usage);
        let data = json!({ "state": state, "outcome": self.item.outcome, "reason": reason, "usage": usage });
        self.log("session_end", format!("{state}: {reason}"), data);
    }
}
