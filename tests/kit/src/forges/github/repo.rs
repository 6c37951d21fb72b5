//! The state of one repository, its webhooks and its CI.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use ring::hmac;
use serde_json::{Value, json};

use super::issues::Issue;
use super::{Answer, Call, Grant, NOT_FOUND, app, new_token, now, text};
use crate::forges::serve::{RUNTIME, client, try_git};

#[derive(Default)]
pub struct Repo {
    pub id: u64,
    pub name: String,
    pub url: String,
    pub folder: PathBuf,
    pub default_branch: String,
    pub roles: HashMap<String, String>,
    /// Issues and pull requests, numbered from 1.
    pub issues: Vec<Issue>,
    pub statuses: Vec<Report>,
    pub jobs: Vec<Report>,
    pub protection: Option<Value>,
    pub hooks: Vec<Value>,
    pub clock: u64,
}

pub struct Report {
    pub id: u64,
    commit: String,
    name: String,
    state: String,
    pub output: String,
}

impl Repo {
    /// The time of a change, which also serves as an id: no two changes share a second.
    pub fn tick(&mut self) -> u64 {
        self.clock = now().max(self.clock + 1);
        self.clock
    }

    pub fn visible_to(&self, grant: &Grant) -> bool {
        grant.only.as_ref().map_or(self.roles.contains_key(&grant.login), |only| *only == self.name)
    }

    pub fn can_write(&self, login: &str) -> bool {
        login == app::LOGIN || self.roles.get(login).is_some_and(|role| role != "read")
    }

    pub fn git(&self, arguments: &[&str]) -> Option<String> {
        try_git(&self.folder, arguments).ok()
    }

    pub fn announce(&self, event: &'static str, mut payload: Value) {
        payload["repository"] =
            json!({ "full_name": self.name, "clone_url": format!("{}/{}.git", self.url, self.name) });
        let body = payload.to_string();
        for hook in &self.hooks {
            let key = hmac::Key::new(hmac::HMAC_SHA256, text(&hook["secret"]).as_bytes());
            let request = (client().post(text(&hook["url"])).header("content-type", "application/json"))
                .header("x-github-event", event)
                .header("x-github-delivery", new_token("delivery"))
                .header(
                    "x-hub-signature-256",
                    format!("sha256={}", hex::encode(hmac::sign(&key, body.as_bytes()))),
                )
                .body(body.clone());
            RUNTIME.spawn(async { request.send().await });
        }
    }

    /// A check's result changes no issue or pull request, so a poll does not see it.
    pub fn ci_route(&mut self, call: &Call) -> Answer {
        let actions = json!({ "id": 15368, "slug": "github-actions" });
        let progress = |job: &Report| match job.state.as_str() {
            "pending" => {
                json!({ "id": job.id, "name": job.name, "status": "in_progress", "conclusion": null })
            }
            state => json!({ "id": job.id, "name": job.name, "status": "completed", "conclusion": state }),
        };
        let wrapped =
            |field: &str, list: Vec<Value>| Ok((200, json!({ "total_count": list.len(), field: list })));
        match (call.method, call.path) {
            ("POST", [kind @ ("statuses" | "jobs"), commit]) => {
                let [name, state, output] =
                    ["context", "state", "description"].map(|field| text(&call.body[field]));
                let report = Report { id: self.tick(), commit: (*commit).into(), name, state, output };
                if *kind == "jobs" {
                    self.jobs.push(report);
                    self.announce(
                        "check_run",
                        json!({ "check_run": { "head_sha": commit, "pull_requests": [] } }),
                    );
                } else {
                    self.statuses.push(report);
                    self.announce("status", json!({ "sha": commit }));
                }
                Ok((201, json!({})))
            }
            ("GET", ["commits", commit, "status"]) => {
                let on_commit = self.statuses.iter().filter(|status| status.commit == *commit);
                let latest: BTreeMap<_, _> = on_commit.map(|status| (&status.name, status)).collect();
                let status = |status: &Report| json!({ "id": status.id, "context": status.name, "state": status.state, "description": status.output });
                wrapped("statuses", latest.into_values().map(status).collect())
            }
            // Each job is a run of a workflow of its own name, and a later run leaves the earlier in the lists.
            ("GET", ["commits", commit, "check-runs"]) => {
                let run = |job: &Report| {
                    merged(
                        progress(job),
                        json!({ "app": actions, "check_suite": { "id": job.id }, "output": {} }),
                    )
                };
                wrapped(
                    "check_runs",
                    self.jobs.iter().rev().filter(|job| job.commit == *commit).map(run).collect(),
                )
            }
            ("GET", ["actions", "runs"]) => {
                let run = |job: &Report| {
                    let workflow = self.jobs.iter().position(|first| first.name == job.name);
                    merged(
                        progress(job),
                        json!({ "workflow_id": workflow, "event": "push", "check_suite_id": job.id }),
                    )
                };
                let jobs =
                    self.jobs.iter().rev().filter(|job| call.query.get("head_sha") == Some(&job.commit));
                wrapped("workflow_runs", jobs.map(run).collect())
            }
            ("GET", ["check-runs", _, "annotations"]) => {
                Ok((200, json!([{ "path": ".github", "start_line": 1, "message": "The process failed." }])))
            }
            ("GET", ["actions", "jobs", id, "logs"]) => {
                Ok((302, json!(format!("{}/logs/{}/{id}", self.url, self.name))))
            }
            _ => Err(NOT_FOUND),
        }
    }

    /// Required checks are a classic rule, and approvals a ruleset, so that both are read.
    pub fn protection_route(&mut self, call: &Call) -> Answer {
        let rule =
            self.protection.as_ref().filter(|_| call.path.last() == Some(&self.default_branch.as_str()));
        match (call.method, call.path) {
            ("POST", ["branch_protections"]) => {
                self.protection = Some(call.body.clone());
                Ok((201, json!({})))
            }
            ("GET", ["branches", name]) => {
                let commit =
                    self.git(&["rev-parse", "--verify", &format!("refs/heads/{name}")]).ok_or(NOT_FOUND)?;
                let contexts = rule
                    .and_then(|rule| rule["status_check_contexts"].as_array().cloned())
                    .unwrap_or_default();
                let checks: Vec<_> =
                    contexts.iter().map(|name| json!({ "context": name, "app_id": null })).collect();
                let protection = json!({ "enabled": !checks.is_empty(), "required_status_checks": { "contexts": contexts, "checks": checks } });
                Ok((
                    200,
                    json!({ "name": name, "commit": { "sha": commit }, "protected": rule.is_some(), "protection": protection }),
                ))
            }
            ("GET", ["rules", "branches", _]) => {
                let rule = rule.map(|rule| {
                    json!({ "type": "pull_request", "parameters": {
                        "required_approving_review_count": rule["required_approvals"], "dismiss_stale_reviews_on_push": false,
                        "require_code_owner_review": false, "require_last_push_approval": false,
                        "required_review_thread_resolution": false } })
                });
                Ok((200, rule.into_iter().collect()))
            }
            _ => Err(NOT_FOUND),
        }
    }
}

pub fn merged(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}
