//! An item's ticket: cleaned, bounded, and read again when a person starts the item anew.

use crate::compact::compact;
use crate::policy::Labels;
use crate::text::same_name;
use crate::ticket::TicketRef;

const MAX_TITLE_BYTES: usize = 1 << 10;
const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_LABELS: usize = 100;
const MAX_CRITERIA: usize = 20;

compact! {
    pub struct Ticket {
        pub title: String,
        pub body: String,
        pub labels: Vec<String>,
        pub criteria: Vec<String>,
        /// `None` for text that was submitted with no tracker.
        pub reference: Option<TicketRef>,
        /// Its author cannot write to the repository.
        pub outsider: bool,
    }
}

impl Ticket {
    /// With no `criteria`, the body's checklist gives them. The error says which limit is passed.
    pub fn new(
        title: String,
        body: String,
        mut labels: Vec<String>,
        criteria: Vec<String>,
    ) -> Result<Self, String> {
        let clean =
            |text: &str| text.trim_start_matches('\u{feff}').replace("\r\n", "\n").trim_end().to_owned();
        let (title, body) = (clean(&title).trim_start().to_owned(), clean(&body));
        let passes =
            |list: &[String], limit| list.len() > limit || list.iter().any(|it| it.len() > MAX_TITLE_BYTES);
        let mistakes = [
            (title.is_empty(), "the ticket needs a title"),
            (title.len() > MAX_TITLE_BYTES, "the title is longer than 1 KiB; move some of it to the body"),
            (
                body.len() > MAX_BODY_BYTES,
                "the body is longer than 256 KiB; shorten it, or commit the material",
            ),
            (passes(&labels, MAX_LABELS), "a ticket has at most 100 labels of 1 KiB"),
            (passes(&criteria, MAX_CRITERIA), "a ticket has at most 20 criteria of 1 KiB"),
        ];
        if let Some((_, why)) = mistakes.into_iter().find(|(found, _)| *found) {
            return Err(why.into());
        }
        let criteria = if criteria.is_empty() { criteria_in(&body) } else { criteria };
        labels.sort();
        Ok(Self { title, body, labels, criteria, ..Self::default() })
    }

    /// The criteria that came with the submission, and not from the body.
    pub fn given_criteria(&self) -> Vec<String> {
        if self.criteria == criteria_in(&self.body) { Vec::new() } else { self.criteria.clone() }
    }

    /// `labels` as they would be without the changes that the lane has made since this ticket was read.
    pub fn without_own_changes(&self, mut labels: Vec<String>, lane: &Labels) -> Vec<String> {
        let is_ours = |label: &String| {
            lane.values().flat_map(|it| it.add.iter().chain(&it.remove)).any(|own| same_name(own, label))
        };
        labels.retain(|label| !is_ours(label));
        labels.extend(self.labels.iter().filter(|label| is_ours(label)).cloned());
        labels
    }
}

/// The body's checklist. A long one loses nothing: the rest of it becomes the last criterion.
pub(super) fn criteria_in(body: &str) -> Vec<String> {
    use pulldown_cmark::{Event, Options, Parser};
    let mut criteria: Vec<_> = Parser::new_ext(body, Options::ENABLE_TASKLISTS)
        .into_offset_iter()
        .filter(|(event, _)| matches!(event, Event::TaskListMarker(_)))
        .filter_map(|(_, marker)| Some(body[marker.end..].lines().next()?.trim().to_owned()))
        .filter(|criterion| !criterion.is_empty())
        .collect();
    if criteria.len() > MAX_CRITERIA {
        let rest = criteria.split_off(MAX_CRITERIA - 1);
        criteria.push(rest.join("; "));
    }
    criteria
}
