//! Reads what people have written on an item's ticket and pull request.

use futures::future::try_join_all;

use crate::error::{Error, Result};
use crate::flow::{self, Discussion, Heard, Item, Phase, Ticket, TicketContext};
use crate::forge::{self, Admission, Tracker};
use crate::ids::Time;
use crate::text::markdown;
use crate::ticket::{Comment, Origin, TicketRef};

type Comments = Vec<(TicketRef, Comment)>;

/// Oldest first.
async fn comments_on(tracker: &dyn Tracker, places: Vec<TicketRef>) -> Result<Comments> {
    let read = async |place: TicketRef| match tracker.comments(&place).await {
        Err(forge::Error::NotFound(_)) => Ok(Vec::new()),
        comments => Ok::<_, Error>(comments?.into_iter().map(|comment| (place.clone(), comment)).collect()),
    };
    let mut comments = try_join_all(places.into_iter().map(read)).await?.concat();
    comments.sort_by_key(|(_, comment)| comment.created_at);
    Ok(comments)
}

/// Gantry's own login, which is asked for only when a writer has mentioned someone.
async fn login_if_needed(tracker: &dyn Tracker, comments: &Comments) -> Result<Option<String>> {
    let has_mention = comments.iter().any(|(_, it)| it.origin == Origin::Writer && it.body.contains('@'));
    Ok(if has_mention { Some(tracker.login().await?) } else { None })
}

pub async fn news(tracker: &dyn Tracker, item: &Item) -> Result<Heard> {
    news_in(tracker, item, &comments_on(tracker, item.places()).await?).await
}

async fn news_in(tracker: &dyn Tracker, item: &Item, comments: &Comments) -> Result<Heard> {
    let ask = Origin::Gantry(item.ask_key());
    let current_from = match &item.phase {
        Phase::Following(following) => Some(following.since.0 / 1000),
        _ => comments.iter().find(|(_, comment)| comment.origin == ask).map(|(_, asked)| asked.created_at),
    };
    let mut heard =
        item.discussion.news(comments, login_if_needed(tracker, comments).await?.as_deref(), current_from);
    if !heard.new.is_empty() && matches!(item.phase, Phase::Waiting { .. }) {
        heard.ticket = ticket_again(tracker, item).await?;
    }
    Ok(heard)
}

/// All that a run is told besides its ticket. `item` is `None` for one that is not yet created.
pub async fn context(
    tracker: &dyn Tracker,
    repository: &str,
    ticket: &Ticket,
    item: Option<&Item>,
    asked_at: Time,
) -> Result<TicketContext> {
    let Some(own) = &ticket.reference else { return Ok(TicketContext::default()) };
    let comments = comments_on(tracker, item.map_or_else(|| vec![own.clone()], Item::places)).await?;
    let heard = match item {
        Some(item) => news_in(tracker, item, &comments).await?,
        None => Discussion::default().news(&comments, None, None),
    };
    let of_writers =
        comments.iter().filter(|(_, it)| it.origin == Origin::Writer).map(|(_, it)| it.body.as_str());
    let mut background = flow::outside_comments(&comments, asked_at);
    for link in flow::links([ticket.body.as_str()].into_iter().chain(of_writers), repository, own) {
        match tracker.ticket(&link).await {
            Err(forge::Error::NotFound(_) | forge::Error::Denied(_) | forge::Error::Invalid(_)) => {}
            issue => background.push(flow::linked_issue(&issue?)),
        }
    }
    Ok(TicketContext { heard, background })
}

/// The ticket as its page shows it.
pub fn admitted_ticket(admission: Admission, criteria: Vec<String>) -> Result<Ticket> {
    let read = admission.ticket;
    let text = Ticket::new(read.title, markdown::visible(&read.body), read.labels, criteria)
        .map_err(Error::Invalid)?;
    Ok(Ticket { reference: Some(read.reference), outsider: !admission.author_can_write, ..text })
}

/// The item's ticket as it is now, for a person who starts the item again. `None` if it is on no tracker.
pub async fn ticket_again(tracker: &dyn Tracker, item: &Item) -> Result<Option<Ticket>> {
    let Some((known, reference)) = item.kind.ticket().zip(item.kind.reference()) else { return Ok(None) };
    let mut admission = tracker.admission(reference, &[]).await?;
    admission.ticket.labels = known.without_own_changes(admission.ticket.labels, &item.policy.plan.labels);
    admitted_ticket(admission, known.given_criteria()).map(Some)
}
