//! The published tree equals what the turn left, or the change is refused by name.

use crate::fixture::*;

/// Runs `script` in a turn and, with git itself, in a copy. Both must give the same tree.
async fn assert_carried(site: &Site, files: &[(&str, &str)], script: &str) {
    let repo = repo(command(script), files);
    let item = site.run(&repo, &[]).await.exits(0).json();
    let expected = repo.shell(&format!("{script}\ngit add -A; git write-tree"));
    assert_eq!(repo.git(&["ls-tree", "-r", text(&item["commit"])]), repo.git(&["ls-tree", "-r", &expected]));
    repo.git(&["fsck", "--strict"]);
}

#[tokio::test]
async fn every_kind_of_entry_arrives_exactly() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let files = [
        ("old.bin", "\0\u{1}"),
        ("moved", "moved\n"),
        ("copied", "copied\n"),
        ("tool", "x\n"),
        ("was-file", "f\n"),
        ("was-folder/inner", "i\n"),
    ];
    let entries = r"printf '\211PNG\r\n\032\n\0\0' > image.png; : > empty; rm old.bin; mv moved arrived; cp copied copy; chmod +x tool
        ln -s copied link; rm was-file; mkdir was-file; echo n > was-file/new; rm -r was-folder; echo f > was-folder";
    assert_carried(&site, &files, entries).await;
    let bytes = r#"echo a > 'with space'; echo b > 'quo"te'; echo c > "$(printf 'caf\351')"; echo d > "$(printf 'new\nline')"; echo e > ./-dash
        printf 'caf\351\r\n' > latin1; printf 'no newline' > bare; mkdir a.b a; echo f > a/x; echo g > a.b/x; echo h > a-"#;
    assert_carried(&site, &[], bytes).await;
    let ignored = "mkdir target; echo built > target/out; echo edited > tracked.log; echo new > new.log; echo '*.tmp' >> .gitignore; echo t > a.tmp";
    assert_carried(&site, &[(".gitignore", "target/\n*.log\n"), ("tracked.log", "old\n")], ignored).await;
    assert_carried(&site, &[], "seq 1 950000 > huge.lock").await;
}

#[tokio::test]
async fn attributes_alter_no_byte() {
    let repo = repo(
        command(r"printf 'one\r\ntwo\r\n' > crlf.txt; cp lf.txt copy.txt"),
        &[("lf.txt", "$Id$\n"), (".gitattributes", "* text eol=crlf ident\n")],
    );
    let item = site().run(&repo, &[]).await.exits(0).json();
    let size = |path: &str| repo.git(&["cat-file", "-s", &format!("{}:{path}", text(&item["commit"]))]);
    assert_eq!((&*size("crlf.txt"), &*size("copy.txt")), ("10", "5"));
}

#[tokio::test]
async fn the_result_is_the_final_files_against_the_base_whatever_happens_to_git() {
    let script = "git -c user.name=a -c user.email=a@b.invalid commit -q --allow-empty -m x; git checkout -qb other; echo one > one
                  git init -q sub; echo two > sub/two; git status --short > status; rm -rf .git";
    let model = hanging_model(script).await;
    let repo = repo(claude(), &[]);
    let base = repo.git(&["rev-parse", "main"]);
    let site = site().model(&model);
    let advance = async {
        model.wait_for(|_| true).await;
        repo.commit(&[("later", "later\n")]);
        model.release();
    };
    let item = tokio::join!(site.run(&repo, &[]), advance).0.exits(0).json();
    let commit = text(&item["commit"]);
    assert_eq!(repo.changes(commit), ["A one", "A status", "A sub/two"]);
    assert_eq!(repo.git(&["rev-parse", &format!("{commit}^")]), base);
    assert_eq!(repo.show(commit, "status"), "?? one\n?? status\n?? sub/");
}

#[tokio::test]
async fn nothing_that_a_turn_leaves_runs_is_followed_or_hangs() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let (marker, outside) = (site.home().join("ran"), site.file("outside", "outside-the-checkout"));
    let hooks = format!(
        "mkdir -p .git/hooks; for hook in pre-commit pre-push post-checkout reference-transaction; do printf '#!/bin/sh\\ntouch {0}\\n' > .git/hooks/$hook; chmod +x .git/hooks/$hook; done
         printf '[core]\\nfsmonitor = touch {0}\\n' >> .git/config; echo fine > fine",
        marker.display()
    );
    let hooked =
        repo(with(command(&hooks), json!({ "checks": { "clean": "test ! -e .git/hooks/pre-push" } })), &[]);
    assert_eq!(hooked.changes(text(&site.run(&hooked, &[]).await.exits(0).json()["commit"])), ["A fine"]);
    assert!(!marker.exists());

    for (script, named) in [
        (format!("ln -s {outside} leak"), "leak"),
        ("mkfifo pipe".into(), "pipe"),
        ("truncate -s 15G sparse".into(), "sparse"),
        ("mkdir .GIT; echo x > .GIT/config".into(), ".GIT"),
    ] {
        let repo = repo(command(&format!("echo kept > kept; {script}")), &[]);
        let item = site.run(&repo, &[]).await.exits(1).json();
        assert_has(&item["reason"], named);
        assert_lacks(
            site.items("diff", &item, &[]).await.exits(0).says("+kept").stdout,
            "outside-the-checkout",
        );
        assert!(repo.proposals().is_empty());
    }
    let item = site.run(&repo(command("truncate -s 50G sparse"), &[]), &[]).await.exits(1).json();
    assert_has(&item["reason"], "sparse");
}

