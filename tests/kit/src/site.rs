//! One machine's Gantry: a state folder, an environment, and the real program.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use gantry_proto::v1::operator_client::OperatorClient;
use gantry_proto::{Connection, Target};
use serde_json::Value;
use tempfile::TempDir;

use crate::model::Model;
use crate::{Process, Repo, eventually, in_time};

pub struct Site {
    program: PathBuf,
    folder: TempDir,
    env: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "\n{}{}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "`{text}` is not in:\n{}{}",
            self.stderr,
            self.stdout
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}{}", self.stderr, self.stdout))
    }
}

impl Site {
    /// Nothing of the caller's environment passes but the way to programs and to Docker, so no real key can.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        let folder = TempDir::new().unwrap();
        let inherited = ["PATH", "DOCKER_HOST"]
            .into_iter()
            .filter_map(|name| Some((name.into(), std::env::var(name).ok()?)));
        let site = Self { program: program.into(), env: inherited.collect(), folder };
        let (user_home, home) = (site.folder.path().to_owned(), site.home());
        std::fs::create_dir(&home).unwrap();
        site.env("HOME", user_home.display()).env("GANTRY_HOME", home.display())
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.into(), value.to_string());
        self
    }

    pub fn model(self, model: &Model) -> Self {
        model.env().into_iter().fold(self, |site, (name, value)| site.env(name, value))
    }

    /// JSON is YAML too.
    pub fn config(self, config: impl ToString) -> Self {
        std::fs::write(self.home().join("config.yaml"), config.to_string()).unwrap();
        self
    }

    pub fn home(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    /// Writes a scratch file, and returns its path.
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args).env_clear().envs(&self.env).current_dir(self.folder.path());
        command
    }

    pub async fn gantry(&self, args: &[&str]) -> Output {
        self.gantry_in(self.folder.path(), args).await
    }

    pub async fn gantry_in(&self, folder: &Path, args: &[&str]) -> Output {
        let mut command = tokio::process::Command::from(self.command(args));
        let output =
            in_time(&format!("gantry {args:?}"), command.current_dir(folder).kill_on_drop(true).output())
                .await
                .unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    /// `gantry run` on a ticket with a stock title, with JSON output.
    pub async fn run(&self, repo: &Repo, more: &[&str]) -> Output {
        self.gantry(
            &[&["run", "--format", "json", "--repo", repo.name(), "--title", "Mend the sample"], more]
                .concat(),
        )
        .await
    }

    /// `gantry items VERB ID`, with JSON output.
    pub async fn items(&self, verb: &str, item: &Value, more: &[&str]) -> Output {
        self.gantry(&[&["items", verb, item["id"].as_str().unwrap(), "--format", "json"], more].concat())
            .await
    }

    pub async fn list(&self) -> Vec<Value> {
        serde_json::from_value(self.gantry(&["items", "ls", "--format", "json"]).await.exits(0).json())
            .unwrap()
    }

    /// The entries of one type in an item's log.
    pub async fn log(&self, item: &Value, kind: &str) -> Vec<Value> {
        let log: Vec<Value> =
            serde_json::from_value(self.items("log", item, &[]).await.exits(0).json()).unwrap();
        log.into_iter().filter(|entry| entry["type"] == kind).collect()
    }

    /// Everything that an item's jobs printed, with its log.
    pub async fn trajectory(&self, item: &Value) -> String {
        self.gantry(&["items", "log", item["id"].as_str().unwrap(), "--trajectory"]).await.exits(0).stdout
    }

    /// The first item, newest first, that is `wanted`, once there is one.
    pub async fn item_where(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(what, async || self.list().await.into_iter().find(&wanted)).await
    }

    /// Starts `up`, `coordinator` or `worker`, and waits until it is ready.
    pub async fn start(&self, args: &[&str]) -> Process {
        let process = Process::spawn(self.command(args));
        process.line_with(" ready").await;
        process
    }

    pub fn target(&self) -> Target {
        Target { url: format!("unix://{}/gantry.sock", self.home().display()), ..Target::default() }
    }

    pub async fn operator(&self) -> OperatorClient<Connection> {
        OperatorClient::new(self.target().connect().await.unwrap())
    }

    /// The containers, running or not, that have a folder of this site mounted.
    pub fn containers(&self) -> Vec<String> {
        let listing = Command::new("docker")
            .args(["ps", "--all", "--no-trunc", "--format", "{{.ID}} {{.Mounts}}"])
            .output()
            .unwrap();
        assert!(listing.status.success(), "{listing:?}");
        let ours = |line: &&str| line.contains(self.folder.path().to_str().unwrap());
        String::from_utf8_lossy(&listing.stdout)
            .lines()
            .filter(ours)
            .map(|line| line[..64].to_owned())
            .collect()
    }
}

/// A worker keeps its environments' images as a cache, which ends with the state folder.
impl Drop for Site {
    fn drop(&mut self) {
        let state = self.home().join("worker");
        if state.join("environments").read_dir().is_ok_and(|mut kept| kept.next().is_some())
            && let Ok(worker) = std::fs::read_to_string(state.join("identity"))
        {
            let ours = format!("label=gantry.worker={}", worker.trim());
            let _ = Command::new("docker")
                .args(["image", "prune", "--all", "--force", "--filter", &ours])
                .output();
        }
    }
}
