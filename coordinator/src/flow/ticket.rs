//! An item's ticket: cleaned, bounded, and read again when a person starts the item anew.

use crate::compact::compact;
use crate::policy::Labels;
use crate::text::markdown::{self, ChecklistEntry};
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
    let entries =
        markdown::checklist(body).into_iter().filter(|entry| !entry.text.is_empty() && !is_form_box(entry));
    let mut criteria: Vec<_> = entries.map(|entry| entry.text.to_owned()).collect();
    if criteria.len() > MAX_CRITERIA {
        let rest = criteria.split_off(MAX_CRITERIA - 1);
        criteria.push(rest.join("; "));
    }
    criteria
}

/// An issue form's box says what the reporter has done or agrees to, and nothing of the change.
fn is_form_box(entry: &ChecklistEntry) -> bool {
    const HEADINGS: [&str; 7] = [
        "code of conduct",
        "terms",
        "prerequisites",
        "existing issue",
        "before submitting",
        "validations",
        "confirmation",
    ];
    const PLEDGES: [&str; 10] = [
        "i agree",
        "i have ",
        "i've ",
        "i’ve ",
        "i confirm",
        "i understand",
        "i am willing",
        "i'm willing",
        "i searched",
        "i checked",
    ];
    let (heading, text) = (entry.heading.to_lowercase(), entry.text.to_lowercase());
    // A criterion may be in a user's words, as in "I can export a cart", but is not ticked before the work is done.
    (entry.is_ticked && text.starts_with("i "))
        || PLEDGES.iter().any(|pledge| text.starts_with(pledge))
        || HEADINGS.iter().any(|words| heading.contains(words) && entry.is_ticked)
}
