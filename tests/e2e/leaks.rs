//! A job sees one repository, and a proposal holds only what was judged.

use crate::fixture::*;
use crate::policy::manifest;
use crate::stage::Stage;

const COPY: &str = "cp vendor/salaries copied";

/// A repository whose `vendor` is a submodule at `url`, pinned to the head of `other`.
pub fn with_submodule(url: &str, other: &Repo) -> Repo {
    let repo = repo(
        command(COPY),
        &[(".gitmodules", &format!("[submodule \"vendor\"]\npath = vendor\nurl = {url}\n"))],
    );
    repo.git(&[
        "update-index",
        "--add",
        "--cacheinfo",
        &format!("160000,{},vendor", other.git(&["rev-parse", "HEAD"])),
    ]);
    repo.git(&["commit", "-qm", "Add a submodule"]);
    repo
}

/// The configuration that a refusal prints.
fn lines_to_add(item: &Value) -> &str {
    let reason = text(&item["reason"]);
    &reason[reason.find("coordinator:\n").unwrap_or_else(|| panic!("{reason}"))..]
}

#[tokio::test]
async fn an_lfs_address_on_the_coordinators_disk_is_another_repository() {
    let other = Repo::new(&[]);
    let sum = other.shell(
        "sum=$(printf large | sha256sum | cut -c-64); folder=.git/lfs/objects/$(echo $sum | cut -c1-2)/$(echo $sum | cut -c3-4)
         mkdir -p $folder; printf large > $folder/$sum; echo $sum",
    );
    let files = [
        (".gitattributes", "*.bin filter=lfs\n".to_owned()),
        (".lfsconfig", format!("[lfs]\nurl = file://{}\n", other.name())),
        ("model.bin", format!("version https://git-lfs.github.com/spec/v1\noid sha256:{sum}\nsize 5\n")),
    ];
    let files = files.each_ref().map(|(name, content)| (*name, content.as_str()));
    let shop = TestForge::create(Kind::Gitea, repo(command("cp model.bin copied"), &files).path()).await;
    let site = site().env("GITEA_URL", shop.url()).env("GITEA_TOKEN", shop.token());
    let run = site.gantry(&["run", "--repo", shop.name(), "--title", "Copy it", "--format", "json"]).await;
    let refused = run.exits(1).json();
    assert_eq!((text(&refused["outcome"]), &refused["turns"]), ("operator_error", &json!(0)));

    std::fs::write(site.home().join("config.yaml"), lines_to_add(&refused)).unwrap();
    let item = site.items("retry", &refused, &[]).await.exits(0).json();
    let copied = shop.checkout(text(&item["branch"])).await;
    assert_eq!(std::fs::read_to_string(copied.path().join("copied")).unwrap(), "large");
}

#[tokio::test]
async fn a_private_submodule_is_read_only_once_the_operator_allows_the_pair() {
    let secret = Repo::new(&[("salaries", "for few eyes\n")]);
    let mut payroll = TestForge::create(Kind::Gitea, secret.path()).await;
    let (name, short) = (payroll.name().to_owned(), payroll.name().split_once('/').unwrap().1.to_owned());
    // Every way in which the coordinator's user could be logged in.
    let site = site().env("GITEA_URL", payroll.url()).env("GITEA_TOKEN", payroll.token());
    site.file(".netrc", format!("machine 127.0.0.1 login gantry-bot password {}\n", payroll.token()));
    let helper = format!("!echo username=gantry-bot; echo password={}; :", payroll.token());
    site.file(".gitconfig", format!("[credential]\nhelper = \"{helper}\"\n"));
    let run = async |shop: &TestForge| {
        site.gantry(&["run", "--repo", shop.name(), "--title", "Copy it", "--format", "json"]).await
    };

    let mut shops = Vec::new();
    for url in [format!("../{short}.git"), format!("git@127.0.0.1:{name}.git")] {
        let shop = payroll.sibling(with_submodule(&url, &secret).path()).await;
        let refused = run(&shop).await.exits(1).json();
        assert_eq!((text(&refused["outcome"]), shop.branches().await.len()), ("operator_error", 1));

        std::fs::write(site.home().join("config.yaml"), lines_to_add(&refused)).unwrap();
        let item = site.items("retry", &refused, &[]).await.exits(0).json();
        assert!(shop.checkout(text(&item["branch"])).await.path().join("copied").exists());
        shops.push(shop);
    }
    // The first shop's lines are gone again, and what was fetched under them goes with them.
    run(&shops[0]).await.exits(1).says("may_read");
    payroll.set(json!({ "private": false })).await;
    run(&shops[0]).await.exits(0);
}

#[tokio::test]
async fn only_the_local_administrator_or_the_operators_list_opens_the_coordinators_disk() {
    let other =
        Repo::new(&[("salaries", "for few eyes\n"), (".agents/harness/plugin.json", &manifest(json!({})))]);
    other.git(&["tag", "v1"]);
    let pinned = |at: &str| {
        let harness =
            json!({ "runner": "command", "agent": { "harness": format!("{}@{at}", other.name()) } });
        repo(with(command("touch made"), json!({ "run": harness })), &[])
    };
    let repos =
        [with_submodule(other.name(), &other), pinned("v1"), pinned(&other.git(&["rev-parse", "HEAD"]))];
    let allowing = json!({
        "repositories": [{ "repositories": [repos[0].name()], "may_read": [other.name()] }],
        "ceiling": { "harnesses": [other.name()] },
    });
    for (settings, exit) in [(json!({}), 1), (allowing, 0)] {
        let host =
            site().env("GANTRY_TOKEN", "a-made-up-admin-token").config(json!({ "coordinator": settings }));
        let up = host.start(&["up", "--listen", "127.0.0.1:0"]).await;
        for (number, repo) in repos.iter().enumerate() {
            host.run(repo, &[]).await.exits(0);
            let create =
                ["tokens", "create", &format!("ci-{number}"), "--role", "submit", "--repo", repo.name()];
            let token = host.gantry(&create).await.exits(0).stdout;
            let limited = site().env("GANTRY_URL", up.address().await).env("GANTRY_TOKEN", token.trim());
            let item = limited.run(repo, &[]).await.exits(exit).json();
            if exit == 1 {
                assert_has(lines_to_add(&item), other.name());
            }
        }
    }
}

