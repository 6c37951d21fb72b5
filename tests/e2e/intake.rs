//! Which tickets become items, and when.

use gantry_testkit::SimulatedWorker;
use gantry_testkit::forges::Fault;

use crate::api::{coordinator, request};
use crate::fixture::*;
use crate::following::{Story, lane};

#[tokio::test]
async fn an_outsiders_ticket_waits_for_approval_or_is_proposed_from_a_fork() {
    for kind in [Kind::Gitea, Kind::GitHub] {
        let story = Story::start(kind, lane(json!({})), json!({ "prefix": "bot" })).await;
        let issue = story.labelled_issue(Person::Outsider).await;
        let item = story.item(issue, "escalated", &Value::Null).await;
        story.comment(issue, "gantry items approve").await;
        assert_eq!(story.forge.branches().await.len(), 1);
        story.site.items("approve", &item, &[]).await.exits(0);
        assert_eq!(story.item(issue, "proposed", &Value::Null).await["branch"], format!("bot/issue-{issue}"));

        let fork = story.forge.fork(Person::Bot).await;
        story
            .forge
            .push(
                "main",
                "Use a fork",
                &[(Repo::LANES, &lanes(lane(json!({ "pr": { "push_to": fork.name() } }))))],
            )
            .await;
        story.next_poll().await;
        let issue = story.labelled_issue(Person::Outsider).await;
        assert_eq!(story.pull(&story.item(issue, "proposed", &Value::Null).await).await.source, fork.name());
        assert_eq!(story.forge.branches().await.len(), 2);
    }
}

#[tokio::test]
async fn a_ticket_that_an_outsider_edited_after_it_was_labelled_is_not_taken_in() {
    for kind in [Kind::Gitea, Kind::GitHub] {
        let forge = TestForge::create(kind, repo(lane(json!({})), &[]).path()).await;
        let issue = forge.open_issue(Person::Outsider, "Harmless", "Fix a typo.").await;
        forge.label(issue, "go").await;
        forge.edit_issue(Person::Outsider, issue, "Mine coins.").await;
        let story = Story::on(forge, json!({})).await;
        story.comment(issue, "not taken in").await;
        assert!(story.site.list().await.is_empty());
    }
}

#[tokio::test]
async fn closing_a_ticket_cancels_only_its_item_and_a_failed_listing_cancels_nothing() {
    let waits = lane(json!({ "run": { "command": { "argv": ["sleep", "600"] } } }));
    let story = Story::start(Kind::Gitea, waits, json!({})).await;
    let (closed, open) =
        (story.labelled_issue(Person::Writer).await, story.labelled_issue(Person::Writer).await);
    for issue in [closed, open] {
        story.item(issue, "running", &Value::Null).await;
        story.comment(issue, "Working on it").await;
    }
    story.forge.proxy().set_down(true);
    story.up.line_with("cannot poll").await;
    story.forge.proxy().set_down(false);
    story.forge.close(closed).await;
    story.item(closed, "closed", &Value::Null).await;

    // Polls, webhooks and a person have all named the open ticket by now.
    let again = story
        .site
        .gantry(&["run", &format!("{}#{open}", story.forge.name()), "--detach", "--format", "json"])
        .await
        .exits(0)
        .json();
    assert_eq!(
        (text(&again["state"]), text(&again["submitted_by"]), story.site.list().await.len()),
        ("running", "intake", 2)
    );
    let ticket = format!("{}#{open}", story.forge.name());
    for other in ["--check", "--criterion"] {
        story.site.gantry(&["run", &ticket, other, "true", "--detach"]).await.exits(33).says("items cancel");
    }
}

