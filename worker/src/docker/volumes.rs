//! The read-only volumes that let any image run jobs unchanged.

use std::{io::Read, iter::repeat, sync::Arc, time::Duration};

use backon::Retryable;
use bollard::{
    body_full,
    errors::Error,
    models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions},
    query_parameters::{
        CreateContainerOptions, DownloadFromContainerOptions, ListVolumesOptions, UploadToContainerOptions,
    },
};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use http::StatusCode;
use rustix::process::{getegid, geteuid};

use super::{Engine, Image, Labels, filters, found, has_status};
use crate::{
    agent::{AGENTS_DIR, HOME},
    checkout::Owner,
    state::random_name,
};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));
/// The shim's name in an [`EtcVolume`].
pub const SHIM_FILE: &str = "gantry-shim";
pub const HOSTS: &[u8] = b"127.0.0.1\tlocalhost gantry\n::1\tlocalhost ip6-localhost\n";
/// Above the ids that people and packages get, and within 16 bits, as some tools need.
const DEFAULT_OWNER: Owner = Owner { uid: 60417, gid: 60417 };
/// Bounds what is read of an image's `passwd` or `group`, in pieces of Docker's stream.
const MAX_ACCOUNT_FILE_PIECES: usize = 256;
const MAX_AGENTS_COPY: Duration = Duration::from_secs(900);
const AGENTS_COPY_POLL: Duration = Duration::from_millis(200);

/// A name in `/etc`, and its content.
pub type EtcFile = (&'static str, Bytes);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum User {
    Known(Owner),
    /// An image's `USER`, to be looked up in the image.
    Named(String),
}

impl User {
    /// A worker that is not root can only clean up after its own user.
    pub fn choose(image: &Image, keep_image_user: bool) -> Self {
        let own = Owner { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        match &image.config.user {
            _ if own.uid != 0 => Self::Known(own),
            Some(name) if keep_image_user && !name.is_empty() => Self::Named(name.clone()),
            _ => Self::Known(DEFAULT_OWNER),
        }
    }
}

/// A copy of one image's `/etc`, with the shim, a hosts file and the job's user added.
///
/// A container without a network has an empty `/etc/hosts`. This is the cheapest way to fill it.
pub struct EtcVolume {
    pub volume: String,
    pub owner: Owner,
    /// The image's accounts, with root at home where the job will be.
    pub setup_passwd: String,
    pub engine: Engine,
}

impl EtcVolume {
    pub async fn new(engine: &Engine, image: &Image, user: &User) -> anyhow::Result<Arc<Self>> {
        let volume = format!("gantry-{}", random_name());
        let filler = filler(engine, image, &volume, "/etc", engine.labels());
        let mut etc =
            Self { volume, owner: DEFAULT_OWNER, setup_passwd: String::new(), engine: engine.clone() };
        let user = user.clone();
        // A background task outlives a cancelled job, so the filler container is always removed.
        let made = engine.background.spawn(async move {
            let filler = etc.engine.docker.create_container(None, filler).await?.id;
            let filled = etc.fill(&filler, &user).await;
            let etc = Arc::new(etc);
            let in_use = etc.clone();
            etc.engine.later(async move { in_use.engine.remove_container(&filler).await });
            filled.map(|()| etc)
        });
        made.await?
    }

    async fn fill(&mut self, filler: &str, user: &User) -> anyhow::Result<()> {
        let passwd = self.read(filler, "/etc/passwd").await?;
        self.owner = match user {
            User::Known(owner) => *owner,
            User::Named(name) => {
                look_up(name, &passwd, &self.read(filler, "/etc/group").await?).unwrap_or(DEFAULT_OWNER)
            }
        };
        self.setup_passwd = at_home(&passwd, Owner { uid: 0, gid: 0 }, "root");
        let passwd = at_home(&passwd, self.owner, "gantry");
        let files = [(SHIM_FILE, SHIM.into()), ("hosts", HOSTS.into()), ("passwd", passwd.into())];
        upload_to_etc(&self.engine, filler, &files).await
    }

    /// Empty if the image lacks the file.
    async fn read(&self, container: &str, path: &str) -> anyhow::Result<String> {
        let options = DownloadFromContainerOptions { path: path.into() };
        let pieces = self.engine.docker.download_from_container(container, Some(options));
        let pieces = pieces.take(MAX_ACCOUNT_FILE_PIECES).try_collect::<Vec<_>>().await;
        let archive = found(pieces)?.unwrap_or_default().concat();
        let mut text = Vec::new();
        if let Some(file) = tar::Archive::new(&archive[..]).entries()?.next() {
            file?.read_to_end(&mut text)?;
        }
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
}

impl Drop for EtcVolume {
    fn drop(&mut self) {
        let (engine, volume) = (self.engine.clone(), self.volume.clone());
        self.engine.later(async move { engine.remove_volume(&volume).await });
    }
}

/// The line of a passwd or group file with this name or id.
fn row<'a>(table: &'a str, key: &str) -> Option<Vec<&'a str>> {
    let mut rows = table.lines().map(|line| line.split(':').collect::<Vec<_>>());
    rows.find(|row| row.len() > 3 && (row[0] == key || row[2] == key))
}

