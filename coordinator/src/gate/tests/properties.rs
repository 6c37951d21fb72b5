use std::io::Write;
use std::process::{Command, Stdio};

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn path() -> impl Strategy<Value = String> {
    let folders = vec(select(&["a/", "A/", "tests/", "é x/", ".github/"][..]), 0..3);
    (folders, select(&["b", "B.go", "b_test.go", "Makefile"][..]))
        .prop_map(|(folders, name)| folders.concat() + name)
}

fn any_tree() -> impl Strategy<Value = Tree> {
    let content = select(&["one", "two", "#!one", "-> b", "-> ../b", "x // nolint"][..]);
    btree_map(path(), content, 0..12).prop_map(|files| tree(&files.into_iter().collect::<Vec<_>>()))
}

fn glob() -> impl Strategy<Value = String> {
    vec(select(&["a", "A", "b", "tests", "*", "**", "*.go", "[ab]", "{a,é x}"][..]), 1..4)
        .prop_map(|names| names.join("/"))
}

fn any_rules() -> impl Strategy<Value = Rules> {
    let list = || vec(glob(), 0..2);
    (list(), vec(vec(glob(), 1..3), 0..2), list(), list()).prop_map(
        |(protected, allowed, append_only, review)| Rules {
            protected,
            allowed,
            append_only,
            review,
            ..Rules::default()
        },
    )
}

/// What git lists between two trees.
fn name_status(old: &Tree, new: &Tree) -> BTreeSet<String> {
    let folder = tempfile::tempdir().unwrap();
    let git = |args: &[&str], input: &[u8]| {
        let mut command = Command::new("git");
        command.args(args).current_dir(&folder).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    let mut script = String::new();
    for (branch, tree) in [("old", old), ("new", new)] {
        script += &format!("commit refs/heads/{branch}\ncommitter a <a@example.com> 0 +0000\ndata 0\n");
        for (path, (mode, content)) in tree {
            let mode = match mode {
                Mode::Link => 120000,
                Mode::Executable => 100755,
                _ => 100644,
            };
            script += &format!(
                "M {mode} inline {path}\ndata {}\n{}\n",
                content.len(),
                BString::from(content.clone())
            );
        }
    }
    git(&["init", "-q", "--bare", "--template=", "-b", "old"], b"");
    git(&["fast-import", "--quiet"], script.as_bytes());
    let listed =
        git(&["-c", "core.quotePath=false", "diff", "--name-status", "--no-renames", "old", "new"], b"");
    listed.lines().map(str::to_owned).collect()
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn adding_a_rule_never_lets_more_through(
        old in any_tree(), new in any_tree(), rules in any_rules(), glob in glob(), which in 0..7, limit in 1..12u32,
    ) {
        let mut tighter = rules.clone();
        match which {
            0 => tighter.protected.push(glob),
            1 => tighter.allowed.push(vec![glob]),
            2 => tighter.append_only.push(glob),
            3 => tighter.review.push(glob),
            4 => tighter.check_scripts.push(glob),
            5 => tighter.max_files = limit,
            _ => tighter.max_bytes = limit.into(),
        }
        let (before, after) = (verdict(&rules, &old, &new), verdict(&tighter, &old, &new));
        prop_assert!(after.decision >= before.decision);
        // Past a limit the whole change is refused, and no file is read.
        if which < 5 {
            prop_assert!(before.paths.iter().zip(&after.paths).all(|(before, after)| after.decision >= before.decision));
        }
    }

    #[test]
    fn shortcuts_match_as_compiled_globs_do(glob in glob(), paths in vec(path(), 20)) {
        let compiled = globset::GlobBuilder::new(&glob).literal_separator(true).build().unwrap().compile_matcher();
        let globs = Globs::new(&[glob]);
        for path in paths {
            prop_assert_eq!(globs.matches(path.as_bytes()), compiled.is_match(&path), "{}", path);
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn a_verdict_lists_what_git_lists(old in any_tree(), new in any_tree()) {
        let line = |path: &PathVerdict| format!("{}\t{}", serde_json::json!(path.status).as_str().unwrap(), path.path);
        let listed: BTreeSet<_> = verdict(&Rules::default(), &old, &new).paths.iter().map(line).collect();
        prop_assert_eq!(listed, name_status(&old, &new));
    }
}
