//! What callers get past the stated limits.

use futures::future::join_all;
use gantry_proto::v1::{self, operator_client::OperatorClient, watch_response::Update};
use gantry_testkit::SimulatedWorker;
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
