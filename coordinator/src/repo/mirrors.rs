//! The folder that holds a coordinator's mirrors.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use tempfile::TempDir;

use super::git::Git;
use super::transfer::Transfers;
use super::{Mirror, local};
use crate::ids;

const WEEK: Duration = Duration::from_secs(7 * 86_400);

/// A mirror that has not been opened for this long is removed.
const MAX_UNUSED: Duration = Duration::from_secs(30 * 86_400);

/// A mirror that was found sound is not checked again for this many times as long as that took.
const CHECK_PAUSE_FACTOR: u32 = 20;

pub struct Mirrors {
    root: PathBuf,
    scratch: PathBuf,
    /// What the names of Gantry's branches start with.
    prefix: String,
    /// By key, until when a mirror counts as sound.
    sound_until: Mutex<HashMap<String, Instant>>,
}

/// The reference which records that `name` was used so many weeks ago. Once such references have aged and been
/// removed, git collects the objects that only they reached.
pub(super) fn usage_ref(name: &str, weeks_ago: u64) -> String {
    let week = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / WEEK.as_secs();
    format!("refs/used/{}/{name}", week - weeks_ago)
}

impl Mirrors {
    /// Removes an earlier process's scratch repositories, so no other process may use `root`.
    pub fn new(root: PathBuf, prefix: &str) -> Self {
        LIMIT_MAPPING.call_once(limit_mapping);
        let scratch = root.join("drafts");
        if let Some(error) = fs::remove_dir_all(&scratch).err().filter(|_| scratch.exists()) {
            tracing::warn!(%error, folder = %scratch.display(), "cannot remove old scratch repositories");
        }
        Self { root, scratch, prefix: prefix.into(), sound_until: Mutex::default() }
    }

    /// Each `scope` has a mirror of its own, so that what was fetched under one right is not there under another.
    pub fn open(&self, url: &str, scope: &str) -> Result<Mirror> {
        let key = ids::digest(format!("{url} {scope}"))[..32].to_owned();
        let fetched = self.root.join(&key);
        let local = url.starts_with('/').then(|| PathBuf::from(url));
        let source = local.as_deref().map(local::open).transpose()?;
        if let Err(error) = forget_old(&fetched) {
            if fetched.exists() {
                tracing::warn!(mirror = %fetched.display(), "a damaged mirror is made anew: {error:#}");
                self.remove(&fetched)?;
            }
            let fresh = self.make(source.as_ref().map(git2::Repository::commondir))?;
            fs::rename(&fresh, &fetched)
                .or_else(|error| if fetched.exists() { Ok(()) } else { Err(error) })?;
        }
        File::open(&fetched)?.set_modified(SystemTime::now())?;
        let (scratch, fetched) = (Arc::new(self.make(Some(&fetched))?), Arc::new(fetched));
        let transfers = Transfers::new(&self.prefix);
        Ok(Mirror {
            key,
            scratch,
            fetched,
            local,
            transfers,
            handles: Arc::default(),
            suspect: Arc::default(),
        })
    }

    /// Removes a mirror that has failed and is damaged. Says whether it should be opened again.
    pub async fn repair(&self, mirror: &Mirror) -> Result<bool> {
        let began = Instant::now();
        let is_due = || crate::lock(&self.sound_until).get(&mirror.key).is_none_or(|until| *until < began);
        if !mirror.suspect.load(Ordering::Relaxed)
            || !is_due()
            || !mirror.suspect.swap(false, Ordering::Relaxed)
        {
            return Ok(false);
        }
        // A local repository's mirror is made anew faster than the repository could be checked.
        let check = Git::new(mirror.fetched.clone()).args(["fsck", "--no-dangling"]);
        if mirror.local.is_some() {
            self.remove(&mirror.fetched)?;
        } else if let Err(error) = check.text().await {
            tracing::warn!(mirror = %mirror.fetched.display(), "a damaged mirror is fetched anew: {:.300}", error.to_string());
            self.remove(&mirror.fetched)?;
        }
        let mut sound_until = crate::lock(&self.sound_until);
        sound_until.retain(|_, until| *until > began);
        sound_until.insert(mirror.key.clone(), Instant::now() + began.elapsed() * CHECK_PAUSE_FACTOR);
        Ok(true)
    }

