//! Takes in labelled and scheduled tickets, and passes news from the forge to the items that it concerns.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::resolve::{blank_basis, untouched};
use super::submit::{self, Identity};
use super::{Engine, Error, Repository, Result};
use crate::flow::{Event, Obstacle, Request, Resolution, Slot, Ticket, ticket_key};
use crate::forge::webhook::{Delivery, Hint};
use crate::forge::{self, Forge, Query};
use crate::ids::{self, ItemId, ObjectId};
use crate::policy::{Intake, Kind, Lane, Lanes};
use crate::repo::Branch;
use crate::store::Guard;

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

/// A repository with its policy of the moment.
struct Desk {
    repository: Arc<Repository>,
    default: Branch,
    lanes: Option<Arc<Lanes>>,
}

impl Desk {
    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes
            .iter()
            .flat_map(|lanes| lanes.names().filter_map(|name| lanes.lane(name).ok()))
            .filter(|lane| lane.enabled())
    }

    /// The first lane by name that takes the ticket, and the labels by which it does.
    fn lane_for(&self, ticket: &forge::Ticket) -> Option<(&Lane, Vec<String>)> {
        let name = &self.repository.name;
        let labels_for = |entry: &Intake| match entry {
            Intake::Search { query, .. } => query
                .parse::<Query>()
                .ok()
                .filter(|it| it.matches(name, ticket))
                .map(|it| it.labels_on(ticket)),
            Intake::Webhook { labels, repos } => {
                let here =
                    repos.is_empty() || repos.iter().any(|repository| repository.eq_ignore_ascii_case(name));
                (here && labels.iter().all(|label| ticket.labels.contains(label))).then(|| labels.clone())
            }
            Intake::Schedule { .. } => None,
        };
        let mut lanes =
            self.lanes().filter(|lane| ticket.open && ticket.is_pull == (lane.kind() == Kind::Adopt));
        lanes.find_map(|lane| Some((lane, lane.intake().iter().find_map(labels_for)?)))
    }
}

