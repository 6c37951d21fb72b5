use std::io::Read;

use super::*;

/// What a job does, and the change that it comes to. `!` starts what cannot be carried.
const CASES: &[(&str, &[&str])] = &[
    ("touch src/lib; chmod 600 src.txt; cp -p tool t; mv t tool; mkdir empty", &[]),
    (
        r"printf '\211PNG\0' > a.png; : > empty; rm tool",
        &["Deleted tool", r"File a.png \x89PNG\x00", "File empty"],
    ),
    (
        "mv docs/guide guide; cp tool copy",
        &["Deleted docs/guide", r"Executable copy run\n", r"File guide guide\n"],
    ),
    ("chmod +x src.txt; chmod -x tool", &[r"Executable src.txt a\n", r"File tool run\n"]),
    (
        "rm link; ln -s /etc/passwd link; ln -s ../tool docs/up",
        &["Link docs/up ../tool", "Link link /etc/passwd"],
    ),
    (
        "rm -r docs tool; echo x > docs; mkdir tool; : > tool/y",
        &["Deleted docs/guide", "Deleted tool", r"File docs x\n", "File tool/y"],
    ),
    ("mv docs .git/docs; ln -s .git/docs docs", &["Deleted docs/guide", "Link docs .git/docs"]),
    (r#"printf '\351\r\n' > "$(printf 'a "b\377')""#, &[r#"File a \"b\xff \xe9\r\n"#]),
    ("touch -r src.txt .git/t; echo b > src.txt; touch -r .git/t src.txt", &[r"File src.txt b\n"]),
    ("echo b > src.txt; git checkout -qb other; git commit -qam mine; rm -rf .git", &[r"File src.txt b\n"]),
    (
        "touch build/out x.log docs/y.log keep.log a '{a,b}'; echo new > build/kept",
        &["File a", r"File build/kept new\n", "File keep.log"],
    ),
    ("echo /out > .gitignore; mkdir out; touch out/x build/y", &[r"File .gitignore /out\n", "File build/y"]),
    ("mkdir env; echo '*' > env/.gitignore; touch env/x; mkfifo env/pipe", &[]),
    (
        "ln -s /dev/zero docs/.gitignore; mkfifo src/.gitignore; touch docs/x src/x",
        &["! src/.gitignore", "File docs/x", "File src/x", "Link docs/.gitignore /dev/zero"],
    ),
    ("seq 300000 > build/rules; mv build/rules docs/.gitignore", &["! docs/.gitignore", "! docs/.gitignore"]),
    ("git init -q sub; echo x > sub/file; mkdir .GIT", &["! .GIT", r"File sub/file x\n"]),
    ("touch module/file", &["! module/file"]),
    ("rmdir module", &["! module"]),
    ("rm tool; mkfifo tool; truncate -s 50G sparse", &["! sparse", "! tool"]),
    ("mkdir shut; echo x > shut/in; chmod 0 shut/in shut src .", &[r"File shut/in x\n"]),
];

const LIMITS: Limits = Limits { wall_ms: 0, idle_ms: None, change_bytes: 1 << 20, change_files: 10 };

#[test]
fn a_change_is_the_final_files_against_the_tree() {
    let bench = Bench::new();
    let (source, mut checkout) = (bench.origin.source(), bench.checkout(None));
    for (script, expected) in CASES {
        bench.work(&mut checkout, &source, script);
        let changes = checkout.changes(&LIMITS).unwrap();
        let carried = changes.carried.iter().map(|change| {
            let mut content = Vec::new();
            assert_eq!(
                changes.content(change).unwrap().read_to_end(&mut content).unwrap() as u64,
                change.size
            );
            format!("{:?} {} {}", change.kind(), change.path.escape_ascii(), content.escape_ascii())
                .trim_end()
                .into()
        });
        let refused = changes.uncarried.iter().map(|refused| format!("! {}", refused.path.escape_ascii()));
        let mut found: Vec<String> = carried.chain(refused).collect();
        found.sort();
        assert_eq!(found, *expected, "{script}");
    }
}

#[test]
fn a_change_past_a_limit_is_refused_by_name() {
    let bench = Bench::new();
    let (source, mut checkout) = (bench.origin.source(), bench.checkout(None));
    for (script, carried, refused, why) in [
        ("touch $(seq 10); rm tool", 10, 1, "more than 10 files"),
        ("touch $(seq 500)", 10, 100, "more than 10 files"),
        ("truncate -s 600K a b", 1, 1, "its 600 KiB take the change past 1 MiB"),
        ("mkdir -p $(printf 'd/%.0s' $(seq 300))", 0, 1, "too deep"),
    ] {
        bench.work(&mut checkout, &source, script);
        let changes = checkout.changes(&LIMITS).unwrap();
        assert_eq!((changes.carried.len(), changes.uncarried.len()), (carried, refused), "{script}");
        assert!(changes.uncarried[0].why.contains(why), "{}", changes.uncarried[0].why);
    }
}
