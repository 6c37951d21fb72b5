//! Turns that misbehave, and what is left of them afterwards.

use gantry_proto::v1;

use crate::fixture::*;

#[tokio::test]
async fn a_turn_ends_with_its_main_process_and_the_next_starts_clean() {
    let site = site().config("worker: { slots: 1 }");
    let _up = site.start(&["up"]).await;
    let mess = "(trap '' TERM; while :; do echo late >> late; done) & mkdir -p locked/in; touch locked/in/x; chmod 000 locked/in locked
                (cd /checkout; for level in $(seq 300); do mkdir deep; cd deep; done); rm README.md; chmod 500 .; exit 7";
    let repo = repo(command("true"), &[]);
    let run =
        async |script| site.run(&repo, &["--lanes", &site.file("lanes.yaml", lanes(command(script)))]).await;
    for _ in 0..2 {
        run(mess).await.exits(1).says("exited with 7");
        let item = run("ls -A > /tmp/listing; mv /tmp/listing listing").await.exits(0).json();
        assert_eq!(repo.show(text(&item["commit"]), "listing"), ".agents\n.git\nREADME.md");
    }
}

#[tokio::test]
async fn many_repositories_keep_few_containers_and_a_checkout_that_lost_its_own_starts_clean() {
    let site = site().config("worker: { slots: 4 }");
    let _up = site.start(&["up"]).await;
    let lane = command("test ! -e left; test -s README.md; touch left; : > README.md");
    let repos: Vec<_> = (0..14).map(|_| repo(lane.clone(), &[(".gitignore", "left\n")])).collect();
    for repo in repos.iter().chain([&repos[0], &repos[0]]) {
        site.run(repo, &[]).await.exits(0);
    }
    eventually("all but 24 containers to go", async || (site.containers().len() <= 24).then_some(())).await;
}

#[tokio::test]
async fn a_turn_that_exhausts_a_resource_is_stopped_with_the_cause_named() {
    let site = site().config("worker: { memory: 64MiB, processes: 64, disk: 20MiB }");
    let _up = site.start(&["up"]).await;
    for (script, cause) in [
        ("x=x; while :; do x=$x$x; done", "memory"),
        ("for n in $(seq 200); do sleep 600 & done; wait", "processes"),
        ("for n in $(seq 30); do dd if=/dev/zero of=fill$n bs=1M count=1; done; sleep 600", "disk"),
    ] {
        let item = site.run(&repo(command(script), &[(".gitignore", "fill*\n")]), &[]).await.exits(1).json();
        assert_has(&item["reason"], cause);
    }
}

#[tokio::test]
async fn a_worker_with_a_full_disk_takes_no_job_and_says_why() {
    let site = site().config("worker: { min_free_disk: 1000000GiB }");
    let _up = site.start(&["up"]).await;
    site.run(&repo(command("true"), &[]), &["--detach"]).await.exits(0);
    let item =
        site.item_where("the reason", |item| text(&item["waiting_for"]).contains("takes no jobs")).await;
    assert_has(&item["waiting_for"], "min_free_disk");
    assert_eq!(item["state"], "ready");
}

#[tokio::test]
async fn large_binary_output_is_capped_with_a_marker() {
    let lane = with(
        scripted("if told 'checks failed'; then touch mended; else touch made; fi"),
        json!({ "checks": { "noisy": "test -f mended || { head -c 90000000 /dev/urandom; exit 1; }" } }),
    );
    let (site, _model) = site_with_model().await;
    let item = site
        .run(&repo(lane, &[]), &["--body-file", &site.file("body", "é".repeat(120_000))])
        .await
        .exits(0)
        .json();
    assert_eq!(item["turns"], 2);
    assert!(site.log(&item, "feedback_sent").await[0].to_string().len() < 100_000);
    let blobs = std::process::Command::new("grep")
        .args(["-rlaE", r"\[.*(cut|left out|omitted).*\]"])
        .arg(site.home().join("coordinator/blobs"))
        .output()
        .unwrap();
    assert!(blobs.status.success(), "no stored output has a marker");
}

