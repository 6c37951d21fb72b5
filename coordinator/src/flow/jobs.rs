//! Queueing jobs, and what becomes of them whatever their role.

use std::time::Duration;

use serde_json::json;

use super::*;

enum Withdrawal {
    Ended,
    /// Its worker may still be running it.
    Kill,
}

impl Step {
    pub(super) fn work(&mut self, roles: impl IntoIterator<Item = JobRole>) {
        self.enter(Phase::Working { jobs: Vec::new() });
        roles.into_iter().for_each(|role| self.enqueue(role));
        self.schedule_audit();
    }

    pub(super) fn enqueue(&mut self, role: JobRole) {
        let number = self.add_job(role, None);
        self.effect(Effect::Enqueue { number, needs: role.needs(&self.item), starts_item: number == 1 });
    }

    pub(super) fn add_job(&mut self, role: JobRole, parked: Option<Delay>) -> u32 {
        self.item.ledger.jobs += 1;
        let (number, usage) = (self.item.ledger.jobs, Usage::default());
        if let Phase::Working { jobs } = &mut self.item.phase {
            jobs.push(Job {
                number,
                role,
                queued_at: self.now,
                grant: None,
                usage,
                in_flight: usage,
                parked,
                unstored: None,
            });
        }
        number
    }

    pub(super) fn job_mut(&mut self, number: u32) -> Option<&mut Job> {
        let Phase::Working { jobs } = &mut self.item.phase else { return None };
        jobs.iter_mut().find(|job| job.number == number)
    }

    pub(super) fn take_job(&mut self, number: u32) -> Option<Job> {
        let Phase::Working { jobs } = &mut self.item.phase else { return None };
        jobs.extract_if(.., |job| job.number == number).next()
    }

    pub(super) fn job_event(&mut self, number: u32, event: JobEvent) -> Result<(), Rejected> {
        let (now, remarks) = (self.now, self.item.discussion.remarks.len());
        let job = self.job_mut(number).filter(|job| job.parked.is_none()).ok_or(Rejected::NoSuchJob)?;
        let role = job.role;
        match event {
            JobEvent::Granted(grant) => {
                job.grant = Some(Granted { remarks, ..grant.clone() });
                self.granted(number, role, &grant);
            }
            JobEvent::Spent(total) => {
                let more = total.minus(job.usage);
                (job.usage, job.in_flight) = (job.usage.plus(more), Usage::default());
                self.spend(more);
                return Ok(());
            }
            JobEvent::InFlight(estimate) => {
                job.in_flight = estimate;
                return Ok(());
            }
            JobEvent::Unstored { reason, patience } => {
                let earlier = job.unstored.take();
                let until = earlier.as_ref().map_or(now + patience, |delay| delay.until);
                job.unstored = Some(Delay { reason: reason.clone(), until });
                let why = format!("the result of {} cannot be stored: {reason}", role.describe(&self.item));
                if now >= until {
                    self.escalate(Outcome::Error, why);
                } else if earlier.is_none() {
                    self.log("postponed", format!("will try again: {why}"), json!({ "reason": why }));
                }
            }
            JobEvent::Lost(reason) => {
                self.withdraw(number, Withdrawal::Kill);
                self.lost(role, &reason);
            }
            JobEvent::Deferred(reason) => {
                self.withdraw(number, Withdrawal::Kill);
                self.wait_out(role, &reason, Duration::ZERO);
            }
            JobEvent::OverDailyCap => {
                self.withdraw(number, Withdrawal::Ended);
                self.out_of_allowance(role);
            }
            JobEvent::Reported(report) => {
                let job = job.clone();
                self.withdraw(number, Withdrawal::Ended);
                self.reported(&job, *report);
            }
        }
        self.schedule_audit();
        Ok(())
    }

    fn withdraw(&mut self, number: u32, how: Withdrawal) {
        let kill = matches!(how, Withdrawal::Kill);
        if let Some(job) = self.take_job(number).filter(|_| kill) {
            self.spend(job.in_flight);
        }
        self.effect(Effect::Withdraw { number, kill });
    }

