//! GitHub's search syntax, as far as a listed ticket can answer it. Pure.
//!
//! The search API is never called: its index lags, its quota is small, and Gitea has none like it.

use std::ops::RangeInclusive;
use std::str::FromStr;

use super::{Ticket, parse_time};
use crate::text::{has_name, same_name};

const MAX_QUERY_BYTES: usize = 1024;
const DAY_SECONDS: u64 = 86_400;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Query {
    /// Matches closed tickets in place of open ones.
    pub closed: bool,
    /// Each term, and whether it must be true or false.
    terms: Vec<(Term, bool)>,
    /// Owners or `owner/name`s. The repository must be within one of them, if there are any.
    scopes: Vec<String>,
    in_title: bool,
    in_body: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Term {
    Pull,
    Draft,
    AnyLabel(Vec<String>),
    Author(String),
    Assignee(String),
    Milestone(String),
    NoLabel,
    NoAssignee,
    NoMilestone,
    Created(RangeInclusive<u64>),
    Updated(RangeInclusive<u64>),
    Closed(RangeInclusive<u64>),
    Text(String),
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum QueryError {
    #[error("the search is longer than {MAX_QUERY_BYTES} bytes")]
    TooLong,
    #[error("the search has an unclosed quotation mark")]
    Quote,
    #[error("`{0}` needs a date such as 2026-01-31, >=2026-01-31 or 2026-01-01..2026-01-31")]
    Date(String),
    #[error(
        "the search term `{0}` cannot be honoured; use is:, state:, type:, draft:, label:, author:, assignee:, \
         milestone:, no:, repo:, org:, user:, created:, updated:, closed:, in: or plain words, and one intake \
         entry for each alternative"
    )]
    Unsupported(String),
}

impl FromStr for Query {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        if text.len() > MAX_QUERY_BYTES {
            return Err(QueryError::TooLong);
        }
        if text.matches('"').count() % 2 == 1 {
            return Err(QueryError::Quote);
        }
        let mut query = Self::default();
        split(text, char::is_whitespace).try_for_each(|word| query.add(word))?;
        Ok(query)
    }
}

impl Query {
    fn add(&mut self, word: &str) -> Result<(), QueryError> {
        let unsupported = || QueryError::Unsupported(word.to_owned());
        let (wanted, rest) = word.strip_prefix('-').map_or((true, word), |rest| (false, rest));
        let (key, raw) = rest.split_once(':').filter(|_| !rest.starts_with('"')).unwrap_or(("", rest));
        let value = raw.replace('"', "").to_lowercase();
        let grouped = split(word, |c| c == '(' || c == ')').next() != Some(word);
        if grouped || value.is_empty() || matches!(word, "OR" | "NOT") {
            return Err(unsupported());
        }
        let dates = || dates(raw).ok_or_else(|| QueryError::Date(word.to_owned()));
        let person = || value.strip_prefix("app/").map_or(value.clone(), |app| format!("{app}[bot]"));
        let term = match (key.to_lowercase().as_str(), value.as_str()) {
            ("is" | "state", "open" | "closed") => {
                self.closed = (value == "closed") == wanted;
                return Ok(());
            }
            ("repo" | "org" | "user", _) if wanted => {
                self.scopes.push(value);
                return Ok(());
            }
            ("in", _) if wanted && value.split(',').all(|place| matches!(place, "title" | "body")) => {
                self.in_title |= value.contains("title");
                self.in_body |= value.contains("body");
                return Ok(());
            }
            ("", "and") if word == "AND" => return Ok(()),
            ("is" | "type", "issue" | "pr") => (Term::Pull, (value == "pr") == wanted),
            ("is", "draft") | ("draft", "true" | "false") => (Term::Draft, (value != "false") == wanted),
            ("label", _) => {
                (Term::AnyLabel(split(raw, |c| c == ',').map(|name| name.replace('"', "")).collect()), wanted)
            }
            ("author" | "assignee", "@me") => return Err(unsupported()),
            ("assignee", "*") => (Term::NoAssignee, !wanted),
            ("author", _) => (Term::Author(person()), wanted),
            ("assignee", _) => (Term::Assignee(person()), wanted),
            ("milestone", _) => (Term::Milestone(value), wanted),
            ("no", "label") => (Term::NoLabel, wanted),
            ("no", "assignee") => (Term::NoAssignee, wanted),
            ("no", "milestone") => (Term::NoMilestone, wanted),
            ("created", _) => (Term::Created(dates()?), wanted),
            ("updated", _) => (Term::Updated(dates()?), wanted),
            ("closed", _) => (Term::Closed(dates()?), wanted),
            ("", _) => (Term::Text(value), wanted),
            _ => return Err(unsupported()),
        };
        self.terms.push(term);
        Ok(())
    }