#[tokio::test]
async fn submodules_and_lfs_files_are_laid_out_and_stay_as_they_are() {
    let library = Repo::new(&[("lib.txt", "pinned\n")]);
    let repo = repo(command("true"), &[(".gitattributes", "*.bin filter=lfs diff=lfs merge=lfs -text\n")]);
    repo.shell(&format!(
        "git -c protocol.file.allow=always submodule add -q {} vendor/lib
         sum=$(printf large | sha256sum | cut -c-64); folder=.git/lfs/objects/$(echo $sum | cut -c1-2)/$(echo $sum | cut -c3-4)
         mkdir -p $folder; printf large > $folder/$sum
         printf 'version https://git-lfs.github.com/spec/v1\\noid sha256:%s\\nsize 5\\n' $sum > model.bin",
        library.name()
    ));
    repo.commit(&[]);
    library.commit(&[("lib.txt", "moved on\n")]);
    let site = site();
    let _up = site.start(&["up"]).await;
    let run = async |script| {
        let lane = with(
            command(script),
            json!({ "checks": { "laid-out": "grep -q pinned vendor/lib/lib.txt && grep -q large model.bin" } }),
        );
        site.run(&repo, &["--lanes", &site.file("lanes.yaml", lanes(lane))]).await
    };

    let item = run("cat vendor/lib/lib.txt model.bin > seen").await.exits(0).json();
    assert_eq!(repo.changes(text(&item["commit"])), ["A seen"]);
    assert_eq!(repo.show(text(&item["commit"]), "seen"), "pinned\nlarge");
    run("echo edit >> vendor/lib/lib.txt").await.exits(1).says("vendor/lib/lib.txt: it lies in a submodule");
    run("echo edit >> model.bin").await.exits(1).says("model.bin: it is stored in Git LFS");

    repo.shell("git rm -q .gitattributes; mkdir models; git mv model.bin models");
    repo.commit(&[]);
    let copy = async || {
        let lanes = site.file("lanes.yaml", lanes(command("head -c 7 models/model.bin > seen")));
        let item = site.run(&repo, &["--lanes", &lanes]).await.exits(0).json();
        repo.show(text(&item["commit"]), "seen")
    };
    assert_eq!(copy().await, "version");
    repo.commit(&[("models/.gitattributes", "*.bin filter=lfs\n")]);
    assert_eq!(copy().await, "large");
}

#[tokio::test]
async fn large_output_arrives_and_a_change_past_the_limit_has_its_own_verdict() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let item = site
        .run(
            &repo(command("yes \"$(printf %01023d 7)\" | head -n 20480; echo the-end; touch made"), &[]),
            &[],
        )
        .await
        .exits(0)
        .json();
    let trajectory = site.trajectory(&item).await;
    assert!(trajectory.len() > 20 << 20 && trajectory.contains("the-end"));

    for (limit, script) in
        [(json!({ "max_bytes": 1000 }), "seq 1000 > big"), (json!({ "max_files": 2 }), "touch a b c")]
    {
        let item =
            site.run(&repo(with(command(script), json!({ "pr": limit })), &[]), &[]).await.exits(1).json();
        assert_has(&item["reason"], "the gate refused");
    }
}

#[tokio::test]
async fn a_job_sees_history_only_when_its_lane_asks() {
    let site = site();
    let _up = site.start(&["up"]).await;
    for (history, commits) in [(false, "1"), (true, "3")] {
        let lane = with(
            command("git rev-list --count HEAD > count; git fsck"),
            json!({ "run": { "image": "gantry/agent", "history": history } }),
        );
        let repo = repo(
            with(lane, json!({ "checks": { "clean": "test -z \"$(git status --short)\" && git fsck" } })),
            &[],
        );
        (0..2).for_each(|round| drop(repo.commit(&[("round", &round.to_string())])));
        assert_eq!(repo.show(text(&site.run(&repo, &[]).await.exits(0).json()["commit"]), "count"), commits);
    }
}
