//! Items that create, wait for and wake others, with each delivery lost, late or repeated.

use super::decisions::{proposed_to_land_on_green, ready};
use super::*;

fn shadow_run(attempts: usize) -> Item {
    let (fix, base) = (ObjectId([1; 20]), ObjectId([2; 20]));
    let attempt = ShadowAttempt { ticket: Arc::default(), fix, base, brings_tests: false, grading: None };
    new_item_of(
        Plan::default(),
        ItemKind::ShadowRun(ShadowRun { to_start: vec![attempt; attempts], ..ShadowRun::default() }),
    )
}

fn ended(id: ItemId) -> Event {
    Event::Notified(Notification::ChildEnded(ChildEnd {
        id,
        end: End::Closed,
        outcome: None,
        policy_commit: ObjectId([8; 20]),
    }))
}

fn children(item: &Item) -> Vec<ItemId> {
    item.family.children.iter().map(|child| child.id).collect()
}

#[test]
fn a_parent_names_its_children_before_they_exist_and_ends_with_the_last() {
    let run = shadow_run(3);
    let ids = children(&run);
    assert_eq!(Vec::from_iter(run.family.outbox.iter().filter_map(Message::child)), ids);
    assert!(ids[0] != ids[1] && ids == children(&shadow_run(3)));
    assert_eq!(run.task(NOW, Woken::No), Some(Task::Deliver));

    // A child may end before its parent hears that it was created, and may say so twice.
    let run = after(&run, ended(ids[1]));
    assert!(step(&run, ended(ids[1]), NOW).is_err());
    let run = after(&run, Event::Delivered(OutboxProgress { done: 3, ..OutboxProgress::default() }));
    let run = after(&run, ended(ids[0]));
    assert_eq!((run.task(NOW, Woken::Yes), run.is_finished()), (None, false));
    assert!(after(&run, ended(ids[2])).is_finished());
}

#[test]
fn a_child_that_ends_tells_its_parent_in_the_same_step() {
    let run = shadow_run(1);
    let [Message::Create { id, child }] = &run.family.outbox[..] else { panic!() };
    let resolution = resolution(Plan::default(), ObjectId([8; 20]), ObjectId([9; 20]));
    let child = create(*id, *child.clone(), resolution, Start::Immediate, NOW).item;
    let child = after(&child, Event::Command { by: "a person".into(), command: Command::Cancel });
    let [Message::Notify { to, notification }] = &child.family.outbox[..] else { panic!() };
    assert_eq!((*to, child.task(NOW, Woken::No)), (run.id, Some(Task::Deliver)));
    assert!(after(&run, Event::Notified(notification.clone())).is_finished());
}

#[test]
fn children_that_are_refused_or_never_get_through_are_not_waited_for() {
    let run = shadow_run(3);
    let refused = Some((children(&run)[1], "the queue is full".into()));
    let partial = after(&run, Event::Delivered(OutboxProgress { done: 3, refused, postponed: None }));
    assert_eq!(children(&partial), children(&run)[..1]);
    assert_eq!(partial.kind.shadow_run().unwrap().skipped, ["the last 2 of 3: the queue is full"]);

    let down = Event::Delivered(OutboxProgress {
        postponed: Some(Postponement::default()),
        ..OutboxProgress::default()
    });
    let waiting = (0..step::MAX_FAILURES).fold(shadow_run(1), |run, _| after(&run, down.clone()));
    assert!(waiting.family.delivery.due > Some(NOW) && waiting.family.outbox.len() == 1);
    assert!(after(&waiting, down).is_finished());
}

#[test]
fn a_proposal_has_one_train_at_a_time_and_says_once_why_it_must_wait() {
    let look = |item: &Item| after_task(item, TaskResult::Observed(Box::new(ready())));
    let refuse = |item: &Item| {
        let refused = Some((children(item)[0], "busy".into()));
        step(item, Event::Delivered(OutboxProgress { done: 1, refused, postponed: None }), NOW).unwrap()
    };
    let asked = look(&look(&proposed_to_land_on_green()));
    assert_eq!(asked.family.outbox.len(), 1);
    let refused = refuse(&asked);
    assert_eq!(refused.entries[0].message, "will land later: busy");
    assert!(refused.item.due() > Some(NOW));
    assert!(refuse(&look(&refused.item)).entries.is_empty());
}

#[test]
fn the_end_of_an_earlier_heads_train_does_not_stop_the_present_head() {
    let look = |item: &Item, seen| after_task(item, TaskResult::Observed(Box::new(seen)));
    let asked = look(&proposed_to_land_on_green(), ready());
    let newer = Observation { head: ObjectId([3; 20]), ..ready() };
    let mut pushed = look(&asked, Observation { draft: true, ..newer.clone() });
    pushed.lineage.parent = newer.head;
    let later = after(&pushed, ended(children(&asked)[0]));
    assert_eq!(children(&look(&later, newer)).len(), 2);
}

#[test]
fn an_outage_without_end_adds_to_the_history_only_until_a_person_is_asked() {
    let (mut item, mut recorded) = (proposed(""), 0);
    for _ in 0..3 * step::MAX_FAILURES {
        let result = TaskResult::Postponed(Postponement::default());
        let next = step(&item, Event::Task { epoch: item.epoch, result }, NOW).unwrap();
        recorded += u32::from(next.is_news(&item));
        item = next.item;
    }
    assert!(recorded < step::MAX_FAILURES + 20, "{recorded}");
}

#[test]
fn a_look_that_finds_nothing_new_is_left_out_of_the_history() {
    let look = |item: &Item, minutes: u64| {
        let event = Event::Task { epoch: item.epoch, result: TaskResult::Observed(Box::new(ready())) };
        step(item, event, NOW + Duration::from_secs(60 * minutes)).unwrap()
    };
    let first = look(&proposed(""), 1);
    assert!(first.is_news(&proposed("")) && !look(&first.item, 2).is_news(&first.item));
}
