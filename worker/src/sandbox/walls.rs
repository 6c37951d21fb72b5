//! How each kind of container is configured. Every wall is here.

use std::{collections::HashMap, path::Path, sync::Arc};

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType, MountVolumeOptions,
    ResourcesUlimits,
};
use gantry_proto::paths;

use crate::{
    Settings,
    agent::{AGENTS_DIR, HOME},
    checkout::Owner,
    docker::{EtcFile, EtcVolume, HOSTS, Image, Labels, SHIM_FILE},
    threads::CORES,
};

/// What package managers and servers need of root: to own files, to change user, and to end their children.
const ROOT_CAPABILITIES: [&str; 7] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];
/// Where the [`EtcVolume`] is mounted in a container that keeps its own `/etc`.
const ETC_VOLUME_FOLDER: &str = "/gantry/kit";
const CPU_PERIOD_MICROS: i64 = 100_000;

/// `nproc` obeys the first.
const CORE_VARIABLES: [&str; 4] =
    ["OMP_NUM_THREADS", "GOMAXPROCS", "PYTHON_CPU_COUNT", "PYTEST_XDIST_AUTO_NUM_WORKERS"];

pub enum ContainerKind<'a> {
    /// With `prepared`, the image comes from set-up, and the job may write to its own copy of what that left.
    Job {
        checkout: &'a Path,
        agents: Option<&'a str>,
        prepared: bool,
    },
    Setup {
        checkout: &'a Path,
    },
    /// Joins the loopback of the container with this id.
    Service {
        beside: &'a str,
    },
}

pub struct ContainerSpec {
    pub config: ContainerCreateBody,
    /// The volume must last as long as the container.
    _etc: Arc<EtcVolume>,
    /// The files to put in `/etc`, for a container that keeps its own.
    pub etc_files: Vec<EtcFile>,
}

impl ContainerSpec {
    pub fn new(settings: &Settings, image: &Image, etc: Arc<EtcVolume>, kind: ContainerKind) -> Self {
        let Owner { uid, gid } = etc.owner;
        let memory = i64::try_from(settings.memory.0).unwrap_or(i64::MAX);
        let in_memory = |mode| format!("exec,size={},uid={uid},gid={gid},mode={mode}", memory / 2);
        let (hosts, passwd) = (("hosts", HOSTS.into()), ("passwd", etc.setup_passwd.clone().into()));
        let (etc_folder, etc_files) = match kind {
            ContainerKind::Job { .. } => ("/etc", Vec::new()),
            ContainerKind::Setup { .. } => (ETC_VOLUME_FOLDER, vec![hosts, passwd]),
            ContainerKind::Service { .. } => (ETC_VOLUME_FOLDER, vec![hosts]),
        };
        let mut mounts = vec![volume(&etc.volume, etc_folder, etc.engine.labels())];
        let mut tmpfs = HashMap::from([("/gantry".to_owned(), in_memory("755"))]);
        let mut host = HostConfig {
            auto_remove: Some(true),
            cap_drop: Some(vec!["ALL".into()]),
            security_opt: Some(vec!["no-new-privileges".into()]),
            network_mode: Some("none".into()),
            ipc_mode: Some("private".into()),
            memory: Some(memory),
            memory_swap: Some(memory),
            cpu_period: Some(CPU_PERIOD_MICROS),
            cpu_quota: Some((settings.cpus * CPU_PERIOD_MICROS as f64) as i64),
            pids_limit: Some(settings.processes.get().into()),
            ulimits: Some(vec![ResourcesUlimits { name: Some("core".into()), soft: Some(0), hard: Some(0) }]),
            // The default driver would copy the attach stream, with all that it carries, to disk.
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            runtime: settings.runtime.clone(),
            init: Some(false),
            ..Default::default()
        };
        let mut config = ContainerCreateBody {
            image: Some(image.id.clone()),
            entrypoint: Some(vec![format!("{etc_folder}/{SHIM_FILE}")]),
            env: Some([format!("HOME={HOME}")].into_iter().chain(core_counts(settings, image)).collect()),
            working_dir: Some("/".into()),
            hostname: Some("gantry".into()),
            // Loopback stays, and starting takes half the time of network mode `none` alone.
            network_disabled: Some(true),
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
            open_stdin: Some(true),
            stdin_once: Some(true),
            ..Default::default()
        };
        let root_capabilities = Some(ROOT_CAPABILITIES.map(String::from).into());
        match kind {
            ContainerKind::Job { checkout, agents, prepared } => {
                config.user = Some(format!("{uid}:{gid}"));
                host.readonly_rootfs = Some(!prepared);
                mounts.push(bind(checkout));
                mounts.extend(agents.map(|agents| volume(agents, AGENTS_DIR, None)));
                tmpfs.insert("/tmp".into(), in_memory("1777"));
                tmpfs.extend((!prepared).then(|| (HOME.into(), in_memory("755"))));
                // The engine would give each of these a volume, whose size nothing bounds.
                for folder in image.config.volumes.iter().flatten().map(|folder| folder.trim_end_matches('/'))
                {
                    if !mounts.iter().any(|mount| mount.target.as_deref() == Some(folder)) {
                        tmpfs.entry(folder.into()).or_insert_with(|| in_memory("755"));
                    }
                }
            }
            ContainerKind::Setup { checkout } => {
                config.user = Some("0:0".into());
                // As the shim ends, the checkout goes back to a user whose files the worker can remove.
                config.cmd = Some(vec![uid.to_string(), gid.to_string(), paths::CHECKOUT.into()]);
                host.cap_add = root_capabilities;
                mounts.push(bind(checkout));
            }
            ContainerKind::Service { beside } => {
                (config.env, config.hostname, config.network_disabled) = (None, None, None);
                host.network_mode = Some(format!("container:{beside}"));
                let user = image.config.user.as_deref().and_then(|user| user.split(':').next());
                host.cap_add = root_capabilities.filter(|_| matches!(user, None | Some("" | "0" | "root")));
            }
        }
        config.host_config = Some(HostConfig { mounts: Some(mounts), tmpfs: Some(tmpfs), ..host });
        Self { config, _etc: etc, etc_files }
    }
}

/// A quota hides no core, so on a large machine a build would start more workers than its memory holds.
fn core_counts(settings: &Settings, image: &Image) -> impl Iterator<Item = String> {
    let cores = settings.cpus.ceil() as usize;
    let is_set =
        |name: &str| image.config.env.iter().flatten().any(|set| set.split('=').next() == Some(name));
    let needed = CORE_VARIABLES.into_iter().filter(move |name| *CORES > cores && !is_set(name));
    needed.map(move |name| format!("{name}={cores}"))
}

fn bind(checkout: &Path) -> Mount {
    let (source, target) = (Some(checkout.to_string_lossy().into()), Some(paths::CHECKOUT.into()));
    Mount { typ: Some(MountType::BIND), source, target, ..Default::default() }
}

/// The engine makes a volume that has gone anew, with these `labels`.
fn volume(name: &str, target: &str, labels: Labels) -> Mount {
    Mount {
        typ: Some(MountType::VOLUME),
        source: Some(name.into()),
        target: Some(target.into()),
        read_only: Some(true),
        volume_options: Some(MountVolumeOptions { no_copy: Some(true), labels, ..Default::default() }),
        ..Default::default()
    }
}