impl Engine {
    pub(super) async fn poll(self: Arc<Self>, forge: Arc<dyn Forge>) {
        let (name, mut period, mut last_error) = (forge.name(), self.settings.poll_interval.0, String::new());
        loop {
            let mut error = String::new();
            if self.store.first_in(period.mul_f32(0.9), &format!("poll:{name}")).await.unwrap_or(false) {
                match self.poll_once(&*forge).await {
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

    async fn desk(&self, name: &str) -> Result<Desk> {
        let repository = self.repository(name).await?;
        let default = repository.default_branch().await?;
        let lanes = match self.lanes(&repository, default.commit, None).await {
            Ok(lanes) => Some(lanes),
            Err(error @ Error::Unavailable(_)) => return Err(error),
            // Items under way still need their news.
            Err(error) => {
                if self.store.first_in(DELIVERIES_KEPT, &format!("broken:{name}:{}", default.commit)).await? {
                    tracing::warn!(repository = name, "no tickets are taken in: {error}");
                }
                None
            }
        };
        Ok(Desk { repository, default, lanes })
    }

    /// Returns how soon the lanes want the next poll. A poll that fails half-way is repeated whole.
    async fn poll_once(self: &Arc<Self>, forge: &dyn Forge) -> Result<Duration> {
        let (name, desk) = (forge.name(), self.desk(forge.name()).await?);
        let entries: Vec<_> =
            desk.lanes().flat_map(|lane| lane.intake().iter().map(move |entry| (lane, entry))).collect();
        let intake = ids::digest(format!(
            "{:?}",
            entries.iter().map(|(lane, entry)| (lane.name(), lane.kind(), entry)).collect::<Vec<_>>()
        ));
        let before: Option<Bookmark> = self.store.kept(&format!("poll:{name}")).await?;
        let mut changes = forge.poll(before.as_ref().map(|it| &it.cursor)).await?;
        if before.as_ref().is_some_and(|before| before.intake != intake) {
            changes.tickets.extend(forge.poll(None).await?.tickets);
        }
        for &number in before.iter().flat_map(|before| &before.recheck) {
            changes.tickets.extend(self.ticket_if_any(forge, number).await?);
        }
        let mut recheck = BTreeSet::new();
        changes.tickets.sort_by_key(|ticket| ticket.number);
        for ticket in &changes.tickets {
            let look_again = match self.consider(&desk, ticket).await {
                Err(error) if error.retry_at().is_some() => return Err(error),
                // One ticket's trouble must not keep the others waiting.
                considered => considered
                    .inspect_err(|error| {
                        tracing::warn!(repository = name, ticket.number, "will look again: {error}")
                    })
                    .unwrap_or(true),
            };
            recheck.extend(look_again.then_some(ticket.number));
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
            self.run_schedule(&desk, lane, entry).await?;
        }
        Ok(soonest)
    }

    async fn ticket_if_any(&self, forge: &dyn Forge, number: u64) -> Result<Option<forge::Ticket>> {
        match forge.ticket(number).await {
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
            for &number in &delivery.numbers {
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
                    && let Some(ticket) =
                        self.ticket_if_any(&**desk.repository.require_forge()?, number).await?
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

    /// Says whether to look at the ticket again even if it does not change.
    async fn consider(self: &Arc<Self>, desk: &Desk, ticket: &forge::Ticket) -> Result<bool> {
        let (repository, key) = (&desk.repository, ticket_key(&desk.repository.name, ticket.number));
        // A ticket is taken in once. Only a person starts it again.
        if let Some(id) = self.store.item_of(&key).await? {
            if !ticket.open {
                if let Err(error @ Error::Unavailable(_)) =
                    self.apply(id, Event::ClosedOnForge, &Guard::Anyone).await
                {
                    return Err(error);
                }
            } else if ticket.is_pull {
                self.store.wake(&[id]).await?;
            }
            return Ok(false);
        }
        let Some((lane, labels)) = desk.lane_for(ticket) else { return Ok(false) };
        if self.store.kept::<()>(&format!("taken:{key}")).await?.is_some() {
            return Ok(false);
        }
        // Asking an adopt lane's guard first costs only conditional reads.
        if ticket.is_pull {
            let listed =
                Ticket { number: Some(ticket.number), labels: ticket.labels.clone(), ..Ticket::default() };
            let request = submit::request(repository, lane.name(), listed, String::new());
            if let Ok(Resolution { obstacle: Some(Obstacle::Ineligible(_)), lineage, .. }) =
                self.resolve(repository, &desk.default, &request, String::new()).await
            {
                return Ok(lineage.branch_exists);
            }
        }
        let admission = match repository.require_forge()?.admission(ticket.number, &labels).await {
            Err(forge::Error::NotFound(_)) => return Ok(false),
            admission => admission?,
        };
        let refusal = admission.refusal.as_ref().map(ToString::to_string);
        let still_wanted = desk.lane_for(&admission.ticket).is_some_and(|(now, _)| now.name() == lane.name());
        let admitted = match refusal {
            Some(why) => Err(Error::Refused(why)),
            None if still_wanted => submit::forge_ticket(admission, Vec::new()),
            None => return Ok(false),
        };
        let ticket = match admitted {
            Ok(ticket) => ticket,
            Err(why) => {
                tracing::warn!(ticket = key, "not taken in: {why}");
                if !labels.is_empty()
                    && self.store.first_in(DELIVERIES_KEPT, &format!("refused:{key}")).await?
                {
                    let body =
                        format!("**Gantry:** not taken in: {}", forge::inert::markdown(&why.to_string()));
                    repository
                        .require_forge()?
                        .upsert_comment(ticket.number, "refusal", forge::Previous::Unknown, &body)
                        .await?;
                }
                return Ok(false);
            }
        };
        let request = submit::request(repository, lane.name(), ticket, "intake".into());
        let taken =
            self.take_in(desk, request, Identity { ticket: Some(key), ..Identity::default() }).await?;
        Ok(!taken && lane.kind() == Kind::Adopt)
    }

    async fn run_schedule(self: &Arc<Self>, desk: &Desk, lane: &Lane, entry: &Intake) -> Result<()> {
        let Intake::Schedule { every, title, body, labels } = entry.clone() else { return Ok(()) };
        let key =
            ticket_key(&desk.repository.name, format!("{}:{}", lane.name(), &ids::digest(&title)[..12]));
        let (after, latest) = self.latest_item(&key).await?;
        if latest
            .is_some_and(|latest| !latest.is_finished() || self.store.now() < latest.created_at + every.0)
        {
            return Ok(());
        }
        let request = submit::request(
            &desk.repository,
            lane.name(),
            submit::ticket(title, body, labels, Vec::new())?,
            "schedule".into(),
        );
        self.take_in(desk, request, Identity { key: None, ticket: Some(key), after }).await.map(drop)
    }

    /// Makes an item, unless the lane does not want the ticket. Nobody is there to be told of a mistake,
    /// so an item is made to call for help.
    async fn take_in(self: &Arc<Self>, desk: &Desk, request: Request, identity: Identity) -> Result<bool> {
        let id = ItemId::new(self.store.now());
        let branch = self.branch_name(id, &request, true);
        let resolution = match self.resolve(&desk.repository, &desk.default, &request, branch.clone()).await {
            Ok(Resolution { obstacle: Some(Obstacle::Ineligible(_)), .. }) => return Ok(false),
            Ok(resolution) => resolution,
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(mistake) => Resolution {
                basis: blank_basis(&request.lane, desk.default.commit, None),
                lineage: untouched(&desk.repository, &desk.default, branch).await?,
                obstacle: Some(Obstacle::Misconfigured(mistake.to_string())),
            },
        };
        self.create(id, request, resolution, identity).await.map(|_| true)
    }
}
