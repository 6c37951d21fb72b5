//! What an item does with what writers say: commands, answers, reviews and guidance.

use serde_json::json;

use super::*;
use crate::policy::{Reaction, Trigger};
use crate::text::inert;

const UNCLEAR: &str = "that could be a command or words for the agent; put the command alone on its line, or start with another word";

impl Item {
    /// The tickets whose comments concern the item: its own, and its pull request.
    pub fn places(&self) -> Vec<crate::ticket::TicketRef> {
        let pull = self.pull().map(|pull| crate::ticket::TicketRef::Pull(pull.number));
        let mut places = Vec::from_iter(self.kind.reference().cloned().into_iter().chain(pull));
        places.dedup();
        places
    }

    /// Names the comment in which the item asks for the decision that it now waits for.
    pub fn ask_key(&self) -> String {
        format!("{}-ask-{}", self.id, self.epoch)
    }
}

impl Step {
    pub(super) fn nudged(&mut self) -> Result<(), Rejected> {
        if self.item.is_finished() {
            return Err(Rejected::NotNow("the item is finished".into()));
        }
        self.nudge();
        Ok(())
    }

    pub(super) fn nudge(&mut self) {
        self.item.listening.revision += 1;
        self.item.listening.retry.due.get_or_insert(self.now);
    }

    pub(super) fn listened(&mut self, revision: u32, heard: Result<Heard, Postponement>) {
        let listening = &mut self.item.listening;
        match heard {
            Ok(heard) => {
                // A nudge that came during the reading may be for a comment that the reading missed.
                listening.retry =
                    Retry { due: (revision != listening.revision).then_some(self.now), ..Retry::default() };
                self.hear(heard);
            }
            Err(postponement) => drop(listening.retry.postpone(&postponement, self.now)),
        }
    }

    /// What was said before the item began is context, and none of it is a command.
    pub(super) fn take_backlog(&mut self, heard: Heard) {
        self.discussion().remarks.extend(heard.new.into_iter().map(|said| said.remark));
    }

    pub(super) fn hear(&mut self, Heard { new, changed, ticket }: Heard) {
        for (number, text) in changed {
            self.discussion()
                .remarks
                .get_mut(number)
                .into_iter()
                .for_each(|remark| remark.text.clone_from(&text));
        }
        ticket.into_iter().for_each(|ticket| self.ticket_read(ticket));
        let (epoch, mut has_review) = (self.item.epoch, false);
        for Said { remark, intent, is_current } in new {
            if remark.id.as_ref().is_some_and(|id| self.item.discussion.has(id)) {
                continue;
            }
            let (by, has_text) = (format!("@{}", remark.author), !remark.text.is_empty());
            let is_answer = has_text && matches!(self.item.phase, Phase::Waiting { ask: Ask::Answer, .. });
            let (key, place) =
                (format!("{}-re-{}", self.item.id, self.item.discussion.remarks.len()), remark.place.clone());
            self.note_remark(remark);
            // An earlier comment of this reading may have changed what the item asks for.
            let is_current = is_current && epoch == self.item.epoch;
            let done = match intent {
                Intent::Chat | Intent::Review if !is_answer => {
                    has_review |= has_text && intent == Intent::Review;
                    continue;
                }
                Intent::Guide if !has_text => Ok(proposal::COMMANDS),
                Intent::Guide | Intent::Chat | Intent::Review => self.guide(&by),
                Intent::Unclear => Err(Rejected::NotNow(UNCLEAR.into())),
                Intent::Approve => self.approve_from_forge(&by, is_current),
                Intent::Land => self.land_from_forge(&by, is_current),
                Intent::Retry => self.command(&by, Command::Retry).map(|()| "trying again."),
                Intent::Cancel => self.command(&by, Command::Cancel).map(|()| "cancelled."),
            };
            let reply = done
                .map_or_else(|why| format!("not done: {}.", inert::markdown(&why.to_string())), String::from);
            place
                .into_iter()
                .for_each(|place| self.say_at(place, key.clone(), format!("**Gantry:** {reply}")));
        }
        if has_review {
            self.reviewed();
        }
        if matches!(self.item.phase, Phase::Publishing(Publication { push: None, .. })) {
            self.tell_urgent_news();
        }
    }

