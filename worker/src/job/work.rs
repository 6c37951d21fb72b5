//! What happens inside a job's container: the probes, then the agent or the command.

use std::{sync::Arc, time::Duration};

use bstr::ByteSlice;
use gantry_proto::{
    paths,
    v1::{Agent, Command, FaultKind, Job, JobResult, StopKind, job::Work, job_result::End},
};
use tokio::time::Instant;

use super::{
    CANNOT_EXECUTE, Coordinator, Runner, Supervisor, files,
    output::{Output, Spool, WholeLines, printable},
    retried, shell,
    supervisor::INSTALL_IT,
};
use crate::{
    agent::{self, Launch},
    fault::{Failure, stop},
    gateway::{self, JobGateway},
    sandbox::{
        Forward, Sandbox,
        frame::{Frame, Kind, Step},
    },
};

const MAX_PROBE: Duration = Duration::from_secs(5);
const MAX_PROBE_BYTES: usize = 8192;
/// A command's followers see at most one line in this time.
const PROGRESS_PAUSE: Duration = Duration::from_millis(200);
const STDIN_FILE: &str = "/gantry/run/stdin";

/// Made first, so that a job which cannot run fails before anything is spent on it.
pub struct Workload<'a> {
    pub runner: &'a Runner,
    pub job: &'a Job,
    pub coordinator: Arc<dyn Coordinator>,
    env: Vec<(String, String)>,
    gateway: Option<JobGateway>,
}

/// Where a workload runs, and where its results go. They are kept even if a later part fails.
pub struct Execution<'a> {
    pub sandbox: &'a mut Sandbox,
    pub supervisor: Supervisor<'a>,
    pub output: &'a mut Output,
    pub result: &'a mut JobResult,
    pub conversation: &'a mut Option<Spool>,
}

impl<'a> Workload<'a> {
    pub fn new(runner: &'a Runner, job: &'a Job, coordinator: Arc<dyn Coordinator>) -> Result<Self, Failure> {
        let mut env = runner.pass_env(job.environment.as_ref().map_or(&[], |wanted| &wanted.pass_env))?;
        if job.source.as_ref().is_some_and(|source| !source.harness_tree.is_empty()) {
            env.push(("YNH_HARNESS_DIR".into(), paths::HARNESS.into()));
        }
        env.extend((!job.traceparent.is_empty()).then(|| ("TRACEPARENT".into(), job.traceparent.clone())));
        let gateway = job.grant.as_ref().map(|grant| runner.gateway.open(grant, coordinator.clone()));
        Ok(Self { runner, job, coordinator, env, gateway: gateway.transpose().map_err(Failure)? })
    }

