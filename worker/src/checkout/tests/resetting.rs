//! After random damage, a reset checkout equals a fresh one.

use std::{
    collections::BTreeMap,
    fs::Permissions,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use fastrand::Rng;
use rustix::fs::{FileType, XattrFlags, llistxattr_query, lsetxattr, mkdirat, mknodat};

use super::*;
use crate::state::children;

const ROUNDS: u64 = 150;
const SET_UP_AT: i64 = 1_000_000_000;

fn paths(path: &Path) -> Vec<PathBuf> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    let mut all: Vec<_> =
        is_folder.then(|| children(path)).into_iter().flatten().flat_map(|child| paths(&child)).collect();
    all.push(path.into());
    all.sort();
    all
}

/// All that a job could tell about each entry, apart from times that are new.
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let describe = |path: PathBuf| {
        let found = path.symlink_metadata().unwrap();
        let content = (found.is_file() && !path.ends_with(".git/index")).then(|| fs::read(&path).unwrap());
        let content = content.map(|bytes| crate::source::Hasher::default().with(&bytes).finish().to_string());
        let old_time = Some(found.mtime()).filter(|time| *time <= SET_UP_AT);
        let (link, attributes) = (path.read_link().ok(), llistxattr_query(&path).ok());
        let facts = (found.mode(), found.nlink(), found.uid(), old_time, content, link, attributes);
        (path.strip_prefix(root).unwrap().into(), format!("{facts:?}"))
    };
    paths(root).into_iter().map(describe).collect()
}

/// One thing that a job might do to `path`. It often fails, as it would for the job.
fn damage(random: &mut Rng, path: &Path, other: &Path, outside: &Path) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    let clear = || fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
    match random.u8(..12) {
        0 => clear(),
        1 => clear().and_then(|()| symlink(outside, path)),
        2 => clear().and_then(|()| fs::write(path, "in place of it")),
        3 => clear().and_then(|()| fs::create_dir_all(path.join("lib"))),
        4 => clear().and_then(|()| Ok(mknodat(CWD, path, FileType::Fifo, 0o644.into(), 0)?)),
        5 => fs::rename(path, other),
        6 => fs::hard_link(path, other.with_extension("twin")),
        _ if !found.is_dir() && !found.is_file() => Ok(()),
        7 => fs::set_permissions(path, Permissions::from_mode([0, 0o500, 0o777, 0o3755][random.usize(..4)])),
        8 => Ok(lsetxattr(path, "user.note", b"for the next job", XattrFlags::empty())?),
        9 => File::open(path)?.set_modified(std::time::UNIX_EPOCH),
        _ if found.is_file() => {
            fs::write(path, vec![b'x'; found.len() as usize])?;
            File::open(path)?.set_modified(found.modified()?)
        }
        _ => {
            // Sometimes deeper than any path can name.
            let mut folder = disk::open_folder(CWD, path)?;
            for _ in 0..if random.u8(..20) == 0 { 2100 } else { 2 } {
                mkdirat(&folder, "d", 0o700.into())?;
                folder = disk::open_folder(&folder, "d")?;
            }
            Ok(rustix::fs::fchmod(folder, 0.into())?)
        }
    }
}

fn check_resets() {
    let (bench, outside, left) = (Bench::new(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let first = bench.origin.source();
    let second =
        bench.origin.commit("rm -r src/deep tool; echo file > src/deep; mkdir tool; echo x > tool/x");
    let third = bench.origin.commit("git rm -qr build; chmod +x src.txt; echo tracked > x.log");
    let mixed = Source { tree: third.tree.clone(), ..first.clone() };
    let revisions = [first, second, third, mixed].map(|source| bench.fetch(&source).0);
    sh(outside.path(), "echo safe > lib; echo safe > guide");
    sh(
        left.path(),
        &format!(
            "mkdir -p build/o; touch x.log build/o/bin; ln -s o build/l; touch -hd @{SET_UP_AT} * */* */o/*"
        ),
    );
    let snapshot =
        Arc::new(Snapshot::load(left.path(), revisions[0].tree, SET_UP_AT * 1_000_000_000).unwrap());
    let lay_out = |checkout: &mut Checkout, revision| {
        checkout.lay_out(&bench.repository, revision).unwrap();
        describe(checkout.path())
    };
    let fresh =
        revisions.each_ref().map(|revision| lay_out(&mut bench.checkout(Some(snapshot.clone())), revision));
    let (mut checkout, untouched) = (bench.checkout(Some(snapshot)), describe(outside.path()));

    for seed in 0..ROUNDS {
        let (mut random, root) = (Rng::with_seed(seed), checkout.path().to_owned());
        let at = random.usize(..revisions.len());
        assert_eq!(lay_out(&mut checkout, &revisions[at]), fresh[at], "after seed {}", seed.wrapping_sub(1));
        checkout.expose();
        let entries = &paths(&root)[1..];
        for _ in 0..random.u8(1..8) {
            let [path, other] = [(); 2].map(|()| &entries[random.usize(..entries.len())]);
            let leads_out = |path: &Path| path.ancestors().skip(1).any(Path::is_symlink);
            if !leads_out(path) && !leads_out(other) {
                let _ = damage(&mut random, path, other, outside.path());
            }
        }
        if random.u8(..4) == 0 {
            fs::set_permissions(&root, Permissions::from_mode(0o000)).unwrap();
        }
        if random.bool() {
            checkout
                .changes(&Limits { change_bytes: 1 << 30, change_files: 100, ..Limits::default() })
                .unwrap();
        }
    }
    assert_eq!(describe(outside.path()), untouched);
    disk::remove_path(checkout.path()).unwrap();
}

#[test]
fn a_reset_checkout_equals_a_fresh_one() {
    check_resets();
}

#[test]
#[allow(unsafe_code)]
fn also_for_a_worker_that_is_not_root() {
    let as_nobody = || {
        for call in [libc::SYS_setresgid, libc::SYS_setresuid] {
            // SAFETY: both calls take three integers. Made directly, they change this thread alone.
            unsafe { libc::syscall(call, 65534, 65534, 65534) };
        }
        assert!(!geteuid().is_root());
        check_resets();
    };
    std::thread::spawn(as_nobody).join().unwrap();
}
