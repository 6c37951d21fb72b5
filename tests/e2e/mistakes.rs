//! When something is missing, the message names the cause and the fix, and nothing is left behind.

use crate::fixture::*;

#[tokio::test]
async fn each_missing_thing_is_named_with_its_fix() {
    let (plain, needs_key) = (repo(command("true"), &[]), repo(claude(), &[]));
    let (no_lanes, empty) = (Repo::new(&[]), site());
    let no_programs = empty.home().display().to_string();
    let no_docker = format!("unix://{no_programs}/docker.sock");
    let no_redis = format!("coordinator: {{ redis: {{ url: 'unix://{no_programs}/redis.sock' }} }}");
    let no_coordinator = format!("unix://{no_programs}/gantry.sock");
    for (site, repository, lane, code, cause, fix) in [
        (site().env("DOCKER_HOST", no_docker), plain.name(), "fix", 20, "cannot reach Docker", "start it"),
        (
            site().env("PATH", &no_programs),
            plain.name(),
            "fix",
            20,
            "redis-server is not on PATH",
            "install it",
        ),
        (site().config(no_redis), plain.name(), "fix", 20, "cannot reach Redis", "redis.url"),
        (
            site().env("GANTRY_URL", no_coordinator),
            plain.name(),
            "fix",
            20,
            "cannot reach the coordinator",
            "GANTRY_URL",
        ),
        (site(), needs_key.name(), "fix", 30, "needs a model key", "ANTHROPIC_API_KEY"),
        (site(), &no_programs, "fix", 30, "not a git repository", "top folder, or its URL"),
        (site(), "acme/shop", "fix", 30, "`acme/shop` is not known", "coordinator.forges"),
        (
            site(),
            "https://user:secret@git.invalid/shop",
            "fix",
            30,
            "holds a credential",
            "credential helper",
        ),
        (site(), plain.name(), "fixx", 30, "no lane `fixx`", "the lanes are fix"),
        (site(), no_lanes.name(), "fix", 30, "no lanes file", "gantry init"),
        (site().config("coordinator: { lisen: 1 }"), plain.name(), "fix", 30, "lisen", "listen"),
    ] {
        site.gantry(&["run", "--repo", repository, "--lane", lane, "--title", "Anything"])
            .await
            .exits(code)
            .says(cause)
            .says(fix);
        assert!(site.containers().is_empty());
        if code == 30 && cause != "lisen" {
            assert!(site.list().await.is_empty());
        }
    }
    assert!(plain.proposals().is_empty());
}

#[tokio::test]
async fn a_missing_image_is_an_operator_error() {
    // The registry in the image's name is a server of this test's own, which has no images.
    let registry = Model::start(|_| Reply::text("")).await;
    let image = format!("{}/absent:1", registry.url().trim_start_matches("http://"));
    let site = site();
    let item = site
        .run(&repo(with(command("true"), json!({ "run": { "image": image } })), &[]), &[])
        .await
        .exits(1)
        .json();
    assert_eq!(item["outcome"], "operator_error", "{item}");
    assert_has(&item["reason"], &format!("docker pull {image}"));
    assert!(site.containers().is_empty());
}

#[tokio::test]
async fn usage_mistakes_exit_2() {
    let site = site();
    site.gantry(&["run"]).await.exits(2);
    site.gantry(&["run", "acme/shop"]).await.exits(2).says("OWNER/REPO#NUMBER");
    site.gantry(&["items", "ls", "--state", "finished"]).await.exits(2).says("in_review");
    site.gantry(&["items", "show", "nonsense"]).await.exits(30).says("gantry items ls");
    site.gantry(&["run", "--title", "T", "--repo", "acme/shop", "--detach"])
        .await
        .exits(20)
        .says("gantry up");
}

