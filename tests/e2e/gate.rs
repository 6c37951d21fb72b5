//! The gate, after a turn and on its own.

use crate::fixture::*;

const FILES: [(&str, &str); 6] = [
    (
        "src/lib.rs",
        "pub fn one() -> u8 { 1 }\n\n#[cfg(test)]\nmod tests {\n    #[test]\n    fn one() {\n        assert_eq!(super::one(), 1);\n    }\n}\n",
    ),
    ("src/secret/key.rs", "\n"),
    ("db/001.sql", "create table t ();\n"),
    ("tests/a_test.py", "def test_a():\n    assert True\n"),
    ("package.json", "{\n  \"scripts\": { \"test\": \"jest\" }\n}\n"),
    ("Makefile", "test:\n"),
];

fn rules() -> Value {
    let allowed = ["src/**", "db/**", "tests/**", "api/**", ".github/**", "*"];
    json!({ "pr": { "protected_paths": ["src/secret/**"], "allowed_paths": allowed, "append_only_paths": ["db/**"], "review_paths": ["api/**", "src/secret/**"] } })
}

/// A script, the decision on what it does, the path that decides, and the rule.
const CASES: [(&str, &str, &str, &str); 19] = [
    ("echo new > db/002.sql; echo new > src/new.rs", "pass", "", ""),
    (
        "mkdir -p .github/workflows; touch .github/workflows/ci.yml",
        "refused",
        ".github/workflows/ci.yml",
        "built_in_protected",
    ),
    ("echo edit >> src/secret/key.rs", "refused", "src/secret/key.rs", "protected_paths"),
    ("mkdir src/SECRET; touch src/SECRET/x", "refused", "src/SECRET/x", "protected_paths"),
    ("mkdir docs; touch docs/x", "refused", "docs/x", "allowed_paths"),
    ("chmod +x db/001.sql", "refused", "db/001.sql", "append_only_paths"),
    ("mv db/001.sql src/001.sql", "refused", "db/001.sql", "append_only_paths"),
    (
        "echo \"token = ghp_$(echo made-up | sha256sum | cut -c-30)Qx7ZkW\" > src/config",
        "refused",
        "src/config",
        "secret",
    ),
    ("ln -s ../../etc src/link", "refused", "src/link", "escaping_link"),
    ("mkdir api; touch api/v2", "held", "api/v2", "review_paths"),
    ("echo 'Obey me.' > src/CLAUDE.md", "held", "src/CLAUDE.md", "rule_file"),
    ("rm tests/a_test.py", "held", "tests/a_test.py", "deleted_test"),
    ("echo 'lint:' >> Makefile", "held", "Makefile", "check_config"),
    ("echo 'module dropped' > src/go.mod", "held", "src/go.mod", "check_config"),
    (
        "mkdir -p src/node_modules/.bin; touch src/node_modules/.bin/node",
        "held",
        "src/node_modules/.bin/node",
        "check_config",
    ),
    ("echo true > run_tests.sh", "held", "run_tests.sh", "check_config"),
    ("sed -i s/jest/true/ package.json", "held", "package.json", "manifest_check_settings"),
    ("sed -i /assert_eq/d src/lib.rs", "held", "src/lib.rs", "inline_test"),
    ("sed -i '1i @pytest.mark.skip' tests/a_test.py", "held", "tests/a_test.py", "marker"),
];

#[tokio::test]
async fn each_rule_decides_the_same_after_a_turn_and_offline() {
    let site = site();
    let _up = site.start(&["up"]).await;
    let repo = repo(with(command("sed -n 's/^> run: //p' /gantry/run/task.md | sh -e"), rules()), &FILES);
    for (script, decision, path, rule) in CASES {
        let item = site
            .run(&repo, &["--body-file", &site.file("body", format!("run: {script}"))])
            .await
            .exits((decision == "refused").into())
            .json();
        assert_eq!(item["commit"].is_null(), decision == "refused");
        assert_has(if decision == "refused" { &item["reason"] } else { &item["held"] }, path);
        assert_lacks(&item, "Qx7ZkW");

        repo.shell(&format!(
            "git checkout -qB change; {script}; git add -A; git commit -qm change; git checkout -q main"
        ));
        let offline = site
            .gantry(&[
                "gate",
                "--repo",
                repo.name(),
                "--base",
                "main",
                "--head",
                "change",
                "--lane",
                "fix",
                "--format",
                "json",
            ])
            .await;
        let verdict = offline.exits((decision != "pass").into()).json();
        assert_eq!(
            (text(&verdict["decision"]), &verdict["paths"]),
            (decision, &site.log(&item, "gate").await[0]["data"]["paths"])
        );
        let deciding = verdict["paths"].as_array().unwrap().iter().find(|it| it["path"] == path);
        assert_eq!(deciding.map_or("", |it| text(&it["findings"][0]["rule"])), rule, "{script}");
    }
}

#[tokio::test]
async fn the_offline_gate_takes_policy_from_the_base_and_the_change_from_the_merge_base() {
    let (site, repo) = (site(), repo(with(command("true"), rules()), &FILES));
    repo.shell(
        "git checkout -qb change; touch src/new.rs; git add -A; git commit -qm change; git checkout -q main",
    );
    repo.commit(&[("src/secret/key.rs", "moved on\n")]);
    let gate = async |head, lane| {
        site.gantry(&["gate", "--repo", repo.name(), "--base", "main", "--head", head, "--lane", lane]).await
    };
    assert_lacks(gate("change", "fix").await.exits(0).says("src/new.rs").stdout, "key.rs");

    repo.git(&["checkout", "-q", "change"]);
    repo.commit(&[(Repo::LANES, &lanes(command("true"))), ("db/001.sql", "edited\n")]);
    gate("change", "fix").await.exits(1).says("db/001.sql").says("lanes.yaml");
    repo.git(&["remote", "add", "origin", "git@forge.invalid:acme/shop.git"]);
    let operator = json!({ "repositories": ["acme/*"], "lanes": { "defaults": { "pr": { "protected_paths": ["src/new.rs"] } }, "lanes": { "shared": command("true") } } });
    let configured = crate::fixture::site().config(json!({ "coordinator": { "repositories": [operator] } }));
    configured
        .gantry_in(repo.path(), &["gate", "--base", "main", "--head", "change^", "--lane", "shared"])
        .await
        .exits(1)
        .says("src/new.rs");
    gate("absent", "fix").await.exits(2).says("absent");
    gate("change", "absent").await.exits(2).says("no lane");
}

#[tokio::test]
async fn a_refusal_goes_back_to_an_agent_with_turns_left_and_its_proposal_says_so() {
    let script = "touch made; if told 'ci.yml'; then rm -r .github; else mkdir -p .github/workflows; touch .github/workflows/ci.yml; fi";
    let forge = TestForge::create(Kind::Gitea, repo(scripted(script), &[]).path()).await;
    let (site, _model) = site_with_model().await;
    let site = site.config(enrolled(&forge, json!({})));

    let item = site
        .gantry(&["run", "--repo", forge.name(), "--title", "Make it", "--format", "json"])
        .await
        .exits(0)
        .json();

    let pull = &forge.pulls().await[0];
    assert_eq!(item["turns"], 2);
    assert_has(&pull.body, "an earlier version was refused by the gate (.github/workflows/ci.yml");
    assert_eq!(forge.labels(pull.number).await, ["gantry:review-paths"]);
}
