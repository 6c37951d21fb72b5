//! One item's, repository's, remote's or record's trouble delays only itself.

use gantry_testkit::SimulatedWorker;
use gantry_testkit::forges::Outcome;

use crate::api::{coordinator, request};
use crate::fixture::*;
use crate::stage::Stage;

const WORK: &[(&str, &str)] = &[("work", "done\n")];

#[tokio::test]
async fn a_repository_that_cannot_be_checked_out_quarantines_no_worker() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let awkward = repo(command("touch made"), &[]);
    let entry = format!("100644,{},{}", awkward.git(&["rev-parse", "HEAD:README.md"]), "n".repeat(270));
    awkward.git(&["update-index", "--add", "--cacheinfo", &entry]);
    awkward.git(&["commit", "-qm", "Add a long name"]);
    for _ in 0..6 {
        assert_eq!(
            site.run(&awkward, &[]).await.exits(1).says("name too long").json()["outcome"],
            "operator_error"
        );
    }
    assert_eq!(site.gantry(&["workers", "ls", "--format", "json"]).await.json()[0]["state"], "ready");
}

#[tokio::test]
async fn a_source_that_is_missing_or_slow_holds_no_slot() {
    let pointer =
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n", "0".repeat(64));
    let lacking = repo(command("true"), &[(".gitattributes", "large filter=lfs\n"), ("large", &pointer)]);
    let forge = TestForge::create(Kind::Gitea, lacking.path()).await;
    let mut stage = Stage::on(&forge).await;
    for item in [stage.submit(&lacking).await, stage.submit_issue(&forge).await] {
        let item = stage.settled(&item, 1).await;
        assert_eq!(item["outcome"], "operator_error");
        assert_has(&item["reason"], "large from Git LFS");
    }

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let waiting =
        crate::leaks::with_submodule(&format!("http://{}/a/b", silent.local_addr().unwrap()), &lacking);
    let (slow, sound) = (stage.submit(&waiting).await, repo(command("true"), &[]));
    let item = stage.submit(&sound).await;
    stage.worker.work(WORK).await;
    stage.settled(&item, 0).await;
    stage.once(&slow, "the reason", |it| text(&it["waiting_for"]).contains("still being fetched")).await;
}

#[tokio::test]
async fn many_items_on_a_silent_remote_keep_no_other_from_its_tasks() {
    let forge = TestForge::create(Kind::GitHub, repo(command("true"), &[]).path()).await;
    let mut stage =
        Stage::new(enrolled(&forge, json!({ "poll_interval": "1h" }))["coordinator"].take()).await;
    let other = repo(command("true"), &[]);
    for name in [forge.name(), other.name()] {
        stage.site.gantry(&["lanes", "pause", "fix", "--repo", name]).await.exits(0);
    }
    let operator = stage.site.operator().await;
    let on_forge = gantry_proto::v1::SubmitRequest { repository: forge.name().into(), ..request(&other) };
    let submits =
        (0..270).map(async |_| operator.clone().submit(on_forge.clone()).await.map(|it| it.into_inner().id));
    let (ids, item) = (futures::future::try_join_all(submits).await.unwrap(), stage.submit(&other).await);

    // Each is made to read its policy, as it would once it had room.
    let _silence = forge.proxy().hold_git();
    stage.coordinator.kill();
    let script = "for _, id in ipairs(ARGV) do local key = 'gantry:item:' .. id
        local item = redis.call('hget', key, 'json'):gsub('\"paced\":%b{}', '\"resolving\":\"afresh\"')
        redis.call('hset', key, 'json', item); redis.call('zadd', 'gantry:timers', 0, id) end";
    stage.redis.call(&[vec!["eval", script, "0"], ids.iter().map(String::as_str).collect()].concat());
    stage.coordinator = stage.site.start(&["coordinator"]).await;
    stage.worker =
        SimulatedWorker::join(&stage.site.target(), SimulatedWorker::hello("played")).await.unwrap();

    stage.site.gantry(&["lanes", "resume", "fix", "--repo", other.name()]).await.exits(0);
    stage.worker.work(WORK).await;
    stage.settled(&item, 0).await;
    assert_has(&stage.site.list().await[1]["waiting_for"], "read policy");
}

