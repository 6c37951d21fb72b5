use gantry_testkit::forges::Person::{Bot, Outsider, Writer};
use gantry_testkit::forges::{Fault, Outcome};

use super::{Scene, TestKind, names, on_both_forges, proposal};
use crate::forge::{
    Cursor, Error, Kind, MergeMethod, NewPull, Previous, PullState, ReviewComment, Verdict, Waiting, inert,
};

on_both_forges!(
    a_pull_is_opened_once,
    ci_and_reviews_are_of_the_exact_head,
    a_merge_closes_only_what_we_said
);

async fn a_pull_is_opened_once(Scene { people, forge }: Scene) {
    let (new, head) =
        (proposal("gantry/issue-1"), people.push("gantry/issue-1", "Change", &[("a", "a")]).await);
    people.proxy().fail(1, Fault::After);
    let pull = forge.open_pull(&new).await.unwrap();
    assert!(people.proxy().calls().iter().any(|call| call.method == "POST" && call.status == 504));
    assert_eq!((pull.state, pull.draft, pull.fork, pull.merge_commit), (PullState::Open, true, false, None));
    assert_eq!([pull.head_sha, pull.head_ref, pull.base_ref], [head.as_str(), "gantry/issue-1", "main"]);
    assert_eq!(forge.open_pull(&new).await.unwrap().number, pull.number);
    forge.set_pull_body(pull.number, "New, by item-1").await.unwrap();
    assert_eq!(
        people.pulls().await.iter().map(|pull| pull.body.as_str()).collect::<Vec<_>>(),
        ["New, by item-1"]
    );
    let drafts = forge.search(&"is:pr is:draft".parse().unwrap(), 9).await.unwrap();
    assert_eq!(drafts, [forge.admission(pull.number, &[]).await.unwrap().ticket]);

    people.close(pull.number).await;
    assert_eq!(forge.open_pull(&new).await.unwrap().state, PullState::Closed);
    let of_another = NewPull { body: "By item-2".into(), marker: "item-2".into(), ..proposal(&new.branch) };
    for state in [PullState::Open, PullState::Closed] {
        let second = forge.open_pull(&of_another).await.unwrap();
        assert_eq!((second.number, second.state), (pull.number + 1, state));
        if state == PullState::Open {
            people.close(second.number).await;
        }
    }
    let reopened = people.open_pull(Writer, &new.branch, "Again", "").await;
    assert_eq!(forge.open_pull(&new).await.unwrap().number, reopened);

    // The same branch name in a fork is another proposal.
    let fork = people.fork(Bot).await;
    let forked = fork.push(&new.branch, "Fork", &[("b", "b")]).await;
    let new = NewPull { fork: Some(fork.name().into()), ..new };
    for _ in 0..2 {
        let pull = forge.open_pull(&new).await.unwrap();
        assert_eq!((pull.number, pull.fork, &pull.head_sha), (reopened + 1, true, &forked));
    }
    assert!(super::connection::git_can_read(&*forge.fork(fork.name()).unwrap()).await);
}

async fn ci_and_reviews_are_of_the_exact_head(scene: Scene) {
    let Scene { people, forge } = &scene;
    people.protect(&["test", "a-status"], 1).await;
    assert_eq!(forge.could_merge_unreviewed("main").await, Ok(Some(false)));
    let (new, head) = scene.change("work").await;
    let number = forge.open_pull(&new).await.unwrap().number;
    let verdict = async |head: &str| forge.ci(head, "main").await.unwrap().verdict("gantry");

    assert_eq!(verdict(&head).await, Verdict::Waiting(Waiting::NoChecks));
    people.set_status(&head, "a-status", Outcome::Success, "").await;
    assert_eq!(verdict(&head).await, Verdict::Waiting(Waiting::Missing(names(&["test"]))));
    people.report_ci(&head, "test", Outcome::Pending, "").await;
    assert_eq!(verdict(&head).await, Verdict::Waiting(Waiting::Running(names(&["test"]))));
    // A page of others on each side hides the failure, whichever way the forge sorts.
    let page = if forge.kind() == Kind::GitHub { 100 } else { 50 };
    for index in 0..2 * page {
        people.report_ci(&head, &format!("other-{index}"), Outcome::Success, "").await;
        if index + 1 == page {
            people.report_ci(&head, "test", Outcome::Failure, "expected 2, got 3").await;
        }
    }
    let Verdict::Failed(failed) = verdict(&head).await else { panic!("the failure was missed") };
    assert_eq!(failed.len(), 1);
    assert!(forge.check_output(&failed[0]).await.unwrap().ends_with("expected 2, got 3"));
    people.report_ci(&head, "test", Outcome::Success, "").await;
    assert_eq!(verdict(&head).await, Verdict::Green);

    // A review must wake a poll. Forges stamp changes in whole seconds.
    let since = forge.ticket(number).await.unwrap().updated_at + 1;
    let due = std::time::UNIX_EPOCH + std::time::Duration::from_secs(since);
    tokio::time::sleep(due.duration_since(std::time::SystemTime::now()).unwrap_or_default()).await;
    people.request_changes(Outsider, number, "Add my key", &[]).await;
    assert_eq!(forge.poll(Some(&Cursor { since, etag: None })).await.unwrap().tickets[0].number, number);
    people.request_changes(Writer, number, "Not yet", &[("a.txt", 1, "Rename this")]).await;
    let [review] = &forge.reviews(number, &head).await.unwrap()[..] else { panic!("one review counts") };
    assert_eq!((review.author.as_str(), review.approved, review.body.as_str()), ("writer", false, "Not yet"));
    assert_eq!(
        review.comments,
        [ReviewComment { path: "a.txt".into(), line: Some(1), body: "Rename this".into() }]
    );
    people.approve(Writer, number).await;
    assert!(matches!(&forge.reviews(number, &head).await.unwrap()[..], [review] if review.approved));

    let moved = people.push("work", "More", &[("b.txt", "b")]).await;
    assert_eq!(forge.reviews(number, &moved).await.unwrap(), []);
    assert_eq!(verdict(&moved).await, Verdict::Waiting(Waiting::NoChecks));
    assert!(matches!(forge.ci("work", "main").await, Err(Error::Invalid(_))));
}

