//! What counts as a command or a report, and what an item does with one.

use super::*;
use crate::ticket::{Comment, CommentId, CommentKind, Origin, TicketRef};

fn comment(body: &str) -> Comment {
    Comment {
        id: CommentId("7".into()),
        author: "ada".into(),
        origin: Origin::Writer,
        kind: CommentKind::Plain,
        body: body.into(),
        created_at: 10,
        updated_at: 10,
        thread: None,
    }
}

/// The item after it has read these comments, none of which is older than what it asks for.
fn hearing(item: &Item, comments: &[Comment]) -> Item {
    let comments: Vec<_> = comments.iter().map(|it| (TicketRef::issue(1), it.clone())).collect();
    after(item, Event::Listened { revision: 0, heard: Ok(item.discussion.news(&comments, None, Some(0))) })
}

fn reporting(outcome: &str) -> Report {
    let result_file = Some(ResultFile { outcome: outcome.into(), ..ResultFile::default() });
    Report { result_file, reply: "Which currency?".into(), ..Report::default() }
}

fn on_issue() -> Item {
    let ticket = Ticket { reference: Some(TicketRef::issue(1)), ..Ticket::default() };
    new_item_of(Plan::default(), ItemKind::Proposal(Arc::new(ticket)))
}

#[test]
fn only_a_writers_own_unedited_words_are_a_command() {
    let guide = |text: &str| Some((Intent::Guide, text.to_owned()));
    for (body, expected) in [
        ("/gantry approve", Some((Intent::Approve, String::new()))),
        ("  /Gantry Retry.\r\n", Some((Intent::Retry, String::new()))),
        ("/gantry cancel\r\n\r\nWrong approach", Some((Intent::Cancel, "Wrong approach".into()))),
        ("@bot land", Some((Intent::Land, String::new()))),
        ("/gantry cancel this, please", Some((Intent::Cancel, String::new()))),
        ("/gantry approve once it rounds", Some((Intent::Unclear, String::new()))),
        ("/gantry retry with cents", guide("retry with cents")),
        ("Round it, @Bot.", guide("Round it, @Bot.")),
        ("> /gantry cancel\n\nWhy?", None),
        ("`/gantry cancel` stops it", None),
        ("    /gantry cancel", None),
        ("```\n@bot cancel\n```", None),
        ("<!-- /gantry cancel -->", None),
        ("Then say /gantry cancel", None),
        ("/gantryx cancel", None),
        ("@bots cancel", None),
    ] {
        assert_eq!(command_in(&comment(body), Some("bot[bot]")), expected, "{body:?}");
    }
    let cancel = comment("/gantry cancel");
    for no_command in [
        Comment { updated_at: 11, ..cancel.clone() },
        Comment { origin: Origin::Outsider, ..cancel.clone() },
        Comment { origin: Origin::Gantry("key".into()), ..cancel },
    ] {
        assert_eq!(command_in(&no_command, None), None, "{no_command:?}");
    }
}

#[test]
fn a_report_is_taken_from_the_end_of_a_message() {
    let report = r#"{"outcome": "partial", "replies": [{"to": 1, "text": "a } b"}]}"#;
    for message in [format!("Done.\n\n```json\n{report}\n```\n"), format!("Done.\n{report}")] {
        let (prose, found) = ResultFile::split_from(&message);
        assert_eq!((prose, found.map(|it| it.replies.len())), ("Done.", Some(1)), "{message}");
    }
    for message in ["Done.", "It prints\n```json\n{\"outcome\": 3}\n```", "{\"outcome\": \"won\"}"] {
        assert_eq!(ResultFile::split_from(message), (message, None));
    }
}

#[test]
fn a_question_waits_for_a_writer_whose_reply_counts_once() {
    let asking = with_reports(on_issue(), vec![reporting("question")]);
    assert_eq!((asking.state(), asking.jobs().len()), (State::Escalated, 0));
    assert!(asking.notice.posts[0].body.contains("Which currency?"));

    let outsider = Comment { origin: Origin::Outsider, ..comment("Doubloons.") };
    assert_eq!(hearing(&asking, &[outsider]).phase, asking.phase);
    let answered = hearing(&asking, &[comment("Euros.")]);
    assert_eq!((answered.state(), answered.notice.posts.len()), (State::Ready, 2));
    assert_eq!(hearing(&answered, &[comment("Euros.")]), answered);
}

#[test]
fn partial_work_is_held_and_closes_nothing() {
    let item = gated(&with_reports(on_issue(), vec![reporting("partial")]), &[]);
    assert_eq!(item.holds(), [turn_report::PARTIAL]);
    assert!(proposal::pull_body(&item).starts_with("Part of #1"));
}

#[test]
fn a_writers_comment_comes_before_the_push_and_an_edit_of_it_counts() {
    let ready = gated(&with_reports(on_issue(), vec![reporting("converged")]), &[]);
    assert!(matches!(ready.phase, Phase::Publishing(_)));
    let mut told = hearing(&ready, &[comment("Use cents.")]);
    assert_eq!(told.jobs()[0].role, JobRole::Turn);
    told = hearing(&told, &[Comment { updated_at: 11, ..comment("Use euros.") }]);
    assert!(prompt::turn(&told).contains("Use euros.") && !prompt::turn(&told).contains("cents"));
}

#[test]
fn links_are_to_other_issues_of_the_same_repository() {
    let text = "Like #4, acme/shop#5 and https://git.test/acme/shop/issues/6, not other/repo#7, `#8` or #1.";
    let found = links([text].into_iter(), "acme/shop", &TicketRef::issue(1));
    assert_eq!(found, [4, 5, 6].map(TicketRef::issue));
}

#[test]
fn a_forms_boxes_are_no_criteria() {
    let body = "- [ ] I can export a cart\n- [x] Totals round\n\n### Code of Conduct\n\n- [x] I agree to follow it\n";
    assert_eq!(criteria_in(body), ["I can export a cart", "Totals round"]);
}

#[test]
fn a_command_that_follows_the_one_that_starts_an_item_is_left_for_the_item() {
    let bodies = ["/gantry retry", "/gantry fix", "In euros.", "/gantry cancel", "Sorry."];
    let numbered = |(id, body): (usize, &&str)| {
        (TicketRef::issue(1), Comment { id: CommentId(id.to_string()), ..comment(body) })
    };
    let mut heard =
        Discussion::default().news(&Vec::from_iter(bodies.iter().enumerate().map(numbered)), None, None);
    heard.start_with(&CommentId("1".into()), "fix");
    assert_eq!(Vec::from_iter(heard.new.iter().map(|it| &it.remark.text)), ["", "", "In euros."]);
}

#[test]
fn a_later_report_replaces_a_reply_and_none_is_posted_before_its_change_is_pushed() {
    let replying = |outcome: &str, text: &str| {
        let replies = vec![turn_report::Reply { to: 1, text: text.into() }];
        let result_file = Some(ResultFile { outcome: outcome.into(), replies, ..ResultFile::default() });
        Report { result_file, change: change(ObjectId([4; 20])), ..Report::default() }
    };
    let mut item = hearing(&on_issue(), &[comment("Round it.")]);
    item.carryover.replies.push(turn_report::Reply { to: 1, text: "Tried.".into() });
    let item = with_reports(item, vec![replying("question", "Rounded.")]);
    assert_eq!(Vec::from_iter(item.carryover.replies.iter().map(|it| &it.text)), ["Rounded."]);
    assert!(item.notice.posts.iter().all(|post| !post.body.contains("Rounded.")));
}