    /// Without `is:closed`, only open tickets match.
    pub fn matches(&self, repository: &str, ticket: &Ticket) -> bool {
        let (owner, _) = repository.split_once('/').unwrap_or_default();
        let in_scope = |scope: &String| same_name(scope, repository) || same_name(scope, owner);
        ticket.open != self.closed
            && (self.scopes.is_empty() || self.scopes.iter().any(in_scope))
            && self.terms.iter().all(|(term, wanted)| self.is_true(term, ticket) == *wanted)
    }

    /// The labels by which this ticket matches, alternatives included: those to ask admission for.
    pub fn labels_on(&self, ticket: &Ticket) -> Vec<String> {
        let wanted = self.terms.iter().filter_map(|term| match term {
            (Term::AnyLabel(names), true) => Some(names),
            _ => None,
        });
        wanted.flatten().filter(|name| has_name(&ticket.labels, name)).cloned().collect()
    }

    /// The same search among the tickets that were closed at or after `since`.
    pub fn closed_since(&self, since: u64) -> Self {
        let mut query = Self { closed: true, ..self.clone() };
        query.terms.push((Term::Closed(since..=u64::MAX), true));
        query
    }

    /// The labels that every match carries. With the next two, a tracker can narrow the list that it reads.
    pub fn required_labels(&self) -> impl Iterator<Item = &str> {
        self.terms.iter().filter_map(|term| match term {
            (Term::AnyLabel(names), true) if names.len() == 1 => Some(names[0].as_str()),
            _ => None,
        })
    }

    /// Every match was last updated at this time or later.
    pub fn updated_since(&self) -> Option<u64> {
        let starts = self.terms.iter().filter_map(|term| match term {
            (Term::Created(range) | Term::Updated(range) | Term::Closed(range), true) => Some(*range.start()),
            _ => None,
        });
        starts.max().filter(|start| *start > 0)
    }

    /// Whether only pull requests match, or only issues. `None` if both may.
    pub fn wants_pulls(&self) -> Option<bool> {
        self.terms.iter().find(|(term, _)| *term == Term::Pull).map(|(_, wanted)| *wanted)
    }

    fn is_true(&self, term: &Term, ticket: &Ticket) -> bool {
        match term {
            Term::Pull => ticket.reference.pull().is_some(),
            Term::Draft => ticket.draft,
            Term::AnyLabel(names) => names.iter().any(|name| has_name(&ticket.labels, name)),
            Term::Author(login) => same_name(login, &ticket.author),
            Term::Assignee(login) => has_name(&ticket.assignees, login),
            Term::Milestone(title) => has_name(ticket.milestone.as_slice(), title),
            Term::NoLabel => ticket.labels.is_empty(),
            Term::NoAssignee => ticket.assignees.is_empty(),
            Term::NoMilestone => ticket.milestone.is_none(),
            Term::Created(range) => range.contains(&ticket.created_at),
            Term::Updated(range) => range.contains(&ticket.updated_at),
            Term::Closed(range) => ticket.closed_at.is_some_and(|at| range.contains(&at)),
            Term::Text(text) => {
                let anywhere = !self.in_title && !self.in_body;
                [(self.in_title, &ticket.title), (self.in_body, &ticket.body)]
                    .iter()
                    .any(|(named, place)| (anywhere || *named) && place.to_lowercase().contains(text))
            }
        }
    }
}

