//! The state folder.

use std::fs::{DirBuilder, File, Permissions};
use std::io::Write;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use gantry_proto::Target;

use crate::failure::{Exit, Result};

/// The socket of `gantry up` and `gantry coordinator`.
pub const STANDING_SOCKET: &str = "gantry.sock";

/// The socket of a coordinator that one command started for itself, and that stops with that command.
pub const TEMPORARY_SOCKET: &str = "run.sock";

const MAX_SOCKET_PATH: usize = 107;

/// With less free space than this, a disk counts as full.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub const OWNER_ONLY: u32 = 0o600;
pub const WORLD_READABLE: u32 = 0o644;

#[derive(Clone)]
pub struct Home {
    path: PathBuf,
    /// Opened when a socket's path is too long, and then left open for as long as the process runs.
    descriptor: OnceLock<RawFd>,
}

impl Home {
    pub fn new(given: Option<&Path>) -> Result<Self> {
        let state = std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let path = given.map(Path::to_owned).or(state.map(|state| state.join("gantry")));
        let path = path.ok_or_else(|| Exit::Invalid.because("there is no home folder; set GANTRY_HOME"))?;
        Ok(Self { path: std::path::absolute(path)?, descriptor: OnceLock::new() })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn full_disk(&self) -> Option<String> {
        let disk = rustix::fs::statvfs(&self.path).ok()?;
        let is_full = disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES;
        is_full.then(|| format!("the disk that holds {} is full; make room", self.path.display()))
    }

    /// Creates a subfolder that only this user can enter.
    pub fn private(&self, name: &str) -> Result<PathBuf> {
        let path = self.path(name);
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(|error| {
            let path = path.display();
            Exit::Invalid
                .because(format!("cannot create {path} ({error}); set GANTRY_HOME to a folder of yours"))
        })?;
        Ok(path)
    }

    /// A path to a socket that fits a socket address, however long the folder's own path is.
    pub fn socket(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        if path.as_os_str().len() > MAX_SOCKET_PATH
            && let Ok(folder) = File::open(&self.path)
        {
            let descriptor = self.descriptor.get_or_init(|| folder.into_raw_fd());
            return format!("/proc/self/fd/{descriptor}/{name}").into();
        }
        path
    }

    pub fn target(&self, socket: &str) -> Target {
        Target { url: format!("unix://{}", self.socket(socket).display()), ..Target::default() }
    }
}

/// A crash leaves the old file or the new one, and never a part.
pub fn write_whole(path: &Path, text: &str, mode: u32) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut file =
            tempfile::Builder::new().permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        std::io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().map_err(|error| Exit::Invalid.because(format!("cannot write {}: {error}", path.display())))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_folder_costs_one_descriptor_however_often_a_socket_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let home = super::Home::new(Some(&folder.path().join("long".repeat(30)))).unwrap();
        home.private("redis").unwrap();
        let socket = home.socket("redis/redis.sock");
        assert_eq!(home.socket("redis/redis.sock"), socket);
        std::os::unix::net::UnixListener::bind(socket).unwrap();
        assert!(home.path("redis/redis.sock").exists());
    }
}
