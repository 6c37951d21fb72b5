//! Starts programs, passes on their output and reaps them.

use std::{
    fs::{self, File},
    io::{self, PipeReader, Read},
    os::unix::{net::UnixStream, process::CommandExt},
    process::{Command, Stdio},
};

use crate::{
    Worker,
    frame::{self, Frame, Kind, MAIN, OUT_OF_MEMORY, OUT_OF_PROCESSES, Step},
    sys::{self, Interest},
};

/// The most pieces that a pipe can buffer.
const FULL_PIPE: usize = (1 << 20) / frame::PIECE;

pub struct Steps {
    child_signals: UnixStream,
    running: Vec<Running>,
}

struct Running {
    number: u32,
    pid: i32,
    pipes: Vec<(Kind, PipeReader)>,
}

impl Steps {
    pub fn new() -> io::Result<Self> {
        Ok(Self { child_signals: sys::child_signals()?, running: Vec::new() })
    }

    pub fn start(&mut self, order: &Frame, worker: &mut Worker) -> io::Result<()> {
        let step = Step::from_frame(order).ok_or_else(frame::malformed)?;
        let (program, arguments) = step.argv.split_first().ok_or_else(frame::malformed)?;
        let mut stdin = Stdio::null();
        if !step.stdin.is_empty() {
            stdin = File::open(&step.stdin)?.into();
            fs::remove_file(&step.stdin)?;
        }
        let mut pipes = Vec::new();
        let mut pipe = |kind| {
            let (reader, writer) = io::pipe()?;
            sys::set_nonblocking(&reader)?;
            pipes.push((kind, reader));
            io::Result::Ok(writer)
        };
        let stdout = pipe(Kind::Stdout)?;
        let stderr = if step.split_output { pipe(Kind::Stderr)? } else { stdout.try_clone()? };
        let mut command = Command::new(program);
        command.args(arguments).envs(step.env).current_dir(step.folder).process_group(0);
        match command.stdin(stdin).stdout(stdout).stderr(stderr).spawn() {
            Ok(child) => self.running.push(Running { number: order.number, pid: child.id() as i32, pipes }),
            Err(error) => worker.send(Frame::new(Kind::Unstarted, order.number, error.to_string()))?,
        }
        Ok(())
    }

    pub fn interests(&self, interests: &mut Vec<Interest>) {
        interests.push(Interest::read(&self.child_signals));
        interests
            .extend(self.running.iter().flat_map(|step| &step.pipes).map(|(_, pipe)| Interest::read(pipe)));
    }

    pub fn advance(&mut self, buffer: &mut [u8], worker: &mut Worker) -> io::Result<()> {
        for step in &mut self.running {
            step.pass_output(1, buffer, worker)?;
        }
        if self.child_signals.read(buffer).is_err() {
            return Ok(());
        }
        while let Some((pid, code)) = sys::reap() {
            let Some(at) = self.running.iter().position(|step| step.pid == pid) else { continue };
            let mut step = self.running.remove(at);
            if step.number == MAIN {
                sys::end_all_processes();
                self.running.clear();
            }
            step.pass_output(FULL_PIPE, buffer, worker)?;
            worker.send(Frame::new(Kind::Exited, step.number, [code, limits_hit()]))?;
        }
        Ok(())
    }
}

impl Running {
    fn pass_output(&mut self, pieces: usize, buffer: &mut [u8], worker: &mut Worker) -> io::Result<()> {
        let mut ended = Vec::new();
        for (kind, pipe) in &mut self.pipes {
            for _ in 0..pieces {
                let Ok(count) = pipe.read(buffer) else { break };
                if count == 0 {
                    ended.push(*kind);
                    break;
                }
                worker.send(Frame::new(*kind, self.number, &buffer[..count]))?;
            }
        }
        self.pipes.retain(|(kind, _)| !ended.contains(kind));
        Ok(())
    }
}

/// Reads the counters of the container's control group, of version 2 or 1.
pub fn limits_hit() -> u8 {
    let counted = |files: [&str; 2], counter: &str| {
        let text = files.iter().find_map(|file| fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok());
        text.is_some_and(|text| text.lines().any(|line| line.strip_prefix(counter).is_some_and(|n| n != "0")))
    };
    u8::from(counted(["memory.events", "memory/memory.oom_control"], "oom_kill ")) * OUT_OF_MEMORY
        + u8::from(counted(["pids.events", "pids/pids.events"], "max ")) * OUT_OF_PROCESSES
}
