//! An issue's history: who labelled or edited it, and what closed it.

use serde::Deserialize;

use super::Gitea;
use crate::forge::admission::{Act, Evidence};
use crate::forge::rest::RepoApi;
use crate::forge::wire::{self, Time, or_default};
use crate::forge::{Result, Tracker};
use crate::pull::PullNumber;
use crate::text::same_name;
use crate::ticket::TicketRef;

/// Labelling stamps the issue just after the event, which can fall in the next second.
const LABEL_LAG_SECONDS: u64 = 2;

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    #[serde(deserialize_with = "or_default")]
    user: wire::User,
    body: String,
    created_at: Time,
    label: Option<wire::Label>,
    ref_action: String,
    ref_issue: Option<Referrer>,
}

#[derive(Deserialize)]
struct Referrer {
    number: PullNumber,
    repository: wire::Repository,
    pull_request: Option<Merge>,
}

#[derive(Deserialize)]
struct Merge {
    merged_at: Option<Time>,
}

pub async fn evidence(forge: &Gitea, reference: &TicketRef) -> Result<Evidence> {
    // The text is read first, so that the history covers every edit that is in it.
    let ticket = forge.ticket(reference).await?;
    let (mut labelled, mut edits) = (Vec::new(), Vec::new());
    for event in events(&forge.0, reference).await? {
        let act = Act { by: event.user.login, at: event.created_at.0 };
        match (event.kind.as_str(), event.label) {
            // A removal has an empty body.
            ("label", Some(label)) if event.body == "1" => labelled.push((label.name, act)),
            ("change_title", _) => edits.push(act),
            _ => {}
        }
    }
    // The API shows no edits of the body, so any later change may have been one by the author.
    edits.push(Act { by: ticket.author.clone(), at: ticket.updated_at.saturating_sub(LABEL_LAG_SECONDS) });
    Ok(Evidence { ticket, labelled, edits })
}

pub async fn closer(api: &RepoApi, ticket: &TicketRef) -> Result<Option<PullNumber>> {
    let merged = (events(api, ticket).await?.into_iter().filter(|event| event.ref_action == "closes"))
        .filter_map(|event| event.ref_issue)
        .filter(|pull| same_name(&pull.repository.full_name, &api.current_name()))
        .filter_map(|pull| Some((pull.pull_request?.merged_at?.0, pull.number)));
    Ok(merged.max().map(|(_, number)| number))
}

async fn events(api: &RepoApi, ticket: &TicketRef) -> Result<Vec<Event>> {
    api.list(&format!("issues/{}/timeline", wire::number(ticket)?)).await
}
