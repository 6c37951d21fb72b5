//! What an earlier Gantry stored can still be read and worked on. `make fixture` records today's format.

use std::path::PathBuf;
use std::process::Command;

use gantry_testkit::output_of;

use super::access::attend;
use super::*;

/// Stands for the sample repository's path.
const REPOSITORY: &str = "@REPOSITORY@";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats")
}

/// One item in each of four states, an operator's token, and a worker that has joined.
async fn record() {
    let fleet = Fleet::start(json!({})).await;
    let lane = |converged| {
        with(command("true"), json!({ "retention": "36500d", "when": { "converged": converged } }))
    };
    let lanes = json!({ "version": 1, "lanes": { "fix": lane("open_pr"), "ask": lane("escalate") } });
    let repo = Repo::new(&[(Repo::LANES, &lanes.to_string())]);
    let mut worker = attend(&fleet.identity("w").await, "w").await.unwrap();
    for lane in ["fix", "ask"] {
        let item = fleet.site.run(&repo, &["--lane", lane, "--detach"]).await.exits(0).json();
        let job = worker.next_job().await;
        worker.report(&job, &[("made", "by the turn")]).await.unwrap();
        fleet.site.items("wait", &item, &[]).await;
        worker.credit();
    }
    for _ in ["running", "ready"] {
        fleet.site.run(&repo, &["--lane", "fix", "--detach"]).await.exits(0);
    }
    worker.next_job().await;
    let token = fleet.token("ci", &["--role", "view"]).await;
    drop(fleet.coordinator);

    let folder = fixtures().join(fleet.redis.call(&["get", "gantry:format"]));
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    let mut keys: Vec<_> = fleet.redis.call(&["keys", "*"]).lines().map(String::from).collect();
    keys.sort();
    let mut commands = String::new();
    // Git keeps no empty folder, which is what `gantry:blobs` names.
    for key in keys.iter().filter(|key| *key != "gantry:blobs") {
        let (read, write): (&[&str], _) = match fleet.redis.call(&["type", key]).as_str() {
            "string" => (&["get", key], "set"),
            "hash" => (&["hgetall", key], "hset"),
            "list" => (&["lrange", key, "0", "-1"], "rpush"),
            "set" => (&["smembers", key], "sadd"),
            _ => (&["zrange", key, "0", "-1", "withscores"], "zadd"),
        };
        let mut values: Vec<_> = fleet.redis.call(read).split('\n').map(String::from).collect();
        if write == "zadd" {
            values.reverse();
        }
        commands += &format!("{}\n", json!([vec![write.into(), key.clone()], values].concat()));
    }
    std::fs::write(folder.join("redis.jsonl"), commands.replace(repo.name(), REPOSITORY)).unwrap();
    std::fs::write(folder.join("made-up-token"), token).unwrap();
    repo.git(&["bundle", "create", folder.join("repository.bundle").to_str().unwrap(), "--all"]);
    output_of(Command::new("cp").arg("-r").arg(fleet.site.home().join("coordinator/blobs")).arg(&folder));
}

#[tokio::test]
async fn every_recorded_format_is_read_and_its_work_goes_on() {
    if std::env::var_os("GANTRY_RECORD_FORMAT").is_some() {
        record().await;
    }
    for folder in std::fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path()) {
        let (repo, copy, read) =
            (Repo::new(&[]), site(), |name| std::fs::read_to_string(folder.join(name)).unwrap());
        let bundle = folder.join("repository.bundle");
        repo.git(&[
            "fetch",
            "-q",
            "--update-head-ok",
            bundle.to_str().unwrap(),
            "+refs/heads/*:refs/heads/*",
        ]);
        output_of(Command::new("cp").arg("-r").arg(folder.join("blobs")).arg(copy.home()));
        let redis = Redis::start().await;
        for line in read("redis.jsonl").replace(REPOSITORY, repo.name()).lines() {
            let command: Vec<String> = serde_json::from_str(line).unwrap();
            assert_lacks(redis.call(&command.iter().map(String::as_str).collect::<Vec<_>>()), "ERR");
        }
        let fleet = Fleet::on(redis, json!({ "blobs": copy.home().join("blobs") })).await;
        assert!(fixtures().join(fleet.redis.call(&["get", "gantry:format"])).exists(), "run `make fixture`");

        let client = fleet.client(&read("made-up-token"));
        let items = client.list().await;
        let states: Vec<_> = items.iter().map(|item| text(&item["state"])).collect();
        assert_eq!(states, ["ready", "running", "escalated", "proposed"]);
        client.gantry(&["items", "diff", text(&items[2]["id"])]).await.exits(0).says("+by the turn");
        assert_eq!(client.log(&items[3], "turn_end").await.len(), 1);

        let mut worker = attend(&fleet.target("token-of-w"), "w").await.unwrap();
        for _ in 0..2 {
            let job = in_time("a grant", worker.next_job()).await;
            worker.report(&job, &[("made", "today")]).await.unwrap();
            worker.credit();
        }
        for item in &items[..2] {
            client.items("wait", item, &[]).await.exits(0);
        }
    }
}
