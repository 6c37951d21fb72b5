use super::Rule::*;
use super::*;

/// The rule that decides a change to one file. An empty content is an absent file.
#[track_caller]
fn check(rules: &Rules, cases: &[(&str, &str, &str, Option<Rule>)]) {
    for (path, old, new, expected) in cases {
        let side = |content: &str| if content.is_empty() { Tree::new() } else { tree(&[(path, content)]) };
        let verdict = verdict(rules, &side(old), &side(new));
        let decided = verdict.paths[0].findings.first().map(|finding| finding.rule);
        assert_eq!(decided, *expected, "{path}: {old:?} to {new:?}");
        assert_eq!(verdict.decision, expected.map_or(Decision::Pass, Rule::decision));
    }
}

#[track_caller]
fn check_added(rule: Option<Rule>, paths: &str) {
    check(
        &Rules::default(),
        &paths.split('|').map(|path| (path.trim_start(), "", "x", rule)).collect::<Vec<_>>(),
    );
}

#[test]
fn built_in_lists_hold_in_any_spelling() {
    check_added(
        Some(BuiltInProtected),
        ".github/workflows/ci.yml|.GitHub/Workflows/ci.yml|.github/workflow\u{17f}/a|.git\u{200c}hub/actions/a/b|
         docs/CODEOWNERS|.agents/factory/lanes.yaml|.ynh/baseline/a.json|.gitea/workflows/a|.gitlab-ci.yml|
         .woodpecker.yml|.woodpecker/a.yml|Jenkinsfile|.ynh-plugin/plugin.json",
    );
    check_added(
        Some(GitEntry),
        ".git|a/.GIT/config|.git./x|.git /x|GIT~1/x|.g\u{200d}it/x|a\\.git\\b|.git::$INDEX_ALLOCATION/x",
    );
    check_added(Some(UnsafePath), "a/../b|a//b|./a");
    check_added(
        Some(RuleFile),
        "a/b/claude.md|AGENTS.md|.github/dependabot.yml|.mcp.json|.gitattributes|vendor/a/CODEOWNERS|.cursor/rules/a",
    );
    check_added(
        Some(CheckConfig),
        "GNUmakefile|a/b.mk|.golangci.yaml|web/tsconfig.app.json|.cargo/config.toml|pytest.py",
    );
    check_added(
        None,
        "src/a.rs|.gitignore|a.github/workflows/x|a/.github/workflows/x|scripts/new.sh|templates/a.html|tests/a.rs",
    );
    check(
        &Rules::default(),
        &[
            ("scripts/old.sh", "a", "b", Some(RuleFile)),
            ("templates/a.html", "a", "b", None),
            ("a_test.go", "a", "b", None),
            ("a_test.go", "a", "", Some(DeletedTest)),
            ("tests/a.txt", "a", "-> b", Some(DeletedTest)),
            (".github", "", "-> docs", Some(BuiltInProtected)),
            ("sub", "", "commit 1", Some(Submodule)),
            ("sub", "commit 1", "", Some(Submodule)),
            ("a.psd", "version https://git-lfs.github.com/spec/v1\n", "raw", Some(Lfs)),
        ],
    );
}

