use gantry_proto::v1::{Service, Setup};
use gantry_testkit::packages::{HOSTS, Language, Packages};

use super::*;
use crate::{Size, StartError, eviction};

fn setup(bench: &Bench, commands: &[&str]) -> Option<Setup> {
    let (commit, commands) =
        (bench.origin.source().head, commands.iter().map(|command| command.to_string()).collect());
    Some(Setup {
        key: "key".into(),
        commit,
        commands,
        allow_hosts: HOSTS.map(String::from).into(),
        timeout_ms: DEADLINE.as_millis() as u64,
    })
}

async fn restart(bench: Bench, settings: Settings) -> Bench {
    bench.close().await;
    let Bench { runner, origin, state } = bench;
    drop(runner);
    // A program that another test is starting holds a copy of the lock until its `exec`.
    let start = async || match Runner::start(settings.clone(), state.path()).await {
        Err(StartError::Locked(_)) => None,
        started => Some(started.unwrap()),
    };
    Bench { runner: eventually("the state folder's lock", start).await, origin, state }
}

/// Ends the worker, and has its next run evict every cache.
async fn close_and_evict(bench: Bench) {
    let bench = restart(bench, Settings { cache: Size(0), ..Settings::default() }).await;
    let runner = &bench.runner;
    assert_eq!(eviction::trim(runner).await, 0);
    assert_eq!(children(&runner.state.sources).chain(children(&runner.state.environments)).count(), 0);
    let engine = &runner.factory.engine;
    let own = bollard::query_parameters::ListImagesOptions { filters: engine.own(), ..Default::default() };
    assert_eq!(engine.docker.list_images(Some(own)).await.unwrap(), []);
}

#[tokio::test]
async fn set_up_runs_once_and_no_job_changes_what_it_left() {
    let bench = Bench::new(Settings::default()).await;
    bench.origin.commit("echo source > b");
    let setup = setup(
        &bench,
        &[
            "[ ! -e /gantry/run/task.md ] && echo tool > /bin/installed && mkdir ~/cache && echo cached > ~/cache/x",
            "mkdir out; cat a b > out/built; chmod 0 out; echo dropped > a; touch stray; grep -c localhost /etc/hosts",
        ],
    );
    bench.origin.commit("echo changed > b");
    let script = r#"cat /bin/installed ~/cache/x out/built a; ls; env | grep -ic -e proxy -e gantry/run
        [ a -ot out/built ] && [ ! b -ot out/built ] && echo only b is new
        echo spoiled | tee ~/cache/x out/built out/more > /dev/null && : > .gitignore"#;
    let run = async |bench: &Bench| {
        let outcome = bench.run(script, |job| environment(job).setup = setup.clone()).await;
        assert_eq!(
            outcome.ends("exit 0").output(),
            "tool\ncached\none\nsource\none\na\nb\nout\n0\nonly b is new"
        );
        assert_eq!(
            outcome.changes,
            ["File .gitignore ", "File out/built spoiled\n", "File out/more spoiled\n"]
        );
        outcome.result.ran_setup
    };
    let (first, second) = tokio::join!(run(&bench), run(&bench));
    assert!(first != second && !run(&bench).await);

    let bench = restart(bench, Settings::default()).await;
    assert!(!run(&bench).await);
    close_and_evict(bench).await;
}

#[tokio::test]
async fn dependencies_come_through_the_proxy_and_work_offline() {
    let (packages, mut settings) = (Packages::start(None).await, Settings::default());
    (settings.egress.mirrors, settings.egress.proxy) = (packages.mirrors(), Some(String::new()));
    let bench = Bench::new(settings).await;
    let root = bench.origin.sh("pwd");
    for (path, content) in packages.project(Language::Rust) {
        let path = std::path::Path::new(&root).join(path);
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, content)).unwrap();
    }
    bench.origin.commit("echo /target > .gitignore");
    let run = async |script, key: &str, commands| {
        let setup = setup(&bench, commands).map(|setup| Setup { key: key.into(), ..setup });
        bench
            .run(script, |job| (environment(job).image, environment(job).setup) = (TOOLCHAINS.into(), setup))
            .await
    };

    let (built, refused) = tokio::join!(
        run("cargo test --offline", "good", &["cargo test --no-run"]),
        run("true", "bad", &["echo why; curl -sf https://unlisted.invalid"]),
    );
    assert!(!built.ends("exit 0").output().contains("Compiling"), "{}", built.output());
    assert!(
        refused
            .ends("Setup: the set-up command")
            .end()
            .ends_with("refused unlisted.invalid (see `egress.allow`)\nwhy")
    );
    assert_eq!(refused.result.denied_hosts, ["unlisted.invalid"]);
    close_and_evict(bench).await;
}

#[tokio::test]
async fn a_service_starts_fresh_and_shares_only_the_loopback() {
    let bench = Bench::new(Settings::default()).await;
    let run = async |script, server: &str| {
        let (env, ready) =
            ([("WORD".into(), "served".into())].into(), "wget -qO- localhost:8000/word".into());
        let service = Service { name: "web".into(), image: BUSYBOX.into(), env, argv: shell(server), ready };
        bench.run(script, |job| (environment(job).services, job.keep_changes) = (vec![service], false)).await
    };
    let server =
        "sleep 0.2; echo $WORD $(ls /sys/class/net /checkout 2> /dev/null) >> word; exec httpd -f -p 8000";
    let (ask, short_lived) =
        ("wget -qO- localhost:8000/word; ls /word 2> /dev/null", server.replace("exec", "timeout 2"));
    let (first, second, broken, lost) = tokio::join!(
        run(ask, server),
        run(ask, server),
        run("true", "echo no data; exit 4"),
        run("while wget -qO- localhost:8000/word; do sleep 0.1; done; sleep 4; exit 1", &short_lived),
    );
    assert_eq!([first.ends("exit 1").output(), second.output()], ["served /sys/class/net: lo"; 2]);
    broken.ends("Service: the service `web` exited with code 4\n");
    lost.ends("Service: the service `web` exited");
    bench.close().await;
}

#[tokio::test]
async fn set_up_and_jobs_agree_on_their_home_and_see_only_their_share_of_the_cores() {
    let bench = Bench::new(Settings { cpus: 1.0, ..Settings::default() }).await;
    let home = r#"$(awk -F: "\$3 == $(id -u) { print \$6 }" /etc/passwd)"#;
    let setup = setup(&bench, &[&format!("nproc > {home}/cores")]);
    let script = format!("cat {home}/cores; nproc");
    let outcome = bench
        .run(&script, |job| (environment(job).image, environment(job).setup) = (TOOLCHAINS.into(), setup))
        .await;
    assert_eq!(outcome.ends("exit 0").output(), "1\n1");
    close_and_evict(bench).await;
}
