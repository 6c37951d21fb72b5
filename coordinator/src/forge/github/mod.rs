//! GitHub, as a tracker and a code host.

mod app;
mod graphql;
mod merging;

use async_trait::async_trait;
use http::StatusCode;
use serde_json::{Value, json};
use url::Url;

use super::admission::Evidence;
use super::client::{Driver, configured_token};
use super::rest::{Dialect, RepoApi, RestForge, comments, pulls, tickets, webhook};
use super::wire::{self, escape};
use super::{Changes, Cursor, Error, Forge, NewPull, Result};
use crate::pull::PullNumber;
use crate::ticket::{Thread, TicketRef};

pub static DRIVER: Driver = Driver {
    usual_api,
    credential: |config| match (&config.token, &config.app) {
        (None, Some(app)) => Ok(Box::new(app::App::new(app)?)),
        _ => configured_token(config),
    },
    headers: &[("accept", "application/vnd.github+json"), ("x-github-api-version", "2022-11-28")],
    open: |client, name| Ok(Forge::new(GitHub(RepoApi::new(client, name, &DIALECT)?))),
    verify_webhook: webhook::verify,
};

static DIALECT: Dialect = Dialect {
    first_page: &[("per_page", "100")],
    next_page: |_, reply, _| reply.next_query().map(str::to_owned),
    search_parameters: |_| "",
    label_key: |label| escape(&label.name),

    normalise_pull: |pull| pull,
};

struct GitHub(RepoApi);

fn usual_api(url: &Url) -> String {
    match url.host_str().unwrap_or_default() {
        host if host == "github.com" || host.ends_with(".ghe.com") => format!("https://api.{host}"),
        _ => format!("{}/api/v3", url.as_str().trim_end_matches('/')),
    }
}

#[async_trait]
impl RestForge for GitHub {
    fn api(&self) -> &RepoApi {
        &self.0
    }

    async fn own_login(&self) -> Result<String> {
        match self.0.user().await {
            // The token of an App, or of Actions, is no user.
            Err(Error::Denied(_)) => graphql::viewer(&self.0).await,
            login => login,
        }
    }

    async fn evidence(&self, ticket: &TicketRef) -> Result<Evidence> {
        graphql::evidence(&self.0, ticket).await
    }

    async fn changes(&self, cursor: Option<&Cursor>) -> Result<Changes> {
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

    async fn line_comments(&self, number: PullNumber, _: &[wire::Review]) -> Result<Vec<wire::LineComment>> {
        self.0.list(&format!("pulls/{number}/comments")).await
    }

    fn reply_request(&self, number: PullNumber, thread: &Thread, text: String) -> (String, Value) {
        (
            format!("pulls/{number}/comments/{}/replies", comments::root_number(thread)),
            json!({ "body": text }),
        )
    }

    async fn closer(&self, ticket: &TicketRef) -> Result<Option<PullNumber>> {
        Ok(graphql::closer(&self.0, ticket).await?.map(PullNumber))
    }

    fn draft_request(&self, new: &NewPull) -> Value {
        let mut request = pulls::request(&self.0, new, "");
        request["draft"] = true.into();
        if new.fork.is_some() {
            request["head_repo"] = pulls::source(&self.0, new).into();
            // GitHub's default is true, which only a person who owns the fork may grant.
            request["maintainer_can_modify"] = false.into();
        }
        request
    }

    async fn pulls_from(&self, new: &NewPull) -> Result<Vec<wire::PullRequest>> {
        self.0.list(&format!("pulls?state=all&head={}", escape(&pulls::qualified_branch(&self.0, new)))).await
    }
}
