//! How items start, and what people can do to them.

use serde_json::json;

use super::step::Step;
use super::*;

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
        if self.adopt_basis(&resolution) {
            if paced { self.queue_for_room(false) } else { self.start() }
        }
    }

    /// Takes on the rules, and says whether work can start under them.
    fn adopt_basis(&mut self, resolution: &Resolution) -> bool {
        let Resolution { basis, obstacle, .. } = resolution;
        self.item.basis = basis.clone();
        let harness = basis.harness.as_ref().map(|harness| harness.commit);
        let data = json!({ "policy": basis.policy, "base": self.item.lineage.base, "harness": harness });
        self.log("resolved", format!("policy from {}", basis.policy.short()), data);
        match obstacle.clone() {
            Some(Obstacle::Ineligible(reason)) => self.end(End::Ignored, reason),
            Some(Obstacle::Misconfigured(reason)) => {
                self.signature("outcome/operator_error");
                self.escalate(Outcome::OperatorError, reason);
            }
            None => return true,
        }
        false
    }

    fn queue_for_room(&mut self, keep_work: bool) {
        self.item.ledger.paced = true;
        self.enter(Phase::Paced { blocked: None, keep_work });
    }

    pub(super) fn blocked(&mut self, reason: String) {
        let Phase::Paced { blocked, .. } = &mut self.item.phase else { return };
        if blocked.replace(reason.clone()).as_ref() != Some(&reason) {
            self.log("paced", format!("waiting for {reason}"), json!({}));
        }
        // Room wakes it. The timer is for a wake-up that a failover lost.
        self.item.task_at = Some(self.now + jobs::AUDIT_QUEUED);
    }

    pub(super) fn admitted(&mut self) {
        match self.item.phase {
            Phase::Paced { blocked: None, .. } if self.item.epoch == 1 => self.start(),
            Phase::Paced { keep_work, .. } => self.enter(Phase::Resolving { keep_work }),
            _ => {}
        }
    }

    pub(super) fn resolved(&mut self, resolution: Resolution) {
        if self.item.phase != (Phase::Resolving { keep_work: true }) {
            self.item.lineage = self.item.restart_from.clone().unwrap_or_else(|| resolution.lineage.clone());
        }
        self.item.judged = None;
        if self.adopt_basis(&resolution) {
            self.start();
        }
    }

    fn start(&mut self) {
        let (plan, ticket) = (&self.item.basis.plan, &self.item.request.ticket);
        if let Purpose::Land(cars) = &self.item.request.clone().purpose {
            self.depart(cars);
        } else if plan.require_criteria && ticket.criteria.is_empty() {
            let fix = "add a checklist to the ticket, cancel this item and submit it again";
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
                self.end(End::Closed, format!("cancelled by {by}"));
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
        self.queue_for_room(keep_work);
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
                Approvable::OutsiderTicket => None,
            });
        }
        match what {
            Approvable::ChangedTests => self.run_checks(),
            Approvable::FailedReview => self.converged(),
            Approvable::OutsiderTicket => self.propose(),
        }
    }
}
