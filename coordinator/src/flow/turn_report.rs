//! What an agent says of its turn: how it came out, what the change is, and its replies to reviewers.

use serde::{Deserialize, Serialize};

use super::*;
use crate::compact::compact;
use crate::text::{clip, inert};

pub(super) const PARTIAL: &str = "the agent says that the work is not complete";

const MAX_NAME_BYTES: usize = 300;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_REPLIES: usize = 50;

compact! {
    /// A command writes this to its `result_file`, and an agent ends its last message with it.
    pub struct ResultFile {
        pub outcome: String,
        pub detail: String,
        pub model: String,
        /// Of the whole change, and not of this turn's part.
        pub title: String,
        pub description: String,
        /// One line on what this turn changed.
        pub commit: String,
        /// Why existing tests had to change.
        pub changed_tests: String,
        pub replies: Vec<Reply>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    /// The remark's number in the prompt.
    pub to: usize,
    pub text: String,
}

compact! {
    /// What the latest reports say of the whole change.
    pub struct Summary {
        pub title: String,
        pub description: String,
        pub changed_tests: String,
        pub is_partial: bool,
    }
}

/// The outcomes that an agent may give. A command may also name any [`Outcome`].
#[derive(Clone, Copy, PartialEq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(super) enum TurnOutcome {
    #[strum(serialize = "converged", serialize = "done")]
    Converged,
    Partial,
    Answered,
    Question,
    Blocked,
}

impl ResultFile {
    /// Cuts every text to what is kept of it.
    pub fn bounded(mut self) -> Self {
        for name in [&mut self.outcome, &mut self.model, &mut self.title, &mut self.commit] {
            *name = clip(name, MAX_NAME_BYTES);
        }
        self.replies.truncate(MAX_REPLIES);
        let replies = self.replies.iter_mut().map(|reply| &mut reply.text);
        for text in
            [&mut self.detail, &mut self.description, &mut self.changed_tests].into_iter().chain(replies)
        {
            *text = clip(text, MAX_TEXT_BYTES);
        }
        self
    }

    /// Splits an agent's last message into its prose and the report that ends it.
    pub fn split_from(message: &str) -> (&str, Option<Self>) {
        let json = message.trim_end().trim_end_matches('`');
        let report = json.rmatch_indices('{').take(review::MAX_BRACES).find_map(|(at, _)| {
            let report = serde_json::from_str::<Self>(&json[at..]).ok()?;
            report.outcome.parse::<TurnOutcome>().is_ok().then_some((at, report))
        });
        let Some((at, report)) = report else { return (message, None) };
        let prose = message[..at].trim_end();
        let is_fenced = json.len() < message.trim_end().len();
        (
            if is_fenced { prose.trim_end_matches("json").trim_end_matches('`').trim_end() } else { prose },
            Some(report.bounded()),
        )
    }
}

impl Step {
    /// Acts on the report of a turn that ran to its end.
    pub(super) fn turn_reported(&mut self, outcome: TurnOutcome, report: &ResultFile) {
        self.keep_summary(outcome, report);
        let item = &self.item;
        let said = [&report.detail, &item.carryover.reply, &report.description]
            .into_iter()
            .find(|it| !it.is_empty());
        let said = said.cloned().unwrap_or_default();
        let pushed = item.restart_from.as_ref().map_or(item.lineage.baseline_tree, |lineage| lineage.tree);
        let is_unchanged = item.lineage.tree == pushed
            && item.run.uncarried.is_empty()
            && item.carryover.conflicts.is_empty();
        match outcome {
            // What a writer has said meanwhile may be the answer.
            TurnOutcome::Question | TurnOutcome::Blocked | TurnOutcome::Answered
                if self.tell_urgent_news() => {}
            TurnOutcome::Question | TurnOutcome::Blocked => {
                if is_unchanged {
                    self.post_replies();
                }
                let what = if outcome == TurnOutcome::Question { "has a question" } else { "is blocked" };
                self.stop(Ask::Answer, format!("the agent {what}:\n{said}"));
            }
            TurnOutcome::Answered if is_unchanged && self.item.kind.pushes() => self.answered(said),
            TurnOutcome::Answered | TurnOutcome::Converged | TurnOutcome::Partial => {
                self.item.run.answer = (outcome == TurnOutcome::Answered).then_some(said);
                self.enter(Phase::Gating)
            }
        }
    }

    fn keep_summary(&mut self, outcome: TurnOutcome, report: &ResultFile) {
        let Item { ledger, carryover, run, .. } = &mut self.item;
        run.told_about_tests |= !report.changed_tests.is_empty();
        carryover.replies.retain(|earlier| report.replies.iter().all(|reply| reply.to != earlier.to));
        carryover.replies.extend(report.replies.iter().cloned());
        if matches!(outcome, TurnOutcome::Converged | TurnOutcome::Partial) {
            ledger.latest.is_partial = outcome == TurnOutcome::Partial;
            let summary = &mut ledger.latest;
            for (kept, new) in [
                (&mut summary.title, &report.title),
                (&mut summary.description, &report.description),
                (&mut summary.changed_tests, &report.changed_tests),
                (&mut carryover.subject, &report.commit),
            ] {
                if !new.trim().is_empty() {
                    kept.clone_from(new);
                }
            }
        }
    }

    /// With nothing changed there is nothing to check. An open pull request is followed as it was before.
    pub(super) fn answered(&mut self, answer: String) {
        self.set_outcome(Outcome::Converged);
        let latest = self.item.discussion.remarks.len();
        let is_in_reply = self
            .item
            .carryover
            .replies
            .iter()
            .any(|reply| reply.to == latest && !reply.text.trim().is_empty());
        self.post_replies();
        if !is_in_reply {
            let key = format!("{}-answer-{}", self.item.id, self.item.ledger.turns);
            self.say(key, of_agent(&answer));
        }
        self.item.carryover.reply.clear();
        let Some(proposal) = &self.item.proposal else {
            return self.end(End::Answered, format!("the agent answered:\n{answer}"));
        };
        let following =
            self.item.carryover.following.take().unwrap_or_else(|| Following::new(proposal.commit, self.now));
        self.release_running_slot();
        self.follow(following);
    }

    /// Replies wait until what they speak of is pushed.
    pub(super) fn post_replies(&mut self) {
        for (nth, Reply { to, text }) in
            std::mem::take(&mut self.item.carryover.replies).into_iter().enumerate()
        {
            let remark = to.checked_sub(1).and_then(|at| self.item.discussion.remarks.get(at));
            if let Some(place) =
                remark.and_then(|remark| remark.place.clone()).filter(|_| !text.trim().is_empty())
            {
                self.say_at(
                    place,
                    format!("{}-reply-{}-{nth}", self.item.id, self.item.ledger.turns),
                    of_agent(&text),
                );
            }
        }
    }
}

/// With a personal token, a comment looks like its owner's.
fn of_agent(text: &str) -> String {
    format!("**Gantry's agent:**\n\n{}", inert::markdown(text))
}
