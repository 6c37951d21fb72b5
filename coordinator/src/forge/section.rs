//! The part of a pull request's body that is Gantry's. Its marker has its length and digest, which show a person's edit.

use std::ops::Range;

use crate::ids::digest;
use crate::text::inert;

const MARKER: &str = "\n\n<!-- gantry-section ";

pub fn marked(text: &str) -> String {
    // A browser saves every line's end as CRLF.
    let text = inert::fit_body(text).replace('\r', "");
    let text = text.trim();
    format!("{text}{MARKER}{} {:.12} -->", text.len(), digest(text))
}

/// The body with `text` in place of Gantry's last section, or at its end if a person has edited that.
/// `None` if it would be too long for the forge.
pub fn replace(body: &str, text: &str) -> Option<String> {
    let mut body = body.replace('\r', "");
    match untouched_section(&body) {
        Some(section) => body.replace_range(section, &marked(text)),
        None => body = format!("{}\n\n{}", body.trim_end(), marked(text)),
    }
    Some(body).filter(|body| body.chars().count() <= inert::MAX_BODY + MAX_MARKER_CHARS)
}

/// With room for the note that a cut section ends in.
const MAX_MARKER_CHARS: usize = 200;

fn untouched_section(body: &str) -> Option<Range<usize>> {
    let end = body.rfind(MARKER)?;
    let length: usize = body[end + MARKER.len()..].split(' ').next()?.parse().ok()?;
    let start = end.checked_sub(length)?;
    let section = marked(body.get(start..end)?);
    body[start..].starts_with(&section).then_some(start..start + section.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_persons_words_are_never_overwritten() {
        let (old, new) = (marked("Old\ntext é"), marked("New"));
        let edited = old.replace("Old", "Odd");
        for (body, expected) in [
            (old.clone(), new.clone()),
            (format!("Above\n{old}\nBelow").replace('\n', "\r\n"), format!("Above\n{new}\nBelow")),
            (edited.clone(), format!("{edited}\n\n{new}")),
            (format!("{edited}\n\n{old}"), format!("{edited}\n\n{new}")),
            ("All mine".into(), format!("All mine\n\n{new}")),
        ] {
            assert_eq!(replace(&body, "New"), Some(expected), "{body:?}");
        }
        assert_eq!(replace(&"a".repeat(65_400), "New"), None);
    }
}
