//! Gitea, as a tracker and a code host.

mod timeline;

use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use backon::{ConstantBuilder, Retryable};
use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::admission::Evidence;
use super::client::{Driver, configured_token};
use super::reply::Reply;
use super::rest::{Dialect, Pages, RepoApi, RestForge, pulls, tickets, webhook};
use super::wire::{self, Label, escape, or_default};
use super::{Changes, CodeHost, Cursor, Error, Forge, MergeMethod, Merging, NewPull, Result};
use crate::ci::{self, Check, Ci, Required};
use crate::ids::ObjectId;
use crate::pull::PullNumber;
use crate::text::{clip, same_name};
use crate::ticket::{Thread, TicketRef};

/// After a push to either side, Gitea takes a moment to check a pull request again. A lasting conflict gets
/// the same answer, so the tries are counted.
const MERGE_RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(400)).with_max_times(11);

pub static DRIVER: Driver = Driver {
    usual_api: |url| format!("{}/api/v1", url.as_str().trim_end_matches('/')),
    credential: |config| {
        anyhow::ensure!(config.app.is_none(), "only GitHub has Apps; replace `app` with `token`");
        configured_token(config)
    },
    headers: &[],
    open: |client, name| Ok(Forge::new(Gitea(RepoApi::new(client, name, &DIALECT)?))),
    verify_webhook: webhook::verify,
};

static DIALECT: Dialect = Dialect {
    first_page: &[("limit", "50"), ("page", "1")],
    next_page,
    search_parameters: |it| {
        it.wants_pulls().map_or("", |pulls| if pulls { "&type=pulls" } else { "&type=issues" })
    },
    label_key: |label| label.id.to_string(),

    normalise_pull: with_branch_name,
};

struct Gitea(RepoApi);

#[derive(Deserialize)]
struct Branch {
    enable_status_check: bool,
    #[serde(deserialize_with = "or_default")]
    status_check_contexts: Vec<String>,
    required_approvals: u64,
    user_can_merge: bool,
    user_can_push: bool,
}

#[derive(Deserialize)]
struct Team {
    name: String,
    units_map: HashMap<String, String>,
}

/// Not every list has links. A list with no total comes whole, and a timeline's total is only that of its page.
fn next_page(pages: &Pages, reply: &Reply, on_this_page: usize) -> Option<String> {
    let short = reply.number("x-total-count").is_some_and(|total| pages.entries < total);
    let more = on_this_page > 0 && (short || pages.first.path().ends_with("/timeline"));
    let all_but_page_number = pages.first.query().unwrap_or_default().trim_end_matches('1');
    more.then(|| format!("{all_but_page_number}{}", pages.read + 1))
}

/// Once a branch is deleted, Gitea keeps its name only in the label.
fn with_branch_name(mut pull: wire::PullRequest) -> wire::PullRequest {
    pull.head.branch = pull.head.label.take().unwrap_or(pull.head.branch);
    pull
}

impl Gitea {
    async fn branch(&self, name: &str) -> Result<Branch> {
        self.0.get_stable(&format!("branches/{}", escape(name))).await?.json()
    }
}

#[async_trait]
impl RestForge for Gitea {
    fn api(&self) -> &RepoApi {
        &self.0
    }

    fn draft_request(&self, new: &NewPull) -> Value {
        pulls::request(&self.0, new, "WIP: ")
    }

    async fn pulls_from(&self, new: &NewPull) -> Result<Vec<wire::PullRequest>> {
        let head = format!("{}:{}", pulls::source(&self.0, new), new.branch);
        let reply = self.0.get(&format!("pulls/{}/{}", escape(&new.base), escape(&head))).await?;
        let pulls = match reply.json::<wire::PullRequest>() {
            Err(Error::NotFound(_)) => Vec::new(),
            // That call gives the oldest, which may hide an open one, or one that has just been closed.
            Ok(closed) if !closed.is_open() => {
                let mut pulls = self.0.list("pulls?state=open").await?;
                let recent = self.0.pages("pulls?state=closed&sort=recentupdate")?.next().await?;
                pulls.extend(recent.into_iter().flatten().chain([closed]));
                pulls
            }
            open => vec![open?],
        };
        Ok(pulls.into_iter().map(with_branch_name).collect())
    }

    /// Only administrators may ask about roles. Any other token goes by who can be assigned an issue: writers, and
    /// the members of teams that can read pull requests.
    async fn can_write(&self, login: &str) -> Result<bool> {
        match self.0.can_write(login).await {
            Err(Error::Denied(_)) => {}
            answer => return answer,
        }
        let assignees: Vec<wire::User> = self.0.get_stable("assignees").await?.json()?;
        if !assignees.iter().any(|user| same_name(&user.login, login)) {
            return Ok(false);
        }
        let reply = self.0.get_stable("teams").await?;
        let owned_by_a_person = reply.status == StatusCode::METHOD_NOT_ALLOWED;
        let teams: Vec<Team> = if owned_by_a_person { Vec::new() } else { reply.json()? };
        let writes = |access: &String| !matches!(access.as_str(), "read" | "none");
        let assignable = |team: &&Team| {
            team.units_map.values().any(writes)
                || team.units_map.get("repo.pulls").is_some_and(|access| access == "read")
        };
        match teams.iter().filter(assignable).find(|it| !it.units_map.get("repo.code").is_some_and(writes)) {
            None => Ok(true),
            Some(team) => Err(Error::Denied(format!(
                "writers of {} cannot be told from members of the team {:?}; make the token's user an \
                 administrator of the repository",
                self.0.current_name(),
                team.name
            ))),
        }
    }
    async fn evidence(&self, ticket: &TicketRef) -> Result<Evidence> {
        timeline::evidence(self, ticket).await
    }

