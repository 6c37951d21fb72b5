//! Hears what has changed on a forge, by polling and by webhook, and passes it to intake and to items.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Intake;
use super::tickets::{IntakeContext, Recheck};
use crate::background::BackgroundTask;
use crate::error::Result;
use crate::flow::{Slot, head_key, ticket_key};
use crate::forge::webhook::{Delivery, Hint};
use crate::forge::{self, Forge, Tracker};
use crate::ids::{self, ObjectId};
use crate::policy::{self, Kind, Lane};
use crate::ticket::{Ticket, TicketRef};

/// How long a forge may redeliver a webhook.
const DELIVERIES_KEPT: Duration = Duration::from_secs(7 * 86_400);

/// Without one, a poll reads the open tickets again.
const BOOKMARK_KEPT: Duration = Duration::from_secs(365 * 86_400);

/// For this share of the period, a poll keeps other coordinators from making one.
const EXCLUSIVE_SHARE: f32 = 0.9;

/// Where the last poll of a repository left off, on whichever coordinator it ran.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Bookmark {
    cursor: forge::Cursor,
    default_branch: ObjectId,
    /// Changes when the lanes take other tickets, and the open ones must be read again.
    intake: String,
    /// Tickets that could not be read, and pull requests that a guard may admit once their CI has changed.
    recheck: BTreeSet<TicketRef>,
}

pub struct Poller {
    intake: Arc<Intake>,
    forge: Forge,
    /// The operator's, and the shorter one that the lanes may ask for.
    interval: Duration,
    period: Duration,
}

impl Poller {
    pub fn new(intake: Arc<Intake>, forge: Forge, interval: Duration) -> Self {
        Self { intake, forge, interval, period: interval }
    }
}

impl BackgroundTask for Poller {
    /// The first poll clones the repository.
    const DEADLINE: Duration = Duration::from_secs(2 * 3600);

    fn name(&self) -> String {
        format!("poll {}", self.forge.code.name())
    }

    async fn pass(&mut self) -> Result<Duration> {
        let name = self.forge.code.name();
        if self.intake.store.once_per(self.period.mul_f32(EXCLUSIVE_SHARE), &format!("poll:{name}")).await? {
            self.period = self.intake.poll(name, &*self.forge.tracker).await?.min(self.interval);
        }
        Ok(self.period)
    }

    fn rest_after_failure(&self) -> Duration {
        self.period
    }
}

impl Intake {
    /// Returns how soon the lanes want the next poll. A poll that fails half-way is repeated whole.
    async fn poll(&self, name: &str, tracker: &dyn Tracker) -> Result<Duration> {
        let (context, record) = (self.context(name).await?, format!("poll:{name}"));
        let intake = ids::digest(context.lanes().map(Lane::intake_fingerprint).collect::<String>());
        let before: Option<Bookmark> = self.store.get(&record).await?;
        let mut changes = tracker.poll(before.as_ref().map(|it| &it.cursor)).await?;
        if before.as_ref().is_some_and(|before| before.intake != intake) {
            changes.tickets.extend(tracker.poll(None).await?.tickets);
        }
        for ticket in before.iter().flat_map(|before| &before.recheck) {
            changes.tickets.extend(ticket_if_any(tracker, ticket).await?);
        }
        let mut recheck = BTreeSet::new();
        changes.tickets.sort_by_key(Ticket::age_order);
        for ticket in changes.tickets {
            let again = match self.look_at(&context, &ticket).await {
                Ok(again) => again,
                Err(error) if error.postponement().is_some_and(|it| it.until.is_some()) => return Err(error),
                // One ticket's trouble must not keep the others waiting.
                Err(error) => {
                    tracing::warn!(repository = name, ticket = %ticket.reference, "will look again: {error}");
                    Recheck::Yes
                }
            };
            recheck.extend((again == Recheck::Yes).then_some(ticket.reference));
        }
        // When the default branch has moved, any open proposal may conflict with it.
        if before.as_ref().is_some_and(|before| before.default_branch != context.default.commit) {
            self.store.wake(&self.store.occupants(&Slot::RepositoryProposals(name.into())).await?).await?;
        }
        let after =
            Bookmark { cursor: changes.cursor, default_branch: context.default.commit, intake, recheck };
        if before.as_ref() != Some(&after) {
            self.store.put(&record, &after, BOOKMARK_KEPT).await?;
        }
        let mut soonest = Duration::MAX;
        for lane in Vec::from_iter(context.lanes()) {
            for entry in lane.intake() {
                if let policy::Intake::Search { every, .. } | policy::Intake::Schedule { every, .. } = entry {
                    soonest = soonest.min(every.0);
                }
                if let Err(error) = self.run_schedule(&context, lane, entry).await {
                    tracing::warn!(
                        repository = name,
                        lane = lane.name(),
                        "a schedule did not start: {error}"
                    );
                }
            }
        }
        Ok(soonest)
    }

