//! Runs one step in a container, and enforces its limits from outside.

use std::{io, path::Path, pin::pin, sync::Mutex, time::Duration};

use bollard::query_parameters::InspectContainerOptions;
use futures::future::OptionFuture;
use gantry_proto::v1::{FaultKind, StopKind, job_result::End};
use humantime::format_duration;
use tokio::{
    select,
    time::{Instant, MissedTickBehavior, interval_at, sleep, sleep_until},
};

use crate::{
    Size, disk,
    fault::{Failure, stop},
    gateway::JobGateway,
    sandbox::{
        self, Forward, MAX_SILENCE, Sandbox, SandboxFactory,
        frame::{Frame, Kind, MAIN, OUT_OF_MEMORY, OUT_OF_PROCESSES, Step, malformed},
    },
    threads::{blocking, lock},
};

const TICK: Duration = Duration::from_millis(500);
/// How long a stopped program gets to save its state, and then to die.
const GRACE: Duration = Duration::from_secs(2);
/// Measuring the disk pauses this many times as long as it took, to bound its share of a core.
const MEASURING_PAUSE: u32 = 20;
pub const INSTALL_IT: &str = "use an image that has it, or install it in `setup`";

#[derive(Clone, Copy)]
pub struct Supervisor<'a> {
    pub factory: &'a SandboxFactory,
    /// The checkout's folder.
    pub path: &'a Path,
    /// Whatever the job changes has a later `ctime`.
    pub since: i64,
    /// Whether the job can also write to the container's own file system.
    pub writable_root: bool,
    pub wall: Duration,
    pub idle: Option<Duration>,
    pub gateway: Option<&'a JobGateway>,
}