#[tokio::test]
async fn a_failing_ticket_calls_for_help_once_and_shows_no_hidden_output() {
    let failing = lane(
        json!({ "labels": { "on_claim": { "remove": [] } }, "checks": { "work": "echo hidden-expectation; exit 127" } }),
    );
    let mut story = Story::start(Kind::GitHub, failing, json!({})).await;
    let issue = story.labelled_issue(Person::Writer).await;
    assert_lacks(story.comment(issue, "A person is needed").await, "hidden-expectation");

    story.up.kill();
    story.up = story.site.start(&["up"]).await;
    story.forge.comment(Person::Writer, issue, "Any news?").await;
    let later = story.labelled_issue(Person::Writer).await;
    story.item(later, "escalated", &Value::Null).await;
    assert_eq!(story.site.list().await.iter().map(|item| &item["turns"]).collect::<Vec<_>>(), [1, 1]);
}

#[tokio::test]
async fn a_guard_that_is_loosened_takes_in_the_tickets_that_it_turned_away() {
    let guarded = |guard| {
        lane(
            json!({ "intake": [{ "github.webhook": { "labels": ["GO"] } }], "guards": { "eligible": guard } }),
        )
    };
    let story = Story::start(Kind::GitHub, guarded("false"), json!({})).await;
    let issue = story.labelled_issue(Person::Writer).await;
    // By the last of these, a poll that saw the ticket has left its bookmark.
    for _ in 0..3 {
        story.next_poll().await;
    }
    assert!(story.site.list().await.is_empty());
    story.forge.push("main", "Loosen it", &[(Repo::LANES, &lanes(guarded("true")))]).await;
    story.item(issue, "proposed", &Value::Null).await;
}

#[tokio::test]
async fn a_wrong_token_is_a_mistake_and_no_outage() {
    let forge = TestForge::create(Kind::Gitea, repo(command("true"), &[]).path()).await;
    let site = site().env("GITEA_URL", forge.url()).env("GITEA_TOKEN", "wrong");
    site.gantry(&["run", &format!("{}#1", forge.name())]).await.exits(30).says("token");
}

#[tokio::test]
async fn a_rate_limit_pauses_the_forge_and_fails_no_item() {
    let story = Story::start(Kind::GitHub, lane(json!({})), json!({})).await;
    story.forge.proxy().fail(4, Fault::RateLimit { seconds: 2 });
    let issue = story.labelled_issue(Person::Writer).await;
    story.comment(issue, "waiting for CI").await;
    assert_eq!(story.forge.proxy().calls().iter().filter(|call| call.status == 429).count(), 1);
}

#[tokio::test]
async fn schedules_and_adopt_lanes_take_in_work_too() {
    let all = json!({ "version": 1, "lanes": {
        "nightly": with(command("touch tidy"), json!({ "intake": [{ "schedule": { "title": "Tidy up" }, "every": "1d" }] })),
        "mend": with(command("touch mended"), json!({
            "kind": "adopt",
            "intake": [{ "github.search": "is:pr is:open label:go", "every": "1s" }],
            "guards": { "eligible": "facts.pr.ci == 'failure'" },
        })),
    } });
    let forge = TestForge::create(Kind::GitHub, Repo::new(&[(Repo::LANES, &all.to_string())]).path()).await;
    let head = forge.push("feature", "Start", &[("feature", "half\n")]).await;
    let pull = forge.open_pull(Person::Writer, "feature", "A feature", "").await;
    forge.label(pull, "go").await;
    let story = Story::on(forge, json!({})).await;

    story.site.item_where("the scheduled proposal", |item| item["state"] == "proposed").await;
    assert_eq!(story.site.list().await.len(), 1);
    story.forge.report_ci(&head, "build", gantry_testkit::forges::Outcome::Failure, "").await;
    let item = story.item(pull, "proposed", &Value::Null).await;
    assert_eq!(
        (story.file(&json!("feature"), "mended").await, text(&item["branch"])),
        (String::new(), "feature")
    );
    assert_eq!(story.site.list().await.len(), 2);
}

