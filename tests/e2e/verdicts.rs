//! A check says what CI would, a rule covers what its writer meant, and a breakdown is blamed on its cause.

use crate::fixture::*;

#[tokio::test]
async fn a_script_fails_at_its_first_failing_line_as_in_ci() {
    let site = site();
    let _up = site.start(&["up"]).await;
    for image in [BUSYBOX, "gantry/agent"] {
        let lane = |more| with(with(command("touch made"), json!({ "run": { "image": image } })), more);
        for script in ["false\ntrue\n", "false | cat"] {
            let item = site
                .run(&repo(lane(json!({ "checks": { "test": script } })), &[]), &[])
                .await
                .exits(1)
                .json();
            assert_eq!(item["checks"][0]["status"], "fail");
        }
        site.run(&repo(lane(json!({ "run": { "setup": ["false\ntrue"] } })), &[]), &[])
            .await
            .exits(1)
            .says("set-up command");
        let reviewed = lane(json!({ "review": { "reviewers": { "strict": { "command": "false\ntrue" } } } }));
        site.run(&repo(reviewed, &[]), &[]).await.exits(1).says("failed review");
    }
}

#[tokio::test]
async fn what_the_base_runs_and_the_change_breaks_goes_back_to_the_agent() {
    let (site, _model) = site_with_model().await;
    let site = site.config(json!({ "worker": { "memory": "128MiB" } }));
    let _up = site.start(&["up"]).await;
    for (broken, told, more) in [
        ("ecoh hello", "not found", json!({})),
        (
            "while :; do echo round; sleep 0.2; done",
            "ran out of time",
            json!({ "checks": { "app": { "timeout": "3s" } } }),
        ),
        ("sleep 600", "no traffic, output", json!({ "budgets": { "max_idle": "4s" } })),
        ("tail /dev/zero", "out of memory", json!({})),
    ] {
        let check = json!({ "checks": { "app": { "command": "eval \"$(cat app)\"" } } });
        let agent = scripted(&format!(
            "if told '{told}'; then echo 'echo mended' > app; else echo '{broken}' > app; fi"
        ));
        let lane = with(with(agent, check), more);
        let item = site.run(&repo(lane.clone(), &[("app", "true\n")]), &[]).await.exits(0).json();
        assert_eq!(item["turns"], 2, "{broken}");

        let item = site
            .run(&repo(lane, &[("app", &format!("{broken} \n"))]), &[])
            .await
            .exits(1)
            .says("with or without the change")
            .json();
        assert_eq!((text(&item["outcome"]), &item["turns"]), ("operator_error", &json!(1)), "{broken}");
    }
}

#[tokio::test]
async fn an_idle_set_up_is_stopped() {
    let lane = with(
        command("touch made"),
        json!({ "run": { "setup": ["sleep 600"] }, "budgets": { "max_idle": "2s" } }),
    );
    site().run(&repo(lane, &[]), &[]).await.exits(1).says("no traffic, output or file activity for 2s");
}

#[tokio::test]
async fn a_new_finding_that_repeats_an_old_ones_words_is_not_forgiven() {
    let site = site();
    let _up = site.start(&["up"]).await;
    for (edit, status) in [("sed -i '1i header' code", "known"), ("echo TODO >> code", "fail")] {
        let lane = with(
            command(edit),
            json!({ "forgive_base_failures": true, "checks": { "lint": "! grep -Hn TODO code" } }),
        );
        let item = site.run(&repo(lane, &[("code", "TODO\nTODO\n")]), &[]).await.json();
        assert_eq!(item["checks"][0]["status"], status, "{edit}");
    }
}

#[tokio::test]
async fn a_restricting_pattern_covers_all_that_gitignore_would_and_one_that_matches_nothing_is_named() {
    let files = [
        "deploy/prod/a.yaml",
        "apps/web/deploy/b.yaml",
        "apps/web/key.pem",
        "app/[id]/page.tsx",
        "docs/a.md",
    ];
    for pattern in [
        "deploy",
        "deploy/",
        "/deploy",
        "deploy/*",
        "*.pem",
        "apps/*/deploy",
        "**/web",
        "deploy  ",
        "app/[id]",
        "dep?oy",
        "deplyo",
    ] {
        let repo = repo(with(command("true"), json!({ "pr": { "protected_paths": [pattern] } })), &[]);
        repo.git(&["checkout", "-qb", "change"]);
        repo.commit(&files.map(|file| (file, "text\n")));
        let gate = site()
            .gantry_in(repo.path(), &["gate", "--base", "main", "--head", "HEAD", "--format", "json"])
            .await
            .json();
        let refused = gate["paths"].as_array().unwrap().iter().filter(|path| path["decision"] == "refused");
        let refused: Vec<_> = refused.map(|path| text(&path["path"])).collect();
        let ignored = match pattern {
            "app/[id]" => "app/[id]/page.tsx".into(),
            _ => repo.shell(&format!(
                "echo '{pattern}' > .git/patterns; git ls-files -ci --exclude-from=.git/patterns"
            )),
        };
        assert_eq!(refused, Vec::from_iter(ignored.lines()), "{pattern}");

        let checked = site().gantry_in(repo.path(), &["lanes", "check"]).await.exits(0);
        assert_eq!(
            checked.stdout.contains(&format!("`{pattern}` matches no file")),
            refused.is_empty(),
            "{checked:?}"
        );
    }
    let malformed = lanes(with(command("true"), json!({ "pr": { "protected_paths": ["deploy/[a"] } })));

    let site = site();
    site.gantry(&["lanes", "check", &site.file("lanes.yaml", malformed)]).await.exits(30).says("deploy/[a");
}

#[tokio::test]
async fn either_spelling_of_a_yaml_file_is_read_and_both_together_are_refused() {
    let (site, short) = (site(), Repo::LANES.replace(".yaml", ".yml"));
    let repo = Repo::new(&[(&short, &lanes(command("touch made")))]);
    std::fs::write(site.home().join("config.yml"), "coordinator: { ceiling: { protected_paths: [made] } }")
        .unwrap();
    site.gantry_in(repo.path(), &["lanes", "check"]).await.exits(0).says("lanes.yml: valid");
    site.run(&repo, &[]).await.exits(1).says("protected_paths made");

    repo.commit(&[(Repo::LANES, &lanes(command("touch made")))]);
    site.gantry_in(repo.path(), &["lanes", "check"]).await.exits(30).says("lanes.yml exists too");
    site.run(&repo, &[]).await.exits(30).says("lanes.yml exists too");
    site.config("{}").gantry(&["items", "ls"]).await.exits(30).says("config.yml exists too");
}
