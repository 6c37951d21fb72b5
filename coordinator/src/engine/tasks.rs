//! The coordinator's own work on an item. Each task reads the world and returns what it found.

use std::sync::Arc;

use bstr::ByteSlice;
use futures::FutureExt;

use super::layout::check_trees;
use super::{Engine, Error, Result};
use crate::flow::{Gated, Item, Lineage, Phase, PhaseTask, Slot, TaskResult};
use crate::gate::{Globs, display_path};
use crate::ids::{JobId, ObjectId};
use crate::repo::Objects;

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

    /// The room that an item needs besides a lane that is not paused.
    pub(super) fn limits(
        &self,
        request: &crate::flow::Request,
        plan: &crate::policy::Plan,
    ) -> Vec<(Slot, u32)> {
        let lane = crate::flow::lane_key(&request.repository, &request.lane);
        let proposes = request.on_forge && plan.kind == crate::policy::Kind::Originate;
        let slots = [
            (Slot::Running(lane.clone()), plan.pacing.concurrency),
            (Slot::LaneProposals(lane), plan.pacing.max_open_proposals),
            (
                Slot::RepositoryProposals(request.repository.clone()),
                proposes.then_some(self.settings.max_open_proposals),
            ),
        ];
        slots.into_iter().filter_map(|(slot, limit)| Some((slot, limit?))).collect()
    }

    async fn admit(&self, item: &Item) -> Result<TaskResult> {
        let (lane, pacing) = (item.lane_key(), &item.basis.plan.pacing);
        if let Some(floor) = pacing.yield_floor {
            let (merged, declined) = self.store.decided(&lane).await?;
            let decided = merged + declined;
            if decided >= pacing.min_sample.into() && (merged as f64) < floor * decided as f64 {
                self.store
                    .pause(
                        &lane,
                        &format!("{merged} of {decided} proposals were merged, under its yield_floor"),
                    )
                    .await?;
            }
        }
        let mut slots = self.limits(&item.request, &item.basis.plan);
        if pacing.concurrency.is_none() {
            slots.insert(0, (Slot::Running(lane), u32::MAX));
        }
        let Some(full) = self.store.admit(item, slots).await? else { return Ok(TaskResult::Admitted) };
        Ok(TaskResult::Blocked(match (full.paused, full.slot) {
            (Some(why), _) => format!("`gantry lanes resume`, since the lane is paused: {why}"),
            (None, (Slot::Running(_), limit)) => format!("room: the lane runs {limit} at a time"),
            (None, (Slot::LaneProposals(_), limit)) => {
                format!("room: the lane has {limit} open or in-flight proposals")
            }
            (None, (Slot::RepositoryProposals(_), limit)) => {
                format!("room: the repository has {limit} open or in-flight proposals")
            }
        }))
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
                let content = change.new.map(|node| objects.read(node.id)).transpose()?.unwrap_or_default();
                let marked =
                    content.lines().any(|line| line == b"<<<<<<< this change" || line == b">>>>>>> upstream");
                unsettled.extend(marked.then(|| display_path(&change.path)));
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

    async fn merge(&self, item: &Item) -> Result<TaskResult> {
        let repository = self.repository_of(item).await?;
        let mut lineage = item.lineage.clone();
        let head = repository.fetch_branch(lineage.fork.as_deref(), &lineage.branch).await?;
        let target = repository.fetch_branch(None, &lineage.target).await?;
        let with_target = item.phase == Phase::Merging { base: true };
        let merged = repository.mirror.with(move |objects| {
            let mut conflicts = absorb(objects, lineage.parent, head, &mut lineage)?;
            lineage.parent = head;
            if lineage.merged.is_none() {
                lineage.base = objects.merge_base(head, target)?;
            }
            if with_target && lineage.base != target {
                conflicts.extend(absorb(objects, lineage.base, target, &mut lineage)?);
                (lineage.base, lineage.merged) = (target, Some(target));
            }
            Ok((lineage, conflicts))
        });
        let (mut lineage, conflicts) = merged.await?;
        lineage.pack = Some(
            self.store_pack(&repository, item.id, vec![lineage.origin, lineage.tree], lineage.base).await?,
        );
        Ok(TaskResult::Merged { lineage, conflicts })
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

/// Takes other people's changes, from the commit `old` to `new`, into both trees. Returns the conflicts.
fn absorb(
    objects: &Objects,
    old: ObjectId,
    new: ObjectId,
    lineage: &mut Lineage,
) -> anyhow::Result<Vec<String>> {
    let (old, new) = (objects.tree_of(old)?, objects.tree_of(new)?);
    let theirs: Vec<_> =
        objects.diff(old, new)?.into_iter().map(|change| (change.path, change.new)).collect();
    let merged = objects.merge(old, lineage.tree, new)?;
    lineage.origin = objects.edit(lineage.origin, &theirs)?;
    lineage.tree = merged.tree;
    Ok(merged.conflicts.iter().map(|path| display_path(path)).collect())
}