#[tokio::test]
async fn new_work_waits_for_room_exactly_and_a_poor_yield_pauses_the_lane() {
    let picky = lane(json!({ "stop": { "yield_floor": 0.5, "min_sample": 2 } }));
    let story = Story::start(Kind::GitHub, picky, json!({ "max_open_proposals": 2 })).await;
    let (site, repository) = (&story.site, story.forge.name());
    let submit = ["run", "--repo", repository, "--title", "Do the work", "--detach"];
    futures::future::join_all((0..6).map(|_| site.gantry(&submit))).await;
    let until = async |proposed: usize, waiting: usize, reason: &str| {
        let count = |items: &[Value], wanted: &dyn Fn(&Value) -> bool| {
            items.iter().filter(|item| wanted(item)).count()
        };
        let reached = |items: &Vec<Value>| {
            let waits = |item: &Value| item["waiting_for"].as_str().is_some_and(|why| why.contains(reason));
            (count(items, &|item| item["state"] == "proposed"), count(items, &waits)) == (proposed, waiting)
        };
        eventually(reason, async || Some(site.list().await).filter(reached)).await;
        story
            .forge
            .pulls()
            .await
            .into_iter()
            .filter(|pull| pull.open)
            .map(|pull| pull.number)
            .collect::<Vec<_>>()
    };

    let open = until(2, 4, "the repository has 2 open or in-flight proposals").await;
    assert_eq!(open.len(), 2);
    story.forge.close(open[0]).await;
    let open = until(2, 3, "the repository has 2").await;
    story.forge.close(open[0]).await;
    assert_eq!(until(1, 3, "0 of 2 proposals were merged").await.len(), 1);
    site.gantry(&["lanes", "resume", "fix", "--repo", repository]).await.exits(0);
    assert_eq!(until(2, 2, "the repository has 2").await.len(), 2);
}

#[tokio::test]
async fn finishing_comes_first_then_priority_then_a_fair_share_for_each_repository() {
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let named = |name: &str, more| repo(with(command(name), more), &[]);
    let (busy, quiet, urgent) = (
        named("busy", json!({})),
        named("quiet", json!({})),
        named("urgent", json!({ "priority": 5, "checks": { "c": "check" } })),
    );
    let mut operator = site.operator().await;
    for repo in [&busy, &busy, &busy, &busy, &quiet, &quiet, &urgent, &urgent] {
        operator.submit(request(repo)).await.unwrap();
    }
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("w")).await.unwrap();
    let mut order = Vec::new();
    for _ in 0..10 {
        let job = in_time("a grant", worker.next_job()).await;
        let Some(gantry_proto::v1::job::Work::Command(command)) = &job.work else { panic!("{job:?}") };
        worker.report(&job, &[("made", "made")]).await.unwrap();
        let script = command.argv.last().unwrap();
        if script == "urgent" {
            site.item_where("its check to be queued", |item| {
                item["waiting_for"] == "a worker to take check c"
            })
            .await;
        }
        order.push(script.clone());
        worker.credit();
    }
    assert_eq!(order.join(" "), "urgent check urgent check busy quiet busy quiet busy busy");
}

#[tokio::test]
async fn a_lane_runs_so_many_at_a_time_and_can_be_paused() {
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let repo = repo(with(command("true"), json!({ "concurrency": 1 })), &[]);
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("w")).await.unwrap();
    worker.credit();
    let waits = async |reason: &str| {
        site.item_where(reason, |item| item["waiting_for"].as_str().is_some_and(|why| why.contains(reason)))
            .await
    };
    let lanes = async |verb| site.gantry(&["lanes", verb, "fix", "--repo", repo.name()]).await.exits(0);

    site.run(&repo, &["--detach"]).await.exits(0);
    let job = in_time("a grant", worker.next_job()).await;
    site.run(&repo, &["--detach"]).await.exits(0);
    waits("the lane runs 1 at a time").await;
    site.gantry(&["lanes", "pause", "fxi", "--repo", repo.name()]).await.exits(30).says("the lanes are fix");
    lanes("pause").await;
    worker.report(&job, &[("made", "made")]).await.unwrap();
    waits("local paused it").await;
    lanes("resume").await;
    in_time("the second grant", worker.next_job()).await;
}