    fn granted(&mut self, number: u32, role: JobRole, grant: &Granted) {
        let mut data = json!({ "job": number, "worker": grant.worker });
        if role == JobRole::Turn && role.grant(&self.item.policy.plan).is_some() {
            data["prompt"] = prompt::turn(&self.item).into();
        }
        let turns = self.item.ledger.turns;
        let (turn, kind) = match role {
            JobRole::Turn => (turns + 1, "turn_start"),
            JobRole::BaseCheck { .. } | JobRole::Check { .. } | JobRole::FixTests { .. } => {
                (turns, "sensor_run")
            }
            JobRole::Triage { .. } | JobRole::Review { .. } => (turns, "stage_start"),
        };
        self.log_in_turn(
            turn,
            kind,
            format!("{} started on {}", role.describe(&self.item), grant.worker),
            data,
        );
    }

    pub(super) fn spend(&mut self, more: Usage) {
        if !more.is_zero() {
            self.item.ledger.usage = self.item.ledger.usage.plus(more);
            self.effect(Effect::Spend(more));
        }
    }

    fn lost(&mut self, role: JobRole, reason: &str) {
        let what = role.describe(&self.item);
        self.log("job_lost", format!("{what} was lost: {reason}"), json!({ "reason": reason }));
        self.item.run.lost += 1;
        let lost = self.item.run.lost;
        // Checks that ran side by side on one dead worker are one loss, not several.
        let side_by_side = u32::try_from(self.item.jobs().len()).unwrap_or(u32::MAX).saturating_add(1);
        if lost < self.item.policy.plan.attempts.saturating_mul(side_by_side) {
            return self.enqueue(role);
        }
        self.set_outcome(Outcome::Error);
        self.stop(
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
        for host in report.denied_hosts.iter().take(follow::MAX_SIGNATURES) {
            self.signature(&format!("egress/denied/{host}"));
        }
        match &report.end {
            JobEnd::WorkerFault(reason) => return self.lost(job.role, reason),
            JobEnd::Unavailable(reason) => return self.wait_out(job.role, reason, Duration::ZERO),
            JobEnd::Refused(_) if job.role.grant(&self.item.policy.plan).is_none() => {
                return self.lost(job.role, "it reported a provider's limit, and had no provider");
            }
            _ => {}
        }
        let run = &mut self.item.run;
        run.lost = 0;
        if !report.got_no_answer() {
            (run.outage, run.limited_since) = (None, None);
        }
        for (name, pin) in &report.pins {
            run.pins.entry(name.clone()).or_insert_with(|| pin.clone());
        }
        let what = job.role.describe(&self.item);
        if job.role == JobRole::Turn {
            self.keep_work(job, &report);
        }
        match &report.end {
            JobEnd::Misconfigured(reason) => self.fail(
                Outcome::OperatorError,
                format!("{what} could not run: {}", prompt::with_output(reason)),
            ),
            JobEnd::Refused(refusal) => self.refused_by_provider(job.role, refusal),
            JobEnd::OutOfAllowance => self.out_of_allowance(job.role),
            _ => match job.role {
                JobRole::Turn => self.turn_ended(&report),
                JobRole::BaseCheck { check } | JobRole::Check { check, .. } => {
                    self.check_ended(job, check, report)
                }
                JobRole::FixTests { on, .. } => self.fix_tests_ended(job, on, &report),
                JobRole::Triage { again } => self.triage_ended(job, again, &report),
                JobRole::Review { reviewer, again } => self.review_ended(job, reviewer, again, &report),
            },
        }
    }

    fn out_of_allowance(&mut self, role: JobRole) {
        match (self.item.allowance().exhausted(), self.item.daily_need()) {
            (None, Some(need)) => self.over_daily_cap(role, need),
            (cap, _) => self.over_budget(cap.unwrap_or("tokens"), ""),
        }
    }
}
