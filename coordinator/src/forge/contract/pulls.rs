use gantry_testkit::forges::Person::{Bot, Outsider, Writer};
use gantry_testkit::forges::{Fault, Outcome};

use super::{Fixture, TestKind, names, on_both_forges, proposal};
use crate::ci::{CiVerdict, Waiting};
use crate::forge::{Cursor, Error, MergeMethod, NewPull, Previous};
use crate::ids::ObjectId;
use crate::pull::PullState;
use crate::text::inert;
use crate::ticket::TicketRef;
use crate::ticket::{CommentKind, Origin};

on_both_forges!(
    a_pull_is_opened_once,
    ci_and_reviews_are_of_the_exact_head,
    a_merge_closes_only_what_we_said
);

async fn a_pull_is_opened_once(Fixture { people, forge }: Fixture) {
    let (new, head) =
        (proposal("gantry/issue-1"), people.push("gantry/issue-1", "Change", &[("a", "a")]).await);
    people.proxy().fail(1, Fault::After);
    let pull = forge.code.open_pull(&new).await.unwrap();
    assert!(people.proxy().calls().iter().any(|call| call.method == "POST" && call.status == 504));
    assert_eq!((pull.state, pull.draft, pull.fork, pull.merge_commit), (PullState::Open, true, false, None));
    assert_eq!(
        [pull.head.to_string(), pull.head_ref, pull.base_ref],
        [head.as_str(), "gantry/issue-1", "main"]
    );
    assert_eq!(forge.code.open_pull(&new).await.unwrap().number, pull.number);
    forge.code.set_pull_body(pull.number, "New, by item-1").await.unwrap();
    assert_eq!(
        people.pulls().await.iter().map(|pull| pull.body.as_str()).collect::<Vec<_>>(),
        [crate::forge::section::marked("New, by item-1")]
    );
    let drafts = forge.tracker.search(&"is:pr is:draft".parse().unwrap(), 9).await.unwrap();
    assert_eq!(drafts, [forge.tracker.admission(&TicketRef::issue(pull.number), &[]).await.unwrap().ticket]);
    assert_eq!(drafts[0].reference, TicketRef::Pull(pull.number));

    people.close(pull.number.0).await;
    assert_eq!(forge.code.open_pull(&new).await.unwrap().state, PullState::Closed);
    let of_another = NewPull { body: "By item-2".into(), marker: "item-2".into(), ..proposal(&new.branch) };
    for state in [PullState::Open, PullState::Closed] {
        let second = forge.code.open_pull(&of_another).await.unwrap();
        assert_eq!((second.number.0, second.state), (pull.number.0 + 1, state));
        if state == PullState::Open {
            people.close(second.number.0).await;
        }
    }
    let reopened = people.open_pull(Writer, &new.branch, "Again", "").await;
    assert_eq!(forge.code.open_pull(&new).await.unwrap().number.0, reopened);

    // The same branch name in a fork is another proposal.
    let fork = people.fork(Bot).await;
    let forked = fork.push(&new.branch, "Fork", &[("b", "b")]).await;
    let new = NewPull { fork: Some(fork.name().into()), ..new };
    for _ in 0..2 {
        let pull = forge.code.open_pull(&new).await.unwrap();
        assert_eq!((pull.number.0, pull.fork, &pull.head.to_string()), (reopened + 1, true, &forked));
    }
    assert!(super::connection::git_can_read(&*forge.code.fork(fork.name()).unwrap()).await);
}

