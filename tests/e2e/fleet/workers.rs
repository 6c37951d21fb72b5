//! Placement, draining and quarantine.

use gantry_proto::PROTOCOL;
use gantry_proto::v1::{self, coordinator_message::Message, job_result::End};
use gantry_testkit::{SimulatedWorker, output_of};
use rustix::process::Signal;
use tonic::Code;

use super::*;

async fn join(fleet: &Fleet, hello: v1::Hello) -> SimulatedWorker {
    SimulatedWorker::join(&fleet.site.target(), hello).await.unwrap()
}

#[tokio::test]
async fn labels_decide_placement_and_a_job_that_no_worker_fits_says_so() {
    let fleet = Fleet::start(json!({})).await;
    let labelled = |name: &str| v1::Hello { labels: vec![name.into()], ..SimulatedWorker::hello(name) };
    let needs_large = with(command("true"), json!({ "run": { "worker_labels": ["large"] } }));
    let (picky, plain) = (repo(needs_large, &[]), repo(command("true"), &[]));
    let mut small = join(&fleet, labelled("small")).await;
    let waiting = fleet.site.run(&picky, &["--detach"]).await.exits(0).json();
    assert_eq!(waiting["waiting_for"], "a worker with the label large; none fits");

    let later = fleet.site.run(&plain, &["--detach"]).await.exits(0).json();
    assert_has(in_time("a grant", small.next_job()).await.lease.unwrap().job, text(&later["id"]));
    let mut large = join(&fleet, labelled("large")).await;
    assert_has(in_time("a grant", large.next_job()).await.lease.unwrap().job, text(&waiting["id"]));
}

#[tokio::test]
async fn the_first_sigterm_lets_the_running_job_finish_and_report_and_takes_no_more() {
    let (fleet, model) = (Fleet::start(json!({})).await, hanging_model("touch made").await);
    let (machine, repo) = (fleet.client(ADMIN).model(&model), repo(claude(), &[]));
    let mut worker = machine.start(&["worker", "--slots", "2"]).await;
    let running = fleet.site.run(&repo, &["--detach"]).await.exits(0).json();
    in_time("the turn", model.wait_for(|_| true)).await;

    worker.signal(Signal::TERM);
    eventually("the drain", async || (fleet.workers().await[0]["state"] == "paused").then_some(())).await;
    let later = fleet.site.run(&repo, &["--detach"]).await.exits(0).json();
    model.release();
    assert_eq!(worker.exit_code().await, Some(0));
    let item = fleet.site.items("wait", &running, &[]).await.exits(0).json();
    assert_eq!(repo.changes(text(&item["commit"])), ["A made"]);
    assert!(fleet.site.log(&later, "turn_start").await.is_empty());
}

#[tokio::test]
async fn the_runtime_setting_reaches_docker_and_an_unknown_one_is_refused() {
    let with_runtime = |runtime: &str| site().config(json!({ "worker": { "runtime": runtime } }));
    with_runtime("absent").gantry(&["up"]).await.exits(30).says("Docker has no runtime `absent`");

    // The second name for runc is not Docker's default, so only the setting can have put it there.
    for runtime in ["runc", "io.containerd.runc.v2"] {
        let model = hanging_model("touch made").await;
        let (site, repo) = (with_runtime(runtime).model(&model), repo(claude(), &[]));
        let _up = site.start(&["up"]).await;
        let item = site.run(&repo, &["--detach"]).await.exits(0).json();
        in_time("the turn", model.wait_for(|_| true)).await;
        let mut inspect = std::process::Command::new("docker");
        let used = output_of(
            inspect.args(["inspect", "--format", "{{.HostConfig.Runtime}}"]).args(site.containers()),
        );
        assert!(used.split('\n').all(|used| used == runtime), "{used}");
        model.release();
        site.items("wait", &item, &[]).await.exits(0);
    }
}

#[tokio::test]
async fn a_join_token_with_no_address_says_what_is_missing() {
    let machine = site().env("GANTRY_JOIN_TOKEN", "made-up..join");
    machine.gantry(&["worker"]).await.exits(30).says("set GANTRY_URL");
}

#[tokio::test]
async fn a_drained_worker_finishes_its_jobs_and_gets_no_more_until_it_is_resumed() {
    let fleet = Fleet::start(json!({})).await;
    let worker = fleet.site.start(&["worker", "--slots", "2", "--label", "large"]).await;
    let (slow, quick) = (repo(command("sleep 2; touch made"), &[]), repo(command("touch made"), &[]));
    let running = fleet.site.run(&slow, &["--detach"]).await.exits(0).json();
    eventually("the turn", async || fleet.site.log(&running, "turn_start").await.pop()).await;
    fleet.site.run(&quick, &[]).await.exits(0);
    let listed = &fleet.workers().await[0];
    assert_eq!((&listed["state"], &listed["slots"]), (&json!("ready"), &json!(2)));
    assert_has(&listed["offers"], "large");

    fleet.admin(&["workers", "drain", text(&listed["name"])]).await;
    let waiting = fleet.site.run(&quick, &["--detach"]).await.exits(0).json();
    fleet.site.items("wait", &running, &[]).await.exits(0);
    assert_eq!(fleet.site.log(&running, "turn_start").await.len(), 1);
    drop(worker);
    let _worker = fleet.site.start(&["worker"]).await;
    assert_has(&fleet.site.items("show", &waiting, &[]).await.json()["waiting_for"], "local drained it");
    assert_has(fleet.admin(&["workers", "ls"]).await, "drained");

    fleet.admin(&["workers", "resume", text(&listed["name"])]).await;
    fleet.site.items("wait", &waiting, &[]).await.exits(0);
    fleet.site.gantry(&["workers", "drain", "nobody"]).await.exits(30).says("gantry workers ls");
}

