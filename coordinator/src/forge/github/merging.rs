//! Merging on GitHub: statuses, check runs and workflow runs, and what a branch requires of them.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{GitHub, graphql};
use crate::ci::{Check, CheckRun, CheckState, Ci, MAX_OUTPUT_BYTES, MAX_SUMMARY_BYTES, Required, newest};
use crate::forge::rest::{RepoApi, pulls};
use crate::forge::wire::{self, escape, or_default};
use crate::forge::{CodeHost, Error, MergeMethod, Merging, Result};
use crate::ids::ObjectId;
use crate::pull::PullNumber;
use crate::text::{clip, tail};

#[derive(Deserialize)]
struct Progress {
    id: u64,
    #[serde(default, deserialize_with = "or_default")]
    name: String,
    status: Option<String>,
    conclusion: Option<String>,
    html_url: Option<String>,
}

#[derive(Deserialize)]
struct ListedCheckRun {
    #[serde(flatten)]
    progress: Progress,
    output: Value,
    #[serde(deserialize_with = "or_default")]
    app: Owner,
    #[serde(deserialize_with = "or_default")]
    check_suite: Owner,
}

#[derive(Default, Deserialize)]
struct Owner {
    id: u64,
    #[serde(default)]
    slug: String,
}

#[derive(Deserialize)]
struct Workflow {
    #[serde(flatten)]
    progress: Progress,
    workflow_id: u64,
    event: String,
    #[serde(default)]
    check_suite_id: u64,
}

impl Progress {
    fn into_check(self) -> Check {
        let state = match (self.status.as_deref(), self.conclusion.as_deref()) {
            (Some("waiting" | "action_required"), _) | (_, Some("action_required")) => {
                CheckState::NeedsApproval
            }
            (Some("completed"), Some("success")) => CheckState::Passed,
            (Some("completed"), Some("neutral" | "skipped")) => CheckState::Skipped,
            (Some("completed"), _) => CheckState::Failed,
            _ => CheckState::Running,
        };
        Check { name: self.name, state, url: self.html_url, summary: String::new(), run: None }
    }
}

#[async_trait]
impl Merging for GitHub {
    async fn mark_ready(&self, number: PullNumber) -> Result<()> {
        graphql::mark_ready(&self.0, number).await
    }

    async fn ci(&self, head: ObjectId, base: &str) -> Result<Ci> {
        let statuses = self.0.pages(&format!("commits/{head}/status"))?.within("statuses");
        let runs = self.0.pages(&format!("commits/{head}/check-runs"))?.within("check_runs");
        let workflows = self.0.pages(&format!("actions/runs?head_sha={head}"))?.within("workflow_runs");
        // Workflows are read first: if one was complete then, all its jobs are in the list that follows.
        let workflows = match workflows.all().await {
            // An Enterprise Server may have no Actions.
            Err(Error::NotFound(_)) => Vec::new(),
            workflows => workflows?,
        };
        let mut checks = combine(runs.all().await?, workflows);
        checks.extend(statuses.all::<wire::Status>().await?.into_iter().map(Check::from));
        let protection = Protection::read(&self.0, base).await?;
        Ok(Ci { checks, required: protection.required(), required_unknown: protection.hidden })
    }

    async fn check_output(&self, check: &Check) -> Result<String> {
        let mut output = clip(&check.summary, MAX_SUMMARY_BYTES) + "\n";
        if let Some(run) = &check.run {
            output += &run_output(&self.0, run, MAX_OUTPUT_BYTES - output.len()).await?;
        }
        Ok(output.trim().to_owned())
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
        let protection = Protection::read(&self.0, base).await?;
        let asks = |rule: &Value| rule["required_approving_review_count"].as_u64() > Some(0);
        if protection.rules.iter().any(|rule| asks(&rule["parameters"])) {
            return Ok(Some(false));
        }
        if protection.classic["enabled"] != true {
            return Ok(Some(true));
        }
        // A token that can read the rule is an administrator's, so the rule binds it only with `enforce_admins`.
        let rule: Value = match self.0.get(&format!("branches/{}/protection", escape(base))).await?.json() {
            Err(Error::Denied(_) | Error::NotFound(_)) => return Ok(None),
            rule => rule?,
        };
        Ok(Some(!asks(&rule["required_pull_request_reviews"]) || rule["enforce_admins"]["enabled"] != true))
    }
}

/// The newest run of each job, and each unfinished or failed workflow whose state none of its jobs shows.
fn combine(runs: Vec<ListedCheckRun>, workflows: Vec<Workflow>) -> Vec<Check> {
    let all_suites: HashSet<_> = workflows.iter().map(|workflow| workflow.check_suite_id).collect();
    let workflows = newest(workflows, |run| run.progress.id, |run| (run.workflow_id, run.event.clone()));
    let mut current: HashMap<_, _> = workflows.iter().map(|run| (run.check_suite_id, Vec::new())).collect();
    // Two workflows may each have a job of one name, and neither replaces the other.
    let key = |run: &ListedCheckRun| {
        (run.progress.name.clone(), run.app.id, all_suites.get(&run.check_suite.id).copied())
    };
    let mut checks = Vec::new();
    for run in newest(runs, |run| run.progress.id, key) {
        let texts = ["title", "summary", "text"].map(|part| run.output[part].as_str());
        let check = Check {
            summary: clip(&texts.into_iter().flatten().collect::<Vec<_>>().join("\n"), MAX_SUMMARY_BYTES),
            run: Some(CheckRun { id: run.progress.id, app: run.app.slug, app_id: run.app.id }),
            ..run.progress.into_check()
        };
        match current.get_mut(&run.check_suite.id) {
            Some(states) => states.push(check.state),
            None if all_suites.contains(&run.check_suite.id) => continue,
            None => {}
        }
        checks.push(check);
    }
    checks.extend(workflows.into_iter().filter_map(|workflow| {
        let jobs = current.get(&workflow.check_suite_id)?;
        let check = workflow.progress.into_check();
        (!matches!(check.state, CheckState::Passed | CheckState::Skipped) && !jobs.contains(&check.state))
            .then_some(check)
    }));
    checks
}

