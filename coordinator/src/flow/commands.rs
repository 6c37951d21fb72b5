//! How items start, and what people can do to them.

use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::policy::Runner;

pub(super) const MAY_BE_PUSHED: &str =
    "its commit may be pushed already, so it takes no guidance; `retry` finishes publishing";

impl Step {
    pub(super) fn submitted(&mut self, resolution: Resolution, start: Start) {
        let request = self.item.request.clone();
        let data = json!({ "repository": request.repository, "lane": request.lane, "by": request.submitted_by,
                           "inline_lanes": request.inline_lanes.is_some() });
        self.log(
            "session_start",
            format!("submitted to lane {} by {}", request.lane, request.submitted_by),
            data,
        );
        self.count(Statistic::Items, 1);
        self.announce_state();
        self.set_policy(resolution.policy);
        Arc::make_mut(&mut self.item.discussion).background = resolution.context.background;
        self.take_backlog(resolution.context.heard);
        match resolution.obstacle {
            Some(Obstacle::Disabled(reason)) => self.end(End::Ignored, reason),
            Some(obstacle) => self.obstructed(obstacle),
            None if start == Start::Paced => self.wait_for_room(NextWork::Start),
            None => self.start(),
        }
    }

    fn set_policy(&mut self, policy: Arc<ResolvedPolicy>) {
        let Lineage { base, parent, target, branch, branch_exists, .. } = &self.item.lineage;
        let harness = policy.harness.as_ref().map(|harness| harness.commit);
        let data = json!({ "policy": policy.commit, "base": base, "harness": harness });
        let start = format!("{} at {}", if *branch_exists { branch } else { target }, parent.short());
        self.log(
            "resolved",
            format!("starts from {start}, with policy from {}", policy.commit.short()),
            data,
        );
        self.item.policy = policy;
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

    /// Nothing has been pushed. A lane that is gone or disabled may be back in a minute, so its items keep all that they have.
    pub(super) fn withdrawn(&mut self, reason: String) {
        self.note_nothing_pushed();
        match &self.item.phase {
            Phase::Publishing(publication) => self.stop(Ask::Publish(publication.clone()), reason),
            _ => self.stop(Ask::Help, reason),
        }
    }

    pub(super) fn resolved(&mut self, Resolution { policy, lineage, obstacle, context }: Resolution) {
        let epoch = self.item.epoch;
        self.hear(context.heard);
        if epoch != self.item.epoch {
            return;
        }
        Arc::make_mut(&mut self.item.discussion).background = context.background;
        let has_run = self.item.ledger.jobs > 0;
        if let Some(obstacle) = obstacle {
            if !has_run {
                self.set_policy(policy);
            }
            return self.obstructed(obstacle);
        }
        // What was made on one branch is no start for another, as when the lane has come to adopt.
        let is_same_work = has_run && self.item.lineage.branch == lineage.branch;
        if !is_same_work {
            (self.item.lineage, self.item.carryover.conversation) = (lineage, None);
        } else if self.item.phase != Phase::Resolving(Restart::KeepWork) {
            self.item.lineage = self.item.restart_from.clone().unwrap_or(lineage);
        }
        let vendor = |policy: &ResolvedPolicy| match &policy.plan.runner {
            Runner::Agent(agent) => Some(agent.vendor),
            Runner::Command(_) => None,
        };
        self.item.carryover.conversation.take_if(|_| vendor(&policy) != vendor(&self.item.policy));
        self.item.results = None;
        self.set_policy(policy);
        self.start();
    }

    /// An outsider's text stays as a writer vouched for it, since whoever retries may not have seen an edit.
    pub(super) fn ticket_read(&mut self, mut ticket: Ticket) {
        let (Phase::Waiting { .. }, ItemKind::Proposal(known)) = (&self.item.phase, self.item.kind.clone())
        else {
            return;
        };
        if ticket.outsider && (&known.title, &known.body) != (&ticket.title, &ticket.body) {
            let why = "the ticket's author has no write access, so its new text is not used; for that, cancel \
                       this item and run the ticket again";
            self.log("ticket_read", why, json!({}));
            ticket = Ticket { labels: ticket.labels, reference: ticket.reference, ..Ticket::clone(&known) };
        }
        if *known != ticket {
            self.item.carryover.ticket_changed |=
                (&known.title, &known.body) != (&ticket.title, &ticket.body);
            self.log("ticket_read", "the ticket has changed", json!({ "labels": ticket.labels }));
            self.item.kind = ItemKind::Proposal(Arc::new(ticket));
        }
    }

    pub(super) fn start_on_ticket(&mut self) {
        let without_criteria = self.item.kind.ticket().filter(|ticket| ticket.criteria.is_empty());
        if let Some(ticket) = without_criteria.filter(|_| self.item.policy.plan.require_criteria) {
            let fix = match ticket.reference.as_ref().filter(|_| !ticket.outsider) {
                Some(_) => "add a checklist to the ticket, and retry",
                None => "add a checklist to the ticket, cancel this item and submit it again",
            };
            self.stop(Ask::Help, format!("the lane requires acceptance criteria; {fix}"));
        } else if self.needs_triage() {
            self.work([JobRole::Triage { again: false }]);
        } else {
            self.work([JobRole::Turn]);
        }
    }

    pub(super) fn command(&mut self, by: &str, command: Command) -> Result<(), Rejected> {
        let state = self.item.state();
        match (command, self.item.phase.clone()) {
            (Command::Cancel, Phase::Finished { end: End::Closed, .. }) => {}
            (_, Phase::Finished { .. }) => {
                return Err(Rejected::NotNow(format!(
                    "the item is finished ({state}); submit its ticket again"
                )));
            }
            (Command::Cancel, phase) => {
                self.set_outcome(Outcome::Aborted);
                let is_pushing = matches!(phase, Phase::Publishing(Publication { push: Some(_), .. }));
                let late =
                    if is_pushing { ", after its push had begun; the branch may still appear" } else { "" };
                self.end(End::Closed, format!("cancelled by {by}{late}"));
                self.close_own_pull(by);
            }
            (
                Command::Resume { guidance },
                Phase::Waiting { ask: Ask::Publish(Publication { push: Some(_), .. }), .. },
            ) if !guidance.is_empty() => {
                return Err(Rejected::NotNow(MAY_BE_PUSHED.into()));
            }
            (command, Phase::Waiting { ask: Ask::Publish(publication), .. }) if command.only_repeats() => {
                self.log("retried", format!("publishing is retried by {by}"), json!({ "by": by }));
                self.enter(Phase::Publishing(publication));
            }
            (Command::Retry, Phase::Waiting { .. }) => {
                self.log("retried", format!("retried by {by}"), json!({ "by": by }));
                self.restart_with_new_budgets(Restart::Afresh, String::new());
            }
            (Command::Resume { guidance }, Phase::Waiting { .. }) => self.resume(by, &guidance),
            (Command::Tell { text }, _) => self.tell(by, text)?,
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

    /// The agent is told why it stopped, the evidence of that, and the guidance.
    pub(super) fn resume(&mut self, by: &str, guidance: &str) {
        self.log("session_resumed", format!("resumed by {by}"), json!({ "by": by, "guidance": guidance }));
        let has_evidence = matches!(self.item.phase, Phase::Waiting { ask: Ask::OpenPull, .. });
        let evidence = if has_evidence { self.item.run.feedback.as_str() } else { "" };
        self.restart_with_new_budgets(
            Restart::KeepWork,
            prompt::guidance(self.item.reason(), evidence, guidance),
        );
    }

    fn restart_with_new_budgets(&mut self, restart: Restart, feedback: String) {
        self.new_run(restart, feedback);
        self.renew_budgets();
        self.wait_for_room(NextWork::Resolve(restart));
    }

    pub(super) fn renew_budgets(&mut self) {
        let ledger = &mut self.item.ledger;
        ledger.written_off = ledger.usage;
        ledger.restarted_at = Some(self.now);
        ledger.reactions.clear();
        ledger.merges = 0;
        self.item.outcome = None;
    }

    fn approved(&mut self, by: &str, what: Approvable) {
        let tree = self.item.lineage.tree;
        self.log("approved", format!("approved by {by}"), json!({ "by": by, "what": what, "tree": tree }));
        if let Some(results) = self.results_mut() {
            // Whoever approves has the diff in front of them, which is all that an outsider's ticket asks.
            results.approved.extend([what, Approvable::OutsiderTicket]);
            results.other_holds.extend(match what {
                Approvable::ChangedTests => Some(format!("{}; {by} approved that", checks::CHANGED_TESTS)),
                Approvable::FailedReview => Some(format!("it failed review; {by} approved it")),
                Approvable::OutsiderTicket | Approvable::DroppedContent => None,
            });
        }
        match what {
            Approvable::ChangedTests => self.follow_up(NextWork::Checks),
            Approvable::FailedReview => self.converged(),
            Approvable::OutsiderTicket | Approvable::DroppedContent => self.propose(),
        }
    }
}
