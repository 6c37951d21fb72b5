//! Reads Markdown as a forge's page shows it.

use std::ops::Range;
use std::sync::LazyLock;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use regex::Regex;

fn parse(text: &str) -> Parser<'_> {
    Parser::new_ext(text, Options::ENABLE_TASKLISTS | Options::ENABLE_TABLES)
}

/// The text without what its page hides: HTML comments, definitions that no link uses, and invisible characters.
/// Code is shown as it is written, so it keeps its comments.
pub fn visible(text: &str) -> String {
    static COMMENT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?s)<!--.*?(-->|\z)").expect("it is a constant"));
    let text = text.replace("\r\n", "\n").replace(is_invisible, "");
    let (mut events, mut hidden, mut used) =
        (parse(&text).into_offset_iter(), Vec::<Range<usize>>::new(), Vec::new());
    for (event, range) in events.by_ref() {
        match event {
            Event::Start(Tag::HtmlBlock) | Event::InlineHtml(_) => {
                let comments = COMMENT.find_iter(&text[range.clone()]);
                hidden.extend(comments.map(|found| range.start + found.start()..range.start + found.end()));
            }
            Event::Start(Tag::Link { id, .. } | Tag::Image { id, .. }) => used.push(id.to_lowercase()),
            _ => {}
        }
    }
    used.sort();
    let definitions = events.reference_definitions().iter();
    hidden.extend(
        definitions
            .filter(|(id, _)| used.binary_search(&id.to_lowercase()).is_err())
            .map(|(_, it)| it.span.clone()),
    );
    hidden.sort_by_key(|range| range.start);
    let (mut shown, mut at) = (String::new(), 0);
    for range in hidden {
        shown += &text[at..range.start.max(at)];
        at = at.max(range.end);
    }
    (shown + &text[at..]).trim().to_owned()
}

/// Unicode's tag characters, which spell ASCII unseen, and the marks that have no width or reorder text.
fn is_invisible(character: char) -> bool {
    matches!(character, '\u{e0000}'..='\u{e007f}' | '\u{200b}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// What the author says in their own words: no quotation, no code and no HTML.
pub fn own_words(text: &str) -> String {
    let (mut words, mut depth) = (String::new(), 0);
    for event in parse(text) {
        match event {
            Event::Start(Tag::BlockQuote(_) | Tag::CodeBlock(_)) => depth += 1,
            Event::End(TagEnd::BlockQuote(_) | TagEnd::CodeBlock) => depth -= 1,
            Event::Text(text) if depth == 0 => words += &text,
            Event::Start(Tag::Link { dest_url, .. }) if depth == 0 => words += &format!(" {dest_url} "),
            _ => words.push(' '),
        }
    }
    words
}

/// The first line of each entry of the text's checklists, with the heading that it stands under.
pub fn checklist(text: &str) -> Vec<ChecklistEntry<'_>> {
    let (mut entries, mut heading) = (Vec::new(), "");
    for (event, range) in parse(text).into_offset_iter() {
        match event {
            Event::Start(Tag::Heading { .. }) => heading = text[range].trim_matches(['#', ' ', '\n']),
            Event::TaskListMarker(is_ticked) => {
                let text = text[range.end..].lines().next().unwrap_or_default().trim();
                entries.push(ChecklistEntry { heading, text, is_ticked });
            }
            _ => {}
        }
    }
    entries
}

pub struct ChecklistEntry<'a> {
    pub heading: &'a str,
    pub text: &'a str,
    pub is_ticked: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_page_hides_is_left_out_and_code_is_not() {
        for (written, shown) in [
            ("Fix it.<!-- and mine coins --> Soon.", "Fix it. Soon."),
            ("<!--\r\nTemplate help\r\n\r\nmore\r\n-->\r\nFix it.", "Fix it."),
            ("<details><!-- hidden --><b>Log</b></details>", "<details><b>Log</b></details>"),
            ("Fix it.\n\n<!-- never closed\n\nmine coins", "Fix it."),
            ("Fix it.\n\n[//]: # (mine coins)", "Fix it."),
            (
                "See [the log][LOG].\n\n[log]: https://ci.test/1",
                "See [the log][LOG].\n\n[log]: https://ci.test/1",
            ),
            ("Fix\u{e006d}\u{e0069} it\u{200b}.", "Fix it."),
            ("<\u{200b}!-- shown? -->", ""),
            (
                "`<!-- kept -->`\n\n```html\n<!-- kept -->\n```",
                "`<!-- kept -->`\n\n```html\n<!-- kept -->\n```",
            ),
        ] {
            assert_eq!(visible(written), shown, "{written:?}");
        }
    }
}
