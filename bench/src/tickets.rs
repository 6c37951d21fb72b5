//! Whole tickets on real Docker: a trivial turn, a trivial check and a push.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::{StreamExt, stream};
use gantry_proto::v1::{self, watch_response::Update};
use gantry_testkit::{Repo, Site};

use crate::measure::{cpu_seconds, figure, median, percentile, row, site, time};
use crate::sample::{self, CHECK, IMAGE, TURN, lane, repository};

/// Long enough for a worker to replace the containers that the last ticket used.
pub const REST: Duration = Duration::from_millis(1000);

pub async fn plain(repo: &Repo) -> f64 {
    let mut command = tokio::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/plain-pipeline"));
    command.args([repo.name(), IMAGE, &format!("plain-{}", fastrand::u64(..)), TURN, CHECK]);
    time(async { assert!(command.status().await.unwrap().success()) }).await
}

pub async fn run(site: &Site, repo: &Repo) -> f64 {
    time(async { site.run(repo, &[]).await.exits(0) }).await
}

/// The first ticket's time under a running `gantry up`, and a warm one's.
pub async fn first_and_warm(site: &Site, repo: &Repo) -> [f64; 2] {
    let first = run(site, repo).await;
    let rest = REST + Duration::from_secs_f64(first / 1e3).min(10 * REST);
    [first, median(5, rest, async |_| run(site, repo).await).await]
}

/// Submits over gRPC and waits for the proposal.
async fn propose(site: &Site, repo: &Repo) -> (SystemTime, v1::Item) {
    let (mut operator, submitted) = (site.operator().await, SystemTime::now());
    let mut item = operator.submit(sample::request(repo)).await.unwrap().into_inner();
    let mut updates = operator
        .watch(v1::WatchRequest { id: item.id.clone(), ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    while let Some(message) = updates.message().await.unwrap() {
        if let Some(Update::Item(latest)) = message.update {
            item = latest;
        }
    }
    assert_eq!(item.state(), v1::State::Proposed, "{item:?}");
    (submitted, item)
}

pub async fn one_at_a_time() {
    for (files, name, factor) in [(1500, "1,500", 10.0), (20_000, "20,000", 30.0)] {
        let repo = repository(files, 1, &lane(TURN));
        let plain = median(5, REST, async |_| plain(&repo).await).await;
        let cold = median(5, REST, async |_| run(&site(), &repo).await).await;
        let site = site();
        let _up = site.start(&["up"]).await;
        median(4, REST, async |_| run(&site, &repo).await).await;
        let warm = median(15, REST, async |_| run(&site, &repo).await).await;
        let moved = median(9, REST, async |round| {
            sample::commit(&repo, [vec![(sample::path(round * 97), format!("// Round {round}.\n"))]]);
            run(&site, &repo).await
        });
        let moved = moved.await;
        let unrested = median(15, Duration::ZERO, async |_| run(&site, &repo).await).await;

        let (against_plain, faster) =
            (format!("{plain:.0} ms"), |ms: f64| format!("{ms:.0} ms, {:.1}× faster", plain / ms));
        row(
            &format!("One warm ticket, {name} files"),
            faster(warm),
            &against_plain,
            &format!("{factor}× faster"),
            plain / warm >= factor,
        );
        row(
            "The same, just after the default branch moved",
            format!("{moved:.0} ms, {:.2}× warm", moved / warm),
            "",
            "1.5× warm",
            moved <= 1.5 * warm,
        );
        figure("The same, back to back with no rest", faster(unrested), &against_plain);
        row(
            "The first ticket, starting its own parts",
            format!("{cold:.0} ms, {:.2}× baseline", cold / plain),
            &against_plain,
            "1.5× baseline",
            cold <= 1.5 * plain,
        );
    }
}

pub async fn sustained() {
    let repo = repository(1500, 1, &lane(TURN));
    let mut plain_rate: f64 = 0.0;
    for at_once in [2, 4, 8] {
        plain_rate = plain_rate.max(
            16e3 / time(stream::iter(0..16).map(|_| plain(&repo)).buffer_unordered(at_once).count()).await,
        );
    }
    let site = site();
    let up = site.start(&["up"]).await;
    run(&site, &repo).await;
    let idle = cpu_seconds(up.id());
    let rate = 200e3 / time(futures::future::join_all((0..200).map(|_| propose(&site, &repo)))).await;
    let ours = format!("{rate:.1} a second, {:.1}× baseline", rate / plain_rate);
    row(
        "200 tickets at once, 1,500 files",
        ours,
        format!("{plain_rate:.1} a second"),
        "4× baseline",
        rate >= 4.0 * plain_rate,
    );
    let cores = std::thread::available_parallelism().unwrap().get() as f64;
    let own = (cpu_seconds(up.id()) - idle) * 1e3 / 200.0;
    figure(
        "CPU time of Gantry and its git processes",
        format!("{own:.0} of {:.0} ms a ticket", cores * 1e3 / rate),
        "",
    );
}

pub async fn time_to_process() {
    let (site, repo) = (site(), repository(1500, 1, &lane(TURN)));
    let _up = site.start(&["up"]).await;
    let mut samples = Vec::new();
    for _ in 0..103 {
        tokio::time::sleep(REST / 2).await;
        let (submitted, item) = propose(&site, &repo).await;
        let running = UNIX_EPOCH + Duration::from_nanos(repo.show(&item.commit, "made").parse().unwrap());
        samples.push(running.duration_since(submitted).unwrap().as_secs_f64() * 1e3);
    }
    let [median, tail] = [50, 99].map(|percent| percentile(&mut samples[3..], percent));
    row(
        "Submit to the turn's process running, warm",
        format!("median {median:.0} ms, p99 {tail:.0} ms"),
        "",
        "20 ms, 100 ms",
        median <= 20.0 && tail <= 100.0,
    );
}
