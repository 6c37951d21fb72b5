//! One job: lay out a tree, run a program in a new container, and tell what happened.

mod files;
mod output;
mod report;
mod runner;
mod services;
mod supervisor;
#[cfg(test)]
mod tests;
mod work;

use std::{io, sync::Arc, time::Duration};

use backon::Retryable;
use futures::{TryFutureExt, future::try_join_all};
use gantry_proto::paths::HARNESS;
use gantry_proto::v1::{
    Fault, FaultKind, Job, Stop, StopKind, fetch_source_request::Want, job::Work, job_result::End,
};
use output::Output;
pub use output::printable;
pub use report::Report;
pub use runner::{Runner, mark_used};
pub use supervisor::Supervisor;
pub use work::follow;
use work::{Execution, Workload};

use crate::{
    docker::User,
    environment::Recipe,
    fault::Failure,
    gateway::Ledger,
    pool::{JobSandbox, PoolSpec},
    source::{Download, Id, Revision},
    threads::blocking,
};

/// A download fails with this kind of error when the connection is at fault.
pub const CONNECTION_LOST: io::ErrorKind = io::ErrorKind::ConnectionAborted;

/// A shell's exit codes for a program that is missing or cannot be executed.
const CANNOT_EXECUTE: std::ops::RangeInclusive<i32> = 126..=127;

/// What a job needs of the coordinator.
#[async_trait::async_trait]
pub trait Coordinator: Ledger {
    async fn download(&self, want: Want) -> io::Result<Download>;
    fn progress(&self, line: String);
}

/// Dropping the future ends the job and leaves nothing behind.
pub async fn run(runner: &Runner, job: &Job, coordinator: Arc<dyn Coordinator>) -> Report {
    let (mut report, mut output) = (Report::default(), runner.output());
    let attempted =
        async { attempt(&Workload::new(runner, job, coordinator)?, &mut output, &mut report).await };
    let mut end = attempted.await.unwrap_or_else(|failure| End::Fault(failure.0));
    if let End::Fault(Fault { detail, .. }) | End::Stop(Stop { detail, .. }) = &mut end {
        *detail = runner.redactor.text(detail);
    }
    let result = &mut report.result;
    (result.lease, result.end) = (job.lease.clone(), Some(end));
    (result.output, result.output_cut) = (output.capped.bytes().into(), output.capped.is_cut());
    report.transcript = Some(output.transcript);
    runner.caches_grew.notify_one();
    report
}

async fn attempt(work: &Workload<'_>, output: &mut Output, report: &mut Report) -> Result<End, Failure> {
    let Workload { runner, job, .. } = *work;
    let coordinator = &*work.coordinator;
    let (Some(source), Some(wanted), Some(limits)) = (&job.source, &job.environment, job.limits) else {
        return Err(Failure::worker("the job lacks its source, environment or limits"));
    };
    let revision = Revision::parse(source)?;
    let harness: Option<Id> =
        (!source.harness_tree.is_empty()).then(|| source.harness_tree.parse()).transpose()?;
    let setup_commit: Option<Id> = wanted.setup.as_ref().map(|setup| setup.commit.parse()).transpose()?;

    if runner.state.restore()? {
        // Someone has deleted part of the state folder, so the pooled checkouts may be broken.
        while runner.pool.evict() {}
    }
    let progress = |line| coordinator.progress(line);
    let mut find_image = async |name: &String| {
        let image = runner.images.pinned(name, wanted.pins.get(name), progress).await?;
        report.result.pins.insert(name.clone(), image.pin(name));
        Ok::<_, Failure>(image)
    };
    let (image, mut service_images) = (find_image(&wanted.image).await?, Vec::new());
    for service in &wanted.services {
        service_images.push(find_image(&service.image).await?);
    }
    report.result.image_digest = image.id.clone();
    let user = &User::choose(&image, wanted.image_user);
    let mut agents = None;
    if matches!(job.work, Some(Work::Agent(_))) {
        let supplier = runner.images.get(&runner.settings().agent_image, progress).await?;
        agents = Some(supplier).filter(|supplier| supplier.id != image.id);
    }

    let name = &source.repository;
    let repository = &runner.repository(name).await?;
    let others: Vec<_> = harness.into_iter().chain(setup_commit).collect();
    let download = |have| coordinator.download(Want::Objects(have));
    let fetch = || retried(|| repository.complete(&revision, &others, download)).map_err(fetch_failure);
    let (mut prepared, idle) = (None, limits.idle_ms.map(Duration::from_millis));
    if let Some(setup) = &wanted.setup {
        fetch().await?;
        let recipe = Recipe { runner, coordinator, name, repository, image: &image, user, setup, idle };
        prepared = Some(recipe.prepare(&mut report.result).await?);
    }
    let factory = &runner.factory;
    // On a cold job the container starts here, while the source is fetched and laid out.
    let spec = PoolSpec::new(factory, name, image, user.clone(), agents, prepared);
    let claim = report.claim.insert(runner.pool.claim(spec, revision.tree).await?);
    fetch().await?;
    let JobSandbox { sandbox, path, since, etc } = claim.enter(repository.clone(), revision).await?;

    if let Some(tree) = harness {
        let repository = repository.clone();
        let read = move || files::harness(&repository, tree).inspect_err(|why| repository.note_error(why));
        for frame in blocking(read).await? {
            sandbox.put(frame).await?;
        }
        sandbox.seal(HARNESS).await?;
    }
    let beside = &sandbox.id;
    let start = |(service, image)| services::Running::start(runner, service, image, beside, etc.clone());
    let services = try_join_all(wanted.services.iter().zip(service_images).map(start)).await?;

    let wall = Duration::from_millis(limits.wall_ms);
    let writable_root = wanted.setup.is_some();
    let supervisor = Supervisor { factory, path, since, writable_root, wall, idle, gateway: None };
    let Report { result, conversation, .. } = report;
    let mut end = work.run(Execution { sandbox, supervisor, output, result, conversation }).await?;
    // The change's code runs as the user who owns the harness, so it can undo the read-only modes.
    if harness.is_some() && matches!(end, End::ExitCode(_)) && sandbox.seal(HARNESS).await? {
        end = End::Stop(Stop { kind: StopKind::Tamper.into(), ..Stop::default() });
    }

    // A check that failed without its service has not judged the change.
    let lost_service = services.into_iter().find_map(services::Running::failure);
    if let Some(failure) = lost_service.filter(|_| !job.keep_changes && end != End::ExitCode(0)) {
        return Err(failure);
    }
    if job.keep_changes && !matches!(end, End::Fault(_)) {
        let mut changes = claim.changes(limits).await?;
        report.result.uncarried = std::mem::take(&mut changes.uncarried);
        report.changes = Some(changes);
    }
    Ok(end)
}

fn fetch_failure(error: io::Error) -> Failure {
    let kind = if error.kind() == CONNECTION_LOST { FaultKind::Unavailable } else { FaultKind::Worker };
    Failure::new(kind, format!("cannot fetch the source: {error}"))
}

/// Repeats a download that a lost connection cut short. Each attempt waits for a connection.
async fn retried<T, F: Future<Output = io::Result<T>>>(download: impl Fn() -> F) -> io::Result<T> {
    let pauses = [50, 200, 500, 1000, 2000, 4000, 8000, 16_000].map(Duration::from_millis);
    download.retry(pauses.into_iter()).when(|error| error.kind() == CONNECTION_LOST).await
}

pub fn shell(command: &str) -> Vec<String> {
    ["/bin/sh", "-c", command].map(String::from).into()
}
