//! Our trees, packs and merges against git's own.

use gantry_testkit::Repo;

use super::*;
use crate::gate::Rules;
use crate::ids::ObjectId;

/// Commits a few random changes among names that sort awkwardly, and returns the tree.
fn churn(repo: &Repo, random: &mut fastrand::Rng) -> ObjectId {
    let mut script = String::new();
    for _ in 0..random.usize(1..8) {
        let names: Vec<_> =
            (0..random.usize(1..4)).map(|_| random.choice(["a", "a.b", "a-", "a0", "b"]).unwrap()).collect();
        for depth in 1..names.len() {
            script += &format!(
                "f=./{}; if [ -L $f -o ! -d $f ]; then rm -f $f; mkdir $f; fi\n",
                names[..depth].join("/")
            );
        }
        let make =
            random.choice(["echo $n > $p", "echo $n > $p; chmod +x $p", "ln -s a$n $p", "true"]).unwrap();
        script += &format!("p=./{} n={}; rm -rf $p; {make}\n", names.join("/"), random.u8(..3));
    }
    repo.shell(&(script + "git add -A; git commit -q --allow-empty -m Churn; git rev-parse HEAD^{tree}"))
        .parse()
        .unwrap()
}

#[test]
fn the_gate_sees_what_git_diff_lists_and_edits_rebuild_gits_tree() {
    let (repo, random) = (Repo::new(&[]), &mut fastrand::Rng::with_seed(7));
    let objects = Objects::discover(repo.path()).unwrap();
    let mut old = churn(&repo, random);
    for _ in 0..40 {
        let new = churn(&repo, random);
        let changes = objects.diff(old, new).unwrap();
        let verdict = objects.judge(&Rules::default(), &changes, new).unwrap();
        let listed = verdict
            .paths
            .iter()
            .map(|it| format!("{} {}", serde_json::json!(it.status).as_str().unwrap(), it.path));
        let (mut ours, mut theirs) = (listed.collect::<Vec<_>>(), repo.changes("HEAD"));
        ours.sort();
        theirs.sort();
        assert_eq!(ours, theirs);

        let mut edits: Vec<_> = changes.into_iter().map(|change| (change.path, change.new)).collect();
        random.shuffle(&mut edits);
        assert_eq!(objects.edit(old, &edits).unwrap(), new);
        old = new;
    }
}

#[tokio::test]
async fn each_pack_completes_its_snapshot() {
    let (repo, random, root) =
        (Repo::new(&[]), &mut fastrand::Rng::with_seed(11), tempfile::tempdir().unwrap());
    let mirrors = Mirrors::new(root.path().into(), "gantry");
    let [sender, receiver] =
        [repo.name(), "https://unused.invalid"].map(|url| mirrors.open(url, "").unwrap());
    // Enough files for the first pack to come from the git program.
    repo.shell("for n in $(seq 300); do echo $n > file$n; done");
    let mut haves = Vec::new();
    for _ in 0..15 {
        let tree = churn(&repo, random);
        receiver.unpack(sender.pack(vec![tree], haves.clone(), Vec::new()).await.unwrap()).await.unwrap();
        let complete = receiver
            .with(move |objects| Ok(objects.leaves(tree)?.iter().all(|(_, node)| objects.has(node.id))));
        assert!(complete.await.unwrap());
        haves.push(tree);
    }
}

