//! Whether people with write access vouch for a ticket's present text. Pure.

use std::collections::{BTreeSet, HashSet};

use super::{Admission, NotAdmitted};
use crate::text::same_name;
use crate::ticket::Ticket;

/// A ticket with its history. An empty login is someone unknown, who has no access.
pub struct Evidence {
    pub ticket: Ticket,
    /// Each application of a label, oldest first.
    pub labelled: Vec<(String, Act)>,
    /// Changes to the title or the body.
    pub edits: Vec<Act>,
}

pub struct Act {
    pub by: String,
    pub at: u64,
}

impl Evidence {
    /// The logins whose access [`Evidence::judge`] needs to know.
    pub fn people(&self, labels: &[String]) -> BTreeSet<&str> {
        let acts = labels.iter().filter_map(|label| self.application(label)).chain(self.later_edits(labels));
        acts.map(|act| act.by.as_str()).chain([self.ticket.author.as_str()]).collect()
    }

    pub fn judge(self, labels: &[String], writers: &HashSet<String>) -> Admission {
        let by_writer = |act: &Act| writers.contains(&act.by);
        let author_can_write = writers.contains(&self.ticket.author);
        let outside_edit_at =
            self.later_edits(labels).filter(|edit| !by_writer(edit)).map(|edit| edit.at).max();
        let refusal = match labels.iter().find(|label| !self.application(label).is_some_and(by_writer)) {
            Some(label) => Some(NotAdmitted::Label(label.clone())),
            None if labels.is_empty() && !author_can_write => Some(NotAdmitted::Author),
            None => outside_edit_at.map(|_| NotAdmitted::Edited),
        };
        let labeller = labels.iter().filter_map(|label| self.application(label)).max_by_key(|act| act.at);
        let voucher = labeller.map_or(&self.ticket.author, |act| &act.by);
        Admission {
            vouched_by: writers.get(voucher).cloned(),
            ticket: self.ticket,
            author_can_write,
            outside_edit_at,
            refusal,
        }
    }

    /// The latest application of a label that the ticket still has.
    fn application(&self, label: &str) -> Option<&Act> {
        self.ticket.labels.iter().find(|present| same_name(present, label))?;
        self.labelled.iter().rfind(|(name, _)| same_name(name, label)).map(|(_, act)| act)
    }

    /// An edit in the same second as the label counts as later.
    fn later_edits(&self, labels: &[String]) -> impl Iterator<Item = &Act> {
        let vouched = labels.iter().filter_map(|label| self.application(label)).map(|act| act.at).max();
        self.edits.iter().filter(move |edit| edit.at >= vouched.unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Acts<'a> = &'a [(&'a str, u64)];

    fn refusal(author: &str, labelled: Acts, edits: Acts, labels: &[String]) -> Option<NotAdmitted> {
        let act = |(by, at): &(&str, u64)| Act { by: (*by).into(), at: *at };
        let evidence = Evidence {
            ticket: Ticket { author: author.into(), labels: vec!["Go".into()], ..Ticket::default() },
            labelled: labelled.iter().map(|entry| ("Go".into(), act(entry))).collect(),
            edits: edits.iter().map(act).collect(),
        };
        evidence.judge(labels, &HashSet::from(["writer".into()])).refusal
    }

    #[test]
    fn only_a_writers_word_on_the_present_text_admits() {
        let label = || Some(NotAdmitted::Label("go".into()));
        let cases: [(Acts, Acts, _); 8] = [
            (&[("writer", 5)], &[("outsider", 4), ("writer", 6)], None),
            (&[("writer", 5)], &[("outsider", 5)], Some(NotAdmitted::Edited)),
            (&[("writer", 5)], &[("outsider", 6), ("writer", 7)], Some(NotAdmitted::Edited)),
            (&[("writer", 5)], &[("", 6)], Some(NotAdmitted::Edited)),
            (&[("writer", 5), ("writer", 7)], &[("outsider", 6)], None),
            (&[("writer", 5), ("outsider", 7)], &[], label()),
            (&[("", 5)], &[], label()),
            (&[], &[], label()),
        ];
        for (labelled, edits, expected) in cases {
            assert_eq!(
                refusal("outsider", labelled, edits, &["go".into()]),
                expected,
                "{labelled:?} {edits:?}"
            );
        }
        assert_eq!(refusal("outsider", &[], &[], &[]), Some(NotAdmitted::Author));
        assert_eq!(refusal("writer", &[], &[], &[]), None);
    }
}
