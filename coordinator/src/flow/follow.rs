//! After proposing: CI and reviews on the exact head, until the pull request is decided.

use std::time::Duration;

use serde_json::json;

use super::*;
use crate::ci::{CiVerdict, Waiting};
use crate::ids::ObjectId;
use crate::policy::Trigger;
use crate::pull::PullState;

/// CI needs a moment, and a webhook or the repository's poll wakes the item sooner if it is quick.
const FIRST_LOOK: Duration = Duration::from_secs(10);

/// How often an item that has called for help with its pull request looks whether that is settled.
pub(super) const RERUN_LOOK: Duration = Duration::from_secs(600);

/// Once CI has spoken, webhooks and the repository's poll bring the news, and our own looks are rare.
const QUIET_FACTOR: u32 = 20;

/// A run that never starts or ends is given this many times `no_ci_after`.
const STALLED_FACTOR: u32 = 12;

/// How many failed checks of one head, or denied hosts of one job, count as failure signatures.
pub(super) const MAX_SIGNATURES: usize = 10;

pub(super) const CHANGES_REQUESTED: &str = "a reviewer asked for changes";

impl Item {
    /// Whether it has reacted to this on this head, or called for help instead.
    pub fn has_handled(&self, trigger: Trigger, head: ObjectId) -> bool {
        let Phase::Following(following) = &self.phase else { return true };
        following.head == head && following.handled.contains(&trigger)
    }
}

impl Following {
    pub(super) fn new(head: ObjectId, now: Time) -> Self {
        Self {
            head,
            since: now,
            green: false,
            waiting_for: "CI to report".into(),
            handled: Vec::new(),
            closing: false,
            was_draft: false,
            landing: AutoLanding::default(),
        }
    }
}

impl Step {
    pub(super) fn follow(&mut self, following: Following) {
        self.effect(Effect::Alias(head_key(&self.item.request.repository, following.head)));
        let patience = self.item.policy.plan.no_ci_after.map_or(FIRST_LOOK, Duration::from);
        let first_look = if following.closing { Duration::ZERO } else { FIRST_LOOK.min(patience) };
        self.enter(Phase::Following(following));
        self.item.task_at = Some(self.now + first_look);
    }

    pub(super) fn closed_on_forge(&mut self) -> Result<(), Rejected> {
        match (&self.item.phase, &self.item.proposal) {
            (Phase::Finished { .. }, _) => return Err(Rejected::NotNow("the item is finished".into())),
            (Phase::Following(following), _) => self.follow(Following { closing: true, ..following.clone() }),
            (_, Some(proposal)) => {
                self.follow(Following { closing: true, ..Following::new(proposal.commit, self.now) })
            }
            (_, None) => {
                self.set_outcome(Outcome::Aborted);
                self.end(End::Closed, "the ticket was closed".into());
            }
        }
        Ok(())
    }

    pub(super) fn observed(&mut self, mut seen: Observation) {
        let epoch = self.item.epoch;
        self.hear(std::mem::take(&mut seen.heard));
        if epoch != self.item.epoch {
            return;
        }
        if matches!(self.item.phase, Phase::Waiting { .. }) {
            self.item.task_at = Some(self.now + RERUN_LOOK);
            let is_settled = seen.ci == CiVerdict::Green && !seen.has_objection;
            if is_settled || seen.base_dropped || seen.state != PullState::Open {
                self.follow(Following::new(seen.head, self.now));
            }
        }
        let Phase::Following(Following { head, closing, .. }) = self.item.phase else { return };
        match seen.state {
            PullState::Merged => return self.decided(End::Merged, "the pull request was merged"),
            PullState::Closed => return self.decided(End::Closed, "the pull request was closed"),
            PullState::Open if closing => return self.end(End::Closed, "the ticket was closed".into()),
            PullState::Open if seen.head != head => {
                self.log(
                    "head_moved",
                    format!("someone pushed {}", seen.head.short()),
                    json!({ "head": seen.head }),
                );
                self.follow(Following::new(seen.head, self.now));
            }
            PullState::Open => {}
        }
        if seen.base_dropped {
            return self.base_dropped();
        } else if seen.conflicts {
            return self.merge(
                MergeFrom::BranchAndTarget,
                format!("the change conflicts with {}", self.item.lineage.target),
            );
        }
        let Phase::Following(following) = &mut self.item.phase else { return };
        following.was_draft |= seen.draft;
        let waited = self.now.since(following.since);
        let patience = self.item.policy.plan.no_ci_after.map(Duration::from);
        let was_green = std::mem::replace(&mut following.green, seen.ci == CiVerdict::Green);
        let mut look_again = seen.poll_every * QUIET_FACTOR;
        let mut news = None;
        following.waiting_for = match &seen.ci {
            CiVerdict::Green => "a person to review and merge the pull request".into(),
            CiVerdict::Failed(checks) => {
                let names: Vec<_> = checks.iter().map(|check| check.name.as_str()).collect();
                news = Some((
                    Trigger::CiFailed,
                    format!("CI failed: {}", names.join(", ")),
                    prompt::ci_output(&seen.ci_output),
                ));
                "a push or a rerun, since CI failed".into()
            }
            CiVerdict::Waiting(why) => {
                let factor = if matches!(why, Waiting::Running(_)) { STALLED_FACTOR } else { 1 };
                let left = patience.map(|patience| (patience * factor).saturating_sub(waited));
                look_again = (waited / 10).clamp(seen.poll_every, look_again);
                match left {
                    Some(Duration::ZERO) => {
                        news =
                            Some((Trigger::NoCi, format!("CI gave no verdict in time: {why}"), String::new()))
                    }
                    Some(left) => look_again = look_again.min(left),
                    None => {}
                }
                let deadline =
                    patience.map(|patience| format!(", until {}", following.since + patience * factor));
                format!("CI ({why}){}", deadline.unwrap_or_default())
            }
        };
        let objection = seen
            .has_objection
            .then(|| (Trigger::ChangesRequested, CHANGES_REQUESTED.into(), prompt::REVIEWED.into()));
        let news =
            news.into_iter().chain(objection).find(|(trigger, ..)| !following.handled.contains(trigger));
        following.handled.extend(news.as_ref().map(|(trigger, ..)| *trigger));
        let turned_green = following.green && !was_green;
        self.item.task_at = Some(self.now + look_again);
        if turned_green {
            self.log("ci", "CI is green", json!({ "head": seen.head }));
        }
        self.land_if_ready(&seen);
        if let Some((trigger, reason, evidence)) = news {
            self.log("ci", reason.clone(), json!({ "head": seen.head, "trigger": trigger }));
            self.count_failed_checks(&seen);
            self.react(trigger, reason, Some(evidence));
        }
    }

    fn count_failed_checks(&mut self, seen: &Observation) {
        let CiVerdict::Failed(checks) = &seen.ci else { return };
        let passed_here = seen.head == self.item.lineage.parent && !self.item.policy.plan.checks.is_empty();
        for check in checks.iter().take(MAX_SIGNATURES) {
            self.signature(&format!("{}/{}", if passed_here { "ci-diverges" } else { "ci" }, check.name));
        }
    }

    fn decided(&mut self, end: End, reason: &str) {
        self.count(if end == End::Merged { Statistic::Merged } else { Statistic::Declined }, 1);
        self.end(end, reason.into());
    }
}
