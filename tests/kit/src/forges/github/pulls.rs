//! Pull requests, their reviews, and merges made by real git.

use serde_json::{Value, json};

use super::issues::{Issue, comment};
use super::repo::{Repo, merged};
use super::{Answer, Call, FORBIDDEN, NOT_FOUND, text, time, user};

#[derive(Default)]
pub struct Pull {
    /// The repository that holds the branch.
    source: String,
    branch: String,
    base: String,
    pub head: String,
    pub draft: bool,
    merge_commit: Option<String>,
    requested: Vec<String>,
    /// Each with its line comments.
    reviews: Vec<(Value, Vec<Value>)>,
}

impl Repo {
    /// After a push to `source`.
    pub fn follow_branches(&mut self, source: &str) {
        if source == self.name {
            self.announce("push", json!({}));
        }
        for index in 0..self.issues.len() {
            if let Issue { pull: Some(pull), closed: None, .. } = &self.issues[index]
                && pull.source == source
                && let Some(head) = self.fetch_head(pull, index + 1).filter(|head| *head != pull.head)
            {
                self.pull(index).unwrap().head = head;
                self.touch(index);
            }
        }
    }

    pub fn pull_route(&mut self, call: &Call) -> Answer {
        let [_, number, rest @ ..] = call.path else {
            return if call.method == "POST" {
                self.create_pull(call)
            } else {
                Ok((200, self.list_pulls(call)))
            };
        };
        let index = self.index(number)?;
        let pull = self.pull(index)?;
        match (call.method, rest) {
            ("GET", []) => Ok((200, self.full_json(index))),
            ("PATCH", []) => {
                pull.draft = call.body["draft"].as_bool().unwrap_or(pull.draft);
                self.edit(index, call)?;
                Ok((200, self.full_json(index)))
            }
            // "Request reviewers for a pull request": 422 for anyone who is no collaborator.
            ("POST", ["requested_reviewers"]) => {
                let logins: Vec<_> =
                    call.body["reviewers"].as_array().into_iter().flatten().map(text).collect();
                if logins
                    .iter()
                    .any(|login| !self.roles.contains_key(login) || *login == self.issues[index].author)
                {
                    return Err((422, "Reviews may only be requested from other collaborators"));
                }
                self.pull(index)?.requested.extend(logins);
                Ok((201, self.short_json(&self.issues[index], self.issues[index].pull.as_ref().unwrap())))
            }
            ("PUT", ["merge"]) => self.merge(index, call),
            ("GET", ["reviews"]) => {
                Ok((200, pull.reviews.iter().map(|(review, _)| review.clone()).collect()))
            }
            ("GET", ["comments"]) => {
                Ok((200, pull.reviews.iter().flat_map(|(_, lines)| lines.clone()).collect()))
            }
            ("POST", ["reviews"]) => {
                let state = match call.body["event"].as_str() {
                    Some("APPROVE") => "APPROVED",
                    Some("REQUEST_CHANGES") => "CHANGES_REQUESTED",
                    Some("COMMENT") => "COMMENTED",
                    _ => "PENDING",
                };
                let line = |it: &Value| json!({ "path": it["path"], "line": it["new_position"], "body": it["body"] });
                let lines = call.body["comments"].as_array().into_iter().flatten().map(line).collect();
                Ok((200, self.review(index, call, state, &call.body["body"], lines).0))
            }
            // "Create a reply for a review comment": only to a thread's first, and in a review of its own.
            ("POST", ["comments", id, "replies"]) => {
                let is_root =
                    |it: &&Value| it["id"].as_u64() == id.parse().ok() && it["in_reply_to_id"].is_null();
                let root = pull.reviews.iter().flat_map(|(_, lines)| lines).find(is_root).ok_or(NOT_FOUND)?;
                let reply = json!({ "path": root["path"], "line": root["line"], "in_reply_to_id": root["id"],
                    "body": call.body["body"] });
                Ok((201, self.review(index, call, "COMMENTED", &json!(""), vec![reply]).1.remove(0)))
            }
            _ => Err(NOT_FOUND),
        }
    }

