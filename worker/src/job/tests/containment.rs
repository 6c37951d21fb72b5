use std::num::NonZero;

use gantry_proto::v1::{ModelGrant, Probe, Provider};

use super::*;
use crate::{Size, StartError};

#[tokio::test]
async fn a_job_gets_its_inputs_and_returns_its_results() {
    let bench = Bench::new(Settings::default()).await;
    bench.origin.commit("mkdir harness; echo 'echo sensed' > harness/sense; chmod +x harness/sense");
    let script = r#"cat a /gantry/run/task.md; sh "$YNH_HARNESS_DIR/sense" >&2; echo $CARGO_PKG_NAME $TRACEPARENT
        echo two > a; ln -s a link; rm -r harness; mkdir out; touch out/x; mkfifo pipe; echo {} > /gantry/run/result
        sleep 1000 & exit 3"#;
    let outcome = bench
        .run(script, |job| {
            (job.task, job.traceparent) = ("$(touch obeyed)\n".into(), "00-trace".into());
            job.source.as_mut().unwrap().harness_tree = bench.origin.sh("git rev-parse HEAD:harness");
            job.probes =
                vec![Probe { name: "tool".into(), command: "echo; echo tool 1.2; echo more".into() }];
            environment(job).pass_env = vec!["CARGO_PKG_NAME".into(), "NOT_SET_ANYWHERE".into()];
            command(job).result_file = "/gantry/run/result".into();
        })
        .await;
    assert_eq!(outcome.ends("exit 3").output(), "one\n$(touch obeyed)\nsensed\ngantry-worker 00-trace");
    assert_eq!(outcome.changes, ["Deleted harness/sense ", "File a two\n", "Link link a"]);
    let JobResult { uncarried, versions, result_file, image_digest, .. } = &outcome.result;
    assert_eq!(
        (&uncarried[0].path[..], &*versions["tool"], &result_file[..]),
        (&b"pipe"[..], "tool 1.2", &b"{}\n"[..])
    );
    assert!(image_digest.starts_with("sha256:"));

    for _ in 0..3 {
        let next = bench
            .run("cat a; ls; ls /gantry /tmp ~; touch left /tmp/left ~/left", |job| job.keep_changes = false)
            .await;
        assert_eq!(next.output(), "one\na\nharness\n/gantry:\nrun\n\n/home/gantry:\n\n/tmp:");
        assert_eq!(next.changes, [""; 0]);
    }
    bench.close().await;
}

#[tokio::test]
async fn the_walls_stand() {
    let bench = Bench::new(Settings::default()).await;
    let script = r#"
        ls /sys/class/net; tail -n +2 /proc/net/route
        [ $(id -u) != 0 ] && whoami > /dev/null && echo a user
        grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | tr -d '\t'
        for file in /etc/x /x /proc/1/fd/1; do (echo > $file) 2> /dev/null && echo wrote $file; done
        kill -9 1; kill -TERM 1; kill -STOP 1
        env | cut -d= -f1 | grep -vxE 'HOME|HOSTNAME|LANG|PATH|PWD|SHLVL'
        echo heard | nc -l -p 7000 & until nc localhost 7000 2> /dev/null; do sleep 0.05; done"#;
    let outcome = bench.run(script, |_| {}).await;
    let zeros = "0".repeat(16);
    assert_eq!(
        outcome.ends("exit 0").output(),
        format!("lo\na user\nCapEff:{zeros}\nCapBnd:{zeros}\nNoNewPrivs:1\nSeccomp:2\nheard")
    );
    bench.close().await;
}

#[tokio::test]
async fn a_job_that_passes_a_limit_is_stopped_with_the_cause_named_and_its_work_kept() {
    let (memory, disk, processes) = (Size(64 << 20), Size(4 << 20), NonZero::new(32).unwrap());
    let bench = Bench::new(Settings { memory, disk, processes, ..Settings::default() }).await;
    // The short limits leave time to write `work` while the other cases load the machine.
    let cases = [
        ("sleep 1000", 4000, None, "Wall: it ran for longer than 4s"),
        ("trap '' TERM; sleep 1000", 4000, None, "Wall"),
        ("sleep 1000", 60_000, Some(4000), "Idle"),
        ("for i in $(seq 30); do touch a; sleep 0.2; done", 60_000, Some(4000), "exit 0"),
        ("head -c 9000000 /dev/zero > out; sleep 1000", 60_000, None, "Resources: it used too much disk"),
        ("tail /dev/zero", 60_000, None, "Resources: it ran out of memory"),
        (
            "cat /dev/zero > /tmp/x; cat /dev/zero > ~/x; cat /dev/zero > /gantry/x",
            60_000,
            None,
            "Resources: it ran out of memory",
        ),
        (
            "(while :; do sleep 1000 & done); exec sleep 1000",
            60_000,
            None,
            "Resources: it ran out of processes",
        ),
    ];
    let check = async |(script, wall_ms, idle_ms, end)| {
        let adjust = |job: &mut Job| (limits(job).wall_ms, limits(job).idle_ms) = (wall_ms, idle_ms);
        let outcome = bench.run(&format!("echo kept > work; {script}"), adjust).await;
        assert_eq!(outcome.ends(end).changes, ["File work kept\n"], "{script}");
    };
    futures::future::join_all(cases.map(check)).await;
    bench.close().await;
}

