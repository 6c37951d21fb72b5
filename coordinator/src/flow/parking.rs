//! Jobs that wait outside the queue: for what is down, for the day's budget, or to let other items through.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::*;

/// How often to make sure that the store still has an item's jobs.
const AUDIT_RUNNING: Duration = Duration::from_secs(120);
pub(super) const AUDIT_QUEUED: Duration = Duration::from_secs(3600);

/// How often to look whether an item's side-by-side checks keep others out, or its daily cap has been raised.
const AUDIT_SOON: Duration = Duration::from_secs(5);

/// How often to look whether a lone check, with the others of its repository, keeps another repository out.
const AUDIT_CHECK: Duration = Duration::from_secs(20);

/// A queue that waits for its daily budget stays paused this long after the last audit that found none left.
const QUEUE_PAUSE: Duration = Duration::from_secs(300);

const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How long an outage is waited out, and a limit, which may be a monthly one.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(86_400);
const LIMIT_PATIENCE: Duration = Duration::from_secs(35 * 86_400);

/// A failure this long after the last one is a new outage.
const SAME_OUTAGE: Duration = Duration::from_secs(3600);

/// When a paused account is tried again, other jobs get this long to go before the one that paused it.
const HEAD_START: Duration = Duration::from_secs(4);

impl Item {
    /// Since when its jobs have kept meeting something that is down.
    pub fn outage_since(&self, now: Time) -> Option<Time> {
        self.run.outage.filter(|(_, last)| now.since(*last) < SAME_OUTAGE).map(|(first, _)| first)
    }
}

impl Step {
    pub(super) fn schedule_audit(&mut self) {
        let item = &self.item;
        let side_by_side = item.jobs().iter().filter(|job| job.is_running_check()).count() > 1;
        let due = |job: &Job| match (&job.parked, &job.grant) {
            (Some(delay), _) => delay.until,
            (None, Some(_)) if side_by_side => self.now + AUDIT_SOON,
            (None, Some(_)) if job.is_running_check() => self.now + AUDIT_CHECK,
            (None, Some(_)) => self.now + AUDIT_RUNNING,
            (None, None) => self.now + AUDIT_QUEUED,
        };
        self.item.task_at = item.jobs().iter().map(due).min().or(item.task_at);
    }

    /// `role` is that of a job that has left the store.
    fn park(&mut self, role: JobRole, reason: String, pause: Duration) {
        self.add_job(role, Some(Delay { reason, until: self.now + pause }));
    }

    /// Hands the item to a person if it has waited too long, and says whether it did.
    fn gives_up(&mut self, since: Time, patience: Duration, reason: &str) -> bool {
        let is_too_long = self.now.since(since) > patience;
        if is_too_long {
            let patience = humantime::format_duration(patience);
            self.escalate(
                Outcome::Error,
                format!("gave up after {patience}: {}", prompt::with_output(reason)),
            );
        }
        is_too_long
    }

    /// No attempt is spent. The pause grows, so that a job which alone keeps failing leaves its slot to others.
    pub(super) fn wait_out(&mut self, role: JobRole, reason: &str, extra: Duration) {
        let since = self.item.outage_since(self.now).unwrap_or(self.now);
        self.item.run.outage = Some((since, self.now));
        if !self.gives_up(since, OUTAGE_PATIENCE, reason) {
            self.log("postponed", format!("will try again: {reason}"), json!({ "reason": reason }));
            let pause = (self.now.since(since) / 2).min(LONGEST_PAUSE) + extra;
            self.park(role, format!("another try: {reason}"), pause);
        }
    }

    /// The account's pause keeps the job from the workers that share it, and from no others.
    pub(super) fn refused_by_provider(&mut self, role: JobRole, refusal: &ProviderRefusal) {
        if refusal.cause == PauseReason::Outage {
            return self.wait_out(role, &refusal.reason, HEAD_START);
        }
        let since = *self.item.run.limited_since.get_or_insert(self.now);
        if !self.gives_up(since, LIMIT_PATIENCE, &refusal.reason) {
            self.log("held", refusal.reason.clone(), json!({ "cause": refusal.cause }));
            self.enqueue(role);
        }
    }