    fn discussion(&mut self) -> &mut Discussion {
        std::sync::Arc::make_mut(&mut self.item.discussion)
    }

    fn note_remark(&mut self, remark: Remark) {
        let item = &self.item;
        let has_begun = item.run.turns > 0
            || item.jobs().iter().any(|job| job.role == JobRole::Turn && job.grant.is_some());
        // Whoever approves a change has had their say on it.
        let is_approved = item.results.as_ref().is_some_and(|results| !results.approved.is_empty());
        let is_urgent = item.state() == State::Running && has_begun && !is_approved;
        if !remark.text.is_empty() {
            self.log("heard", format!("{}: {}", remark.author, remark.text), json!({ "by": remark.author }));
        }
        self.discussion().remarks.push(Remark { is_urgent, ..remark });
    }

    /// `gantry items tell`.
    pub(super) fn tell(&mut self, by: &str, text: String) -> Result<(), Rejected> {
        self.note_remark(Remark { author: by.into(), text, ..Remark::default() });
        self.guide(by).map(drop)
    }

    /// Gets the latest remark to the agent, and says how.
    fn guide(&mut self, by: &str) -> Result<&'static str, Rejected> {
        let refuse = |why: &str| Err(Rejected::NotNow(why.into()));
        match &self.item.phase {
            Phase::Finished { .. } | Phase::Following(Following { closing: true, .. }) => {
                refuse("the item is finished")
            }
            Phase::Waiting { ask: Ask::Publish(Publication { push: Some(_), .. }), .. } => {
                refuse(commands::MAY_BE_PUSHED)
            }
            Phase::Waiting { .. } => {
                self.resume(by, "");
                Ok("going on, with your words.")
            }
            _ if !self.item.kind.pushes() || !self.takes_feedback() => {
                refuse("this item runs no agent that could be told")
            }
            phase => {
                let (is_following, is_unpushed) = (
                    matches!(phase, Phase::Following(_)),
                    matches!(phase, Phase::Publishing(Publication { push: None, .. })),
                );
                self.discussion().remarks.last_mut().into_iter().for_each(|remark| remark.is_urgent = true);
                if is_following {
                    self.take_up_guidance();
                } else if is_unpushed {
                    self.tell_urgent_news();
                }
                Ok("passed on to the agent.")
            }
        }
    }

    /// A writer's word renews the budgets, as a resume does.
    pub(super) fn take_up_guidance(&mut self) {
        self.renew_budgets();
        self.new_run(Restart::KeepWork, prompt::NEW_REMARKS.into());
        self.follow_up(NextWork::Merge(MergeFrom::Branch));
    }

    /// Says whether there was any, in which case the item has left its phase.
    pub(super) fn tell_urgent_news(&mut self) -> bool {
        let is_owed = self.item.discussion.has_urgent_news() && self.takes_feedback();
        match self.spent_budget() {
            _ if !is_owed => {}
            Some(cap) => self
                .stop(Ask::Help, format!("a maintainer has written to the agent, and max_{cap} is used up")),
            None => self.next_turn(prompt::NEW_REMARKS.into()),
        }
        is_owed
    }

    /// A review that asks for nothing in so many words starts a turn only where the lane hands reviews to the agent.
    fn reviewed(&mut self) {
        let resumes =
            matches!(self.item.policy.plan.reactions.on(Trigger::ChangesRequested), Reaction::Resume { .. });
        if let (true, Phase::Following(following @ Following { closing: false, .. })) =
            (resumes, &mut self.item.phase)
        {
            following.handled.retain(|trigger| *trigger != Trigger::ChangesRequested);
            following.handled.push(Trigger::ChangesRequested);
            self.react(
                Trigger::ChangesRequested,
                follow::CHANGES_REQUESTED.into(),
                Some(prompt::REVIEWED.into()),
            );
        }
    }

    fn approve_from_forge(&mut self, by: &str, is_current: bool) -> Result<&'static str, Rejected> {
        if matches!(self.item.phase, Phase::Waiting { ask: Ask::Approval(_), .. }) && !is_current {
            return Err(Rejected::NotNow(
                "the request for approval is newer than your comment; read it, and approve again".into(),
            ));
        }
        self.command(by, Command::Approve { tree: String::new() }).map(|()| "approved.")
    }
}