async fn ci_and_reviews_are_of_the_exact_head(fixture: Fixture) {
    let Fixture { people, forge } = &fixture;
    people.protect(&["test", "a-status"], 1).await;
    assert_eq!(forge.code.could_merge_unreviewed("main").await, Ok(Some(false)));
    let (new, head) = fixture.change("work").await;
    let number = forge.code.open_pull(&new).await.unwrap().number;
    let verdict = async |head: ObjectId| forge.code.ci(head, "main").await.unwrap().verdict("gantry");

    assert_eq!(verdict(head).await, CiVerdict::Waiting(Waiting::NoChecks));
    people.set_status(&head.to_string(), "a-status", Outcome::Success, "").await;
    assert_eq!(verdict(head).await, CiVerdict::Waiting(Waiting::Missing(names(&["test"]))));
    people.report_ci(&head.to_string(), "test", Outcome::Pending, "").await;
    assert_eq!(verdict(head).await, CiVerdict::Waiting(Waiting::Running(names(&["test"]))));
    // A page of others on each side hides the failure, whichever way the forge sorts.
    let page = if people.kind() == TestKind::GitHub { 100 } else { 50 };
    for index in 0..2 * page {
        people.report_ci(&head.to_string(), &format!("other-{index}"), Outcome::Success, "").await;
        if index + 1 == page {
            people.report_ci(&head.to_string(), "test", Outcome::Failure, "expected 2, got 3").await;
        }
    }
    let CiVerdict::Failed(failed) = verdict(head).await else { panic!("the failure was missed") };
    assert_eq!(failed.len(), 1);
    assert!(forge.code.check_output(&failed[0]).await.unwrap().ends_with("expected 2, got 3"));
    people.report_ci(&head.to_string(), "test", Outcome::Success, "").await;
    assert_eq!(verdict(head).await, CiVerdict::Green);

    // A review must wake a poll. Forges stamp changes in whole seconds.
    let since = forge.tracker.ticket(&TicketRef::Pull(number)).await.unwrap().updated_at + 1;
    let due = std::time::UNIX_EPOCH + std::time::Duration::from_secs(since);
    tokio::time::sleep(due.duration_since(std::time::SystemTime::now()).unwrap_or_default()).await;
    people.request_changes(Outsider, number.0, "Add my key", &[]).await;
    assert_eq!(
        forge.tracker.poll(Some(&Cursor { since, etag: None })).await.unwrap().tickets[0].reference,
        TicketRef::Pull(number)
    );
    people.request_changes(Writer, number.0, "Not yet", &[("a.txt", 1, "Rename this")]).await;
    let [review] = &forge.code.reviews(number, head).await.unwrap()[..] else { panic!("one review counts") };
    assert_eq!((review.author.as_str(), review.approved), ("writer", false));
    let comments = async || forge.tracker.comments(&TicketRef::Pull(number)).await.unwrap();
    let said = comments().await;
    let read: Vec<_> = said.iter().map(|it| (it.body.as_str(), it.origin.clone(), it.kind)).collect();
    let of_review = |body, origin| (body, origin, CommentKind::Review);
    let by_writer = |body| of_review(body, Origin::Writer);
    assert_eq!(
        read,
        [of_review("Add my key", Origin::Outsider), by_writer("Not yet"), by_writer("Rename this")]
    );
    let thread = said[2].thread.as_ref().unwrap();
    assert_eq!((thread.path.as_str(), thread.line), ("a.txt", Some(1)));
    for _ in 0..2 {
        forge.code.reply(number, thread, "reply-1", "Renamed.").await.unwrap();
    }
    let [.., reply] = &comments().await[..] else { panic!("there are comments") };
    assert_eq!((&reply.origin, reply.thread.as_ref()), (&Origin::Gantry("reply-1".into()), Some(thread)));
    assert_eq!(comments().await.len(), 4);
    people.approve(Writer, number.0).await;
    assert!(matches!(&forge.code.reviews(number, head).await.unwrap()[..], [review] if review.approved));

    let moved = people.push("work", "More", &[("b.txt", "b")]).await.parse().unwrap();
    assert_eq!(forge.code.reviews(number, moved).await.unwrap(), []);
    assert_eq!(verdict(moved).await, CiVerdict::Waiting(Waiting::NoChecks));
}

