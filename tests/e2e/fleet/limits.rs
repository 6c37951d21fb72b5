//! What callers get past the stated limits.

use futures::future::join_all;
use gantry_proto::v1::{self, operator_client::OperatorClient, watch_response::Update};
use gantry_testkit::SimulatedWorker;
use gantry_testkit::forges::client;
use tonic::{Code, Status};

use super::*;
use crate::api::request;

#[track_caller]
fn assert_exhausted(status: Status, setting: &str) {
    assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
    assert_has(status.message(), setting);
}

#[tokio::test]
async fn a_full_queue_and_too_many_watchers_are_refused_until_there_is_room() {
    let fleet = Fleet::start(json!({ "limits": { "queue": 1, "watchers": 1 } })).await;
    let (repo, mut operator) = (repo(command("true"), &[]), fleet.site.operator().await);
    let id = operator.submit(request(&repo)).await.unwrap().into_inner().id;
    assert_exhausted(operator.submit(request(&repo)).await.unwrap_err(), "limits.queue");

    let watch = v1::WatchRequest { id: id.clone(), ..Default::default() };
    let first = operator.watch(watch.clone()).await.unwrap();
    assert_exhausted(operator.watch(watch.clone()).await.unwrap_err(), "limits.watchers");
    drop(first);
    eventually("room to watch", async || operator.watch(watch.clone()).await.ok()).await;
    operator.cancel(v1::ItemRequest { id }).await.unwrap();
    operator.submit(request(&repo)).await.unwrap();
}

#[tokio::test]
async fn a_token_that_calls_too_fast_is_refused_and_others_are_not() {
    let fleet = Fleet::start(json!({ "limits": { "calls_per_second": 2 } })).await;
    let operator = OperatorClient::new(fleet.target(ADMIN).connect().await.unwrap());
    let answers =
        join_all((0..50).map(async |_| operator.clone().list(v1::ListRequest::default()).await)).await;
    assert!(answers.iter().filter(|answer| answer.is_ok()).count() >= 2);
    assert_exhausted(answers.into_iter().find_map(Result::err).unwrap(), "limits.calls_per_second");
    assert!(fleet.site.list().await.is_empty());
}

#[tokio::test]
async fn the_boards_data_is_under_the_same_rate_and_its_files_are_not() {
    let redis = Redis::start().await;
    let config = json!({ "coordinator": { "listen": "127.0.0.1:0", "limits": { "calls_per_second": 2 } } });
    let site = site().env("GANTRY_REDIS_URL", redis.url()).env("GANTRY_TOKEN", ADMIN).config(config);
    let coordinator = site.start(&["coordinator"]).await;
    let (address, client) = (coordinator.address().await, client());
    let get =
        async |path: &str| client.get(format!("{address}{path}")).bearer_auth(ADMIN).send().await.unwrap();
    let answers = join_all((0..50).map(|_| get("/api/board"))).await;
    assert!(answers.iter().any(|answer| answer.status() == 200));
    let refused = answers.into_iter().find(|answer| answer.status() == 429).unwrap();
    assert_has(refused.text().await.unwrap(), "limits.calls_per_second");
    assert_eq!(get("/").await.status(), 200);
}

#[tokio::test]
async fn a_watcher_that_reads_nothing_holds_up_neither_the_item_nor_another_watcher() {
    let fleet = Fleet::start(json!({})).await;
    let (repo, mut operator) = (repo(command("true"), &[]), fleet.site.operator().await);
    let mut worker = SimulatedWorker::join(&fleet.site.target(), SimulatedWorker::hello("w")).await.unwrap();
    let id = operator.submit(request(&repo)).await.unwrap().into_inner().id;
    let watch = v1::WatchRequest { id, ..Default::default() };
    let job = in_time("a grant", worker.next_job()).await;
    let mut slow = fleet.site.operator().await.watch(watch.clone()).await.unwrap().into_inner();
    let mut keen = operator.watch(watch).await.unwrap().into_inner();
    let next = async |watcher: &mut tonic::Streaming<v1::WatchResponse>| {
        in_time("an update", watcher.message()).await.unwrap().and_then(|it| it.update)
    };
    while !matches!(next(&mut keen).await, Some(Update::Item(_))) {}

    // More than HTTP/2's windows and the buffers behind them hold.
    const LINES: usize = 8000;
    for _ in 0..LINES / 16 {
        (0..16).for_each(|_| worker.say(&job, &"x".repeat(500)));
        for _ in 0..16 {
            while !matches!(next(&mut keen).await, Some(Update::Progress(_))) {}
        }
    }
    worker.report(&job, &[("made", "made")]).await.unwrap();
    for watcher in [&mut keen, &mut slow] {
        let mut updates = Vec::new();
        while let Some(update) = next(watcher).await {
            updates.push(update);
        }
        assert!(updates.len() < LINES, "the slow watcher never fell behind");
        assert!(matches!(updates.last(), Some(Update::Item(item)) if item.state() == v1::State::Proposed));
    }
}

#[tokio::test]
async fn a_token_with_no_glob_cannot_have_the_coordinator_open_a_path_for_a_plan() {
    let (fleet, repo) = (Fleet::start(json!({})).await, repo(command("true"), &[]));
    let viewer = fleet.client(&fleet.token("reader", &["--role", "view"]).await);
    viewer.gantry(&["land", "plan", repo.name()]).await.exits(33).says("`admin`");
}

#[test]
fn output_that_does_not_fit_its_disk_fails_the_command() {
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let output = site().command(&["schema", "lanes"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_has(String::from_utf8_lossy(&output.stderr), "cannot write the output");
}

#[tokio::test]
async fn a_worker_with_too_many_or_too_long_labels_is_refused() {
    let fleet = Fleet::start(json!({})).await;
    for (labels, fits) in
        [(vec!["x".repeat(200); 64], true), (vec!["x".into(); 65], false), (vec!["x".repeat(201)], false)]
    {
        let hello = v1::Hello { labels, ..SimulatedWorker::hello("w") };
        let refusal = SimulatedWorker::join(&fleet.site.target(), hello).await.err();
        assert_eq!(refusal.map(|status| status.message().contains("worker.labels")), (!fits).then_some(true));
    }
}
