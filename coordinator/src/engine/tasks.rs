//! The coordinator's own work on an item. Each task reads the world and returns what it found.

use std::sync::Arc;

use futures::FutureExt;

use super::layout::check_trees;
use super::{Engine, Error, Result};
use crate::flow::{Gated, Item, PhaseTask, TaskResult};
use crate::gate::{Globs, display_path};
use crate::ids::JobId;

impl Engine {
    pub(super) async fn run_task(self: &Arc<Self>, task: PhaseTask, item: &Arc<Item>) -> TaskResult {
        // Boxed, so that an item holds the memory of the task that it runs and not of the largest.
        let work = match task {
            PhaseTask::Admit => self.admit(item).boxed(),
            PhaseTask::Resolve => self.resolve_again(item).boxed(),
            PhaseTask::Audit => self.audit(item).boxed(),
            PhaseTask::Gate => self.gate(item).boxed(),
            PhaseTask::Merge => self.merge(item).boxed(),
            PhaseTask::Publish => self.publish(item).boxed(),
            PhaseTask::Observe => self.observe(item).boxed(),
            PhaseTask::Couple => self.couple(item).boxed(),
            PhaseTask::Land => self.land_next(item).boxed(),
        };
        let result = work.await;
        if result.is_err() {
            gantry_proto::trace::mark_failed(&opentelemetry::Context::current(), "task");
        }
        result.unwrap_or_else(|error| match error {
            Error::Unavailable(_) => {
                TaskResult::Postponed { until: error.retry_at(), reason: error.to_string() }
            }
            _ => TaskResult::Failed(error.to_string()),
        })
    }

    async fn audit(&self, item: &Item) -> Result<TaskResult> {
        let jobs: Vec<_> =
            item.jobs().iter().map(|job| JobId { item: item.id, number: job.number }).collect();
        let missing = self.store.missing_jobs(&jobs).await?;
        Ok(TaskResult::Audited { missing: missing.iter().map(|job| job.number).collect() })
    }

    async fn gate(&self, item: &Arc<Item>) -> Result<TaskResult> {
        let (repository, item) = (self.repository_of(item).await?, item.clone());
        let gated = repository.mirror.with(move |objects| {
            let (lineage, plan) = (&item.lineage, &item.basis.plan);
            let changes = objects.diff(lineage.origin, lineage.tree)?;
            let [with_base_config, with_base_tests] =
                check_trees(objects, &plan.rules, &changes, lineage.tree)?;
            let mut unsettled = Vec::new();
            for change in
                changes.iter().filter(|change| item.run.conflicts.contains(&display_path(&change.path)))
            {
                unsettled.extend(objects.has_markers(change.new)?.then(|| display_path(&change.path)));
            }
            let dependencies = plan.environment.allow_dependency_changes && {
                let manifests = Globs::new(&plan.environment.lockfile_globs());
                changes.iter().any(|change| manifests.matches(&change.path))
            };
            Ok(Gated {
                verdict: objects.judge(&plan.rules, &changes, lineage.tree)?,
                unchanged: lineage.merged.is_none() && lineage.tree == objects.tree_of(lineage.parent)?,
                with_base_config,
                with_base_tests,
                unsettled,
                dependencies,
            })
        });
        Ok(TaskResult::Gated(gated.await?))
    }

    pub(super) async fn expire(&self, item: &Item) -> Result<()> {
        // Its ticket may still be open and labelled, and must not be taken in as a new one.
        if let Some(number) = item.request.ticket.number.filter(|_| item.state() != crate::flow::State::Done)
        {
            let name = format!("taken:{}", crate::flow::ticket_key(&item.request.repository, number));
            self.store.keep(&name, &(), std::time::Duration::from_secs(5 * 365 * 86_400)).await?;
        }
        self.blobs.remove_all(item.id).await?;
        Ok(self.store.forget(item.id, Some(item)).await?)
    }
}
