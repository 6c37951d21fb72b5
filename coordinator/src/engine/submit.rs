//! Makes items: one for each idempotency key, and one open one for each ticket.

use std::sync::Arc;

use gantry_proto::trace;
use opentelemetry::KeyValue;
use serde::Serialize;

use super::{Engine, Error, Repository, Result};
use crate::flow::{self, Ask, Command, Event, Item, Phase, Purpose, Request, Resolution, Ticket, ticket_key};
use crate::forge::{self, Admission};
use crate::ids::{self, ItemId};
use crate::offline::choose_lane;
use crate::policy::{Kind, Provider};
use crate::store::{Claim, Committed, Guard};
use crate::ticket::TicketRef;

const MAX_TITLE_BYTES: usize = 1 << 10;
const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_LABELS: usize = 100;
const MAX_CRITERIA: usize = 20;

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
}

#[derive(Clone, Serialize)]
pub enum TicketSource {
    Forge(u64),
    Text { title: String, body: String, labels: Vec<String> },
}

/// What makes a new item the only one of its kind.
#[derive(Default)]
pub(super) struct Identity {
    pub key: Option<String>,
    pub ticket: Option<String>,
    /// The ticket's latest item, which is finished.
    pub after: Option<ItemId>,
}

impl Engine {
    pub async fn submit(
        self: &Arc<Self>,
        submission: Submission,
        key: Option<String>,
        by: String,
    ) -> Result<Arc<Item>> {
        let submitted = self.submit_once(submission.clone(), key.clone(), by.clone()).await;
        // A commit whose answer was lost may have made the item, so only a damaged mirror earns a second try.
        if matches!(&submitted, Err(Error::Unavailable(error)) if !error.is::<redis::RedisError>())
            && let Ok(repository) = self.open_repository(&submission.repository, &by).await
            && self.mend(&repository).await?
        {
            return Box::pin(self.submit_once(submission, key, by)).await;
        }
        submitted
    }

    /// A person who starts an item again means its ticket as it is now.
    pub async fn command(self: &Arc<Self>, item: &Item, by: String, command: Command) -> Result<Arc<Item>> {
        let starts_again = match (&item.phase, &command) {
            (Phase::Waiting { ask: Ask::Publish { .. }, .. }, command) if command.only_repeats() => false,
            (Phase::Waiting { .. }, Command::Retry | Command::Resume { .. }) => true,
            _ => false,
        };
        if let Some(number) = item.request.ticket.number.filter(|_| starts_again) {
            let admission = self
                .repository_for(&item.request)
                .await?
                .require_forge()?
                .tracker
                .admission(&TicketRef::issue(number), &[])
                .await?;
            self.apply(item.id, Event::TicketRead(ticket_again(item, admission)?), &Guard::Anyone).await?;
        }
        self.focus.add(item.id);
        self.apply(item.id, Event::Command { by, command }, &Guard::Anyone).await
    }

