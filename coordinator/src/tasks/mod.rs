//! The coordinator's own work on an item. A task reads the world, perhaps acts on it, and returns an event.

mod announce;
mod deliver;
mod gate;
mod merge;
mod observe;
mod publish;
mod retire;
mod scheduler;
mod signals;
mod train;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt as _;
use gantry_proto::trace;
use opentelemetry::trace::FutureExt;

pub use scheduler::{ClaimKeeper, Handoff, Scheduler, Timers};
pub use signals::SignalListener;

use crate::Settings;
use crate::dispatch::Auditor;
use crate::error::{Error, Result};
use crate::flow::{Event, Heard, Item, PhaseTask, Task, TaskResult, Woken};
use crate::forge::Forges;
use crate::items::{Focus, Items};
use crate::loader::PolicyLoader;
use crate::pacing::Pacer;
use crate::store::{Blobs, Claim, Guard, Store};
use crate::workspace::{Workspaces, archived};

/// Longer than any one transfer may take.
const DEADLINE: Duration = Duration::from_secs(40 * 60);

/// Hands each task the services that it uses.
pub struct Tasks {
    pub(crate) settings: Arc<Settings>,
    pub(crate) store: Arc<Store>,
    pub(crate) blobs: Arc<Blobs>,
    pub(crate) forges: Arc<Forges>,
    pub(crate) focus: Arc<Focus>,
    pub(crate) items: Arc<Items>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) policies: Arc<PolicyLoader>,
    pub(crate) pacer: Arc<Pacer>,
    pub(crate) auditor: Auditor,
}

impl Tasks {
    /// Runs the item's tasks until none is due. A woken item may have been dropped half-way through any of them.
    async fn run(&self, mut item: Arc<Item>, claim: &Claim, woken: Woken) -> Result<()> {
        let mut wake = woken;
        loop {
            let span = |name| trace::span(name, &trace::parent(&item.request.traceparent), []);
            let mut unneeded = Vec::new();
            // Each future is boxed, so that an item takes the memory of the task that it runs and not of the largest.
            let event = match item.task(self.store.now(), std::mem::replace(&mut wake, Woken::No)) {
                None => Event::Nothing,
                Some(task) if !self.focus.has(item.id) && may_spend_or_push(task, &item) => return Ok(()),
                Some(Task::Expire) => return retire::expire(&self.store, &self.blobs, &item).boxed().await,
                Some(Task::Abandon) => {
                    unneeded = retire::unneeded_blobs(&self.blobs, &item).boxed().await?;
                    Event::Abandoned
                }
                Some(Task::Deliver) => {
                    let courier =
                        deliver::Courier::new(&self.store, &self.items, &self.workspaces, &self.policies);
                    Event::Delivered(in_time(courier.deliver(&item).map(Ok).boxed()).await?)
                }
                Some(Task::Listen) => {
                    let heard = in_time(self.listen(&item).boxed()).with_context(span("listen")).await;
                    let heard = heard.or_else(|error| match error.postponement() {
                        Some(postponement) => Err(postponement),
                        None => {
                            tracing::warn!(item = %item.id, "cannot read the comments: {error}");
                            Ok(Heard::default())
                        }
                    });
                    Event::Listened { revision: item.listening.revision, heard }
                }
                Some(Task::Announce) => Event::Announced(
                    announce::announce(&self.forges, &item, woken)
                        .boxed()
                        .with_context(span("announce"))
                        .await,
                ),
                Some(Task::Phase(task)) => Event::Task {
                    epoch: item.epoch,
                    result: self.phase_task(task, &item).with_context(span(task.into())).await,
                },
            };
            let (next, claimed) = self.items.advance(item.id, event, &Guard::Claim, claim).await?;
            // Unless a person has resumed the item meanwhile.
            if next.epoch == item.epoch && next.task_at.is_none() {
                retire::discard(&self.blobs, item.id, unneeded).boxed().await?;
            }
            if !claimed {
                return Ok(());
            }
            item = next;
        }
    }

    async fn phase_task(&self, task: PhaseTask<'_>, item: &Arc<Item>) -> TaskResult {
        let Self { settings, items, workspaces, policies, .. } = self;
        let work = match task {
            PhaseTask::Admit => self.pacer.admit(item).boxed(),
            PhaseTask::Resolve => {
                async { policies.resolve_again(&*workspaces.for_request(&item.request).await?, item).await }
                    .boxed()
            }
            PhaseTask::Audit => self.auditor.audit(item).boxed(),
            PhaseTask::Gate => gate::gate(workspaces, item).boxed(),
            PhaseTask::Merge(from) => merge::merge(workspaces, item, from).boxed(),
            PhaseTask::Publish(publication) => {
                publish::publish(items, workspaces, policies, &settings.prefix, item, publication).boxed()
            }
            PhaseTask::Observe => observe::observe(workspaces, settings, item).boxed(),
            PhaseTask::BuildBatch(queue) => train::build_batch(items, workspaces, item, queue).boxed(),
            PhaseTask::Land(queue) => {
                train::land_first(items, workspaces, settings.merge_method, item, queue).boxed()
            }
        };
        let crashed = |_| {
            Err(Error::Refused(format!("the coordinator crashed in its {task} task; its log says where")))
        };
        let error =
            match in_time(AssertUnwindSafe(work).catch_unwind().map(|it| it.unwrap_or_else(crashed))).await {
                Ok(result) => return result,
                Err(error) => error,
            };
        trace::mark_failed(&opentelemetry::Context::current(), "task");
        match error.postponement() {
            Some(postponement) if postponement.until.is_none() && self.is_archived(item).await => {
                TaskResult::Failed(archived(&item.request.repository))
            }
            Some(postponement) => TaskResult::Postponed(postponement),
            None => TaskResult::Failed(error.to_string()),
        }
    }

    async fn listen(&self, item: &Item) -> Result<Heard> {
        let Some(forge) = self.forges.get(&item.request.repository) else { return Ok(Heard::default()) };
        crate::discussion::news(&*forge.tracker, item).await
    }

    /// A forge says only that access is denied. Asking also finds a renamed repository for the next try.
    async fn is_archived(&self, item: &Item) -> bool {
        let Some(forge) = self.forges.get(&item.request.repository) else { return false };
        forge.code.locate().await.is_ok_and(|location| location.archived)
    }
}

/// A coordinator that serves one command does the other tasks for any item, since those only free room or pass news on.
fn may_spend_or_push(task: Task, item: &Item) -> bool {
    item.family.has_child_to_create() || matches!(task, Task::Phase(task) if task != PhaseTask::Observe)
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Error::Unavailable(anyhow::anyhow!("the task took too long"));
    tokio::time::timeout(DEADLINE, work).await.map_err(late)?
}
