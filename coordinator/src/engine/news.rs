//! Hears what has changed on a forge, by polling and by webhook, and passes it to intake and to items.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Engine, Error, Result};
use crate::flow::{Slot, ticket_key};
use crate::forge::webhook::{Delivery, Hint};
use crate::forge::{self, Forge};
use crate::ids::{self, ObjectId};
use crate::policy::{Intake, Kind, Lane};
use crate::ticket::{Ticket, TicketRef};

/// How long a forge may redeliver a webhook.
const DELIVERIES_KEPT: Duration = Duration::from_secs(7 * 86_400);

/// Without one, a poll reads the open tickets again.
const BOOKMARK_KEPT: Duration = Duration::from_secs(365 * 86_400);

/// Where the last poll of a repository left off, on whichever coordinator it ran.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Bookmark {
    cursor: forge::Cursor,
    default_branch: ObjectId,
    /// Changes when the lanes take other tickets, and the open ones must be read again.
    intake: String,
    /// Tickets that could not be read, and pull requests that a guard may admit once their CI has changed.
    recheck: BTreeSet<u64>,
}

impl Engine {
    pub(super) async fn poll(self: Arc<Self>, forge: Forge) {
        let (name, mut period, mut last_error) =
            (forge.code.name(), self.settings.poll_interval.0, String::new());
        loop {
            let mut error = String::new();
            if self.store.first_in(period.mul_f32(0.9), &format!("poll:{name}")).await.unwrap_or(false) {
                match self.poll_once(&forge).await {
                    Ok(soonest) => period = soonest,
                    Err(failure) => error = failure.to_string(),
                }
                if !error.is_empty() && error != last_error {
                    tracing::warn!(repository = name, "cannot poll: {error}");
                }
                last_error = error;
            }
            tokio::time::sleep(period).await;
        }
    }

    /// Returns how soon the lanes want the next poll. A poll that fails half-way is repeated whole.
    async fn poll_once(self: &Arc<Self>, forge: &Forge) -> Result<Duration> {
        let (name, desk) = (forge.code.name(), self.desk(forge.code.name()).await?);
        let entries: Vec<_> =
            desk.lanes().flat_map(|lane| lane.intake().iter().map(move |entry| (lane, entry))).collect();
        let intake = ids::digest(desk.lanes().map(Lane::intake_fingerprint).collect::<String>());
        let before: Option<Bookmark> = self.store.kept(&format!("poll:{name}")).await?;
        let mut changes = forge.tracker.poll(before.as_ref().map(|it| &it.cursor)).await?;
        if before.as_ref().is_some_and(|before| before.intake != intake) {
            changes.tickets.extend(forge.tracker.poll(None).await?.tickets);
        }
        for &number in before.iter().flat_map(|before| &before.recheck) {
            changes.tickets.extend(self.ticket_if_any(forge, number).await?);
        }
        let mut recheck = BTreeSet::new();
        changes.tickets.sort_by_key(|ticket| super::number_of(&ticket.reference));
        for ticket in &changes.tickets {
            let look_again = match self.consider(&desk, ticket).await {
                Err(error) if error.retry_at().is_some() => return Err(error),
                // One ticket's trouble must not keep the others waiting.
                considered => considered
                    .inspect_err(|error| {
                        tracing::warn!(repository = name, ticket = %ticket.reference, "will look again: {error}")
                    })
                    .unwrap_or(true),
            };
            recheck.extend(look_again.then_some(super::number_of(&ticket.reference)));
        }
        if before.as_ref().is_some_and(|before| before.default_branch != desk.default.commit) {
            self.wake_proposals(name).await?;
        }
        let after = Bookmark { cursor: changes.cursor, default_branch: desk.default.commit, intake, recheck };
        if before.as_ref() != Some(&after) {
            self.store.keep(&format!("poll:{name}"), &after, BOOKMARK_KEPT).await?;
        }
        let mut soonest = self.settings.poll_interval.0;
        for (lane, entry) in entries {
            if let Intake::Search { every, .. } | Intake::Schedule { every, .. } = entry {
                soonest = soonest.min(every.0);
            }
            if let Err(error) = self.run_schedule(&desk, lane, entry).await {
                tracing::warn!(repository = name, lane = lane.name(), "a schedule did not start: {error}");
            }
        }
        Ok(soonest)
    }

    async fn ticket_if_any(&self, forge: &Forge, number: u64) -> Result<Option<Ticket>> {
        match forge.tracker.ticket(&TicketRef::issue(number)).await {
            Err(forge::Error::NotFound(_)) => Ok(None),
            read => Ok(Some(read?)),
        }
    }

    /// The base has moved, so any of them may conflict now.
    async fn wake_proposals(&self, repository: &str) -> Result<()> {
        let open = self.store.holders(&Slot::RepositoryProposals(repository.into())).await?;
        Ok(self.store.wake(&open.iter().filter_map(|id| id.parse().ok()).collect::<Vec<_>>()).await?)
    }

    /// A delivery that fails here is made up for by the next poll.
    pub async fn delivered(self: Arc<Self>, delivery: Delivery) {
        let name = &delivery.repository;
        let handle = async {
            let once = format!("delivery:{}", ids::digest(&delivery.id));
            if delivery.hint == Hint::Chatter || !self.store.first_in(DELIVERIES_KEPT, &once).await? {
                return Ok(());
            }
            let (mut concerned, mut to_read) = (BTreeSet::new(), Vec::new());
            if let Some(head) = &delivery.head {
                concerned.extend(self.store.item_of(&ticket_key(name, head)).await?);
            }
            for number in delivery.subjects.iter().map(super::number_of) {
                match self.store.item_of(&ticket_key(name, number)).await? {
                    Some(id) if delivery.hint != Hint::Closed => concerned.extend([id]),
                    _ => to_read.push(number),
                }
            }
            if delivery.hint == Hint::PullChanged {
                self.store.wake(&Vec::from_iter(concerned)).await?;
            }
            for number in to_read {
                let desk = self.desk(name).await?;
                let is_pull = matches!(delivery.hint, Hint::PullOpened | Hint::PullChanged);
                if (!is_pull || desk.lanes().any(|lane| lane.kind() == Kind::Adopt))
                    && let Some(ticket) = self.ticket_if_any(desk.repository.require_forge()?, number).await?
                {
                    self.consider(&desk, &ticket).await?;
                }
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = handle.await {
            tracing::warn!(repository = name, "cannot act on a webhook: {error}");
        }
    }
}
