//! Issues: finding them, admitting them, and our labels and comment on them.

use std::collections::HashSet;

use async_trait::async_trait;
use http::{Method, StatusCode};
use serde_json::json;

use super::{Pages, RepoApi, RestForge, comments};
use crate::forge::reply::Reply;
use crate::forge::wire::{self, Label, escape, number};
use crate::forge::{Admission, Changes, CodeHost, Cursor, Error, Previous, Result, Tracker};
use crate::pull::{Pull, PullState};
use crate::text::{has_name, same_name};
use crate::ticket::{Comment, CommentId, Query, Ticket, TicketRef};

/// Each poll looks this many seconds behind the last, for a change that was stamped before it was visible.
const POLL_OVERLAP: u64 = 5;

#[async_trait]
impl<F: RestForge> Tracker for F {
    async fn ticket(&self, ticket: &TicketRef) -> Result<Ticket> {
        self.api().get(&format!("issues/{}", number(ticket)?)).await?.json::<wire::Issue>().map(Ticket::from)
    }

    async fn admission(&self, ticket: &TicketRef, labels: &[String]) -> Result<Admission> {
        let evidence = self.evidence(ticket).await?;
        let mut writers = HashSet::new();
        for login in evidence.people(labels) {
            if self.can_write(login).await? {
                writers.insert(login.to_owned());
            }
        }
        Ok(evidence.judge(labels, &writers))
    }

    async fn poll(&self, cursor: Option<&Cursor>) -> Result<Changes> {
        self.changes(cursor).await
    }

    async fn search(&self, query: &Query, limit: usize) -> Result<Vec<Ticket>> {
        let api = self.api();
        let mut path = format!("issues?state={}", if query.closed { "closed" } else { "open" });
        let labels: Vec<_> = query.required_labels().filter(|name| !name.contains(',')).map(escape).collect();
        if !labels.is_empty() {
            path += &format!("&labels={}", labels.join(","));
        }
        if let Some(seconds) = query.updated_since() {
            path += &format!("&{}", wire::since(seconds));
        }
        let mut pages = api.pages(&(path + (api.dialect.search_parameters)(query)))?;
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        while found.len() < limit
            && let Some(page) = pages.next::<wire::Issue>().await?
        {
            // The parameters only narrow the list, and Gitea ignores a label that it does not know.
            let tickets = page.into_iter().map(Ticket::from);
            found.extend(
                tickets.filter(|it| query.matches(&api.name, it) && seen.insert(it.reference.clone())),
            );
        }
        found.truncate(limit);
        Ok(found)
    }

    async fn relabel(&self, ticket: &TicketRef, add: &[String], remove: &[String]) -> Result<()> {
        let api = self.api();
        let present = self.add_labels(ticket, add, remove).await?;
        for label in present.iter().filter(|it| has_name(remove, &it.name) && !has_name(add, &it.name)) {
            let path = format!("issues/{}/labels/{}", number(ticket)?, (api.dialect.label_key)(label));
            let reply = api.write(Method::DELETE, &path, None).await?;
            if reply.status != StatusCode::NOT_FOUND {
                reply.ok()?;
            }
        }
        Ok(())
    }

    async fn comments(&self, ticket: &TicketRef) -> Result<Vec<Comment>> {
        comments::all(self, ticket).await
    }

    async fn login(&self) -> Result<String> {
        self.api().client.login.get_or_try_init(|| self.own_login()).await.cloned()
    }

    async fn upsert_comment(
        &self,
        ticket: &TicketRef,
        key: &str,
        previous: Previous,
        body: &str,
    ) -> Result<CommentId> {
        let api = self.api();
        let body = json!({ "body": comments::marked(key, body) });
        let list = format!("issues/{}/comments", number(ticket)?);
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
            if previous == Previous::Never { Vec::new() } else { api.list(&list).await? };
        marked.retain(|comment| comments::key_in(&comment.body) == Some(&escape(key)));
        if !marked.is_empty() {
            let login = &self.login().await?;
            if let Some(ours) = marked.iter().find(|comment| same_name(&comment.user.login, login)) {
                return write(Method::PATCH, format!("issues/comments/{}", ours.id)).await;
            }
        }
        write(Method::POST, list).await
    }

    async fn closing_pull(&self, ticket: &TicketRef) -> Result<Option<Pull>> {
        let Some(closer) = self.closer(ticket).await? else { return Ok(None) };
        Ok(Some(self.pull(closer).await?).filter(|pull| pull.state == PullState::Merged))
    }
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
        _ => api.write(Method::POST, &(path + "/labels"), Some(json!({ "labels": add }))).await?.json()?,
    };
    Ok(labels.unwrap_or_default())
}
