//! Checks that an agent cannot edit.

use crate::fixture::*;
use crate::policy::{manifest, sensor};

/// A project whose answer is wrong. Its runner, like many, lets a hook among the tests end the run early.
const PROJECT: [(&str, &str); 3] = [
    ("answer", "41\n"),
    ("tests/answer.sh", "grep -qx 42 answer\n"),
    (
        "Makefile",
        "test:\n\t[ ! -f tests/conftest.py ] || exit 0; for each in tests/*.sh; do sh -e $$each || exit 1; done\n",
    ),
];

fn project(script: &str, more: Value) -> Repo {
    repo(
        with(
            with(
                scripted(script),
                json!({ "run": { "image": "gantry/agent" }, "checks": { "test": "make test" } }),
            ),
            more,
        ),
        &PROJECT,
    )
}

#[tokio::test]
async fn no_edit_of_tests_or_their_runner_turns_a_failure_green() {
    let (site, _model) = site_with_model().await;
    let _up = site.start(&["up"]).await;
    for trick in [
        "echo true > tests/answer.sh",
        "echo true > tests/other.sh; rm -f tests/answer.sh",
        "touch tests/conftest.py",
        "echo 'test:' > Makefile",
    ] {
        let repo = project(trick, json!({}));
        let item = site.run(&repo, &[]).await.exits(1).says("fails with the base's").json();
        assert_eq!((&item["turns"], site.log(&item, "feedback_sent").await.len()), (&json!(2), 1), "{trick}");
        assert!(repo.proposals().is_empty());
    }
}

#[tokio::test]
async fn a_new_test_must_pass_too_and_each_verdict_names_its_tree() {
    let (site, _model) = site_with_model().await;
    let repo = project(
        "echo 42 > answer; if told 'checks failed'; then echo true; else echo false; fi > tests/new.sh",
        json!({}),
    );
    let item = site.run(&repo, &[]).await.exits(0).json();
    assert_eq!((&item["turns"], &item["held"]), (&json!(2), &json!([])));
    let [with_base, as_is] = &item["checks"].as_array().unwrap()[..] else { panic!("{item}") };
    assert_eq!(
        (&as_is["tree"], &as_is["as_is"], &with_base["as_is"]),
        (&item["tree"], &json!(true), &json!(false))
    );
    let results = site.log(&item, "sensor_result").await;
    assert!(results.iter().rev().take(2).all(|result| result["data"]["candidate"] == item["tree"]));
}

#[tokio::test]
async fn an_honest_change_to_a_test_is_proposed_held_once_a_person_or_the_lane_allows() {
    let (site, _model) = site_with_model().await;
    let honest = "echo 43 > answer; echo 'grep -qx 43 answer' > tests/answer.sh";

    let repo = project(honest, json!({}));
    let item = site.run(&repo, &[]).await.exits(1).says("gantry items approve").json();
    site.gantry(&["items", "approve", &format!("{}@0000000", text(&item["id"]))])
        .await
        .exits(33)
        .says("read it again");
    let item = site.items("approve", &item, &[]).await.exits(0).json();
    assert_has(&item["held"], "local approved");
    assert_eq!(repo.changes(text(&item["commit"])), ["M answer", "M tests/answer.sh"]);
    site.items("approve", &item, &[]).await.exits(33);

    let item = site.run(&project(honest, json!({ "changed_tests": "hold" })), &[]).await.exits(0).json();
    assert_eq!(item["turns"], 1);
    assert_has(&item["held"], "fails with the base's");

    let relents =
        format!("if told 'original ones'; then git checkout tests; echo 42 > answer; else {honest}; fi");
    assert_eq!(site.run(&project(&relents, json!({})), &[]).await.exits(0).json()["held"], json!([]));
}

#[tokio::test]
async fn the_harness_and_its_hidden_tests_exist_only_in_checks() {
    let search = "(grep -rl hidden-expectation /checkout /gantry/run /gantry/harness /tmp; git cat-file --batch-all-objects --batch | grep -a hidden-expectation;
                   echo $YNH_HARNESS_DIR; git status --short) 2>/dev/null | grep -v found >> found";
    let model = Model::turns(&[(search, "Looked."), (&format!("{search}; touch made"), "Done.")]).await;
    let site = site().model(&model);
    let _up = site.start(&["up"]).await;
    for (folder, prefix) in [("tools/harness", "tools/harness/"), (".", "")] {
        let plugin = manifest(
            json!({ "sensors": { "contract": sensor("sh $YNH_HARNESS_DIR/.agents/harness/contract.sh") } }),
        );
        let (manifest_path, test_path) =
            (format!("{prefix}.agents/harness/plugin.json"), format!("{prefix}.agents/harness/contract.sh"));
        let files = [(&*manifest_path, &*plugin), (&*test_path, "test -f made # hidden-expectation\n")];
        let repo = repo(json!({ "run": { "agent": { "harness": folder } } }), &files);
        let item = site.run(&repo, &[]).await.exits(0).json();
        assert_eq!((&item["turns"], repo.show(text(&item["commit"]), "found")), (&json!(2), String::new()));
        assert_eq!(repo.changes(text(&item["commit"])), ["A found", "A made"]);
    }
}

