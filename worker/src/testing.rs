//! A real git repository in the coordinator's place, and a server on a free port.

use std::{
    io::{self, Write},
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::StreamExt;
use gantry_proto::v1::{Allowance, Source, SpendRequest, fetch_source_request::Want};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use crate::{
    gateway::Ledger,
    job::Coordinator,
    source::Download,
    threads::{lock, spawn},
};

/// Returns the port on which `serve` takes connections until the test ends.
pub async fn listen<F: Future<Output = ()> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let accept = async move {
        while let Ok((stream, _)) = listener.accept().await {
            spawn(serve(stream)).detach();
        }
    };
    spawn(accept).detach();
    port
}

/// Runs a script, with git set apart from the user's configuration, and returns its output.
pub fn sh(folder: &Path, script: &str) -> String {
    String::from_utf8_lossy(&feed(folder, script, "")).trim_end().into()
}

fn feed(folder: &Path, script: &str, input: &str) -> Vec<u8> {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder).stdin(Stdio::piped()).stdout(Stdio::piped());
    command.env("HOME", "/nonexistent").env_remove("XDG_CONFIG_HOME").env("GIT_CONFIG_NOSYSTEM", "1");
    command.env(
        "GIT_CONFIG_PARAMETERS",
        "'user.name=Test' 'user.email=test@example.invalid' 'safe.directory=*'",
    );
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{script}: {}", output.stdout.escape_ascii());
    output.stdout
}

pub struct Origin(TempDir);

impl Origin {
    /// The first commit holds what the script makes.
    pub fn new(script: &str) -> Arc<Self> {
        let origin = Self(TempDir::new().unwrap());
        origin.sh("git init -q");
        origin.commit(script);
        Arc::new(origin)
    }

    pub fn sh(&self, script: &str) -> String {
        sh(self.0.path(), script)
    }

    pub fn commit(&self, script: &str) -> Source {
        self.sh(&format!("{script}\ngit add -Af && git commit -q --allow-empty -m change"));
        self.source()
    }

    /// The latest commit as it stands.
    pub fn source(&self) -> Source {
        let ids = self.sh("git rev-parse HEAD HEAD^{tree}");
        let (head, tree) = ids.split_once('\n').unwrap();
        Source {
            repository: "0a".into(),
            head: head.into(),
            tree: tree.into(),
            anchor: head.into(),
            ..Default::default()
        }
    }

    /// The link of a job with this source and, perhaps, a set-up commit.
    pub fn link(self: &Arc<Self>, source: &Source, setup: Option<&str>) -> TestLink {
        let named = [&source.head, &source.tree, &source.anchor, &source.harness_tree].map(String::as_str);
        let snapshots = named.into_iter().chain(setup).collect::<Vec<_>>().join(" ");
        let history = source.history.then(|| source.head.clone());
        TestLink {
            origin: self.clone(),
            snapshots,
            history,
            conversation: Vec::new(),
            allowance: Allowance::default(),
            fetches: Mutex::default(),
        }
    }
}

pub struct TestLink {
    origin: Arc<Origin>,
    snapshots: String,
    history: Option<String>,
    pub conversation: Vec<u8>,
    pub allowance: Allowance,
    /// How many objects each pack had.
    pub fetches: Mutex<Vec<usize>>,
}

fn download(bytes: &[u8]) -> Download {
    let pieces: Vec<_> = bytes.chunks(1000).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
    futures::stream::iter(pieces).boxed()
}

#[async_trait::async_trait]
impl Ledger for TestLink {
    async fn spend(&self, _: SpendRequest) -> anyhow::Result<Allowance> {
        Ok(self.allowance)
    }
}

#[async_trait::async_trait]
impl Coordinator for TestLink {
    async fn download(&self, want: Want) -> io::Result<Download> {
        let Want::Objects(have) = want else { return Ok(download(&self.conversation)) };
        let list = |arguments: String| self.origin.sh(&format!("git rev-list --objects {arguments} --"));
        let mut wanted = list(format!("--no-walk {}", self.snapshots));
        if let Some(head) = &self.history {
            wanted = format!("{wanted}\n{}", list(format!("{head} --not {}", have.have_history.join(" "))));
        }
        let had = if have.have.is_empty() {
            String::new()
        } else {
            list(format!("--no-walk {}", have.have.join(" ")))
        };
        let had: std::collections::HashSet<_> = had.lines().map(|line| &line[..40]).collect();
        let missing: Vec<_> =
            wanted.lines().filter(|line| line.len() >= 40 && !had.contains(&line[..40])).collect();
        // Both kinds of delta get their turn.
        let mut fetches = lock(&self.fetches);
        let kind = if (missing.len() + fetches.len()).is_multiple_of(2) { "--delta-base-offset" } else { "" };
        fetches.push(missing.len());
        let input: String = missing.iter().flat_map(|line| [line, "\n"]).collect();
        Ok(download(&feed(self.origin.0.path(), &format!("git pack-objects -q --stdout {kind}"), &input)))
    }

    fn progress(&self, _: String) {}
}
