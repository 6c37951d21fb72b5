//! Comments of every kind, read as one list, and the marker by which Gantry knows its own.

use std::collections::HashMap;

use super::RestForge;
use crate::forge::wire::{self, escape, number};
use crate::forge::{Result, Tracker};
use crate::pull::PullNumber;
use crate::text::{inert, same_name};
use crate::ticket::{Comment, CommentId, CommentKind, Origin, Thread, TicketRef};

/// GitHub numbers comments, reviews and comments on lines apart.
const REVIEW_PREFIX: &str = "review-";
const LINE_PREFIX: &str = "line-";

/// A comment's text, behind a marker that the page does not show.
pub fn marked(key: &str, body: &str) -> String {
    format!("<!-- gantry:{} -->\n\n{}", escape(key), inert::fit_body(body))
}

/// The key in a comment's marker, still escaped. Anyone can copy a marker.
pub fn key_in(body: &str) -> Option<&str> {
    Some(body.strip_prefix("<!-- gantry:")?.split_once(" -->")?.0)
}

/// The forge's own number for a thread's first comment.
pub fn root_number(thread: &Thread) -> String {
    escape(thread.root.0.trim_start_matches(LINE_PREFIX))
}

pub async fn all(forge: &impl RestForge, ticket: &TicketRef) -> Result<Vec<Comment>> {
    let path = format!("issues/{}/comments", number(ticket)?);
    let (plain, of_reviews) = tokio::try_join!(forge.api().list::<wire::Comment>(&path), async {
        match ticket.pull() {
            Some(number) => of_reviews(forge, number).await,
            None => Ok(Vec::new()),
        }
    })?;
    let plain = plain.into_iter().map(|comment| read(comment, "", CommentKind::Plain));
    let mut comments: Vec<_> = plain.chain(of_reviews).filter(|it| !it.body.trim().is_empty()).collect();
    for comment in &mut comments {
        comment.origin = match key_in(&comment.body) {
            Some(key) if same_name(&comment.author, &forge.login().await?) => Origin::Gantry(key.into()),
            None if forge.can_write(&comment.author).await? => Origin::Writer,
            _ => Origin::Outsider,
        };
    }
    Ok(comments)
}

async fn of_reviews(forge: &impl RestForge, number: PullNumber) -> Result<Vec<Comment>> {
    let mut reviews: Vec<wire::Review> = forge.api().list(&format!("pulls/{number}/reviews")).await?;
    // A personal token sees its owner's drafts.
    reviews.retain(|review| review.state != "PENDING");
    if reviews.is_empty() {
        return Ok(Vec::new());
    }
    let kind = |review: &wire::Review| match review.state.as_str() {
        "APPROVED" => CommentKind::Approval,
        _ => CommentKind::Review,
    };
    let by_id: HashMap<_, _> = reviews.iter().map(|review| (review.comment.id, review)).collect();
    let mut comments: Vec<_> =
        reviews.iter().map(|review| read(review.comment.clone(), REVIEW_PREFIX, kind(review))).collect();
    for line in forge.line_comments(number, &reviews).await? {
        let Some(review) = line.pull_request_review_id.and_then(|id| by_id.get(&id)) else { continue };
        let root = CommentId(format!("{LINE_PREFIX}{}", line.in_reply_to_id.unwrap_or(line.comment.id)));
        let thread = Some(Thread { root, path: line.path, line: line.line.or(line.original_line) });
        let comment = read(line.comment, LINE_PREFIX, kind(review));
        // A draft becomes a comment when its review is submitted, so only a later change is an edit.
        let created_at = comment.created_at.max(review.comment.created_at.map_or(0, |time| time.0));
        comments.push(Comment { thread, created_at, ..comment });
    }
    Ok(comments)
}

fn read(comment: wire::Comment, prefix: &str, kind: CommentKind) -> Comment {
    let created_at = comment.created_at.map_or(0, |time| time.0);
    Comment {
        id: CommentId(format!("{prefix}{}", comment.id)),
        author: comment.user.login,
        origin: Origin::Outsider,
        kind,
        body: comment.body,
        created_at,
        updated_at: comment.updated_at.map_or(created_at, |time| time.0),
        thread: None,
    }
}
