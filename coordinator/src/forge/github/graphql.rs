//! What REST does not tell: who edited an issue, what closed it, and who an App's token is.

use http::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::forge::admission::{Act, Evidence};
use crate::forge::rest::RepoApi;
use crate::forge::wire::{self, Time, escape, or_default};
use crate::forge::{Error, Result};
use crate::pull::PullNumber;
use crate::text::same_name;
use crate::ticket::{Ticket, TicketRef};

/// Issues and pull requests share these fields, but no interface that has them all.
const TICKET_FIELDS: &str =
    "number title body url closed createdAt updatedAt closedAt lastEditedAt comments { totalCount }
    author { ...who } milestone { title }
    labels(first: 100) { nodes { name } } assignees(first: 100) { nodes { login } }
    userContentEdits(first: 100) { totalCount nodes { createdAt: editedAt actor: editor { ...who } } }
    timelineItems(last: 100, itemTypes: [LABELED_EVENT, RENAMED_TITLE_EVENT]) { nodes {
        ... on LabeledEvent { createdAt actor { ...who } label { name } }
        ... on RenamedTitleEvent { createdAt actor { ...who } } } }";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Nodes<T> {
    nodes: Vec<T>,
    #[serde(default)]
    total_count: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Count {
    total_count: usize,
}

#[derive(Default, Deserialize)]
struct Actor {
    #[serde(rename = "__typename")]
    kind: String,
    login: String,
}

impl Actor {
    /// As REST spells it. Without the suffix, an App could pass for the person of the same name.
    fn login(self) -> String {
        if self.kind == "Bot" { self.login + "[bot]" } else { self.login }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    created_at: Time,
    #[serde(deserialize_with = "or_default")]
    actor: Actor,
    label: Option<wire::Label>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Subject {
    number: u64,
    title: String,
    body: String,
    url: String,
    closed: bool,
    is_draft: Option<bool>,
    created_at: Time,
    updated_at: Time,
    closed_at: Option<Time>,
    last_edited_at: Option<Time>,
    #[serde(deserialize_with = "or_default")]
    author: Actor,
    milestone: Option<wire::Milestone>,
    labels: Nodes<wire::Label>,
    assignees: Nodes<wire::User>,
    comments: Count,
    user_content_edits: Nodes<Event>,
    timeline_items: Nodes<Event>,
}

/// The text and its history come in one reply, so no edit can fall between them.
pub async fn evidence(api: &RepoApi, ticket: &TicketRef) -> Result<Evidence> {
    let fields =
        format!("... on Issue {{ {TICKET_FIELDS} }} ... on PullRequest {{ isDraft {TICKET_FIELDS} }}");
    let text = about_ticket("Evidence", &fields) + " fragment who on Actor { __typename login }";
    let subject: Subject = send(api, &text, variables(api, ticket)?, "/data/repository/ticket").await?;

    let (mut labelled, mut edits) = (Vec::new(), Vec::new());
    let history = subject.user_content_edits;
    if history.nodes.is_empty() || history.nodes.len() < history.total_count {
        edits.extend(subject.last_edited_at.map(|time| Act { by: String::new(), at: time.0 }));
    }
    for event in history.nodes.into_iter().chain(subject.timeline_items.nodes) {
        let act = Act { by: event.actor.login(), at: event.created_at.0 };
        match event.label {
            Some(label) => labelled.push((label.name, act)),
            None => edits.push(act),
        }
    }
    let ticket = Ticket {
        reference: wire::reference(subject.number, &subject.is_draft),
        title: subject.title,
        body: subject.body,
        open: !subject.closed,
        draft: subject.is_draft == Some(true),
        labels: subject.labels.nodes.into_iter().map(|label| label.name).collect(),
        author: subject.author.login(),
        assignees: subject.assignees.nodes.into_iter().map(|user| user.login).collect(),
        milestone: subject.milestone.map(|milestone| milestone.title),
        has_comments: subject.comments.total_count > 0,
        url: subject.url,
        created_at: subject.created_at.0,
        updated_at: subject.updated_at.0,
        closed_at: subject.closed_at.map(|time| time.0),
    };
    Ok(Evidence { ticket, labelled, edits })
}

pub async fn closer(api: &RepoApi, ticket: &TicketRef) -> Result<Option<u64>> {
    let fields =
        "... on Issue { timelineItems(last: 1, itemTypes: [CLOSED_EVENT]) { nodes { ... on ClosedEvent {
        closer { ... on PullRequest { number repository { nameWithOwner } } ... on Commit { oid } } } } } }";
    let pointer = "/data/repository/ticket/timelineItems/nodes/0/closer";
    let closer: Value = send(api, &about_ticket("Closer", fields), variables(api, ticket)?, pointer).await?;
    if let Some(commit) = closer["oid"].as_str() {
        let pulls: Vec<Value> = api.list(&format!("commits/{}/pulls", escape(commit))).await?;
        let merged = pulls.iter().find(|pull| pull["merged_at"].is_string());
        return Ok(merged.and_then(|pull| pull["number"].as_u64()));
    }
    let repository = closer["repository"]["nameWithOwner"].as_str();
    let here = repository.is_some_and(|name| same_name(name, &api.current_name()));
    Ok(closer["number"].as_u64().filter(|_| here))
}

pub async fn viewer(api: &RepoApi) -> Result<String> {
    send(api, "query Viewer { viewer { login } }", json!({}), "/data/viewer/login").await
}

/// REST has no call for this.
pub async fn mark_ready(api: &RepoApi, number: PullNumber) -> Result<()> {
    let id: String = api.get(&format!("pulls/{number}")).await?.json_at("/node_id")?;
    let text = "mutation Ready($id: ID!) { markPullRequestReadyForReview(input: { pullRequestId: $id }) { clientMutationId } }";
    send(api, text, json!({ "id": id }), "/data").await.map(|_: Value| ())
}

fn about_ticket(operation: &str, fields: &str) -> String {
    format!(
        "query {operation}($owner: String!, $name: String!, $number: Int!) {{
            repository(owner: $owner, name: $name) {{ ticket: issueOrPullRequest(number: $number) {{ {fields} }} }} }}"
    )
}

/// For a query from [`about_ticket`].
fn variables(api: &RepoApi, ticket: &TicketRef) -> Result<Value> {
    let full_name = api.current_name();
    let (owner, name) = full_name.split_once('/').unwrap_or_default();
    Ok(json!({ "owner": owner, "name": name, "number": wire::number(ticket)? }))
}

async fn send<T: DeserializeOwned>(api: &RepoApi, text: &str, variables: Value, pointer: &str) -> Result<T> {
    // An Enterprise Server has REST at `api/v3`, and this beside it.
    let mut url = api.client.api.clone();
    url.set_path(&format!("{}/graphql", url.path().trim_end_matches('/').trim_end_matches("/v3")));
    let body = json!({ "query": text, "variables": variables });
    let reply = api.client.call(&api.current_name(), &Method::POST, &url, Some(&body), None).await?;
    // Partial data is no evidence.
    let Some(error) = reply.json_at::<Option<Value>>("/errors/0")? else { return reply.json_at(pointer) };
    Err(match error["type"].as_str() {
        Some("NOT_FOUND") => Error::NotFound(reply.message()),
        Some("FORBIDDEN" | "INSUFFICIENT_SCOPES") => Error::Denied(reply.message()),
        _ => Error::Transient(reply.message()),
    })
}
