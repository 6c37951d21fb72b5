//! What happens inside a job's container: the probes, then the agent or the command.

use std::{sync::Arc, time::Duration};

use bstr::ByteSlice;
use gantry_proto::{
    paths,
    v1::{Agent, Command, FaultKind, Job, JobResult, StopKind, job::Work, job_result::End},
};
use tokio::time::Instant;

use super::{
    Link, Runner, files,
    output::{Output, Spool, WholeLines, printable},
    shell,
    watch::Watch,
};
use crate::{
    agent::{self, Launch},
    fault::{Failure, stop},
    gateway,
    sandbox::{
        Forward, Sandbox,
        frame::{Frame, Kind, Step},
    },
};

const MAX_PROBE: Duration = Duration::from_secs(5);
/// A command's followers see at most one line in this time.
const PROGRESS_PAUSE: Duration = Duration::from_millis(200);
const STDIN_FILE: &str = "/gantry/run/stdin";

/// Made first, so that a job which cannot run fails before anything is spent on it.
pub struct Plan<'a> {
    runner: &'a Runner,
    job: &'a Job,
    link: Arc<dyn Link>,
    env: Vec<(String, String)>,
    gateway: Option<gateway::Session>,
}

/// Where the results go. They are kept even if a later part fails.
pub struct Done<'a> {
    pub output: &'a mut Output,
    pub result: &'a mut JobResult,
    pub conversation: &'a mut Option<Spool>,
}

impl<'a> Plan<'a> {
    pub fn new(
        runner: &'a Runner,
        job: &'a Job,
        pass_env: &[String],
        link: Arc<dyn Link>,
    ) -> Result<Self, Failure> {
        let mut env = runner.pass_env(pass_env)?;
        if job.source.as_ref().is_some_and(|source| !source.harness_tree.is_empty()) {
            env.push(("YNH_HARNESS_DIR".into(), paths::HARNESS.into()));
        }
        env.extend((!job.traceparent.is_empty()).then(|| ("TRACEPARENT".into(), job.traceparent.clone())));
        let gateway = job.grant.as_ref().map(|grant| runner.gateway.session(grant, link.clone()));
        Ok(Self { runner, job, link, env, gateway: gateway.transpose().map_err(Failure)? })
    }

    pub async fn carry_out(
        &self,
        sandbox: &mut Sandbox,
        watch: Watch<'_>,
        done: Done<'_>,
    ) -> Result<End, Failure> {
        sandbox.put(Frame::new(Kind::Folder, 0o755, paths::RUN_DIR)).await?;
        for probe in &self.job.probes {
            let (step, mut printed) = (self.step(shell(&probe.command), []), Vec::<u8>::new());
            let keep = |_, piece: &[u8]| {
                printed.extend(piece.iter().take(8192 - printed.len()));
                Ok(())
            };
            let end = Watch { wall: MAX_PROBE, idle: None, ..watch }.run(sandbox, &step, None, keep).await?;
            let line = self.runner.redactor.bytes(&printed).lines().find_map(printable).unwrap_or_default();
            if let End::ExitCode(126 | 127) = end {
                let fix = "use an image that has it, or install it in `setup`";
                return Err(Failure::new(
                    FaultKind::MissingTool,
                    format!("`{}` cannot run ({line}); {fix}", probe.name),
                ));
            } else if !sandbox.is_quiet() {
                return Ok(end);
            }
            done.result.versions.insert(probe.name.clone(), line);
        }
        let watch = Watch { gateway: self.gateway.as_ref(), ..watch };
        match &self.job.work {
            Some(Work::Agent(agent)) => self.turn(agent, sandbox, watch, done).await,
            Some(Work::Command(command)) => self.command(command, sandbox, watch, done).await,
            None => {
                Err(Failure::worker("the job has work of a kind that this worker does not know; upgrade it"))
            }
        }
    }

    fn step(&self, argv: Vec<String>, env: impl IntoIterator<Item = (String, String)>) -> Step {
        let env = self.env.iter().cloned().chain(env).collect();
        Step { argv, env, folder: paths::CHECKOUT.into(), ..Step::default() }
    }

