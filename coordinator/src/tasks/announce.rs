//! Keeps a ticket's labels and its one status comment in step with its item, and writes the item's new comments.

use crate::error::{Error, Result};
use crate::flow::{Announced, Item, Post, Woken, proposal};
use crate::forge::{Forge, Forges, Previous};
use crate::ticket::CommentId;

pub async fn announce(forges: &Forges, item: &Item, woken: Woken) -> Announced {
    let comment = match tell_tracker(forges, item, woken).await {
        Ok(comment) => comment,
        Err(error) if let Some(postponement) = error.postponement() => {
            return Announced::Postponed(postponement);
        }
        Err(error) => {
            tracing::warn!(item = %item.id, "cannot update the ticket: {error}");
            None
        }
    };
    let notice = &item.notice;
    Announced::Done {
        revision: notice.revision,
        moments: notice.moments.len(),
        posts: notice.posts.len(),
        comment,
    }
}

async fn write(forge: &Forge, Post { place, key, body, closes_pull }: &Post) -> Result<()> {
    match (place.ticket.pull(), &place.thread) {
        (Some(pull), Some(thread)) => forge.code.reply(pull, thread, key, body).await?,
        _ => drop(forge.tracker.upsert_comment(&place.ticket, key, Previous::Unknown, body).await?),
    }
    if let Some(pull) = place.ticket.pull().filter(|_| *closes_pull) {
        forge.code.close_pull(pull).await?;
    }
    Ok(())
}

async fn tell_tracker(forges: &Forges, item: &Item, woken: Woken) -> Result<Option<CommentId>> {
    let Some(forge) = forges.get(&item.request.repository) else { return Ok(None) };
    for post in &item.notice.posts {
        match write(&forge, post).await {
            Err(error) if error.may_pass() => return Err(error),
            Err(error) => tracing::warn!(item = %item.id, "cannot write a comment: {error}"),
            Ok(()) => {}
        }
    }
    let Some(ticket) = item.kind.reference() else { return Ok(None) };
    let (notice, labels) = (&item.notice, item.pending_labels());
    if !labels.add.is_empty() || !labels.remove.is_empty() {
        match forge.tracker.relabel(ticket, &labels.add, &labels.remove).await.map_err(Error::from) {
            Err(error) if error.may_pass() => return Err(error),
            Err(error) => tracing::warn!(item = %item.id, "cannot change the ticket's labels: {error}"),
            Ok(()) => {}
        }
    }
    let previous = match notice.comment.clone() {
        Some(id) => Previous::Id(id),
        // An earlier attempt may have written a comment that the item does not know of.
        None if woken == Woken::Yes || notice.retry.failures > 0 || notice.revision > 1 => Previous::Unknown,
        None => Previous::Never,
    };
    let body = proposal::status_comment(item);
    Ok(Some(forge.tracker.upsert_comment(ticket, &item.id.to_string(), previous, &body).await?))
}