#[test]
fn the_strictest_of_a_lanes_rules_decides() {
    let rules = Rules {
        protected: strings(&["src/Secret/**", "/src/keys/", "**/*.{pem,crt}", "src/É/**"]),
        allowed: vec![strings(&["src/**", "db/**", "*.md"])],
        append_only: strings(&["db/migrations/**"]),
        review: strings(&["src/**/auth*", "db/**"]),
        check_scripts: strings(&["src/check.sh"]),
        ..Rules::default()
    };
    check(
        &rules,
        &[
            ("src/a.go", "a", "b", None),
            ("README.md", "a", "b", None),
            ("docs/a.md", "a", "b", Some(AllowedPaths)),
            ("SRC/a.go", "", "b", Some(AllowedPaths)),
            ("src/secret/auth.go", "", "b", Some(ProtectedPaths)),
            ("src/keys/a", "", "b", Some(ProtectedPaths)),
            ("src/é/a", "", "b", Some(ProtectedPaths)),
            ("src/new\nline/a.PEM", "", "b", Some(ProtectedPaths)),
            ("src/secret", "", "-> a", Some(ProtectedPaths)),
            ("src/auth.go", "a", "b", Some(ReviewPaths)),
            ("db/migrations/2.sql", "", "b", Some(ReviewPaths)),
            ("db/migrations/1.sql", "a", "b", Some(AppendOnlyPaths)),
            ("db/migrations/1.sql", "a", "", Some(AppendOnlyPaths)),
            ("src/check.sh", "a", "b", Some(CheckConfig)),
        ],
    );
    check(
        &Rules { protected: strings(&["[a"]), ..Rules::default() },
        &[("b", "", "x", Some(ProtectedPaths))],
    );
}

#[test]
fn a_link_stands_for_a_listed_folder_at_any_depth() {
    check(
        &Rules {
            protected: strings(&["**/keys/**", "**/*.pem"]),
            check_scripts: strings(&["bin/test"]),
            ..Rules::default()
        },
        &[
            ("bin/test", "a script", "-> fake", Some(CheckConfig)),
            ("web/node_modules", "", "-> fake", Some(CheckConfig)),
            ("a/b/.cargo", "", "-> fake", Some(CheckConfig)),
            ("a/.claude", "", "-> fake", Some(RuleFile)),
            ("a/Keys", "", "-> fake", Some(ProtectedPaths)),
            ("a/keys", "", "a file", None),
            ("a/.github", "", "-> fake", None),
            ("a/b", "", "-> fake", None),
        ],
    );
}

#[test]
fn links_are_followed_through_other_links() {
    type Files<'a> = &'a [(&'a str, &'a str)];
    let cases: &[(Files, Files, Decision)] = &[
        (&[], &[("a/b", "-> ../c")], Decision::Pass),
        (&[], &[("a/b", "-> ../../c")], Decision::Refused),
        (&[], &[("a", "-> /etc/passwd")], Decision::Refused),
        (&[], &[("a", "-> .git/config")], Decision::Refused),
        (&[], &[("a", "-> b"), ("b", "-> a")], Decision::Refused),
        (&[("d/up", "-> ..")], &[("a", "-> d/up/../x")], Decision::Refused),
        (&[("d/up", "-> ..")], &[("a", "-> D/UP/../x")], Decision::Refused),
        (&[("d/up", "-> ..")], &[("a", "-> d/up/x")], Decision::Pass),
        (&[("a", "-> b/../x")], &[("b", "-> .")], Decision::Refused),
        (&[("old", "-> /usr")], &[("a", "-> b")], Decision::Pass),
        (&[("old", "-> /usr")], &[("a", "-> old/bin")], Decision::Refused),
    ];
    for (base, added, expected) in cases {
        let decision = verdict(&Rules::default(), &tree(base), &tree(&[*base, *added].concat())).decision;
        assert_eq!(decision, *expected, "{base:?} + {added:?}");
    }
}

