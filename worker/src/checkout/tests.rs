//! Checkouts on a real disk, with git as the judge.

mod carrying;
mod resetting;

use gantry_proto::v1::{Source, fetch_source_request::Want};
use rustix::process::{getegid, geteuid};
use tempfile::TempDir;

use super::*;
use crate::{
    job::Coordinator,
    testing::{Origin, sh},
};

const PROJECT: &str = r"
    mkdir -p src/deep docs build; seq 3000 > src/lib; seq 3001 > src/deep/lib; echo guide > docs/guide
    echo run > tool; chmod +x tool; ln -s src/lib link; echo a > src.txt; echo kept > build/kept
    printf 'build/\n*.log\n!keep.log\n{a,b}\n' > .gitignore
    printf 'crlf\r\n' > dos; git add dos; echo '* text eol=lf' > .gitattributes; echo '* -text' > .git/info/attributes
    mkdir module; git update-index --add --cacheinfo 160000,1111111111111111111111111111111111111111,module";

struct Bench {
    origin: Arc<Origin>,
    repository: Arc<SourceCache>,
    state: TempDir,
}

impl Bench {
    fn new() -> Self {
        let state = TempDir::new().unwrap();
        Self { origin: Origin::new(PROJECT), repository: Self::open(&state), state }
    }

    fn open(state: &TempDir) -> Arc<SourceCache> {
        Arc::new(SourceCache::open(state.path().join("source"), state.path().into()).unwrap())
    }

    /// Also returns how many objects each download had.
    fn fetch(&self, source: &Source) -> (Revision, Vec<usize>) {
        let (revision, link) = (Revision::parse(source).unwrap(), self.origin.link(source, None));
        let others = Vec::from_iter(source.harness_tree.parse());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime
            .block_on(self.repository.complete(&revision, &others, |have| link.download(Want::Objects(have))))
            .unwrap();
        (revision, link.fetches.into_inner().unwrap())
    }

    fn checkout(&self, snapshot: Option<Arc<Snapshot>>) -> Checkout {
        let owner = Owner { uid: geteuid().as_raw(), gid: getegid().as_raw() };
        Checkout::new(self.state.path(), owner, snapshot).unwrap()
    }

    /// Lays the source out, and runs a script there as a job would.
    fn work(&self, checkout: &mut Checkout, source: &Source, script: &str) -> String {
        checkout.lay_out(&self.repository, &self.fetch(source).0).unwrap();
        checkout.expose();
        sh(checkout.path(), script)
    }
}

#[test]
fn git_works_in_a_checkout_and_sees_only_what_the_job_may_see() {
    const SEEN: &str =
        "git fsck --no-dangling --strict; git cat-file --batch-all-objects --batch-check='%(objectname)'";
    let bench = Bench::new();
    let first = bench.origin.source();
    let second = bench.origin.commit("seq 3005 > src/lib; git rm -qr docs");
    let hidden = bench.origin.commit("mkdir harness; seq 3006 > harness/test");
    let third = bench.origin.commit("git rm -qr harness; seq 2999 > src/deep/lib");
    let harness_tree = bench.origin.sh("git rev-parse HEAD~:harness");
    let with = |source: &Source, anchor: &Source, history| Source {
        anchor: anchor.head.clone(),
        history,
        ..source.clone()
    };
    let snapshots =
        |sources: &[&Source]| sources.iter().map(|source| format!(" {}", source.tree)).collect::<String>();
    let mut checkout = bench.checkout(None);

    // Later objects are in the cache, and are the bases of earlier ones' deltas.
    bench.fetch(&with(&third, &third, true));
    for (source, allowed) in [
        (hidden.clone(), format!("--no-walk {}", hidden.head)),
        (Source { harness_tree, ..first.clone() }, format!("--no-walk {}", first.head)),
        (with(&second, &first, false), format!("--no-walk {}{}", second.head, snapshots(&[&first]))),
        (
            Source { earlier: vec![first.head.clone()], ..third.clone() },
            format!("--no-walk {}{}", third.head, snapshots(&[&first])),
        ),
        (second.clone(), format!("--no-walk {}", second.head)),
        (with(&third, &second, true), third.head.clone()),
        (with(&first, &second, true), first.head.clone()),
    ] {
        let allowed = bench.origin.sh(&format!("git rev-list --objects {allowed} | cut -c-40 | sort -u"));
        assert_eq!(bench.work(&mut checkout, &source, SEEN), allowed, "{source:?}");
        // `diff-files` trusts the index's stamps, so it shows that they are right.
        let status = "git diff-files --name-only; git status --porcelain; git rev-parse HEAD";
        assert_eq!(bench.work(&mut checkout, &source, status), source.head);
    }

    let unfinished = Source { tree: second.tree.clone(), ..first };
    let status = bench.work(
        &mut checkout,
        &unfinished,
        "git status --porcelain; git commit -qam mine; git log --format=%s",
    );
    assert_eq!(status, " D docs/guide\n M src/lib\nmine\nchange");
}

#[test]
fn only_what_is_missing_is_fetched_and_the_cache_outlasts_a_crash() {
    let mut bench = Bench::new();
    let (first, second) = (bench.origin.source(), bench.origin.commit("echo more >> docs/guide"));
    assert_eq!(bench.fetch(&first).1.len(), 1);
    assert_eq!(bench.fetch(&first).1.len(), 0);
    assert_eq!(bench.fetch(&second).1, [4]);

    sh(bench.state.path(), "truncate -s -40 source/list");
    bench.repository = Bench::open(&bench.state);
    assert_eq!((bench.fetch(&first).1, bench.fetch(&second).1), (vec![], vec![4]));
    assert_eq!(bench.work(&mut bench.checkout(None), &second, "cat docs/guide"), "guide\nmore");

    sh(
        bench.state.path(),
        "size=$(wc -c < source/packs); truncate -s 0 source/packs; truncate -s $size source/packs",
    );
    assert!(bench.checkout(None).lay_out(&bench.repository, &bench.fetch(&first).0).is_err());
    assert!(bench.repository.is_stale());
    bench.repository = Bench::open(&bench.state);
    let first = bench.fetch(&first).0;
    bench.checkout(None).lay_out(&bench.repository, &first).unwrap();
}

#[test]
fn a_tree_cannot_lead_out_of_the_checkout() {
    let bench = Bench::new();
    let outside = TempDir::new().unwrap();
    let link = bench.origin.sh(&format!("printf {} | git hash-object -w --stdin", outside.path().display()));
    let docs = bench.origin.sh("git rev-parse HEAD:docs");
    let folder = |name| format!("040000 tree {docs}\\t{name}\\n");
    for entries in [folder(".."), folder(".git"), format!("120000 blob {link}\\tx\\n{}", folder("x"))] {
        let tree = bench.origin.sh(&format!("printf '{entries}' | git mktree"));
        let revision = bench.fetch(&Source { tree, ..bench.origin.source() }).0;
        assert!(bench.checkout(None).lay_out(&bench.repository, &revision).is_err(), "{entries}");
    }
    assert_eq!(sh(outside.path(), "ls"), "");
}