#[tokio::test]
async fn a_commit_that_is_taken_off_the_target_during_a_turn_is_not_pushed_back() {
    let repo = repo(with(command("true"), json!({ "checks": { "passes": "true" } })), &[]);
    let clean = repo.git(&["rev-parse", "HEAD"]);
    repo.commit(&[("password", "hunter2\n")]);
    let (remote, mut stage) = (repo.bare_clone(), Stage::new(json!({})).await);
    let item = stage.submit(&remote).await;
    let turn = stage.worker.next_job().await;
    remote.git(&["update-ref", "refs/heads/main", &clean]);
    stage.worker.finish(&turn, &[("work", "done\n")]).await;
    let [before, after] = [stage.worker.work(&[]).await, stage.worker.work(&[]).await];
    assert_ne!(before.source.unwrap().tree, after.source.unwrap().tree);

    let item = stage.settled(&item, 0).await;
    assert_eq!(remote.git(&["rev-parse", &format!("{}^", text(&item["branch"]))]), clean);
    assert_eq!(remote.changes(text(&item["branch"])), ["A work"]);
}

#[tokio::test]
async fn a_change_that_took_a_file_from_such_a_commit_waits_for_approval() {
    let mut stage = Stage::new(json!({})).await;
    let repo = repo(command("true"), &[]);
    let clean = repo.git(&["rev-parse", "HEAD"]);
    repo.commit(&[("password", "hunter2\n")]);
    let remote = repo.bare_clone();
    let (item, turn) = (stage.submit(&remote).await, stage.worker.next_job().await);
    remote.git(&["update-ref", "refs/heads/main", &clean]);
    stage.worker.finish(&turn, &[("settings", "hunter2\n")]).await;
    assert_has(text(&stage.settled(&item, 1).await["reason"]), "force-pushed off main, from:\n- password");
    assert_eq!(remote.proposals(), [""; 0]);
    stage.site.items("approve", &item, &[]).await.exits(0);
    assert_eq!(remote.changes(text(&stage.settled(&item, 0).await["branch"])), ["A settings"]);
}

#[tokio::test]
async fn an_open_proposal_drops_such_a_commit_too_unless_people_have_pushed_to_it() {
    let source = repo(command("true"), &[]);
    source.commit(&[("password", "hunter2\n")]);
    let forge = TestForge::create(Kind::Gitea, source.path()).await;
    let (mut stage, mut items) = (Stage::on(&forge).await, Vec::new());
    for _ in 0..2 {
        let item = stage.submit_issue(&forge).await;
        stage.worker.work(&[("work", "done\n")]).await;
        items.push(stage.settled(&item, 0).await);
    }
    let theirs = forge.push(text(&items[1]["branch"]), "Polish", &[("polish", "by hand\n")]).await;
    forge.rewrite("main", "git reset -q --hard HEAD^").await;

    let moved = stage.once(&items[0], "a new commit", |it| it["commit"] != items[0]["commit"]).await;
    let clone = forge.checkout(text(&moved["branch"])).await;
    assert_eq!(["work", "password"].map(|file| clone.path().join(file).exists()), [true, false]);
    assert_eq!(moved["pull_request"], items[0]["pull_request"]);

    let shared = stage.once(&items[1], "a call for help", |it| it["state"] == "escalated").await;
    assert_has(&shared["reason"], "rebase it onto main");
    assert_eq!(forge.branches().await[text(&shared["branch"])], theirs);
}

#[tokio::test]
async fn a_stream_ends_with_its_token() {
    let redis = Redis::start().await;
    let host = site().env("GANTRY_REDIS_URL", redis.url()).env("GANTRY_TOKEN", "a-made-up-admin-token");
    let coordinator = host.start(&["coordinator", "--listen", "127.0.0.1:0"]).await;
    let repo = repo(command("true"), &[]);
    let item = host.run(&repo, &["--detach"]).await.exits(0).json();
    for how in ["revoked", "expired"] {
        let token = host.gantry(&["tokens", "create", how, "--role", "view"]).await.exits(0).stdout;
        let viewer = site().env("GANTRY_URL", coordinator.address().await).env("GANTRY_TOKEN", token.trim());
        let mut following = Process::spawn(viewer.command(&["items", "log", text(&item["id"]), "--follow"]));
        following.line_with("submitted to lane").await;
        match how {
            "revoked" => drop(host.gantry(&["tokens", "revoke", how]).await.exits(0)),
            _ => drop(redis.call(&[
                "pexpire",
                &format!("gantry:token:{}", redis.call(&["hget", "gantry:tokens", how])),
                "1",
            ])),
        }
        following.line_with("revoked, or has expired").await;
        assert_eq!(following.exit_code().await, Some(30));
    }
}
