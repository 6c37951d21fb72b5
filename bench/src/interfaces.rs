//! Reading a small item and a large one, through the command line, gRPC and the web page.

use std::time::Duration;

use gantry_proto::v1::ItemRequest;
use gantry_testkit::{Process, Site, forges::client};
use serde_json::{Value, json};

use crate::measure::{figure, median, site, time};
use crate::sample::{TURN, lane, repository};

const TOKEN: &str = "a-made-up-operator-token";
const LARGE_TURN: &str = "find src -type f | xargs sed -i '1i // Changed.'; seq 1400000; date > made";

pub async fn reads() {
    let site = site().env("GANTRY_TOKEN", TOKEN);
    let up = site.start(&["up", "--listen", "127.0.0.1:0"]).await;
    let small = inputs(&site, &up, TURN, 1).await;
    let large = inputs(&site, &up, LARGE_TURN, 200).await;
    for ((work, small), (_, large)) in small.into_iter().zip(large) {
        figure(&work, format!("small {small:.1} ms, large {large:.1} ms"), "");
    }
}

/// Each read's time, for an item that `turn` made and a file of so many lanes.
async fn inputs(site: &Site, up: &Process, turn: &str, lanes: usize) -> Vec<(String, f64)> {
    let repo = repository(1500, 1, &lane(turn));
    let item = site.run(&repo, &[]).await.exits(0).json();
    let id = item["id"].as_str().unwrap();
    let lanes = Value::Object((0..lanes).map(|number| (format!("lane{number}"), lane(turn))).collect());
    let lanes = site.file("lanes.yaml", format!("{:#}", json!({ "version": 1, "lanes": lanes })));
    let head = item["commit"].as_str().unwrap();

    let mut times = Vec::new();
    for (name, more) in [
        ("items show", &[id][..]),
        ("items log", &[id]),
        ("items log --trajectory", &[id]),
        ("items diff", &[id]),
        ("gate", &["--repo", repo.name(), "--base", "main", "--head", head]),
        ("lanes check", &[&lanes]),
        ("workers ls", &[]),
    ] {
        let command: Vec<_> = name.split(' ').chain(more.iter().copied()).collect();
        times
            .push((format!("`gantry {name}`"), typical(async || site.gantry(&command).await.exits(0)).await));
    }
    let operator = site.operator().await;
    let get = async || operator.clone().get(ItemRequest { id: id.into() }).await.unwrap();
    times.push(("gRPC `Get`".into(), typical(get).await));
    let (web, address) = (client(), up.address().await);
    for (name, path) in [("The page's item", ""), ("The page's diff", "/diff")] {
        let request = || web.get(format!("{address}/api/items/{id}{path}")).bearer_auth(TOKEN);
        let load =
            async || request().send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap();
        times.push((name.into(), typical(load).await));
    }
    times
}

async fn typical<T>(work: impl AsyncFn() -> T) -> f64 {
    median(7, Duration::from_millis(100), async |_| time(work()).await).await
}