    async fn changes(&self, cursor: Option<&Cursor>) -> Result<Changes> {
        let mut pages = self.0.pages(&match cursor {
            Some(cursor) => format!("issues?state=all&{}", wire::since(cursor.since)),
            None => "issues?state=open".into(),
        })?;
        let reply = self.0.fetch(&pages.first, None).await?;
        tickets::changes(&reply, pages.accept(&reply)?, pages, cursor).await
    }

    async fn add_labels(&self, ticket: &TicketRef, add: &[String], remove: &[String]) -> Result<Vec<Label>> {
        let attach = || tickets::add_labels(&self.0, ticket, add, remove);
        let missing = |present: &[Label]| -> Vec<&String> {
            add.iter().filter(|name| !present.iter().any(|label| same_name(name, &label.name))).collect()
        };
        let mut present = attach().await?;
        // Gitea ignores a label that the repository lacks.
        if !missing(&present).is_empty() {
            let _one_at_a_time = self.0.client.creating_labels.lock().await;
            for name in missing(&attach().await?) {
                let label = json!({ "name": name, "color": "#ededed" });
                self.0.write(Method::POST, "labels", Some(label)).await?.ok()?;
            }
            present = attach().await?;
        }
        Ok(present)
    }

    /// A thread is all the comments on one line. `position` is a line of the file, and 0 for a line that was removed.
    async fn line_comments(&self, number: PullNumber, of: &[wire::Review]) -> Result<Vec<wire::LineComment>> {
        let mut lines: Vec<wire::LineComment> = Vec::new();
        for review in of.iter().filter(|review| review.comments_count > 0) {
            lines.extend(
                self.0.list(&format!("pulls/{number}/reviews/{}/comments", review.comment.id)).await?,
            );
        }
        lines.sort_by_key(|line| line.comment.id);
        let mut roots = HashMap::new();
        for it in &mut lines {
            it.line = it.position.filter(|line| *line > 0);
            let root = *roots.entry((it.path.clone(), it.line)).or_insert(it.comment.id);
            it.in_reply_to_id = (root != it.comment.id).then_some(root);
        }
        Ok(lines)
    }

    fn reply_request(&self, number: PullNumber, thread: &Thread, text: String) -> (String, Value) {
        let review = match thread.line {
            Some(line) => {
                let comment = json!({ "path": thread.path, "new_position": line, "body": text });
                json!({ "event": "COMMENT", "comments": [comment] })
            }
            None => json!({ "event": "COMMENT", "body": text }),
        };
        (format!("pulls/{number}/reviews"), review)
    }

    async fn closer(&self, ticket: &TicketRef) -> Result<Option<PullNumber>> {
        timeline::closer(&self.0, ticket).await
    }
}

#[async_trait]
impl Merging for Gitea {
    /// A draft is a pull request whose title has one of these prefixes.
    async fn mark_ready(&self, number: PullNumber) -> Result<()> {
        let title: String = self.0.get(&format!("pulls/{number}")).await?.json_at("/title")?;
        let title = title.trim_start_matches("WIP:").trim_start_matches("[WIP]").trim_start();
        pulls::edit(&self.0, number, json!({ "title": title })).await
    }

    async fn ci(&self, head: ObjectId, base: &str) -> Result<Ci> {
        // The combined status covers one page only, so the whole history is read.
        let statuses: Vec<wire::Status> =
            self.0.list(&format!("commits/{head}/statuses?sort=leastindex")).await?;
        let statuses = ci::newest(statuses, |status| status.id, |status| status.context.clone());
        let branch = self.branch(base).await?;
        let required = branch.status_check_contexts.into_iter().filter(|_| branch.enable_status_check);
        Ok(Ci {
            checks: statuses.into_iter().map(Check::from).collect(),
            required: required.map(|name| Required { name, glob: true, app_id: None }).collect(),
            required_unknown: false,
        })
    }

    async fn check_output(&self, check: &Check) -> Result<String> {
        Ok(clip(&check.summary, ci::MAX_SUMMARY_BYTES).trim().to_owned())
    }

    async fn merge(&self, number: PullNumber, head: ObjectId, method: MergeMethod) -> Result<ObjectId> {
        let path = format!("pulls/{number}/merge");
        let body = json!({ "Do": method, "head_commit_id": head });
        let attempt =
            || async { self.0.write(Method::POST, &path, Some(body.clone())).await?.ok().map(drop) };
        let is_checking = |error: &Error| error.to_string().contains("try again later");
        let failure = attempt.retry(MERGE_RETRIES).when(is_checking).await.err();
        // The reply does not name the commit.
        pulls::merge_outcome(self.pull(number).await?, head, failure)
    }

    async fn could_merge_unreviewed(&self, base: &str) -> Result<Option<bool>> {
        let branch = self.branch(base).await?;
        Ok(Some(branch.user_can_push || (branch.user_can_merge && branch.required_approvals == 0)))
    }
}