#[test]
fn new_secrets_are_refused_and_never_quoted() {
    let body = "q7Zt2LmX9rVb4KpW8sNd3HyF6cJg1TeU5aQo".repeat(2);
    let secrets = [
        format!("ghp_{}", &body[..36]),
        format!("AKIA{}", body[..16].to_uppercase()),
        format!("sk-ant-api03-{body}"),
        format!("-----BEGIN RSA {0}-----\n{body}\n-----END RSA {0}-----", "PRIVATE KEY"),
    ];
    for secret in &secrets {
        let (text, binary) = (format!("a\nkey = \"{secret}\"\n"), format!("\0\u{1}{secret}\0"));
        let edited = format!("{text}more\n");
        check(
            &Rules::default(),
            &[
                ("a.py", "a\n", &text, Some(Secret)),
                ("a.png", "", &binary, Some(Secret)),
                ("a.py", &text, &edited, None),
            ],
        );
        let verdict_of_new = verdict(&Rules::default(), &Tree::new(), &tree(&[("a", &text)]));
        assert_eq!(verdict_of_new.paths[0].findings[0].line, Some(2));
        assert!(
            !serde_json::to_string(&verdict_of_new)
                .unwrap()
                .to_lowercase()
                .contains(&body[..12].to_lowercase())
        );
        let other = text.replace(&body[4..12], "Hk3vN8pQ").replace(&body[4..12].to_uppercase(), "HK3VN8PQ");
        for (moved, decision) in [
            (&text, Decision::Pass),
            (&edited.replace('\n', "\n  "), Decision::Pass),
            (&other, Decision::Refused),
        ] {
            assert_eq!(
                verdict(&Rules::default(), &tree(&[("a", &text)]), &tree(&[("b", moved)])).decision,
                decision
            );
        }
    }
    let harmless = [
        format!("AKIA{}", "IOSFODNN7EXAMPLE"),
        format!("ghp_{}", "x".repeat(36)),
        format!("task-{}", &body[..48]),
        format!("sha512-{body}"),
        format!("pem.starts_with(\"-----BEGIN {}-----\")", "PRIVATE KEY"),
        "password = os.environ['PASSWORD']".to_owned(),
    ];
    for text in &harmless {
        check(&Rules::default(), &[("a.py", "", text, None)]);
    }
}

#[test]
fn new_and_moved_markers_are_held() {
    let (skip_first, skip_second) =
        ("func A() {\nt.Skip()\n}\nfunc B() {\n}\n", "func A() {\n}\nfunc B() {\nt.Skip()\n}\n");
    check(
        &Rules::default(),
        &[
            ("a_test.go", "x", skip_first, Some(Marker)),
            ("a_test.go", skip_first, skip_second, Some(Marker)),
            ("a_test.go", skip_first, &format!("// top\r\n{}", skip_first.replace('\n', "\r\n")), None),
            ("a.py", "x # noqa\n", "y\nx # noqa\nz\n", None),
            ("a.py", "x # noqa\n", "x # noqa\nx # noqa\n", Some(Marker)),
            ("a.test.js", "x", "/* \0 */ it.only('a')", Some(Marker)),
            ("a.rs", "x", "#[allow(unused)]", Some(Marker)),
            ("a.py", "x", "sys.exit(1); limit.skip(2); test.skipped", None),
            ("a.md", "x", "use t.Skip() or noqa", None),
        ],
    );
}

#[test]
fn edits_to_inline_tests_are_held() {
    let old = "fn f() -> u8 {\n    1\n}\n\n#[cfg(test)]\nmod tests {\n    use super::f;\n\n    const WANT: u8 = 2;\n\n    \
               #[test]\n    fn two() {\n        let got = f();\n        assert_eq!(got, WANT);\n    }\n}\n\nfn g() {\n    h();\n}\n";
    let edits = [
        ("    1\n", "    2\n", None),
        ("h();", "i();", None),
        ("super::f", "super::*", None),
        ("    #[test]\n", "    #[test]\n    fn new() {\n        f();\n    }\n\n    #[test]\n", None),
        ("= 2;", "= 1;", Some(InlineTest)),
        ("got = f()", "got = 2", Some(InlineTest)),
        ("        let", "        return;\n        let", Some(InlineTest)),
        ("    #[test]\n", "", Some(InlineTest)),
        ("#[cfg(test)]", "#[cfg(unix)]\n#[cfg(test)]", Some(InlineTest)),
        ("#[cfg(test)]", "/*\n#[cfg(test)]", Some(InlineTest)),
        (old, "", Some(InlineTest)),
    ];
    for (from, to, expected) in edits {
        check(&Rules::default(), &[("src/lib.rs", old, &old.replace(from, to), expected)]);
    }
    check(
        &Rules::default(),
        &[
            ("a.py", "assert x\ny\n", "y\n", Some(InlineTest)),
            ("a.py", ">>> f()\n2\n", ">>> f()\n1\n", Some(InlineTest)),
            ("a.rs", "/// assert!(a);\nfn a() {}", "fn a() {}", Some(InlineTest)),
            ("test_a.py", "assert x\n", "assert y\n", None),
        ],
    );
}

