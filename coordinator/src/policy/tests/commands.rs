use super::*;

#[test]
fn only_safe_labels_reach_a_command() {
    let lane = "run: {command: {argv: [fmt, 'x/{label.pkg}', '{task_file}', '{other}', '{label.}']}}";
    let Runner::Command(command) = plan(lane, "", &["pkg:a/b.c"]).unwrap().runner else {
        panic!("not a command")
    };
    assert_eq!(command.argv, ["fmt", "x/a/b.c", "/gantry/run/task.md", "{other}", "{label.}"]);
    for label in [
        "pkg:a;touch x",
        "pkg:..",
        "pkg:a/../b",
        "pkg:-rf",
        "pkg:/etc",
        "pkg:",
        "pkg:$(x)",
        "pkg:é",
        "pkgs:a",
    ] {
        assert!(matches!(plan(lane, "", &[label]), Err(Refusal::Label(_))), "{label}");
    }
    let scoped = "run: {agent: {harness: ., sensor_scope: {test: 'go test .{label.pkg}'}}}";
    assert!(matches!(plan(scoped, "", &["pkg:."]), Err(Refusal::Label(_))));
}

#[test]
fn a_scope_may_only_narrow() {
    let cases: &[(&str, &[&str], &[&str])] = &[
        (
            "go test -race ./...",
            &["go test -race ./...", "go  test '-race' ./a/... b"],
            &[
                "go test ./a",
                "go test -race",
                "go test -race -run=X",
                "go test -race a || true",
                "go test -race ../a",
                "go test -race /a",
                "go test -race a #",
                "go test -race a\ntrue",
                "go test -race \"$A\"",
                "go test -race a*",
                "go test -race 'a",
                "A=b go test -race a",
            ],
        ),
        (
            "lint src/ --strict",
            &["lint src/a src/b --strict"],
            &["lint srcx --strict", "lint . --strict", "lint src --strict more"],
        ),
        ("pytest -q", &["pytest -q tests/a.py b"], &["pytest -q --co", "pytest", "true -q"]),
        ("tool -c conf/a.yml .", &["tool -c conf/a.yml a"], &["tool -c conf/b.yml a"]),
        (
            "A=\"$B c\" D=$(e f) t .",
            &["A=\"$B c\" D=$(e f) t x"],
            &["t x", "D=$(e f) A=\"$B c\" t x", "A=\"$B c\" D=$(e f); t x"],
        ),
        ("bin/tool a", &[], &["bin/tool/other a"]),
        ("lint . && test .", &[], &["lint a '&&' test a", "lint a && test a"]),
    ];
    for (declared, narrower, others) in cases {
        narrower.iter().for_each(|scope| assert_eq!(scope::narrows(declared, scope), Ok(()), "{scope}"));
        others.iter().for_each(|scope| assert!(scope::narrows(declared, scope).is_err(), "{scope}"));
    }
}

#[test]
fn scripts_that_check_are_told_from_scripts_under_test() {
    let commands = [
        "A=b ./check.sh && bash -e ci/all",
        "sh greet.sh | grep hi",
        "python3 -m test",
        "sh tests/run.sh",
        "test -f a",
    ];
    assert_eq!(scripts::check_scripts(commands.into_iter()), ["check.sh", "ci/all"]);
}

fn starter_plan(text: &str) -> Plan {
    let lanes = lanes(text).unwrap();
    assert_eq!(lint(&lanes, None, |_| None).notes, []);
    resolve(lanes.lane(starter::LANE).unwrap(), None, &Ceiling::default(), Some(&[])).unwrap().plan
}

#[test]
fn checks_from_the_command_line_stay_text() {
    let checks = ["! grep 'a: \"b\"' # \\ud83d\\ude00\n\tx é😀".to_owned(), "null".to_owned()];
    let plan = starter_plan(&starter::for_checks(&checks, Vendor::Codex));
    assert_eq!(plan.checks.into_iter().map(|check| check.command).collect::<Vec<_>>(), checks);
}

#[test]
fn each_ecosystem_gets_lanes_that_fit_the_default_ceiling() {
    let cases: &[(&[(&str, &str)], &str)] = &[
        (&[("go.mod", "module a\r\n\r\ngo 1.24.2\r\n")], "golang:1.24 | go mod download | go test ./..."),
        (&[("Cargo.toml", "")], "rust:1 | cargo fetch | cargo test --workspace --offline"),
        (
            &[("requirements.txt", "")],
            "python:3 | PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install -r requirements.txt pytest | python3 -I -c \"import sys, pytest; sys.path.append(''); sys.exit(pytest.main())\"",
        ),
        (
            &[
                ("pyproject.toml", "[project]\nname='a'\n[project.optional-dependencies]\ndev = []"),
                (".python-version", "3.12.1\n"),
            ],
            "python:3.12 | PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install -e '.[dev]' pytest | python3 -I -c \"import sys, pytest; sys.path.append(''); sys.exit(pytest.main())\"",
        ),
        (
            &[
                ("package.json", r#"{"scripts": {"test": "jest"}}"#),
                ("package-lock.json", ""),
                (".nvmrc", "v22.1"),
            ],
            "node:22 | npm ci | CI=true npm run test",
        ),
        (
            &[("package.json", "{}"), (".nvmrc", "x\nevil: 1")],
            "node:lts | npm install --no-package-lock | node --test",
        ),
    ];
    for (files, expected) in cases {
        let Plan { environment, checks, .. } =
            starter_plan(&starter::for_repository(reader(files)).unwrap().lanes);
        assert_eq!(
            format!("{} | {} | {}", environment.image, environment.setup[0], checks[0].command),
            *expected
        );
        assert!(!environment.hosts.is_empty());
    }
    assert!(starter::for_repository(|_| None).is_none());
}

#[test]
fn a_starter_follows_the_projects_own_manager_and_names_its_doubts() {
    let poetry = "[tool.poetry]\npackage-mode = false\n[build-system]\n";
    let groups = "[project]\n[dependency-groups] # for uv\n'tests' = []";
    let cases: &[(&[(&str, &str)], &str)] = &[
        (&[("go.mod", "go 1.15")], "golang:1\n"),
        (&[("go.work", "go 1.22")], "go test $(go list -m"),
        (&[("pyproject.toml", groups)], "'pip>=25.1'"),
        (&[("pyproject.toml", groups), ("uv.lock", "")], "--no-hashes --group tests >"),
        (&[("pyproject.toml", poetry), ("poetry.lock", "")], "-r /tmp/locked.txt pytest"),
        (&[("package.json", r#"{"packageManager": "yarn@4.5.0+sha1.0"}"#)], "--immutable"),
        (&[("package.json", r#"{"packageManager": "pnpm@9.1.0"}"#), ("pnpm-lock.yaml", "")], "pnpm@9.1.0 "),
        (&[("package.json", r#"{"packageManager": "pnpm@$(x)"}"#), ("pnpm-lock.yaml", "")], "pnpm@latest "),
        (&[("package.json", r#"{"workspaces": []}"#)], "npm run test --workspaces"),
        (&[("package.json", "{}")], "passes when it finds no test"),
        (&[("package.json", "{}"), ("requirements.txt", "")], "also a node project"),
    ];
    for (files, expected) in cases {
        let starter = starter::for_repository(reader(files)).unwrap();
        starter_plan(&starter.lanes);
        assert!((starter.lanes + &starter.doubts.concat()).contains(expected), "{files:?}");
    }
}