#[tokio::test]
async fn a_worker_that_keeps_failing_is_quarantined_for_a_while() {
    let fleet = Fleet::start(json!({})).await;
    let repo = repo(with(command("true"), json!({ "attempts": 1 })), &[]);
    let hello = || SimulatedWorker::hello("w");
    let broken =
        End::Fault(v1::Fault { kind: v1::FaultKind::Worker.into(), detail: "Docker is down".into() });
    let mut worker = join(&fleet, hello()).await;
    // A success starts the count again, and a lost job counts as a fault does.
    for step in "fffSffLff".chars() {
        assert_eq!(fleet.workers().await[0]["state"], "ready");
        let item = fleet.site.run(&repo, &["--detach"]).await.exits(0).json();
        let job = in_time("a grant", worker.next_job()).await;
        match step {
            'L' => {
                worker = SimulatedWorker::join_without_credit(&fleet.site.target(), hello()).await.unwrap()
            }
            'S' => worker.report(&job, &[("made", "made")]).await.unwrap(),
            _ => worker.end(&job, broken.clone(), &[]).await.unwrap(),
        }
        fleet.site.items("wait", &item, &[]).await;
        worker.credit();
    }
    assert_eq!(fleet.workers().await[0]["state"], "quarantined");
    let mut worker = join(&fleet, hello()).await;
    assert_has(&fleet.site.run(&repo, &["--detach"]).await.json()["waiting_for"], "Docker is down");

    fleet.redis.call(&["hset", "gantry:worker_blocks", "w", r#"{"why":"its time is up","ends":1}"#]);
    worker.renew(&v1::Job::default());
    assert_eq!(
        in_time("the session's end", worker.try_next_job()).await.unwrap_err().code(),
        Code::Unavailable
    );
    in_time("a grant", join(&fleet, hello()).await.next_job()).await;
}

#[tokio::test]
async fn one_crash_is_one_failure_however_many_jobs_it_took() {
    let fleet = Fleet::start(json!({})).await;
    let repo = repo(command("true"), &[]);
    let mut worker = SimulatedWorker::join_without_credit(&fleet.site.target(), SimulatedWorker::hello("w"))
        .await
        .unwrap();
    let mut items = Vec::new();
    for _ in 0..8 {
        items.push(fleet.site.run(&repo, &["--detach"]).await.exits(0).json());
        worker.credit();
        in_time("a grant", worker.next_job()).await;
    }
    let _worker = join(&fleet, SimulatedWorker::hello("w")).await;
    for item in &items {
        eventually("the loss", async || fleet.site.log(item, "job_lost").await.pop()).await;
    }
    assert_eq!(fleet.workers().await[0]["state"], "ready");
}

#[tokio::test]
async fn a_worker_that_is_long_gone_is_forgotten() {
    let fleet = Fleet::start(json!({})).await;
    join(&fleet, SimulatedWorker::hello("departed")).await;
    fleet.admin(&["workers", "drain", "departed"]).await;
    fleet.redis.call(&["zadd", "gantry:seen", "1", "departed"]);
    assert_eq!(fleet.workers().await[0]["state"], "gone");
    join(&fleet, SimulatedWorker::hello("new")).await;
    for key in ["gantry:workers", "gantry:sessions", "gantry:worker_blocks"] {
        assert_lacks(fleet.redis.call(&["hkeys", key]), "departed");
    }
    assert_eq!(fleet.redis.call(&["zrange", "gantry:seen", "0", "-1"]), "new");
}

#[tokio::test]
async fn the_newest_protocol_that_both_speak_is_used() {
    let fleet = Fleet::start(json!({})).await;
    let (oldest, newest) = PROTOCOL.into_inner();
    let speaking =
        |min_protocol, max_protocol| v1::Hello { min_protocol, max_protocol, ..SimulatedWorker::hello("w") };
    let welcome = join(&fleet, speaking(oldest, newest + 3)).await.next().await;
    assert!(matches!(welcome, Message::Welcome(welcome) if welcome.protocol == newest));
    for hello in [speaking(newest + 1, newest + 3), speaking(0, oldest - 1)] {
        let refusal = SimulatedWorker::join(&fleet.site.target(), hello).await.err().unwrap();
        assert_eq!(refusal.code(), Code::FailedPrecondition);
        assert_has(refusal.message(), "upgrade the older");
    }
}
