//! Where Gitea goes its own way.

use std::collections::HashMap;
use std::time::Duration;

use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::admission::{Act, Evidence};
use super::repository::Repository;
use super::wire::{self, Time, escape, or_default};
use super::{Check, Ci, Error, Forge, MergeMethod, NewPull, Required, Result, same_name};
use crate::ci;

/// After a push to either side, Gitea takes a moment to check a pull request again.
const MERGE_TRIES: u32 = 12;
const MERGE_RETRY: Duration = Duration::from_millis(400);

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
    number: u64,
    repository: wire::Repository,
    pull_request: Option<Merge>,
}

#[derive(Deserialize)]
struct Merge {
    merged_at: Option<Time>,
}

#[derive(Deserialize)]
struct Branch {
    enable_status_check: bool,
    #[serde(deserialize_with = "or_default")]
    status_check_contexts: Vec<String>,
    required_approvals: u64,
    user_can_merge: bool,
    user_can_push: bool,
}

/// For a token that may not ask about roles, which only administrators may.
/// Gitea lets issues be assigned to writers, and to the members of teams that can read pull requests.
pub async fn can_write(repository: &Repository, login: &str) -> Result<bool> {
    #[derive(Deserialize)]
    struct Team {
        name: String,
        units_map: HashMap<String, String>,
    }

    let assignees: Vec<wire::User> = repository.get_stable("assignees").await?.json()?;
    if !assignees.iter().any(|user| same_name(&user.login, login)) {
        return Ok(false);
    }
    let reply = repository.get_stable("teams").await?;
    let owned_by_a_person = reply.status == StatusCode::METHOD_NOT_ALLOWED;
    let teams: Vec<Team> = if owned_by_a_person { Vec::new() } else { reply.json()? };
    let writes = |access: &String| !matches!(access.as_str(), "read" | "none");
    let assignable = |team: &Team| {
        team.units_map.values().any(writes)
            || team.units_map.get("repo.pulls").is_some_and(|access| access == "read")
    };
    match teams.iter().find(|team| assignable(team) && !team.units_map.get("repo.code").is_some_and(writes)) {
        None => Ok(true),
        Some(team) => Err(Error::Denied(format!(
            "writers of {} cannot be told from members of the team {:?}; make the token's user an administrator \
             of the repository",
            repository.current_name(),
            team.name
        ))),
    }
}

pub async fn evidence(repository: &Repository, number: u64) -> Result<Evidence> {
    // The text is read first, so that the history covers every edit that is in it.
    let ticket = repository.ticket(number).await?;
    let (mut labelled, mut edits) = (Vec::new(), Vec::new());
    for event in repository.list::<Event>(&format!("issues/{number}/timeline")).await? {
        let act = Act { by: event.user.login, at: event.created_at.0 };
        match (event.kind.as_str(), event.label) {
            // A removal has an empty body.
            ("label", Some(label)) if event.body == "1" => labelled.push((label.name, act)),
            ("change_title", _) => edits.push(act),
            _ => {}
        }
    }
    // The API shows no edits of the body, so any later change may have been one by the author.
    // Labelling stamps the issue just after the event, which can fall in the next second.
    edits.push(Act { by: ticket.author.clone(), at: ticket.updated_at.saturating_sub(2) });
    Ok(Evidence { ticket, labelled, edits })
}

pub async fn closer(repository: &Repository, number: u64) -> Result<Option<u64>> {
    let events = repository.list::<Event>(&format!("issues/{number}/timeline")).await?;
    let merged = (events.into_iter().filter(|event| event.ref_action == "closes"))
        .filter_map(|event| event.ref_issue)
        .filter(|pull| same_name(&pull.repository.full_name, &repository.current_name()))
        .filter_map(|pull| Some((pull.pull_request?.merged_at?.0, pull.number)));
    Ok(merged.max().map(|(_, number)| number))
}

pub async fn pulls_from(
    repository: &Repository,
    source: &str,
    new: &NewPull,
) -> Result<Vec<wire::PullRequest>> {
    let path = format!("pulls/{}/{}", escape(&new.base), escape(&format!("{source}:{}", new.branch)));
    match repository.get(&path).await?.json::<wire::PullRequest>() {
        Err(Error::NotFound(_)) => Ok(Vec::new()),
        // That call gives the oldest, which may hide an open one, or one that has just been closed.
        Ok(closed) if !closed.is_open() => {
            let mut pulls = repository.list("pulls?state=open").await?;
            let recent = repository.pages("pulls?state=closed&sort=recentupdate")?.next().await?;
            pulls.extend(recent.into_iter().flatten().chain([closed]));
            Ok(pulls)
        }
        open => Ok(vec![open?]),
    }
}

pub async fn ci(repository: &Repository, head: &str, base: &str) -> Result<Ci> {
    // The combined status covers one page only. Oldest first, so that a new status shifts no page.
    let statuses: Vec<wire::Status> =
        repository.list(&format!("commits/{head}/statuses?sort=leastindex")).await?;
    let statuses = ci::newest(statuses, |status| status.id, |status| status.context.clone());
    let branch = branch(repository, base).await?;
    let required = branch.status_check_contexts.into_iter().filter(|_| branch.enable_status_check);
    Ok(Ci {
        checks: statuses.into_iter().map(Check::from).collect(),
        required: required.map(|name| Required { name, glob: true, app_id: None }).collect(),
        required_unknown: false,
    })
}

/// A draft is a pull request whose title has one of these prefixes.
pub async fn mark_ready(repository: &Repository, path: &str) -> Result<()> {
    let title: String = repository.get(path).await?.json_at("/title")?;
    let title = title.trim_start_matches("WIP:").trim_start_matches("[WIP]").trim_start();
    repository.write(Method::PATCH, path, Some(json!({ "title": title }))).await?.ok().map(drop)
}

/// Gitea's reply does not name the commit.
pub async fn merge(
    repository: &Repository,
    path: &str,
    head: &str,
    method: MergeMethod,
) -> Result<Option<String>> {
    let body = json!({ "Do": method, "head_commit_id": head });
    let mut tries = 1;
    loop {
        let reply = repository.write(Method::POST, path, Some(body.clone())).await?;
        // A lasting conflict gets the same answer, so the tries are counted.
        if tries == MERGE_TRIES || !reply.message().contains("try again later") {
            return reply.ok().map(|_| None);
        }
        tries += 1;
        tokio::time::sleep(MERGE_RETRY).await;
    }
}

pub async fn could_merge_unreviewed(repository: &Repository, base: &str) -> Result<Option<bool>> {
    let branch = branch(repository, base).await?;
    Ok(Some(branch.user_can_push || (branch.user_can_merge && branch.required_approvals == 0)))
}

async fn branch(repository: &Repository, name: &str) -> Result<Branch> {
    repository.get_stable(&format!("branches/{}", escape(name))).await?.json()
}
