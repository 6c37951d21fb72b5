//! A repository and its pull requests: opening one exactly once, its reviews, and the outcome of a merge.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{RepoApi, RestForge, comments, owner_and_name};
use crate::forge::{CodeHost, Error, Location, NewPull, Quota, Result, section, wire};
use crate::ids::ObjectId;
use crate::pull::{Pull, PullNumber, Review};
use crate::text::{clip, inert, same_name};
use crate::ticket::{Origin, Thread, TicketRef};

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
        let pull: wire::PullRequest = self.api().get(&format!("pulls/{number}")).await?.json()?;
        let Some(body) = section::replace(&pull.body, body) else {
            tracing::warn!("the body of {}#{number} is too long to add to, and stays as it is", self.name());
            return Ok(());
        };
        edit(self.api(), number, json!({ "body": body })).await
    }

    async fn request_review(&self, number: PullNumber, login: &str) -> Result<()> {
        let path = format!("pulls/{number}/requested_reviewers");
        self.api().write(Method::POST, &path, Some(json!({ "reviewers": [login] }))).await?.ok().map(drop)
    }

    async fn close_pull(&self, number: PullNumber) -> Result<()> {
        edit(self.api(), number, json!({ "state": "closed" })).await
    }

    async fn reply(&self, number: PullNumber, thread: &Thread, key: &str, body: &str) -> Result<()> {
        let ours = Origin::Gantry(wire::escape(key));
        if comments::all(self, &TicketRef::Pull(number)).await?.iter().any(|it| it.origin == ours) {
            return Ok(());
        }
        let (path, request) = self.reply_request(number, thread, comments::marked(key, body));
        self.api().write(Method::POST, &path, Some(request)).await?.ok().map(drop)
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
            reviews.push(Review { author, approved: review.state == "APPROVED" });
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
    json!({ "title": title, "body": section::marked(&new.body), "head": head, "base": new.base })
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
