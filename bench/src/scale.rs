//! How time and memory grow with the input.

use std::time::Duration;

use serde_json::json;

use crate::measure::{median, megabytes, row, site, time};
use crate::sample::{self, TURN, lane, repository};
use crate::tickets::first_and_warm;

pub async fn gate() {
    let (site, repo) = (site(), repository(100_000, 1, &lane(TURN)));
    sample::commit(
        &repo,
        [(0..10).map(|file| (sample::path(file * 9973), format!("fn changed_{file}() {{}}\n"))).collect()],
    );
    let timed = async |mut command: std::process::Command| {
        median(101, Duration::ZERO, async |_| {
            time(async { assert!(command.output().unwrap().status.success()) }).await
        })
        .await
    };
    let ours =
        timed(site.command(&["gate", "--repo", repo.name(), "--base", "main^", "--head", "main"])).await;
    let mut diff = std::process::Command::new("git");
    diff.args(["-C", repo.name(), "diff", "--name-status", "main^", "main"]);
    let theirs = timed(diff).await;
    let judge = || {
        gantry_coordinator::offline::gate(&Default::default(), repo.path(), ["main^", "main"], None, None)
            .unwrap()
    };
    let inside = median(101, Duration::ZERO, async |_| time(async { judge() }).await).await;
    for (work, ms) in [
        ("Gating ten changed files of 100,000, in a running process", inside),
        ("The same through `gantry gate`", ours),
    ] {
        row(
            work,
            format!("{ms:.1} ms"),
            format!("`git diff --name-status` {theirs:.1} ms"),
            "no slower",
            ms <= theirs,
        );
    }
}

/// The first ticket's time, a warm one's, and the peak memory of coordinator and worker together.
async fn cost(files: usize, commits: usize, megabytes_changed: usize) -> [f64; 3] {
    let turn = format!(
        "{TURN}; for part in $(seq {megabytes_changed}); do head -c 750000 /dev/urandom | base64 > part$part; done"
    );
    let repo = repository(files, commits, &lane(&turn));
    let site = site().config(json!({ "coordinator": { "ceiling": { "max_bytes": 200_000_000 } } }));
    let up = site.start(&["up"]).await;
    let [first, warm] = first_and_warm(&site, &repo).await;
    [first, warm, megabytes(up.id(), "VmHWM")]
}

pub async fn growth() {
    for (work, tenth, whole) in [
        ("A 100 MB change", (100, 1, 10), (100, 1, 100)),
        ("200,000 files", (20_000, 1, 0), (200_000, 1, 0)),
        ("100,000 commits", (1500, 10_000, 0), (1500, 100_000, 0)),
    ] {
        let (tenth, whole) = (cost(tenth.0, tenth.1, tenth.2).await, cost(whole.0, whole.1, whole.2).await);
        let show = |[first, warm, memory]: [f64; 3]| {
            format!("first {first:.0} ms, warm {warm:.0} ms, {memory:.0} MB")
        };
        let linear = whole.iter().zip(tenth).all(|(whole, tenth)| *whole <= 10.0 * tenth);
        row(work, show(whole), format!("a tenth of it: {}", show(tenth)), "at most 10×", linear);
    }
}
