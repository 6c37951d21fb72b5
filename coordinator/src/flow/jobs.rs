//! Queueing jobs, and what becomes of them whatever their role.

use std::time::Duration;

use serde_json::json;

use super::step::Step;
use super::*;

/// How often to make sure that the store still has an item's jobs.
const AUDIT_RUNNING: Duration = Duration::from_secs(120);
pub(super) const AUDIT_QUEUED: Duration = Duration::from_secs(3600);

impl Step {
    pub(super) fn work(&mut self, stage: Stage, roles: impl IntoIterator<Item = Role>) {
        self.enter(Phase::Working { stage, jobs: Vec::new() });
        self.item.task_at = Some(self.now + AUDIT_QUEUED);
        roles.into_iter().for_each(|role| self.enqueue(role));
    }

    pub(super) fn enqueue(&mut self, role: Role) {
        self.item.ledger.jobs += 1;
        let number = self.item.ledger.jobs;
        self.effect(Effect::Enqueue { number, needs: role.needs(&self.item), starts_item: number == 1 });
        if let Phase::Working { jobs, .. } = &mut self.item.phase {
            jobs.push(Job { number, role, queued_at: self.now, grant: None, usage: Usage::default() });
        }
    }

    pub(super) fn job_event(&mut self, number: u32, event: JobEvent) -> Result<(), Rejected> {
        let Phase::Working { jobs, .. } = &mut self.item.phase else { return Err(Rejected::NoSuchJob) };
        let place = jobs.iter().position(|job| job.number == number).ok_or(Rejected::NoSuchJob)?;
        match event {
            JobEvent::Granted(grant) => {
                jobs[place].grant = Some(grant.clone());
                let role = jobs[place].role;
                self.granted(number, role, &grant);
            }
            JobEvent::Spent(total) => {
                let more = total.minus(jobs[place].usage);
                jobs[place].usage = jobs[place].usage.plus(more);
                self.spend(more);
            }
            JobEvent::Lost(reason) => {
                let job = jobs.remove(place);
                self.effect(Effect::Withdraw { number, kill: true });
                self.lost(job.role, &reason);
            }
            JobEvent::OverDailyCap => {
                let job = jobs.remove(place);
                self.effect(Effect::Withdraw { number, kill: false });
                self.out_of_allowance(job.role);
            }
            JobEvent::Reported(report) => {
                let job = jobs.remove(place);
                self.effect(Effect::Withdraw { number, kill: false });
                self.reported(&job, *report);
            }
        }
        Ok(())
    }

    fn granted(&mut self, number: u32, role: Role, grant: &Granted) {
        self.item.task_at = Some(self.now + AUDIT_RUNNING);
        let mut data = json!({ "job": number, "worker": grant.worker });
        if role == Role::Turn && role.grant(&self.item.basis.plan).is_some() {
            data["prompt"] = prompt::turn(&self.item).into();
        }
        let kind = match role {
            Role::Turn => "turn_start",
            Role::BaseCheck { .. } | Role::Check { .. } | Role::FixTests { .. } => "sensor_run",
            Role::Triage { .. } | Role::Review { .. } => "stage_start",
        };
        self.log(kind, format!("{} started on {}", role.describe(&self.item), grant.worker), data);
    }

    fn spend(&mut self, more: Usage) {
        if !more.is_zero() {
            self.item.ledger.usage = self.item.ledger.usage.plus(more);
            self.effect(Effect::Spend(more));
        }
    }

    pub(super) fn audited(&mut self, missing: &[u32]) {
        let running = self.item.jobs().iter().any(|job| job.grant.is_some());
        self.item.task_at = Some(self.now + if running { AUDIT_RUNNING } else { AUDIT_QUEUED });
        for &number in missing {
            // It may have reported since the audit looked, and then there is nothing to mend.
            let _ = self.job_event(number, JobEvent::Lost("it vanished from the store".into()));
        }
    }

    fn lost(&mut self, role: Role, reason: &str) {
        let what = role.describe(&self.item);
        self.log("job_lost", format!("{what} was lost: {reason}"), json!({ "reason": reason }));
        self.item.run.lost += 1;
        let lost = self.item.run.lost;
        // Checks that ran side by side on one dead worker are one loss, not several.
        let side_by_side = u32::try_from(self.item.jobs().len()).unwrap_or(u32::MAX).saturating_add(1);
        if lost < self.item.basis.plan.attempts.saturating_mul(side_by_side) {
            return self.enqueue(role);
        }
        self.set_outcome(Outcome::Error);
        self.wait(
            Ask::Quarantine,
            format!("{what} was lost {lost} times; the last time, {}", prompt::with_output(reason)),
        );
    }