/// Gives a user the job's home folder, adding it as `name` if need be. The JVM and ssh ignore `$HOME`.
fn at_home(passwd: &str, Owner { uid, gid }: Owner, name: &str) -> String {
    let id = uid.to_string();
    let moved = passwd.lines().map(|line| match &line.split(':').collect::<Vec<_>>()[..] {
        [name, password, uid, gid, about, _, shell] if **uid == id => {
            format!("{name}:{password}:{uid}:{gid}:{about}:{HOME}:{shell}\n")
        }
        _ => format!("{line}\n"),
    });
    let added = row(passwd, &id).is_none().then(|| format!("{name}:x:{uid}:{gid}::{HOME}:/bin/sh\n"));
    moved.chain(added).collect()
}

/// Resolves `user` or `user:group`. `None` for root and for a name that the image does not know.
fn look_up(name: &str, passwd: &str, groups: &str) -> Option<Owner> {
    let (user, group) = name.split_once(':').map_or((name, None), |(user, group)| (user, Some(group)));
    let account = row(passwd, user);
    let uid = account.as_ref().map_or(user, |row| row[2]).parse().ok().filter(|uid| *uid != 0)?;
    let gid = match group {
        Some(group) => row(groups, group).map_or(group, |row| row[2]).parse().ok()?,
        None => account.map_or(Some(uid), |row| row[3].parse().ok())?,
    };
    Some(Owner { uid, gid })
}

pub async fn upload_to_etc(engine: &Engine, id: &str, files: &[EtcFile]) -> anyhow::Result<()> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(if *name == SHIM_FILE { 0o755 } else { 0o644 });
        archive.append_data(&mut header, name, &content[..])?;
    }
    let options = UploadToContainerOptions { path: "/etc".into(), ..Default::default() };
    Ok(engine.docker.upload_to_container(id, Some(options), body_full(archive.into_inner()?.into())).await?)
}

/// A container that is never started: creating it makes the engine fill the volume from the image.
fn filler(engine: &Engine, image: &Image, volume: &str, folder: &str, labels: Labels) -> ContainerCreateBody {
    let mount = Mount {
        typ: Some(MountType::VOLUME),
        source: Some(volume.into()),
        target: Some(folder.into()),
        volume_options: Some(MountVolumeOptions { labels, ..Default::default() }),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(image.id.clone()),
        entrypoint: Some(vec!["/never-started".into()]),
        user: Some("0:0".into()),
        labels: engine.labels(),
        network_disabled: Some(true),
        host_config: Some(HostConfig { mounts: Some(vec![mount]), ..Default::default() }),
        ..Default::default()
    }
}

/// The volume with an image's agent CLIs. Being large, it outlasts the worker and is shared by all on the engine.
pub async fn agents_volume(engine: &Engine, name: &str, image: &Image) -> Result<String, Error> {
    const LABEL: &str = "gantry.agents";
    let volume = format!("gantry-agents-{}", image.id.trim_start_matches("sha256:"));
    let filler = filler(engine, image, &volume, AGENTS_DIR, Some([(LABEL.into(), name.into())].into()));
    // The container's name is a lock between workers. Once the container can be inspected, its copy is complete.
    let options = CreateContainerOptions { name: Some(volume.clone()), ..Default::default() };
    let docker = engine.docker.clone().with_timeout(MAX_AGENTS_COPY);
    let is_taken = |error: &Error| has_status(error, StatusCode::CONFLICT);
    let fill = || async {
        match docker.create_container(Some(options.clone()), filler.clone()).await {
            Err(error) if is_taken(&error) => {
                found(docker.inspect_container(&volume, None).await)?.and_then(|other| other.id).ok_or(error)
            }
            created => Ok(created?.id),
        }
    };
    engine.remove_container(&fill.retry(repeat(AGENTS_COPY_POLL)).when(is_taken).await?).await?;
    let same_name = ListVolumesOptions { filters: filters(&[("label", &format!("{LABEL}={name}"))]) };
    for older in docker.list_volumes(Some(same_name)).await?.volumes.iter().flatten() {
        // A volume that is still in use is refused, and goes next time.
        if older.name != volume
            && let Err(error) = engine.remove_volume(&older.name).await
            && !is_taken(&error)
        {
            tracing::warn!(%error, volume = older.name, "cannot remove an older volume of agents");
        }
    }
    Ok(volume)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_user_is_looked_up_and_is_never_root() {
        let (passwd, groups) =
            ("root:x:0:0::/:/bin/sh\ntoor:x:0:0::/:\nnode:x:1000:1001::/:\n", "staff:x:50:\n");
        for (name, ids) in [
            ("node", Some((1000, 1001))),
            ("1000", Some((1000, 1001))),
            ("node:staff", Some((1000, 50))),
            ("7:8", Some((7, 8))),
            ("7", Some((7, 7))),
            ("root", None),
            ("toor", None),
            ("00:50", None),
            ("ghost", None),
        ] {
            assert_eq!(look_up(name, passwd, groups), ids.map(|(uid, gid)| Owner { uid, gid }), "{name}");
        }
    }
}
