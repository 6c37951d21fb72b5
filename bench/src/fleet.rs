//! One coordinator under load from simulated workers, and real parts at rest.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryFutureExt, stream};
use gantry_testkit::{Redis, SimulatedWorker, Site};
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::measure::{cpu_seconds, figure, median, megabytes, row, site, time};
use crate::sample::{self, TURN, lane, repository};

const TOKEN: &str = "a-made-up-operator-token";
const WORKERS: usize = 1000;
const TIMED_JOBS: usize = 20_000;

pub async fn idle() {
    const SPAN: Duration = Duration::from_secs(20);
    let (redis, repo) = (Redis::start().await, repository(1500, 1, &lane(TURN)));
    let site = site().env("GANTRY_REDIS_URL", redis.url());
    let parts =
        [("coordinator", site.start(&["coordinator"]).await), ("worker", site.start(&["worker"]).await)];
    crate::tickets::run(&site, &repo).await;
    tokio::time::sleep(SPAN / 10).await;
    let before = parts.each_ref().map(|(_, process)| cpu_seconds(process.id()));
    tokio::time::sleep(SPAN).await;
    for ((name, process), before) in parts.iter().zip(before) {
        let (memory, load) = (
            megabytes(process.id(), "VmRSS"),
            (cpu_seconds(process.id()) - before) / SPAN.as_secs_f64() * 100.0,
        );
        row(
            &format!("Idle {name}"),
            format!("{memory:.0} MB, {load:.2}% of a core"),
            "",
            "40 MB, 0.5%",
            memory < 40.0 && load < 0.5,
        );
    }
}

async fn submit(site: &Site, request: &gantry_proto::v1::SubmitRequest, items: usize) -> f64 {
    let operator = site.operator().await;
    let one = async |_| operator.clone().submit(request.clone()).await.unwrap();
    items as f64 * 1e3 / time(stream::iter(0..items).map(one).buffer_unordered(128).count()).await
}

/// Each job is a turn that changes nothing, so its item is gated and finished too.
pub async fn throughput() {
    let mut finishing = lane(TURN);
    finishing["when"] = serde_json::json!({ "converged": "close" });
    let repo = repository(100, 1, &finishing);
    let request = sample::request(&repo);
    let redis = Redis::start().await;
    let site = site().env("GANTRY_REDIS_URL", redis.url()).env("GANTRY_TOKEN", TOKEN);
    let coordinator = site.start(&["coordinator", "--listen", "127.0.0.1:0"]).await;
    let (allowed, granted) = (Arc::new(Semaphore::new(0)), Arc::new(watch::Sender::new(0)));
    let mut workers = JoinSet::new();
    for number in 0..WORKERS {
        let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello(&format!("w{number}")))
            .await
            .unwrap();
        let (allowed, granted) = (allowed.clone(), granted.clone());
        workers.spawn(async move {
            loop {
                let job = worker.next_job().await;
                granted.send_modify(|granted| *granted += 1);
                while timeout(Duration::from_secs(20), allowed.acquire().map_ok(SemaphorePermit::forget))
                    .await
                    .is_err()
                {
                    worker.renew(&job);
                }
                worker.report(&job, &[]).await.unwrap();
                worker.credit();
            }
        });
    }
    let grants = async |goal: usize| granted.subscribe().wait_for(|granted| *granted >= goal).await.map(drop);
    let work_off = async |jobs: usize| {
        let goal = *granted.borrow() + jobs;
        allowed.add_permits(jobs);
        time(grants(goal)).await
    };

    // Every worker holds a job when the clock starts and when it stops, so each job timed is one completion and one
    // grant. Behind those the queue runs from two thousand down to none.
    submit(&site, &request, WORKERS).await;
    grants(WORKERS).await.unwrap();
    let mut elapsed = 0.0;
    for _ in 0..TIMED_JOBS / (2 * WORKERS) {
        submit(&site, &request, 2 * WORKERS).await;
        elapsed += work_off(2 * WORKERS).await;
    }
    let shallow = TIMED_JOBS as f64 * 1e3 / elapsed;
    let submissions = submit(&site, &request, 100_000 + TIMED_JOBS).await;
    let deep = TIMED_JOBS as f64 * 1e3 / work_off(TIMED_JOBS).await;
    let memory = megabytes(coordinator.id(), "VmHWM");
    let ours = format!("{deep:.0} jobs a second, {memory:.0} MB");
    let met = deep >= 2000.0 && deep >= 0.8 * shallow && memory < 300.0;
    row(
        "1,000 simulated workers, 100,000 items queued",
        ours,
        format!("{shallow:.0} with 1,000 queued"),
        "2,000, within 20%, 300 MB",
        met,
    );
    let stored = redis.call(&["info", "memory"]);
    let stored: f64 =
        stored.lines().find_map(|line| line.strip_prefix("used_memory:")).unwrap().trim().parse().unwrap();
    let per_item = stored / (100_000 + 2 * TIMED_JOBS + WORKERS) as f64 / 1e3;
    let ours = format!("{submissions:.0} a second, {per_item:.1} kB of Redis an item");
    figure("Submit over gRPC, 128 at a time", ours, "");

    work_off(70_000).await;
    for command in [&["items", "ls"][..], &["stats"]] {
        let took = median(9, Duration::from_millis(200), async |_| {
            time(async { site.gantry(command).await.exits(0) }).await
        })
        .await;
        row(
            &format!("`gantry {}`, 100,000 finished items", command.join(" ")),
            format!("{took:.0} ms"),
            "",
            "200 ms",
            took <= 200.0,
        );
    }
    let board = gantry_testkit::forges::client()
        .get(format!("{}/api/board", coordinator.address().await))
        .bearer_auth(TOKEN);
    let load = async || {
        board.try_clone().unwrap().send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap()
    };
    let took = median(9, Duration::from_millis(200), async |_| time(load()).await).await;
    row("The board, 100,000 finished items", format!("{took:.0} ms"), "", "200 ms", took <= 200.0);
}
