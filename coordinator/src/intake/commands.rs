//! Comments on a ticket: an open item is told to read them, and on any other ticket `/gantry` starts one.

use std::time::Duration;

use super::tickets::IntakeContext;
use super::{Intake, Submission, TicketSource};
use crate::error::{Error, Result};
use crate::flow::{self, Event, Intent, ticket_key};
use crate::forge::Previous;
use crate::ids::DAY;
use crate::items::Latest;
use crate::policy::Kind;
use crate::store::Guard;
use crate::text::{inert, same_name};
use crate::ticket::{Comment, Ticket, TicketRef};

/// An older command is not acted on, so nothing has to remember it for longer.
const COMMAND_LIFETIME: Duration = Duration::from_secs(7 * DAY.as_secs());

/// How long a command waits for whoever began to deal with it, and may have died.
const CLAIM_TERM: Duration = Duration::from_secs(15);
const CLAIM_RETRY: Duration = Duration::from_millis(100);

impl Intake {
    /// Has the ticket's open item read its comments. False if there is none.
    pub(super) async fn nudge(&self, repository: &str, ticket: &TicketRef) -> Result<bool> {
        let Some(id) = self.store.item_of(&ticket_key(repository, ticket)).await? else { return Ok(false) };
        match self.items.apply(id, Event::Nudged, &Guard::Anyone).await {
            Err(Error::Refused(_) | Error::NotFound(_)) => Ok(false),
            nudged => nudged.map(|_| true),
        }
    }

    /// For a ticket with no open item. A mention is no command here: Gantry's user may be a person's own.
    pub(super) async fn obey_comments(&self, context: &IntakeContext, ticket: &Ticket) -> Result<()> {
        let (name, oldest) =
            (&context.workspace.name, (self.items.now().0 / 1000).saturating_sub(COMMAND_LIFETIME.as_secs()));
        if !ticket.open || !ticket.has_comments || ticket.updated_at < oldest {
            return Ok(());
        }
        let tracker = &context.workspace.require_forge()?.tracker;
        for comment in tracker.comments(&ticket.reference).await?.iter().filter(|it| it.created_at >= oldest)
        {
            let Some((intent, words)) = flow::command_in(comment, None) else { continue };
            let record = record_of(name, comment);
            if !self.claim_command(&record).await? {
                continue;
            }
            let latest = match self.items.latest(ticket_key(name, &ticket.reference)).await? {
                Latest::Open(item) => Some(item),
                Latest::Free(_, finished) => finished,
            };
            let reply = match latest {
                // A start that was cut short before its reply is known by its key.
                _ if self.started_by(&record, comment).await? => Some(Ok(())),
                Some(item) if item.discussion.has(&comment.id) => None,
                Some(item) if !item.is_finished() => {
                    return self.nudge(name, &ticket.reference).await.map(drop);
                }
                _ => Some(self.start_for(context, ticket, comment, intent, &words).await),
            };
            let reply = match reply {
                Some(Ok(())) => Some("on it.".into()),
                Some(Err(error)) if error.may_pass() => return Err(error),
                Some(Err(why)) => Some(format!("not done: {}.", inert::markdown(&why.to_string()))),
                None => None,
            };
            if let Some(reply) = reply {
                let (key, body) = (format!("re-{}", comment.id.0), format!("**Gantry:** {reply}"));
                tracker.upsert_comment(&ticket.reference, &key, Previous::Unknown, &body).await?;
            }
            self.store.put(&record, &(), COMMAND_LIFETIME + DAY).await?;
        }
        Ok(())
    }

    /// False once the command has been dealt with. A webhook and a poll may find it together, and only one must answer.
    async fn claim_command(&self, record: &str) -> Result<bool> {
        while self.store.get::<()>(record).await?.is_none() {
            if self.store.once_per(CLAIM_TERM, record).await? {
                return Ok(true);
            }
            tokio::time::sleep(CLAIM_RETRY).await;
        }
        Ok(false)
    }

    async fn started_by(&self, record: &str, comment: &Comment) -> Result<bool> {
        let key = super::submit::idempotency_key(&format!("@{}", comment.author), record);
        Ok(self.store.item_with_key(&key).await?.is_some())
    }

    async fn start_for(
        &self,
        context: &IntakeContext,
        ticket: &Ticket,
        comment: &Comment,
        intent: Intent,
        words: &str,
    ) -> Result<()> {
        let refuse = |why: &str| Err(Error::Refused(why.into()));
        let kind = if ticket.reference.pull().is_some() { Kind::Adopt } else { Kind::Originate };
        let fitting: Vec<_> =
            context.lanes().filter(|lane| lane.kind() == kind).map(|lane| lane.name()).collect();
        let first_word = words.split_whitespace().next().unwrap_or_default();
        let named = fitting.iter().copied().find(|name| same_name(name, first_word));
        let lane = match (named.or(context.lane_for(ticket).map(|(lane, _)| lane.name())), &fitting[..]) {
            _ if !matches!(intent, Intent::Guide | Intent::Retry) => {
                return refuse("no work on this is under way");
            }
            (Some(lane), _) | (None, &[lane]) => lane,
            (None, []) if kind == Kind::Adopt => return refuse("no enabled lane adopts pull requests"),
            (None, []) => return refuse("no enabled lane takes issues"),
            (None, _) => {
                return refuse(&format!(
                    "name a lane first, as in `/gantry {}`; the lanes are {}",
                    fitting[0],
                    fitting.join(", ")
                ));
            }
        };
        let Some(number) = ticket.reference.number() else { return refuse("this ticket has no number") };
        let submission = Submission {
            repository: context.workspace.name.clone(),
            lane: Some(lane.into()),
            inline_lanes: None,
            ticket: TicketSource::Forge(number),
            criteria: Vec::new(),
            traceparent: String::new(),
            command: Some(comment.clone()),
        };
        self.submit(
            submission,
            Some(record_of(&context.workspace.name, comment)),
            format!("@{}", comment.author),
        )
        .await
        .map(drop)
    }
}

fn record_of(repository: &str, command: &Comment) -> String {
    format!("command:{repository}:{}", command.id.0)
}
