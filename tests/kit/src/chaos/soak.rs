//! Real jobs, one container each, with what every part holds printed along the way.

use std::path::Path;
use std::process::Command;

use futures::{StreamExt, stream};
use gantry_proto::v1::{self, watch_response::Update};
use serde_json::json;

use super::{repository, request};
use crate::{Redis, Site, eventually, output_of};

const SAMPLES: usize = 10;

/// Each job makes a file of its own, which is gated and stored. Its item is then closed and soon forgotten.
pub async fn soak(program: &Path, jobs: usize) {
    let lane = json!({ "retention": "5s", "when": { "converged": "close" } });
    let repo = repository("cat /proc/sys/kernel/random/uuid | tee made", lane);
    let redis = Redis::start().await;
    let site = Site::new(program).env("GANTRY_REDIS_URL", redis.url());
    let (coordinator, worker) = (site.start(&["coordinator"]).await, site.start(&["worker"]).await);
    let operator = site.operator().await;
    let one = async |_| {
        let id = operator.clone().submit(request(repo.name(), "Soak")).await.unwrap().into_inner().id;
        let updates = operator.clone().watch(v1::WatchRequest { id, ..Default::default() }).await.unwrap();
        let last = updates.into_inner().collect::<Vec<_>>().await.pop().unwrap().unwrap().update;
        assert!(
            matches!(&last, Some(Update::Item(item)) if item.outcome() == v1::Outcome::Converged),
            "{last:?}"
        );
    };
    let megabytes = |name: &str| {
        let listing = output_of(Command::new("du").arg("-sk").arg(site.home().join(name)));
        listing.split('\t').next().unwrap().parse::<f64>().unwrap() / 1024.0
    };
    for sample in 1..=SAMPLES {
        stream::iter(0..jobs / SAMPLES).map(one).buffer_unordered(8).count().await;
        eventually("the items to expire", async || site.list().await.is_empty().then_some(())).await;
        let [coordinator, worker, server] = [coordinator.id(), worker.id(), redis.id()].map(held_by);
        let [mirrors, blobs, checkouts] =
            ["coordinator/mirrors", "coordinator/blobs", "worker"].map(megabytes);
        println!(
            "{:>6} jobs: coordinator {coordinator}, mirrors {mirrors:.1} MB, blobs {blobs:.1} MB; worker {worker}, \
             folder {checkouts:.1} MB, {} containers; Redis {server}, {} keys",
            sample * (jobs / SAMPLES),
            site.containers().len(),
            redis.call(&["dbsize"]),
        );
    }
}

fn held_by(process: u32) -> String {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let memory = status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap();
    let files = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().count();
    format!("{:.1} MB and {files} files", memory.parse::<f64>().unwrap() / 1024.0)
}
