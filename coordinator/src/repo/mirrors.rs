//! The folder that holds a coordinator's mirrors.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use tempfile::TempDir;

use super::git::Git;
use super::{Mirror, local};
use crate::ids;

const WEEK: Duration = Duration::from_secs(7 * 86_400);

/// A mirror that has not been opened for this long is removed.
const UNUSED_FOR: Duration = Duration::from_secs(30 * 86_400);

/// A mirror that was found sound is not checked again for this many times as long as that took.
const CHECK_PAUSE_FACTOR: u32 = 20;

pub struct Mirrors {
    root: PathBuf,
    drafts: PathBuf,
    /// What the names of Gantry's branches start with.
    prefix: String,
    /// By key, until when a mirror counts as sound.
    sound_until: Mutex<HashMap<String, Instant>>,
}

/// The reference that keeps something which was used so many weeks ago. Those of earlier weeks are removed, and
/// git then collects what only they held.
pub(super) fn keeping(name: &str, weeks_ago: u64) -> String {
    let week = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / WEEK.as_secs();
    format!("refs/used/{}/{name}", week - weeks_ago)
}

impl Mirrors {
    /// Removes the drafts of an earlier run, so no other process may use `root`.
    pub fn new(root: PathBuf, prefix: &str) -> Self {
        LIMIT_MAPPING.call_once(limit_mapping);
        let drafts = root.join("drafts");
        let _ = fs::remove_dir_all(&drafts);
        Self { root, drafts, prefix: prefix.into(), sound_until: Mutex::default() }
    }

    /// Each `scope` has a mirror of its own, so that what was fetched under one right is not there under another.
    pub fn open(&self, url: &str, scope: &str) -> Result<Mirror> {
        let key = ids::digest(format!("{url} {scope}"))[..32].to_owned();
        let kept = self.root.join(&key);
        let local = url.starts_with('/').then(|| PathBuf::from(url));
        let source = local.as_deref().map(local::open).transpose()?;
        if let Err(error) = forget_old(&kept) {
            if kept.exists() {
                tracing::warn!(mirror = %kept.display(), "a damaged mirror is made anew: {error:#}");
                self.remove(&kept)?;
            }
            let fresh = self.make(source.as_ref().map(git2::Repository::commondir))?;
            fs::rename(&fresh, &kept).or_else(|error| if kept.exists() { Ok(()) } else { Err(error) })?;
        }
        File::open(&kept)?.set_modified(SystemTime::now())?;
        Ok(Mirror::new(key, self.make(Some(&kept))?, kept, local, &self.prefix))
    }

    /// Removes a mirror that has failed and is damaged. Says whether it should be opened again.
    pub async fn mend(&self, mirror: &Mirror) -> Result<bool> {
        let began = Instant::now();
        let is_due = || crate::lock(&self.sound_until).get(&mirror.key).is_none_or(|until| *until < began);
        if !mirror.suspect.load(Ordering::Relaxed)
            || !is_due()
            || !mirror.suspect.swap(false, Ordering::Relaxed)
        {
            return Ok(false);
        }
        // One that borrows its objects is made anew faster than its lender could be checked.
        let check = Git::new(mirror.kept.clone()).args(["fsck", "--no-dangling"]);
        if mirror.local.is_some() {
            self.remove(&mirror.kept)?;
        } else if let Err(error) = check.text().await {
            tracing::warn!(mirror = %mirror.kept.display(), "a damaged mirror is fetched anew: {:.300}", error.to_string());
            self.remove(&mirror.kept)?;
        }
        let mut sound_until = crate::lock(&self.sound_until);
        sound_until.retain(|_, until| *until > began);
        sound_until.insert(mirror.key.clone(), Instant::now() + began.elapsed() * CHECK_PAUSE_FACTOR);
        Ok(true)
    }

    pub fn remove_unused(&self) -> Result<()> {
        for entry in fs::read_dir(&self.root).into_iter().flatten() {
            let folder = entry?.path();
            if folder != self.drafts
                && folder.metadata()?.modified()?.elapsed().is_ok_and(|age| age > UNUSED_FOR)
            {
                self.remove(&folder)?;
            }
        }
        Ok(())
    }

    /// Nobody ever finds half of a mirror under its name.
    fn remove(&self, kept: &Path) -> Result<()> {
        fs::create_dir_all(&self.drafts)?;
        let bin = tempfile::tempdir_in(&self.drafts)?;
        Ok(fs::rename(kept, bin.path().join("old"))
            .or_else(|error| if kept.exists() { Err(error) } else { Ok(()) })?)
    }

    /// An empty repository that also has the objects of `lender`.
    fn make(&self, lender: Option<&Path>) -> Result<TempDir> {
        fs::create_dir_all(&self.drafts)?;
        let fresh = tempfile::tempdir_in(&self.drafts)?;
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
fn forget_old(kept: &Path) -> Result<()> {
    let (git, recent) = (git2::Repository::open_bare(kept)?, [keeping("", 0), keeping("", 1)]);
    let mut references = git.references()?.collect::<Result<Vec<_>, _>>()?;
    // While there is no newer one, the old ones spare the next fetch from starting with nothing.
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
    // SAFETY: each call sets one global number, before the coordinator's threads open any repository.
    let set =
        unsafe { git2::opts::set_mwindow_size(8 << 20).and(git2::opts::set_mwindow_mapped_limit(64 << 20)) };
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
        let [used, unused] = ["used", "unused"].map(|url| mirrors.open(url, "").unwrap().kept);
        let git = git2::Repository::open_bare(&*used).unwrap();
        let [recent, old] = [keeping("recent", 1), keeping("old", 2)];
        for name in [&recent, &old] {
            git.reference(name, git.blob(b"kept").unwrap(), false, "").unwrap();
        }
        File::open(&*unused).unwrap().set_modified(SystemTime::now() - 2 * UNUSED_FOR).unwrap();

        mirrors.open("used", "").unwrap();
        mirrors.remove_unused().unwrap();
        assert_eq!([recent, old].map(|name| git.refname_to_id(&name).is_ok()), [true, false]);
        assert_eq!([used.exists(), unused.exists()], [true, false]);
    }
}
