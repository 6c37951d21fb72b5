//! What Gantry asks of GitHub, counted at the stand-in.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gantry_testkit::forges::{Kind, Outcome, Person, TestForge};
use gantry_testkit::{Redis, eventually};
use serde_json::json;

use crate::measure::{figure, median, row, site, time};
use crate::sample::{TURN, lane, repository};
use crate::tickets::REST;

pub async fn calls_and_latency() {
    idle_repositories().await;
    label_to_green().await;
    merge_train().await;
}

fn taking(label: &str) -> serde_json::Value {
    let mut lane = lane(TURN);
    lane["intake"] = json!([{ "github.search": format!("is:issue is:open label:{label}"), "every": "1h" }]);
    lane
}

async fn idle_repositories() {
    let lanes = json!({ "version": 1, "lanes": { "a": taking("a"), "b": taking("b"), "c": taking("c") } })
        .to_string();
    let source = gantry_testkit::Repo::new(&[(gantry_testkit::Repo::LANES, &lanes)]);
    let mut forges = vec![TestForge::create(Kind::GitHub, source.path()).await];
    while forges.len() < 50 {
        forges.push(forges[0].sibling(source.path()).await);
    }
    let (redis, mut config, proxy) = (Redis::start().await, forges[0].config(), forges[0].proxy());
    config["repositories"] = forges.iter().map(TestForge::name).collect();
    let config = json!({ "coordinator": { "forges": [config], "poll_interval": "3s", "blobs": source.path().join("blobs"), "redis": { "url": redis.url() } } });
    let sites = [(); 3].map(|()| site().config(&config));
    let _coordinators =
        futures::future::join_all(sites.iter().map(|site| site.start(&["coordinator"]))).await;
    tokio::time::sleep(Duration::from_secs(12)).await;
    let settled = proxy.calls().len();
    tokio::time::sleep(Duration::from_secs(15)).await;
    let calls = proxy.calls().split_off(settled);
    let charged = calls.iter().filter(|call| ![0, 304].contains(&call.status)).count();
    let work = "50 idle repositories, 3 lanes each, 3 coordinators";
    row(
        work,
        format!("{charged} of {} calls use quota", calls.len()),
        "",
        "none",
        charged == 0 && !calls.is_empty(),
    );
}

async fn label_to_green() {
    let forge = TestForge::create(Kind::GitHub, repository(1500, 1, &taking("go")).path()).await;
    let site = site()
        .env("GANTRY_TOKEN", "a-made-up-operator-token")
        .config(json!({ "coordinator": { "forges": [forge.config()] } }));
    let up = site.start(&["up", "--listen", "127.0.0.1:0"]).await;
    forge.add_webhook(&format!("{}/webhook", up.address().await)).await;
    let proposal = async |issue: u64| {
        site.item_where("the proposal", |item| item["ticket"] == issue && item["state"] == "proposed").await
    };
    let mut most_calls = 0;
    let latency = median(7, REST, async |_| {
        let issue = forge.open_issue(Person::Writer, "Make it", "").await;
        tokio::time::sleep(REST).await;
        let (before, labelled) = (forge.proxy().calls().len(), SystemTime::now());
        forge.label(issue, "go").await;
        tokio::time::sleep(REST).await;
        let item = proposal(issue).await;
        forge.report_ci(item["commit"].as_str().unwrap(), "build", Outcome::Success, "").await;
        eventually("green", async || {
            forge.comments(issue).await.pop().filter(|comment| comment.body.contains("green"))
        })
        .await;
        most_calls = most_calls.max(forge.proxy().calls().len() - before);
        milliseconds_to_turn(&forge, &item, labelled).await
    });
    let latency = latency.await;
    row("API calls from label to green, with webhooks", most_calls, "", "15", most_calls <= 15);
    let of_command = median(7, REST, async |_| {
        let issue = forge.open_issue(Person::Writer, "Make it", "").await;
        tokio::time::sleep(REST).await;
        let commented = SystemTime::now();
        forge.comment(Person::Writer, issue, "/gantry").await;
        tokio::time::sleep(REST).await;
        milliseconds_to_turn(&forge, &proposal(issue).await, commented).await
    });
    for (cause, latency) in [("Label", latency), ("Comment", of_command.await)] {
        let work = format!("{cause} and webhook to the turn's process running");
        row(&work, format!("{latency:.0} ms"), "", "250 ms", latency <= 250.0);
    }
}

/// The turn writes the time at which it ran.
async fn milliseconds_to_turn(forge: &TestForge, item: &serde_json::Value, from: SystemTime) -> f64 {
    let checkout = forge.checkout(item["branch"].as_str().unwrap()).await;
    let made = std::fs::read_to_string(checkout.path().join("made")).unwrap();
    let ran = UNIX_EPOCH + Duration::from_nanos(made.trim().parse().unwrap());
    ran.duration_since(from).unwrap().as_secs_f64() * 1e3
}

async fn merge_train() {
    let mut lane = lane("touch src/$(date +%s%N)");
    (lane["checks"], lane["landing"]) = (json!({ "passes": "true" }), json!({ "code": ["src/**"] }));
    let forge = TestForge::create(Kind::GitHub, repository(1500, 1, &lane).path()).await;
    let site = site().config(json!({ "coordinator": { "forges": [forge.config()], "poll_interval": "1s" } }));
    let _up = site.start(&["up"]).await;
    let gantry =
        async |args: &[&str]| site.gantry(&[args, &["--format", "json"]].concat()).await.exits(0).json();
    let mut items = Vec::new();
    for _ in 0..8 {
        let item = gantry(&["run", "--repo", forge.name(), "--title", "Make it"]).await;
        forge.report_ci(item["commit"].as_str().unwrap(), "build", Outcome::Success, "").await;
        items.push(item);
    }
    for item in &items {
        site.items("wait", item, &["--until", "green"]).await.exits(0);
    }
    let plan = gantry(&["land", "plan", forge.name()]).await;
    assert_eq!(plan["batch"].as_array().unwrap().len(), items.len());
    let took = time(gantry(&["land", "approve", plan["id"].as_str().unwrap()])).await;
    figure("A merge train of eight", format!("{took:.0} ms"), "");
}