#[test]
fn a_manifests_check_settings_are_held_and_its_dependencies_are_not() {
    let node = r#"{"scripts": {"test": "jest"}, "devDependencies": {"jest": "29"}}"#;
    let cargo =
        "[package]\nname = \"a\"\n[lib]\n[dependencies]\nserde = \"1\"\n[lints.rust]\nunused = \"deny\"\n";
    let python = "[project]\ndependencies = [\n  \"pytest>=8\",\n]\n[tool.pytest.ini_options]\naddopts = [\n  \"-q\",\n]\n";
    let ini = "[options]\ninstall_requires =\n    pytest==8\n[tool:pytest]\naddopts = -q\n";
    let edits = [
        ("package.json", node, "\"29\"", "\"30\"", false),
        ("package.json", node, ": \"jest\"", ": \"true\"", true),
        ("Cargo.toml", cargo, "serde = \"1\"", "serde = \"2\"\ntest = \"1\"", false),
        ("Cargo.toml", cargo, "deny", "warn", true),
        ("Cargo.toml", cargo, "[lib]", "[lib]\ntest = false", true),
        ("Cargo.toml", cargo, "[package]", "lib = { harness = false }\n[package]", true),
        ("pyproject.toml", python, ">=8", ">=9", false),
        ("pyproject.toml", python, "-q", "--collect-only", true),
        ("setup.cfg", ini, "==8", "==9", false),
        ("setup.cfg", ini, "-q", "-k nothing", true),
    ];
    for (path, old, from, to, held) in edits {
        check(
            &Rules::default(),
            &[(path, old, &old.replace(from, to), held.then_some(ManifestCheckSettings))],
        );
    }
}

#[test]
fn a_change_past_its_limits_has_its_own_verdict() {
    let change = tree(&[("a", "1234"), ("b", "123456")]);
    let reasons = |max_files, max_bytes| {
        verdict(&Rules { max_files, max_bytes, ..Rules::default() }, &Tree::new(), &change)
            .reasons(Decision::Refused)
    };
    assert_eq!(reasons(2, 10), [""; 0]);
    assert_eq!(reasons(1, 10), ["the change has 2 files, and the limit is 1"]);
    assert_eq!(reasons(2, 9), ["the changed files hold 10 bytes, and the limit is 9; the largest is b"]);
}

#[test]
fn odd_paths_are_judged_as_bytes_and_shown_as_text() {
    let rules = Rules { protected: strings(&["k*/*"]), ..Rules::default() };
    let verdict = verdict(&rules, &Tree::new(), &tree(&[(b"k\xff/\x1b[2J\"\xc3\xa9", "x")]));
    assert_eq!(
        verdict.reasons(Decision::Refused),
        [r#""k\377/\033[2J\"é": protected by protected_paths k*/*"#]
    );
}

#[test]
fn paths_have_classes() {
    let cases = [
        (Class::Test, "a/b_test.go conftest.py a/testdata/go.mod src/test/A.java a.spec.tsx"),
        (Class::CheckConfig, "Makefile tests/pytest.ini jest.config.ts"),
        (Class::Manifest, "a/Cargo.toml requirements-dev.txt go.mod"),
        (Class::Lockfile, "go.sum web/package-lock.json"),
        (Class::RuleFile, "AGENTS.md"),
        (Class::Other, "latest.go test contest/a.py src/tests.rs"),
    ];
    for (class, paths) in cases {
        paths.split(' ').for_each(|path| assert_eq!(classify(path.as_bytes()), class, "{path}"));
    }
    assert!(Globs::new(&dependency_globs()).matches(b"Cargo.lock"));
}
