//! Shortens, compares and defuses text. Pure.

pub mod inert;
pub mod markdown;

const CUT: &str = "…";

/// The start of the text, in at most `max_bytes`, with a mark if it was cut.
pub fn clip(text: &str, max_bytes: usize) -> String {
    match max_bytes.checked_sub(CUT.len()) {
        _ if text.len() <= max_bytes => text.to_owned(),
        Some(room) => format!("{}{CUT}", &text[..text.floor_char_boundary(room)]),
        None => String::new(),
    }
}

/// As [`clip`], but the end of the text.
pub fn tail(text: &str, max_bytes: usize) -> String {
    match max_bytes.checked_sub(CUT.len()) {
        _ if text.len() <= max_bytes => text.to_owned(),
        Some(room) => format!("{CUT}{}", &text[text.ceil_char_boundary(text.len() - room)..]),
        None => String::new(),
    }
}

/// Labels, logins and repository names are the same whatever their case.
pub fn same_name(a: &str, b: &str) -> bool {
    a.chars().flat_map(char::to_lowercase).eq(b.chars().flat_map(char::to_lowercase))
}

pub fn has_name(names: &[String], name: &str) -> bool {
    names.iter().any(|other| same_name(other, name))
}
