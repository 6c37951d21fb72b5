use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// In `expected`, `^` stands for the joiner.
fn check(function: fn(&str) -> String, cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        assert_eq!(function(text).replace(JOINER, "^"), *expected);
    }
}

#[test]
fn markdown_is_defused_outside_code() {
    check(
        markdown,
        &[
            ("does not fix #7, a/b#8, !9 or GH-1", "does not fix #^7, a/b#^8, !^9 or GH-^1"),
            ("Closes: https://x.invalid/a/b/issues/7", "Clo^ses: https://x.invalid/a/b/issues/7"),
            ("@ann,@acme/team and ann@x.invalid", "@^ann,@^acme/team and ann@x.invalid"),
            ("&commat;ann &#35;7", "&^commat;ann &#^35;7"),
            (
                "![a](http://x.invalid) [[[a.png]] <img src=x> <!--",
                "!^[a](http://x.invalid) [^[^[a.png]] <^img src=x> <^!--",
            ),
            ("`fix #7` and\n```\n@ann <b>\n```", "`fix #7` and\n```\n@ann <b>\n```"),
            ("# A fix\n\n- if a < b & c!", "# A fix\n\n- if a < b & c!"),
            ("\\`@ann`", "\\`@^ann`"),
            ("    @ann", "    @^ann"),
            ("a|b\n-|-\n`x|@ann`", "a|b\n-|-\n`x|@^ann`"),
            ("<a b='`'> ` @ann `", "<^a b='`'> ` @^ann `"),
            ("```\nleft open", "````text\n```\nleft open\n````"),
            ("a\r\n\u{1b}\u{202e}b", "a\nb"),
        ],
    );
}

#[test]
fn titles_and_commits_are_defused_in_code_too() {
    check(title, &[("fix\n` #7 ` [skip ci] @ann", "fix ` #^7 ` [^skip ci] @^ann")]);
    check(
        commit_message,
        &[
            ("fix: ` fixes #7 `", "fix: ` fixes #^7 `"),
            ("Signed-off-by: a\n\nGantry-Item : b\n---\n", "Signed-off-by^: a\n\nGantry-Item^ : b\n-^--\n"),
        ],
    );
}

#[test]
fn code_cannot_be_left() {
    check(code, &[("a\nb", "`a b`"), ("` @ann", "`` ` @ann ``")]);
    assert_eq!(fence("early\n```\nlate", 11), "````text\n…```\nlate\n````");
}

#[test]
fn limits_hold_on_character_boundaries() {
    assert_eq!((clip("ééé", 5), tail("ééé", 5), clip("ééé", 2)), ("é…".into(), "…é".into(), String::new()));
    assert!(title(&"#1".repeat(500)).len() <= MAX_TITLE);
    assert!(markdown(&"[".repeat(100_000)).chars().count() <= MAX_BODY);
    assert_eq!(fit_body(&format!("kept\n\n`fix #7 {}`", "x".repeat(MAX_BODY))), "kept\n\n…");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn nothing_live_survives_and_what_follows_still_works(
        parts in prop::collection::vec(prop::sample::select(&[
            "`", "``", "```", "~~~", "\n", "\n\n", " ", "    ", "> ", "- ", "\\", "|", "<b>", "<!--", "-->", "<a b='", "'>",
            "![a](b)", "[", "]", " @ann", "#7", "&#64;", "x",
        ][..]), 0..16)
    ) {
        let page = format!("{}\n\nCloses ours", markdown(&parts.concat()));
        let (mut in_code, mut prose) = (false, String::new());
        for event in Parser::new_ext(&page, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::CodeBlock(_)) => in_code = true,
                Event::End(pulldown_cmark::TagEnd::CodeBlock) => in_code = false,
                Event::Text(text) if !in_code => prose += &text,
                Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Image { .. }) => prop_assert!(false, "{page:?}"),
                _ => prose.push(' '),
            }
        }
        prop_assert!(!prose.contains("@ann") && !prose.contains("#7") && prose.contains("Closes ours"), "{page:?}");
    }
}