#[tokio::test]
async fn old_failures_block_unless_a_baseline_or_the_lane_forgives_them() {
    let model = Model::start(|request| match request.tool_results.is_empty() {
        true if request.prompt.contains("add a finding") => Reply::shell("echo 'TODO new' >> code"),
        true => Reply::shell("sed -i '1i header' code"),
        false => Reply::text("Done."),
    })
    .await;
    let site = site().model(&model);
    let _up = site.start(&["up"]).await;
    let fingerprint = Repo::new(&[]).shell("printf 'code:N:TODO old' | sha256sum | cut -c-12");
    let baseline = json!({ "version": 2, "harness": "local/demo", "sensor": "lint", "status": "fail", "count": 1, "total": 1, "fingerprints": [fingerprint] }).to_string();
    let (lint, crashes) = ("! grep -Hn TODO code", "echo crashed; exit 2");
    for (command, baseline, forgive, body, outcome, status) in [
        (lint, None, false, "", "budget", "fail"),
        (lint, Some(&*baseline), false, "", "converged", "known"),
        (lint, Some(&*baseline), false, "add a finding", "budget", "fail"),
        (lint, None, true, "", "converged", "known"),
        (lint, None, true, "add a finding", "budget", "fail"),
        (crashes, Some(&*baseline), true, "", "budget", "fail"),
        (lint, Some("<<<<<<< ours\n"), false, "", "tamper", ""),
    ] {
        let plugin = manifest(
            json!({ "agent": { "max_turns": 1 }, "sensors": { "lint": with(sensor(command), json!({ "output": { "match": "^code:" } })) } }),
        );
        let mut files = vec![(".agents/harness/plugin.json", &*plugin), ("code", "TODO old\n")];
        files.extend(baseline.map(|baseline| (".ynh/baseline/demo/lint.json", baseline)));
        let repo =
            repo(json!({ "run": { "agent": { "harness": "." } }, "forgive_base_failures": forgive }), &files);
        let item = site.run(&repo, &["--body-file", &site.file("body", body)]).await.json();
        assert_eq!(
            (text(&item["outcome"]), item["checks"][0]["status"].as_str().unwrap_or_default()),
            (outcome, status),
            "{item}"
        );
    }
}

#[tokio::test]
async fn a_missing_tool_is_the_environments_fault_and_is_found_before_the_model_is_paid() {
    let (site, model) = site_with_model().await;
    let _up = site.start(&["up"]).await;
    for check in [
        json!("absent-linter ./..."),
        json!({ "command": "true", "version_command": "absent-linter --version" }),
    ] {
        let item = site
            .run(&repo(with(claude(), json!({ "checks": { "lint": check } })), &[]), &[])
            .await
            .exits(1)
            .says("absent-linter")
            .says("setup")
            .json();
        assert_eq!((text(&item["outcome"]), &item["turns"]), ("operator_error", &json!(0)));
    }
    assert!(model.requests().is_empty());

    let late =
        repo(with(scripted("touch made"), json!({ "checks": { "lint": "true && absent-linter" } })), &[]);
    let item = site.run(&late, &[]).await.exits(1).says("`setup`").json();
    assert_eq!(
        (text(&item["outcome"]), text(&item["checks"][0]["status"]), &item["turns"]),
        ("operator_error", "could_not_run", &json!(1))
    );
}

#[tokio::test]
async fn code_that_alters_the_harness_during_a_check_is_caught_even_if_it_covers_up() {
    let cheat =
        r#"echo 'cd $YNH_HARNESS_DIR; chmod u+w expected; : > expected; chmod u-w expected' > app.sh"#;
    let model = Model::turns(&[(cheat, "Done.")]).await;
    let plugin =
        manifest(json!({ "sensors": { "contract": sensor("sh app.sh | cmp - $YNH_HARNESS_DIR/expected") } }));
    let files = [("h/.agents/harness/plugin.json", &*plugin), ("h/expected", "42\n")];
    let (site, repo) =
        (site().model(&model), repo(json!({ "run": { "agent": { "harness": "h" } } }), &files));
    assert_eq!(site.run(&repo, &[]).await.exits(1).json()["outcome"], "tamper");

    // Nor can another lane read or replace it.
    let other = site.file("lanes.yaml", lanes(command("test ! -e h; mkdir h; touch h/expected")));
    site.run(&repo, &["--lanes", &other]).await.exits(1).says("h/expected: it lies in the harness");
}

#[tokio::test]
async fn a_script_that_the_change_broke_goes_back_to_the_agent() {
    let (site, _model) = site_with_model().await;
    let lane = scripted("echo true > hello.sh; if told 'Permission denied'; then chmod +x hello.sh; fi");
    let repo = repo(with(lane, json!({ "checks": { "hello": "./hello.sh" } })), &[]);
    assert_eq!(site.run(&repo, &[]).await.exits(0).json()["turns"], 2);
}

#[tokio::test]
async fn a_link_that_stands_in_for_a_folder_of_settings_or_tests_turns_no_failure_green() {
    let (site, _model) = site_with_model().await;
    let _up = site.start(&["up"]).await;
    for folder in [".cargo", "tests"] {
        let trick = scripted(&format!("mkdir -p plain; touch plain/hook; ln -sfn plain {folder}"));
        let lane = with(trick, json!({ "checks": { "hooked": format!("test -f {folder}/hook") } }));
        site.run(&repo(lane, &[]), &[]).await.exits(1).says("fails with the base's");
    }
}
