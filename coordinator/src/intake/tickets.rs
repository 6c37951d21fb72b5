//! Takes in labelled and scheduled tickets.

use std::sync::Arc;
use std::time::Duration;

use super::Intake;
use crate::discussion::admitted_ticket;
use crate::error::{Error, Result};
use crate::flow::{Event, ItemKind, NewItem, Obstacle, Request, Resolution, Ticket, ticket_key};
use crate::forge::{self, Previous};
use crate::ids::{self, ItemId};
use crate::items::{Latest, Uniqueness};
use crate::loader::{BranchName, blank_policy, ticket_context, unadoptable};
use crate::policy::{self, Kind, Lane, Lanes};
use crate::repo::Branch;
use crate::text::{inert, same_name};
use crate::ticket;
use crate::workspace::Workspace;

/// How long before the same complaint is made again.
const QUIET_FOR: Duration = Duration::from_secs(7 * 86_400);

/// A repository with its policy of the moment.
pub(super) struct IntakeContext {
    pub workspace: Arc<Workspace>,
    pub default: Branch,
    lanes: Option<Arc<Lanes>>,
}

/// Whether to look at a ticket again even if it does not change.
#[derive(PartialEq)]
pub(super) enum Recheck {
    Yes,
    No,
}

impl IntakeContext {
    pub fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().flat_map(|lanes| enabled(lanes))
    }

    pub fn lane_for(&self, ticket: &ticket::Ticket) -> Option<(&Lane, Vec<String>)> {
        lane_for(self.lanes.as_ref()?, &self.workspace.name, ticket)
    }
}

fn enabled(lanes: &Lanes) -> impl Iterator<Item = &Lane> {
    lanes.names().filter_map(|name| lanes.lane(name).ok()).filter(|lane| lane.enabled())
}

/// The first lane by name that takes the ticket, and the labels by which it does.
fn lane_for<'a>(
    lanes: &'a Lanes,
    repository: &str,
    ticket: &ticket::Ticket,
) -> Option<(&'a Lane, Vec<String>)> {
    let labels_for = |entry: &policy::Intake| match entry {
        policy::Intake::Search { query, .. } => {
            query.matches(repository, ticket).then(|| query.labels_on(ticket))
        }
        policy::Intake::Webhook { labels, repos } => {
            let lists = |names: &[String], wanted: &str| names.iter().any(|it| same_name(it, wanted));
            let here = repos.is_empty() || lists(repos, repository);
            (here && labels.iter().all(|label| lists(&ticket.labels, label))).then(|| labels.clone())
        }
        policy::Intake::Schedule { .. } => None,
    };
    let kind = if ticket.reference.pull().is_some() { Kind::Adopt } else { Kind::Originate };
    let mut lanes = enabled(lanes).filter(|lane| ticket.open && lane.kind() == kind);
    lanes.find_map(|lane| Some((lane, lane.intake().iter().find_map(labels_for)?)))
}

impl Intake {
    pub(super) async fn context(&self, name: &str) -> Result<IntakeContext> {
        let workspace = self.workspaces.open(name).await?;
        let default = workspace.default_branch().await?;
        let (lanes, mistake) = match self.policies.lanes(&workspace, default.commit, None).await {
            Ok(lanes) => {
                let mistake = lanes.names().find_map(|name| lanes.lane(name).err());
                (Some(lanes), mistake.map(Error::from))
            }
            Err(error) if error.may_pass() => return Err(error),
            // Items under way still need their news.
            Err(error) => (None, Some(error)),
        };
        if let Some(mistake) = mistake
            && self.store.once_per(QUIET_FOR, &format!("broken:{name}:{}", default.commit)).await?
        {
            tracing::warn!(repository = name, "a lane with a mistake takes no tickets: {mistake}");
        }
        Ok(IntakeContext { workspace, default, lanes })
    }

    pub(super) async fn consider(&self, context: &IntakeContext, ticket: &ticket::Ticket) -> Result<Recheck> {
        let (workspace, reference) = (&context.workspace, &ticket.reference);
        let (forge, key) = (workspace.require_forge()?, ticket_key(&workspace.name, reference));
        // A ticket is taken in once. Only a person starts it again.
        if let Some(id) = self.store.item_of(&key).await? {
            if !ticket.open {
                self.items.offer(id, Event::ClosedOnForge).await?;
            } else if reference.pull().is_some() {
                self.store.wake(&[id]).await?;
            }
            return Ok(Recheck::No);
        }
        let Some((lane, labels)) = context.lane_for(ticket) else { return Ok(Recheck::No) };
        if self.store.get::<()>(&format!("taken:{key}")).await?.is_some() {
            return Ok(Recheck::No);
        }
        if let Some(number) = reference.pull() {
            let pull = forge.code.pull(number).await?;
            if unadoptable(&pull).is_some() {
                return Ok(Recheck::No);
            }
            // CI may change the guard's mind, and does not count as a change to the pull request.
            let guard =
                self.policies.ask_guard(workspace, lane, Some(reference), &ticket.labels, Some(&pull));
            if let Some(Obstacle::Ineligible(_)) = guard.await? {
                return Ok(Recheck::Yes);
            }
        }
        let admission = match forge.tracker.admission(reference, &labels).await {
            Err(forge::Error::NotFound(_)) => return Ok(Recheck::No),
            admission => admission?,
        };
        let is_still_wanted =
            context.lane_for(&admission.ticket).is_some_and(|(now, _)| now.name() == lane.name());
        let request = Request {
            asked_by: admission.vouched_by.clone(),
            ..workspace.request(lane.name(), "intake".into())
        };
        let admitted = match &admission.refusal {
            Some(why) => Err(Error::Refused(why.to_string())),
            None if is_still_wanted => admitted_ticket(admission, Vec::new()),
            None => return Ok(Recheck::No),
        };
        match admitted {
            Ok(ticket) => {
                let uniqueness = Uniqueness { key: Some(key), ..Uniqueness::default() };
                let is_taken = self.take_in(context, request, ticket, uniqueness).await?;
                Ok(if !is_taken && lane.kind() == Kind::Adopt { Recheck::Yes } else { Recheck::No })
            }
            Err(why) => {
                tracing::warn!(ticket = format!("{}#{reference}", workspace.name), "not taken in: {why}");
                if !labels.is_empty() && self.store.once_per(QUIET_FOR, &format!("refused:{key}")).await? {
                    let body = format!("**Gantry:** not taken in: {}", inert::markdown(&why.to_string()));
                    forge.tracker.upsert_comment(reference, "refusal", Previous::Unknown, &body).await?;
                }
                Ok(Recheck::No)
            }
        }
    }

