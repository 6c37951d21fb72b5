//! Whether a lane wants a ticket. It takes only conditional reads of the forge, so a poll can afford to ask.

use serde_json::{Value, json};

use super::PolicyLoader;
use crate::ci::{Check, CheckState, CiVerdict};
use crate::error::Result;
use crate::flow::Obstacle;
use crate::policy::Lane;
use crate::pull::{Pull, PullState};
use crate::ticket::TicketRef;
use crate::workspace::Workspace;

impl PolicyLoader {
    pub async fn ask_guard(
        &self,
        workspace: &Workspace,
        lane: &Lane,
        ticket: Option<&TicketRef>,
        labels: &[String],
        pull: Option<&Pull>,
    ) -> Result<Option<Obstacle>> {
        let number = ticket.and_then(TicketRef::number).unwrap_or(0);
        let mut facts = json!({ "ticket": { "number": number, "state": "open", "labels": labels } });
        if let Some(pull) = pull {
            facts["pr"] = self.pull_facts(workspace, pull).await?;
        }
        let item = json!({ "state": "intake", "attempts": 0, "lane": lane.name(), "counters": {} });
        Ok(match lane.eligible(&facts, &item) {
            Ok(true) => None,
            Ok(false) => Some(Obstacle::Ineligible("the lane's guard does not admit the ticket".into())),
            Err(why) => Some(Obstacle::Misconfigured(format!("the lane's guard failed: {why}"))),
        })
    }

    async fn pull_facts(&self, workspace: &Workspace, pull: &Pull) -> Result<Value> {
        let host = &workspace.require_forge()?.code;
        let ci = host.ci(pull.head, &pull.base_ref).await?;
        let reviews = host.reviews(pull.number, pull.head).await?;
        let check = |check: &Check| {
            let (status, conclusion) = match check.state {
                CheckState::Running => ("in_progress", ""),
                CheckState::NeedsApproval => ("completed", "action_required"),
                CheckState::Passed => ("completed", "success"),
                CheckState::Skipped => ("completed", "skipped"),
                CheckState::Failed => ("completed", "failure"),
            };
            let (app, app_id) = check.run.as_ref().map_or(("", 0), |run| (&run.app, run.app_id));
            let required = ci.required.iter().any(|required| required.name == check.name);
            json!({ "name": check.name, "status": status, "conclusion": conclusion, "required": required, "app": app, "app_id": app_id })
        };
        Ok(json!({
            "number": pull.number,
            "state": if pull.state == PullState::Open { "open" } else { "closed" },
            "merged": pull.state == PullState::Merged,
            "draft": pull.draft,
            "fork": pull.fork,
            "approved": reviews.iter().any(|review| review.approved),
            "changes_requested": reviews.iter().any(|review| !review.approved),
            "required_unknown": ci.required_unknown,
            "ci": match ci.verdict(&self.settings.prefix) {
                CiVerdict::Green => "success",
                CiVerdict::Failed(_) => "failure",
                CiVerdict::Waiting(_) => "pending",
            },
            "checks": ci.checks.iter().map(check).collect::<Vec<_>>(),
        }))
    }
}

pub fn unadoptable(pull: &Pull) -> Option<&'static str> {
    match pull {
        Pull { state: PullState::Closed | PullState::Merged, .. } => Some("the pull request is closed"),
        Pull { fork: true, .. } => Some("the pull request comes from a fork"),
        Pull { draft: true, .. } => Some("the pull request is a draft"),
        _ => None,
    }
}