    fn review(
        &mut self,
        index: usize,
        call: &Call,
        state: &str,
        body: &Value,
        lines: Vec<Value>,
    ) -> (Value, Vec<Value>) {
        let subject = json!({ "action": "submitted", "review": { "body": body } });
        let (at, login) = (self.touch_with(index, "pull_request_review", subject).updated, &call.who.login);
        let pull = self.pull(index).unwrap();
        let review = json!({ "id": at, "user": user(login), "submitted_at": time(at), "state": state, "body": body,
            "commit_id": call.body["commit_id"].as_str().unwrap_or(&pull.head) });
        let earlier: usize = pull.reviews.iter().map(|(_, lines)| lines.len()).sum();
        let line = |(nth, line): (usize, Value)| {
            let ids = json!({ "id": index * 1000 + earlier + nth + 1, "pull_request_review_id": at });
            merged(merged(comment(at, login, &line["body"]), line), ids)
        };
        let review = (review, lines.into_iter().enumerate().map(line).collect());
        pull.reviews.push(review.clone());
        review
    }

    fn pull(&mut self, index: usize) -> Result<&mut Pull, (u16, &'static str)> {
        self.issues[index].pull.as_mut().ok_or(NOT_FOUND)
    }

    fn pulls(&self) -> impl DoubleEndedIterator<Item = (&Issue, &Pull)> {
        self.issues.iter().filter_map(|issue| Some((issue, issue.pull.as_ref()?)))
    }

    /// `owner:branch`, or a branch here, as a repository and a branch. A fork keeps its parent's name.
    fn locate(&self, head: &str) -> (String, String) {
        let (own, name) = self.name.split_once('/').unwrap();
        let (owner, branch) = head.split_once(':').unwrap_or((own, head));
        (format!("{owner}/{name}"), branch.into())
    }

    fn fetch_head(&self, pull: &Pull, number: usize) -> Option<String> {
        let target = format!("refs/pull/{number}/head");
        self.git(&[
            "fetch",
            &format!("../../{}.git", pull.source),
            &format!("+refs/heads/{}:{target}", pull.branch),
        ])?;
        self.git(&["rev-parse", &target])
    }

    fn list_pulls(&self, call: &Call) -> Value {
        let head = call.query.get("head").map(|head| self.locate(head));
        let from_head = |pull: &Pull| {
            head.as_ref().is_none_or(|(source, branch)| pull.source == *source && pull.branch == *branch)
        };
        let pulls = self.pulls().rev().filter(|(issue, pull)| issue.has_state(call) && from_head(pull));
        pulls.map(|(issue, pull)| self.short_json(issue, pull)).collect()
    }

    fn create_pull(&mut self, call: &Call) -> Answer {
        let (source, branch) = self.locate(&text(&call.body["head"]));
        if self
            .pulls()
            .any(|(issue, pull)| issue.closed.is_none() && pull.source == source && pull.branch == branch)
        {
            return Err((422, "A pull request already exists"));
        }
        let mut pull = Pull {
            source,
            branch,
            base: text(&call.body["base"]),
            draft: call.body["draft"] == true,
            ..Pull::default()
        };
        pull.head = self.fetch_head(&pull, self.issues.len() + 1).ok_or((422, "Validation Failed"))?;
        if self.git(&["merge-base", "--is-ancestor", &pull.head, &pull.base]).is_some() {
            return Err((422, "No commits between the base and the head"));
        }
        let index = self.open(call, Some(pull));
        Ok((201, self.full_json(index)))
    }

    fn short_json(&self, issue: &Issue, pull: &Pull) -> Value {
        let side = |repository: &str, branch: &str| json!({ "ref": branch, "sha": "", "repo": { "full_name": repository } });
        let fields = json!({ "node_id": format!("{}#{}", self.name, issue.number), "draft": pull.draft, "base": side(&self.name, &pull.base),
            "head": merged(side(&pull.source, &pull.branch), json!({ "sha": pull.head })),
            "merged_at": pull.merge_commit.as_ref().and(issue.closed).map(time),
            "requested_reviewers": Vec::from_iter(pull.requested.iter().map(|login| user(login))),
            // Before the merge, GitHub names a trial commit here.
            "merge_commit_sha": pull.merge_commit.as_ref().unwrap_or(&pull.head) });
        merged(issue.common(), fields)
    }

