//! What each feature of a lane adds to a ticket on 1,500 files.

use gantry_testkit::model::Model;
use serde_json::{Value, json};

use crate::measure::{figure, site, time};
use crate::sample::{CHECK, TURN, lane, repository};
use crate::tickets::first_and_warm;

/// As `node_modules` is: ignored by git, and many small files.
const SET_UP: &str = "mkdir modules; cd modules; echo '*' > .gitignore
    for folder in $(seq 200); do mkdir $folder; for file in $(seq 100); do echo $file > $folder/$file; done; done";

fn with(path: &[&str], value: Value) -> Value {
    let mut lane = lane(TURN);
    *path.iter().fold(&mut lane, |place, key| &mut place[key]) = value;
    lane
}

pub async fn tickets() {
    let model = Model::turns(&[(TURN, "Done.")]).await;
    let agent = |vendor: &str| with(&["run"], json!({ "agent": { "vendor": vendor } }));
    let checks = (0..8).map(|number| (format!("check{number}"), json!(CHECK))).collect();
    let service = json!({ "cache": { "image": "gantry/test-toolchains", "argv": ["redis-server", "--save", ""], "ready": "redis-cli ping" } });
    let approves = json!({ "command": "true" });
    for (work, commits, lane) in [
        ("A turn of Claude Code with one tool call", 1, agent("claude")),
        ("A turn of Codex with one tool call", 1, agent("codex")),
        ("Eight checks", 1, with(&["checks"], Value::Object(checks))),
        (
            "Three reviewers",
            1,
            with(&["review", "reviewers"], json!({ "a": approves, "b": approves, "c": approves })),
        ),
        ("A set-up that leaves 20,000 files", 1, with(&["run", "setup"], SET_UP.into())),
        ("A Redis service", 1, with(&["run", "services"], service)),
        ("With 10,000 commits of history", 10_000, with(&["run", "history"], true.into())),
        (
            "A turn that changes every file",
            1,
            lane(&format!("{TURN}; find src -type f | xargs sed -i \"1i // $(cat made)\"")),
        ),
        ("A turn that prints 50 MB", 1, lane(&format!("{TURN}; seq 6400000"))),
    ] {
        let (site, repo) = (site().model(&model), repository(1500, commits, &lane));
        let _up = site.start(&["up"]).await;
        let [first, warm] = first_and_warm(&site, &repo).await;
        figure(work, format!("first {first:.0} ms, warm {warm:.0} ms"), "");
    }

    let (site, repo) = (site(), repository(1500, 21, &lane(TURN)));
    let _up = site.start(&["up"]).await;
    let shadow = ["shadow", "run", "--repo", repo.name(), "--limit", "20"];
    let took = time(async { site.gantry(&shadow).await.exits(0) }).await;
    figure("`gantry shadow run` on 20 commits", format!("{took:.0} ms"), "");
}
