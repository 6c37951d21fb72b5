//! One transition in the making, and the moves that every stage shares.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::follow::RERUN_LOOK;
use super::{Ask, End, Following, Item, Need, Outcome, Phase, Purpose, Slot, State, Trouble, Usage};
use crate::ids::Time;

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
    Hold {
        need: Need,
        until: Time,
    },
    Lift(Need),
    Release(Slot),
    /// News of this pull request or commit should wake the item.
    Alias(String),
    Spend(Usage),
    /// Adds to a statistic of the item's lane.
    Count {
        name: String,
        by: u64,
    },
    /// A proposal was merged or turned down, which counts towards the lane's yield.
    Decided {
        merged: bool,
    },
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

/// The wait after the nth failure in a row: from a quarter of a second to a minute.
pub(super) fn backoff(failures: u32) -> Duration {
    Duration::from_millis(125 << failures.min(9)).min(Duration::from_secs(60))
}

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
        let turn = self.item.ledger.turns + u32::from(kind == "turn_start");
        self.entries.push(Entry { time: self.now, kind: kind.into(), turn, message: message.into(), data });
    }

    pub fn effect(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn count(&mut self, name: impl Into<String>, by: u64) {
        if self.item.request.purpose == Purpose::Propose {
            self.effect(Effect::Count { name: name.into(), by });
        }
    }

    /// Counts a kind of failure, such as `stuck/sensor:lint`.
    pub fn signature(&mut self, name: &str) {
        let mut name = format!("sig/{}", name.to_lowercase().replace(char::is_whitespace, "-"));
        name.truncate(name.floor_char_boundary(200));
        self.log("signature", name.clone(), json!({ "signature": name }));
        self.count(name, 1);
    }

    /// Changes phase, stops the jobs of the old one, and makes the new one's task due.
    pub fn enter(&mut self, phase: Phase) {
        if let Phase::Working { jobs, .. } = std::mem::replace(&mut self.item.phase, phase) {
            for job in jobs.iter().filter(|job| job.parked.is_none()) {
                self.spend(job.in_flight);
                self.effect(Effect::Withdraw { number: job.number, kill: true });
            }
        }
        self.item.epoch += 1;
        self.item.task_at = Some(self.now);
        self.item.trouble = None;
    }

    pub fn postponed(&mut self, reason: String, until: Option<Time>) {
        let earlier = self.item.trouble.take();
        let failures = earlier.as_ref().map_or(1, |trouble| trouble.failures + 1);
        if failures > MAX_FAILURES {
            return self.task_failed(format!("gave up after {failures} tries: {reason}"));
        }
        if earlier.is_none() {
            self.log("postponed", format!("will try again: {reason}"), json!({ "reason": reason }));
        }
        self.item.task_at = Some(until.unwrap_or_default().max(self.now + backoff(failures)));
        self.item.trouble = Some(Trouble { failures, reason });
    }

    pub fn task_failed(&mut self, reason: String) {
        match self.item.phase {
            Phase::Publishing { .. } => self.publishing_failed(reason),
            // The pull request is as good as it was, and the forge may come back.
            Phase::Following(Following { closing: false, .. }) => self.wait(Ask::Ci, reason),
            Phase::Waiting { ask: Ask::Ci, .. } => self.item.task_at = Some(self.now + RERUN_LOOK),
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
        self.count(format!("outcome/{}", outcome.name()), 1);
    }

    /// Hands the item to a person, whatever the lane's reactions say.
    pub fn escalate(&mut self, outcome: Outcome, reason: String) {
        self.set_outcome(outcome);
        self.wait(Ask::Help, reason);
    }

    pub fn wait(&mut self, ask: Ask, reason: String) {
        match &self.item.request.clone().purpose {
            Purpose::Propose => {}
            // Nobody is asked for help with these, and a waiting train would block the next.
            Purpose::Shadow(shadow) => return self.grade(shadow, false, reason),
            Purpose::Land(_) => return self.end(End::Closed, reason),
        }
        let look_again = if ask == Ask::Ci { RERUN_LOOK } else { self.item.basis.plan.retention.into() };
        let in_flight = matches!(ask, Ask::Approval(_) | Ask::Publish { .. }) || self.item.pull().is_some();
        self.enter(Phase::Waiting { ask, reason: reason.clone() });
        self.item.task_at = Some(self.now + look_again);
        self.release_slots(!in_flight);
        self.log_stop(&reason);
    }

    /// Only a person ends an item that has a change, so that keeps its diff and can still be resumed.
    pub fn abandoned(&mut self) {
        if self.item.task(self.now, false) != Some(super::Task::Abandon) {
            return;
        }
        let why = format!("nobody came back to it for {}", self.item.basis.plan.retention);
        if !self.item.has_change() {
            return self.end(End::Closed, why);
        }
        self.log("abandoned", format!("{why}; its change is kept, without its output"), json!({}));
        self.item.ledger.transcripts.clear();
        self.item.run.conversation = None;
        self.item.task_at = None;
    }

    pub fn end(&mut self, end: End, reason: String) {
        self.enter(Phase::Finished { end, reason: reason.clone() });
        self.item.task_at = Some(self.now + self.item.basis.plan.retention.into());
        self.release_slots(true);
        // Nothing will read these again, and finished items are kept for months.
        self.item.run = Default::default();
        self.item.restart_from = None;
        self.item.ledger.summary.clear();
        self.log_stop(&reason);
    }

    fn log_stop(&mut self, reason: &str) {
        let (state, usage) = (self.item.state(), self.item.ledger.usage);
        let data = json!({ "state": state, "outcome": self.item.outcome, "reason": reason, "usage": usage });
        self.log("session_end", format!("{}: {reason}", state.name()), data);
    }

    pub fn release_slots(&mut self, proposals_too: bool) {
        if self.item.ledger.paced {
            self.effect(Effect::Release(Slot::Running(self.item.lane_key())));
            if proposals_too {
                self.effect(Effect::Release(Slot::LaneProposals(self.item.lane_key())));
                self.effect(Effect::Release(Slot::RepositoryProposals(self.item.request.repository.clone())));
            }
        }
    }
}
