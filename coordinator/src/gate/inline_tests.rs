//! Tests that live in source files cannot be restored by path, so the gate watches them for edits.

use std::collections::HashMap;

use bstr::ByteSlice;

/// Whether a test or an assertion that `before` has is not in `after` as it was. New ones do not count.
pub(super) fn weakened(name: &str, before: &[u8], after: &[u8]) -> bool {
    let units = |text| {
        let lines = live_lines(text);
        let mut units = assertions(&lines);
        if name.ends_with(".rs") {
            units.extend(rust_tests(&lines));
        }
        units
    };
    let mut missing = HashMap::new();
    for unit in units(before) {
        *missing.entry(unit).or_insert(0) += 1;
    }
    if missing.is_empty() {
        return false;
    }
    for unit in units(after) {
        missing.entry(unit).and_modify(|count| *count -= 1);
    }
    missing.values().any(|count| *count > 0)
}

/// Lines that belong together, without their indentation.
type Unit<'a> = Vec<&'a [u8]>;

fn unit<'a>(lines: &[&'a [u8]]) -> Unit<'a> {
    lines.iter().map(|line| line.trim_ascii()).filter(|line| !line.starts_with(b"//")).collect()
}

/// The lines that are neither blank nor inside a block comment.
fn live_lines(text: &[u8]) -> Vec<&[u8]> {
    let mut in_comment = false;
    let live = |line: &&[u8]| {
        let commented = in_comment || line.trim_ascii().starts_with(b"/*");
        in_comment = commented && !line.contains_str("*/");
        !commented && !line.is_empty()
    };
    text.lines().map(<[u8]>::trim_ascii_end).filter(live).collect()
}

/// Assertions, also in doc comments, and Python's doctests with the line that they expect.
fn assertions<'a>(lines: &[&'a [u8]]) -> Vec<Unit<'a>> {
    const STARTS: [&str; 8] =
        ["assert ", "assert(", "assert!", "assert_", "assert.", "debug_assert", "self.assert", "expect("];
    let found = lines.iter().enumerate().filter_map(|(index, line)| {
        let line = line.trim_ascii();
        let code = line.strip_prefix(b"///").or(line.strip_prefix(b"//!")).unwrap_or(line).trim_ascii();
        if code.starts_with(b">>> ") {
            let next = lines.get(index + 1).map(|next| next.trim_ascii());
            let expected = next.filter(|next| !next.starts_with(b"\"\"\""));
            return Some([code].into_iter().chain(expected).collect());
        }
        STARTS.iter().any(|start| code.starts_with_str(start)).then(|| vec![code])
    });
    found.collect()
}

/// Every item that is marked as a test or lies in a test module, with its attributes, and each such module's header.
fn rust_tests<'a>(lines: &[&'a [u8]]) -> Vec<Unit<'a>> {
    let indent = |line: &[u8]| line.len() - line.trim_ascii_start().len();
    let (mut units, mut module_indent, mut start) = (Vec::new(), None, 0);
    while start < lines.len() {
        let is_preamble =
            |line: &[u8]| line.starts_with(b"//") || line.starts_with(b"#") && line.ends_with(b"]");
        let preamble = lines[start..].iter().take_while(|line| is_preamble(line.trim_ascii())).count();
        let head = (start + preamble).min(lines.len() - 1);
        let code = lines[head].trim_ascii();
        let marked = lines[start..=head].iter().any(|line| marks_test(line.trim_ascii()));
        let mut end = head;
        if code == b"}" && module_indent.is_some_and(|module| indent(lines[head]) <= module) {
            module_indent = None;
        } else if marked || module_indent.is_some() {
            if code.ends_with(b"{") && code.fields_with(char::is_whitespace).any(|word| word == b"mod") {
                module_indent.get_or_insert(indent(lines[head]));
            } else {
                end += item_length(&lines[head..]) - 1;
            }
            if !code.starts_with(b"use ") {
                units.push(unit(&lines[start..=end]));
            }
        }
        start = end + 1;
    }
    units
}

fn marks_test(line: &[u8]) -> bool {
    let words = || line.split(|byte| !byte.is_ascii_alphanumeric()).take(5);
    line.starts_with(b"#")
        && !line.contains_str("not(test")
        && words().any(|word| matches!(word, b"test" | b"rstest"))
}

/// The number of lines up to where the item's braces close.
fn item_length(lines: &[&[u8]]) -> usize {
    let mut depth = 0;
    let last = lines.iter().position(|line| {
        depth += line.iter().map(|byte| i64::from(*byte == b'{') - i64::from(*byte == b'}')).sum::<i64>();
        depth <= 0 && matches!(line.last(), Some(b'}' | b';'))
    });
    last.map_or(lines.len(), |last| last + 1)
}
