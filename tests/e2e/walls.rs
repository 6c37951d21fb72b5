//! What a turn can see and reach, shown from inside one.

use std::net::TcpListener;

use crate::fixture::*;

#[tokio::test]
async fn a_turn_has_no_network_no_privilege_no_other_mount_and_no_secret() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let survey = format!(
        "mkdir seen; cd seen
         ls /sys/class/net > interfaces; tail -n +2 /proc/net/route > routes
         python3 -c 'import socket; print(socket.socket().connect_ex((\"localhost\", {})))' > dialled
         id -u > user; grep -E '^(Cap(Eff|Prm|Bnd)|NoNewPrivs)' /proc/self/status > privileges
         git remote -v > remotes
         {{ env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline ../.git/config; find /gantry/run /home /tmp /etc /run -type f -size -200k -exec cat {{}} +; }} 2>&1 | tr -cd '[:print:]\\n' | gzip > everything.gz
         env",
        listener.local_addr().unwrap().port()
    );
    let model = Model::start(move |request| {
        if request.tool_results.is_empty() { Reply::shell(&survey).hang() } else { Reply::text("Done.") }
    })
    .await;
    let source = repo(claude(), &[]);
    let forge = TestForge::create(Kind::Gitea, source.path()).await;
    let number = forge.open_issue(Person::Writer, "Look around", "").await;
    let site = site().model(&model).env("GITEA_URL", forge.url()).env("GITEA_TOKEN", forge.token());
    let up = site.start(&["up", "--log", "debug"]).await;
    let item = site
        .gantry(&["run", &format!("{}#{number}", forge.name()), "--detach", "--format", "json"])
        .await
        .exits(0)
        .json();

    model.wait_for(|_| true).await;
    let inspected =
        std::process::Command::new("docker").arg("inspect").args(site.containers()).output().unwrap().stdout;
    let inspected: Vec<Value> = serde_json::from_slice(&inspected).unwrap();
    assert!(!inspected.is_empty());
    for container in &inspected {
        let binds: Vec<_> =
            container["Mounts"].as_array().unwrap().iter().filter(|mount| mount["Type"] == "bind").collect();
        assert_eq!(binds.iter().map(|mount| text(&mount["Destination"])).collect::<Vec<_>>(), ["/checkout"]);
        assert!(
            ["Memory", "PidsLimit"].iter().all(|limit| container["HostConfig"][limit].as_u64() > Some(0))
        );
        assert!(
            ["NanoCpus", "CpuQuota"].iter().any(|limit| container["HostConfig"][limit].as_u64() > Some(0))
        );
    }
    model.release();
    let item = site.items("wait", &item, &[]).await.exits(0).json();

    source.shell(&format!(
        "git fetch -q {} {} && git checkout -q FETCH_HEAD",
        forge.direct_url(),
        text(&item["branch"])
    ));
    let seen = |name: &str| source.show("HEAD", &format!("seen/{name}"));
    assert_eq!((&*seen("interfaces"), &*seen("routes"), &*seen("remotes")), ("lo", "", ""));
    assert_eq!(seen("dialled"), "111", "connection refused, by the container's own loopback");
    assert!(listener.accept().is_err());
    assert_ne!(seen("user"), "0");
    assert_eq!(
        seen("privileges").split_whitespace().skip(1).step_by(2).collect::<Vec<_>>(),
        ["0000000000000000", "0000000000000000", "0000000000000000", "1"]
    );

    let everything = source.shell("gunzip -c seen/everything.gz");
    assert_has(&everything, "ANTHROPIC_BASE_URL=http://127.0.0.1");
    let places = [
        everything,
        json!(inspected).to_string(),
        site.trajectory(&item).await,
        up.printed(),
        source.git(&["log", "-p", "-1"]),
        format!("{:?}", forge.pulls().await),
    ];
    for canary in [forge.token(), model::KEY] {
        places.iter().for_each(|place| assert!(!place.contains(canary)));
        let in_state = std::process::Command::new("grep")
            .args(["-rlF", "-D", "skip", canary])
            .arg(site.home())
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&in_state.stdout), "");
    }
}

#[tokio::test]
async fn a_check_has_no_gateway_and_nothing_that_a_turn_left() {
    let turn =
        "echo kept > kept; echo built > ignored; echo x > /tmp/left; echo x > $HOME/left; echo x > .git/left";
    let check = "test -f kept && for left in ignored /tmp/left $HOME/left .git/left; do test ! -e $left || exit 1; done &&
                 test -z \"$(netstat -ltn | grep LISTEN)$ANTHROPIC_BASE_URL\" && ! grep -rq 'Mend the sample' /gantry/run";
    let repo = repo(
        with(scripted(turn), json!({ "checks": { "clean": check }, "budgets": { "max_turns": 1 } })),
        &[(".gitignore", "ignored\n")],
    );
    let (site, _model) = site_with_model().await;
    site.run(&repo, &[]).await.exits(0);
}

#[tokio::test]
async fn only_named_variables_pass_and_never_a_secret() {
    let (site, _model) = site_with_model().await;
    let site = site
        .env("FLAVOUR", "mint")
        .env("OTHER", "unasked")
        .env("COPY", model::KEY)
        .config("coordinator: { ceiling: { env: [FLAVOUR, COPY] } }");
    let _up = site.start(&["up"]).await;
    let passing = |name| {
        repo(with(command("echo \"$FLAVOUR $OTHER\" > seen"), json!({ "run": { "env": [name] } })), &[])
    };

    let repo = passing("FLAVOUR");
    assert_eq!(repo.show(text(&site.run(&repo, &[]).await.exits(0).json()["commit"]), "seen"), "mint");
    for name in ["OTHER", "COPY"] {
        assert_eq!(
            site.run(&passing(name), &[]).await.exits(1).says(name).json()["outcome"],
            "operator_error"
        );
    }
}

#[tokio::test]
async fn a_known_secret_is_redacted_even_when_it_is_printed_in_pieces() {
    let (site, _model) = site_with_model().await;
    let (start, end) = model::KEY.split_at(12);
    let item = site
        .run(&repo(command(&format!("printf 'key {start}'; usleep 50000; echo {end}; exit 3")), &[]), &[])
        .await
        .exits(1)
        .json();
    let record = site.trajectory(&item).await + &item.to_string();
    assert_has(&record, "key ");
    assert_lacks(&record, model::KEY);
}
