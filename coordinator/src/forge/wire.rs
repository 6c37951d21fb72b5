//! The JSON that GitHub and Gitea have in common, read leniently.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Deserializer};

use super::{Check, CheckState, Kind, Pull, PullState, ReviewComment, Ticket};

/// Both forges write `null` for an empty list or text.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// Escapes one segment of a path, or one value of a query.
pub fn escape(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// Seconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Time(pub u64);

impl Time {
    /// RFC 3339. Gitea writes its server's offset.
    pub fn parse(text: &str) -> Option<Self> {
        let (local, offset) = text.split_at(text.rfind(['Z', '+', '-']).filter(|at| *at >= 19)?);
        let east = match offset.split_once(':') {
            None => (offset == "Z").then_some(0)?,
            Some((hours, minutes)) => {
                let sign = if hours.starts_with('-') { -1 } else { 1 };
                i64::from(hours.parse::<i8>().ok()?) * 3600
                    + sign * i64::from(minutes.parse::<u8>().ok()?) * 60
            }
        };
        let local = humantime::parse_rfc3339_weak(local).ok()?.duration_since(UNIX_EPOCH).ok()?;
        local.as_secs().checked_add_signed(-east).map(Self)
    }

    /// The form of a `Date` header.
    pub fn from_http(text: &str) -> Option<Self> {
        let [_, day, month, year, time, _] = *text.split(' ').collect::<Vec<_>>() else { return None };
        let month = "JanFebMarAprMayJunJulAugSepOctNovDec".find(month)? / 3 + 1;
        Self::parse(&format!("{year}-{month:02}-{day}T{time}Z"))
    }

    pub fn rfc3339(self) -> String {
        const YEAR_9999: u64 = 253_370_764_800;
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.0.min(YEAR_9999))).to_string()
    }
}

impl TryFrom<String> for Time {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("a time that is not RFC 3339")
    }
}

/// A deleted account has an empty login, which has no access.
#[derive(Default, Deserialize)]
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
    html_url: String,
    created_at: Time,
    updated_at: Time,
    closed_at: Option<Time>,
}

impl From<Issue> for Ticket {
    fn from(issue: Issue) -> Self {
        Self {
            number: issue.number,
            title: issue.title,
            body: issue.body.unwrap_or_default(),
            open: issue.state == "open",
            is_pull: issue.pull_request.is_some(),
            draft: issue.draft || issue.pull_request.is_some_and(|pull| pull.draft),
            labels: issue.labels.into_iter().map(|label| label.name).collect(),
            author: issue.user.login,
            assignees: issue.assignees.into_iter().flatten().map(|user| user.login).collect(),
            milestone: issue.milestone.map(|milestone| milestone.title),
            url: issue.html_url,
            created_at: issue.created_at.0,
            updated_at: issue.updated_at.0,
            closed_at: issue.closed_at.map(|time| time.0),
        }
    }
}

#[derive(Deserialize)]
pub struct Side {
    label: Option<String>,
    #[serde(rename = "ref")]
    name: String,
    sha: String,
    repo: Option<Repository>,
}

impl Side {
    pub fn repository(&self) -> Option<&str> {
        self.repo.as_ref().map(|repo| repo.full_name.as_str())
    }

    /// Once a branch is deleted, Gitea keeps its name only in the label.
    pub fn branch(&self, kind: Kind) -> &str {
        self.label.as_ref().filter(|_| kind == Kind::Gitea).unwrap_or(&self.name)
    }
}

#[derive(Deserialize)]
pub struct PullRequest {
    number: u64,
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

    pub fn into_pull(self, kind: Kind) -> Pull {
        let state = match self.merged_at {
            Some(_) => PullState::Merged,
            None if self.is_open() => PullState::Open,
            None => PullState::Closed,
        };
        Pull {
            number: self.number,
            url: self.html_url,
            state,
            // Until then, GitHub names a trial merge.
            merge_commit: self.merge_commit_sha.filter(|_| state == PullState::Merged),
            draft: self.draft,
            fork: self.head.repository() != self.base.repository(),
            head_ref: self.head.branch(kind).to_owned(),
            head_sha: self.head.sha,
            base_ref: self.base.name,
        }
    }
}

#[derive(Deserialize)]
pub struct Comment {
    pub id: u64,
    #[serde(default, deserialize_with = "or_default")]
    pub body: String,
    #[serde(deserialize_with = "or_default")]
    pub user: User,
}

#[derive(Deserialize)]
pub struct Review {
    #[serde(flatten)]
    pub comment: Comment,
    pub state: String,
    pub commit_id: Option<String>,
    #[serde(default)]
    pub dismissed: bool,
}

#[derive(Deserialize)]
pub struct LineComment {
    #[serde(flatten)]
    pub comment: Comment,
    path: String,
    line: Option<u64>,
    position: Option<u64>,
}

impl LineComment {
    pub fn into_comment(self, kind: Kind) -> ReviewComment {
        // GitHub's `position` counts lines of the diff; Gitea's is the line.
        let line = if kind == Kind::Gitea { self.position } else { self.line };
        ReviewComment { path: self.path, line: line.filter(|line| *line > 0), body: self.comment.body }
    }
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
            assert_eq!(Time::parse(text), seconds.map(Time), "{text}");
        }
        assert_eq!(Time::from_http("Sun, 01 Feb 1970 00:00:01 GMT"), Some(Time(31 * 86_400 + 1)));
    }
}