#[tokio::test]
async fn what_was_fetched_outlasts_a_mirror_and_what_was_written_does_not() {
    let (repo, root) = (Repo::new(&[("file", "text")]), tempfile::tempdir().unwrap());
    let remote = Remote { url: format!("file://{}", repo.name()), access: super::Access::Ambient };
    let mirrors = Mirrors::new(root.path().into(), "gantry");
    let mirror = mirrors.open(&remote.url, "").unwrap();
    let fetched = mirror.default_branch(&remote).await.unwrap().commit;
    let large = mirror.keep_blob("large", async { Ok(b"large".into()) }).await.unwrap();
    let draft = mirror.with(|objects| objects.write_blob(b"draft")).await.unwrap();
    let patch = mirror.patch(mirror.with(Objects::empty_tree).await.unwrap(), fetched).unwrap();
    drop(mirror);
    let patch: Vec<_> = futures::TryStreamExt::try_collect(patch).await.unwrap();
    assert!(patch.concat().ends_with(b"+text\n\\ No newline at end of file\n"));
    assert_eq!(root.path().join("drafts").read_dir().unwrap().count(), 0);

    let mirror = mirrors.open(&remote.url, "").unwrap();
    assert_eq!(mirror.keep_blob("large", async { anyhow::bail!("fetched twice") }).await.unwrap(), large);
    for (id, is_kept) in [(fetched, true), (large, true), (draft, false)] {
        assert_eq!(mirror.has(id).await.unwrap(), is_kept);
    }
}

#[test]
fn blobs_keep_their_bytes_whether_they_are_few_many_or_large() {
    let repo = Repo::new(&[]);
    let objects = Objects::discover(repo.path()).unwrap();
    let awkward = [b"\nget-mark :1\ndone\n".to_vec(), Vec::new(), b"\0\r\n".to_vec(), Vec::new()];
    let many = (0..300).map(|number: u32| number.to_le_bytes().to_vec()).collect();
    for more in [Vec::new(), many, vec![vec![7; 3 << 20]; 2]] {
        let blobs = [&more[..], &awkward].concat();
        let sizes: Vec<_> = blobs.iter().map(|blob| blob.len() as u64).collect();
        let ids = objects.write_blobs(&sizes, &mut &blobs.concat()[..]).unwrap();
        assert!(ids.iter().map(|id| objects.read(*id).unwrap()).eq(blobs.clone()));
        assert!(objects.write_blobs(&sizes, &mut &blobs.concat()[1..]).is_err());
    }
}

/// Runs two scripts on copies of one commit. Returns our merge of the results, and git's tree if its own is clean.
fn merge(repo: &Repo, ours: &str, theirs: &str) -> (merge::Merged, Option<ObjectId>) {
    let commit = |script: &str| -> ObjectId {
        let save = "git add -A; git commit -q --allow-empty -m Next; git rev-parse HEAD";
        let submodule =
            "pin() { mkdir -p sub; git update-index --add --cacheinfo 160000,$(printf %040d $1),sub; }";
        repo.shell(&format!("{submodule}; {script}; {save}")).parse().unwrap()
    };
    let base = commit(r"seq 9 > f; seq 100 199 > long; printf '\0a' > image; ln -s f link; pin 1");
    let [ours, theirs] =
        [ours, theirs].map(|script| commit(&format!("git reset -q --hard {base}; {script}")));
    let by_git = repo.shell(&format!("git merge-tree --write-tree {ours} {theirs} || echo conflict"));
    let objects = Objects::discover(repo.path()).unwrap();
    let [base, ours, theirs] = [base, ours, theirs].map(|commit| objects.tree_of(commit).unwrap());
    (objects.merge(base, ours, theirs).unwrap(), by_git.parse().ok())
}

#[test]
fn what_git_merges_cleanly_gives_the_same_tree() {
    for (one, other) in [
        ("sed -i 1s/^/x/ f", "sed -i 9s/^/y/ f; chmod +x f"),
        ("echo x > f", "echo x > f"),
        ("rm f", "rm f; mkdir f; echo x > f/g"),
        ("pin 2", "ln -sfn long link"),
        ("mkdir d; mv long d/moved", "sed -i 1s/^/x/ long"),
        ("mv long moved; sed -i 99s/^/y/ moved", "sed -i 1s/^/x/ long; echo new > new; rm f"),
        ("mv long moved", "chmod +x long"),
        ("mv long moved", "mv long moved"),
        ("mv image moved", r"printf '\0b' > image"),
    ] {
        for (ours, theirs) in [(one, other), (other, one)] {
            let (merged, by_git) = merge(&Repo::new(&[]), ours, theirs);
            assert_eq!((Some(merged.tree), merged.conflicts), (by_git, Vec::new()), "{ours} | {theirs}");
        }
    }
}