impl Supervisor<'_> {
    /// After a stop, processes may be left until the sandbox is removed.
    pub async fn run(
        &self,
        sandbox: &mut Sandbox,
        step: &Step,
        mut forward: Option<&mut Forward>,
        mut output: impl FnMut(Kind, &[u8]) -> io::Result<()>,
    ) -> Result<End, Failure> {
        sandbox.run(MAIN, step)?;
        let (container, printed) = (sandbox.id.clone(), Mutex::new(Instant::now()));
        let mut verdict = pin!(self.verdict(&container, &printed));
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut stopped, mut silent_ticks) = (None::<(End, Instant)>, 0);
        loop {
            let reason = select! {
                frame = sandbox.next() => {
                    silent_ticks = 0;
                    let Some(frame) = frame? else { return self.after_death(sandbox, stopped).await };
                    match (frame.kind, &frame.data[..], &mut forward) {
                        (Kind::Stdout | Kind::Stderr, piece, _) => {
                            *lock(&printed) = Instant::now();
                            output(frame.kind, piece).map(|()| None)?
                        }
                        (Kind::Pong, ..) => self.exhausted(frame.number as u8),
                        (Kind::Exited, &[code, limits_hit], _) => {
                            let reason = stopped.map(|(end, _)| end).or_else(|| self.exhausted(limits_hit));
                            return Ok(reason.unwrap_or(End::ExitCode(code.into())));
                        }
                        (Kind::Unstarted, why, _) => return Err(unstarted(step, why)),
                        (.., Some(forward)) => {
                            *lock(&printed) = Instant::now();
                            forward.receive(frame).map(|()| None)?
                        }
                        _ => return Err(malformed().into()),
                    }
                }
                _ = ticks.tick() => {
                    // Counting ticks, not time, keeps a suspended worker from taking its shim for dead.
                    silent_ticks += 1;
                    match &stopped {
                        Some((end, at)) if at.elapsed() > 2 * GRACE => return Ok(end.clone()),
                        Some((_, at)) if at.elapsed() > GRACE => sandbox.send(signal(libc::SIGKILL)),
                        _ if TICK * silent_ticks > MAX_SILENCE => return Err(sandbox::silent()),
                        _ => sandbox.send(Frame::bare(Kind::Ping, 0)),
                    }
                    None
                }
                end = &mut verdict, if stopped.is_none() => Some(end),
            };
            if let Some(end) = reason.filter(|_| stopped.is_none()) {
                let is_harmful = matches!(&end, End::Stop(stop) if stop.kind() == StopKind::Resources);
                sandbox.send(signal(if is_harmful { libc::SIGKILL } else { libc::SIGTERM }));
                stopped = Some((end, Instant::now()));
            }
        }
    }

    async fn after_death(&self, sandbox: &Sandbox, stopped: Option<(End, Instant)>) -> Result<End, Failure> {
        match stopped {
            Some((end, _)) => Ok(end),
            None if sandbox.was_killed_for_memory().await => {
                self.exhausted(OUT_OF_MEMORY).ok_or_else(sandbox::ended)
            }
            None => Err(sandbox::ended()),
        }
    }

    fn exhausted(&self, limits_hit: u8) -> Option<End> {
        let settings = &self.factory.settings;
        let detail = if limits_hit & OUT_OF_MEMORY != 0 {
            format!("it ran out of memory; worker.memory allows {}", settings.memory)
        } else if limits_hit & OUT_OF_PROCESSES != 0 {
            format!("it ran out of processes; worker.processes allows {}", settings.processes)
        } else {
            return None;
        };
        Some(stop(StopKind::Resources, detail))
    }

    /// Resolves when the clock, the disk or the gateway says that the work must stop.
    async fn verdict(&self, container: &str, printed: &Mutex<Instant>) -> End {
        select! {
            () = sleep(self.wall) => {
                stop(StopKind::Wall, format!("it ran for longer than {}", format_duration(self.wall)))
            }
            Some(end) = OptionFuture::from(self.gateway.map(JobGateway::halted)) => end,
            end = self.meter(container, printed) => end,
        }
    }

    /// Measures the disk use, which also shows file activity. The pauses grow with the time that this takes.
    async fn meter(&self, container: &str, printed: &Mutex<Instant>) -> End {
        let (settings, mut next) = (&self.factory.settings, Instant::now() + TICK / 2);
        let (mut last, mut files_changed) = (disk::Written::default(), Instant::now());
        let (mut root_bytes, mut next_root) = (0, next + 2 * TICK);
        loop {
            sleep_until(next).await;
            if self.writable_root && Instant::now() >= next_root {
                let (started, size) = (Instant::now(), Some(InspectContainerOptions { size: true }));
                let inspected = self.factory.engine.docker.inspect_container(container, size).await;
                let size = inspected.ok().and_then(|found| found.size_rw?.try_into().ok());
                if let Some(size) = size.filter(|size| *size != root_bytes) {
                    (root_bytes, files_changed) = (size, Instant::now());
                }
                next_root = Instant::now() + started.elapsed() * MEASURING_PAUSE;
            }
            let (started, path, since) = (Instant::now(), self.path.to_owned(), self.since);
            let measured =
                blocking(move || Ok((disk::written(&path, since), disk::free_bytes(&path)?))).await;
            next = Instant::now() + (started.elapsed() * MEASURING_PAUSE).max(TICK);
            let log = |error: &_| tracing::debug!(%error, "cannot measure a job's disk use");
            let Ok((written, free)) = measured.inspect_err(log) else { continue };
            if written.bytes + root_bytes > settings.disk.0 {
                let detail = format!("it used too much disk space; worker.disk allows {}", settings.disk);
                return stop(StopKind::Resources, detail);
            }
            // The backstop for what cannot be measured, such as an open file with no name.
            if free < settings.min_free_disk.0 / 4 {
                return stop(StopKind::Resources, format!("the worker's disk has only {} free", Size(free)));
            }
            if std::mem::replace(&mut last, written) != written {
                files_changed = Instant::now();
            }
            let traffic = self.gateway.map(JobGateway::last_activity);
            let active = traffic.unwrap_or(files_changed).max(files_changed).max(*lock(printed));
            if let Some(idle) = self.idle.filter(|idle| started.saturating_duration_since(active) >= *idle) {
                let detail = format!("no traffic, output or file activity for {}", format_duration(idle));
                return stop(StopKind::Idle, detail);
            }
        }
    }
}

fn signal(number: i32) -> Frame {
    Frame::bare(Kind::Signal, number as u32)
}

fn unstarted(step: &Step, why: &[u8]) -> Failure {
    let (program, why) = (&step.argv[0], why.escape_ascii());
    // A program whose loader is missing is reported as missing itself.
    let fix = match program.starts_with(crate::agent::AGENTS_DIR) {
        true => "the agent needs an image with glibc, such as Debian",
        false => INSTALL_IT,
    };
    Failure::new(FaultKind::MissingTool, format!("cannot start `{program}`: {why}; {fix}"))
}
