//! Real jobs, one container each, with the most that every part holds printed along the way.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures::{StreamExt, stream};
use gantry_proto::v1::{self, watch_response::Update};
use serde_json::json;

use super::{lane, repository, request};
use crate::{Redis, Site, eventually};

const SPANS: usize = 10;
/// A turn and a check.
const JOBS_PER_ITEM: usize = 2;
const SAMPLE_EVERY: Duration = Duration::from_secs(2);

/// Each turn makes a file of its own, which is gated, stored, checked and pushed, while the default branch moves.
/// Returns the measures whose peak over the last half of the run is well above that of the first.
pub async fn soak(program: &Path, jobs: usize) -> Vec<String> {
    let rules = json!({ "retention": "5s", "checks": { "made": "test -s made" } });
    let repo = repository(lane("cat /proc/sys/kernel/random/uuid | tee made", rules));
    // By its URL, a repository is fetched and not borrowed.
    let remote = format!("file://{}", repo.name());
    let redis = Redis::start().await;
    let site = Site::new(program).env("GANTRY_REDIS_URL", redis.url());
    let (coordinator, worker) = (site.start(&["coordinator"]).await, site.start(&["worker"]).await);
    let operator = site.operator().await;
    let one = async |_| {
        let id = operator.clone().submit(request(&remote, "Soak")).await.unwrap().into_inner().id;
        let updates = operator.clone().watch(v1::WatchRequest { id, ..Default::default() }).await.unwrap();
        let last = updates.into_inner().collect::<Vec<_>>().await.pop().unwrap().unwrap().update;
        assert!(matches!(&last, Some(Update::Item(item)) if item.state() == v1::State::Proposed), "{last:?}");
    };
    let sample = || {
        [
            ("coordinator MB", crate::megabytes(coordinator.id(), "VmRSS")),
            ("coordinator files", open_files(coordinator.id())),
            ("coordinator disk MB", disk(&site.home().join("coordinator"))),
            ("worker MB", crate::megabytes(worker.id(), "VmRSS")),
            ("worker files", open_files(worker.id())),
            ("worker disk MB", disk(&site.home().join("worker"))),
            ("Redis MB", crate::megabytes(redis.id(), "VmRSS")),
        ]
    };
    let names = sample().map(|(name, _)| name);
    println!("jobs | {} | Redis keys and containers at rest", names.join(" | "));
    let mut spans = Vec::new();
    for span in 1..=SPANS {
        let mut peaks = names.map(|_| 0.0_f64);
        let watch = async {
            loop {
                tokio::time::sleep(SAMPLE_EVERY).await;
                repo.commit(&[]);
                peaks.iter_mut().zip(sample()).for_each(|(peak, (_, now))| *peak = peak.max(now));
            }
        };
        tokio::select! {
            _ = stream::iter(0..jobs / SPANS / JOBS_PER_ITEM).map(one).buffer_unordered(8).count() => {}
            never = watch => never,
        }
        eventually("the items to expire", async || site.list().await.is_empty().then_some(())).await;
        repo.shell(
            "git for-each-ref --format='delete %(refname)' refs/heads/gantry | git update-ref --stdin",
        );
        println!(
            "{} | {} | {}, {}",
            span * (jobs / SPANS),
            peaks.map(|peak| format!("{peak:.1}")).join(" | "),
            redis.call(&["dbsize"]),
            site.containers().len(),
        );
        spans.push(peaks);
    }
    let (early, late) = spans.split_at(SPANS / 2);
    let growth = names.iter().enumerate().filter_map(|(at, name)| {
        let [early, late] = [early, late].map(|half| half.iter().map(|peaks| peaks[at]).fold(0.0, f64::max));
        // A count of files or a small folder swings more than memory may.
        (late > if *name == "coordinator MB" { 1.05 } else { 1.25 } * early)
            .then(|| format!("grows: {name}, from {early:.1} to {late:.1}"))
    });
    growth.collect()
}

fn open_files(process: u32) -> f64 {
    std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count() as f64
}

/// `du` fails when a file goes while it looks, and still prints the sum.
fn disk(folder: &Path) -> f64 {
    let listing = Command::new("du").arg("-sk").arg(folder).output().unwrap().stdout;
    String::from_utf8_lossy(&listing).split('\t').next().unwrap().parse::<f64>().unwrap() / 1024.0
}