    async fn submit_once(
        self: &Arc<Self>,
        submission: Submission,
        key: Option<String>,
        by: String,
    ) -> Result<Arc<Item>> {
        let key = key.map(|key| ids::digest(format!("{by} {key}")));
        let fingerprint =
            ids::digest(serde_json::to_vec(&submission).map_err(anyhow::Error::from)?)[..16].to_owned();
        if let Some(key) = &key
            && let Some(first) = self.store.item_with_key(key).await?
        {
            return same_request(self.item(first).await?, &fingerprint);
        }
        let repository = self.repository_as(&submission.repository, &by).await?;
        let mut identity = Identity { key, ..Identity::default() };
        let (ticket, is_pull) = match submission.ticket {
            TicketSource::Text { title, body, labels } => {
                (ticket(title, body, labels, submission.criteria.clone())?, false)
            }
            TicketSource::Forge(number) => {
                let name = identity.ticket.insert(ticket_key(&repository.name, number));
                match self.latest_item(name).await? {
                    (_, Some(open)) if !open.is_finished() => {
                        return same_work(
                            open,
                            submission.lane.as_deref(),
                            &submission.inline_lanes,
                            &submission.criteria,
                        );
                    }
                    (latest, _) => identity.after = latest,
                }
                let admission =
                    match repository.require_forge()?.tracker.admission(&TicketRef::issue(number), &[]).await
                    {
                        // Whoever waits for this answer should mend the token, and not wait for the forge.
                        Err(denied @ forge::Error::Denied(_)) => {
                            return Err(Error::Invalid(denied.to_string()));
                        }
                        admission => admission?,
                    };
                if !admission.ticket.open {
                    return Err(Error::Refused(format!("{name} is closed; reopen it first")));
                }
                let is_pull = admission.ticket.reference.pull().is_some();
                (forge_ticket(admission, submission.criteria.clone())?, is_pull)
            }
        };
        let default = repository.default_branch().await?;
        let lanes = self.lanes(&repository, default.commit, submission.inline_lanes.as_deref()).await?;
        let lane = choose_lane(&lanes, submission.lane.as_deref()).map_err(Error::Invalid)?;
        if is_pull && lanes.lane(lane).is_ok_and(|lane| lane.kind() == Kind::Originate) {
            return Err(Error::Refused(format!(
                "that is a pull request, and the lane `{lane}` takes issues; name an adopt lane"
            )));
        }
        let request = Request {
            inline_lanes: submission.inline_lanes.clone(),
            traceparent: submission.traceparent,
            fingerprint: fingerprint.clone(),
            ..request(&repository, lane, ticket, by)
        };
        let id = ItemId::new(self.store.now());
        let resolution = self
            .resolve(
                &repository,
                &default,
                &request,
                self.branch_name(id, &request, identity.after.is_none()),
            )
            .await?;
        self.refuse_without_key(&resolution)?;
        let is_ticket = identity.ticket.is_some();
        let item = self.create(id, request, resolution, identity).await?;
        if is_ticket {
            same_work(item, Some(lane), &submission.inline_lanes, &submission.criteria)
        } else {
            same_request(item, &fingerprint)
        }
    }

    /// The id may be that of an item that has expired.
    pub(super) async fn latest_item(&self, ticket: &str) -> Result<(Option<ItemId>, Option<Arc<Item>>)> {
        let Some(id) = self.store.item_of(ticket).await? else { return Ok((None, None)) };
        Ok((Some(id), self.store.load(id).await?.map(|stored| stored.item)))
    }

    /// Returns the new item, or the one that won the race to be it.
    pub(super) async fn create(
        self: &Arc<Self>,
        id: ItemId,
        mut request: Request,
        resolution: Resolution,
        identity: Identity,
    ) -> Result<Arc<Item>> {
        let plan = &resolution.basis.plan;
        let names = [
            ("gantry.item", id.to_string()),
            (
                "gantry.lane",
                plan.id.clone().unwrap_or_else(|| flow::lane_key(&request.repository, &request.lane)),
            ),
        ];
        let span = trace::span(
            "submit",
            &trace::parent(&request.traceparent),
            names.map(|(key, name)| KeyValue::new(key, name)),
        );
        request.traceparent = trace::traceparent(&span);
        let paced = request.purpose == Purpose::Propose
            && (!self.limits(&request, plan).is_empty()
                || plan.pacing.yield_floor.is_some()
                || self.store.is_paused(&flow::lane_key(&request.repository, &request.lane)).await?);
        self.focus.add(id);
        let transition = flow::create(id, request, resolution, paced, self.store.now());
        let (guard, claim) = (
            Guard::Create { key: identity.key, ticket: identity.ticket, after: identity.after },
            Claim::fresh(),
        );
        match self.commit(None, transition, &guard, &claim).await? {
            Committed::Done { item, claimed, .. } => {
                if claimed {
                    self.drive(item.clone(), claim);
                }
                Ok(item)
            }
            Committed::Exists(other) => self.item(other).await,
            _ => Err(anyhow::anyhow!("two items drew the same id; submit again").into()),
        }
    }

    /// With one worker and no way for another to join, a job that it cannot take would wait for ever.
    pub(super) fn refuse_without_key(&self, resolution: &Resolution) -> Result<()> {
        let Some(offered) = self.host.only_providers.as_ref().filter(|_| resolution.obstacle.is_none())
        else {
            return Ok(());
        };
        let plan = &resolution.basis.plan;
        let runners =
            plan.triage.iter().chain(&plan.review.reviewers).map(|stage| &stage.runner).chain([&plan.runner]);
        let Some(missing) = runners
            .filter_map(|runner| runner.grant())
            .find(|grant| !offered.contains(&grant.provider.into()))
        else {
            return Ok(());
        };
        let variable = match missing.provider {
            Provider::Anthropic => "ANTHROPIC_API_KEY",
            Provider::Openai => "OPENAI_API_KEY",
        };
        Err(Error::Invalid(format!(
            "the lane `{}` needs a model key, and the worker has none; set {variable} and start it again",
            plan.lane
        )))
    }
}

