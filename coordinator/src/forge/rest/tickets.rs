//! Issues: finding them, admitting them, and our labels and comment on them.

use std::collections::HashSet;

use http::{Method, StatusCode};
use serde_json::json;

use super::{Access, Pages, RepoApi};
use crate::forge::admission::Evidence;
use crate::forge::reply::Reply;
use crate::forge::wire::{self, Label, escape, number};
use crate::forge::{Admission, Changes, Cursor, Error, Previous, Result};
use crate::text::{has_name, inert, same_name};
use crate::ticket::{CommentId, Query, Ticket, TicketRef};

/// Each poll looks this many seconds behind the last, for a change that was stamped before it was visible.
const POLL_OVERLAP: u64 = 5;

pub async fn read(api: &RepoApi, ticket: &TicketRef) -> Result<Ticket> {
    api.get(&format!("issues/{}", number(ticket)?)).await?.json::<wire::Issue>().map(Ticket::from)
}

pub async fn admit(access: &dyn Access, evidence: Evidence, labels: &[String]) -> Result<Admission> {
    let mut writers = HashSet::new();
    for login in evidence.people(labels) {
        if access.can_write(login).await? {
            writers.insert(login.to_owned());
        }
    }
    Ok(evidence.judge(labels, &writers))
}

/// Finishes a poll whose first `reply` listed the issues `first`.
pub async fn changes(
    reply: &Reply,
    first: Vec<wire::Issue>,
    mut rest: Pages<'_>,
    cursor: Option<&Cursor>,
) -> Result<Changes> {
    let mut tickets: Vec<_> = first.into_iter().map(Ticket::from).collect();
    let since = cursor.map_or(0, |cursor| cursor.since);
    while tickets.last().is_none_or(|oldest| oldest.updated_at >= since)
        && let Some(page) = rest.next::<wire::Issue>().await?
    {
        tickets.extend(page.into_iter().map(Ticket::from));
    }
    let mut seen = HashSet::new();
    tickets.retain(|it| {
        it.updated_at >= since && (cursor.is_some() || it.open) && seen.insert(it.reference.clone())
    });
    let etag = reply.header("etag").map(str::to_owned);
    Ok(Changes { tickets, cursor: Cursor { since: reply.date().saturating_sub(POLL_OVERLAP), etag } })
}

/// `parameters` are those that only this forge's list takes, each after a `&`.
pub async fn search(api: &RepoApi, query: &Query, parameters: &str, limit: usize) -> Result<Vec<Ticket>> {
    let mut path = format!("issues?state={}", if query.closed { "closed" } else { "open" });
    let labels: Vec<_> = query.required_labels().filter(|name| !name.contains(',')).map(escape).collect();
    if !labels.is_empty() {
        path += &format!("&labels={}", labels.join(","));
    }
    if let Some(seconds) = query.updated_since() {
        path += &format!("&{}", wire::since(seconds));
    }
    let mut pages = api.pages(&(path + parameters))?;
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    while found.len() < limit
        && let Some(page) = pages.next::<wire::Issue>().await?
    {
        // The parameters only narrow the list, and Gitea ignores a label that it does not know.
        let tickets = page.into_iter().map(Ticket::from);
        found.extend(tickets.filter(|it| query.matches(&api.name, it) && seen.insert(it.reference.clone())));
    }
    found.truncate(limit);
    Ok(found)
}

/// Returns all of the ticket's labels, unless there is nothing to add or remove.
pub async fn add_labels(
    api: &RepoApi,
    ticket: &TicketRef,
    add: &[String],
    remove: &[String],
) -> Result<Vec<Label>> {
    let path = format!("issues/{}", number(ticket)?);
    let labels: Option<_> = match (add, remove) {
        ([], []) => None,
        ([], _) => api.get(&path).await?.json_at("/labels")?,
        _ => api
            .write(Method::POST, &format!("{path}/labels"), Some(json!({ "labels": add })))
            .await?
            .json()?,
    };
    Ok(labels.unwrap_or_default())
}

/// Removes those of the `present` labels that are in `remove` and not in `keep`.
pub async fn remove_labels(
    api: &RepoApi,
    ticket: &TicketRef,
    present: &[Label],
    keep: &[String],
    remove: &[String],
    key_of: fn(&Label) -> String,
) -> Result<()> {
    for label in present.iter().filter(|label| has_name(remove, &label.name) && !has_name(keep, &label.name))
    {
        let path = format!("issues/{}/labels/{}", number(ticket)?, key_of(label));
        let reply = api.write(Method::DELETE, &path, None).await?;
        if reply.status != StatusCode::NOT_FOUND {
            reply.ok()?;
        }
    }
    Ok(())
}

/// `own_login` is awaited only if the login is needed and not yet known.
pub async fn upsert_comment(
    api: &RepoApi,
    ticket: &TicketRef,
    key: &str,
    previous: Previous,
    body: &str,
    own_login: impl Future<Output = Result<String>>,
) -> Result<CommentId> {
    let marker = format!("<!-- gantry:{} -->", escape(key));
    let body = json!({ "body": format!("{marker}\n\n{}", inert::fit_body(body)) });
    let comments = format!("issues/{}/comments", number(ticket)?);
    let write = async |method, path: String| {
        let id: u64 = api.write(method, &path, Some(body.clone())).await?.json_at("/id")?;
        Ok(CommentId(id.to_string()))
    };

    if let Previous::Id(id) = &previous {
        match write(Method::PATCH, format!("issues/comments/{}", escape(&id.0))).await {
            // Someone deleted it, and an earlier attempt may have replaced it already.
            Err(Error::NotFound(_)) => {}
            outcome => return outcome,
        }
    }
    let mut marked: Vec<wire::Comment> =
        if previous == Previous::Never { Vec::new() } else { api.list(&comments).await? };
    marked.retain(|comment| comment.body.starts_with(&marker));
    if !marked.is_empty() {
        // Anyone can copy the marker.
        let login = api.client.login.get_or_try_init(|| own_login).await?;
        if let Some(ours) = marked.iter().find(|comment| same_name(&comment.user.login, login)) {
            return write(Method::PATCH, format!("issues/comments/{}", ours.id)).await;
        }
    }
    write(Method::POST, comments).await
}
