//! [`Forge`] over the API that GitHub and Gitea share. Where they differ, it asks `github` or `gitea`.

mod calls;
mod pulls;
mod tickets;

use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;

use super::host::Host;
use super::{Error, Forge, Kind, Query, Result, gitea, github, inert, types::*, wire};

const MAX_CHECK_OUTPUT: usize = 64 << 10;

/// Calls the function of that name for the repository's kind of forge.
macro_rules! per_forge {
    ($function:ident($repository:expr $(, $argument:expr)*)) => {
        match $repository.host.kind {
            Kind::GitHub => github::$function($repository $(, $argument)*).await,
            Kind::Gitea => gitea::$function($repository $(, $argument)*).await,
        }
    };
}
use per_forge;

pub struct Repository {
    pub host: Arc<Host>,
    /// As the operator wrote it.
    known_as: String,
}

impl Repository {
    pub fn new(host: Arc<Host>, name: &str) -> Result<Self> {
        let is_part = |part: &str| {
            !matches!(part, "" | "." | "..")
                && part.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
        };
        match name.split_once('/') {
            Some((owner, rest)) if is_part(owner) && is_part(rest) => {
                Ok(Self { host, known_as: name.to_owned() })
            }
            _ => Err(Error::Invalid(format!("{name:?} is not a repository; write it as owner/name"))),
        }
    }

    /// The name that the forge has for it, as far as we know.
    pub fn current_name(&self) -> String {
        self.host.current_name(&self.known_as)
    }

    /// Unknown people and deleted accounts have an empty login.
    async fn can_write(&self, login: &str) -> Result<bool> {
        if login.is_empty() {
            return Ok(false);
        }
        let reply = self.get_stable(&format!("collaborators/{}/permission", wire::escape(login))).await?;
        match reply.json_at::<String>("/permission") {
            Ok(role) => Ok(matches!(role.as_str(), "write" | "admin" | "owner")),
            Err(Error::NotFound(_)) => Ok(false),
            Err(Error::Denied(_)) if self.host.kind == Kind::Gitea => gitea::can_write(self, login).await,
            Err(error) => Err(error),
        }
    }
}

#[async_trait]
impl Forge for Repository {
    fn kind(&self) -> Kind {
        self.host.kind
    }

    fn name(&self) -> &str {
        &self.known_as
    }

    fn clone_url(&self) -> String {
        format!("{}/{}.git", self.host.url.as_str().trim_end_matches('/'), self.current_name())
    }

    async fn git_authorization(&self) -> Result<SecretString> {
        let token = self.host.credential.token(&self.host, &self.current_name()).await?;
        Ok(format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{}", token.expose_secret())))
            .into())
    }

    async fn locate(&self) -> Result<Location> {
        let name = self.current_name();
        let url = self.host.endpoint(&format!("repos/{name}"))?;
        let reply = self.host.get(&name, &url, std::time::Duration::ZERO).await?;
        let (name, archived) = (reply.json_at::<String>("/full_name")?, reply.json_at("/archived")?);
        self.host.note_name(&self.known_as, Self::new(self.host.clone(), &name)?.name());
        Ok(Location { name, archived })
    }

    fn fork(&self, name: &str) -> Result<Arc<dyn Forge>> {
        Ok(Arc::new(Self::new(self.host.clone(), name)?))
    }

    async fn ticket(&self, number: u64) -> Result<Ticket> {
        self.get(&format!("issues/{number}")).await?.json::<wire::Issue>().map(Ticket::from)
    }

    async fn admission(&self, number: u64, labels: &[String]) -> Result<Admission> {
        tickets::admission(self, number, labels).await
    }

    async fn poll(&self, cursor: Option<&Cursor>) -> Result<Changes> {
        tickets::poll(self, cursor).await
    }

    async fn search(&self, query: &Query, limit: usize) -> Result<Vec<Ticket>> {
        tickets::search(self, query, limit).await
    }

    async fn open_pull(&self, new: &NewPull) -> Result<Pull> {
        pulls::open(self, new).await
    }

    async fn set_pull_body(&self, number: u64, body: &str) -> Result<()> {
        let body = json!({ "body": inert::fit_body(body) });
        self.write(Method::PATCH, &format!("pulls/{number}"), Some(body)).await?.ok().map(drop)
    }

    async fn mark_ready(&self, number: u64) -> Result<()> {
        per_forge!(mark_ready(self, &format!("pulls/{number}")))
    }

    async fn pull(&self, number: u64) -> Result<Pull> {
        Ok(self.get(&format!("pulls/{number}")).await?.json::<wire::PullRequest>()?.into_pull(self.host.kind))
    }

    async fn ci(&self, head: &str, base: &str) -> Result<Ci> {
        per_forge!(ci(self, commit_id(head)?, base))
    }

    async fn check_output(&self, check: &Check) -> Result<String> {
        let mut output = crate::text::clip(&check.summary, MAX_CHECK_OUTPUT / 4);
        if let Some(run) = &check.run {
            let room = MAX_CHECK_OUTPUT - output.len() - 1;
            output = format!("{output}\n{}", github::run_output(self, run, room).await?);
        }
        Ok(output.trim().to_owned())
    }

    async fn reviews(&self, number: u64, head: &str) -> Result<Vec<Review>> {
        pulls::reviews(self, number, head).await
    }

    async fn relabel(&self, number: u64, add: &[String], remove: &[String]) -> Result<()> {
        tickets::relabel(self, number, add, remove).await
    }

    async fn upsert_comment(&self, number: u64, key: &str, previous: Previous, body: &str) -> Result<u64> {
        tickets::upsert_comment(self, number, key, previous, body).await
    }

    async fn merge(&self, number: u64, head: &str, method: MergeMethod) -> Result<String> {
        pulls::merge(self, number, commit_id(head)?, method).await
    }

    async fn could_merge_unreviewed(&self, base: &str) -> Result<Option<bool>> {
        per_forge!(could_merge_unreviewed(self, base))
    }

    async fn closing_pull(&self, number: u64) -> Result<Option<Pull>> {
        let Some(closer) = per_forge!(closer(self, number))? else { return Ok(None) };
        Ok(Some(self.pull(closer).await?).filter(|pull| pull.state == PullState::Merged))
    }

    fn quota(&self) -> Option<Quota> {
        self.host.quota()
    }
}

/// A name, or nothing, would bind a verdict or a merge to no particular commit.
fn commit_id(text: &str) -> Result<&str> {
    match matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(text),
        false => Err(Error::Invalid(format!("{text:?} is not a full commit id"))),
    }
}
