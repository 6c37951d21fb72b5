//! Reads the evidence on an open proposal. A webhook only prompts this, and is never believed itself.

use std::fmt::Write;

use anyhow::Context;

use super::{Engine, Repository, Result};
use crate::ci::{Check, CiVerdict, Required, Waiting};
use crate::flow::{Item, Observation, TaskResult};
use crate::forge::{self, Forge};
use crate::ids::ObjectId;
use crate::policy::{Reaction, Trigger};
use crate::pull::{PullNumber, PullState};

const MAX_FAILED_CHECKS: usize = 5;
const MAX_OUTPUT_BYTES: usize = 16 << 10;

impl Engine {
    pub(super) async fn observe(self: &std::sync::Arc<Self>, item: &Item) -> Result<TaskResult> {
        let repository = self.repository_for(&item.request).await?;
        let forge = repository.require_forge().map_err(anyhow::Error::from)?;
        let pull =
            forge.code.pull(PullNumber(item.pull().context("the item has no pull request")?.number)).await?;
        let mut seen = Observation {
            state: pull.state,
            head: pull.head,
            draft: pull.draft,
            ci: CiVerdict::Waiting(Waiting::NoChecks),
            ci_output: String::new(),
            objections: String::new(),
            conflicts: false,
            base_dropped: false,
            poll_every: self.settings.poll_interval.0,
        };
        if pull.state == PullState::Open {
            let (lineage, default) = (&item.lineage, repository.default_branch().await?);
            if pull.base_ref == default.name && lineage.target != default.name {
                return Ok(TaskResult::Retargeted(default.name));
            }
            if seen.head != lineage.parent {
                // A pull request lags behind a push for a moment. The branch does not.
                let (remote, branch) = (
                    repository.remote(lineage.fork.as_deref()).await?,
                    format!("refs/heads/{}", lineage.branch),
                );
                seen.head = repository.mirror.look(&remote, &branch).await?.unwrap_or(seen.head);
            }
            if default.name == lineage.target && default.commit != item.published_base() {
                repository.require(seen.head, lineage.fork.as_deref(), &lineage.branch).await?;
                seen.base_dropped = !item.adopts()
                    && repository.brings_back(seen.head, item.published_base(), default.commit).await?;
                seen.conflicts =
                    !seen.base_dropped && conflicts(&repository, seen.head, default.commit).await?;
            }
            self.read_ci_and_reviews(forge, item, pull.number, &mut seen).await?;
            if seen.ci == CiVerdict::Green
                && seen.objections.is_empty()
                && !seen.conflicts
                && !seen.base_dropped
            {
                self.land_if_ready(item, &pull, seen.head).await?;
            }
        }
        Ok(TaskResult::Observed(Box::new(seen)))
    }

    async fn read_ci_and_reviews(
        &self,
        forge: &Forge,
        item: &Item,
        pull: PullNumber,
        seen: &mut Observation,
    ) -> Result<()> {
        let (head, plan) = (seen.head, &item.basis.plan);
        let mut ci = forge.code.ci(head, &item.lineage.target).await?;
        // With no required check, every check counts. Naming one must not excuse the others.
        let everything = ci.required.is_empty().then(|| ci.verdict(&self.settings.prefix));
        for sensor in &plan.required_ci {
            let from_app = |check: &&Check| {
                sensor.app.as_ref().is_none_or(|app| check.run.as_ref().is_some_and(|run| run.app == *app))
            };
            let found = ci.checks.iter().filter(|check| check.name == sensor.name).find(from_app);
            let app_id = sensor
                .app
                .as_ref()
                .map(|_| found.and_then(|check| check.run.as_ref()).map_or(0, |run| run.app_id));
            if found.is_some() || !sensor.may_be_missing {
                ci.required.push(Required { name: sensor.name.clone(), glob: false, app_id });
            }
        }
        seen.ci = everything
            .filter(|verdict| *verdict != CiVerdict::Green)
            .unwrap_or_else(|| ci.verdict(&self.settings.prefix));
        match &seen.ci {
            CiVerdict::Failed(checks)
                if matches!(plan.reactions.on(Trigger::CiFailed), Reaction::Resume { .. }) =>
            {
                for check in checks.iter().take(MAX_FAILED_CHECKS) {
                    let output = match forge.code.check_output(check).await {
                        Err(forge::Error::Denied(_) | forge::Error::NotFound(_)) => check.summary.clone(),
                        output => output?,
                    };
                    let tail = crate::text::tail(&output, MAX_OUTPUT_BYTES);
                    let _ = write!(seen.ci_output, "{}:\n{tail}\n\n", check.name);
                }
            }
            CiVerdict::Green => {
                for review in forge.code.reviews(pull, head).await?.iter().filter(|review| !review.approved) {
                    let _ = writeln!(seen.objections, "{} asks for changes: {}", review.author, review.body);
                    for comment in &review.comments {
                        let line = comment.line.map(|line| format!(":{line}")).unwrap_or_default();
                        let _ = writeln!(seen.objections, "{}{line}: {}", comment.path, comment.body);
                    }
                }
                seen.objections = crate::text::clip(&seen.objections, 4 * MAX_OUTPUT_BYTES);
            }
            _ => {}
        }
        Ok(())
    }
}

/// Asks git instead of the forge, whose answer comes late or never.
async fn conflicts(repository: &Repository, head: ObjectId, target: ObjectId) -> Result<bool> {
    let merged = repository.mirror.with(move |objects| {
        let base = objects.tree_of(objects.merge_base(head, target)?)?;
        objects.merge(base, objects.tree_of(head)?, objects.tree_of(target)?)
    });
    Ok(!merged.await?.conflicts.is_empty())
}
