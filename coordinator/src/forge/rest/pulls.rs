//! Pull requests: opening one exactly once, its reviews, and the outcome of a merge.

use std::collections::BTreeMap;

use http::Method;
use serde_json::{Value, json};

use super::{Access, RepoApi};
use crate::forge::{Error, NewPull, Result, wire};
use crate::ids::ObjectId;
use crate::pull::{Pull, PullNumber, Review, ReviewComment};
use crate::text::{clip, inert, same_name};

/// The repository that has the branch.
pub fn source(api: &RepoApi, new: &NewPull) -> String {
    api.client.current_name(new.fork.as_deref().unwrap_or(&api.name))
}

/// `owner:branch`.
pub fn qualified_branch(api: &RepoApi, new: &NewPull) -> String {
    format!("{}:{}", source(api, new).split('/').next().unwrap_or_default(), new.branch)
}

/// What both forges need to open a pull request.
pub fn request(api: &RepoApi, new: &NewPull, title_prefix: &str) -> Value {
    let title = format!("{title_prefix}{}", clip(&new.title, inert::MAX_TITLE));
    let head = if new.fork.is_some() { qualified_branch(api, new) } else { new.branch.clone() };
    json!({ "title": title, "body": inert::fit_body(&new.body), "head": head, "base": new.base })
}

/// Sends `request`, unless the pull request is already among the `candidates`.
pub async fn open<F: Future<Output = Result<Vec<wire::PullRequest>>>>(
    api: &RepoApi,
    new: &NewPull,
    request: Value,
    candidates: impl Fn() -> F,
) -> Result<Pull> {
    let source = source(api, new);
    let is_ours = |pull: &wire::PullRequest| {
        pull.head.branch == new.branch
            && pull.head.repository().is_some_and(|head| same_name(head, &source))
            && (pull.is_open() || pull.body.contains(&new.marker))
    };
    let ours =
        |pulls: Vec<_>| pulls.into_iter().filter(is_ours).max_by_key(|pull| (pull.is_open(), pull.number));
    if let Some(pull) = ours(candidates().await?) {
        return pull.into_pull();
    }
    match api.write(Method::POST, "pulls", Some(request)).await.and_then(|reply| reply.json()) {
        // The reply was lost, or a rival attempt won.
        Err(error @ (Error::Transient(_) | Error::Conflict(_) | Error::Invalid(_))) => {
            ours(candidates().await?).ok_or(error)?.into_pull()
        }
        created => wire::PullRequest::into_pull(created?),
    }
}

pub async fn edit(api: &RepoApi, number: PullNumber, fields: Value) -> Result<()> {
    api.write(Method::PATCH, &format!("pulls/{number}"), Some(fields)).await?.ok().map(drop)
}

pub async fn reviews(
    api: &RepoApi,
    access: &dyn Access,
    number: PullNumber,
    head: ObjectId,
    line_of: fn(&wire::LineComment) -> Option<u64>,
) -> Result<Vec<Review>> {
    let mut all: Vec<wire::Review> = api.list(&format!("pulls/{number}/reviews")).await?;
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
        if dismissed || review.commit_id != Some(head.to_string()) || !access.can_write(&author).await? {
            continue;
        }
        let approved = review.state == "APPROVED";
        let lines: Vec<wire::LineComment> = match approved {
            true => Vec::new(),
            false => api.list(&format!("pulls/{number}/reviews/{}/comments", review.comment.id)).await?,
        };
        let comments = lines.into_iter().filter(|it| it.comment.user.login == author).map(|it| {
            let line = line_of(&it).filter(|line| *line > 0);
            ReviewComment { path: it.path, line, body: it.comment.body }
        });
        reviews.push(Review { comments: comments.collect(), author, approved, body: review.comment.body });
    }
    Ok(reviews)
}

/// The outcome of a merge, read off the pull request afterwards. An attempt that failed may still have merged it.
pub fn merge_outcome(pull: Pull, head: ObjectId, failure: Option<Error>) -> Result<ObjectId> {
    let number = pull.number;
    if pull.head != head {
        return Err(Error::Conflict(format!("the head of pull request {number} moved to {}", pull.head)));
    }
    let unconfirmed = || Error::Transient(format!("pull request {number} does not show as merged yet"));
    pull.merge_commit.ok_or_else(|| failure.unwrap_or_else(unconfirmed))
}
