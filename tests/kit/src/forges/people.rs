//! What people and CI do on a forge, and what they see there. The writer acts unless someone is named.

use std::collections::BTreeMap;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use super::{Kind, Person, TestForge, eventually};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Pending,
    Success,
    Failure,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PullRequest {
    pub number: u64,
    /// On Gitea, a draft's starts with `WIP: `.
    pub title: String,
    pub body: String,
    pub open: bool,
    pub merged: bool,
    pub draft: bool,
    pub branch: String,
    pub head: String,
    /// The `owner/name` that holds the branch.
    pub source: String,
    pub requested_reviewers: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Comment {
    pub id: u64,
    pub author: String,
    pub body: String,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn entries(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl TestForge {
    pub async fn open_issue(&self, author: Person, title: &str, body: &str) -> u64 {
        let issue = self.act(author, Method::POST, "issues", json!({ "title": title, "body": body })).await;
        issue["number"].as_u64().unwrap()
    }

    /// Returns the pointer to commit. Only Gitea has an LFS server.
    pub async fn keep_in_lfs(&self, content: &'static str) -> String {
        let (sha256, size) =
            (hex::encode(ring::digest::digest(&ring::digest::SHA256, content.as_bytes())), content.len());
        let url = format!("{}/info/lfs/objects/{sha256}/{size}", self.direct_url());
        self.server.client.put(url).body(content).send().await.unwrap().error_for_status().unwrap();
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n")
    }

    /// On Gitea this first waits two seconds, since it keeps no finer record of when a body changed.
    pub async fn edit_issue(&self, editor: Person, number: u64, body: &str) {
        if self.kind() == Kind::Gitea {
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        self.act(editor, Method::PATCH, &format!("issues/{number}"), json!({ "body": body })).await;
    }

    /// Closes an issue or a pull request.
    pub async fn close(&self, number: u64) {
        self.write(Method::PATCH, &format!("issues/{number}"), json!({ "state": "closed" })).await;
    }

    pub async fn label(&self, number: u64, name: &str) {
        if self.kind() == Kind::Gitea && self.label_id("labels?limit=50", name).await.is_none() {
            self.write(Method::POST, "labels", json!({ "name": name, "color": "#00aa00" })).await;
        }
        self.write(Method::POST, &format!("issues/{number}/labels"), json!({ "labels": [name] })).await;
    }

    pub async fn unlabel(&self, number: u64, name: &str) {
        let path = format!("issues/{number}/labels");
        let key = match self.kind() {
            Kind::Gitea => self.label_id(&path, name).await.unwrap().to_string(),
            Kind::GitHub => url::form_urlencoded::byte_serialize(name.as_bytes()).collect(),
        };
        self.write(Method::DELETE, &format!("{path}/{key}"), Value::Null).await;
    }

    pub async fn comment(&self, author: Person, number: u64, body: &str) {
        self.act(author, Method::POST, &format!("issues/{number}/comments"), json!({ "body": body })).await;
    }

    pub async fn delete_comment(&self, id: u64) {
        self.write(Method::DELETE, &format!("issues/comments/{id}"), Value::Null).await;
    }

    /// Reports as the forge's usual CI would: an Actions job with a log on GitHub, a commit status on Gitea.
    pub async fn report_ci(&self, commit: &str, name: &str, outcome: Outcome, output: &str) {
        let path = if self.kind() == Kind::GitHub { "jobs" } else { "statuses" };
        self.report(path, commit, name, outcome, output).await;
    }

    /// A commit status, on either forge.
    pub async fn set_status(&self, commit: &str, name: &str, outcome: Outcome, description: &str) {
        self.report("statuses", commit, name, outcome, description).await;
    }

    /// Protects the default branch. Gantry remembers protection for a minute, so do this first.
    pub async fn protect(&self, required_checks: &[&str], approvals: u32) {
        let rule = json!({ "rule_name": self.default_branch, "enable_status_check": !required_checks.is_empty(),
            "status_check_contexts": required_checks, "required_approvals": approvals });
        self.write(Method::POST, "branch_protections", rule).await;
    }

    pub async fn approve(&self, reviewer: Person, number: u64) {
        let event = if self.kind() == Kind::Gitea { "APPROVED" } else { "APPROVE" };
        self.review(reviewer, number, json!({ "event": event, "body": "" })).await;
    }

    /// A review that neither approves nor asks for changes, with one comment on a line.
    pub async fn comment_on_line(&self, reviewer: Person, number: u64, path: &str, line: u64, body: &str) {
        let comment = json!({ "path": path, "body": body, "new_position": line });
        self.review(reviewer, number, json!({ "event": "COMMENT", "body": "", "comments": [comment] })).await;
    }

    /// The text of every comment on a line.
    pub async fn line_comments(&self, number: u64) -> Vec<String> {
        let lists = match self.kind() {
            Kind::GitHub => vec![format!("pulls/{number}/comments")],
            Kind::Gitea => entries(&self.read(&format!("pulls/{number}/reviews")).await)
                .map(|review| format!("pulls/{number}/reviews/{}/comments", review["id"]))
                .collect(),
        };
        let mut bodies = Vec::new();
        for list in lists {
            bodies.extend(entries(&self.read(&list).await).map(|comment| text(&comment["body"])));
        }
        bodies
    }

    /// `lines` are (path, line, comment).
    pub async fn request_changes(
        &self,
        reviewer: Person,
        number: u64,
        body: &str,
        lines: &[(&str, u64, &str)],
    ) {
        let comment = |(path, line, body): &(&str, u64, &str)| json!({ "path": path, "body": body, "new_position": line });
        let comments: Vec<_> = lines.iter().map(comment).collect();
        self.review(
            reviewer,
            number,
            json!({ "event": "REQUEST_CHANGES", "body": body, "comments": comments }),
        )
        .await;
    }

    /// Commits (path, content) files to a branch, which starts from the default one if it is new.
    pub async fn push(&self, branch: &str, message: &str, files: &[(&str, &str)]) -> String {
        let start = if self.branches().await.contains_key(branch) { branch } else { &self.default_branch };
        let clone = self.checkout(start).await;
        let folder = clone.path();
        for (path, content) in files {
            std::fs::create_dir_all(folder.join(path).parent().unwrap()).unwrap();
            std::fs::write(folder.join(path), content).unwrap();
        }
        self.git(folder, &["add", "--all"]).await;
        self.git(folder, &["commit", "--quiet", "--allow-empty", "--message", message]).await;
        self.git(folder, &["push", "--quiet", "origin", &format!("HEAD:refs/heads/{branch}")]).await;
        self.git(folder, &["rev-parse", "HEAD"]).await
    }

    /// `head` is a branch, or `owner:branch` for one in a fork.
    pub async fn open_pull(&self, author: Person, head: &str, title: &str, body: &str) -> u64 {
        let pull = json!({ "head": head, "base": self.default_branch, "title": title, "body": body });
        self.act(author, Method::POST, "pulls", pull).await["number"].as_u64().unwrap()
    }

    pub async fn mark_ready(&self, number: u64) {
        let title = text(&self.read(&format!("pulls/{number}")).await["title"]);
        let change = json!({ "title": title.trim_start_matches("WIP: "), "draft": false });
        self.write(Method::PATCH, &format!("pulls/{number}"), change).await;
    }

    /// Marks the pull request ready, and merges it.
    pub async fn merge(&self, number: u64) {
        self.mark_ready(number).await;
        let (path, method) = (
            format!("pulls/{number}/merge"),
            if self.kind() == Kind::Gitea { Method::POST } else { Method::PUT },
        );
        eventually(|| self.try_act(self.owner, method.clone(), &path, json!({ "Do": "merge" }))).await;
    }

    /// Sends every event to `url`, signed with the secret in [`TestForge::config`].
    /// Changes the repository's settings, such as `private`, `archived` and `name`. Only on Gitea.
    pub async fn set(&mut self, settings: Value) {
        let path = format!("repos/{}", self.name);
        let changed = self.server.call(self.owner, Method::PATCH, &path, settings).await.unwrap();
        self.name = text(&changed["full_name"]);
    }

    /// Only on Gitea.
    pub async fn rename_default_branch(&mut self, name: &str) {
        self.write(Method::PATCH, &format!("branches/{}", self.default_branch), json!({ "name": name }))
            .await;
        self.default_branch = name.into();
    }

    /// Runs a script in a new clone of `branch`, and force-pushes the result.
    pub async fn rewrite(&self, branch: &str, script: &str) {
        let clone = self.checkout(branch).await;
        let person = "git config user.name Writer; git config user.email writer@example.invalid";
        let script = format!("{person}; {script}; git push -qf origin HEAD:refs/heads/{branch}");
        crate::output_of(std::process::Command::new("sh").args(["-ec", &script]).current_dir(clone.path()));
    }

    pub async fn delete_branch(&self, branch: &str) {
        let clone = self.checkout(&self.default_branch).await;
        self.git(clone.path(), &["push", "--quiet", "--delete", "origin", branch]).await;
    }

    pub async fn add_webhook(&self, url: &str) {
        let events = ["push", "issues", "issue_comment", "pull_request", "pull_request_review", "status"];
        let config = json!({ "url": url, "content_type": "json", "secret": Self::WEBHOOK_SECRET });
        self.write(
            Method::POST,
            "hooks",
            json!({ "type": "gitea", "active": true, "events": events, "config": config }),
        )
        .await;
    }

    /// Open or not, oldest first; at most the 50 newest.
    pub async fn pulls(&self) -> Vec<PullRequest> {
        let pull = |pull: &Value| PullRequest {
            number: pull["number"].as_u64().unwrap(),
            title: text(&pull["title"]),
            body: text(&pull["body"]),
            open: pull["state"] == "open",
            merged: pull["merged_at"].is_string(),
            draft: pull["draft"] == true,
            branch: text(&pull["head"]["ref"]),
            head: text(&pull["head"]["sha"]),
            source: text(&pull["head"]["repo"]["full_name"]),
            requested_reviewers: entries(&pull["requested_reviewers"]).map(|it| text(&it["login"])).collect(),
        };
        let mut pulls: Vec<_> =
            entries(&self.read("pulls?state=all&limit=50&per_page=50").await).map(pull).collect();
        pulls.sort_by_key(|pull| pull.number);
        pulls
    }

    pub async fn comments(&self, number: u64) -> Vec<Comment> {
        let comment = |comment: &Value| Comment {
            id: comment["id"].as_u64().unwrap(),
            author: text(&comment["user"]["login"]),
            body: text(&comment["body"]),
        };
        entries(&self.read(&format!("issues/{number}/comments?per_page=100")).await).map(comment).collect()
    }

    /// All but Gantry's calls for help, of which an item writes one each time that it needs a person.
    pub async fn status_comments(&self, number: u64) -> Vec<Comment> {
        let mut comments = self.comments(number).await;
        comments.retain(|it| !it.body.lines().next().unwrap_or_default().contains("-ask-"));
        comments
    }

    /// Sorted.
    pub async fn labels(&self, number: u64) -> Vec<String> {
        let issue = self.read(&format!("issues/{number}")).await;
        let mut labels: Vec<_> = entries(&issue["labels"]).map(|label| text(&label["name"])).collect();
        labels.sort();
        labels
    }

    pub async fn is_open(&self, number: u64) -> bool {
        self.read(&format!("issues/{number}")).await["state"] == "open"
    }

    /// Each branch and its commit.
    pub async fn branches(&self) -> BTreeMap<String, String> {
        let refs = self.git(self.server.secrets.path(), &["ls-remote", "--heads", &self.direct_url()]).await;
        refs.lines()
            .filter_map(|line| line.split_once("\trefs/heads/"))
            .map(|(commit, name)| (name.into(), commit.into()))
            .collect()
    }

    /// A new clone with `branch` checked out, to read its files and history.
    pub async fn checkout(&self, branch: &str) -> tempfile::TempDir {
        let clone = tempfile::tempdir().unwrap();
        self.git(clone.path(), &["clone", "--quiet", "--branch", branch, &self.direct_url(), "."]).await;
        clone
    }

    async fn report(&self, path: &str, commit: &str, name: &str, outcome: Outcome, output: &str) {
        let status =
            json!({ "context": name, "state": format!("{outcome:?}").to_lowercase(), "description": output });
        self.write(Method::POST, &format!("{path}/{commit}"), status).await;
    }

    async fn review(&self, reviewer: Person, number: u64, mut review: Value) {
        review["commit_id"] = self.read(&format!("pulls/{number}")).await["head"]["sha"].take();
        self.act(reviewer, Method::POST, &format!("pulls/{number}/reviews"), review).await;
    }

    async fn label_id(&self, list: &str, name: &str) -> Option<u64> {
        entries(&self.read(list).await).find(|label| label["name"] == name)?["id"].as_u64()
    }

    async fn read(&self, path: &str) -> Value {
        self.write(Method::GET, path, Value::Null).await
    }

    async fn write(&self, method: Method, path: &str, body: Value) -> Value {
        self.act(self.owner, method, path, body).await
    }
}
