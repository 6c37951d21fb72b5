//! Issues: finding them, admitting them, and our labels and comment on them.

use std::collections::HashSet;

use http::{Method, StatusCode};
use serde_json::json;

use super::{Repository, per_forge};
use crate::forge::wire::{self, Time, escape};
use crate::forge::{Error, Kind, Query, Result, gitea, github, inert, same_name, types::*};

/// Each poll looks this many seconds behind the last, for a change that was stamped before it was visible.
const POLL_OVERLAP: u64 = 5;

pub async fn admission(repository: &Repository, number: u64, labels: &[String]) -> Result<Admission> {
    let evidence = per_forge!(evidence(repository, number))?;
    let mut writers = HashSet::new();
    for login in evidence.people(labels) {
        if repository.can_write(login).await? {
            writers.insert(login.to_owned());
        }
    }
    Ok(evidence.judge(labels, &writers))
}

pub async fn poll(repository: &Repository, cursor: Option<&Cursor>) -> Result<Changes> {
    let kind = repository.host.kind;
    let mut pages = repository.pages(&match (kind, cursor) {
        // The address never varies, so its ETag holds for as long as nothing changes.
        (Kind::GitHub, _) => "issues?state=all&sort=updated&direction=desc".into(),
        (Kind::Gitea, Some(cursor)) => {
            format!("issues?state=all&since={}", escape(&Time(cursor.since).rfc3339()))
        }
        (Kind::Gitea, None) => "issues?state=open".into(),
    })?;
    let etag = cursor.and_then(|cursor| cursor.etag.as_deref());
    let reply =
        repository.host.call(&repository.current_name(), &Method::GET, &pages.first, None, etag).await?;
    if let (StatusCode::NOT_MODIFIED, Some(cursor)) = (reply.status, cursor) {
        return Ok(Changes { tickets: Vec::new(), cursor: cursor.clone() });
    }

    let mut tickets: Vec<_> = pages.accept::<wire::Issue>(&reply)?.into_iter().map(Ticket::from).collect();
    let since = cursor.map_or(0, |cursor| cursor.since);
    if kind == Kind::GitHub && cursor.is_none() && reply.next_query().is_some() {
        pages = repository.pages("issues?state=open")?;
    }
    while tickets.last().is_none_or(|oldest| oldest.updated_at >= since)
        && let Some(page) = pages.next::<wire::Issue>().await?
    {
        tickets.extend(page.into_iter().map(Ticket::from));
    }
    let mut seen = HashSet::new();
    tickets.retain(|ticket| {
        ticket.updated_at >= since && (cursor.is_some() || ticket.open) && seen.insert(ticket.number)
    });
    let etag = reply.header("etag").map(str::to_owned);
    Ok(Changes { tickets, cursor: Cursor { since: reply.date().saturating_sub(POLL_OVERLAP), etag } })
}

pub async fn search(repository: &Repository, query: &Query, limit: usize) -> Result<Vec<Ticket>> {
    let mut pages = repository.pages(&format!("issues?{}", query.list_parameters(repository.host.kind)))?;
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    while found.len() < limit
        && let Some(page) = pages.next::<wire::Issue>().await?
    {
        // The parameters only narrow the list, and Gitea ignores a label that it does not know.
        let tickets = page.into_iter().map(Ticket::from);
        found.extend(
            tickets
                .filter(|ticket| query.matches(&repository.known_as, ticket) && seen.insert(ticket.number)),
        );
    }
    found.truncate(limit);
    Ok(found)
}

pub async fn relabel(repository: &Repository, number: u64, add: &[String], remove: &[String]) -> Result<()> {
    let path = format!("issues/{number}/labels");
    let named = |names: &[String], label: &wire::Label| names.iter().any(|name| same_name(name, &label.name));
    let attach = || async {
        let reply = repository.write(Method::POST, &path, Some(json!({ "labels": add }))).await?;
        Ok::<_, Error>(reply.json::<Option<Vec<wire::Label>>>()?.unwrap_or_default())
    };
    let missing = |present: &[wire::Label]| -> Vec<&String> {
        add.iter().filter(|name| !present.iter().any(|label| same_name(name, &label.name))).collect()
    };

    let mut present = match (add, remove) {
        ([], []) => return Ok(()),
        ([], _) => repository
            .get(&format!("issues/{number}"))
            .await?
            .json_at::<Option<_>>("/labels")?
            .unwrap_or_default(),
        _ => attach().await?,
    };
    // GitHub creates a label that it does not know, and Gitea ignores it.
    if repository.host.kind == Kind::Gitea && !missing(&present).is_empty() {
        let _one_at_a_time = repository.host.creating_labels.lock().await;
        for name in missing(&attach().await?) {
            let label = json!({ "name": name, "color": "#ededed" });
            repository.write(Method::POST, "labels", Some(label)).await?.ok()?;
        }
        present = attach().await?;
    }
    for label in present.iter().filter(|label| named(remove, label) && !named(add, label)) {
        let key = match repository.host.kind {
            Kind::GitHub => escape(&label.name),
            Kind::Gitea => label.id.to_string(),
        };
        let reply = repository.write(Method::DELETE, &format!("{path}/{key}"), None).await?;
        if reply.status != StatusCode::NOT_FOUND {
            reply.ok()?;
        }
    }
    Ok(())
}

pub async fn upsert_comment(
    repository: &Repository,
    number: u64,
    key: &str,
    previous: Previous,
    body: &str,
) -> Result<u64> {
    let marker = format!("<!-- gantry:{} -->", escape(key));
    let body = json!({ "body": format!("{marker}\n\n{}", inert::fit_body(body)) });
    let comments = format!("issues/{number}/comments");
    let edit = async |id: u64| {
        repository
            .write(Method::PATCH, &format!("issues/comments/{id}"), Some(body.clone()))
            .await?
            .ok()
            .map(|_| id)
    };

    if let Previous::Id(id) = previous {
        match edit(id).await {
            // Someone deleted it, and an earlier attempt may have replaced it already.
            Err(Error::NotFound(_)) => {}
            outcome => return outcome,
        }
    }
    if previous != Previous::Never {
        for comment in repository.list::<wire::Comment>(&comments).await? {
            // Anyone can copy the marker.
            if comment.body.starts_with(&marker)
                && same_name(&comment.user.login, own_login(repository).await?)
            {
                return edit(comment.id).await;
            }
        }
    }
    repository.write(Method::POST, &comments, Some(body.clone())).await?.json_at("/id")
}

async fn own_login(repository: &Repository) -> Result<&str> {
    let host = &repository.host;
    let ask = || async {
        match host
            .call(&repository.current_name(), &Method::GET, &host.endpoint("user")?, None, None)
            .await?
            .json_at("/login")
        {
            // The token of an App, or of Actions, is no user.
            Err(Error::Denied(_)) if host.kind == Kind::GitHub => github::viewer(repository).await,
            login => login,
        }
    };
    host.login.get_or_try_init(ask).await.map(String::as_str)
}