fn same_request(item: Arc<Item>, fingerprint: &str) -> Result<Arc<Item>> {
    let reused = || {
        Error::Invalid(format!(
            "the idempotency key belongs to another request, item {}; use a new key",
            item.id
        ))
    };
    if item.request.fingerprint == fingerprint { Ok(item) } else { Err(reused()) }
}

/// A ticket's open item answers for a new submission, unless that asks for something else.
fn same_work(
    item: Arc<Item>,
    lane: Option<&str>,
    inline_lanes: &Option<String>,
    criteria: &[String],
) -> Result<Arc<Item>> {
    let open = &item.request;
    let difference = if lane.is_some_and(|lane| lane != open.lane) {
        format!("in the lane `{}`", open.lane)
    } else if inline_lanes.is_some() && *inline_lanes != open.inline_lanes {
        "with other lanes or checks".into()
    } else if !criteria.is_empty() && criteria != open.ticket.criteria {
        "with other criteria".into()
    } else {
        return Ok(item);
    };
    let fix = format!("run `gantry items cancel {}` first", item.id);
    Err(Error::Refused(format!("the ticket has an open item {difference}; {fix}")))
}

pub(super) fn request(repository: &Repository, lane: &str, ticket: Ticket, by: String) -> Request {
    let (repository, on_forge) = (repository.name.clone(), repository.forge.is_some());
    Request { repository, on_forge, lane: lane.into(), ticket, submitted_by: by, ..Request::default() }
}

pub(super) fn forge_ticket(admission: Admission, criteria: Vec<String>) -> Result<Ticket> {
    let read = admission.ticket;
    Ok(Ticket {
        number: Some(super::number_of(&read.reference)),
        outsider: !admission.author_can_write,
        ..ticket(read.title, read.body, read.labels, criteria)?
    })
}

/// Gantry's own changes of labels are undone, and criteria that came with the submission stay.
fn ticket_again(item: &Item, mut admission: Admission) -> Result<Ticket> {
    let (old, changes) = (&item.request.ticket, item.basis.plan.labels.values());
    let is_among =
        |names: &[String], label: &str| names.iter().any(|name| crate::text::same_name(name, label));
    let is_ours =
        |label: &str| changes.clone().any(|it| is_among(&it.add, label) || is_among(&it.remove, label));
    let labels = &mut admission.ticket.labels;
    labels.retain(|label| !is_ours(label));
    labels.extend(old.labels.iter().filter(|label| is_ours(label)).cloned());
    let from_checklist = ticket(old.title.clone(), old.body.clone(), Vec::new(), Vec::new())?.criteria;
    forge_ticket(admission, if old.criteria == from_checklist { Vec::new() } else { old.criteria.clone() })
}

pub(super) fn ticket(
    title: String,
    body: String,
    mut labels: Vec<String>,
    criteria: Vec<String>,
) -> Result<Ticket> {
    let clean = |text: &str| text.trim_start_matches('\u{feff}').replace("\r\n", "\n").trim_end().to_owned();
    let (title, body) = (clean(&title).trim_start().to_owned(), clean(&body));
    let mistakes = [
        (title.is_empty(), "the ticket needs a title"),
        (title.len() > MAX_TITLE_BYTES, "the title is longer than 1 KiB; move some of it to the body"),
        (body.len() > MAX_BODY_BYTES, "the body is longer than 256 KiB; shorten it, or commit the material"),
        (
            labels.len() > MAX_LABELS || labels.iter().any(|label| label.len() > MAX_TITLE_BYTES),
            "a ticket has at most 100 labels of 1 KiB",
        ),
        (
            criteria.len() > MAX_CRITERIA || criteria.iter().any(|it| it.len() > MAX_TITLE_BYTES),
            "a ticket has at most 20 criteria of 1 KiB",
        ),
    ];
    if let Some((_, why)) = mistakes.into_iter().find(|(found, _)| *found) {
        return Err(Error::Invalid(why.into()));
    }
    let mut criteria = if criteria.is_empty() { flow::criteria_in(&body) } else { criteria };
    // A longer checklist loses nothing: the rest of it becomes the last criterion.
    if criteria.len() > MAX_CRITERIA {
        let rest = criteria.split_off(MAX_CRITERIA - 1);
        criteria.push(rest.join("; "));
    }
    labels.sort();
    Ok(Ticket { title, body, labels, criteria, ..Ticket::default() })
}
