//! Jobs in real containers. They need `make test-images`.

mod agents;
mod containment;
mod environments;

use std::sync::Arc;

use bollard::query_parameters::{ListContainersOptions, ListVolumesOptions};
use gantry_proto::v1::{
    Command, Environment, Job, JobResult, Limits, job::Work, job_result::End, report_part::Part,
};
use gantry_testkit::{DEADLINE, eventually};
use tempfile::TempDir;

use super::{Runner, shell};
use crate::{Settings, state::children, testing::Origin};

const BUSYBOX: &str = "gantry/test-busybox";
const TOOLCHAINS: &str = "gantry/test-toolchains";

struct Bench {
    runner: Arc<Runner>,
    origin: Arc<Origin>,
    state: TempDir,
}

/// A report as the coordinator would read it.
#[derive(Default)]
struct Outcome {
    result: JobResult,
    /// Kind, path and content.
    changes: Vec<String>,
    conversation: Vec<u8>,
    transcript: Vec<u8>,
}

impl Outcome {
    fn end(&self) -> String {
        match self.result.end.as_ref().unwrap() {
            End::ExitCode(code) => format!("exit {code}"),
            End::Stop(stop) => format!("{:?}: {}", stop.kind(), stop.detail),
            End::Fault(fault) => format!("{:?}: {}", fault.kind(), fault.detail),
        }
    }

    #[track_caller]
    fn ends(&self, start: &str) -> &Self {
        assert!(self.end().starts_with(start), "{}, after: {:.3000}", self.end(), self.output());
        self
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&self.result.output).trim_end().into()
    }
}

impl Bench {
    async fn new(settings: Settings) -> Self {
        let (origin, state) = (Origin::new("echo one > a; echo /out > .gitignore"), TempDir::new().unwrap());
        Self { runner: Runner::start(settings, state.path()).await.unwrap(), origin, state }
    }

    fn job(&self, script: &str) -> Job {
        Job {
            source: Some(self.origin.source()),
            environment: Some(Environment { image: BUSYBOX.into(), ..Default::default() }),
            limits: Some(Limits {
                wall_ms: DEADLINE.as_millis() as u64,
                idle_ms: None,
                change_bytes: 8 << 20,
                change_files: 100,
            }),
            work: Some(Work::Command(Command { argv: shell(script), ..Default::default() })),
            keep_changes: true,
            ..Default::default()
        }
    }

    async fn run(&self, script: &str, adjust: impl FnOnce(&mut Job)) -> Outcome {
        let mut job = self.job(script);
        adjust(&mut job);
        self.resume(&job, Vec::new()).await
    }

    async fn resume(&self, job: &Job, conversation: Vec<u8>) -> Outcome {
        let setup = job.environment.iter().flat_map(|environment| &environment.setup).next();
        let mut link = self.origin.link(job.source.as_ref().unwrap(), setup.map(|setup| &*setup.commit));
        link.conversation = conversation;
        link.allowance = job.grant.as_ref().and_then(|grant| grant.allowance).unwrap_or_default();
        let report = super::run(&self.runner, job, Arc::new(link)).await;
        let mut outcome = Outcome::default();
        let read = |part| {
            match part {
                Part::Result(result) => outcome.result = result,
                Part::Change(change) => {
                    outcome.changes.push(format!("{:?} {} ", change.kind(), change.path.escape_ascii()))
                }
                Part::Content(piece) => {
                    outcome.changes.last_mut().unwrap().push_str(&String::from_utf8_lossy(&piece))
                }
                Part::Conversation(piece) => outcome.conversation.extend(piece),
                Part::Transcript(piece) => outcome.transcript.extend(piece),
                Part::End(_) => {}
            }
            Ok(())
        };
        report.send(read).unwrap();
        outcome.changes.sort();
        outcome
    }

    async fn containers(&self) -> Vec<String> {
        let engine = &self.runner.factory.engine;
        let own = ListContainersOptions { all: true, filters: engine.own(), ..Default::default() };
        engine
            .docker
            .list_containers(Some(own))
            .await
            .unwrap()
            .into_iter()
            .flat_map(|found| found.id)
            .collect()
    }

    /// Ends the worker, and shows that it leaves nothing but its caches.
    async fn close(&self) {
        self.runner.close().await;
        assert_eq!(self.containers().await, [""; 0]);
        let engine = &self.runner.factory.engine;
        let volumes = engine.docker.list_volumes(Some(ListVolumesOptions { filters: engine.own() })).await;
        assert_eq!(volumes.unwrap().volumes.unwrap_or_default(), []);
        assert_eq!(children(&self.state.path().join("scratch")).count(), 0);
    }
}

fn environment(job: &mut Job) -> &mut Environment {
    job.environment.as_mut().unwrap()
}

fn limits(job: &mut Job) -> &mut Limits {
    job.limits.as_mut().unwrap()
}

fn command(job: &mut Job) -> &mut Command {
    let Some(Work::Command(command)) = &mut job.work else { unreachable!() };
    command
}
