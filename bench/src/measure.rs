//! Clocks, process statistics and the table's rows.

use std::time::{Duration, Instant};

use gantry_testkit::Site;
pub use gantry_testkit::megabytes;

/// The `gantry` that was built beside this program.
pub fn site() -> Site {
    Site::new(std::env::current_exe().unwrap().with_file_name("gantry"))
}

pub fn row(work: &str, gantry: impl ToString, baseline: impl ToString, target: &str, met: bool) {
    println!(
        "| {work} | {} | {} | {target} | {} |",
        gantry.to_string(),
        baseline.to_string(),
        if met { "met" } else { "**missed**" }
    );
}

/// A row that has no target.
pub fn figure(work: &str, gantry: impl ToString, baseline: impl ToString) {
    println!("| {work} | {} | {} | | |", gantry.to_string(), baseline.to_string());
}

/// In milliseconds.
pub async fn time<T>(work: impl Future<Output = T>) -> f64 {
    let start = Instant::now();
    work.await;
    start.elapsed().as_secs_f64() * 1e3
}

pub fn percentile(samples: &mut [f64], percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() * percent).div_ceil(100) - 1]
}

/// The median of `runs` samples, each taken once the last one's background work has had `rest` to finish.
pub async fn median(runs: usize, rest: Duration, mut sample: impl AsyncFnMut(usize) -> f64) -> f64 {
    let mut samples = Vec::new();
    for run in 0..runs {
        tokio::time::sleep(rest).await;
        samples.push(sample(run).await);
    }
    percentile(&mut samples, 50)
}

/// With that of the children that have ended.
pub fn cpu_seconds(process: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(4);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}
