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

#[test]
fn a_merge_keeps_both_sides_or_names_the_conflict() {
    for (ours, theirs, conflicts, merged) in [
        ("sed -i 1s/^/x/ f", "sed -i 9s/^/y/ f; chmod +x f", &[][..], "x1 2 3 4 5 6 7 8 y9"),
        (
            "sed -i 1s/^/x/ f",
            "sed -i 1s/^/y/ f",
            &["f"],
            "<<<<<<< this change x1 ======= y1 >>>>>>> upstream 2 3 4 5 6 7 8 9",
        ),
        ("echo x > f", "rm f", &["f"], "x"),
        ("echo x > f", "echo x > f", &[], "x"),
        ("echo x > f; echo x > g", "mkdir g; echo y > g/h", &["g/h"], "x"),
    ] {
        let repo = Repo::new(&[]);
        let tree = |script: &str| {
            repo.shell(&format!("rm -rf f g; seq 9 > f; {script}; git add -A; git write-tree"))
                .parse()
                .unwrap()
        };
        let result =
            Objects::discover(repo.path()).unwrap().merge(tree("true"), tree(ours), tree(theirs)).unwrap();
        assert_eq!(result.conflicts, conflicts);
        assert_eq!(repo.show(&result.tree.to_string(), "f").replace('\n', " "), merged);
    }
}
