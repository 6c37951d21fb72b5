//! Programs that run beside a test, and end with it.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, UdpSocket};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::sync::watch;

use crate::in_time;

pub struct Process {
    child: Child,
    /// Standard output and error together. The sender is dropped when both close.
    printed: watch::Receiver<String>,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn();
        let child = child.unwrap_or_else(|error| {
            panic!("cannot run {:?}: {error}; `make test` installs it", command.get_program())
        });
        let (sender, printed) = watch::channel(String::new());
        std::thread::spawn(move || {
            for line in BufReader::new(reader).split(b'\n').map_while(Result::ok) {
                sender.send_modify(|printed| printed.extend([&*String::from_utf8_lossy(&line), "\n"]));
            }
        });
        Self { child, printed }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn printed(&self) -> String {
        self.printed.borrow().clone()
    }

    /// The first line, past or future, that holds `text`.
    pub async fn line_with(&self, text: &str) -> String {
        let mut printed = self.printed.clone();
        let found = in_time(text, printed.wait_for(|printed| printed.contains(text))).await.is_ok();
        assert!(found, "the process ended without printing `{text}`:\n{}", self.printed());
        self.printed().lines().find(|line| line.contains(text)).unwrap().to_owned()
    }

    /// The TCP address in a coordinator's ready line.
    pub async fn address(&self) -> String {
        self.line_with(" ready")
            .await
            .split_whitespace()
            .rfind(|word| word.starts_with("http"))
            .unwrap()
            .to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// `kill -9`.
    pub fn kill(mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        crate::eventually("a process to exit", async || self.child.try_wait().unwrap()).await.code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.signal(Signal::CONT);
            // Redis refuses to stop while it writes its first append-only file, so ask again, and then insist.
            for round in 0..3000 {
                if !matches!(self.child.try_wait(), Ok(None)) {
                    break;
                }
                if round % 100 == 0 {
                    self.signal(Signal::INT);
                }
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
        if std::thread::panicking() {
            eprintln!("--- process {} printed:\n{}", self.id(), self.printed());
        }
    }
}

/// What a program printed. It must succeed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; `make test` installs it"));
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}:\n{out}{err}");
    out.trim_end().to_owned()
}

/// For a server that cannot choose its own. It is below the ports that the kernel hands out, so nothing
/// takes it before the server starts.
pub fn free_port() -> u16 {
    loop {
        let address = ("127.0.0.1", fastrand::u16(20_000..29_000));
        // The UDP port of the same number keeps other tests off it, in any process, until this one ends.
        if let Ok(claim) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            std::mem::forget(claim);
            return address.1;
        }
    }
}

/// A real Redis with a durable append-only file.
pub struct Redis {
    server: Option<Process>,
    folder: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        let mut redis = Self { server: None, folder: TempDir::new().unwrap() };
        redis.restart().await;
        redis
    }

    /// `kill -9`, if it runs, and a new start on the same files.
    pub async fn restart(&mut self) {
        if let Some(server) = self.server.take() {
            server.kill();
        }
        let mut command = Command::new("redis-server");
        command.args([
            "--port",
            "0",
            "--unixsocket",
            "redis.sock",
            "--appendonly",
            "yes",
            "--appendfsync",
            "always",
            "--save",
            "",
        ]);
        command.current_dir(self.folder.path());
        self.server.insert(Process::spawn(command)).line_with("eady to accept connections").await;
    }

    pub fn id(&self) -> u32 {
        self.server.as_ref().unwrap().id()
    }

    pub fn url(&self) -> String {
        format!("unix://{}/redis.sock", self.folder.path().display())
    }

    pub fn call(&self, args: &[&str]) -> String {
        let output = Command::new("redis-cli")
            .args(["-s", "redis.sock"])
            .args(args)
            .current_dir(self.folder.path())
            .output();
        String::from_utf8(output.unwrap().stdout).unwrap().trim_end().to_owned()
    }
}

/// `VmRSS` for now, or `VmHWM` for the peak.
pub fn megabytes(process: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}
