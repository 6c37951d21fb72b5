//! Submissions and commands: one item for each idempotency key, and one open item for each ticket.

use std::sync::Arc;

use serde::Serialize;

use super::Intake;
use crate::discussion::{admitted_ticket, ticket_again};
use crate::error::{Classify, Error, Result};
use crate::flow::{Ask, Command, Event, Item, ItemKind, NewItem, Phase, Request, Ticket, ticket_key};
use crate::forge;
use crate::ids::{self, ItemId, Time};
use crate::items::{Latest, Uniqueness};
use crate::loader::{BranchName, ticket_context};
use crate::offline::choose_lane;
use crate::policy::Kind;
use crate::store::Guard;
use crate::ticket::{Comment, TicketRef};

/// Its JSON is digested to tell a repeat from another use of an idempotency key.
#[derive(Clone, Serialize)]
pub struct Submission {
    pub repository: String,
    pub lane: Option<String>,
    pub inline_lanes: Option<String>,
    pub ticket: TicketSource,
    pub criteria: Vec<String>,
    /// A repeat of a submission may come from another span.
    #[serde(skip)]
    pub traceparent: String,
    /// The writer's comment that asks for the work.
    #[serde(skip)]
    pub command: Option<Comment>,
}

#[derive(Clone, Serialize)]
pub enum TicketSource {
    /// A number as a person types it, which on some forges may be a pull request's.
    Forge(u64),
    Text {
        title: String,
        body: String,
        labels: Vec<String>,
    },
}

impl Intake {
    pub async fn submit(&self, submission: Submission, key: Option<String>, by: String) -> Result<Arc<Item>> {
        let key = key.map(|key| idempotency_key(&by, &key));
        let submitted = self.submit_once(&submission, key.clone(), &by).await;
        // A commit whose answer was lost may have made the item, so only a damaged mirror earns a second try.
        if matches!(submitted, Err(Error::Unavailable(_) | Error::Unexpected(_)))
            && self.workspaces.repair(&submission.repository, &by).await?
        {
            return Box::pin(self.submit_once(&submission, key, &by)).await;
        }
        submitted
    }

    /// A person who starts an item again means its ticket as it is now.
    pub async fn command(&self, item: &Item, by: String, command: Command) -> Result<Arc<Item>> {
        let starts_again = match (&item.phase, &command) {
            (Phase::Waiting { ask: Ask::Publish(_), .. }, command) if command.only_repeats() => false,
            (Phase::Waiting { .. }, Command::Retry | Command::Resume { .. } | Command::Tell { .. }) => true,
            _ => false,
        };
        if starts_again && item.kind.reference().is_some() {
            let workspace = self.workspaces.for_request(&item.request).await?;
            if let Some(ticket) = ticket_again(&*workspace.require_forge()?.tracker, item).await? {
                self.items.apply(item.id, Event::TicketRead(ticket), &Guard::Anyone).await?;
            }
        }
        self.focus.add(item.id);
        self.items.apply(item.id, Event::Command { by, command }, &Guard::Anyone).await
    }