async fn a_merge_closes_only_what_we_said(Fixture { people, forge }: Fixture) {
    assert_eq!(forge.code.could_merge_unreviewed("main").await, Ok(Some(true)));
    for title in ["Bystander", "Ours", "Closed by a commit"] {
        people.open_issue(Writer, title, "").await;
    }
    let url = forge.tracker.ticket(&TicketRef::issue(1)).await.unwrap().url;
    let hostile = format!(
        "does not fix #1\n\n> Closes: {}#1\n\nresolves {url}\n\n` fixes #1 ` fi&#120;es &#35;1 fixes \\#1\n\n\
         <a b='`'> ` fixes #1 `\n\na|b\n-|-\n`x| fixes #1 `",
        people.name()
    );
    // The lines that are left live show that this forge would have obeyed the others.
    let stale =
        people.push("work", &format!("{}\n\nFixes #3", inert::commit_message(&hostile)), &[("a", "a")]).await;
    let fenced = inert::fence("```\nfixes #1\n```", 99);
    let body =
        format!("{}\n\n{fenced}\n\n{}\n\nCloses #2", inert::markdown(&hostile), inert::code("` fixes #1 "));
    let new = NewPull { title: inert::title(&hostile), body, ..proposal("work") };
    let number = forge.code.open_pull(&new).await.unwrap().number;
    let merge = |head: &str| forge.code.merge(number, head.parse().unwrap(), MergeMethod::Merge);
    assert!(matches!(merge(&stale).await, Err(Error::Conflict(_))), "a draft was merged");

    people.mark_ready(number.0).await;
    let head = people.push("work", "More", &[("b", "b")]).await;
    assert!(matches!(merge(&stale).await, Err(Error::Conflict(_))), "a head that nobody named was merged");
    assert_eq!(forge.tracker.closing_pull(&TicketRef::issue(2)).await, Ok(None));
    let commit = merge(&head).await.unwrap();
    assert_eq!(merge(&head).await.as_ref(), Ok(&commit));
    assert_eq!(people.branches().await["main"], commit.to_string());

    while people.is_open(2).await || people.is_open(3).await {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    assert!(people.is_open(1).await);
    let closer = forge.tracker.closing_pull(&TicketRef::issue(2)).await.unwrap().unwrap();
    assert_eq!((closer.number, closer.state, closer.merge_commit), (number, PullState::Merged, Some(commit)));
    assert_eq!(forge.tracker.closing_pull(&TicketRef::issue(1)).await, Ok(None));
}

#[tokio::test]
async fn label_to_green_takes_fifteen_calls_on_github() {
    let fixture = Fixture::new(TestKind::GitHub).await;
    let Fixture { people, forge } = &fixture;
    let (go, states) = (names(&["go"]), names(&["working", "proposed"]));
    let cursor = forge.tracker.poll(None).await.unwrap().cursor;
    let issue = people.open_issue(Writer, "Title", "").await;
    people.label(issue, "go").await;
    let (new, head) = fixture.change("work").await;
    people.report_ci(&head.to_string(), "test", Outcome::Success, "").await;

    let story = async {
        assert_eq!(forge.tracker.poll(Some(&cursor)).await?.tickets[0].labels, go);
        assert_eq!(forge.tracker.admission(&TicketRef::issue(issue), &go).await?.refusal, None);
        forge.tracker.relabel(&TicketRef::issue(issue), &states[..1], &states).await?;
        let comment = forge
            .tracker
            .upsert_comment(&TicketRef::issue(issue), "item", Previous::Never, "Working")
            .await?;
        let pull = forge.code.open_pull(&new).await?;
        forge.tracker.relabel(&TicketRef::issue(issue), &states[1..], &states).await?;
        let pull = forge.code.pull(pull.number).await?;
        assert_eq!(forge.code.ci(pull.head, &pull.base_ref).await?.verdict("gantry"), CiVerdict::Green);
        forge.tracker.upsert_comment(&TicketRef::issue(issue), "item", Previous::Id(comment), "Green").await
    };
    let (outcome, calls) = fixture.watch(story).await;
    outcome.unwrap();
    assert_eq!(calls.len(), 15, "{calls:#?}");

    let (_, calls) = fixture.watch(forge.code.ci(head, "main")).await;
    assert_eq!(calls.iter().map(|call| call.status).collect::<Vec<_>>(), [304; 3]);
}
