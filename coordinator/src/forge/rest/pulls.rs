//! A repository and its pull requests: opening one exactly once, its reviews, and the outcome of a merge.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{RepoApi, RestForge, owner_and_name};
use crate::forge::{CodeHost, Error, Location, NewPull, Quota, Result, wire};
use crate::ids::ObjectId;
use crate::pull::{Pull, PullNumber, Review, ReviewComment};
use crate::text::{clip, inert, same_name};

#[async_trait]
impl<F: RestForge> CodeHost for F {
    fn name(&self) -> &str {
        &self.api().name
    }

    fn clone_url(&self) -> String {
        format!("{}/{}.git", self.api().client.url.as_str().trim_end_matches('/'), self.api().current_name())
    }

    async fn git_authorization(&self) -> Result<SecretString> {
        let client = &self.api().client;
        let token = client.credential.token(client, &self.api().current_name()).await?;
        let login = format!("x-access-token:{}", token.expose_secret());
        Ok(format!("Basic {}", BASE64_STANDARD.encode(login)).into())
    }

    async fn locate(&self) -> Result<Location> {
        let (client, name) = (&self.api().client, self.api().current_name());
        let reply = client.get(&name, &client.endpoint(&format!("repos/{name}"))?, Duration::ZERO).await?;
        let name: String = reply.json_at("/full_name")?;
        client.note_name(self.name(), owner_and_name(&name)?);
        Ok(Location { name, archived: reply.json_at("/archived")? })
    }

    fn fork(&self, name: &str) -> Result<Arc<dyn CodeHost>> {
        Ok(self.api().client.open(name)?.code)
    }

    fn pull_ref(&self, number: PullNumber) -> String {
        format!("refs/pull/{number}/head")
    }

    async fn open_pull(&self, new: &NewPull) -> Result<Pull> {
        let api = self.api();
        let source = source(api, new);
        let is_ours = |pull: &wire::PullRequest| {
            pull.head.branch == new.branch
                && pull.head.repository().is_some_and(|head| same_name(head, &source))
                && (pull.is_open() || pull.body.contains(&new.marker))
        };
        let ours = |pulls: Vec<_>| {
            pulls.into_iter().filter(is_ours).max_by_key(|pull| (pull.is_open(), pull.number))
        };
        if let Some(pull) = ours(self.pulls_from(new).await?) {
            return pull.into_pull();
        }
        let reply = api.write(Method::POST, "pulls", Some(self.draft_request(new))).await;
        match reply.and_then(|reply| reply.json()) {
            // The reply was lost, or a rival attempt won.
            Err(error @ (Error::Transient(_) | Error::Conflict(_) | Error::Invalid(_))) => {
                ours(self.pulls_from(new).await?).ok_or(error)?.into_pull()
            }
            created => wire::PullRequest::into_pull(created?),
        }
    }

    async fn set_pull_body(&self, number: PullNumber, body: &str) -> Result<()> {
        edit(self.api(), number, json!({ "body": inert::fit_body(body) })).await
    }

    async fn pull(&self, number: PullNumber) -> Result<Pull> {
        let pull = self.api().get(&format!("pulls/{number}")).await?.json()?;
        (self.api().dialect.normalise_pull)(pull).into_pull()
    }

    async fn reviews(&self, number: PullNumber, head: ObjectId) -> Result<Vec<Review>> {
        let api = self.api();
        let mut all: Vec<wire::Review> = api.list(&format!("pulls/{number}/reviews")).await?;
        all.sort_by_key(|review| review.comment.id);
        // A person's latest decision stands, whatever they remark afterwards.
        let mut standing = BTreeMap::new();
        for review in all {
            if matches!(
                review.state.as_str(),
                "APPROVED" | "CHANGES_REQUESTED" | "REQUEST_CHANGES" | "DISMISSED"
            ) {
                standing.insert(review.comment.user.login.clone(), review);
            }
        }

        let mut reviews = Vec::new();
        for (author, review) in standing {
            let dismissed = review.dismissed || review.state == "DISMISSED";
            if dismissed || review.commit_id != Some(head.to_string()) || !self.can_write(&author).await? {
                continue;
            }
            let approved = review.state == "APPROVED";
            let lines: Vec<wire::LineComment> = match approved {
                true => Vec::new(),
                false => api.list(&format!("pulls/{number}/reviews/{}/comments", review.comment.id)).await?,
            };
            let comments = lines.into_iter().filter(|it| it.comment.user.login == author).map(|it| {
                let line = (api.dialect.comment_line)(&it).filter(|line| *line > 0);
                ReviewComment { path: it.path, line, body: it.comment.body }
            });
            reviews.push(Review {
                comments: comments.collect(),
                author,
                approved,
                body: review.comment.body,
            });
        }
        Ok(reviews)
    }

    fn quota(&self) -> Option<Quota> {
        self.api().client.quota()
    }
}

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

pub async fn edit(api: &RepoApi, number: PullNumber, fields: Value) -> Result<()> {
    api.write(Method::PATCH, &format!("pulls/{number}"), Some(fields)).await?.ok().map(drop)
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
