//! Runs set-up's commands as root, behind the proxy, and keeps what they leave.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use bollard::{
    models::ContainerConfig,
    query_parameters::{CommitContainerOptions, InspectImageOptions},
};
use bytes::Bytes;
use gantry_proto::{
    paths,
    v1::{FaultKind, Limits, job_result::End},
};
use tokio::time::Instant;

use super::{FILES, IMAGE_NAME, RECORD, Recipe, Record};
use crate::{
    agent::HOME,
    checkout::{Checkout, Snapshot},
    disk,
    docker::Engine,
    egress,
    fault::Failure,
    job::{Supervisor, follow, printable},
    sandbox::{
        ContainerKind, Forward, Sandbox,
        frame::{Frame, Kind, Step},
    },
    source::Revision,
    state::random_name,
    threads::blocking,
};

/// Saving a large layer takes longer than the Docker client's default timeout.
const MAX_COMMIT: Duration = Duration::from_secs(1800);

/// Set-up's folder and container. Dropping this removes both, the container first.
struct SetupScratch {
    engine: Engine,
    folder: PathBuf,
    sandbox: Option<Sandbox>,
}

impl Drop for SetupScratch {
    fn drop(&mut self) {
        let (folder, sandbox) = (self.folder.clone(), self.sandbox.take());
        self.engine.later(async move {
            if let Some(mut sandbox) = sandbox {
                sandbox.remove().await?;
            }
            anyhow::Ok(tokio::task::spawn_blocking(move || disk::discard(&folder)).await?)
        });
    }
}