#[tokio::test]
async fn one_items_hung_checks_leave_slots_to_others() {
    let site = site().config(json!({ "worker": { "slots": 2 } }));
    let _up = site.start(&["up"]).await;
    let hanging = repo(
        with(
            command("touch made"),
            json!({ "checks": { "a": "sleep 3000", "b": "sleep 3000", "c": "sleep 3000" } }),
        ),
        &[],
    );
    site.run(&hanging, &["--detach"]).await.exits(0);
    site.item_where("both slots to be taken", |it| text(&it["waiting_for"]).matches(" on ").count() == 2)
        .await;
    site.run(&repo(with(command("touch made"), json!({ "checks": { "a": "true" } })), &[]), &[])
        .await
        .exits(0);
}

#[tokio::test]
async fn one_repositorys_hung_checks_leave_slots_to_other_repositories() {
    let site = site().config(json!({ "worker": { "slots": 2 } }));
    let _up = site.start(&["up"]).await;
    let hanging = repo(with(command("touch made"), json!({ "checks": { "a": "sleep 3000" } })), &[]);
    for _ in 0..2 {
        let item = site.run(&hanging, &["--detach"]).await.exits(0).json();
        let hangs = |it: &Value| it["id"] == item["id"] && text(&it["waiting_for"]).starts_with("check a on");
        site.item_where("a slot to be taken", hangs).await;
    }
    site.run(&repo(command("touch made"), &[]), &[]).await.exits(0);
}

#[tokio::test]
async fn an_unreadable_record_is_logged_and_stops_nothing_else() {
    let (site, coordinator, redis) = coordinator(json!({})).await;
    let repo = repo(command("true"), &[]);
    let spoiled = site.run(&repo, &["--detach"]).await.exits(0).json();
    let sound = site.run(&repo, &["--detach"]).await.exits(0).json();
    coordinator.kill();
    let (key, queue) = (format!("gantry:item:{}", text(&spoiled["id"])), r#"[{"provider":"of-the-future"}]"#);
    redis.call(&["hset", &key, "json", r#"{"phase":"of-the-future"}"#]);
    redis.call(&["sadd", "gantry:queue_names", queue]);
    redis.call(&["zadd", &format!("gantry:queue:{queue}"), "0", "a-job"]);
    redis.call(&["zadd", "gantry:queue:[]", "0", "no-job"]);
    redis.call(&["zadd", "gantry:paused_queues", "+inf", "{"]);
    redis.call(&["zadd", "gantry:seen", "+inf", "newer"]);
    redis.call(&["hset", "gantry:workers", "newer", "{"]);

    let coordinator = site.start(&["coordinator"]).await;
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("played")).await.unwrap();
    assert_eq!(site.list().await.len(), 1);
    worker.work(WORK).await;
    site.items("wait", &sound, &[]).await.exits(0);
    coordinator.line_with(&key).await;
    coordinator.line_with("gantry:queue:[{").await;
}

#[tokio::test]
async fn concurrency_binds_follow_up_turns() {
    let lane = with(
        scripted("true"),
        json!({ "concurrency": 1, "when": { "ci_failed": { "resume_with": "ci_output" } } }),
    );
    let forge = TestForge::create(Kind::GitHub, repo(lane, &[]).path()).await;
    let (mut stage, mut items) = (Stage::on(&forge).await, Vec::new());
    for _ in 0..2 {
        let item = stage.submit_issue(&forge).await;
        stage.worker.work(WORK).await;
        items.push(stage.settled(&item, 0).await);
    }
    stage.worker.credit();
    for item in &items {
        forge.report_ci(text(&item["commit"]), "build", Outcome::Failure, "").await;
    }
    let first = stage.worker.next_job().await;
    stage
        .site
        .item_where("the other to wait", |it| it["waiting_for"] == "room: the lane runs 1 at a time")
        .await;
    stage.worker.finish(&first, &[("work", "mended\n")]).await;
    assert_ne!(stage.worker.next_job().await.lease.unwrap().job[..16], first.lease.unwrap().job[..16]);
}

#[tokio::test]
async fn a_worker_whose_caches_are_deleted_makes_them_again() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let lane = with(command("cp built made"), json!({ "run": { "setup": ["echo output > built"] } }));
    let repo = repo(lane, &[(".gitignore", "built\n")]);
    for gone in ["nothing", "sources/*", "environments/*", "sources environments scratch"] {
        repo.shell(&format!("cd {}/worker; rm -rf {gone} || rm -rf {gone}", site.home().display()));
        site.run(&repo, &[]).await.exits(0);
    }
}
