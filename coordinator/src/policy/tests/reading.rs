use serde_json::json;

use super::*;

const YNF: &str = "\
version: 1
defaults:
  executor: process
  egress: {allow: [proxy.golang.org]}
  stop: {max_open_proposals: 3, escaped_defects: 0}
  pr: {protected_paths: ['deploy/**'], review_paths: ['db/**']}
  labels: {on_claim: {add: [working]}, on_done: {remove: [working]}}
lanes:
  fix:
    kind: originate
    intake:
      - {github.search: 'label:fix', every: 5m}
      - {jira.webhook: {jql: x}}
      - {schedule: {title: Weekly}, every: 7d}
    guards: {eligible: 'facts.ticket.labels.exists(l, l.startsWith(\"pkg:\")) && facts.ticket.number % 2 == 1'}
    no_ci_after: 0s
    run:
      env: [ANTHROPIC_API_KEY]
      ynh:
        harness: tools/harness
        focus: tidy
        auto_approve: edits
        sandbox: srt
        budgets: {max_turns: 8}
        sensor_scope: {test: 'go test ./{label.pkg}/...'}
    when:
      converged: open_pr
      ci_failed: {resume_with: ci_output}
      outcome.budget: {retry: 2, then: open_pr}
    pr: {review_paths: []}
    labels: {on_done: {add: [done]}}
";

#[test]
fn a_ynf_lane_resolves_unchanged() {
    let lanes = lanes(YNF).unwrap();
    let lane = lanes.lane("fix").unwrap();
    assert_eq!(lane.intake().len(), 2);
    let labels = ["pkg:z".to_owned(), "pkg:api".to_owned()];
    let resolved =
        resolve(lane, Some(&harness(HARNESS).unwrap()), &Ceiling::default(), Some(&labels)).unwrap();
    let expected = json!({
        "lane": "fix",
        "harness": {"name": "demo", "version": "1.2.0"},
        "runner": {"agent": {"effort": "low", "tools": "edits", "instructions": "Be brief.\n", "prompt": "Tidy up."}},
        "budgets": {"turns": 8, "wall": "90m"},
        "checks": [
            {"name": "lint", "command": "ci/lint.sh", "behaviour": false, "matches": "^\\S+:\\d+"},
            {"name": "test", "command": "go test ./api/..."},
            {"name": "vet", "command": "go vet", "tolerance": "advisory"},
        ],
        "required_ci": [{"name": "build"}],
        "rules": {"protected": ["tools/harness/**", "deploy/**"], "check_scripts": ["ci/lint.sh"]},
        "reactions": {
            "converged": {"act": "propose"},
            "ci_failed": {"resume": {"max": 10, "then": "escalate"}},
            "outcome.budget": {"retry": {"times": 2, "then": "escalate"}},
        },
        "labels": {"on_claim": {"add": ["working"]}, "on_done": {"add": ["done"]}},
        "pacing": {"max_open_proposals": 3},
        "no_ci_after": null,
        "harness_folders": ["tools/harness"],
        "review": {"reviewers": [{"name": "taste", "required": true, "runner": {"agent": {"tools": "read_only", "prompt": "Tidy up."}}}]},
    });
    assert_eq!(json!(resolved.plan), expected);
    assert_eq!(serde_json::from_value::<Plan>(expected).unwrap(), resolved.plan);

    let origins = [
        ("budgets.max_turns", "lanes.yaml:24"),
        ("budgets.max_wall", ".agents/harness/plugin.json:3"),
        ("budgets.max_tokens", "default"),
        ("checks.vet", "extra/.ynh-plugin/plugin.json:1"),
        ("checks.test", "lanes.yaml:25"),
        ("stop.max_open_proposals", "lanes.yaml:5"),
    ];
    for (key, from) in origins {
        assert_eq!(resolved.origins.iter().find(|origin| origin.key == key).unwrap().from, from, "{key}");
    }
}

#[test]
fn lint_names_each_key_without_effect() {
    let lint = lint(&lanes(YNF).unwrap(), None, |_| Some(harness(HARNESS)));
    assert_eq!(lint.errors, []);
    let expected = "hooks defaults.executor defaults.stop.escaped_defects lanes.fix.intake.1.jira.webhook lanes.fix.run.egress \
                    lanes.fix.run.env lanes.fix.run.ynh.sandbox lanes.fix.when.ci_failed lanes.fix.when.outcome.budget";
    assert_eq!(lint.notes.iter().map(|note| note.path.as_str()).collect::<Vec<_>>().join(" "), expected);
}

#[test]
fn lint_holds_a_lane_to_a_ceiling_only_when_it_knows_one() {
    let lanes = lanes(&one_lane("run: {env: [GOFLAGS], command: {argv: [a]}}")).unwrap();
    let counts = |ceiling| {
        let lint = lint(&lanes, ceiling, |_| None);
        (lint.errors.len(), lint.notes.len())
    };
    let ceiling = Ceiling::default();
    assert_eq!([counts(None), counts(Some(&ceiling))], [(0, 1), (1, 0)]);
}

