//! Lanes, harnesses and ceilings: each layer can only tighten the one above.

use crate::fixture::*;

const MANIFEST: &str = ".agents/harness/plugin.json";

pub fn manifest(more: Value) -> String {
    with(json!({ "$schema": "plugin.schema.json", "name": "demo", "version": "1.0.0" }), more).to_string()
}

pub fn sensor(command: &str) -> Value {
    json!({ "source": { "command": command }, "output": { "format": "text" } })
}

fn harnessed(harness: &str, more: Value) -> Value {
    json!({ "run": { "ynh": with(json!({ "harness": harness }), more) } })
}

#[tokio::test]
async fn files_written_for_ynf_and_ynh_work_unchanged() {
    let lanes = "\u{feff}# Saved on Windows — naïvely.\r\nversion: 1\r\ndefaults:\r\n  executor: process\r\n  pr: &rules\r\n    review_paths: ['api/**']\r\n\
        lanes:\r\n  tidy:\r\n    kind: originate\r\n    intake:\r\n      - github.search: 'is:issue is:open label:tidy'\r\n        every: 5m\r\n\
        \x20   run:\r\n      ynh:\r\n        harness: .\r\n        focus: tidy\r\n        auto_approve: edits\r\n        model: scripted-model\r\n\
        \x20       sensor_scope: { lint: 'ls ./{label.pkg}/' }\r\n    pr:\r\n      <<: *rules\r\n    when: { converged: open_pr }\r\n";
    let plugin = manifest(json!({
        "agent": { "max_turns": 3 },
        "focuses": { "tidy": { "prompt": "Tidy with a light hand." } },
        "sensors": {
            "lint": with(sensor("ls ./"), json!({ "version_command": "echo lint 7.1" })),
            "style": with(sensor("echo untidy; exit 1"), json!({ "tolerance": "advisory" })),
        },
    }));
    let repo = Repo::new(&[
        (Repo::LANES, lanes),
        (MANIFEST, &format!("\u{feff}// Tidying: lightly.\r\n{plugin}\r\n")),
        ("AGENTS.md", "Always wear a hat.\n"),
    ]);
    let model = Model::start(|request| {
        if request.tool_results.is_empty() { Reply::write("api/new", "new\n") } else { Reply::text("Done.") }
    })
    .await;
    let site = site().model(&model);
    site.gantry_in(repo.path(), &["lanes", "check"]).await.exits(0).says("executor");
    let shown = site.gantry_in(repo.path(), &["lanes", "show", "--label", "pkg:api"]).await.exits(0);
    assert!(
        shown.stdout.lines().any(|line| line.contains("max_turns") && line.contains("plugin.json")),
        "{shown:?}"
    );

    let body = site.file("body", "\u{feff}Première ligne\r\n\r\n- [ ] it is tidy\r\n");
    let item = site.run(&repo, &["--label", "pkg:api", "--body-file", &body]).await.exits(0).json();

    let request = &model.requests()[0];
    assert_eq!(
        (&*request.model, request.system.matches("Always wear a hat.").count()),
        ("scripted-model", 1)
    );
    assert!(request.tools.contains(&"Write".into()) && !request.tools.contains(&"Bash".into()));
    ["Tidy with a light hand.", "> Première ligne\n> \n> - [ ] it is tidy\n"]
        .iter()
        .for_each(|part| assert_has(&request.prompt, part));
    let statuses: Vec<_> = item["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (text(&it["name"]), text(&it["status"])))
        .collect();
    assert_eq!(statuses, [("lint", "pass"), ("style", "reported")]);
    assert_has(&item["held"], "api/new");
    assert_eq!(item["harness_commit"], item["policy_commit"]);
    assert_has(json!(site.log(&item, "sensor_result").await), "lint 7.1");
}

#[tokio::test]
async fn a_lane_that_asks_for_too_much_ends_before_anything_runs_and_disables_only_itself() {
    let (site, model) = site_with_model().await;
    let ceiling = json!({ "images": ["gantry/*"], "providers": ["anthropic"], "budgets": { "max_tokens": 1000 }, "setup_hosts": { "allow": ["mirror.invalid"] } });
    let site = site.config(json!({ "coordinator": { "ceiling": ceiling } }));
    let _up = site.start(&["up"]).await;
    let greedy = [
        ("turns", harnessed(".", json!({ "budgets": { "max_turns": 20 } })), "12"),
        ("scope", harnessed(".", json!({ "sensor_scope": { "test": "true" } })), "sensor_scope"),
        ("image", with(command("true"), json!({ "run": { "image": "elsewhere/any" } })), "elsewhere/any"),
        ("provider", json!({ "run": { "agent": { "vendor": "codex" } } }), "openai"),
        ("tokens", with(claude(), json!({ "budgets": { "max_tokens": 1001 } })), "1000"),
        (
            "hosts",
            with(
                command("true"),
                json!({ "run": { "setup": "true", "egress": { "allow": ["other.invalid"] } } }),
            ),
            "other.invalid",
        ),
    ];
    let mut all = json!({ "version": 1, "lanes": { "modest": command("touch made") } });
    greedy.iter().for_each(|(name, lane, _)| all["lanes"][name] = lane.clone());
    let plugin =
        manifest(json!({ "agent": { "max_turns": 12 }, "sensors": { "test": sensor("go test ./...") } }));
    let repo = Repo::new(&[(Repo::LANES, &all.to_string()), (MANIFEST, &plugin)]);

    for (name, lane, cause) in greedy {
        for arguments in [["--lane", name], ["--lanes", &site.file("inline.yaml", lanes(lane))]] {
            let item = site.run(&repo, &arguments).await.exits(1).says(cause).json();
            assert_eq!((text(&item["outcome"]), &item["turns"]), ("operator_error", &json!(0)));
            assert_eq!(item["harness_commit"].is_string(), matches!(name, "turns" | "scope"));
        }
    }
    assert!(model.requests().is_empty() && site.containers().is_empty());
    site.run(&repo, &["--lane", "modest"]).await.exits(0);
    site.gantry(&["lanes", "check", "--repo", repo.name()])
        .await
        .exits(30)
        .says("lanes.turns")
        .says("lanes.hosts");
}

#[tokio::test]
async fn a_harness_is_pinned_by_tag_or_commit_and_a_moved_tag_waits_for_an_operator() {
    let harness = Repo::new(&[
        (MANIFEST, &manifest(json!({ "sensors": { "made": sensor("sh $YNH_HARNESS_DIR/made.sh") } }))),
        ("made.sh", "test -f made"),
    ]);
    let first = harness.git(&["rev-parse", "HEAD"]);
    harness.git(&["tag", "-am", "First", "v1"]);
    let model = Model::turns(&[("touch made", "Done.")]).await;
    let (site, repo) = (site().model(&model), Repo::new(&[]));
    let _up = site.start(&["up"]).await;
    let pin = |reference: &str| format!("file://{}@{reference}", harness.name());
    let run = async |reference| {
        site.run(&repo, &["--lanes", &site.file("lanes.yaml", lanes(harnessed(&pin(reference), json!({}))))])
            .await
    };

    assert_eq!(run("v1").await.exits(0).json()["harness_commit"], first);
    assert_eq!(run("main").await.exits(1).says("a branch, which can move").json()["harness_commit"], first);

    let second = harness.commit(&[("made.sh", "true")]);
    harness.git(&["tag", "-f", "v1"]);
    assert_eq!(run(&first).await.exits(0).json()["harness_commit"], first);
    let stopped =
        run("v1").await.exits(1).says(&format!("gantry lanes accept {} {second}", pin("v1"))).json();
    assert_eq!((text(&stopped["outcome"]), text(&stopped["harness_commit"])), ("operator_error", &*second));
    site.gantry(&["lanes", "accept", &pin("v1"), &second]).await.exits(0);
    site.items("retry", &stopped, &[]).await.exits(0);
    site.items("wait", &stopped, &[]).await.exits(0);
}

#[tokio::test]
async fn labels_are_validated_and_guards_decide_who_starts() {
    let lane = json!({ "run": { "command": { "argv": ["touch", "{label.pkg}"] } }, "guards": { "eligible": "!facts.ticket.labels.exists(l, l == 'blocked')" } });
    let (site, repo) = (site(), repo(with(command(""), lane), &[]));
    let _up = site.start(&["up"]).await;
    for label in ["pkg:a;touch x", "pkg:../x", "pkg:-rf", "pkg:/etc", "other"] {
        site.run(&repo, &["--label", label]).await.exits(33).says("pkg");
    }
    assert!(site.list().await.is_empty());
    assert_eq!(
        site.run(&repo, &["--label", "pkg:a", "--label", "blocked"]).await.exits(33).json()["state"],
        "ignored"
    );
    assert_eq!(
        repo.changes(text(&site.run(&repo, &["--label", "pkg:a.b"]).await.exits(0).json()["commit"])),
        ["A a.b"]
    );
}

#[tokio::test]
async fn policy_comes_from_the_default_branch_and_the_operator_whatever_is_submitted() {
    let defaults = json!({ "image": BUSYBOX, "lanes": { "version": 1, "lanes": { "shared": { "run": { "command": { "argv": ["touch", "shared"] } } } } } });
    let site = site().config(json!({ "coordinator": { "repositories": [defaults], "ceiling": { "protected_paths": ["deploy/**"] } } }));
    let _up = site.start(&["up"]).await;
    site.run(&Repo::new(&[]), &[]).await.exits(0);

    let committed = json!({ "version": 1, "defaults": { "pr": { "protected_paths": ["billing/**"] } }, "lanes": { "fix": command("true") } });
    let repo = Repo::new(&[(Repo::LANES, &committed.to_string())]);
    repo.write(Repo::LANES, "not committed");
    for folder in ["billing", "deploy"] {
        let lane = with(
            command(&format!("mkdir {folder}; touch {folder}/x")),
            json!({ "pr": { "protected_paths": [] } }),
        );
        site.run(&repo, &["--lane", "fix", "--lanes", &site.file("lanes.yaml", lanes(lane))])
            .await
            .exits(1)
            .says(&format!("{folder}/x"));
    }
}

#[tokio::test]
async fn publishing_gates_again_under_current_policy() {
    let model = hanging_model("touch made").await;
    let (site, repo) = (site().model(&model), repo(claude(), &[]));
    let tighten = async {
        model.wait_for(|_| true).await;
        repo.commit(&[(
            Repo::LANES,
            &lanes(with(claude(), json!({ "pr": { "protected_paths": ["made"] } }))),
        )]);
        model.release();
    };
    tokio::join!(site.run(&repo, &[]), tighten).0.exits(1).says("under today's rules");
    assert!(repo.proposals().is_empty());
}

#[tokio::test]
async fn outcomes_meet_the_lanes_reactions() {
    let (site, _model) = site_with_model().await;
    let _up = site.start(&["up"]).await;
    let claims = |outcome: &str| {
        let lane = command(&format!(
            r#"touch made; echo '{{"outcome": "{outcome}", "detail": "says so"}}' > /gantry/run/result; exit 5"#
        ));
        with(lane, json!({ "run": { "command": { "result_file": "{run_dir}/result" } } }))
    };
    let never = json!({ "checks": { "never": "echo the same; exit 1" } });
    for (lane, when, state, outcome, turns) in [
        (
            command("exit 3"),
            json!({ "outcome.error": { "retry": 2, "then": "quarantine" } }),
            "quarantined",
            "error",
            3,
        ),
        (
            scripted("told 'earlier attempt'; touch made"),
            json!({ "outcome.error": { "retry": 1, "then": "close" } }),
            "proposed",
            "converged",
            2,
        ),
        (
            with(scripted("echo more >> log"), never),
            json!({ "outcome.stuck": "close" }),
            "closed",
            "stuck",
            5,
        ),
        (claims("aborted"), json!({}), "escalated", "aborted", 1),
        (claims("converged"), json!({}), "proposed", "converged", 1),
        (command("true"), json!({}), "escalated", "converged", 1),
        (command("touch made"), json!({ "converged": "escalate" }), "escalated", "converged", 1),
        (
            scripted("mkdir -p .ynh/baseline/demo; echo {} > .ynh/baseline/demo/lint.json"),
            json!({}),
            "escalated",
            "tamper",
            1,
        ),
    ] {
        let item = site.run(&repo(with(lane, json!({ "when": when })), &[]), &[]).await.json();
        assert_eq!(
            (text(&item["state"]), text(&item["outcome"]), &item["turns"]),
            (state, outcome, &json!(turns)),
            "{item}"
        );
    }
}

#[tokio::test]
async fn lanes_check_reports_every_mistake_at_once() {
    let site = site();
    let file = site.file("lanes.yaml", "version: 1\nlanes:\n  fix:\n    run: { agent: { vendr: claude } }\n    atempts: 2\n    retention: soon\n");
    let checked = site.gantry(&["lanes", "check", &file]).await.exits(30);
    ["lanes.yaml:4", "`vendor`", "lanes.yaml:5", "`attempts`", "lanes.yaml:6"]
        .into_iter()
        .fold(checked, |output, part| output.says(part));
    assert_eq!(
        site.gantry(&["lanes", "check", &file, "--format", "json"]).await.json()["errors"]
            .as_array()
            .unwrap()
            .len(),
        3
    );

    let forge = TestForge::create(Kind::Gitea, repo(claude(), &[]).path()).await;
    let broken = forge.sibling(repo(json!({ "rum": {} }), &[]).path()).await;
    let mut config = enrolled(&forge, json!({}));
    config["coordinator"]["forges"][0]["repositories"] = json!([forge.name(), broken.name()]);
    let checked = site.config(config).gantry(&["lanes", "check", "--all"]).await.exits(30);
    checked.says(&format!("{}: valid", forge.name())).says(&format!("{}: invalid", broken.name()));
}

#[tokio::test]
async fn the_published_schemas_are_current() {
    for name in ["lanes", "plugin", "config"] {
        let published = std::fs::read_to_string(format!(
            "{}/../docs/schemas/{name}.schema.json",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        assert!(site().gantry(&["schema", name]).await.exits(0).stdout == published, "run `make schemas`");
    }
}