    /// A poll does not say what about a ticket has changed.
    async fn look_at(&self, context: &IntakeContext, ticket: &Ticket) -> Result<Recheck> {
        let is_nudged = self.nudge(&context.workspace.name, &ticket.reference).await?;
        let again = self.consider(context, ticket).await?;
        if !is_nudged {
            self.obey_comments(context, ticket).await?;
        }
        Ok(again)
    }

    /// A delivery that fails here is made up for by the next poll.
    pub async fn webhook(&self, delivery: Delivery) {
        if let Err(error) = self.act_on(&delivery).await {
            tracing::warn!(repository = delivery.repository, "cannot act on a webhook: {error}");
        }
    }

    async fn act_on(&self, delivery: &Delivery) -> Result<()> {
        let (name, once) = (&delivery.repository, format!("delivery:{}", ids::digest(&delivery.id)));
        if delivery.hint == Hint::Chatter || !self.store.once_per(DELIVERIES_KEPT, &once).await? {
            return Ok(());
        }
        for subject in
            delivery.subjects.iter().filter(|_| matches!(delivery.hint, Hint::Commented | Hint::Reviewed))
        {
            if !self.nudge(name, subject).await? {
                let context = self.context(name).await?;
                if let Some(ticket) =
                    ticket_if_any(&*context.workspace.require_forge()?.tracker, subject).await?
                {
                    self.obey_comments(&context, &ticket).await?;
                }
            }
        }
        if delivery.hint == Hint::Commented {
            return Ok(());
        }
        let (mut concerned, mut to_read) = (BTreeSet::new(), Vec::new());
        if let Some(head) = delivery.head {
            concerned.extend(self.store.item_of(&head_key(name, head)).await?);
        }
        for subject in &delivery.subjects {
            match self.store.item_of(&ticket_key(name, subject)).await? {
                Some(id) if delivery.hint != Hint::Closed => concerned.extend([id]),
                _ => to_read.push(subject),
            }
        }
        if matches!(delivery.hint, Hint::PullChanged | Hint::Reviewed) {
            self.store.wake(&Vec::from_iter(concerned)).await?;
        }
        for subject in to_read {
            let context = self.context(name).await?;
            let is_open_pull = matches!(delivery.hint, Hint::PullOpened | Hint::PullChanged | Hint::Reviewed);
            if (!is_open_pull || context.lanes().any(|lane| lane.kind() == Kind::Adopt))
                && let Some(ticket) =
                    ticket_if_any(&*context.workspace.require_forge()?.tracker, subject).await?
            {
                self.consider(&context, &ticket).await?;
            }
        }
        Ok(())
    }
}

async fn ticket_if_any(tracker: &dyn Tracker, ticket: &TicketRef) -> Result<Option<Ticket>> {
    match tracker.ticket(ticket).await {
        Err(forge::Error::NotFound(_)) => Ok(None),
        read => Ok(Some(read?)),
    }
}
