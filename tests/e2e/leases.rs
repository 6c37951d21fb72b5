//! No single failure loses acknowledged work or publishes anything twice.

use futures::future::select_all;
use gantry_proto::v1::{self, coordinator_message::Message};
use gantry_testkit::SimulatedWorker;
use tonic::Code;

use crate::api::{coordinator, request};
use crate::fixture::*;

/// A coordinator, a worker and Redis as three processes, in the middle of a real Claude Code turn on a Gitea issue.
struct MidTurn {
    worker: Process,
    coordinator: Process,
    site: Site,
    redis: Redis,
    model: Model,
    forge: TestForge,
    item: Value,
}

async fn mid_turn() -> MidTurn {
    let model = hanging_model("echo made >> made").await;
    let forge = TestForge::create(
        Kind::Gitea,
        repo(with(claude(), json!({ "checks": { "made": "test -f made" } })), &[]).path(),
    )
    .await;
    let number = forge.open_issue(Person::Writer, "Make it", "").await;
    let redis = Redis::start().await;
    let site = site().model(&model).config(enrolled(&forge, json!({ "redis": { "url": redis.url() } })));
    let (coordinator, worker) = (site.start(&["coordinator"]).await, site.start(&["worker"]).await);
    let item = site
        .gantry(&["run", &format!("{}#{number}", forge.name()), "--detach", "--format", "json"])
        .await
        .exits(0)
        .json();
    model.wait_for(|_| true).await;
    MidTurn { worker, coordinator, site, redis, model, forge, item }
}

/// Moves them, since a git that outlived its coordinator may be writing there and would fail a removal.
fn lose_mirrors(site: &Site) {
    std::fs::rename(site.home().join("coordinator/mirrors"), site.home().with_file_name("lost")).unwrap();
}

impl MidTurn {
    async fn ends_with_one_proposal_after(self, turn_starts: usize) {
        self.model.release();
        let item = self.site.items("wait", &self.item, &[]).await.exits(0).json();
        assert_eq!(self.site.log(&item, "turn_start").await.len(), turn_starts);
        assert_eq!(
            self.model.requests().iter().filter(|request| request.tool_results.is_empty()).count(),
            turn_starts
        );
        assert_eq!(item["turns"], 1);
        assert_eq!(
            self.forge.branches().await.into_keys().collect::<Vec<_>>(),
            [text(&item["branch"]), "main"]
        );
        assert_eq!(
            self.forge.pulls().await.iter().map(|pull| &*pull.head).collect::<Vec<_>>(),
            [text(&item["commit"])]
        );
    }
}

#[tokio::test]
async fn a_killed_worker_costs_one_turn() {
    let mut scene = mid_turn().await;
    scene.worker.kill();
    scene.worker = scene.site.start(&["worker"]).await;
    eventually("the turn to start again", async || (scene.model.requests().len() == 2).then_some(())).await;
    scene.ends_with_one_proposal_after(2).await;
}

#[tokio::test]
async fn a_killed_coordinator_costs_nothing_not_even_with_its_caches_gone() {
    let mut scene = mid_turn().await;
    scene.coordinator.kill();
    lose_mirrors(&scene.site);
    scene.coordinator = scene.site.start(&["coordinator"]).await;
    scene.ends_with_one_proposal_after(1).await;
}

#[tokio::test]
async fn a_killed_redis_costs_nothing() {
    let mut scene = mid_turn().await;
    scene.redis.restart().await;
    eventually("the coordinator to reconnect", async || {
        (scene.site.items("show", &scene.item, &[]).await.code == 0).then_some(())
    })
    .await;
    scene.ends_with_one_proposal_after(1).await;
}

#[tokio::test]
async fn a_forge_that_is_down_after_the_turn_delays_publishing_and_no_more() {
    let mut scene = mid_turn().await;
    scene.forge.proxy().set_down(true);
    scene.model.release();
    scene
        .site
        .item_where("publishing to be put off", |item| text(&item["waiting_for"]).contains("another try"))
        .await;
    // The candidate must come back from the blob store.
    scene.coordinator.kill();
    lose_mirrors(&scene.site);
    scene.forge.proxy().set_down(false);
    scene.coordinator = scene.site.start(&["coordinator"]).await;
    scene.ends_with_one_proposal_after(1).await;
}

