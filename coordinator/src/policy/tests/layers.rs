use serde_json::Value;

use super::*;

#[test]
fn a_lane_that_loosens_a_layer_above_does_not_fit() {
    let cases = [
        (
            "run: {agent: {harness: ., budgets: {max_turns: 20}}}",
            "",
            "asks for 20, and the harness allows 12",
        ),
        (
            "run: {agent: {harness: .}}, budgets: {max_wall: 2h}",
            "",
            "asks for 2h, and the harness allows 90m",
        ),
        (
            "run: {agent: {}}, budgets: {max_cost: 2.5}",
            "budgets: {max_cost: 1}",
            "asks for $2.5, and the operator allows $1",
        ),
        ("run: {agent: {}, image: evil/x}", "images: ['golang:*']", "the image evil/x"),
        ("run: {agent: {}, services: {db: {image: pg}}}", "images: []", "the image pg"),
        ("run: {agent: {vendor: codex}}", "providers: [anthropic]", "openai is not among"),
        (
            "run: {agent: {}}, review: {reviewers: {a: {vendor: codex}}}",
            "providers: [anthropic]",
            "openai is not among",
        ),
        ("run: {command: {argv: [a], grant: {provider: openai}}}", "providers: []", "openai is not among"),
        ("run: {agent: {}, env: [HOME]}", "", "HOME is not among"),
        ("run: {command: {argv: [a]}, env: [OPENAI_API_KEY]}", "", "OPENAI_API_KEY is not among"),
        ("run: {agent: {harness: .}, env: [CI]}", "env: [CI]", "env_passthrough"),
        ("run: {agent: {}, setup: a, egress: {allow: [a.example]}}", "", "do not allow a.example"),
        (
            "run: {agent: {}, setup: a, egress: {allow: [x.com, ax.com, A.x.com]}}",
            "setup_hosts: {allow: ['*.x.com']}",
            "allow ax.com, x.com",
        ),
        ("run: {agent: {}, setup: a, egress: {allow: ['*.org']}}", "", "do not allow *.org"),
        ("run: {agent: {harness: a.b/c@v1}}", "harnesses: ['https://a.b/ours/*']", "operator's `harnesses`"),
        ("run: {agent: {harness: .}}, checks: {test: 'true'}", "", "cannot replace it"),
        ("run: {agent: {harness: ., sensor_scope: {test: 'true'}}}", "", "does not narrow"),
        ("run: {agent: {harness: ., sensor_scope: {tset: 'true'}}}", "", "did you mean `test`?"),
        ("run: {agent: {harness: ., focus: tiddy}}", "", "did you mean `tidy`?"),
        ("run: {agent: {harness: ., profile: remote}}", "", "git includes"),
        ("run: {agent: {harness: ., profile: none}}", "", "unknown profile"),
        ("run: {ynh: {}, image: baked}", "", "reads none from an image"),
        ("run: {agent: {vendor: cursor}}", "", "runs claude and codex"),
        ("run: {agent: {}}, review: {reviewers: {a: {}}, quorum: 2}", "", "quorum is larger"),
    ];
    for (lane, ceiling, expected) in cases {
        match plan(lane, ceiling, &[]) {
            Err(Refusal::Unfit(why)) => assert!(why.contains(expected), "{why} lacks {expected}"),
            other => panic!("{lane}: {other:?}"),
        }
    }
}

#[test]
fn each_budget_is_the_lowest_that_is_set() {
    let cases = [
        ("run: {agent: {}}", "", 25),
        ("run: {agent: {}}", "budgets: {max_turns: 99}", 25),
        ("run: {agent: {}}, budgets: {max_turns: 40}", "", 40),
        ("run: {agent: {harness: .}}", "", 12),
        ("run: {agent: {harness: .}}", "budgets: {max_turns: 5}", 5),
        ("run: {agent: {harness: ., budgets: {max_turns: 3}}}, budgets: {max_turns: 9}", "", 3),
        ("run: {runner: command, command: {argv: [a]}, agent: {harness: .}}", "", 12),
    ];
    for (lane, ceiling, turns) in cases {
        assert_eq!(plan(lane, ceiling, &[]).unwrap().budgets.turns, turns, "{lane}");
    }
    assert_eq!(
        plan("run: {agent: {}}", "budgets: {max_daily_cost: 0.5}", &[]).unwrap().budgets.daily_cost_micros,
        Some(500_000)
    );
}

