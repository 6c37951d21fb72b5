//! What people have written about an item's work, and how much of it its agent has been told.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::*;
use crate::compact::compact;
use crate::text::{clip, markdown, same_name};
use crate::ticket::{Comment, CommentId, CommentKind, Origin, Thread, TicketRef};

const MAX_COMMENT_BYTES: usize = 16 << 10;
const MAX_OUTSIDE_COMMENTS: usize = 20;
const MAX_OUTSIDE_BYTES: usize = 4 << 10;
const MAX_LINKS: usize = 5;
/// Words that leave a command what it is.
const FILLERS: [&str; 5] = ["please", "it", "this", "now", "thanks"];

compact! {
    pub struct Discussion {
        /// What writers have said, in the order that it was heard. A remark keeps its place, which is its number.
        pub remarks: Vec<Remark>,
        /// How many of them the agent's conversation has had.
        pub told: usize,
        /// Outsiders' comments and linked issues, as they were when a person last started the item.
        pub background: Vec<Quotation>,
        /// A comment from before this is context, and asks for nothing.
        pub heeds_from: Option<Time>,
    }
}

compact! {
    pub struct Remark {
        /// `None` for one that came through the API.
        pub id: Option<CommentId>,
        pub author: String,
        /// Empty once it is deleted, and for a command that has nothing to tell the agent.
        pub text: String,
        /// Where to answer.
        pub place: Option<Place>,
        /// The agent must have it before anything more is published.
        pub is_urgent: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub ticket: TicketRef,
    pub thread: Option<Thread>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quotation {
    pub source: String,
    pub text: String,
}

compact! {
    /// What is new in the comments, since the item last heard them.
    pub struct Heard {
        pub new: Vec<Said>,
        /// Remarks that have been edited or deleted, by number, with what they say now.
        pub changed: Vec<(usize, String)>,
        /// The ticket as it is now, when a comment may start the item again.
        pub ticket: Option<Ticket>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Said {
    pub remark: Remark,
    pub intent: Intent,
    /// Whether it was written after the item's latest request for a decision, or else after its present head.
    pub is_current: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(ascii_case_insensitive)]
pub enum Intent {
    Approve,
    Retry,
    Cancel,
    Land,
    /// Free text for the agent.
    #[strum(disabled)]
    Guide,
    /// Starts like a decision, and goes on like guidance.
    #[strum(disabled)]
    Unclear,
    /// Part of a review that does not approve.
    #[strum(disabled)]
    Review,
    /// Addressed to nobody in particular.
    #[strum(disabled)]
    Chat,
}

/// The words of a command, if the comment is one. `login` is Gantry's, where mentioning it makes a command.
pub fn command_in(comment: &Comment, login: Option<&str>) -> Option<(Intent, String)> {
    if comment.origin != Origin::Writer || comment.updated_at > comment.created_at {
        return None;
    }
    let shown = markdown::visible(&comment.body);
    let is_mention = |word: &str| {
        let name = word.trim_matches(|it: char| !it.is_alphanumeric() && it != '@').strip_prefix('@');
        name.zip(login).is_some_and(|(name, login)| same_name(name, login.trim_end_matches("[bot]")))
    };
    let (first, rest) = shown.split_once(char::is_whitespace).unwrap_or((&shown, ""));
    let own_words = markdown::own_words(&comment.body);
    let mut own_words = own_words.split_whitespace().peekable();
    // Indented, the same words are a code block.
    let text = match own_words.peek() == Some(&first) && (same_name(first, "/gantry") || is_mention(first)) {
        true => rest.trim(),
        false => own_words.any(is_mention).then_some(shown.as_str())?,
    };
    let (line, reason) = text.split_once('\n').unwrap_or((text, ""));
    let words = line.split_whitespace().map(|word| word.trim_end_matches(['.', ',', '!']));
    let mut words = words.filter(|word| !FILLERS.iter().any(|filler| same_name(filler, word)));
    Some(match (words.next().and_then(|verb| verb.parse().ok()), words.next()) {
        (Some(intent), None) => (intent, reason.trim().to_owned()),
        (None | Some(Intent::Retry), _) => (Intent::Guide, text.to_owned()),
        (Some(_), Some(_)) => (Intent::Unclear, String::new()),
    })
}

impl Heard {
    /// For an item that the command `start` begins. The lane's name in that is not for the agent, and what follows, from
    /// the next command on, is left for the item to act on.
    pub fn start_with(&mut self, start: &CommentId, lane: &str) {
        for Said { remark, .. } in self.new.iter_mut().filter(|it| it.remark.id.as_ref() == Some(start)) {
            let (first, rest) = remark.text.split_once(char::is_whitespace).unwrap_or((&remark.text, ""));
            if same_name(first, lane) && (rest.is_empty() || remark.text[first.len()..].starts_with('\n')) {
                remark.text = rest.trim().to_owned();
            }
        }
        let mut later =
            self.new.iter().enumerate().skip_while(|(_, it)| it.remark.id.as_ref() != Some(start)).skip(1);
        if let Some((at, _)) = later.find(|(_, it)| !matches!(it.intent, Intent::Chat | Intent::Review)) {
            self.new.truncate(at);
        }
    }
}

impl Discussion {
    /// `comments` are all of those on the item's ticket and its pull request. One written at `current_from` or later
    /// is current.
    pub fn news(
        &self,
        comments: &[(TicketRef, Comment)],
        login: Option<&str>,
        current_from: Option<u64>,
    ) -> Heard {
        let read = |comment: &Comment| {
            let kind = if comment.kind == CommentKind::Review { Intent::Review } else { Intent::Chat };
            let (intent, text) =
                command_in(comment, login).unwrap_or_else(|| (kind, markdown::visible(&comment.body)));
            (intent, clip(&text, MAX_COMMENT_BYTES))
        };
        let mut heard = Heard::default();
        for (number, remark) in
            self.remarks.iter().enumerate().filter(|(_, it)| it.id.is_some() && !it.text.is_empty())
        {
            let now = comments.iter().find(|(_, comment)| Some(&comment.id) == remark.id.as_ref());
            let text = now.map(|(_, comment)| read(comment).1).unwrap_or_default();
            heard.changed.extend((text != remark.text).then_some((number, text)));
        }
        for (ticket, comment) in
            comments.iter().filter(|(_, it)| it.origin == Origin::Writer && !self.has(&it.id))
        {
            let (intent, text) = read(comment);
            let is_old = self.heeds_from.is_some_and(|from| comment.created_at < from.0 / 1000);
            let intent = if is_old { Intent::Chat } else { intent };
            let place = Some(Place { ticket: ticket.clone(), thread: comment.thread.clone() });
            let remark = Remark {
                id: Some(comment.id.clone()),
                author: comment.author.clone(),
                text,
                place,
                is_urgent: false,
            };
            heard.new.push(Said {
                remark,
                intent,
                is_current: current_from.is_some_and(|from| comment.created_at >= from),
            });
        }
        heard
    }

    pub fn has(&self, comment: &CommentId) -> bool {
        self.remarks.iter().any(|remark| remark.id.as_ref() == Some(comment))
    }

    pub(super) fn has_urgent_news(&self) -> bool {
        self.remarks.iter().skip(self.told).any(|remark| remark.is_urgent && !remark.text.is_empty())
    }
}

/// The latest comments of outsiders that were there, unchanged, when a writer asked for the work.
pub fn outside_comments(comments: &[(TicketRef, Comment)], asked_at: Time) -> Vec<Quotation> {
    let seen = comments
        .iter()
        .map(|(_, it)| it)
        .filter(|it| it.origin == Origin::Outsider && it.updated_at <= asked_at.0 / 1000);
    let quote = |comment: &Comment| Quotation {
        source: format!("A comment by {}, who has no write access", comment.author),
        text: clip(&markdown::visible(&comment.body), MAX_OUTSIDE_BYTES),
    };
    let mut latest: Vec<_> = seen.rev().take(MAX_OUTSIDE_COMMENTS).map(quote).collect();
    latest.reverse();
    latest
}

pub fn linked_issue(issue: &crate::ticket::Ticket) -> Quotation {
    let text = clip(&format!("{}\n\n{}", issue.title, markdown::visible(&issue.body)), MAX_COMMENT_BYTES);
    Quotation { source: format!("#{}, which is linked, by {}", issue.reference, issue.author), text }
}

/// The first few issues of `repository` that the texts refer to, by number or by address.
pub fn links<'a>(texts: impl Iterator<Item = &'a str>, repository: &str, own: &TicketRef) -> Vec<TicketRef> {
    static LINK: LazyLock<Regex> = LazyLock::new(|| {
        let name = r"[\w.-]+/[\w.-]+";
        Regex::new(&format!(r"(?:(?:^|[^\w/])({name})?#|/({name})/(?:issues|pulls?)/)([0-9]{{1,10}})\b"))
            .expect("it is a constant")
    });
    let mut found = Vec::new();
    for text in texts.map(markdown::own_words) {
        for link in LINK.captures_iter(&text) {
            let is_here = link.get(1).or(link.get(2)).is_none_or(|name| same_name(name.as_str(), repository));
            let ticket = TicketRef::issue(&link[3]);
            if is_here && link[3] != own.to_string() && !found.contains(&ticket) && found.len() < MAX_LINKS {
                found.push(ticket);
            }
        }
    }
    found
}