    async fn command(
        &self,
        command: &Command,
        sandbox: &mut Sandbox,
        watch: Watch<'_>,
        mut done: Done<'_>,
    ) -> Result<End, Failure> {
        sandbox.put_file(paths::TASK_FILE, 0o644, self.job.task.as_bytes()).await?;
        let step = self.step(command.argv.clone(), self.job.grant.iter().flat_map(agent::command_env));
        let end = self.work(sandbox, watch, &step, &mut done, follow(&*self.link)).await?;
        if !command.result_file.is_empty() && sandbox.is_quiet() {
            match files::result_file(sandbox, &command.result_file).await? {
                Some(content) => done.result.result_file = self.runner.redactor.bytes(&content).into(),
                None => done.output.note("the result file is over 64 KiB, and was not read")?,
            }
        }
        Ok(end)
    }

    async fn turn(
        &self,
        agent: &Agent,
        sandbox: &mut Sandbox,
        watch: Watch<'_>,
        mut done: Done<'_>,
    ) -> Result<End, Failure> {
        let Launch { argv, env, files, stdin, conversation_dir, mut reader } =
            agent::launch(self.job, agent).map_err(Failure)?;
        sandbox.put(Frame::new(Kind::Folder, 0o700, conversation_dir)).await?;
        for (path, content) in files.into_iter().chain([(STDIN_FILE.into(), stdin)]) {
            sandbox.put_file(path, 0o600, &content).await?;
        }
        if !agent.resume_session.is_empty() {
            files::restore_conversation(sandbox, conversation_dir, &*self.link, || self.runner.spool())
                .await?;
        }
        let step = Step { stdin: STDIN_FILE.into(), split_output: true, ..self.step(argv, env) };
        let read = |stream, piece: &[u8]| {
            if stream == Kind::Stdout {
                reader.push(piece).into_iter().for_each(|line| self.link.progress(line));
            }
        };
        let end = self.work(sandbox, watch, &step, &mut done, read).await?;

        let outcome = reader.finish();
        done.result.reply = self.runner.redactor.text(&outcome.reply);
        if sandbox.is_quiet() {
            *done.conversation =
                files::save_conversation(sandbox, conversation_dir, self.runner.spool()).await?;
        }
        match done.conversation {
            Some(_) => done.result.session = outcome.session,
            None => done.output.note("the conversation could not be saved, so it cannot be resumed")?,
        }
        Ok(match (end, outcome.error) {
            (End::ExitCode(_), Some(error)) => stop(StopKind::AgentError, error),
            (end, _) => end,
        })
    }

    /// Runs the job's own step with its gateway. `show` gets the output once it is redacted.
    async fn work(
        &self,
        sandbox: &mut Sandbox,
        watch: Watch<'_>,
        step: &Step,
        done: &mut Done<'_>,
        mut show: impl FnMut(Kind, &[u8]),
    ) -> Result<End, Failure> {
        let mut forward = self
            .gateway
            .clone()
            .map(|session| Forward::new(sandbox, gateway::PORT, move |io| session.clone().serve(io)));
        let keep = |stream, piece: &[u8]| done.output.push(stream, piece).map(|safe| show(stream, &safe));
        let started = Instant::now();
        let mut end = watch.run(sandbox, step, forward.as_mut(), keep).await;
        drop(forward);
        done.result.wall_ms = started.elapsed().as_millis() as u64;
        if let Some(gateway) = &self.gateway {
            if let (Some(objection), Ok(claimed @ End::ExitCode(_))) = (gateway.finish().await, &mut end) {
                *claimed = objection;
            }
            (done.result.usage, done.result.model) = (Some(gateway.usage()), gateway.model());
        }
        done.output.finish()?;
        end
    }
}

/// Shows followers the latest line of a command's output, now and then.
pub fn follow(link: &dyn Link) -> impl FnMut(Kind, &[u8]) {
    let (mut next, mut lines) = (Instant::now(), WholeLines::default());
    move |_, piece| {
        if let Some(line) = lines.latest(piece).filter(|_| Instant::now() >= next) {
            next = Instant::now() + PROGRESS_PAUSE;
            link.progress(line);
        }
    }
}
