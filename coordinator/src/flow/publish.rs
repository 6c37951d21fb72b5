//! From a change that passes to a pushed commit, past whatever others push meanwhile.

use std::sync::Arc;

use serde_json::json;

use super::step::Step;
use super::*;
use crate::gate::{Decision, Rules, Verdict};
use crate::ids::ObjectId;

impl Step {
    pub(super) fn propose(&mut self) {
        let item = &self.item;
        let approved = |what| item.judged.as_ref().is_some_and(|judged| judged.approved.contains(&what));
        if !item.lineage.from_dropped.is_empty() && !approved(Approvable::DroppedContent) {
            let (target, files) = (&item.lineage.target, prompt::bullets(&item.lineage.from_dropped));
            let reason =
                format!("the change may bring back what was force-pushed off {target}, from:\n{files}");
            return self.wait(Ask::Approval(Approvable::DroppedContent), reason);
        }
        if item.request.ticket.outsider
            && item.lineage.fork.is_none()
            && !approved(Approvable::OutsiderTicket)
        {
            let reason = "the ticket's author has no write access, and a push would start CI on unread code";
            return self.wait(Ask::Approval(Approvable::OutsiderTicket), reason.into());
        }
        self.enter(Phase::Publishing { message: proposal::commit_message(item), time: self.now });
    }

    /// A person's cancel comes either before this, and nothing is pushed, or after the push has begun.
    pub(super) fn pushing(&mut self, epoch: u32, push: Push) -> Result<(), Rejected> {
        if epoch != self.item.epoch || !matches!(self.item.phase, Phase::Publishing { .. }) {
            return Err(Rejected::NotNow("the item is no longer being published".into()));
        }
        self.item.push = self.item.push.max(Some(push));
        Ok(())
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
            true,
            format!("{} no longer holds the commit that the change stands on", self.item.lineage.target),
        );
    }

    pub(super) fn rules_changed(&mut self, rules: Rules, verdict: Verdict) {
        let refusals = verdict.reasons(Decision::Refused);
        let data =
            json!({ "tree": self.item.lineage.tree, "decision": verdict.decision, "paths": verdict.paths });
        self.log("gate", format!("gate, under rules that changed meanwhile: {}", verdict.decision), data);
        Arc::make_mut(&mut self.item.basis).plan.rules = rules;
        if let Some(judged) = &mut self.item.judged {
            judged.verdict = verdict;
        }
        if !refusals.is_empty() {
            let list = prompt::bullets(&refusals);
            self.escalate(
                Outcome::Error,
                format!("the gate refused the change under today's rules:\n{list}"),
            );
        }
    }

    pub(super) fn publishing_failed(&mut self, reason: String) {
        if let Phase::Publishing { message, time } = self.item.phase.clone() {
            self.wait(Ask::Publish { message, time, rejected: self.item.push.is_none() }, reason);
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
            self.count("proposed", 1);
            self.count("ms_to_proposal", self.now.since(self.item.created_at).as_millis() as u64);
        }
        self.item.proposal = Some(proposal);
    }

    pub(super) fn published(&mut self, proposal: Proposal) {
        let (commit, pull) = (proposal.commit, proposal.pull.clone());
        let opened_as_draft =
            self.item.proposal.is_none() && self.item.basis.plan.draft && !self.item.adopts();
        self.record_proposal(proposal);
        // Someone else's later edit of a held file would take it out of what the gate sees.
        self.item.ledger.holds = self.item.holds();
        let lineage = &mut self.item.lineage;
        (lineage.parent, lineage.merged, lineage.replaces, lineage.branch_exists) =
            (commit, None, None, true);
        lineage.from_dropped.clear();
        let Some(pull) = pull else {
            return self
                .end(End::Pushed, format!("the branch {} is ready for review", self.item.lineage.branch));
        };
        self.item.restart_from = Some(lineage.clone());
        if self.item.ledger.summary.is_empty() {
            self.item.ledger.summary = proposal::reply(&self.item);
        }
        self.effect(Effect::Alias(ticket_key(&self.item.request.repository, pull.number)));
        self.release_slots(false);
        self.follow(commit, false);
        if let Phase::Following(following) = &mut self.item.phase {
            following.was_draft = opened_as_draft;
        }
    }

    pub(super) fn branch_moved(&mut self, head: Option<ObjectId>) {
        let branch = self.item.lineage.branch.clone();
        let suffix = format!("-{}", self.item.id.short());
        match (self.item.lineage.branch_exists, head) {
            (false, _) if !branch.ends_with(&suffix) => {
                self.log("renamed", format!("the branch {branch} is someone else's"), json!({}));
                self.item.lineage.branch.push_str(&suffix);
            }
            (true, Some(head)) => self.merge(false, format!("someone pushed {} to {branch}", head.short())),
            _ => self.escalate(Outcome::Error, format!("the branch {branch} was deleted or taken over")),
        }
    }

    pub(super) fn merge(&mut self, base: bool, why: String) {
        self.item.ledger.merges += 1;
        let merges = self.item.ledger.merges;
        if merges > self.item.basis.plan.attempts {
            return self.wait(Ask::Help, format!("{why}, and that has now happened {merges} times"));
        }
        self.log("merging", why, json!({}));
        // Until the first push, only the run has what the agent said of its change.
        let reply = std::mem::take(&mut self.item.run.reply);
        self.new_run_with(String::new());
        if self.item.proposal.is_none() {
            self.item.run.reply = reply;
        }
        self.follow_up(FollowUp::Merge { base });
    }

    pub(super) fn merged(&mut self, lineage: Lineage, conflicts: Vec<Conflict>) {
        for Conflict { path, .. } in conflicts.iter().filter(|conflict| !conflict.is_marked) {
            self.hold_proposal(format!("{path} conflicted with newer commits, whose version may be lost"));
        }
        let conflicts: Vec<_> = conflicts.into_iter().map(|conflict| conflict.path).collect();
        self.item.ledger.shares_branch |= lineage.branch_head() != self.item.lineage.branch_head();
        self.item.lineage = lineage;
        self.item.judged = None;
        self.item.run.at_base.clear();
        self.item.run.base_breakdowns.clear();
        let feedback = std::mem::take(&mut self.item.run.feedback);
        self.item.run.conflicts.extend(conflicts.iter().cloned());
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
