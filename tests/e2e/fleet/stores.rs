//! Redis and the blob store as teams run them.

use std::process::Command;

use gantry_proto::v1;
use gantry_testkit::{SimulatedWorker, free_port, output_of};

use super::*;

async fn server(program: &str, site: &Site, args: &[&str]) -> Process {
    let mut command = Command::new(program);
    command.args(["--bind", "127.0.0.1", "--save", "", "--repl-diskless-sync-delay", "0"]).args(args);
    command.current_dir(site.home());
    let server = Process::spawn(command);
    server.line_with("eady to accept connections").await;
    server
}

/// A worker's turn that makes a file.
async fn work(site: &Site) {
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("w")).await.unwrap();
    let job = in_time("a grant", worker.next_job()).await;
    worker.report(&job, &[("made", "by the turn")]).await.unwrap();
}

#[tokio::test]
async fn valkey_with_tls_and_a_password_serves() {
    let (site, port) = (site(), free_port().to_string());
    let tls = certificates(&site).await;
    let listen = ["--port", "0", "--tls-port", &port, "--tls-auth-clients", "no", "--requirepass", "made-up"];
    let files = ["--tls-cert-file", text(&tls["certificate"]), "--tls-key-file", text(&tls["key"])];
    let _valkey = server("valkey-server", &site, &[&listen[..], &files].concat()).await;
    let password = site.file("password", "wrong\n");
    let redis = json!({ "url": format!("rediss://127.0.0.1:{port}"), "password": { "file": password } });

    let site = site.config(json!({ "coordinator": { "redis": redis } }));
    site.gantry(&["coordinator"]).await.exits(20).says("certificate");
    let site = site.config(json!({ "coordinator": { "redis": with(redis, json!({ "ca": tls["ca"] })) } }));
    site.gantry(&["coordinator"]).await.exits(30).says("redis.password");
    site.file("password", "made-up\n");
    site.run(&repo(command("touch made"), &[]), &[]).await.exits(0);
}

#[tokio::test]
async fn nothing_is_acknowledged_or_pushed_until_a_replica_has_it() {
    let (folders, port) = ([site(), site()], free_port().to_string());
    let _primary = server("redis-server", &folders[0], &["--port", &port]).await;
    let follow = ["--port", "0", "--unixsocket", "redis.sock", "--replicaof", "127.0.0.1", &port];
    let replica = server("redis-server", &folders[1], &follow).await;
    replica.line_with("Finished with success").await;
    let redis = json!({ "url": format!("redis://127.0.0.1:{port}"), "replicas": 1 });
    let site = site().config(json!({ "coordinator": { "redis": redis } }));
    let (_coordinator, repo) = (site.start(&["coordinator"]).await, repo(command("true"), &[]));
    let mut worker = SimulatedWorker::join(&site.target(), SimulatedWorker::hello("w")).await.unwrap();
    let item = site.run(&repo, &["--detach"]).await.exits(0).json();
    let job = in_time("a grant", worker.next_job()).await;

    replica.signal(rustix::process::Signal::STOP);
    let mut operator = site.operator().await;
    let (report, submit) =
        tokio::join!(worker.report(&job, &[("made", "made")]), operator.submit(crate::api::request(&repo)));
    [report.unwrap_err(), submit.unwrap_err()]
        .iter()
        .for_each(|it| assert_has(it.message(), "redis.replicas"));
    assert_eq!(repo.proposals(), [""; 0]);
    let seen = || output_of(Command::new("redis-cli").args(["-p", &port, "zscore", "gantry:seen", "w"]));
    for _ in 0..2 {
        let before = seen();
        worker.renew(&v1::Job::default());
        eventually("a heartbeat, which waits for no replica", async || (seen() != before).then_some(()))
            .await;
    }
    replica.signal(rustix::process::Signal::CONT);
    // As a real worker would. The first report may have been written, though it was not acknowledged.
    let _ = worker.report(&job, &[("made", "made")]).await;
    site.items("wait", &item, &[]).await.exits(0);
}