    pub async fn run<'e>(&'e self, mut exec: Execution<'e>) -> Result<End, Failure> {
        exec.sandbox.put(Frame::new(Kind::Folder, 0o755, paths::RUN_DIR)).await?;
        for probe in &self.job.probes {
            let (step, mut printed) = (self.step(shell(&probe.command), []), Vec::<u8>::new());
            let keep = |_, piece: &[u8]| {
                printed.extend(piece.iter().take(MAX_PROBE_BYTES - printed.len()));
                Ok(())
            };
            let briefly = Supervisor { wall: MAX_PROBE, idle: None, ..exec.supervisor };
            let end = briefly.run(exec.sandbox, &step, None, keep).await?;
            let line = self.runner.redactor.bytes(&printed).lines().find_map(printable).unwrap_or_default();
            if matches!(end, End::ExitCode(code) if CANNOT_EXECUTE.contains(&code)) {
                let detail = format!("`{}` cannot run ({line}); {INSTALL_IT}", probe.name);
                return Err(Failure::new(FaultKind::MissingTool, detail));
            } else if !exec.sandbox.is_idle() {
                return Ok(end);
            }
            exec.result.versions.insert(probe.name.clone(), line);
        }
        exec.supervisor.gateway = self.gateway.as_ref();
        match &self.job.work {
            Some(Work::Agent(agent)) => self.turn(agent, exec).await,
            Some(Work::Command(command)) => self.command(command, exec).await,
            None => {
                Err(Failure::worker("the job has work of a kind that this worker does not know; upgrade it"))
            }
        }
    }

    fn step(&self, argv: Vec<String>, env: impl IntoIterator<Item = (String, String)>) -> Step {
        let env = self.env.iter().cloned().chain(env).collect();
        Step { argv, env, folder: paths::CHECKOUT.into(), ..Step::default() }
    }

    async fn command(&self, command: &Command, mut exec: Execution<'_>) -> Result<End, Failure> {
        exec.sandbox.put_file(paths::TASK_FILE, 0o644, self.job.task.as_bytes()).await?;
        let step = self.step(command.argv.clone(), self.job.grant.iter().flat_map(agent::command_env));
        let end = exec.step(&step, follow(&*self.coordinator)).await?;
        if !command.result_file.is_empty() && exec.sandbox.is_idle() {
            match files::result_file(exec.sandbox, &command.result_file).await? {
                Some(content) => exec.result.result_file = self.runner.redactor.bytes(&content).into(),
                None => exec.output.note("the result file is over 64 KiB, and was not read")?,
            }
        }
        Ok(end)
    }

    async fn turn(&self, agent: &Agent, mut exec: Execution<'_>) -> Result<End, Failure> {
        let Launch { argv, env, files, stdin, conversation_dir, mut reader } =
            agent::launch(self.job, agent).map_err(Failure)?;
        exec.sandbox.put(Frame::new(Kind::Folder, 0o700, conversation_dir)).await?;
        for (path, content) in files.into_iter().chain([(STDIN_FILE.into(), stdin)]) {
            exec.sandbox.put_file(&path, 0o600, &content).await?;
        }
        if !agent.resume_session.is_empty() {
            let saved =
                retried(|| files::download_conversation(&*self.coordinator, self.runner.spool())).await?;
            files::restore_conversation(exec.sandbox, conversation_dir, saved).await?;
        }
        let step = Step { stdin: STDIN_FILE.into(), split_output: true, ..self.step(argv, env) };
        let read = |stream, piece: &[u8]| {
            if stream == Kind::Stdout {
                reader.push(piece).into_iter().for_each(|line| self.coordinator.progress(line));
            }
        };
        let end = exec.step(&step, read).await?;

        let outcome = reader.finish();
        exec.result.reply = self.runner.redactor.text(&outcome.reply);
        if exec.sandbox.is_idle() {
            *exec.conversation =
                files::save_conversation(exec.sandbox, conversation_dir, self.runner.spool()).await?;
        }
        match exec.conversation {
            Some(_) => exec.result.session = outcome.session,
            None => exec.output.note("the conversation could not be saved, so it cannot be resumed")?,
        }
        Ok(match (end, outcome.error) {
            (End::ExitCode(_), Some(error)) => stop(StopKind::AgentError, error),
            (end, _) => end,
        })
    }
}

impl Execution<'_> {
    /// Runs the job's own step with its gateway. `show` gets the output once it is redacted.
    async fn step(&mut self, step: &Step, mut show: impl FnMut(Kind, &[u8])) -> Result<End, Failure> {
        let Self { sandbox, supervisor, output, result, .. } = self;
        let forward = |job: JobGateway| Forward::new(sandbox, gateway::PORT, move |io| job.clone().serve(io));
        let mut forward = supervisor.gateway.cloned().map(forward);
        let keep = |stream, piece: &[u8]| output.push(stream, piece).map(|safe| show(stream, &safe));
        let started = Instant::now();
        let mut end = supervisor.run(sandbox, step, forward.as_mut(), keep).await;
        drop(forward);
        result.wall_ms = started.elapsed().as_millis() as u64;
        if let Some(gateway) = supervisor.gateway {
            if let (Some(objection), Ok(claimed @ End::ExitCode(_))) = (gateway.finish().await, &mut end) {
                *claimed = objection;
            }
            (result.usage, result.model) = (Some(gateway.usage()), gateway.model());
        }
        output.finish()?;
        end
    }
}

/// Shows followers the latest line of a command's output, now and then.
pub fn follow(coordinator: &dyn Coordinator) -> impl FnMut(Kind, &[u8]) {
    let (mut next, mut lines) = (Instant::now(), WholeLines::default());
    move |_, piece| {
        if let Some(line) = lines.latest(piece).filter(|_| Instant::now() >= next) {
            next = Instant::now() + PROGRESS_PAUSE;
            coordinator.progress(line);
        }
    }
}
