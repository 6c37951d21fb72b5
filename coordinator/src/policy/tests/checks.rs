use super::*;
use crate::policy::check::{Execution, Findings, Status, baseline, digest, judge};

fn run(exit_code: i32, output: &str) -> Execution<'_> {
    Execution { exit_code, output: output.as_bytes(), cut: false }
}

fn fail(new: &[&str]) -> Status {
    Status::Fail { new: new.iter().map(ToString::to_string).collect() }
}

#[test]
fn only_known_findings_are_forgiven() {
    const REPEATED: &str = "b.go:3: older\nb.go:4: older\nb.go:5: older";
    let lint = Check { matches: Some(r"^\S+:\d+".into()), ..Check::default() };
    let counted = Check { ratchet: Ratchet::Count, ..lint.clone() };
    let advisory = Check { tolerance: Tolerance::Advisory, ..lint.clone() };
    let base = Findings::of(&lint, &run(1, "/checkout/a.go:1:2: old (0.03s)\nb.go:3: older\n2 issues"));
    let cases = [
        (&lint, run(0, "c.go:1: x"), Status::Pass),
        (&lint, run(1, "  a.go:9:9: old (1.50s)\r\n1 issue"), Status::Known),
        (&lint, run(1, "b.go:3: older\nc.go:1: new"), fail(&["c.go:1: new"])),
        (&lint, run(1, "panic"), fail(&[])),
        (&lint, Execution { cut: true, ..run(1, "b.go:3: older") }, fail(&[])),
        (&lint, run(2, "b.go:3: older\npanic"), fail(&[])),
        (&lint, run(137, "b.go:3: older"), fail(&[])),
        (&lint, run(127, "b.go:3: older"), Status::CouldNotRun),
        (&counted, run(1, "c.go:1: new\nd.go:1: new"), Status::Known),
        (&lint, run(1, REPEATED), fail(&REPEATED.lines().collect::<Vec<_>>())),
        (&counted, run(1, REPEATED), fail(&REPEATED.lines().collect::<Vec<_>>())),
        (&advisory, run(1, "c.go:1: new"), Status::Reported),
    ];
    for (check, run, expected) in cases {
        assert_eq!(judge(check, &run, base.as_ref()), expected, "{}", String::from_utf8_lossy(run.output));
    }
    assert_eq!(judge(&lint, &run(1, "b.go:3: older"), None), fail(&[]));
}

#[test]
fn very_many_findings_are_compared_by_number() {
    let (check, lines) = (Check::default(), |range: std::ops::Range<u32>| {
        range.map(|n| format!("f{n}\n")).collect::<String>()
    });
    let base = Findings::of(&check, &run(1, &lines(0..2001)));
    assert_eq!(judge(&check, &run(1, &lines(5..2006)), base.as_ref()), Status::Known);
    assert_eq!(judge(&check, &run(1, &lines(0..2002)), base.as_ref()), fail(&[]));
}

#[test]
fn baselines_are_keyed_by_their_content() {
    // The fingerprint is the start of `printf 'a.go:N: old' | sha256sum`.
    let entry = r#"{"version": 2, "harness": "local/demo", "sensor": "lint", "status": "fail", "count": 1, "total": 1,
                    "fingerprints": ["67e0bf61c261"]}"#;
    let read = |harness, text: &str| baseline(harness, [File { name: "x/y.json", bytes: text.as_bytes() }]);
    let forgiven = read("demo", &format!("\u{feff}{entry}")).unwrap();
    assert_eq!(judge(&Check::default(), &run(1, "a.go:12:3: old"), forgiven.get("lint")), Status::Known);
    assert!(read("other", entry).unwrap().is_empty());
    for damaged in
        [format!("<<<<<<< ours\n{entry}"), entry[1..].to_owned(), entry.replace("n\": 2", "n\": 3")]
    {
        assert!(read("demo", &damaged).is_err(), "{damaged}");
    }
}

#[test]
fn a_digest_ignores_what_varies_between_equal_failures() {
    let first = digest(&run(1, "a.go:1: want 2 at 0xc0001\nFAIL 0.01s"));
    assert_eq!(first, digest(&run(1, "FAIL 12.5s\na.go:7: want 2 at 0xc0ff2")));
    assert_ne!(first, digest(&run(1, "a.go:1: want 3 at 0xc0001\nFAIL 0.01s")));
}
