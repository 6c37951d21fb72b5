use serde_json::{Value as Json, json};

use super::*;

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let expected = json!({"a": {"x": 1, "y": "é😀"}, "b": {"x": 2, "y": "é😀"}, "c": "1\n2\n"});
    let yaml = "# note\na: &a\n  x: 1 # one\n  y: é😀\nb:\n  x: 2\n  <<: *a\nc: |\n  1\n  2\n";
    let files = [
        yaml.to_owned(),
        format!("\u{feff}{}", yaml.replace('\n', "\r\n")),
        format!("---\n{yaml}...\n"),
        format!("{yaml}---\n"),
        "a: &a {x: 1, y: é😀}\nb: {<<: [{x: 2}, *a]}\nc: \"1\\n2\\n\"".to_owned(),
        expected.to_string(),
        format!("{expected:#}").replace("  ", "\t").replace('é', "\\u00e9").replace('😀', "\\ud83d\\ude00"),
    ];
    for file in files {
        assert_eq!(read::<Json>("f", file.as_bytes()).as_ref(), Ok(&expected), "{file}");
    }
}

#[test]
fn json_that_opens_with_a_comment_is_still_json() {
    assert_eq!(read::<Json>("f.json", b"// note\n{\"a\": \"\\ud83d\\ude00\"}"), Ok(json!({"a": "😀"})));
}

#[test]
fn text_stays_as_it_is_written() {
    assert_eq!(
        read::<Vec<String>>("f", b"[1.10, true, 007, no, '~']").unwrap(),
        ["1.10", "true", "007", "no", "~"]
    );
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    let laughs: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let deepening: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    let cases = [
        (b"a: 1\nb: 2\na: 3".to_vec(), "f:3: a: this key is already set on line 1"),
        (b"a: 1\nb: \xff".to_vec(), "f:2: this is not UTF-8"),
        (b"a: 1\n b: 2".to_vec(), "f:2: invalid YAML"),
        (b"a: 1\n---\nb: 2".to_vec(), "more than one YAML document"),
        (b"a: ! grep TODO".to_vec(), "f:1: a: YAML reads a leading `!` as a tag"),
        (b"a: &a [*a]".to_vec(), "inside its own anchor"),
        (b"a: {<<: 1}".to_vec(), "`<<` takes a map"),
        (vec![b' '; MAX_BYTES + 1], "the limit is 1048576"),
        ("- a\n".repeat(5001).into(), "f:1: this map or list is past the limit"),
        ("- ".repeat(100_000).into(), "limit"),
        ("[".repeat(100_000).into(), "limit"),
        (format!("a0: &a0 x\n{laughs}").into(), "with its aliases expanded"),
        (format!("a0: &a0 x\n{deepening}").into(), "nested past the limit"),
        (
            format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(20)).into(),
            "with its aliases expanded",
        ),
    ];
    for (file, expected) in cases {
        let message = read::<Json>("f", &file).unwrap_err().to_string();
        assert!(message.contains(expected), "{message} lacks {expected}");
    }
}