    /// The pause keeps the lane's other jobs in their queue, and this item looks for a raised cap or a new day.
    pub(super) fn over_daily_cap(&mut self, role: JobRole, need: Need) {
        let until = Time::start_of(self.now.day() + 1);
        let data = json!({ "need": need, "until": until.to_string() });
        self.log("held", format!("{need} is used up until {until}"), data);
        self.park(role, daily_wait(self.now), Duration::ZERO);
        self.effect(Effect::PauseQueue { need, until: self.now + QUEUE_PAUSE });
    }

    pub(super) fn audited(&mut self, Audit { missing, ready, share, daily }: Audit) {
        for number in missing {
            // It may have reported since the audit looked, and then there is nothing to mend.
            let _ = self.job_event(number, JobEvent::Lost("it vanished from the store".into()));
        }
        let is_spent = daily.is_some_and(|daily| self.take_daily_caps(daily));
        let share = share.unwrap_or(usize::MAX);
        self.give_back_slots(share);
        let mut stored = self.item.jobs().iter().filter(|job| job.parked.is_none()).count();
        for number in ready {
            let Some(job) = self.item.job(number).filter(|job| job.parked.is_some()) else { continue };
            let needs = job.role.needs(&self.item);
            let reason = if is_spent && job.role.grant(&self.item.policy.plan).is_some() {
                Some(daily_wait(self.now))
            } else {
                (stored >= share && job.role.is_check()).then(|| YIELDS.into())
            };
            if reason.is_none() {
                stored += 1;
                self.effect(Effect::Enqueue { number, needs, starts_item: false });
            }
            let now = self.now;
            let Some(job) = self.job_mut(number) else { continue };
            job.parked = reason.map(|reason| Delay { reason, until: now + AUDIT_SOON });
            if job.parked.is_none() {
                job.queued_at = now;
            }
        }
        self.schedule_audit();
    }

    /// Takes on the lane's present daily caps, and says whether those are used up too.
    fn take_daily_caps(&mut self, DailyBudget { tokens, cost_micros, spent }: DailyBudget) -> bool {
        let (before, caps) = (self.item.daily_need(), Allowance::of_caps(tokens, cost_micros));
        if caps != self.item.daily_caps() {
            self.log("resolved", "the lane has other daily caps now", json!({}));
            let budgets = &mut Arc::make_mut(&mut self.item.policy).plan.budgets;
            (budgets.daily_tokens, budgets.daily_cost_micros) = (tokens, cost_micros);
        }
        let paused = self
            .item
            .daily_need()
            .filter(|_| caps.is_some_and(|caps| caps.after(spent).exhausted().is_some()));
        if let Some(need) = before.filter(|need| paused.as_ref() != Some(need)) {
            self.effect(Effect::ResumeQueue(need));
        }
        paused.map(|need| self.effect(Effect::PauseQueue { need, until: self.now + QUEUE_PAUSE })).is_some()
    }

    /// Parks the checks past the item's share: first those that have not started, then the newest.
    fn give_back_slots(&mut self, share: usize) {
        let stored = self.item.jobs().iter().filter(|job| job.parked.is_none() && job.role.is_check());
        let mut checks: Vec<_> = stored.map(|job| (job.grant.is_none(), job.number)).collect();
        checks.sort();
        for (_, number) in checks.into_iter().skip(share) {
            let Some(job) = self.take_job(number) else { continue };
            self.effect(Effect::Withdraw { number, kill: true });
            if job.grant.is_some() {
                let what = job.role.describe(&self.item);
                self.log("postponed", format!("{what} gives its slot to another item"), json!({}));
            }
            self.park(job.role, YIELDS.into(), AUDIT_SOON);
        }
    }
}

const YIELDS: &str = "a slot that no other item needs";

/// What a job waits for while its lane has nothing left to spend.
pub fn daily_wait(now: Time) -> String {
    format!("the lane's daily budget, which is used up until {}", Time::start_of(now.day() + 1))
}
