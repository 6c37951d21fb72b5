//! From a change that passes to a pushed commit, past whatever others push meanwhile.

use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::gate::{Decision, Rules, Verdict};
use crate::ids::ObjectId;
use crate::ticket::TicketRef;

/// What the policy of the moment means for a change that is about to be pushed.
#[derive(Debug, PartialEq)]
pub enum PolicyChange {
    None,
    /// The lane no longer wants the change.
    Withdraw(String),
    Misconfigured(String),
    GateAgain(Rules),
}

pub fn policy_change(gated_under: &Rules, current: &Rules, obstacle: Option<Obstacle>) -> PolicyChange {
    match obstacle {
        Some(Obstacle::Ineligible(why) | Obstacle::Disabled(why)) => PolicyChange::Withdraw(why),
        Some(Obstacle::Misconfigured(why)) => PolicyChange::Misconfigured(why),
        None if current == gated_under => PolicyChange::None,
        None => PolicyChange::GateAgain(current.clone()),
    }
}

impl Step {
    pub(super) fn propose(&mut self) {
        if self.tell_urgent_news() {
            return;
        }
        let item = &self.item;
        let results = item.results.as_deref().filter(|results| results.tree == item.lineage.tree);
        let Some(verdict) = results.and_then(TreeResults::passing_verdict) else {
            return self.enter(Phase::Gating);
        };
        let approved = |what| results.is_some_and(|results| results.approved.contains(&what));
        if !item.lineage.from_dropped.is_empty() && !approved(Approvable::DroppedContent) {
            let (target, files) = (&item.lineage.target, prompt::bullets(&item.lineage.from_dropped));
            let reason =
                format!("the change may bring back what was force-pushed off {target}, from:\n{files}");
            return self.stop(Ask::Approval(Approvable::DroppedContent), reason);
        }
        if item.kind.is_from_outsider()
            && item.lineage.fork.is_none()
            && !approved(Approvable::OutsiderTicket)
        {
            let reason = "the ticket's author has no write access, and a push would start CI on unread code";
            return self.stop(Ask::Approval(Approvable::OutsiderTicket), reason.into());
        }
        let message = proposal::commit_message(item);
        self.enter(Phase::Publishing(Publication { verdict, message, time: self.now, push: None }));
    }

    /// A person's cancel comes either before this, and nothing is pushed, or after the push has begun.
    pub(super) fn pushing(&mut self, epoch: u32, push: Push) -> Result<(), Rejected> {
        match &mut self.item.phase {
            Phase::Publishing(publication) if epoch == self.item.epoch => {
                let is_repeat = publication.push == Some(Push::Done);
                publication.push = publication.push.max(Some(push));
                // The earlier attempt may have opened the pull request, whose comments have found no item since.
                if is_repeat {
                    self.nudge();
                }
            }
            _ => return Err(Rejected::NotNow("the item is no longer being published".into())),
        }
        Ok(())
    }

    pub(super) fn note_nothing_pushed(&mut self) {
        if let Phase::Publishing(publication) = &mut self.item.phase {
            publication.push = None;
        }
    }

    pub(super) fn retargeted(&mut self, target: String) {
        let before = &self.item.lineage.target;
        self.log(
            "retargeted",
            format!("{target} has taken the place of {before}"),
            json!({ "target": target }),
        );
        for lineage in self.item.restart_from.iter_mut().chain([&mut self.item.lineage]) {
            lineage.target.clone_from(&target);
        }
        self.item.task_at = Some(self.now);
    }

    /// Publishing would bring back commits that someone took away, and that no gate has judged.
    pub(super) fn base_dropped(&mut self) {
        self.merge(
            MergeFrom::BranchAndTarget,
            format!("{} no longer holds the commit that the change stands on", self.item.lineage.target),
        );
    }

    pub(super) fn rules_changed(&mut self, rules: Rules, verdict: Verdict) {
        let refusals = verdict.reasons(Decision::Refused);
        let data =
            json!({ "tree": self.item.lineage.tree, "decision": verdict.decision, "paths": verdict.paths });
        self.log("gate", format!("gate, under rules that changed meanwhile: {}", verdict.decision), data);
        Arc::make_mut(&mut self.item.policy).plan.rules = rules;
        self.note_nothing_pushed();
        if let Some(results) = self.results_mut() {
            results.verdict = Some(verdict);
        }
        if !refusals.is_empty() {
            let list = prompt::bullets(&refusals);
            self.escalate(
                Outcome::Error,
                format!("the gate refused the change under today's rules:\n{list}"),
            );
        }
    }