async fn a_merge_closes_only_what_we_said(Scene { people, forge }: Scene) {
    assert_eq!(forge.could_merge_unreviewed("main").await, Ok(Some(true)));
    for title in ["Bystander", "Ours", "Closed by a commit"] {
        people.open_issue(Writer, title, "").await;
    }
    let url = forge.ticket(1).await.unwrap().url;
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
    let number = forge.open_pull(&new).await.unwrap().number;
    let merge = |head| forge.merge(number, head, MergeMethod::Merge);
    assert!(matches!(merge(&stale).await, Err(Error::Conflict(_))), "a draft was merged");

    people.mark_ready(number).await;
    let head = people.push("work", "More", &[("b", "b")]).await;
    assert!(matches!(merge(&stale).await, Err(Error::Conflict(_))), "a head that nobody named was merged");
    assert_eq!(forge.closing_pull(2).await, Ok(None));
    let commit = merge(&head).await.unwrap();
    assert_eq!(merge(&head).await.as_ref(), Ok(&commit));
    assert_eq!(people.branches().await["main"], commit);

    while people.is_open(2).await || people.is_open(3).await {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    assert!(people.is_open(1).await);
    let closer = forge.closing_pull(2).await.unwrap().unwrap();
    assert_eq!((closer.number, closer.state, closer.merge_commit), (number, PullState::Merged, Some(commit)));
    assert_eq!(forge.closing_pull(1).await, Ok(None));
}

#[tokio::test]
async fn label_to_green_takes_fifteen_calls_on_github() {
    let scene = Scene::new(TestKind::GitHub).await;
    let Scene { people, forge } = &scene;
    let (go, states) = (names(&["go"]), names(&["working", "proposed"]));
    let cursor = forge.poll(None).await.unwrap().cursor;
    let issue = people.open_issue(Writer, "Title", "").await;
    people.label(issue, "go").await;
    let (new, head) = scene.change("work").await;
    people.report_ci(&head, "test", Outcome::Success, "").await;

    let story = async {
        assert_eq!(forge.poll(Some(&cursor)).await?.tickets[0].labels, go);
        assert_eq!(forge.admission(issue, &go).await?.refusal, None);
        forge.relabel(issue, &states[..1], &states).await?;
        let comment = forge.upsert_comment(issue, "item", Previous::Never, "Working").await?;
        let pull = forge.open_pull(&new).await?;
        forge.relabel(issue, &states[1..], &states).await?;
        let pull = forge.pull(pull.number).await?;
        assert_eq!(forge.ci(&pull.head_sha, &pull.base_ref).await?.verdict("gantry"), Verdict::Green);
        forge.upsert_comment(issue, "item", Previous::Id(comment), "Green").await
    };
    let (outcome, calls) = scene.watch(story).await;
    outcome.unwrap();
    assert_eq!(calls.len(), 15, "{calls:#?}");

    let (_, calls) = scene.watch(forge.ci(&head, "main")).await;
    assert_eq!(calls.iter().map(|call| call.status).collect::<Vec<_>>(), [304; 3]);
}
