//! The private `redis-server` of `gantry up`.

use std::fs::File;
use std::process::Stdio;

use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use crate::failure::{Exit, Result};
use crate::home::Home;

const PROGRAMS: [&str; 2] = ["redis-server", "valkey-server"];
pub const MISSING: &str = "redis-server is not on PATH; install it (`apt-get install redis-server`), or name a Redis in `coordinator.redis.url`";

pub struct PrivateRedis {
    pub url: String,
    pub server: Child,
    /// Reads the server's log, so that a full pipe never blocks the server.
    _log_reader: JoinSet<std::io::Result<u64>>,
}

pub fn program() -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH")?;
    let places = |name| std::env::split_paths(&path).map(move |folder| folder.join(name));
    PROGRAMS.into_iter().flat_map(places).find(|file| file.is_file())
}

impl PrivateRedis {
    /// The server inherits `lock`, so that no second one opens its files while it is still shutting down.
    /// Call this on the main thread: the server is told to stop when the thread that started it ends.
    pub async fn start(home: &Home, lock: File) -> Result<Self> {
        let mut command = Command::new(program().ok_or_else(|| Exit::Unreachable.because(MISSING))?);
        command
            .args(["--port", "0", "--unixsocket", "redis.sock", "--unixsocketperm", "600"])
            .args(["--appendonly", "yes", "--appendfsync", "always", "--save", ""])
            .current_dir(home.private("redis")?)
            .env_clear()
            .stdin(lock)
            .stdout(Stdio::piped())
            // Ctrl-C must reach it only after the coordinator has stopped.
            .process_group(0);
        #[allow(unsafe_code)]
        // SAFETY: the closure makes one system call and allocates nothing, as code between fork and exec must.
        unsafe {
            command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?));
        }
        let failed = |error| Exit::Unreachable.because(format!("cannot start redis-server: {error}"));
        let mut server = command.spawn().map_err(failed)?;
        let mut log = BufReader::new(server.stdout.take().expect("its output is piped")).lines();
        let mut last_words = String::new();
        while let Some(line) = log.next_line().await? {
            if line.to_lowercase().contains("ready to accept connections") {
                let mut reader = JoinSet::new();
                reader.spawn(async move { tokio::io::copy(log.get_mut(), &mut tokio::io::sink()).await });
                let url = format!("unix://{}", home.socket("redis/redis.sock").display());
                return Ok(Self { url, server, _log_reader: reader });
            }
            last_words = line;
        }
        Err(Exit::Unreachable.because(format!("redis-server stopped as it started: {last_words}")))
    }
}