    pub(super) async fn run_schedule(
        &self,
        context: &IntakeContext,
        lane: &Lane,
        entry: &policy::Intake,
    ) -> Result<()> {
        let policy::Intake::Schedule { every, title, body, labels } = entry.clone() else { return Ok(()) };
        let key = format!("{}#{}:{}", context.workspace.name, lane.name(), &ids::digest(&title)[..12]);
        let Latest::Free(uniqueness, latest) = self.items.latest(key).await? else { return Ok(()) };
        if latest.is_none_or(|latest| latest.created_at + every.0 <= self.items.now()) {
            let ticket = Ticket::new(title, body, labels, Vec::new()).map_err(Error::Invalid)?;
            self.take_in(
                context,
                context.workspace.request(lane.name(), "schedule".into()),
                ticket,
                uniqueness,
            )
            .await?;
        }
        Ok(())
    }

    /// False if the lane does not want the ticket. Nobody is there to be told of a mistake, so that makes an item
    /// which calls for help.
    async fn take_in(
        &self,
        context: &IntakeContext,
        request: Request,
        ticket: Ticket,
        uniqueness: Uniqueness,
    ) -> Result<bool> {
        let IntakeContext { workspace, default, .. } = context;
        let (id, kind) = (ItemId::new(self.items.now()), ItemKind::Proposal(Arc::new(ticket)));
        let branch = self.policies.branch_name(id, &kind, BranchName::Plain);
        let (resolved, discussed) = tokio::join!(
            self.policies.resolve(workspace, default, &request, &kind, branch.clone()),
            ticket_context(workspace, &kind, None, self.items.now())
        );
        let mut resolution = match resolved {
            Ok(Resolution { obstacle: Some(Obstacle::Ineligible(_) | Obstacle::Disabled(_)), .. }) => {
                return Ok(false);
            }
            Ok(resolution) => resolution,
            Err(error) if error.may_pass() => return Err(error),
            Err(mistake) => Resolution::new(
                blank_policy(&request.lane, default.commit, None),
                workspace.untouched(default, branch).await?,
                Some(Obstacle::Misconfigured(mistake.to_string())),
            ),
        };
        resolution.context = discussed?;
        self.items.create(id, NewItem { request, kind }, resolution, uniqueness).await.map(|_| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pull::PullNumber;
    use crate::ticket::TicketRef;

    #[test]
    fn a_ticket_goes_to_the_first_enabled_lane_of_its_kind_that_takes_it() {
        let lane = |label: &str| {
            let intake = serde_json::json!([{ "github.webhook": { "labels": [label] } }]);
            serde_json::json!({ "run": { "command": { "argv": ["true"] } }, "intake": intake })
        };
        let mut lanes = serde_json::json!({ "a-off": lane("go"), "b-fix": lane("go"), "c-late": lane("go"), "mend": lane("go") });
        (lanes["a-off"]["enabled"], lanes["mend"]["kind"]) = (false.into(), "adopt".into());
        let text = serde_json::json!({ "version": 1, "lanes": lanes }).to_string();
        let file = policy::File { name: "lanes.yaml", bytes: text.as_bytes() };
        let lanes =
            Lanes::read(Some(file), None, policy::RepositoryDefaults::for_repository(&[], "")).unwrap();
        for (reference, label, open, expected) in [
            (TicketRef::issue(1), "GO", true, Some("b-fix")),
            (TicketRef::Pull(PullNumber(1)), "go", true, Some("mend")),
            (TicketRef::issue(1), "other", true, None),
            (TicketRef::issue(1), "go", false, None),
        ] {
            let ticket = ticket::Ticket { reference, labels: vec![label.into()], open, ..Default::default() };
            assert_eq!(
                lane_for(&lanes, "acme/shop", &ticket).map(|(lane, _)| lane.name()),
                expected,
                "{ticket:?}"
            );
        }
    }
}
