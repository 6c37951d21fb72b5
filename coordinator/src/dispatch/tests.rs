//! Which worker gets a job, what a job may spend, and what a waiting item is told.

use super::connected::Connected;
use super::fleet::FleetSnapshot;
use super::*;
use crate::flow::tests::{NOW, new_item};
use crate::flow::{Need, PauseReason, Usage};
use crate::ids::{ItemId, JobId};
use crate::policy::{Plan, Provider};

const ANTHROPIC: Need = Need::Provider(Provider::Anthropic);

fn worker(name: &str, offers: &[Need]) -> WorkerRecord {
    WorkerRecord {
        name: name.into(),
        offers: offers.to_vec(),
        accounts: Vec::new(),
        slots: 2,
        paused: String::new(),
    }
}

fn pause_of(worker: &WorkerRecord, cause: PauseReason) -> AccountPause {
    let (account, until) =
        (worker.account_for(&[ANTHROPIC]).unwrap(), NOW + std::time::Duration::from_secs(60));
    AccountPause { account, cause, reason: "no".into(), since: NOW, until }
}

#[test]
fn a_job_goes_to_a_free_worker_that_fits_and_to_a_warm_one_first() {
    let mut connected = Connected::default();
    let paused = [pause_of(&worker("paused", &[]), PauseReason::RateLimit)];
    for (name, offers, credits, is_blocked) in [
        ("small", &[ANTHROPIC][..], 2, false),
        ("large", &[ANTHROPIC], 3, false),
        ("keyless", &[], 9, false),
        ("drained", &[ANTHROPIC], 9, true),
        ("paused", &[ANTHROPIC], 9, false),
    ] {
        let session = WorkerSession { worker: name.into(), token: name.into(), is_blocked };
        connected.add(session.clone(), worker(name, offers));
        connected.get(&session).unwrap().credits = credits;
    }
    let chosen = [(); 6].map(|()| {
        connected.choose(&[ANTHROPIC], &paused, "acme/shop").map(|it| it.worker).unwrap_or_default()
    });
    assert_eq!(chosen, ["large", "large", "large", "small", "small", ""]);
}

#[test]
fn a_job_waits_when_other_jobs_have_reserved_what_is_left_of_a_cap() {
    let tokens = |input_tokens| Usage { input_tokens, ..Usage::default() };
    for (daily_cap, spent_today, by_sibling, by_stranger, expected) in [
        (None, 0, 0, 5000, (1000, false)),
        (None, 0, 1000, 0, (1000, true)),
        (Some(5000), 4500, 0, 400, (500, false)),
        (Some(5000), 4500, 100, 400, (500, true)),
        (Some(5000), 6000, 0, 0, (0, true)),
    ] {
        let mut plan = Plan::default();
        (plan.budgets.tokens, plan.budgets.daily_tokens) = (1000, daily_cap);
        let item = new_item(plan);
        let reserved = [(item.id, by_sibling), (ItemId::new(NOW), by_stranger)]
            .map(|(item, amount)| (JobId { item, number: 2 }, tokens(amount)));
        let budget = Budget::of(&item, tokens(spent_today), &reserved);
        assert_eq!(
            (budget.left.tokens, budget.is_reserved),
            expected,
            "{daily_cap:?} {spent_today} {by_sibling}"
        );
    }
}

#[test]
fn a_queued_item_says_what_keeps_it_from_the_workers() {
    let (item, able) = (new_item(Plan::default()), worker("one", &[ANTHROPIC]));
    let full = WorkerRecord { paused: "its disk is full".into(), ..able.clone() };
    let broke = pause_of(&able, PauseReason::NoCredit);
    for (workers, pauses, says, out_of_credit) in [
        (vec![], vec![], "a worker; none is connected", false),
        (vec![worker("one", &[])], vec![], "a worker with access to anthropic; none fits", false),
        (vec![full], vec![], "a worker; one takes no jobs: its disk is full", false),
        (vec![able.clone()], vec![], "a worker to take turn 1", false),
        (vec![able.clone()], vec![broke.clone()], "anthropic at its upstream, which has no credit", true),
        (vec![able, worker("two", &[ANTHROPIC])], vec![broke], "a worker to take turn 1", false),
    ] {
        let status =
            FleetSnapshot { workers, pauses, ..Default::default() }.status(&item, &item.jobs()[0], NOW);
        assert!(
            status.waiting_for.starts_with(says) && status.out_of_credit == out_of_credit,
            "{}",
            status.waiting_for
        );
    }
}
