//! The `git` program, which makes every transfer.

use std::io::{BufWriter, Seek, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use gantry_proto::CHUNK_BYTES;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio_util::io::ReaderStream;

/// Ends a transfer that neither finishes nor fails.
const DEADLINE: Duration = Duration::from_secs(30 * 60);

const NO_GIT: &str = "cannot run git; install it and put it on PATH";

pub type Chunks = BoxStream<'static, Result<Bytes>>;

/// Why git failed, which only its words tell. One failure may have several causes.
#[derive(Clone, Copy)]
pub(super) enum Cause {
    /// The remote answered, and will not give what was asked for.
    Refused,
    Unreachable,
    Redirect,
    /// The remote could not read the pack that it was sent.
    BrokenPack,
    DiskFull,
}

impl Cause {
    pub fn is_in(self, message: &str) -> bool {
        let phrases: &[&str] = match self {
            Self::Refused => &[
                "Authentication failed",
                "could not read Username",
                "denied",
                "not found",
                "returned error: 401",
                "returned error: 403",
                "not our ref",
                "unadvertised object",
                "couldn't find remote ref",
                "does not appear to be a git repository",
            ],
            Self::Unreachable => &["unable to access", "unable to connect", "did not answer", "ssh: "],
            Self::Redirect => &["returned error: 30"],
            Self::BrokenPack => &["unpacker error"],
            Self::DiskFull => &["No space left on device", "Disk quota exceeded", "Out of diskspace"],
        };
        phrases.iter().any(|phrase| message.contains(phrase))
    }
}

/// Whether the remote answered with a redirect, which a credential never follows.
pub fn is_redirect(error: &anyhow::Error) -> bool {
    Cause::Redirect.is_in(&format!("{error:#}"))
}

/// Whether the coordinator's own disk is full. The errors of Redis and of remotes name their source.
pub fn is_disk_full(error: &anyhow::Error) -> bool {
    let message = format!("{error:#}");
    Cause::DiskFull.is_in(&message) && !message.contains("Redis") && !message.contains("remote:")
}

#[derive(Clone)]
pub struct Remote {
    pub url: String,
    pub access: Access,
}

#[derive(Clone)]
pub enum Access {
    /// What anyone on the network could read.
    Anonymous,
    /// Whatever the coordinator's user has: its disk, git's configuration and ssh keys.
    Ambient,
    /// The `Authorization` header that a forge takes.
    Token(SecretString),
}

/// A failure that trying again will not fix.
#[derive(Debug, thiserror::Error)]
pub enum PermanentError {
    /// The other side will not give or take what was asked.
    #[error("{0}")]
    Refused(String),
    /// The address is not that of a repository, or the repository has no commit to start from.
    #[error("{0}")]
    Unusable(String),
}

/// A repository that git reaches by ssh or its own protocol is served over HTTPS by the same host.
pub fn web_address(remote: &str) -> Option<url::Url> {
    let with_scheme = match remote.contains("://") {
        true => remote.to_owned(),
        false => format!("ssh://{}", remote.replacen(':', "/", 1)),
    };
    let url = url::Url::parse(&with_scheme).ok().filter(|_| !is_local(remote))?;
    match url.scheme() {
        "http" | "https" => Some(url),
        _ => format!("https://{}/{}", url.host_str()?, url.path().trim_start_matches('/')).parse().ok(),
    }
}

/// Whether git would read this address from our own disk.
pub fn is_local(url: &str) -> bool {
    url.starts_with("file:") || url.split('/').next().is_none_or(|start| !start.contains(':'))
}

/// A git folder. A temporary one is deleted when its last handle is dropped.
pub(super) type GitDir = Arc<dyn AsRef<Path> + Send + Sync>;

pub(super) struct Git(Command, GitDir);

impl Git {
    pub fn new(git_dir: GitDir) -> Self {
        let mut command = Command::new("git");
        // Inherited when Gantry is itself started from a git hook.
        for name in ["GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE"] {
            command.env_remove(name);
        }
        // Git's own variable wins. Some builds of git read no other.
        let authorities = ["GIT_SSL_CAINFO", "SSL_CERT_FILE"].into_iter().find_map(std::env::var_os);
        command
            .envs(authorities.map(|file| ("GIT_SSL_CAINFO", file)))
            .env("GIT_DIR", (*git_dir).as_ref())
            .env("GIT_ALLOW_PROTOCOL", "file:git:http:https:ssh")
            .envs([("GIT_TERMINAL_PROMPT", "0"), ("LC_ALL", "C")])
            .envs([("GIT_HTTP_LOW_SPEED_LIMIT", "1"), ("GIT_HTTP_LOW_SPEED_TIME", "120")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        Self(command, git_dir)
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<std::ffi::OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    /// Adds the remote's URL. Its credential stays out of the process list and follows no redirect.
    pub fn remote(mut self, remote: &Remote) -> Self {
        match &remote.access {
            Access::Ambient => &mut self.0,
            Access::Token(header) => self
                .0
                .env("GIT_CONFIG_COUNT", "2")
                .env("GIT_CONFIG_KEY_0", format!("http.{}.extraHeader", remote.url))
                .env("GIT_CONFIG_VALUE_0", format!("Authorization: {}", header.expose_secret()))
                .envs([("GIT_CONFIG_KEY_1", "http.followRedirects"), ("GIT_CONFIG_VALUE_1", "false")]),
            // Helpers, headers and rewritten addresses come from git's configuration, and `.netrc` from HOME.
            Access::Anonymous => ["GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS", "GIT_ASKPASS", "SSH_ASKPASS"]
                .into_iter()
                .chain(["GIT_SSL_CERT", "GIT_SSL_KEY", "NETRC"])
                .fold(&mut self.0, |command, name| command.env_remove(name))
                .envs(["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"].map(|name| (name, "/dev/null")))
                .envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_ALLOW_PROTOCOL", "git:http:https")]),
        };
        self.args(["--", &remote.url])
    }

    pub async fn output(mut self) -> Result<std::process::Output> {
        let child = self.0.spawn().context(NO_GIT)?;
        Ok(tokio::time::timeout(DEADLINE, child.wait_with_output()).await.context("git took too long")??)
    }

    pub async fn text(self) -> Result<String> {
        succeeded(self.output().await?)
    }

    /// Blocks until git has ended, and returns its standard output.
    pub fn feed(mut self, write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<String> {
        // A pipe that nobody reads would fill up.
        let mut output = tempfile::tempfile()?;
        let mut child = self.0.as_std_mut().stdout(output.try_clone()?).spawn().context(NO_GIT)?;
        let mut input = BufWriter::new(child.stdin.take().context("git has no standard input")?);
        let written = write(&mut input).and_then(|()| input.flush());
        drop(input);
        succeeded(child.wait_with_output()?)?;
        written?;
        output.rewind()?;
        Ok(std::io::read_to_string(output)?)
    }

    /// Standard output as it comes, ending in an error if git fails.
    pub fn stream(mut self, mut input: Chunks) -> Result<Chunks> {
        let mut child = self.0.spawn().context(NO_GIT)?;
        let mut stdin = child.stdin.take().context("git has no standard input")?;
        let mut writer = JoinSet::new();
        // Input that ends early makes git fail, and that failure is the one reported.
        writer.spawn(async move {
            while let Some(Ok(chunk)) = input.next().await
                && stdin.write_all(&chunk).await.is_ok()
            {}
        });
        let stdout = child.stdout.take().context("git has no standard output")?;
        let exit = stream::once(async move {
            let _until_git_exits = (self.1, writer);
            succeeded(child.wait_with_output().await?).map(|_| None)
        });
        let output = ReaderStream::with_capacity(stdout, CHUNK_BYTES).map_err(anyhow::Error::from);
        Ok(output.chain(exit.try_filter_map(|nothing| async { Ok(nothing) })).boxed())
    }
}

pub(super) fn succeeded(output: std::process::Output) -> Result<String> {
    if !output.status.success() {
        let said =
            format!("git: {}", output.stderr.to_str_lossy().split_whitespace().collect::<Vec<_>>().join(" "));
        if Cause::Refused.is_in(&said) {
            bail!(PermanentError::Refused(said));
        }
        bail!(said);
    }
    Ok(output.stdout.to_str_lossy().into_owned())
}
