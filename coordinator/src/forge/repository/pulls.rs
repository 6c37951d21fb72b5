//! Pull requests: opening one exactly once, its reviews, and merging it.

use std::collections::BTreeMap;

use http::Method;
use serde_json::json;

use super::{Repository, per_forge};
use crate::forge::{Error, Forge, Kind, Result, gitea, github, inert, same_name, types::*, wire};

pub async fn open(repository: &Repository, new: &NewPull) -> Result<Pull> {
    let kind = repository.host.kind;
    let source = &repository.host.current_name(new.fork.as_deref().unwrap_or(repository.name()));
    let (owner, _) = source.split_once('/').unwrap_or_default();
    let find = async || {
        let mut pulls = per_forge!(pulls_from(repository, source, new))?;
        pulls.retain(|pull| {
            pull.head.branch(kind) == new.branch
                && pull.head.repository().is_some_and(|head| same_name(head, source))
                && (pull.is_open() || pull.body.contains(&new.marker))
        });
        let pulls = pulls.into_iter().map(|pull| pull.into_pull(kind));
        Ok::<_, Error>(pulls.max_by_key(|pull| (pull.state == PullState::Open, pull.number)))
    };
    if let Some(pull) = find().await? {
        return Ok(pull);
    }

    let title = crate::text::clip(&new.title, inert::MAX_TITLE);
    let head = if new.fork.is_some() { format!("{owner}:{}", new.branch) } else { new.branch.clone() };
    let mut body =
        json!({ "title": title, "body": inert::fit_body(&new.body), "head": head, "base": new.base });
    match kind {
        Kind::Gitea => body["title"] = format!("WIP: {title}").into(),
        Kind::GitHub => body["draft"] = true.into(),
    }
    if kind == Kind::GitHub && new.fork.is_some() {
        body["head_repo"] = source.as_str().into();
        // Only a person who owns the fork may grant this, and GitHub assumes it.
        body["maintainer_can_modify"] = false.into();
    }
    let created = repository.write(Method::POST, "pulls", Some(body)).await;
    match created.and_then(|reply| reply.json::<wire::PullRequest>()) {
        Ok(pull) => Ok(pull.into_pull(kind)),
        // The reply was lost, or a rival attempt won.
        Err(error @ (Error::Transient(_) | Error::Conflict(_) | Error::Invalid(_))) => {
            find().await?.ok_or(error)
        }
        Err(error) => Err(error),
    }
}

pub async fn reviews(repository: &Repository, number: u64, head: &str) -> Result<Vec<Review>> {
    let mut all: Vec<wire::Review> = repository.list(&format!("pulls/{number}/reviews")).await?;
    all.sort_by_key(|review| review.comment.id);
    // A person's latest decision stands, whatever they remark afterwards.
    let mut standing = BTreeMap::new();
    for review in all {
        if matches!(review.state.as_str(), "APPROVED" | "CHANGES_REQUESTED" | "REQUEST_CHANGES" | "DISMISSED")
        {
            standing.insert(review.comment.user.login.clone(), review);
        }
    }

    let mut reviews = Vec::new();
    for (author, review) in standing {
        let dismissed = review.dismissed || review.state == "DISMISSED";
        if dismissed || review.commit_id.as_deref() != Some(head) || !repository.can_write(&author).await? {
            continue;
        }
        let (id, approved) = (review.comment.id, review.state == "APPROVED");
        let lines: Vec<wire::LineComment> = match approved {
            true => Vec::new(),
            false => repository.list(&format!("pulls/{number}/reviews/{id}/comments")).await?,
        };
        let comments = (lines.into_iter().filter(|line| line.comment.user.login == author))
            .map(|line| line.into_comment(repository.host.kind))
            .collect();
        reviews.push(Review { author, approved, body: review.comment.body, comments });
    }
    Ok(reviews)
}

pub async fn merge(repository: &Repository, number: u64, head: &str, method: MergeMethod) -> Result<String> {
    let outcome = per_forge!(merge(repository, &format!("pulls/{number}/merge"), head, method));
    if let Ok(Some(commit)) = outcome {
        return Ok(commit);
    }
    // Whatever the reply was, the pull request knows best.
    let pull = repository.pull(number).await?;
    if pull.head_sha != head {
        return Err(Error::Conflict(format!("the head of pull request {number} moved to {}", pull.head_sha)));
    }
    let unconfirmed = || Error::Transient(format!("pull request {number} does not show as merged yet"));
    pull.merge_commit.ok_or_else(|| outcome.err().unwrap_or_else(unconfirmed))
}