    pub fn remove_unused(&self) -> Result<()> {
        for entry in fs::read_dir(&self.root).into_iter().flatten() {
            let folder = entry?.path();
            if folder != self.scratch
                && folder.metadata()?.modified()?.elapsed().is_ok_and(|age| age > MAX_UNUSED)
            {
                self.remove(&folder)?;
            }
        }
        Ok(())
    }

    /// Moves the mirror away before deleting it, so that nobody opens half of one.
    fn remove(&self, fetched: &Path) -> Result<()> {
        fs::create_dir_all(&self.scratch)?;
        let bin = tempfile::tempdir_in(&self.scratch)?;
        Ok(fs::rename(fetched, bin.path().join("old"))
            .or_else(|error| if fetched.exists() { Err(error) } else { Ok(()) })?)
    }

    /// An empty repository that also has the objects of `lender`.
    fn make(&self, lender: Option<&Path>) -> Result<TempDir> {
        fs::create_dir_all(&self.scratch)?;
        let fresh = tempfile::tempdir_in(&self.scratch)?;
        let mut options = git2::RepositoryInitOptions::new();
        git2::Repository::init_opts(&fresh, options.bare(true).external_template(false))?;
        if let Some(lender) = lender.map(std::path::absolute).transpose()? {
            let objects = lender.join("objects");
            fs::write(fresh.path().join("objects/info/alternates"), objects.as_os_str().as_encoded_bytes())?;
            std::os::unix::fs::symlink(lender.join("shallow"), fresh.path().join("shallow"))?;
        }
        Ok(fresh)
    }
}

/// Removes the references that have not been used this week or the last.
fn forget_old(fetched: &Path) -> Result<()> {
    let (git, recent) = (git2::Repository::open_bare(fetched)?, [usage_ref("", 0), usage_ref("", 1)]);
    let mut references = git.references()?.collect::<Result<Vec<_>, _>>()?;
    // If all are old they stay, so that the next fetch does not start from nothing.
    let is_old =
        |it: &git2::Reference| !recent.iter().any(|week| it.name_bytes().starts_with(week.as_bytes()));
    if !references.iter().all(is_old) {
        references.iter_mut().filter(|it| is_old(it)).try_for_each(git2::Reference::delete)?;
    }
    Ok(())
}

static LIMIT_MAPPING: Once = Once::new();

/// Left alone, libgit2 keeps gigabytes of packs mapped, so memory would follow the size of the changes.
#[allow(unsafe_code)]
fn limit_mapping() {
    const WINDOW_BYTES: usize = 8 << 20;
    const MAX_MAPPED_BYTES: usize = 64 << 20;
    // SAFETY: each call sets one global number, before the coordinator's threads open any repository.
    let set = unsafe {
        git2::opts::set_mwindow_size(WINDOW_BYTES).and(git2::opts::set_mwindow_mapped_limit(MAX_MAPPED_BYTES))
    };
    if let Err(error) = set {
        tracing::warn!(%error, "cannot limit libgit2's memory");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_has_not_been_used_for_long_is_removed_and_the_rest_stays() {
        let root = tempfile::tempdir().unwrap();
        let mirrors = Mirrors::new(root.path().into(), "gantry");
        let [used, unused] = ["used", "unused"].map(|url| mirrors.open(url, "").unwrap().fetched);
        let git = git2::Repository::open_bare(&*used).unwrap();
        let [recent, old] = [usage_ref("recent", 1), usage_ref("old", 2)];
        for name in [&recent, &old] {
            git.reference(name, git.blob(b"kept").unwrap(), false, "").unwrap();
        }
        File::open(&*unused).unwrap().set_modified(SystemTime::now() - 2 * MAX_UNUSED).unwrap();

        mirrors.open("used", "").unwrap();
        mirrors.remove_unused().unwrap();
        assert_eq!([recent, old].map(|name| git.refname_to_id(&name).is_ok()), [true, false]);
        assert_eq!([used.exists(), unused.exists()], [true, false]);
    }
}