/// For a moment, the old primary still has a replica that answers its `WAIT`.
#[tokio::test]
async fn nothing_that_is_acknowledged_during_a_failover_is_lost() {
    let (folders, ports) = ([(); 3].map(|()| site()), [(); 4].map(|()| free_port().to_string()));
    let mut servers = vec![server("redis-server", &folders[0], &["--port", &ports[0]]).await];
    for at in [1, 2] {
        let follow = ["--port", &ports[at], "--replicaof", "127.0.0.1", &ports[0]];
        servers.push(server("redis-server", &folders[at], &follow).await);
        servers[at].line_with("Finished with success").await;
    }
    let rules =
        format!("bind 127.0.0.1\nport {}\nsentinel monitor ours 127.0.0.1 {} 1\n", ports[3], ports[0]);
    let mut sentinel = Command::new("redis-server");
    sentinel.args([&folders[0].file("sentinel.conf", rules), "--sentinel"]);
    let sentinel = Process::spawn(sentinel);
    sentinel.line_with("+slave").await;
    let redis =
        json!({ "sentinel": { "name": "ours", "urls": [format!("redis://127.0.0.1:{}", ports[3])] } });
    let site = site().config(json!({ "coordinator": { "redis": redis } }));
    let (_coordinator, repo) = (site.start(&["coordinator"]).await, repo(command("true"), &[]));

    let (mut operator, mut acknowledged) = (site.operator().await, Vec::new());
    let fail_over =
        || output_of(Command::new("redis-cli").args(["-p", &ports[3], "sentinel", "failover", "ours"]));
    eventually("a failover", async || (fail_over() == "OK").then_some(())).await;
    eventually("a submit to the new primary", async || {
        let has_switched = sentinel.printed().contains("+switch-master");
        acknowledged.push(operator.submit(crate::api::request(&repo)).await.ok()?.into_inner().id);
        has_switched.then_some(())
    })
    .await;
    for id in acknowledged {
        operator.get(v1::ItemRequest { id }).await.unwrap();
    }
}

#[tokio::test]
async fn the_first_call_after_redis_restarts_succeeds() {
    let mut fleet = Fleet::start(json!({})).await;
    for _ in 0..3 {
        fleet.redis.restart().await;
        assert!(fleet.site.list().await.is_empty());
    }
}

#[tokio::test]
async fn a_coordinator_that_cannot_see_the_others_blobs_is_refused() {
    let fleet = Fleet::start(json!({})).await;
    let second = site().env("GANTRY_REDIS_URL", fleet.redis.url());
    second.gantry(&["coordinator"]).await.exits(30).says("cannot see the blobs");
    let shared = json!({ "coordinator": { "blobs": fleet.site.home().join("coordinator/blobs") } });
    second.config(shared).start(&["coordinator"]).await;
}

