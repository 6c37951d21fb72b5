//! The merge train.

use gantry_testkit::forges::Outcome;

use crate::fixture::*;
use crate::following::Story;

/// Each ticket's title names the file to add. The check fails once both `src/3` and `src/6` are there.
fn lane(more: Value) -> Value {
    let agent = "path=$(sed -n 's/^> Add //p' /gantry/run/task.md); mkdir -p ${path%/*}
                 if told 'together with newer'; then rm $path; touch $path.renamed; else touch $path; fi";
    let lane = json!({ "checks": { "apart": "! ls src/3 src/6" }, "landing": { "code": ["src/**"] }, "pr": { "review_paths": ["src/held"] } });
    with(with(scripted(agent), lane), more)
}

impl Story {
    async fn green(&self, path: &str) -> Value {
        let run = ["run", "--repo", self.forge.name(), "--title", &format!("Add {path}"), "--format", "json"];
        let item = self.site.gantry(&run).await.exits(0).json();
        self.ci(&item, Outcome::Success).await;
        self.site.items("wait", &item, &["--until", "green"]).await.exits(0).json()
    }

    async fn plan(&self) -> Value {
        self.site.gantry(&["land", "plan", self.forge.name(), "--format", "json"]).await.exits(0).json()
    }

    async fn approve(&self, plan: &Value) -> Value {
        self.site
            .gantry(&["land", "approve", text(&plan["id"]), "--detach", "--format", "json"])
            .await
            .exits(0)
            .json()
    }