impl Recipe<'_> {
    pub async fn set_up(&self, target: &Path, tag: &str, denied: &mut Vec<String>) -> Result<(), Failure> {
        let Self { runner, idle, .. } = *self;
        let factory = &runner.factory;
        let etc = factory.etc(self.image, self.user).await?;
        let folder = factory.scratch.join(random_name());
        let mut scratch = SetupScratch { engine: factory.engine.clone(), folder, sandbox: None };
        let (made, owner) = (scratch.folder.join("environment"), etc.owner);
        let revision = Revision::at(self.setup.commit.parse()?, self.repository)?;
        // Whole seconds in the past, so that every tool sees its output as newer than the sources.
        let tree_time = (UNIX_EPOCH.elapsed()?.as_secs() as i64 - 2) * disk::NANOS_PER_SECOND;
        let tree = revision.tree;

        fs::create_dir_all(made.join(FILES))?;
        let nothing_yet = Arc::new(Snapshot::load(&made.join(FILES), tree, tree_time)?);
        let (mut checkout, repository) =
            (Checkout::new(&scratch.folder, owner, Some(nothing_yet))?, self.repository.clone());
        let mut checkout = blocking(move || checkout.lay_out(&repository, &revision).map(|()| checkout))
            .await
            .map_err(Failure::of_checkout)?;
        let since = checkout.expose();
        let path = checkout.path();
        let kind = ContainerKind::Setup { checkout: path };
        let sandbox = scratch.sandbox.insert(factory.start(self.image, etc, kind).await?);

        let wall = Duration::from_millis(self.setup.timeout_ms);
        let supervisor = Supervisor { factory, path, since, writable_root: true, wall, idle, gateway: None };
        let proxy = runner.egress.open(&self.setup.allow_hosts);
        let proxy = proxy.map_err(|error| Failure::new(FaultKind::Setup, format!("{error:#}")))?;
        let ran = self.run_commands(sandbox, supervisor, &proxy).await;
        *denied = proxy.denied_hosts();
        ran?;

        sandbox.own(owner, &self.cache_folders()).await?;
        let (image, layer_bytes) = self.commit_image(&sandbox.id, tag).await?;
        let target = target.to_owned();
        let save = blocking(move || {
            let dropped = unignored_changes(&mut checkout)?;
            checkout.move_ignored(&made.join(FILES))?;
            let bytes = layer_bytes + disk::written(&made, i64::MIN).bytes;
            let record = Record { image, tree: tree.to_string(), tree_time, bytes };
            fs::write(made.join(RECORD), serde_json::to_vec(&record)?)?;
            disk::remove_path(&target)?;
            fs::rename(made, target).map(|()| dropped)
        });
        if let Some(notice) = notice_of(&save.await?).map(|notice| runner.redactor.text(&notice)) {
            tracing::warn!("{notice}");
            self.coordinator.progress(notice);
        }
        Ok(())
    }

    async fn run_commands(
        &self,
        sandbox: &mut Sandbox,
        supervisor: Supervisor<'_>,
        proxy: &Arc<egress::Proxy>,
    ) -> Result<(), Failure> {
        for (folder, mode) in [(HOME, 0o755), ("/tmp", 0o1777), (paths::RUN_DIR, 0o755)] {
            sandbox.put(Frame::new(Kind::Folder, mode, folder)).await?;
        }
        for (path, content) in proxy.files() {
            sandbox.put_file(&path, 0o644, &content).await?;
        }
        // These are given to each command and not to the container, so the image does not keep them.
        let mut env = proxy.env();
        env.push(("GIT_CONFIG_PARAMETERS".into(), "'safe.directory=*'".into()));
        let served = proxy.clone();
        let mut forward = Forward::new(sandbox, egress::PORT, move |io| served.clone().serve(io));
        let started = Instant::now();
        for command in &self.setup.commands {
            let step = Step {
                argv: gantry_proto::script(command),
                env: env.clone(),
                folder: paths::CHECKOUT.into(),
                ..Step::default()
            };
            let (mut output, mut show) = (self.runner.output(), follow(self.coordinator));
            let keep = |stream, piece: &[u8]| output.push(stream, piece).map(|safe| show(stream, &safe));
            let left = Supervisor { wall: supervisor.wall.saturating_sub(started.elapsed()), ..supervisor };
            let what = match left.run(sandbox, &step, Some(&mut forward), keep).await? {
                End::ExitCode(0) => continue,
                End::ExitCode(code) => format!("exited with code {code}"),
                _ if started.elapsed() >= supervisor.wall => {
                    format!("passed set-up's limit of {}", humantime::format_duration(supervisor.wall))
                }
                End::Stop(stop) => format!("was stopped: {}", stop.detail),
                End::Fault(fault) => return Err(Failure(fault)),
            };
            output.finish()?;
            let hint = match proxy.denied_hosts().join(", ") {
                hosts if hosts.is_empty() => hosts,
                hosts => format!("; it was refused {hosts} (see `egress.allow`)"),
            };
            let detail = format!("the set-up command `{command}` {what}{hint}{}", output.capped.ending());
            return Err(Failure::new(FaultKind::Setup, detail));
        }
        Ok(())
    }

    /// Where toolchains keep what they download. The job's user must own it, or they cannot use it.
    fn cache_folders(&self) -> Vec<&str> {
        let variables =
            self.image.config.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let named = variables.filter(|(name, folder)| {
            ["_HOME", "CACHE", "_DIR", "GOPATH", "VIRTUAL_ENV"].iter().any(|ending| name.ends_with(ending))
                && folder.starts_with('/')
                && folder.len() > 1
        });
        [paths::CHECKOUT, HOME].into_iter().chain(named.map(|(_, folder)| folder)).collect()
    }

    /// Returns the image's id and the size of what set-up added.
    async fn commit_image(&self, container: &str, tag: &str) -> Result<(String, u64), Failure> {
        let (container, repo, tag) = (Some(container.into()), Some(IMAGE_NAME.into()), Some(tag.into()));
        let options = CommitContainerOptions { container, repo, tag, pause: false, ..Default::default() };
        let docker = self.runner.factory.engine.docker.clone().with_timeout(MAX_COMMIT);
        let image = docker.commit_container(options, ContainerConfig::default()).await?.id;
        let new = docker.inspect_image(&image, None::<InspectImageOptions>).await?.size.unwrap_or(0);
        Ok((image, (new as u64).saturating_sub(self.image.size)))
    }
}

/// Some of the paths that set-up changed and git does not ignore, sorted.
fn unignored_changes(checkout: &mut Checkout) -> std::io::Result<Vec<Bytes>> {
    let changes =
        checkout.changes(&Limits { change_files: 100, change_bytes: u64::MAX, ..Limits::default() })?;
    let mut paths: Vec<_> = changes.carried.into_iter().map(|change| change.path).collect();
    paths.sort();
    Ok(paths)
}

/// Short enough for one line of progress.
fn notice_of(dropped: &[Bytes]) -> Option<String> {
    const NAMED: usize = 3;
    let names: Vec<_> =
        dropped.iter().take(NAMED).filter_map(|path| Some(format!("{:.32}", printable(path)?))).collect();
    let (names, more) = (names.join(", "), if dropped.len() > NAMED { " and more" } else { "" });
    (!dropped.is_empty()).then(|| {
        format!("set-up's changes to {names}{more} are dropped; to keep a new file, add it to .gitignore")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_of_the_dropped_files_are_named_with_the_fix() {
        let paths = ["a", "new\nline", "vendor/x", "vendor/y"].map(Bytes::from);
        let fix = "are dropped; to keep a new file, add it to .gitignore";
        assert_eq!(notice_of(&[]), None);
        assert_eq!(notice_of(&paths[..1]), Some(format!("set-up's changes to a {fix}")));
        assert_eq!(
            notice_of(&paths),
            Some(format!("set-up's changes to a, new line, vendor/x and more {fix}"))
        );
    }
}