    async fn submit_once(&self, submission: &Submission, key: Option<String>, by: &str) -> Result<Arc<Item>> {
        let Submission { repository, lane, inline_lanes, criteria, traceparent, .. } = submission;
        let fingerprint = ids::digest(serde_json::to_vec(submission).or_unexpected()?)[..16].to_owned();
        if let Some(key) = &key
            && let Some(first) = self.items.with_idempotency_key(key).await?
        {
            return same_request(first, &fingerprint);
        }
        let workspace = self.workspaces.open_as(repository, by).await?;
        let command = submission.command.as_ref();
        let mut asked_by = command.map(|comment| comment.author.clone());
        let (ticket, uniqueness) = match submission.ticket.clone() {
            TicketSource::Text { title, body, labels } => (
                Ticket::new(title, body, labels, criteria.clone()).map_err(Error::Invalid)?,
                Uniqueness::default(),
            ),
            TicketSource::Forge(number) => {
                let named = TicketRef::issue(number);
                let mut latest = self.items.latest(ticket_key(&workspace.name, &named)).await?;
                if let Latest::Open(open) = latest {
                    return same_work(open, lane.as_deref(), submission);
                }
                let admission = match workspace.require_forge()?.tracker.admission(&named, &[]).await {
                    // Whoever waits for this answer should mend the token, and not wait for the forge.
                    Err(denied @ forge::Error::Denied(_)) => return Err(Error::Invalid(denied.to_string())),
                    admission => admission?,
                };
                asked_by = asked_by.or(admission.vouched_by.clone());
                if command
                    .zip(admission.outside_edit_at)
                    .is_some_and(|(asked, edited)| edited >= asked.created_at)
                {
                    let why = "someone without write access may have edited the ticket since your comment; read it, and ask again";
                    return Err(Error::Refused(why.into()));
                }
                if admission.ticket.reference != named {
                    latest =
                        self.items.latest(ticket_key(&workspace.name, &admission.ticket.reference)).await?;
                }
                match latest {
                    Latest::Open(open) => return same_work(open, lane.as_deref(), submission),
                    Latest::Free(..) if !admission.ticket.open => {
                        return Err(Error::Refused(format!(
                            "{}#{number} is closed; reopen it first",
                            workspace.name
                        )));
                    }
                    Latest::Free(uniqueness, _) => {
                        (admitted_ticket(admission, criteria.clone())?, uniqueness)
                    }
                }
            }
        };
        let default = workspace.default_branch().await?;
        let lanes = self.policies.lanes(&workspace, default.commit, inline_lanes.as_deref()).await?;
        let lane = choose_lane(&lanes, lane.as_deref()).map_err(Error::Invalid)?;
        let is_pull = matches!(ticket.reference, Some(TicketRef::Pull(_)));
        if is_pull && lanes.lane(lane).is_ok_and(|lane| lane.kind() == Kind::Originate) {
            return Err(Error::Refused(format!(
                "that is a pull request, and the lane `{lane}` takes issues; name an adopt lane"
            )));
        }
        let request = Request {
            inline_lanes: inline_lanes.clone(),
            traceparent: traceparent.clone(),
            fingerprint: fingerprint.clone(),
            asked_by,
            ..workspace.request(lane, by.into())
        };
        let (id, kind) = (ItemId::new(self.items.now()), ItemKind::Proposal(Arc::new(ticket)));
        let name = if uniqueness.after.is_none() { BranchName::Plain } else { BranchName::Suffixed };
        let branch = self.policies.branch_name(id, &kind, name);
        let asked_at = command.map_or(self.items.now(), |comment| Time(comment.created_at * 1000));
        let (mut resolution, mut context) = tokio::try_join!(
            self.policies.resolve(&workspace, &default, &request, &kind, branch),
            ticket_context(&workspace, &kind, None, asked_at)
        )?;
        command.into_iter().for_each(|comment| context.heard.start_with(&comment.id, lane));
        resolution.context = context;
        self.policies.refuse_without_key(&resolution)?;
        let is_on_tracker = uniqueness.key.is_some();
        let uniqueness = Uniqueness { idempotency_key: key, ..uniqueness };
        let item = self.items.create(id, NewItem { request, kind }, resolution, uniqueness).await?;
        if is_on_tracker { same_work(item, Some(lane), submission) } else { same_request(item, &fingerprint) }
    }
}

/// Each caller has keys of its own.
pub(super) fn idempotency_key(by: &str, key: &str) -> String {
    ids::digest(format!("{by} {key}"))
}

fn same_request(item: Arc<Item>, fingerprint: &str) -> Result<Arc<Item>> {
    if item.request.fingerprint == fingerprint {
        return Ok(item);
    }
    Err(Error::Invalid(format!(
        "the idempotency key belongs to another request, item {}; use a new key",
        item.id
    )))
}

/// A ticket's open item answers for a new submission, unless that asks for something else.
fn same_work(item: Arc<Item>, lane: Option<&str>, submission: &Submission) -> Result<Arc<Item>> {
    let (open, Submission { inline_lanes, criteria, .. }) = (&item.request, submission);
    let difference = if lane.is_some_and(|lane| lane != open.lane) {
        format!("in the lane `{}`", open.lane)
    } else if inline_lanes.is_some() && *inline_lanes != open.inline_lanes {
        "with other lanes or checks".into()
    } else if !criteria.is_empty() && item.kind.ticket().is_some_and(|ticket| ticket.criteria != *criteria) {
        "with other criteria".into()
    } else {
        return Ok(item);
    };
    Err(Error::Refused(format!(
        "the ticket has an open item {difference}; run `gantry items cancel {}` first",
        item.id
    )))
}
