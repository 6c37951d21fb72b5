use gantry_testkit::forges::Fault;
use gantry_testkit::forges::Person::{Outsider, Writer};

use super::{Fixture, TestKind, names, on_both_forges};
use crate::forge::{Cursor, Error, NotAdmitted, Previous};
use crate::ticket::{Query, Ticket, TicketRef};

on_both_forges!(admission_needs_a_writers_word, listings_are_whole_or_fail, labels_and_one_comment);

fn numbers(tickets: &[Ticket]) -> Vec<u64> {
    tickets.iter().map(|ticket| ticket.reference.to_string().parse().unwrap()).collect()
}

async fn admission_needs_a_writers_word(Fixture { people, forge }: Fixture) {
    let go = names(&["go"]);
    let own = people.open_issue(Writer, "Own", "").await;
    let admission = forge.tracker.admission(&TicketRef::issue(own), &[]).await.unwrap();
    assert_eq!((admission.refusal, admission.author_can_write), (None, true));
    assert_eq!(
        forge.tracker.admission(&TicketRef::issue(own), &go).await.unwrap().refusal,
        Some(NotAdmitted::Label("go".into()))
    );

    let number = people.open_issue(Outsider, "Title $(x)", "Body").await;
    assert_eq!(
        forge.tracker.admission(&TicketRef::issue(number), &[]).await.unwrap().refusal,
        Some(NotAdmitted::Author)
    );
    people.label(number, "go").await;
    let admission = forge.tracker.admission(&TicketRef::issue(number), &go).await.unwrap();
    assert_eq!((admission.refusal, admission.author_can_write), (None, false));
    let ticket = forge.tracker.ticket(&TicketRef::issue(number)).await.unwrap();
    assert_eq!(admission.ticket, ticket);
    assert_eq!([ticket.title, ticket.body, ticket.author], ["Title $(x)", "Body", "outsider"]);
    assert!(ticket.open && ticket.reference == TicketRef::issue(number) && ticket.url.ends_with("/issues/2"));

    people.edit_issue(Outsider, number, "Swapped").await;
    people.comment(Outsider, number, "A later event hides nothing").await;
    assert_eq!(
        forge.tracker.admission(&TicketRef::issue(number), &go).await.unwrap().refusal,
        Some(NotAdmitted::Edited)
    );
    people.unlabel(number, "go").await;
    people.label(number, "go").await;
    let admission = forge.tracker.admission(&TicketRef::issue(number), &go).await.unwrap();
    assert_eq!((admission.refusal, admission.ticket.body.as_str()), (None, "Swapped"));
    assert!(matches!(forge.tracker.admission(&TicketRef::issue(99), &go).await, Err(Error::NotFound(_))));
}

async fn listings_are_whole_or_fail(fixture: Fixture) {
    let Fixture { people, forge } = &fixture;
    let last = if people.kind() == TestKind::GitHub { 103 } else { 53 };
    for _ in 0..last {
        people.open_issue(Writer, "Filler", "").await;
    }
    people.label(1, "a b&c").await;
    people.close(2).await;
    let search =
        async |query: &Query, limit| forge.tracker.search(query, limit).await.map(|found| numbers(&found));
    let all: Query = "is:issue".parse().unwrap();
    assert_eq!(search(&all, usize::MAX).await.unwrap().len(), last - 1);
    assert_eq!(search(&all, 2).await.unwrap().len(), 2);
    assert_eq!(search(&r#"label:"a b&c""#.parse().unwrap(), 9).await.unwrap(), [1]);
    assert_eq!(search(&"label:unknown".parse().unwrap(), 9).await.unwrap(), [0; 0]);
    let closed_at = forge.tracker.ticket(&TicketRef::issue(2)).await.unwrap().closed_at.unwrap();
    assert_eq!(search(&all.closed_since(closed_at), 9).await.unwrap(), [2]);
    assert_eq!(search(&all.closed_since(closed_at + 1), 9).await.unwrap(), [0; 0]);

    people.proxy().fail(1, Fault::Before);
    assert!(matches!(search(&all, usize::MAX).await, Err(Error::Transient(_))));
    people.proxy().fail(1, Fault::Before);
    assert!(matches!(forge.tracker.poll(None).await, Err(Error::Transient(_))));

    let first = forge.tracker.poll(None).await.unwrap();
    assert_eq!(first.tickets.len(), last - 1);
    // Another process continues from the cursor.
    let other = super::forges(people.config()).get(people.name()).unwrap();
    let cursor: Cursor = serde_json::from_value(serde_json::to_value(&first.cursor).unwrap()).unwrap();
    if people.kind() == TestKind::GitHub {
        let (idle, calls) = fixture.watch(other.tracker.poll(Some(&cursor))).await;
        assert_eq!((idle.unwrap().tickets, calls.len(), calls[0].status), (Vec::new(), 1, 304));
        assert_eq!(other.code.quota(), forge.code.quota().filter(|quota| quota.remaining < quota.limit));
    }
    people.close(3).await;
    let changed = other.tracker.poll(Some(&cursor)).await.unwrap().tickets;
    let closed =
        changed.iter().find(|ticket| ticket.reference == TicketRef::issue(3) && !ticket.open).unwrap();
    let later = Cursor { since: closed.updated_at + 1, etag: None };
    assert_eq!(other.tracker.poll(Some(&later)).await.unwrap().tickets, []);
}

async fn labels_and_one_comment(fixture: Fixture) {
    let Fixture { people, forge } = &fixture;
    let number = people.open_issue(Writer, "Title", "").await;
    people.label(number, "theirs").await;
    let states = names(&["gantry:working", "gantry:in review/x", "gantry:done"]);
    for state in &states {
        forge.tracker.relabel(&TicketRef::issue(number), std::slice::from_ref(state), &states).await.unwrap();
        assert_eq!(people.labels(number).await, [state, "theirs"]);
    }
    forge.tracker.relabel(&TicketRef::issue(number), &[], &states).await.unwrap();
    assert_eq!(people.labels(number).await, ["theirs"]);

    people.comment(Outsider, number, "<!-- gantry:item -->\n\nForged").await;
    people.proxy().fail(0, Fault::After);
    assert!(matches!(
        forge.tracker.upsert_comment(&TicketRef::issue(number), "item", Previous::Never, "One").await,
        Err(Error::Transient(_))
    ));
    let id = forge
        .tracker
        .upsert_comment(&TicketRef::issue(number), "item", Previous::Unknown, "Two")
        .await
        .unwrap();
    let (again, calls) = fixture
        .watch(forge.tracker.upsert_comment(
            &TicketRef::issue(number),
            "item",
            Previous::Id(id.clone()),
            "Three",
        ))
        .await;
    assert_eq!((again, calls.len()), (Ok(id.clone()), 1));
    let bodies = async || {
        people
            .comments(number)
            .await
            .into_iter()
            .map(|comment| comment.body.replace("<!-- gantry:item -->\n\n", ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(bodies().await, ["Forged", "Three"]);

    people.delete_comment(id.0.parse().unwrap()).await;
    for _ in 0..2 {
        forge
            .tracker
            .upsert_comment(&TicketRef::issue(number), "item", Previous::Id(id.clone()), "Four")
            .await
            .unwrap();
    }
    forge
        .tracker
        .upsert_comment(&TicketRef::issue(number), "other", Previous::Unknown, "Five")
        .await
        .unwrap();
    assert_eq!(bodies().await, ["Forged", "Four", "<!-- gantry:other -->\n\nFive"]);
}
