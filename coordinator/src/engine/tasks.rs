//! The coordinator's own work on an item. Each task reads the world and returns what it found.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use super::layout::check_trees;
use super::{Engine, Error, Result};
use crate::flow::{Event, Gated, Item, PhaseTask, TaskResult};
use crate::gate::{Globs, display_path};
use crate::store::{Claim, Guard};

/// Longer than any one transfer may take.
const DEADLINE: Duration = Duration::from_secs(40 * 60);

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
        let error = match tokio::time::timeout(DEADLINE, AssertUnwindSafe(work).catch_unwind()).await {
            Ok(Ok(Ok(result))) => return result,
            Ok(Ok(Err(error))) => error,
            Ok(Err(_)) => Error::Refused(format!(
                "the coordinator crashed in its {} task; its log says where",
                task.name()
            )),
            Err(_) => anyhow::anyhow!("the {} task took too long", task.name()).into(),
        };
        gantry_proto::trace::mark_failed(&opentelemetry::Context::current(), "task");
        match (&error, error.retry_at()) {
            (Error::Unavailable(_), None) if self.is_archived(item).await => {
                TaskResult::Failed(super::archived(&item.request.repository))
            }
            (Error::Unavailable(_), until) => TaskResult::Postponed { until, reason: error.to_string() },
            _ => TaskResult::Failed(error.to_string()),
        }
    }

    /// A forge says only that access is denied. Asking also finds a renamed repository for the next try.
    async fn is_archived(&self, item: &Item) -> bool {
        let Some(forge) = self.forges.get(&item.request.repository) else { return false };
        forge.code.locate().await.is_ok_and(|location| location.archived)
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

    /// The blobs are listed first, so none goes that a person's resume makes meanwhile.
    pub(super) async fn abandon(&self, item: &Item, claim: &Claim) -> Result<(Arc<Item>, bool)> {
        let blobs = self.blobs.list(item.id).await?;
        let (next, claimed) = self.advance(item.id, Event::Abandoned, &Guard::Claim, claim).await?;
        if next.epoch == item.epoch && next.task_at.is_none() {
            let packs: Vec<_> =
                next.restart_from.iter().chain([&next.lineage]).flat_map(|it| &it.pack).collect();
            for blob in blobs.iter().filter(|blob| !packs.contains(blob)) {
                self.blobs.discard(item.id, blob).await?;
            }
        }
        Ok((next, claimed))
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