#[test]
fn a_merge_says_when_our_edit_reaches_a_path_that_we_did_not_change() {
    let (edit, rename) = ("sed -i 1s/^/x/ long", "mv long moved");
    for (ours, theirs, follows) in [(edit, rename, true), (rename, edit, false), (edit, "mv f g", false)] {
        assert_eq!(merge(&Repo::new(&[]), ours, theirs).0.follows_rename, follows, "{ours} | {theirs}");
    }
}

#[test]
fn what_git_cannot_merge_is_named_and_keeps_markers_or_one_side() {
    let marked = "<<<<<<< this change x1 ======= y1 >>>>>>> upstream 2";
    // Each case gives the conflicts, and the start of the first one's content.
    for (ours, theirs, conflicts, start) in [
        ("sed -i 1s/^/x/ f", "sed -i 1s/^/y/ f", &["f"][..], Some(marked)),
        ("echo x > f", "rm f", &["f"], Some("x")),
        ("rm f", "echo y > f", &["f"], Some("y")),
        ("echo x > g", "echo y > g.a; mkdir g; echo y > g/h", &["g/h"], None),
        ("mkdir g; echo x > g/h", "echo y > g", &["g"], None),
        (r"printf '\0b' > image", r"printf '\0c' > image", &["image"], Some("\0b")),
        ("ln -sfn x link", "ln -sfn y link", &["link"], Some("x")),
        ("rm f; ln -s x f", "echo y > f", &["f"], Some("x")),
        ("pin 2", "pin 3", &["sub"], None),
        ("mv long a", "mv long b", &["a", "b"], Some("100")),
        ("mv long a", "rm long", &["a"], Some("100")),
        ("mv long a", "mv f a", &["a"], Some("<<<<<<< this change 100")),
        ("sed -i 1s/^/x/ long", "mv long moved; sed -i 1s/^/y/ moved", &["long", "moved"], Some("x100")),
    ] {
        let repo = Repo::new(&[]);
        let (merged, by_git) = merge(&repo, ours, theirs);
        assert_eq!(by_git, None, "{ours} | {theirs}");
        assert_eq!(merged.conflicts, conflicts, "{ours} | {theirs}");
        if let Some(start) = start {
            let content = repo.show(&merged.tree.to_string(), conflicts[0]).replace('\n', " ");
            assert!(content.starts_with(start), "{ours} | {theirs}: {content}");
        }
    }
}

#[test]
fn a_merge_keeps_a_name_that_the_gate_must_refuse() {
    let repo = Repo::new(&[]);
    let objects = Objects::discover(repo.path()).unwrap();
    let tree = |content: &str| {
        let node = Node { kind: Kind::File, id: objects.write_blob(content.as_bytes()).unwrap() };
        objects.edit(objects.empty_tree().unwrap(), &[(".git/config".into(), Some(node))]).unwrap()
    };
    let merged = objects.merge(tree("1\n2\n3\n"), tree("x\n2\n3\n"), tree("1\n2\ny\n")).unwrap();
    assert_eq!(merged.tree, tree("x\n2\ny\n"));
}

#[test]
fn a_redirect_and_our_own_full_disk_are_told_from_other_failures() {
    let written = std::fs::write("/dev/full", "more").unwrap_err().to_string();
    for (said, redirect, disk_full) in [
        (written.as_str(), false, true),
        ("git: fatal: sha1 file 'tmp_pack' write error. Out of diskspace", false, true),
        ("git: remote: fatal: write error: No space left on device", false, false),
        ("Redis: MISCONF Errors writing to the AOF file: No space left on device", false, false),
        ("git: fatal: unable to access 'URL': The requested URL returned error: 301", true, false),
        ("git: fatal: unable to access 'URL': The requested URL returned error: 503", false, false),
    ] {
        let error = anyhow::anyhow!("{said}").context("cannot fetch");
        assert_eq!((is_redirect(&error), is_disk_full(&error)), (redirect, disk_full), "{said}");
    }
}