#[tokio::test]
async fn an_agent_is_judged_from_outside() {
    let model = Model::start(|_| Reply::error(400, &[], "malformed")).await;
    let site = site().model(&model);
    let _up = site.start(&["up"]).await;
    let call = r#"wget -qO- --post-data '{"model":"m","max_tokens":1,"messages":[]}' $ANTHROPIC_BASE_URL/v1/messages || true"#;

    let boasts = repo(scripted(&format!("{call}; touch made; echo success")), &[]);
    let item = site.run(&boasts, &[]).await.exits(1).says("400").json();
    assert_eq!(item["outcome"], "error");

    let silent = repo(
        with(
            scripted("if told 'Try the other way'; then touch mended; else touch begun; sleep 600; fi"),
            json!({ "budgets": { "max_idle": "4s" } }),
        ),
        &[],
    );
    let item = site.run(&silent, &[]).await.exits(1).says("no traffic, output or file activity").json();
    site.items("resume", &item, &["--guidance", "Try the other way"]).await.exits(0);
    let item = site.items("wait", &item, &[]).await.exits(0).json();
    assert_eq!(silent.changes(text(&item["commit"])), ["A begun", "A mended"]);
}

#[tokio::test]
async fn cancelled_jobs_and_a_killed_worker_leave_nothing_and_spare_the_neighbour() {
    let (neighbour, site) = (site(), site());
    let (_neighbour_up, up) = (neighbour.start(&["up"]).await, site.start(&["up"]).await);
    let repo = repo(command("echo begun; sleep 600"), &[]);
    let is_running = |item: &Value| item["state"] == "running";
    neighbour.run(&repo, &["--detach"]).await.exits(0);
    neighbour.item_where("the neighbour's turn", is_running).await;
    let theirs = eventually("its container", async || neighbour.containers().pop()).await;

    let mut operator = site.operator().await;
    let mut ids = Vec::new();
    for _ in 0..40 {
        ids.push(operator.submit(crate::api::request(&repo)).await.unwrap().into_inner().id);
    }
    for id in ids {
        site.item_where("a running item", is_running).await;
        operator.cancel(v1::ItemRequest { id }).await.unwrap();
    }
    assert!(site.list().await.iter().all(|item| item["state"] == "closed"));

    let last = site.run(&repo, &["--detach"]).await.exits(0).json();
    site.item_where("a last turn", is_running).await;
    up.kill();
    let up = site.start(&["up"]).await;
    site.items("cancel", &last, &[]).await.exits(0);
    drop(up);
    assert_eq!(site.containers(), [""; 0]);
    assert!(neighbour.containers().contains(&theirs));
    assert!(neighbour.list().await.iter().all(is_running));
}

#[tokio::test]
async fn a_worker_that_is_not_root_cleans_up_too() {
    let mess = "mkdir -p locked/in; touch locked/in/x; chmod 000 locked/in locked .git; exit 7";
    let lanes = json!({ "version": 1, "lanes": { "mess": command(mess), "look": command("test ! -e locked; ls .git/HEAD > made") } });
    let (repo, tools) = (Repo::new(&[(Repo::LANES, &lanes.to_string())]), Repo::new(&[]));
    // Root becomes an ordinary member of Docker's group. Anyone else is one already.
    let demote = "[ $(id -u) = 0 ] || exec \"${0%/*}/gantry\" \"$@\"
        exec setpriv --reuid 65534 --regid 65534 --groups $(stat -c %g /var/run/docker.sock) \"${0%/*}/gantry\" \"$@\"";
    tools.write("demoted", format!("#!/bin/sh\n{demote}\n"));
    let site = Site::new(tools.path().join("demoted")).config("worker: { slots: 1 }");
    let (program, state) = (env!("CARGO_BIN_EXE_gantry"), site.home().with_file_name(""));
    tools.shell(&format!(
        "cp {program} .; [ $(id -u) != 0 ] || chown -R 65534:65534 . {} {}",
        repo.name(),
        state.display()
    ));
    let _up = site.start(&["up"]).await;
    for _ in 0..2 {
        site.run(&repo, &["--lane", "mess"]).await.exits(1).says("exited with 7");
        site.run(&repo, &["--lane", "look"]).await.exits(0);
    }
}