#[test]
fn a_lane_that_could_never_take_or_run_a_ticket_is_a_mistake() {
    for (lane, why) in [
        (
            "run: {agent: {}}, intake: [{github.search: 'label:a OR label:b', every: 1m}]",
            "`OR` cannot be honoured",
        ),
        ("run: {agent: {harness: tools}, history: true}", "`history` would show"),
    ] {
        let errors = lint(&lanes(&one_lane(lane)).unwrap(), None, |_| None).errors;
        assert!(format!("{errors:?}").contains(why), "{errors:?}");
    }
}

#[test]
fn every_mistake_is_reported_at_once() {
    let text = "\
version: 2
default: {}
lanes:
  Fix:
    run:
      agent: {vendor: claud, budgets: {max_wall: soon}}
      command: {argv: make}
    pr:
      protected_path: [a]
      allowed_paths: ['[a', ok]
    attempts: 11
    checks: {a: x, a: y, b: {command: x, match: '('}}
    when: {converged: open-pr, outcome.bugdet: close}
  other:
    guards: {eligible: '1 +'}
  third:
    run: {}
    intake: [{github.search: x}]
";
    let message = lanes(text).unwrap_err().to_string();
    let expected = [
        "lanes.yaml:1: version: 2 is not from 1 to 1",
        "lanes.yaml:2: default: unknown key `default`; did you mean `defaults`?",
        "lanes.yaml:4: lanes.Fix: \"Fix\" is not a lane name",
        "lanes.yaml:6: lanes.Fix.run.agent.budgets.max_wall: \"soon\" is not a duration",
        "lanes.yaml:6: lanes.Fix.run.agent.vendor: unknown name `claud`; did you mean `claude`?",
        "lanes.yaml:7: lanes.Fix.run.command.argv: expected a list, found \"make\"",
        "lanes.yaml:9: lanes.Fix.pr.protected_path: unknown key `protected_path`; did you mean `protected_paths`?",
        "lanes.yaml:10: lanes.Fix.pr.allowed_paths.0: \"[a\": unclosed character class",
        "lanes.yaml:11: lanes.Fix.attempts: 11 is not from 1 to 10",
        "lanes.yaml:12: lanes.Fix.checks.a: this key is already set on line 12",
        "lanes.yaml:12: lanes.Fix.checks.b.match: \"(\" is not a regular expression: unclosed group",
        "lanes.yaml:13: lanes.Fix.when.converged: unknown name `open-pr`; did you mean `open_pr`?",
        "lanes.yaml:13: lanes.Fix.when.outcome.bugdet: unknown name `outcome.bugdet`; did you mean `outcome.budget`?",
        "lanes.yaml:14: lanes.other: the key `run` is required",
        "lanes.yaml:15: lanes.other.guards.eligible: this is not a CEL expression",
        "lanes.yaml:17: lanes.third.run: add `agent",
        "lanes.yaml:18: lanes.third.intake.0: a search or a schedule needs `every`",
    ];
    assert_eq!(message.lines().count(), expected.len(), "{message}");
    message.lines().zip(expected).for_each(|(line, expected)| assert!(line.starts_with(expected), "{line}"));
}

#[test]
fn a_broken_lane_disables_only_itself() {
    let lanes =
        lanes("version: 1\nlanes:\n  bad: {run: 1}\n  good: {run: {agent: {}}, checks: {ok: true}}").unwrap();
    let plan = resolve(lanes.lane("good").unwrap(), None, &Ceiling::default(), None).unwrap().plan;
    assert_eq!(
        json!(plan),
        json!({"lane": "good", "checks": [{"name": "ok", "disclosed": true, "command": "true"}]})
    );
    assert!(matches!(lanes.lane("bad"), Err(Refusal::Invalid(_))));
    assert!(lanes.lane("nope").unwrap_err().to_string().ends_with("the lanes are bad, good"));
}

#[test]
fn guards_decide_or_fail() {
    let lanes_of_ynf = lanes(YNF).unwrap();
    let eligible =
        |ticket| lanes_of_ynf.lane("fix").unwrap().eligible(&json!({"ticket": ticket}), &json!({})).ok();
    assert_eq!(eligible(json!({"number": 7, "labels": ["a", "pkg:x"]})), Some(true));
    assert_eq!(eligible(json!({"number": 7, "labels": []})), Some(false));
    assert_eq!(eligible(json!({"number": 7})), None);

    let guarded = |guard: String| {
        lanes(&one_lane(&format!("run: {{agent: {{}}}}, guards: {{eligible: '{guard}'}}"))).unwrap()
    };
    for guard in [format!("{}1{}", "(".repeat(900), ")".repeat(900)), "1+".repeat(900) + "1"] {
        assert!(guarded(guard).lane("fix").is_err());
    }
    let deepest = guarded(format!("{}true{}", "[".repeat(14), "][0]".repeat(14)));
    assert_eq!(deepest.lane("fix").unwrap().eligible(&json!({}), &json!({})), Ok(true));
    let endless = guarded(format!("{}true{}", "facts.all(x, ".repeat(5), ")".repeat(5)));
    assert!(
        endless
            .lane("fix")
            .unwrap()
            .eligible(&json!(vec![0; 100]), &json!({}))
            .unwrap_err()
            .contains("budget")
    );
}