#[tokio::test]
async fn coordinators_share_blobs_through_s3_which_expire_with_their_item() {
    let (host, redis) = (site(), Redis::start().await);
    let mut weed = Command::new("weed");
    weed.args([
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=16",
    ]);
    weed.args([
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-volume.preStopSeconds=0",
        "-master.raftHashicorp",
    ]);
    let ports = ["s3", "filer", "master", "volume"].map(|part| {
        let port = free_port();
        weed.arg(format!("-{part}.port={port}")).arg(format!("-{part}.port.grpc={}", free_port()));
        port
    });
    weed.envs([("AWS_ACCESS_KEY_ID", "made-up-id"), ("AWS_SECRET_ACCESS_KEY", "made-up-key")]);
    weed.current_dir(host.home()).env("TMPDIR", host.home());
    let weed = Process::spawn(weed);
    let (http, bucket) =
        (gantry_testkit::forges::client(), format!("http://127.0.0.1:{}/buckets/blobs/", ports[1]));
    eventually("the bucket", async || http.post(&bucket).send().await.ok()?.error_for_status().ok()).await;
    let endpoint = format!("http://127.0.0.1:{}", ports[0]);
    eventually("S3", async || http.get(&endpoint).send().await.ok()).await;

    let using = |prefix: &str, key: &str| {
        let keys = json!({ "access_key_id": { "env": "ID" }, "secret_access_key": { "env": "KEY" } });
        let s3 = with(json!({ "bucket": "blobs", "prefix": prefix, "endpoint": endpoint }), keys);
        let site = site().env("GANTRY_REDIS_URL", redis.url()).env("ID", "made-up-id").env("KEY", key);
        site.config(json!({ "coordinator": { "s3": s3 } }))
    };
    using("ours", "wrong").gantry(&["coordinator"]).await.exits(30).says("coordinator.s3");
    let (first, second) = (using("ours", "made-up-key"), using("ours", "made-up-key"));
    let _first = first.start(&["coordinator"]).await;
    using("theirs", "made-up-key").gantry(&["coordinator"]).await.exits(30).says("cannot see the blobs");
    let repo =
        repo(with(command("true"), json!({ "retention": "1s", "when": { "converged": "escalate" } })), &[]);
    let item = first.run(&repo, &["--detach"]).await.exits(0).json();
    work(&first).await;
    let _second = second.start(&["coordinator"]).await;
    second.gantry(&["items", "diff", text(&item["id"])]).await.exits(0).says("+by the turn");

    let stored = async || {
        let listing =
            http.get(format!("{bucket}ours/{}/", text(&item["id"]))).header("accept", "application/json");
        listing.send().await.unwrap().text().await.unwrap().contains("FileSize")
    };
    assert!(stored().await);
    second.items("cancel", &item, &[]).await.exits(0);
    eventually("the item to expire", async || second.list().await.is_empty().then_some(())).await;
    assert!(!stored().await);
    weed.kill();
}

/// The steps of docs/operations.md.
#[tokio::test]
async fn a_backup_restores_items_blobs_and_tokens_on_a_new_machine() {
    let fleet = Fleet::start(json!({})).await;
    let repo = repo(with(command("true"), json!({ "when": { "converged": "escalate" } })), &[]);
    let worked = fleet.site.run(&repo, &["--detach"]).await.exits(0).json();
    work(&fleet.site).await;
    let queued = fleet.site.run(&repo, &["--detach"]).await.exits(0).json();
    let token = fleet.token("ci", &["--role", "view"]).await;

    let (backup, site) = (tempfile::tempdir().unwrap(), site());
    fleet.redis.call(&["--rdb", backup.path().join("dump.rdb").to_str().unwrap()]);
    output_of(Command::new("cp").arg("-a").arg(fleet.site.home().join("coordinator/blobs")).arg(site.home()));
    drop(fleet);

    std::fs::rename(backup.path().join("dump.rdb"), site.home().join("dump.rdb")).unwrap();
    let _redis = server("redis-server", &site, &["--port", "0", "--unixsocket", "redis.sock"]).await;
    let enable = ["-s", "redis.sock", "config", "set", "appendonly", "yes"];
    assert_eq!(output_of(Command::new("redis-cli").args(enable).current_dir(site.home())), "OK");
    let redis = json!({ "url": format!("unix://{}/redis.sock", site.home().display()) });
    let config = json!({ "coordinator": { "redis": redis, "blobs": site.home().join("blobs") } });
    let site = site.config(config).env("GANTRY_TOKEN", ADMIN);
    let coordinator = site.start(&["coordinator", "--listen", "127.0.0.1:0"]).await;

    let client =
        crate::fixture::site().env("GANTRY_URL", coordinator.address().await).env("GANTRY_TOKEN", token);
    client.gantry(&["items", "diff", text(&worked["id"])]).await.exits(0).says("+by the turn");
    work(&site).await;
    assert_eq!(client.items("wait", &queued, &[]).await.json()["outcome"], "converged");
}