#[test]
fn a_null_budget_removes_no_limit() {
    let nulls = r#"{"max_turns": null, "max_tokens": null, "max_wall": null}"#;
    let harness = harness(&format!(r#"{{"name": "a", "version": "1", "agent": {nulls}}}"#)).unwrap();
    let lane = one_lane(&format!("run: {{agent: {{harness: .}}}}, budgets: {nulls}"));
    let low = "budgets: {max_turns: 5, max_tokens: 6, max_wall: 7s}";
    let lowered = Budgets { turns: 5, tokens: 6, wall: Period::from_secs(7), ..Budgets::default() };
    for (ceiling, defaults, expected) in [
        ("", String::new(), Budgets::default()),
        (low, String::new(), lowered.clone()),
        ("", format!("lanes: {{lanes: {{fix: {{{low}}}}}}}"), lowered),
    ] {
        let lanes = Lanes::read(file(&lane), None, &config(&defaults)).unwrap();
        let resolved = resolve(lanes.lane("fix").unwrap(), Some(&harness), &config(ceiling), None).unwrap();
        assert_eq!(resolved.plan.budgets, expected, "{ceiling}{defaults}");
    }
}

#[test]
fn inline_lanes_keep_the_default_branchs_rules() {
    let branch = "version: 1\ndefaults: {pr: {protected_paths: [a], allowed_paths: [b], draft: true, max_files: 9}}\nlanes: {x: 1}";
    let inline = one_lane(
        "run: {agent: {}}, pr: {protected_paths: [], allowed_paths: ['**'], draft: false, max_files: 99}",
    );
    let read = |branch| Lanes::read(branch, file(&inline), &RepositoryDefaults::default());
    let plan = |branch| {
        resolve(read(branch).unwrap().lane("fix").unwrap(), None, &config("protected_paths: [op]"), None)
            .unwrap()
            .plan
    };

    let Plan { rules, draft, .. } = plan(file(branch));
    assert_eq!((rules.protected.join(" "), rules.allowed.concat().join(" ")), ("op a".into(), "b **".into()));
    assert_eq!((rules.max_files, draft), (9, true));
    assert_eq!(plan(None).rules.protected, ["op"]);
    for broken in ["defaults: {pr: {protected: [a]}}", "default: {pr: {}}", "a: ["] {
        assert!(read(file(broken)).is_err(), "{broken}");
    }
}

#[test]
fn the_operators_defaults_lie_underneath() {
    let entries: Vec<RepositoryDefaults> = config(
        "\
- repositories: ['Acme/*']
  image: ours
  setup: make deps
  egress: {presets: [python]}
  lanes:
    version: 1
    lanes:
      fix:
        run: {agent: {model: 4.10}}
        checks: {a: one, b: two}
",
    );
    let defaults = RepositoryDefaults::for_repository(&entries, "acme/App");
    let lanes = Lanes::read(file("lanes: {fix: {checks: {b: own}}}"), None, defaults).unwrap();
    let Resolved { plan, origins } =
        resolve(lanes.lane("fix").unwrap(), None, &config("images: []"), None).unwrap();
    assert_eq!(plan.runner.grant().unwrap().model.unwrap(), "4.10");
    assert_eq!(plan.environment.hosts, ["files.pythonhosted.org", "pypi.org"]);
    let origin = |key| {
        origins
            .iter()
            .find(|origin| origin.key == key)
            .map(|it| format!("{} from {}", it.value, it.from))
            .unwrap()
    };
    assert_eq!(
        ["run.image", "checks.a", "checks.b"].map(origin),
        ["ours from the operator's defaults", "one from config.yaml:10", "own from lanes.yaml:1"]
    );
    assert!(Lanes::read(None, None, defaults).is_ok());
    let refusal =
        Lanes::read(None, None, RepositoryDefaults::for_repository(&entries, "other/app")).unwrap_err();
    assert!(refusal.to_string().contains("gantry init"));
}

/// The keys at or below `path` in the lanes file's schema that `is_known` does not accept.
fn unknown_keys(root: &Value, schema: &Value, path: &str, is_known: &dyn Fn(&str) -> bool) -> Vec<String> {
    let reference = schema["$ref"].as_str().or(schema["anyOf"][0]["$ref"].as_str());
    let schema = reference.and_then(|to| root.pointer(&to[1..])).unwrap_or(schema);
    let below =
        |(key, schema)| unknown_keys(root, schema, format!("{path}.{key}").trim_matches('.'), is_known);
    match schema["properties"].as_object() {
        _ if is_known(path) => Vec::new(),
        Some(keys) => keys.iter().flat_map(below).collect(),
        None => vec![path.to_owned()],
    }
}

#[test]
fn every_key_that_shapes_a_plan_has_an_origin() {
    const NOT_IN_THE_PLAN: [&str; 3] = ["enabled", "intake", "guards"];
    const SHOWN_UNDER_ANOTHER_KEY: [&str; 7] = [
        "checks",
        "run.runner",
        "run.ynh",
        "run.command.image",
        "run.agent.budgets",
        "run.agent.profile",
        "run.agent.sensor_scope",
    ];
    let with_every_key = "\
version: 1
lanes:
  command:
    run: {command: {argv: [a], image_user: true, result_file: a, grant: {provider: openai}}}
  agent:
    id: a
    run:
      agent: {harness: ., focus: tidy, model: a}
      env: [GOFLAGS]
      setup: a
      egress: {presets: [go]}
      lockfiles: [a]
      services: {a: {image: a}}
      worker_labels: [a]
    budgets: {max_daily_tokens: 1, max_daily_cost: 1}
    when: {no_ci: close}
    labels: {on_done: {add: [a]}}
    pr: {protected_paths: [a], allowed_paths: [a], append_only_paths: [a], review_paths: [a], push_to: a/b, reviewers: [ada]}
    stop: {max_open_proposals: 1, yield_floor: 0.5}
    concurrency: 1
    triage: {prompt: a}
    review: {reviewers: {a: {}}, quorum: 1, decision_records: [a]}
    landing: {on_green: true}
";
    let (lanes, harness) = (lanes(with_every_key).unwrap(), harness(HARNESS).unwrap());
    let origins = |name| resolve(lanes.lane(name).unwrap(), Some(&harness), &config("env: [GOFLAGS]"), None);
    let origins: Vec<_> = lanes.names().flat_map(|name| origins(name).unwrap().origins).collect();
    let known: Vec<&str> = (origins.iter().map(|origin| origin.key.as_str()))
        .chain(ynf::LANE_KEYS.map(|(key, _)| key))
        .chain(NOT_IN_THE_PLAN)
        .chain(SHOWN_UNDER_ANOTHER_KEY)
        .collect();
    let root = schemas()[0].1.clone().to_value();
    let missing = unknown_keys(&root, &root["$defs"]["Lane"], "", &|key| known.contains(&key));
    assert!(missing.is_empty(), "add {missing:?} to resolve/origins.rs, and to the lanes above");
}

#[test]
fn a_triggers_key_is_the_one_that_is_written() {
    for key in schemars::schema_for!(Trigger).as_value()["enum"].as_array().unwrap() {
        assert_eq!(serde_json::from_value::<Trigger>(key.clone()).unwrap().key(), key.as_str().unwrap());
    }
}
