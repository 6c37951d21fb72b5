//! GitHub, as a tracker and a code host.

mod app;
mod checks;
mod graphql;

use std::sync::Arc;

use async_trait::async_trait;
use http::{Method, StatusCode};
use secrecy::SecretString;
use serde_json::json;
use url::Url;

use super::client::{Client, Driver, configured_token};
use super::rest::{Paging, RepoApi, pulls, tickets, webhook};
use super::wire::{self, escape};
use super::{CodeHost, Error, Forge, Result, Tracker, types::*};
use crate::ci::{Check, Ci};
use crate::ids::ObjectId;
use crate::pull::{Pull, PullNumber, PullState, Review};
use crate::text::inert;
use crate::ticket::{CommentId, Query, Ticket, TicketRef};

pub static DRIVER: Driver = Driver {
    usual_api,
    credential: |config| match (&config.token, &config.app) {
        (None, Some(app)) => Ok(Box::new(app::App::new(app)?)),
        _ => configured_token(config),
    },
    headers: &[("accept", "application/vnd.github+json"), ("x-github-api-version", "2022-11-28")],
    open,
    verify_webhook: webhook::verify,
};

static PAGING: Paging =
    Paging { first: &[("per_page", "100")], next: |_, reply, _| reply.next_query().map(str::to_owned) };

struct GitHub(RepoApi);

fn usual_api(url: &Url) -> String {
    match url.host_str().unwrap_or_default() {
        host if host == "github.com" || host.ends_with(".ghe.com") => format!("https://api.{host}"),
        _ => format!("{}/api/v3", url.as_str().trim_end_matches('/')),
    }
}

fn open(client: Arc<Client>, name: &str) -> Result<Forge> {
    Ok(Forge::new(GitHub(RepoApi::new(client, name, &PAGING)?)))
}

#[async_trait]
impl Tracker for GitHub {
    async fn ticket(&self, ticket: &TicketRef) -> Result<Ticket> {
        tickets::read(&self.0, ticket).await
    }

    async fn admission(&self, ticket: &TicketRef, labels: &[String]) -> Result<Admission> {
        tickets::admit(&self.0, graphql::evidence(&self.0, ticket).await?, labels).await
    }

    async fn poll(&self, cursor: Option<&Cursor>) -> Result<Changes> {
        // The address never varies, so its ETag matches for as long as nothing changes.
        let mut pages = self.0.pages("issues?state=all&sort=updated&direction=desc")?;
        let reply = self.0.fetch(&pages.first, cursor.and_then(|cursor| cursor.etag.as_deref())).await?;
        if let (StatusCode::NOT_MODIFIED, Some(cursor)) = (reply.status, cursor) {
            return Ok(Changes { tickets: Vec::new(), cursor: cursor.clone() });
        }
        let first = pages.accept(&reply)?;
        if cursor.is_none() && reply.next_query().is_some() {
            pages = self.0.pages("issues?state=open")?;
        }
        tickets::changes(&reply, first, pages, cursor).await
    }

    async fn search(&self, query: &Query, limit: usize) -> Result<Vec<Ticket>> {
        tickets::search(&self.0, query, "", limit).await
    }

    async fn relabel(&self, ticket: &TicketRef, add: &[String], remove: &[String]) -> Result<()> {
        let present = tickets::add_labels(&self.0, ticket, add, remove).await?;
        tickets::remove_labels(&self.0, ticket, &present, add, remove, |label| escape(&label.name)).await
    }

    async fn upsert_comment(
        &self,
        ticket: &TicketRef,
        key: &str,
        previous: Previous,
        body: &str,
    ) -> Result<CommentId> {
        let own_login = async {
            match self.0.user().await {
                // The token of an App, or of Actions, is no user.
                Err(Error::Denied(_)) => graphql::viewer(&self.0).await,
                login => login,
            }
        };
        tickets::upsert_comment(&self.0, ticket, key, previous, body, own_login).await
    }

    async fn closing_pull(&self, ticket: &TicketRef) -> Result<Option<Pull>> {
        let Some(closer) = graphql::closer(&self.0, ticket).await? else { return Ok(None) };
        Ok(Some(self.pull(PullNumber(closer)).await?).filter(|pull| pull.state == PullState::Merged))
    }
}

#[async_trait]
impl CodeHost for GitHub {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn clone_url(&self) -> String {
        self.0.clone_url()
    }

    async fn git_authorization(&self) -> Result<SecretString> {
        self.0.git_authorization().await
    }

    async fn locate(&self) -> Result<Location> {
        self.0.locate().await
    }

    fn fork(&self, name: &str) -> Result<Arc<dyn CodeHost>> {
        Ok(open(self.0.client.clone(), name)?.code)
    }

    fn pull_ref(&self, number: PullNumber) -> String {
        format!("refs/pull/{number}/head")
    }

    async fn open_pull(&self, new: &NewPull) -> Result<Pull> {
        let mut request = pulls::request(&self.0, new, "");
        request["draft"] = true.into();
        if new.fork.is_some() {
            request["head_repo"] = pulls::source(&self.0, new).into();
            // GitHub's default is true, which only a person who owns the fork may grant.
            request["maintainer_can_modify"] = false.into();
        }
        let from_branch = format!("pulls?state=all&head={}", escape(&pulls::qualified_branch(&self.0, new)));
        pulls::open(&self.0, new, request, || self.0.list(&from_branch)).await
    }

    async fn set_pull_body(&self, number: PullNumber, body: &str) -> Result<()> {
        pulls::edit(&self.0, number, json!({ "body": inert::fit_body(body) })).await
    }

    async fn mark_ready(&self, number: PullNumber) -> Result<()> {
        graphql::mark_ready(&self.0, number).await
    }

    async fn pull(&self, number: PullNumber) -> Result<Pull> {
        self.0.get(&format!("pulls/{number}")).await?.json::<wire::PullRequest>()?.into_pull()
    }

    async fn ci(&self, head: ObjectId, base: &str) -> Result<Ci> {
        checks::ci(&self.0, head, base).await
    }

    async fn check_output(&self, check: &Check) -> Result<String> {
        checks::output(&self.0, check).await
    }

    async fn reviews(&self, number: PullNumber, head: ObjectId) -> Result<Vec<Review>> {
        pulls::reviews(&self.0, &self.0, number, head, |comment| comment.line).await
    }

    async fn merge(&self, number: PullNumber, head: ObjectId, method: MergeMethod) -> Result<ObjectId> {
        let body = json!({ "sha": head, "merge_method": method });
        let reply = self.0.write(Method::PUT, &format!("pulls/{number}/merge"), Some(body)).await;
        match reply.and_then(|reply| reply.json_at("/sha")) {
            Err(failure) => pulls::merge_outcome(self.pull(number).await?, head, Some(failure)),
            merged => merged,
        }
    }

    async fn could_merge_unreviewed(&self, base: &str) -> Result<Option<bool>> {
        checks::could_merge_unreviewed(&self.0, base).await
    }

    fn quota(&self) -> Option<Quota> {
        self.0.client.quota()
    }
}