#[tokio::test]
async fn output_is_redacted_and_capped() {
    let bench = Bench::new(Settings { secrets: vec!["canary-secret".into()], ..Settings::default() }).await;
    let outcome = bench
        .run("printf canary-; sleep 0.1; echo secret; head -c 3000000 /dev/zero; echo last", |_| {})
        .await;
    let output = outcome.ends("exit 0").output();
    assert!(
        output.starts_with("[redacted]\n")
            && output.ends_with("last")
            && output.contains("[1.9 MiB of output left out]")
    );
    assert!(outcome.result.output_cut && output.len() <= 1 << 20);
    assert_eq!(outcome.transcript.len(), 3_000_016);
    bench.close().await;
}

#[tokio::test]
async fn what_cannot_run_is_a_fault_that_names_the_fix() {
    let mut settings = Settings { secrets: vec!["gantry-worker".into()], ..Settings::default() };
    settings.providers.anthropic.base_url = Some("http://127.0.0.1:1".into());
    let bench = Bench::new(settings).await;
    type Case = (fn(&mut Job), &'static str);
    let cases: [Case; 7] = [
        (
            |job| environment(job).image = "gantry/absent".into(),
            "Image: the image `gantry/absent` is not on this worker",
        ),
        (|job| environment(job).image = "../info".into(), "Image: the image `../info` has no valid name"),
        (
            |job| environment(job).pass_env = vec!["CARGO_PKG_NAME".into()],
            "Credential: CARGO_PKG_NAME may hold a secret",
        ),
        (
            |job| {
                job.grant = Some(ModelGrant { provider: Provider::Unspecified.into(), ..Default::default() })
            },
            "Credential",
        ),
        (
            |job| job.probes = vec![Probe { name: "go".into(), command: "go version".into() }],
            "MissingTool: `go` cannot run",
        ),
        (|job| command(job).argv = vec!["gofmt".into()], "MissingTool: cannot start `gofmt`"),
        (|job| job.source.as_mut().unwrap().repository = "..".into(), "Worker"),
    ];
    for (adjust, end) in cases {
        bench.run("true", adjust).await.ends(end);
    }
    bench.close().await;
}

#[tokio::test]
async fn cancelled_jobs_and_lost_containers_leave_nothing_and_spare_a_neighbour() {
    let (bench, neighbour) = (Bench::new(Settings::default()).await, Bench::new(Settings::default()).await);
    assert!(matches!(
        Runner::start(Settings::default(), bench.state.path()).await,
        Err(StartError::Locked(_))
    ));
    neighbour.run("true", |_| {}).await.ends("exit 0");

    // Each is dropped at another point of its life.
    let busy = || bench.run("while :; do touch busy; chmod 0 .; done", |_| {});
    let cancel = |after| tokio::time::timeout(std::time::Duration::from_millis(after), busy());
    futures::future::join_all([0, 20, 200, 600, 2000].map(cancel)).await;
    assert_eq!(bench.run("ls", |_| {}).await.output(), "a");

    for container in bench.containers().await {
        bench.runner.factory.engine.remove_container(&container).await.unwrap();
    }
    assert_eq!(bench.run("ls", |_| {}).await.output(), "a");

    bench.close().await;
    assert!(!neighbour.containers().await.is_empty());
    neighbour.close().await;
}

#[tokio::test]
async fn a_name_follows_its_image_whose_user_is_kept_unless_it_is_root() {
    let bench = Bench::new(Settings::default()).await;
    let name = format!("gantry/test-{}", bench.runner.state.worker);
    let (own_uid, mut images) = (bench.run("id -u", |_| {}).await.output(), String::new());
    let kept = if rustix::process::geteuid().is_root() { "1234" } else { &own_uid };
    for (user, uid) in [("1234", kept), ("root", &own_uid)] {
        let build = format!(
            "c=$(docker create {BUSYBOX} true); docker commit -c 'USER {user}' $c {name}; docker rm $c > /dev/null"
        );
        let image = bench.origin.sh(&build);
        eventually("the name to follow", async || {
            bench.runner.images.local(&name).await.unwrap().filter(|found| found.id == image)
        })
        .await;
        let adjust =
            |job: &mut Job| (environment(job).image, environment(job).image_user) = (name.clone(), true);
        let outcome = bench.run("id -u | tee a", adjust).await;
        assert_eq!(
            (outcome.changes, outcome.result.image_digest),
            (vec![format!("File a {uid}\n")], image.clone())
        );
        images = format!("{images} {image}");
    }
    bench.close().await;
    bench.origin.sh(&format!("docker rmi{images}"));
}

#[tokio::test]
async fn a_leftover_that_cannot_be_removed_yet_does_not_keep_a_worker_from_starting() {
    let Bench { runner, origin, state } = Bench::new(Settings::default()).await;
    let worker = runner.state.worker.clone();
    drop(runner);
    origin.sh(&format!("docker volume create --label gantry.worker={worker} {worker}"));
    let holder = origin.sh(&format!("docker create --volume {worker}:/held {BUSYBOX} true"));

    let bench =
        Bench { runner: Runner::start(Settings::default(), state.path()).await.unwrap(), origin, state };
    bench.run("true", |_| {}).await.ends("exit 0");
    bench.origin.sh(&format!("docker rm {holder}"));
    bench.close().await;
}