/// Splits outside quotation marks.
fn split(text: &str, is_separator: fn(char) -> bool) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let splits = move |c| {
        quoted ^= c == '"';
        !quoted && is_separator(c)
    };
    text.split(splits).filter(|part| !part.is_empty())
}

fn dates(text: &str) -> Option<RangeInclusive<u64>> {
    // The first and last second of a day or an instant.
    let span = |text: &str| match text {
        "*" => Some((0, u64::MAX)),
        day if day.len() == "2026-01-31".len() => {
            parse_time(&format!("{day}T00:00:00Z")).map(|start| (start, start + DAY_SECONDS - 1))
        }
        instant => parse_time(instant).map(|time| (time, time)),
    };
    let date = text.trim_start_matches(['<', '>', '=']);
    let (from, to) = date.split_once("..").unwrap_or((date, date));
    let (first, last) = (span(from)?.0, span(to)?.1);
    match text.strip_suffix(date)? {
        "" => Some(first..=last),
        ">=" => Some(first..=u64::MAX),
        ">" => Some(last.checked_add(1)?..=u64::MAX),
        "<=" => Some(0..=last),
        "<" => Some(0..=first.checked_sub(1)?),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket() -> Ticket {
        Ticket {
            title: "Crash on start".into(),
            body: "A stack trace".into(),
            open: true,
            labels: vec!["gantry:fix".into(), "Good (first) issue".into()],
            author: "renovate[bot]".into(),
            created_at: parse_time("2026-01-31T12:00:00Z").unwrap(),
            ..Ticket::default()
        }
    }

    #[test]
    fn terms_match_as_on_github() {
        for (text, matches) in [
            ("", true),
            ("is:issue is:open label:gantry:fix -label:wontfix", true),
            (r#"label:"good (FIRST) issue" AND label:bug,"gantry:fix""#, true),
            ("label:gantry:fix label:bug", false),
            ("-label:bug,gantry:fix", false),
            ("is:pr", false),
            ("is:closed", false),
            ("repo:other/app repo:Acme/App draft:false", true),
            ("org:other", false),
            ("author:app/renovate no:assignee no:milestone", true),
            ("assignee:*", false),
            (r#""stack trace" crash"#, true),
            ("trace in:title", false),
            ("created:2026-01-31 created:<=2026-01-31 created:2026-01-01..*", true),
            ("created:>2026-01-31", false),
            ("created:<2026-01-31", false),
        ] {
            assert_eq!(text.parse::<Query>().unwrap().matches("acme/app", &ticket()), matches, "{text}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for word in [
            "review:approved",
            "OR",
            "(label:a",
            "author:@me",
            "is:merged",
            "label:",
            "in:comments",
            "-repo:a/b",
        ] {
            assert_eq!(format!("is:open {word}").parse::<Query>(), Err(QueryError::Unsupported(word.into())));
        }
        assert_eq!("created:>yesterday".parse::<Query>(), Err(QueryError::Date("created:>yesterday".into())));
        assert_eq!("label:\"a".parse::<Query>(), Err(QueryError::Quote));
        assert_eq!("a ".repeat(600).parse::<Query>(), Err(QueryError::TooLong));
    }

    #[test]
    fn admission_is_asked_for_the_labels_that_matched() {
        let query: Query = "label:bug,gantry:fix -label:held".parse().unwrap();
        assert_eq!(query.labels_on(&ticket()), ["gantry:fix"]);
    }

    #[test]
    fn a_list_is_narrowed_only_by_what_every_match_has() {
        for (text, labels, since, pulls) in [
            ("label:bug,gantry:fix -label:held created:<1970-01-02", vec![], None, None),
            ("is:pr label:a label:b updated:>1970-01-01", vec!["a", "b"], Some(DAY_SECONDS), Some(true)),
            ("-is:pr -created:>1970-01-01", vec![], None, Some(false)),
        ] {
            let query: Query = text.parse().unwrap();
            let found = (query.required_labels().collect(), query.updated_since(), query.wants_pulls());
            assert_eq!(found, (labels, since, pulls), "{text}");
        }
    }
}
