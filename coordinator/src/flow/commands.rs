//! How items start, and what people can do to them.

use std::sync::Arc;

use serde_json::json;

use super::step::Step;
use super::*;
use crate::policy::Runner;

impl Step {
    pub(super) fn submitted(&mut self, resolution: Resolution, paced: bool) {
        let request = self.item.request.clone();
        let data = json!({ "repository": request.repository, "lane": request.lane, "by": request.submitted_by,
                           "inline_lanes": request.inline_lanes.is_some() });
        self.log(
            "session_start",
            format!("submitted to lane {} by {}", request.lane, request.submitted_by),
            data,
        );
        self.count("items", 1);
        self.announce_state();
        self.adopt_basis(resolution.basis);
        match resolution.obstacle {
            Some(Obstacle::Disabled(reason)) => self.end(End::Ignored, reason),
            Some(obstacle) => self.obstructed(obstacle),
            None if paced => self.queue_for_room(false, None),
            None => self.start(),
        }
    }

    fn adopt_basis(&mut self, basis: Arc<Basis>) {
        let Lineage { base, parent, target, branch, branch_exists, .. } = &self.item.lineage;
        let harness = basis.harness.as_ref().map(|harness| harness.commit);
        let data = json!({ "policy": basis.policy, "base": base, "harness": harness });
        let start = format!("{} at {}", if *branch_exists { branch } else { target }, parent.short());
        self.log("resolved", format!("starts from {start}, with policy from {}", basis.policy.short()), data);
        self.item.basis = basis;
    }

    fn obstructed(&mut self, obstacle: Obstacle) {
        match obstacle {
            Obstacle::Ineligible(reason) if !self.item.has_change() => self.end(End::Ignored, reason),
            Obstacle::Ineligible(reason) | Obstacle::Disabled(reason) => self.withdrawn(reason),
            Obstacle::Misconfigured(reason) => {
                self.signature("outcome/operator_error");
                self.escalate(Outcome::OperatorError, reason);
            }
        }
    }

    /// A lane that is gone or disabled may be back in a minute, so its items keep all that they have.
    pub(super) fn withdrawn(&mut self, reason: String) {
        match self.item.phase {
            Phase::Publishing { .. } => self.publishing_failed(reason),
            _ => self.wait(Ask::Help, reason),
        }
    }

    fn queue_for_room(&mut self, keep_work: bool, then: Option<FollowUp>) {
        self.item.ledger.paced = true;
        self.enter(Phase::Paced { blocked: None, keep_work, then });
    }

    /// Work that may lead to a turn counts against the lane's `concurrency`, and waits while that is paused.
    pub(super) fn follow_up(&mut self, work: FollowUp) {
        if self.item.ledger.paced || self.item.pull().is_some() {
            self.queue_for_room(true, Some(work));
        } else {
            self.take_up(work);
        }
    }

    fn take_up(&mut self, work: FollowUp) {
        match work {
            FollowUp::Merge { base } => self.enter(Phase::Merging { base }),
            FollowUp::Checks => self.run_checks(),
        }
    }

    pub(super) fn blocked(&mut self, reason: String) {
        let Phase::Paced { blocked, .. } = &mut self.item.phase else { return };
        if blocked.replace(reason.clone()).as_ref() != Some(&reason) {
            self.log("paced", format!("waiting for {reason}"), json!({}));
        }
        // Room wakes it. The timer is for a wake-up that a failover lost.
        self.item.task_at = Some(self.now + parking::AUDIT_QUEUED);
    }

    pub(super) fn admitted(&mut self) {
        match self.item.phase {
            Phase::Paced { then: Some(work), .. } => self.take_up(work),
            Phase::Paced { blocked: None, .. } if self.item.epoch == 1 => self.start(),
            Phase::Paced { keep_work, .. } => self.enter(Phase::Resolving { keep_work }),
            _ => {}
        }
    }

    pub(super) fn resolved(&mut self, Resolution { basis, lineage, obstacle }: Resolution) {
        let has_run = self.item.ledger.jobs > 0;
        if let Some(obstacle) = obstacle {
            if !has_run {
                self.adopt_basis(basis);
            }
            return self.obstructed(obstacle);
        }
        // What was made on one branch is no start for another, as when the lane has come to adopt.
        let is_same_work = has_run && self.item.lineage.branch == lineage.branch;
        if !is_same_work {
            (self.item.lineage, self.item.run.conversation) = (lineage, None);
        } else if self.item.phase != (Phase::Resolving { keep_work: true }) {
            self.item.lineage = self.item.restart_from.clone().unwrap_or(lineage);
        }
        let vendor = |basis: &Basis| match &basis.plan.runner {
            Runner::Agent(agent) => Some(agent.vendor),
            Runner::Command(_) => None,
        };
        self.item.run.conversation.take_if(|_| vendor(&basis) != vendor(&self.item.basis));
        self.item.judged = None;
        self.adopt_basis(basis);
        self.start();
    }