    fn reported(&mut self, job: &Job, report: Report) {
        self.spend(report.usage.minus(job.usage));
        self.item.ledger.transcripts.extend(report.transcript.clone().map(|blob| (job.number, blob)));
        if report.ran_setup || !report.denied_hosts.is_empty() {
            self.log("setup", "set-up ran", json!({ "denied_hosts": report.denied_hosts }));
        }
        for host in report.denied_hosts.iter().take(10) {
            self.signature(&format!("egress/denied/{host}"));
        }
        let provider = job.role.grant(&self.item.basis.plan).map(|grant| grant.provider);
        match (&report.ending, provider) {
            (Ending::WorkerFault(reason), _) => return self.lost(job.role, reason),
            (Ending::ProviderLimit(_), None) => {
                return self.lost(job.role, "it reported a provider's limit, and had no provider");
            }
            _ => {}
        }
        self.item.run.lost = 0;
        let what = job.role.describe(&self.item);
        if job.role == Role::Turn {
            self.keep_work(job, &report);
        }
        match (&report.ending, provider) {
            (Ending::Misconfigured(reason), _) => self.fail(
                Outcome::OperatorError,
                format!("{what} could not run: {}", prompt::with_output(reason)),
            ),
            (Ending::ProviderLimit(reset), Some(provider)) => {
                self.hold(job.role, Need::Provider(provider), self.now + *reset)
            }
            (Ending::OutOfAllowance, _) => self.out_of_allowance(job.role),
            _ => match job.role {
                Role::Turn => self.turn_ended(&report),
                Role::BaseCheck { check } | Role::Check { check, .. } => self.check_ended(job, check, report),
                Role::FixTests { on, .. } => self.fix_tests_ended(job, on, &report),
                Role::Triage { again } => self.triage_ended(job, again, &report),
                Role::Review { reviewer, again } => self.review_ended(job, reviewer, again, &report),
            },
        }
    }

    fn out_of_allowance(&mut self, role: Role) {
        match (self.item.allowance().exhausted(), self.item.daily_caps()) {
            (None, Some(_)) => {
                self.hold(role, Need::DailyBudget(self.item.lane_key()), Time::start_of(self.now.day() + 1));
            }
            (cap, _) => self.over_budget(cap.unwrap_or("tokens"), ""),
        }
    }

    /// Queues the job again behind a hold. No attempt is spent.
    fn hold(&mut self, role: Role, need: Need, until: Time) {
        self.log(
            "held",
            format!("{need} is used up until {until}"),
            json!({ "need": need, "until": until.to_string() }),
        );
        self.effect(Effect::Hold { need, until });
        self.enqueue(role);
    }
}

impl Report {
    /// What the log keeps of every job.
    pub(super) fn record(&self, job: &Job) -> serde_json::Value {
        let worker = job.grant.as_ref().map(|grant| &grant.worker);
        let mut data =
            json!({ "job": job.number, "worker": worker, "image": self.image, "wall_ms": self.wall_ms });
        if !self.usage.is_zero() {
            data["model"] = json!(self.model);
            data["usage"] = json!(self.usage);
        }
        if !self.versions.is_empty() {
            data["versions"] = json!(self.versions);
        }
        data
    }

    /// Why the job gave no answer, unless it ran to a clean end.
    pub(super) fn trouble(&self) -> Option<String> {
        match &self.ending {
            Ending::Exited(0) => None,
            Ending::Exited(code) => {
                Some(format!("it exited with {code}\n{}", prompt::quote(&prompt::last_lines(&self.tail, 20))))
            }
            Ending::OutOfTime => Some("it ran out of time".into()),
            Ending::OutOfAllowance => Some("it reached a spending cap".into()),
            Ending::Idle => Some("it showed no model traffic, output or file activity for too long".into()),
            Ending::Tampered => Some("it altered the harness".into()),
            Ending::ProviderLimit(_) => Some("it met the provider's usage limit".into()),
            Ending::Failed(why) | Ending::Misconfigured(why) | Ending::WorkerFault(why) => {
                Some(prompt::with_output(why))
            }
        }
        .map(|why| why.trim_end().to_owned())
    }
}