#[tokio::test]
async fn a_push_that_a_hook_rejects_keeps_the_work() {
    let repo = repo(command("echo made > made"), &[]);
    repo.write(".git/hooks/pre-receive", "#!/bin/sh\necho 'no pushes on Fridays'; exit 1\n");
    let site = site();
    let item = site.run(&repo, &[]).await.exits(1).json();
    assert_has(&item["reason"], "no pushes on Fridays");
    repo.shell("rm .git/hooks/pre-receive");
    let item = site.items("retry", &item, &[]).await.exits(0).json();
    assert_eq!((&item["turns"], repo.changes(text(&item["commit"]))), (&json!(1), vec!["A made".to_owned()]));
}

#[tokio::test]
async fn a_deep_state_folder_works() {
    let site = site();
    let deep = site.home().join("a-long-folder-name".repeat(8));
    site.env("GANTRY_HOME", deep.display()).run(&repo(command("touch made"), &[]), &[]).await.exits(0);
}

#[tokio::test]
async fn doctor_gives_the_fix_for_each_failure() {
    let repo = repo(claude(), &[]);
    let forge = TestForge::create(Kind::Gitea, repo.path()).await;
    let (site, _model) = site_with_model().await;
    let healthy = site.config(enrolled(&forge, json!({}))).gantry_in(repo.path(), &["doctor"]).await;
    healthy.exits(0).says("gantry/agent is present").says("could merge into main unreviewed");

    forge.proxy().set_down(true);
    repo.write(
        Repo::LANES,
        lanes(with(claude(), json!({}))).replace("}}}}", "}}},\"bad\":{\"run\":{\"agnt\":{}}}}"),
    );
    let mut config =
        enrolled(&forge, json!({ "redis": { "url": format!("unix://{}/absent", repo.name()) } }));
    config["worker"] = json!({ "agent_image": "gantry/absent" });
    let broken = crate::fixture::site().config(config).gantry_in(repo.path(), &["doctor"]).await.exits(1);
    ["redis.url", "gantry image", "ANTHROPIC_API_KEY", "check the name", "gantry lanes check"]
        .into_iter()
        .fold(broken, |output, fix| output.says(fix));
}

#[tokio::test]
async fn what_keeps_a_repository_from_being_worked_on_is_named_before_any_turn() {
    let (site, empty) = (site(), Repo::new(&[]));
    let _up = site.start(&["up"]).await;
    empty.git(&["update-ref", "-d", "refs/heads/main"]);
    site.run(&empty, &["--check", "true"]).await.exits(30).says("no commits");
    let by_url = async |repo: &Repo| {
        site.gantry(&[
            "run",
            "--repo",
            &format!("file://{}", repo.name()),
            "--title",
            "T",
            "--format",
            "json",
        ])
        .await
    };
    by_url(&empty).await.exits(30).says("push a first commit");

    let repo = repo(command("touch made"), &[("folder/file", "text\n")]);
    repo.git(&["branch", "gantry"]);
    for run in [site.run(&repo, &[]).await, by_url(&repo).await] {
        assert_eq!(run.exits(1).says("a branch named `gantry`").json()["turns"], 0);
    }
    repo.git(&["branch", "-D", "gantry"]);
    site.gantry(&["run", "--repo", &format!("{}/folder", repo.name()), "--title", "T"]).await.exits(0);

    repo.git(&["config", "receive.hideRefs", "refs/heads/gantry"]);
    site.run(&repo, &[]).await.exits(1).says("deny updating a hidden ref");
}

#[tokio::test]
async fn a_timeout_covers_the_submission() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (site, url) = (site(), format!("http://{}/a/b", silent.local_addr().unwrap()));
    let _up = site.start(&["up"]).await;
    site.gantry(&["run", "--repo", &url, "--title", "T", "--timeout", "1s"])
        .await
        .exits(31)
        .says("timed out before");
}

#[tokio::test]
async fn a_redis_that_is_full_is_named_with_the_fix() {
    let (site, _coordinator, redis) = crate::api::coordinator(json!({})).await;
    let repo = repo(command("true"), &[]);
    redis.call(&["config", "set", "maxmemory", "1"]);
    site.run(&repo, &[]).await.exits(20).says("its memory is full");
}