#[test]
fn harness_references() {
    let pin =
        |url: &str, reference: &str| Some(HarnessRef::Pin { url: url.into(), reference: reference.into() });
    let cases = [
        (".", Some(HarnessRef::Folder(String::new()))),
        ("./a/b/", Some(HarnessRef::Folder("a/b".into()))),
        ("github.com/a/b@v1.2", pin("https://github.com/a/b", "v1.2")),
        ("git@host:a/b.git@abc123", pin("git@host:a/b.git", "abc123")),
        ("file:///srv/h@v1", pin("file:///srv/h", "v1")),
    ];
    let refused = [
        "../a",
        "/etc",
        "",
        "https://a.b/c",
        "git@host:a/b",
        "a.b/c@-x",
        "a.b/c@a..b",
        "ext::sh@v1",
        "-oX:y@v1",
        "a/b@v1",
    ];
    for (text, expected) in cases.into_iter().chain(refused.map(|text| (text, None))) {
        assert_eq!(HarnessRef::try_from(text.to_owned()).ok(), expected, "{text}");
    }
}

#[test]
fn what_a_harness_demands_is_met_or_refused() {
    let cases = [
        (r#""sensor": {}"#, "did you mean `sensors`?"),
        (r#""agent": {"max_cost": 1}"#, "unknown key `max_cost`"),
        (r#""default_vendor": "cursor""#, "choose claude or codex"),
        (r#""includes": [{"git": "a.b/c"}]"#, "fetches no git includes"),
        (r#""includes": [{"local": "."}]"#, "form a loop"),
        (r#""includes": [{"local": "../a"}]"#, "must lie inside"),
        (
            r#""includes": [{"local": "extra"}], "sensors": {"vet": {"source": {"command": "true"}}}"#,
            "the same name",
        ),
        (r#""sensors": {"a": {"source": {"files": ["x"]}}}"#, "by their age"),
        (r#""sensors": {"a": {"source": {"github_status": {"context": "c", "repo": "a/b"}}}}"#, "own head"),
        (r#""sensors": {"a": {"source": {"command": "x", "files": []}}}"#, "exactly one of"),
        (r#""sensors": {"a": {"source": {"command": "x"}, "tolerance": "report"}}"#, "never converge"),
    ];
    let lanes = lanes(&one_lane("run: {agent: {harness: .}}")).unwrap();
    for (keys, expected) in cases {
        let harness = harness(&format!(r#"{{"name": "a", "version": "1", {keys}}}"#));
        let resolved = harness
            .and_then(|harness| resolve(lanes.lane("fix")?, Some(&harness), &Ceiling::default(), None));
        let message = resolved.unwrap_err().to_string();
        assert!(message.contains(expected), "{message} lacks {expected}");
    }
}

#[test]
fn an_empty_key_hides_none_of_its_neighbours() {
    let sensor = json!({"source": {"command": "true"}});
    let manifest = json!({"name": "a", "version": "1", "sensors": {"": sensor, "test": sensor}});
    let lanes = lanes(&one_lane("run: {agent: {harness: .}}")).unwrap();
    let harness = harness(&manifest.to_string()).unwrap();
    let plan = resolve(lanes.lane("fix").unwrap(), Some(&harness), &Ceiling::default(), None).unwrap().plan;
    assert!(plan.checks.iter().any(|check| check.name == "test"));
}

#[test]
fn schemas_describe_the_files_as_they_are_written() {
    let [(_, lanes), (_, plugin)] = schemas().map(|(name, schema)| (name, schema.to_value()));
    let facts = [
        (&lanes, "/required", json!(["version", "lanes"])),
        (&lanes, "/$defs/Lane/additionalProperties", json!(false)),
        (&lanes, "/$defs/Lane/required", json!(["run"])),
        (
            &lanes,
            "/$defs/Lane/properties/checks/patternProperties/^[A-Za-z0-9][A-Za-z0-9._:-]{0,99}$/anyOf/1/$ref",
            json!("#/$defs/Check"),
        ),
        (&plugin, "/required", json!(["name", "version"])),
    ];
    for (schema, pointer, expected) in facts {
        assert_eq!(schema.pointer(pointer), Some(&expected), "{pointer}");
    }
}

#[test]
fn a_stored_reaction_that_names_its_evidence_still_reads() {
    let stored = r#"{"resume": {"with": "ci_output", "max": 2, "then": "close"}}"#;
    assert_eq!(
        serde_json::from_str::<Reaction>(stored).unwrap(),
        Reaction::Resume { max: 2, then: Action::Close }
    );
}