/// A run's annotations, and the end of its log if it is an Actions job, in `room` bytes.
async fn run_output(api: &RepoApi, run: &CheckRun, room: usize) -> Result<String> {
    #[derive(Deserialize)]
    struct Annotation {
        path: String,
        start_line: u64,
        #[serde(deserialize_with = "or_default")]
        message: String,
    }

    let notes: Vec<Annotation> = api.list(&format!("check-runs/{}/annotations", run.id)).await?;
    let notes = notes.iter().map(|note| format!("{}:{}: {}\n", note.path, note.start_line, note.message));
    let mut output = clip(&notes.collect::<String>(), room / 4);
    if run.app == "github-actions" {
        let reply = api.fetch(&api.endpoint(&format!("actions/jobs/{}/logs", run.id))?, None).await?;
        let log = match (reply.header("location"), reply.ok()) {
            (Some(location), _) => api.client.download_tail(location, room).await?,
            // Logs expire.
            (None, Err(Error::NotFound(_))) => Vec::new(),
            (None, reply) => reply?.body.to_vec(),
        };
        output += &tail(&String::from_utf8_lossy(&log), room - output.len());
    }
    Ok(output)
}

#[derive(Default)]
struct Protection {
    classic: Value,
    rules: Vec<Value>,
    hidden: bool,
}

impl Protection {
    async fn read(api: &RepoApi, branch: &str) -> Result<Self> {
        let name = escape(branch);
        let mut branch: Value = api.get_stable(&format!("branches/{name}")).await?.json()?;
        if branch["protected"] != true {
            return Ok(Self::default());
        }
        let classic = branch["protection"].take();
        match api.pages(&format!("rules/branches/{name}"))?.stable().all().await {
            Err(Error::Denied(_) | Error::NotFound(_)) => Ok(Self { classic, rules: vec![], hidden: true }),
            rules => Ok(Self { classic, rules: rules?, hidden: false }),
        }
    }

    fn required(&self) -> Vec<Required> {
        let classic = (&self.classic["required_status_checks"]["checks"], "app_id");
        let rules =
            self.rules.iter().map(|rule| (&rule["parameters"]["required_status_checks"], "integration_id"));
        let lists = rules.chain([classic]).filter_map(|(list, app)| Some((list.as_array()?, app)));
        lists
            .flat_map(|(list, app)| {
                list.iter().map(move |entry| (entry["context"].as_str(), entry[app].as_u64()))
            })
            .filter_map(|(name, app_id)| Some(Required { name: name?.to_owned(), glob: false, app_id }))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Jobs are (suite, conclusion), all named `build`; workflow runs are (suite, workflow, conclusion).
    fn states(jobs: &[(u64, &str)], workflows: &[(u64, u64, &str)]) -> Vec<CheckState> {
        let entry = |id: usize, suite: u64, workflow: u64, conclusion: &str| {
            json!({ "id": id, "name": "build", "status": if conclusion.is_empty() { "queued" } else { "completed" },
                "conclusion": conclusion, "output": {}, "app": null, "check_suite": { "id": suite },
                "check_suite_id": suite, "workflow_id": workflow, "event": "push" })
        };
        let jobs = jobs
            .iter()
            .enumerate()
            .map(|(id, job)| ListedCheckRun::deserialize(entry(id, job.0, 0, job.1)).unwrap());
        let workflows = workflows.iter().enumerate().map(|(id, run)| entry(id, run.0, run.1, run.2));
        let workflows = workflows.map(|run| Workflow::deserialize(run).unwrap());
        combine(jobs.collect(), workflows.collect()).iter().map(|check| check.state).collect()
    }

    #[test]
    fn workflows_complete_the_story_of_their_jobs() {
        use CheckState::*;
        let rerun = [(1, "failure"), (2, "success")];
        assert_eq!(states(&rerun, &[]), [Passed]);
        assert_eq!(states(&rerun, &[(1, 7, "failure"), (2, 7, "success")]), [Passed]);
        assert_eq!(states(&rerun, &[(1, 7, "failure"), (2, 8, "success")]), [Failed, Passed]);
        assert_eq!(states(&[(1, "success")], &[(1, 7, "")]), [Passed, Running]);
        assert_eq!(states(&[], &[(1, 7, "action_required")]), [NeedsApproval]);
        assert_eq!(states(&[], &[(1, 7, "startup_failure")]), [Failed]);
    }
}