#[tokio::test]
async fn of_twenty_workers_one_holds_a_job_and_its_late_result_is_refused() {
    let (site, _coordinator, _redis) = coordinator(json!({ "lease": "2s" })).await;
    let repo = repo(command("true"), &[]);
    let mut workers = Vec::new();
    for number in 0..20 {
        workers.push(
            SimulatedWorker::join(&site.target(), SimulatedWorker::hello(&format!("w{number}")))
                .await
                .unwrap(),
        );
    }
    let item = site.run(&repo, &["--detach"]).await.exits(0).json();
    let mut next_holder = async || {
        let (job, holder, _) =
            in_time("a grant", select_all(workers.iter_mut().map(|worker| Box::pin(worker.next_job()))))
                .await;
        (workers.remove(holder), job)
    };
    let ((mut first, expired), (mut second, current)) = (next_holder().await, next_holder().await);
    let renewing = second.keep_renewing(&current);

    assert_eq!(first.report(&expired, &[("late", "late")]).await.unwrap_err().code(), Code::Aborted);
    let forged = v1::Job {
        lease: Some(v1::Lease { token: expired.lease.unwrap().token, ..current.lease.clone().unwrap() }),
        ..current.clone()
    };
    assert_eq!(first.report(&forged, &[("forged", "forged")]).await.unwrap_err().code(), Code::Aborted);
    second.report(&current, &[("timely", "timely")]).await.unwrap();
    drop(renewing);
    assert_eq!(second.report(&current, &[("again", "again")]).await.unwrap_err().code(), Code::Aborted);

    let item = site.items("wait", &item, &[]).await.exits(0).json();
    assert_eq!(repo.changes(text(&item["commit"])), ["A timely"]);
    assert_eq!((repo.proposals().len(), site.log(&item, "turn_start").await.len()), (1, 2));
}

#[tokio::test]
async fn a_job_whose_lease_vanishes_is_killed_and_queued_again() {
    let (site, _coordinator, redis) = coordinator(json!({})).await;
    let repo = repo(command("true"), &[]);
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("w")).await.unwrap();
    site.operator().await.submit(request(&repo)).await.unwrap();
    let job = in_time("a grant", worker.next_job()).await;

    assert_eq!(redis.call(&["del", &format!("gantry:job:{}", job.lease.as_ref().unwrap().job)]), "1");
    worker.renew(&job);
    assert_eq!(in_time("the kill", worker.next()).await, Message::Kill(job.lease.clone().unwrap()));
    worker.credit();
    // Sooner than the periodic audit would find it.
    let again = tokio::time::timeout(std::time::Duration::from_secs(100), worker.next_job()).await;
    assert_ne!(again.expect("a second grant").lease, job.lease);
}

#[tokio::test]
async fn a_job_that_is_always_lost_ends_in_quarantine_until_a_person_retries() {
    let (site, _coordinator, _redis) = coordinator(json!({})).await;
    let repo = repo(command("true"), &[]);
    let item = site.run(&repo, &["--detach"]).await.exits(0).json();
    let restart =
        async || SimulatedWorker::join(&site.target(), SimulatedWorker::hello("crashes")).await.unwrap();
    for _ in 0..3 {
        in_time("a grant", restart().await.next_job()).await;
    }
    let mut worker = restart().await;
    assert_eq!(site.items("wait", &item, &[]).await.exits(1).json()["state"], "quarantined");

    site.items("retry", &item, &[]).await.exits(0);
    let job = in_time("a grant", worker.next_job()).await;
    worker.report(&job, &[("made", "made")]).await.unwrap();
    site.items("wait", &item, &[]).await.exits(0);
}

#[tokio::test]
async fn a_redis_that_evicts_or_holds_a_newer_format_is_refused() {
    for (setting, cause) in [
        (["config", "set", "maxmemory-policy", "allkeys-lru"], "noeviction"),
        (["set", "gantry:format", "99", "get"], "upgrade Gantry"),
    ] {
        let redis = Redis::start().await;
        redis.call(&setting);
        site().gantry(&["coordinator", "--redis", &redis.url()]).await.exits(30).says(cause);
    }
}

#[tokio::test]
async fn a_silent_connection_does_not_delay_shutdown() {
    let site = site();
    let mut up = site.start(&["up"]).await;
    let _silent = std::os::unix::net::UnixStream::connect(site.home().join("gantry.sock")).unwrap();
    up.signal(rustix::process::Signal::TERM);
    assert_eq!(up.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_finished_item_is_forgotten_after_its_retention() {
    let (site, _coordinator, redis) = coordinator(json!({})).await;
    let repo = repo(with(command("true"), json!({ "retention": "1s" })), &[]);
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("w")).await.unwrap();
    let item = site.run(&repo, &["--detach"]).await.exits(0).json();
    let job = in_time("a grant", worker.next_job()).await;
    worker.report(&job, &[("made", "made")]).await.unwrap();

    eventually("the item to expire", async || site.list().await.is_empty().then_some(())).await;
    assert_eq!(repo.proposals().len(), 1);
    assert_lacks(redis.call(&["keys", "*"]), text(&item["id"]));
    assert_eq!(repo.shell(&format!("find {}/coordinator/blobs -type f", site.home().display())), "");
}

#[tokio::test]
async fn a_diff_outlives_its_branch_and_the_coordinator_that_pushed_it() {
    let (site, repo) = (site(), repo(command("echo made > file"), &[]));
    let item = site.run(&repo, &[]).await.exits(0).json();
    repo.git(&["branch", "--delete", "--force", text(&item["branch"])]);
    repo.shell("git reflog expire --expire=now --all; git gc --quiet --prune=now");
    site.gantry(&["items", "diff", text(&item["id"])]).await.exits(0).says("+made");
}
