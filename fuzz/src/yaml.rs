//! The reader of lanes files, manifests and the operator's configuration. Input: the file.

use gantry_coordinator::policy::{
    Ceiling, Problems, RepositoryDefaults,
    document::{MAX_BYTES, read},
};
use serde_json::Value;

/// YAML allows no longer key on one line.
const MAX_KEY_BYTES: usize = 1024;
/// The reader's limit on text with its aliases expanded, with room for JSON's escapes and punctuation.
const MAX_EXPANDED_BYTES: usize = 32 * MAX_BYTES;

pub fn check(input: &[u8]) {
    let tree = read::<Value>("f", input);
    let typed = [read::<Ceiling>("f", input).err(), read::<RepositoryDefaults>("f", input).err()];
    for problems in typed.iter().flatten().chain(tree.as_ref().err()) {
        check_problems(input, problems);
    }
    check_json(input, &tree);
    let Ok(tree) = tree else { return };

    let written = tree.to_string();
    assert!(written.len() <= MAX_EXPANDED_BYTES);
    if written.len() <= MAX_KEY_BYTES {
        assert_eq!(read("f", written.as_bytes()).as_ref(), Ok(&tree), "it reads differently as JSON");
    }
    let text = str::from_utf8(input).unwrap();
    if !text.contains('\r') {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(read("f", saved.as_bytes()), Ok(tree), "it reads differently as Windows saves it");
    }
}

/// A refusal says why, points into the file, and cannot drive a terminal.
fn check_problems(input: &[u8], problems: &Problems) {
    assert!(!problems.0.is_empty());
    let lines = input.split(|byte| b"\r\n".contains(byte)).count() as u32;
    for problem in &problems.0 {
        assert!(problem.line.is_some_and(|line| (1..=lines + 1).contains(&line)), "{problem}");
        assert!(!problem.message.is_empty() && !problem.to_string().contains(char::is_control));
    }
}

/// A JSON object reads as it does to a JSON parser, unless it repeats a key or passes a limit.
fn check_json(input: &[u8], tree: &Result<Value, Problems>) {
    let Ok(json @ Value::Object(_)) = serde_json::from_slice(input) else { return };
    match tree {
        Ok(tree) => assert!(is_same(tree, &json), "{json} was read as {tree}"),
        Err(problems) => {
            let why = problems.to_string();
            assert!(
                why.contains("already set") || why.contains("limit") || input.len() > MAX_KEY_BYTES,
                "{why}"
            );
        }
    }
}

/// The two parsers round long numbers differently.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(_), Value::Number(_)) => a.as_f64().map(|a| a as f32) == b.as_f64().map(|b| b as f32),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_same(a, b)))
        }
        _ => a == b,
    }
}