    fn full_json(&self, index: usize) -> Value {
        let (issue, pull) = self.pulls().find(|(issue, _)| issue.number == index + 1).unwrap();
        let mergeable = issue.closed.is_none().then(|| self.merged_tree(pull).is_some());
        merged(
            self.short_json(issue, pull),
            json!({ "mergeable": mergeable, "merged": pull.merge_commit.is_some() }),
        )
    }

    fn merged_tree(&self, pull: &Pull) -> Option<String> {
        self.git(&["merge-tree", "--write-tree", &pull.base, &pull.head])
    }

    fn merge(&mut self, index: usize, call: &Call) -> Answer {
        let (issue, pull) = self.pulls().find(|(issue, _)| issue.number == index + 1).unwrap();
        let needed =
            self.protection.as_ref().and_then(|rule| rule["required_approvals"].as_u64()).unwrap_or(0);
        let approves =
            |review: &Value| review["state"] == "APPROVED" && self.can_write(&text(&review["user"]["login"]));
        let approved = pull.reviews.iter().filter(|(review, _)| approves(review)).count() as u64 >= needed;
        if !self.can_write(&call.who.login) {
            return Err(FORBIDDEN);
        } else if call.body["sha"].as_str().is_some_and(|sha| sha != pull.head) {
            return Err((409, "Head branch was modified"));
        } else if call.body["merge_method"] == "rebase" {
            return Err((405, "Rebase merges are not allowed on this repository"));
        }
        let tree = self.merged_tree(pull).filter(|_| issue.closed.is_none() && !pull.draft && approved);
        let tree = tree.ok_or((405, "Pull Request is not mergeable"))?;

        let base = self.git(&["rev-parse", &pull.base]).unwrap();
        let messages = self.git(&["log", "--format=%B", &format!("{base}..{}", pull.head)]).unwrap();
        let mut command = vec!["commit-tree", &tree, "-m", &issue.title, "-p", &base];
        if call.body["merge_method"] != "squash" {
            command.extend(["-p", &pull.head]);
        }
        let commit = self.git(&command).unwrap();
        self.git(&["update-ref", &format!("refs/heads/{}", pull.base), &commit, &base])
            .ok_or((405, "Base branch was modified"))?;

        let said = if pull.base == self.default_branch {
            format!("{}\n{messages}", issue.body)
        } else {
            String::new()
        };
        self.pull(index)?.merge_commit = Some(commit.clone());
        let named: Vec<_> = closed_by(&said).iter().filter_map(|number| self.index(number).ok()).collect();
        for closed in named.into_iter().chain([index]) {
            let issue = self.touch(closed);
            (issue.closed, issue.closer) = (Some(issue.updated), Some(index + 1));
        }
        self.announce("push", json!({ "after": commit }));
        Ok((200, json!({ "sha": commit, "merged": true })))
    }
}

/// The numbers after closing keywords, outside code.
fn closed_by(text: &str) -> Vec<String> {
    const KEYWORDS: [&str; 9] =
        ["close", "closes", "closed", "fix", "fixes", "fixed", "resolve", "resolves", "resolved"];
    let (mut prose, mut fence) = (String::new(), 0);
    for line in text.to_lowercase().lines() {
        let ticks = line.len() - line.trim_start_matches('`').len();
        if ticks >= fence.max(3) {
            fence = if fence == 0 { ticks } else { 0 };
        } else if fence == 0 {
            let spans = line.split(&"`".repeat(ticks.max(1))).step_by(2).collect::<Vec<_>>();
            prose += &(spans.join(" ") + " ");
        }
    }
    let words: Vec<_> = prose.split_whitespace().map(|word| word.trim_end_matches([':', '.', ','])).collect();
    let closing = words.windows(2).filter(|pair| KEYWORDS.contains(&pair[0]));
    closing.filter_map(|pair| pair[1].strip_prefix('#').map(str::to_owned)).collect()
}