    /// An outsider's text stays as a writer vouched for it, since whoever retries may not have seen an edit.
    pub(super) fn ticket_read(&mut self, mut ticket: Ticket) {
        if !matches!(self.item.phase, Phase::Waiting { .. }) {
            return;
        }
        let known = &self.item.request.clone().ticket;
        if ticket.outsider && (&known.title, &known.body) != (&ticket.title, &ticket.body) {
            let why = "the ticket's author has no write access, so its new text is not used; for that, cancel \
                       this item and run the ticket again";
            self.log("ticket_read", why, json!({}));
            ticket = Ticket { labels: ticket.labels, ..known.clone() };
        }
        if *known != ticket {
            self.item.run.ticket_changed |= (&known.title, &known.body) != (&ticket.title, &ticket.body);
            self.log("ticket_read", "the ticket has changed", json!({ "labels": ticket.labels }));
            Arc::make_mut(&mut self.item.request).ticket = ticket;
        }
    }

    fn start(&mut self) {
        let (plan, ticket) = (&self.item.basis.plan, &self.item.request.ticket);
        if let Purpose::Land(cars) = &self.item.request.clone().purpose {
            self.depart(cars);
        } else if plan.require_criteria && ticket.criteria.is_empty() {
            let fix = match ticket.number.filter(|_| !ticket.outsider) {
                Some(_) => "add a checklist to the ticket, and retry",
                None => "add a checklist to the ticket, cancel this item and submit it again",
            };
            self.wait(Ask::Help, format!("the lane requires acceptance criteria; {fix}"));
        } else if self.needs_triage() {
            self.work(Stage::Triage, [Role::Triage { again: false }]);
        } else {
            self.work(Stage::Turn, [Role::Turn]);
        }
    }

    pub(super) fn command(&mut self, by: &str, command: Command) -> Result<(), Rejected> {
        let state = self.item.state().name();
        match (command, self.item.phase.clone()) {
            (Command::Cancel, Phase::Finished { end: End::Closed, .. }) => {}
            (_, Phase::Finished { .. }) => {
                return Err(Rejected::NotNow(format!(
                    "the item is finished ({state}); submit its ticket again"
                )));
            }
            (Command::Cancel, _) => {
                self.set_outcome(Outcome::Aborted);
                let is_pushing =
                    matches!(self.item.phase, Phase::Publishing { .. }) && self.item.push.is_some();
                let late =
                    if is_pushing { ", after its push had begun; the branch may still appear" } else { "" };
                self.end(End::Closed, format!("cancelled by {by}{late}"));
            }
            (
                Command::Resume { guidance },
                Phase::Waiting { ask: Ask::Publish { rejected: false, .. }, .. },
            ) if !guidance.is_empty() => {
                let why =
                    "its commit may be pushed already, so it takes no guidance; `retry` finishes publishing";
                return Err(Rejected::NotNow(why.into()));
            }
            (command, Phase::Waiting { ask: Ask::Publish { message, time, .. }, .. })
                if command.only_repeats() =>
            {
                self.log("retried", format!("publishing is retried by {by}"), json!({ "by": by }));
                self.enter(Phase::Publishing { message, time });
            }
            (Command::Retry, Phase::Waiting { .. }) => {
                self.log("retried", format!("retried by {by}"), json!({ "by": by }));
                self.item.run = Run::default();
                self.renew_budgets(false);
            }
            (Command::Resume { guidance }, Phase::Waiting { reason, .. }) => {
                self.log(
                    "session_resumed",
                    format!("resumed by {by}"),
                    json!({ "by": by, "guidance": guidance }),
                );
                self.new_run_with(prompt::guidance(&reason, &guidance));
                self.renew_budgets(true);
            }
            (Command::Approve { tree }, _) if !self.item.lineage.tree.to_string().starts_with(&tree) => {
                return Err(Rejected::NotNow(
                    "the change is no longer the one that you name; read it again".into(),
                ));
            }
            (Command::Approve { .. }, Phase::Waiting { ask: Ask::Approval(what), .. }) => {
                self.approved(by, what)
            }
            (Command::Approve { .. }, _) => {
                return Err(Rejected::NotNow(format!("the item is {state}, and asks for no approval")));
            }
            (Command::Retry | Command::Resume { .. }, _) => {
                return Err(Rejected::NotNow(format!(
                    "the item is {state}; only one that waits for a person restarts"
                )));
            }
        }
        Ok(())
    }

    fn renew_budgets(&mut self, keep_work: bool) {
        let ledger = &mut self.item.ledger;
        ledger.written_off = ledger.usage;
        ledger.reactions.clear();
        ledger.merges = 0;
        self.item.outcome = None;

        self.queue_for_room(keep_work, None);
    }

    fn approved(&mut self, by: &str, what: Approvable) {
        let tree = self.item.lineage.tree;
        self.log("approved", format!("approved by {by}"), json!({ "by": by, "what": what, "tree": tree }));
        if let Some(judged) = &mut self.item.judged {
            // Whoever approves has the diff in front of them, which is all that an outsider's ticket asks.
            judged.approved.extend([what, Approvable::OutsiderTicket]);
            judged.other_holds.extend(match what {
                Approvable::ChangedTests => Some(format!("{}; {by} approved that", checks::CHANGED_TESTS)),
                Approvable::FailedReview => Some(format!("it failed review; {by} approved it")),
                Approvable::OutsiderTicket | Approvable::DroppedContent => None,
            });
        }
        match what {
            Approvable::ChangedTests => self.follow_up(FollowUp::Checks),
            Approvable::FailedReview => self.converged(),
            Approvable::OutsiderTicket | Approvable::DroppedContent => self.propose(),
        }
    }
}