    pub(super) fn record_proposal(&mut self, proposal: Proposal) {
        let branch = self.item.lineage.branch.clone();
        let url = proposal.pull.as_ref().map(|pull| pull.url.as_str());
        let message = format!(
            "pushed {} to {branch}{}",
            proposal.commit.short(),
            url.map(|url| format!(": {url}")).unwrap_or_default()
        );
        let data = json!({ "branch": branch, "commit": proposal.commit, "tree": self.item.lineage.tree, "pull_request": url });
        self.log("published", message, data);
        if self.item.proposal.is_none() {
            self.count(Statistic::Proposed, 1);
            self.count(Statistic::MsToProposal, self.now.since(self.item.created_at).as_millis() as u64);
        }
        self.item.proposal = Some(proposal);
    }

    pub(super) fn published(&mut self, proposal: Proposal) {
        let (commit, pull) = (proposal.commit, proposal.pull.clone());
        let opened_as_draft =
            self.item.proposal.is_none() && self.item.policy.plan.draft && !self.item.adopts();
        self.record_proposal(proposal);
        // Someone else's later edit of a held file would take it out of what the gate sees.
        self.item.ledger.holds = self.item.lasting_holds();
        let lineage = &mut self.item.lineage;
        *lineage =
            Lineage { parent: commit, merged: None, replaces: None, branch_exists: true, ..lineage.clone() };
        lineage.from_dropped.clear();
        let Some(pull) = pull else {
            return self
                .end(End::Pushed, format!("the branch {} is ready for review", self.item.lineage.branch));
        };
        self.item.restart_from = Some(lineage.clone());
        if self.item.ledger.summary.is_empty() {
            self.item.ledger.summary = proposal::reply(&self.item);
        }
        self.item.carryover.reply.clear();
        self.item.carryover.subject.clear();
        self.item.carryover.following = None;
        self.post_replies();
        self.new_run(Restart::KeepWork, String::new());
        self.effect(Effect::Alias(ticket_key(&self.item.request.repository, &TicketRef::Pull(pull.number))));
        self.release_running_slot();
        self.follow(Following { was_draft: opened_as_draft, ..Following::new(commit, self.now) });
        // It came too late for this push.
        if self.item.discussion.has_urgent_news() && self.takes_feedback() {
            self.take_up_guidance();
        }
    }

    pub(super) fn branch_moved(&mut self, head: Option<ObjectId>) {
        self.note_nothing_pushed();
        let branch = self.item.lineage.branch.clone();
        let suffix = format!("-{}", self.item.id.short());
        match (self.item.lineage.branch_exists, head) {
            (false, _) if !branch.contains(&suffix) => {
                self.log("renamed", format!("the branch {branch} is someone else's"), json!({}));
                self.item.lineage.branch.push_str(&suffix);
            }
            // After a restore from a backup, the item knows nothing of its own later push.
            (false, _) if branch.ends_with(&suffix) => {
                self.log("renamed", format!("the branch {branch} exists already"), json!({}));
                self.item.lineage.branch.push_str("-2");
            }
            (true, Some(head)) => {
                self.merge(MergeFrom::Branch, format!("someone pushed {} to {branch}", head.short()))
            }
            _ => self.escalate(Outcome::Error, format!("the branch {branch} was deleted or taken over")),
        }
    }

    pub(super) fn merge(&mut self, from: MergeFrom, why: String) {
        self.item.ledger.merges += 1;
        let merges = self.item.ledger.merges;
        if merges > self.item.policy.plan.attempts {
            return self.stop(Ask::Help, format!("{why}, and that has now happened {merges} times"));
        }
        self.log("merging", why, json!({}));
        self.new_run(Restart::KeepWork, String::new());
        self.follow_up(NextWork::Merge(from));
    }

    pub(super) fn merged(&mut self, lineage: Lineage, conflicts: Vec<Conflict>) {
        for Conflict { path, .. } in conflicts.iter().filter(|conflict| !conflict.is_marked) {
            self.hold_proposal(format!(
                "{path} conflicted with newer commits, whose edit, rename or deletion may be lost"
            ));
        }
        let conflicts: Vec<_> = conflicts.into_iter().map(|conflict| conflict.path).collect();
        self.item.ledger.shares_branch |= lineage.branch_head() != self.item.lineage.branch_head();
        self.item.lineage = lineage;
        self.item.results = None;
        self.item.run.at_base.clear();
        self.item.run.base_breakdowns.clear();
        let feedback = std::mem::take(&mut self.item.run.feedback);
        self.item.carryover.conflicts.extend(conflicts.iter().cloned());
        if !conflicts.is_empty() {
            let why =
                format!("the change conflicts with what was pushed meanwhile, in {}", conflicts.join(", "));
            self.send_back(format!("{}\n{feedback}", prompt::conflicts(&conflicts)), why);
        } else if feedback.is_empty() {
            self.enter(Phase::Gating);
        } else {
            self.next_turn(feedback);
        }
    }
}