    async fn on_main(&self) -> Vec<String> {
        let clone = self.forge.checkout("main").await;
        let files = std::fs::read_dir(clone.path().join("src")).into_iter().flatten();
        let mut names: Vec<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

#[tokio::test]
async fn of_eight_where_two_clash_seven_land_once_each_although_the_coordinator_is_killed() {
    let mut story = Story::start(Kind::Gitea, lane(json!({})), json!({})).await;
    let mut items = Vec::new();
    for number in 1..=8 {
        items.push(story.green(&format!("src/{number}")).await);
    }
    let train = story.approve(&story.plan().await).await;
    eventually("the first merge", async || story.forge.pulls().await.into_iter().find(|pull| pull.merged))
        .await;
    story.up.kill();
    story.up = story.site.start(&["up"]).await;

    let train = story.site.items("wait", &train, &[]).await.exits(0).json();
    assert_has(&train["reason"], "7 of 8 landed");
    assert_eq!(story.on_main().await, ["1", "2", "3", "4", "5", "7", "8"]);
    assert_eq!(story.site.log(&train, "approved").await[0]["data"]["by"], "local");
    let clone = story.forge.checkout("main").await;
    let merges = std::process::Command::new("git")
        .args(["rev-list", "--count", "--merges", "HEAD"])
        .current_dir(clone.path())
        .output();
    assert_eq!(merges.unwrap().stdout, b"7\n");

    let culprit = &items[5];
    story
        .site
        .item_where("the culprit's next proposal", |item| {
            item["id"] == culprit["id"] && item["commit"] != culprit["commit"]
        })
        .await;
    assert_eq!(story.file(&culprit["branch"], "src/6.renamed").await, "");
}

#[tokio::test]
async fn a_green_batch_of_eight_costs_one_run_and_infrastructure_lands_alone() {
    let story = Story::start(Kind::GitHub, lane(json!({})), json!({})).await;
    for path in ["src/a", "src/b", "deploy/x", "src/c", "src/d", "src/e", "src/f", "src/g", "src/h"] {
        story.green(path).await;
    }
    assert!(story.forge.pulls().await.iter().all(|pull| !pull.merged));
    let plan = story.plan().await;
    assert_has(&plan["left_out"], "#3: it changes infrastructure");

    let train = story.approve(&plan).await;
    assert_eq!(story.approve(&plan).await["id"], train["id"]);
    story.site.items("wait", &train, &[]).await.exits(0).says("8 of 8 landed");
    assert_eq!((story.on_main().await.len(), story.site.log(&train, "sensor_run").await.len()), (8, 1));
    eventually("eight items to be done", async || {
        (story.site.list().await.iter().filter(|item| item["state"] == "done").count() == 9).then_some(())
    })
    .await;
    assert_eq!(story.plan().await["batch"][0]["pull_request"], 3);
}

#[tokio::test]
async fn a_moved_head_voids_its_approval_and_a_moved_base_is_checked_again() {
    let redis = Redis::start().await;
    let story = Story::start(Kind::GitHub, lane(json!({})), json!({ "redis": { "url": redis.url() } })).await;
    let moved = story.green("src/moved").await;
    story.green("src/3").await;
    let plan = story.plan().await;
    story.forge.push(text(&moved["branch"]), "Slip something in", &[("src/unread", "")]).await;

    // The check's job is held up until the base has moved under it.
    drop(story.up);
    let _coordinator = story.site.start(&["coordinator"]).await;
    let train = story
        .site
        .gantry(&["land", "approve", text(&plan["id"]), "--detach", "--format", "json"])
        .await
        .exits(0)
        .json();
    story
        .site
        .item_where("the train's check", |item| {
            item["id"] == train["id"] && text(&item["waiting_for"]).contains("a worker")
        })
        .await;
    story.forge.push("main", "Get there first", &[("src/6", "")]).await;
    let _worker = story.site.start(&["worker"]).await;

    let ended = story.site.items("wait", &train, &[]).await.exits(1);
    ended.says("its head has moved").says("the rest is checked again").says("0 of 2 landed");
    assert!(story.forge.pulls().await.iter().all(|pull| !pull.merged));
}

#[tokio::test]
async fn a_lane_may_land_on_green_once_a_person_marks_it_ready_but_never_a_held_change() {
    let story = Story::start(Kind::Gitea, lane(json!({ "landing": { "on_green": true } })), json!({})).await;
    let (held, _draft, ready) =
        (story.green("src/held").await, story.green("src/draft").await, story.green("src/ready").await);
    for item in [&held, &ready] {
        story.forge.mark_ready(story.pull(item).await.number).await;
    }
    story.site.items("wait", &ready, &["--until", "done"]).await.exits(0);
    assert_eq!((story.on_main().await, story.site.list().await.len()), (vec!["ready".to_owned()], 4));
}

#[tokio::test]
async fn a_cancelled_landing_on_green_is_not_tried_again() {
    let waits_for_ever = json!({ "apart": "test ! -e slow || sleep 600" });
    let lane = lane(json!({ "landing": { "on_green": true }, "checks": waits_for_ever }));
    let story = Story::start(Kind::GitHub, lane, json!({})).await;
    let item = story.green("src/ready").await;
    story.forge.push("main", "Slow it down", &[("slow", "")]).await;
    story.forge.mark_ready(story.pull(&item).await.number).await;
    let train = story.site.item_where("a train", |train| train["state"] == "running").await;
    story.site.items("cancel", &train, &[]).await.exits(0);

    // An item takes one look at a time, so by the third the first is over.
    let proxy = story.forge.proxy();
    let looks = || proxy.calls().iter().filter(|call| call.path.contains("/reviews")).count();
    for round in 0..3 {
        let before = looks();
        story.forge.push("main", "Move on", &[("later", &round.to_string())]).await;
        eventually("a look", async || (looks() > before).then_some(())).await;
    }
    assert_eq!(story.site.list().await.len(), 2);
}

#[tokio::test]
async fn landing_on_green_tries_again_once_the_default_branch_is_mended() {
    let lane = lane(json!({ "landing": { "on_green": true }, "checks": { "apart": "test ! -s broken" } }));
    let redis = Redis::start().await;
    let story = Story::start(Kind::GitHub, lane, json!({ "redis": { "url": redis.url() } })).await;
    let item = story.green("src/ready").await;
    story.forge.push("main", "Break it", &[("broken", "yes")]).await;
    story.forge.mark_ready(story.pull(&item).await.number).await;
    story.site.item_where("a failed train", |train| train["state"] == "closed").await;
    story.forge.push("main", "Mend it", &[("broken", "")]).await;
    story.site.items("wait", &item, &["--until", "done"]).await.exits(0);
    assert_history_replays(&redis).await;
}
