//! The JSON that GitHub and Gitea have in common, read leniently.

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use super::{Error, Result};
use crate::ci::{Check, CheckState};
use crate::pull::{Pull, PullNumber, PullState};
use crate::ticket::{Ticket, TicketRef, parse_time};

/// Both forges write `null` for an empty list or text.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// Escapes one segment of a path, or one value of a query.
pub fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// Issues and pull requests are numbered together, and told apart by a field that only a pull request has.
pub fn reference<T>(number: u64, pull_field: &Option<T>) -> TicketRef {
    if pull_field.is_some() { TicketRef::Pull(PullNumber(number)) } else { TicketRef::issue(number) }
}

/// The number to put in a path. A key that is no number names no issue.
pub fn number(ticket: &TicketRef) -> Result<u64> {
    ticket.to_string().parse().map_err(|_| Error::NotFound(format!("there is no issue `{ticket}`")))
}

/// The parameter that limits a list to what has changed since this many seconds after 1970.
pub fn since(seconds: u64) -> String {
    let time = i64::try_from(seconds).ok().and_then(|seconds| Timestamp::from_second(seconds).ok());
    format!("since={}", escape(&format!("{:.0}", time.unwrap_or(Timestamp::MAX))))
}

/// Seconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub u64);

impl TryFrom<String> for Time {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        parse_time(&text).map(Self).ok_or("a time that is not RFC 3339")
    }
}

/// A deleted account has an empty login, which has no access.
#[derive(Clone, Default, Deserialize)]
pub struct User {
    pub login: String,
}

#[derive(Deserialize)]
pub struct Label {
    #[serde(default)]
    pub id: u64,
    pub name: String,
}

#[derive(Deserialize)]
pub struct Milestone {
    pub title: String,
}

#[derive(Deserialize)]
pub struct Repository {
    pub full_name: String,
}

#[derive(Deserialize)]
pub struct Draft {
    #[serde(default)]
    draft: bool,
}

#[derive(Deserialize)]
pub struct Issue {
    number: u64,
    title: String,
    body: Option<String>,
    state: String,
    #[serde(default)]
    draft: bool,
    pull_request: Option<Draft>,
    #[serde(deserialize_with = "or_default")]
    labels: Vec<Label>,
    #[serde(deserialize_with = "or_default")]
    user: User,
    assignees: Option<Vec<User>>,
    milestone: Option<Milestone>,
    #[serde(default)]
    comments: u64,
    html_url: String,
    created_at: Time,
    updated_at: Time,
    closed_at: Option<Time>,
}

impl From<Issue> for Ticket {
    fn from(issue: Issue) -> Self {
        Self {
            reference: reference(issue.number, &issue.pull_request),
            title: issue.title,
            body: issue.body.unwrap_or_default(),
            open: issue.state == "open",
            draft: issue.draft || issue.pull_request.is_some_and(|pull| pull.draft),
            labels: issue.labels.into_iter().map(|label| label.name).collect(),
            author: issue.user.login,
            assignees: issue.assignees.into_iter().flatten().map(|user| user.login).collect(),
            milestone: issue.milestone.map(|milestone| milestone.title),
            has_comments: issue.comments > 0,
            url: issue.html_url,
            created_at: issue.created_at.0,
            updated_at: issue.updated_at.0,
            closed_at: issue.closed_at.map(|time| time.0),
        }
    }
}

#[derive(Deserialize)]
pub struct Side {
    pub label: Option<String>,
    #[serde(rename = "ref")]
    pub branch: String,
    /// Gitea leaves it empty when the commit is lost, which must not fail a whole list.
    sha: String,
    repo: Option<Repository>,
}

impl Side {
    pub fn repository(&self) -> Option<&str> {
        self.repo.as_ref().map(|repo| repo.full_name.as_str())
    }
}

#[derive(Deserialize)]
pub struct PullRequest {
    pub number: PullNumber,
    html_url: String,
    state: String,
    merged_at: Option<Time>,
    merge_commit_sha: Option<String>,
    #[serde(default)]
    draft: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub body: String,
    pub head: Side,
    base: Side,
}

impl PullRequest {
    pub fn is_open(&self) -> bool {
        self.state == "open"
    }

    pub fn into_pull(self) -> Result<Pull> {
        let state = match self.merged_at {
            Some(_) => PullState::Merged,
            None if self.is_open() => PullState::Open,
            None => PullState::Closed,
        };
        let no_head = |_| Error::Transient(format!("the head of pull request {} is no commit", self.number));
        // Before the merge, GitHub names a trial merge here.
        let merge_commit = self.merge_commit_sha.filter(|_| state == PullState::Merged);
        Ok(Pull {
            number: self.number,
            url: self.html_url,
            state,
            merge_commit: merge_commit.and_then(|commit| commit.parse().ok()),
            draft: self.draft,
            fork: self.head.repository() != self.base.repository(),
            head: self.head.sha.parse().map_err(no_head)?,
            head_ref: self.head.branch,
            base_ref: self.base.branch,
        })
    }
}

#[derive(Clone, Deserialize)]
pub struct Comment {
    pub id: u64,
    #[serde(default, deserialize_with = "or_default")]
    pub body: String,
    #[serde(deserialize_with = "or_default")]
    pub user: User,
    #[serde(alias = "submitted_at")]
    pub created_at: Option<Time>,
    pub updated_at: Option<Time>,
}

#[derive(Deserialize)]
pub struct Review {
    #[serde(flatten)]
    pub comment: Comment,
    pub state: String,
    pub commit_id: Option<String>,
    #[serde(default)]
    pub dismissed: bool,
    /// Only Gitea gives it.
    #[serde(default)]
    pub comments_count: u64,
}

#[derive(Deserialize)]
pub struct LineComment {
    #[serde(flatten)]
    pub comment: Comment,
    pub path: String,
    pub line: Option<u64>,
    /// Once the line has changed, GitHub gives only this.
    pub original_line: Option<u64>,
    pub position: Option<u64>,
    pub in_reply_to_id: Option<u64>,
    pub pull_request_review_id: Option<u64>,
}

#[derive(Deserialize)]
pub struct Status {
    pub id: u64,
    pub context: String,
    #[serde(alias = "status")]
    state: String,
    description: Option<String>,
    target_url: Option<String>,
}

impl From<Status> for Check {
    fn from(status: Status) -> Self {
        let state = match status.state.as_str() {
            "success" => CheckState::Passed,
            "pending" => CheckState::Running,
            "skipped" | "warning" => CheckState::Skipped,
            _ => CheckState::Failed,
        };
        let url = status.target_url.filter(|url| !url.is_empty());
        Self { name: status.context, state, url, summary: status.description.unwrap_or_default(), run: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_any_zone() {
        for (text, seconds) in [
            ("1970-01-02T00:00:00Z", Some(86_400)),
            ("1970-01-02T05:30:00+05:30", Some(86_400)),
            ("1970-01-01T20:30:00.25-03:30", Some(86_400)),
            ("1970-01-02T00:00:00", None),
            ("é", None),
        ] {
            assert_eq!(Time::try_from(text.to_owned()).ok(), seconds.map(Time), "{text}");
        }
        assert_eq!(since(86_400), "since=1970-01-02T00%3A00%3A00Z");
        assert!(since(u64::MAX).starts_with("since=9999-"));
    }
}
