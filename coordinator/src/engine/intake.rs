//! Takes in labelled and scheduled tickets.

use std::sync::Arc;
use std::time::Duration;

use super::guard::unadoptable;
use super::resolve::{blank_basis, untouched};
use super::submit::{self, Identity};
use super::{Engine, Error, Repository, Result};
use crate::flow::{Event, Obstacle, Request, Resolution, Ticket, ticket_key};
use crate::forge;
use crate::ids::{self, ItemId};
use crate::policy::{Intake, Kind, Lane, Lanes};
use crate::repo::Branch;
use crate::store::Guard;
use crate::text::same_name;

/// How long before the same complaint is made again.
const QUIET_FOR: Duration = Duration::from_secs(7 * 86_400);

/// A repository with its policy of the moment.
pub(super) struct Desk {
    pub repository: Arc<Repository>,
    pub default: Branch,
    lanes: Option<Arc<Lanes>>,
}

impl Desk {
    pub fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes
            .iter()
            .flat_map(|lanes| lanes.names().filter_map(|name| lanes.lane(name).ok()))
            .filter(|lane| lane.enabled())
    }

    /// The first lane by name that takes the ticket, and the labels by which it does.
    fn lane_for(&self, ticket: &crate::ticket::Ticket) -> Option<(&Lane, Vec<String>)> {
        let name = &self.repository.name;
        let labels_for = |entry: &Intake| match entry {
            Intake::Search { query, .. } => query.matches(name, ticket).then(|| query.labels_on(ticket)),
            Intake::Webhook { labels, repos } => {
                let lists = |names: &[String], wanted: &str| names.iter().any(|it| same_name(it, wanted));
                let here = repos.is_empty() || lists(repos, name);
                (here && labels.iter().all(|label| lists(&ticket.labels, label))).then(|| labels.clone())
            }
            Intake::Schedule { .. } => None,
        };
        let mut lanes = self
            .lanes()
            .filter(|lane| ticket.open && ticket.reference.pull().is_some() == (lane.kind() == Kind::Adopt));
        lanes.find_map(|lane| Some((lane, lane.intake().iter().find_map(labels_for)?)))
    }
}

impl Engine {
    pub(super) async fn desk(&self, name: &str) -> Result<Desk> {
        let repository = self.repository(name).await?;
        let default = repository.default_branch().await?;
        let (lanes, mistake) = match self.lanes(&repository, default.commit, None).await {
            Ok(lanes) => {
                let mistake = lanes.names().find_map(|name| lanes.lane(name).err());
                (Some(lanes), mistake.map(Error::from))
            }
            Err(error @ Error::Unavailable(_)) => return Err(error),
            // Items under way still need their news.
            Err(error) => (None, Some(error)),
        };
        if let Some(mistake) = mistake
            && self.store.first_in(QUIET_FOR, &format!("broken:{name}:{}", default.commit)).await?
        {
            tracing::warn!(repository = name, "a lane with a mistake takes no tickets: {mistake}");
        }
        Ok(Desk { repository, default, lanes })
    }

    /// Says whether to look at the ticket again even if it does not change.
    pub(super) async fn consider(
        self: &Arc<Self>,
        desk: &Desk,
        ticket: &crate::ticket::Ticket,
    ) -> Result<bool> {
        let (repository, key) = (&desk.repository, ticket_key(&desk.repository.name, &ticket.reference));
        // A ticket is taken in once. Only a person starts it again.
        if let Some(id) = self.store.item_of(&key).await? {
            if !ticket.open {
                if let Err(error @ Error::Unavailable(_)) =
                    self.apply(id, Event::ClosedOnForge, &Guard::Anyone).await
                {
                    return Err(error);
                }
            } else if ticket.reference.pull().is_some() {
                self.store.wake(&[id]).await?;
            }
            return Ok(false);
        }
        let Some((lane, labels)) = desk.lane_for(ticket) else { return Ok(false) };
        if self.store.kept::<()>(&format!("taken:{key}")).await?.is_some() {
            return Ok(false);
        }
        if let Some(number) = ticket.reference.pull() {
            let pull = repository.require_forge()?.code.pull(number).await?;
            if unadoptable(&pull).is_some() {
                return Ok(false);
            }
            let listed =
                Ticket { number: Some(number.0), labels: ticket.labels.clone(), ..Ticket::default() };
            // CI may change the guard's mind, and does not count as a change to the pull request.
            if let Some(Obstacle::Ineligible(_)) =
                self.ask_guard(repository, lane, &listed, Some(&pull)).await?
            {
                return Ok(true);
            }
        }
        let admission = match repository.require_forge()?.tracker.admission(&ticket.reference, &labels).await
        {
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
                if !labels.is_empty() && self.store.first_in(QUIET_FOR, &format!("refused:{key}")).await? {
                    let body = format!(
                        "**Gantry:** not taken in: {}",
                        crate::text::inert::markdown(&why.to_string())
                    );
                    repository
                        .require_forge()?
                        .tracker
                        .upsert_comment(&ticket.reference, "refusal", forge::Previous::Unknown, &body)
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

    pub(super) async fn run_schedule(
        self: &Arc<Self>,
        desk: &Desk,
        lane: &Lane,
        entry: &Intake,
    ) -> Result<()> {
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
            Ok(Resolution { obstacle: Some(Obstacle::Ineligible(_) | Obstacle::Disabled(_)), .. }) => {
                return Ok(false);
            }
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
