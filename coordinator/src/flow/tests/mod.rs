//! Single steps of the flow, and the items that other modules' tests start from. `walk` has the random lives.

mod decisions;
mod family;
mod talk;
#[allow(clippy::disallowed_types, reason = "snapshots are files")]
mod texts;
mod walk;

use std::sync::Arc;
use std::time::Duration;

use super::ticket::criteria_in;
use super::*;
use crate::gate;
use crate::ids::ObjectId;
use crate::policy::{self, Action, Check, Period, Plan, Reaction, Trigger};
use crate::pull::PullNumber;

pub const NOW: Time = Time(1 << 40);

fn resolution(plan: Plan, base: ObjectId, tree: ObjectId) -> Resolution {
    let lineage = Lineage::untouched("main".into(), base, tree, "gantry/issue-1".into());
    Resolution::new(Arc::new(ResolvedPolicy { plan, commit: base, harness: None }), lineage, None)
}

fn refusal(cause: PauseReason) -> JobEnd {
    JobEnd::Refused(ProviderRefusal { cause, reason: "not now".into(), reset: None })
}

fn change(tree: ObjectId) -> Option<(ObjectId, crate::ids::BlobName)> {
    Some((tree, serde_json::from_str("\"pack\"").unwrap()))
}

fn new_item_of(plan: Plan, kind: ItemKind) -> Item {
    let request = Request { repository: "acme/shop".into(), lane: "fix".into(), ..Request::default() };
    let resolution = resolution(plan, ObjectId([8; 20]), ObjectId([9; 20]));
    create("1mbbqpfjm739endr".parse().unwrap(), NewItem { request, kind }, resolution, Start::Immediate, NOW)
        .item
}

pub fn new_item(plan: Plan) -> Item {
    new_item_of(plan, ItemKind::Proposal(Arc::default()))
}

fn after_reports(plan: Plan, reports: Vec<Report>) -> Item {
    with_reports(new_item(plan), reports)
}

/// The item after its jobs have given these reports, one each.
fn with_reports(item: Item, reports: Vec<Report>) -> Item {
    reports.into_iter().fold(item, |item, report| {
        let event = Event::Job { number: item.jobs()[0].number, event: JobEvent::Reported(Box::new(report)) };
        after(&item, event)
    })
}

#[test]
fn a_retry_does_not_skip_triage_that_gave_no_answer() {
    let mut plan = Plan { triage: Some(policy::Stage::default()), ..Plan::default() };
    plan.reactions.0.insert(Trigger::Error, Reaction::Retry { times: 1, then: Action::Escalate });
    let crash = Report { end: JobEnd::Exited(2), ..Report::default() };
    assert_eq!(
        after_reports(plan.clone(), vec![crash.clone(); 2]).jobs()[0].role,
        JobRole::Triage { again: false }
    );
    assert_eq!(after_reports(plan, vec![crash; 4]).state(), State::Escalated);
}

#[test]
fn a_providers_limit_on_a_job_with_no_provider_spends_attempts() {
    let plan = Plan { runner: policy::Runner::Command(Default::default()), ..Plan::default() };
    let limit = Report { end: refusal(PauseReason::RateLimit), ..Report::default() };
    assert_eq!(after_reports(plan, vec![limit; 3]).state(), State::Quarantined);
}

#[test]
fn an_outage_is_timed_from_its_own_start() {
    const HOUR: Duration = Duration::from_secs(3600);
    let refused = |item: &Item, cause, at| {
        let report = Box::new(Report { end: refusal(cause), ..Report::default() });
        let mut item = item.clone();
        let Phase::Working { jobs } = &mut item.phase else { return item };
        jobs[0].parked = None;
        let event = Event::Job { number: jobs[0].number, event: JobEvent::Reported(report) };
        step(&item, event, at).unwrap().item
    };
    let new = after_reports(Plan::default(), Vec::new());
    for earlier in [PauseReason::NoCredit, PauseReason::Outage] {
        let item = refused(&refused(&new, earlier, NOW), PauseReason::Outage, NOW + 48 * HOUR);
        assert_eq!(item.state(), State::Ready, "{earlier:?}");
    }
    let down = (0..50).fold(new, |item, time| refused(&item, PauseReason::Outage, NOW + time * HOUR / 2));
    assert_eq!(down.state(), State::Escalated);
}

#[test]
fn a_check_has_time_for_as_long_as_it_has_taken_and_the_base_has_all_that_is_left() {
    let minutes = |count: u64| Duration::from_secs(60 * count);
    let mut plan = Plan { checks: vec![Check::default()], ..Plan::default() };
    plan.budgets.wall = Period(minutes(30));
    let mut item = after_reports(plan, Vec::new());
    let check = JobRole::Check { check: 0, tree: ObjectId([1; 20]) };
    assert_eq!(item.time_for(JobRole::BaseCheck { check: 0 }), minutes(30));
    for (longest, expected) in [(0, 15), (1, 15), (10, 20), (20, 30)] {
        item.run.longest_check_ms.insert(0, longest * 60_000);
        assert_eq!(item.time_for(check), minutes(expected));
    }
}

#[test]
fn a_claimed_model_name_is_cut() {
    let claim = ResultFile { model: "m".repeat(60_000), ..ResultFile::default() };
    let item = after_reports(Plan::default(), vec![Report { result_file: Some(claim), ..Report::default() }]);
    assert_eq!(item.ledger.model.len(), 300);
}

#[test]
fn criteria_are_a_tickets_checklist_outside_code() {
    let body = "- [ ] first `one`\r\n* [x] second\n  - [ ] nested\n- plain\n\n```\n- [ ] in code\n```\n";
    assert_eq!(criteria_in(body), ["first `one`", "second", "nested"]);
}

fn after(item: &Item, event: Event) -> Item {
    step(item, event, NOW).unwrap().item
}

fn after_task(item: &Item, result: TaskResult) -> Item {
    after(item, Event::Task { epoch: item.epoch, result })
}

/// The item after a gate that lets these paths through.
fn gated(item: &Item, paths: &[&str]) -> Item {
    let path = |path| {
        serde_json::from_value(serde_json::json!({ "path": path, "status": "M", "decision": "pass" }))
            .unwrap()
    };
    let verdict = gate::Verdict { paths: paths.iter().map(path).collect(), ..Default::default() };
    let (with_base_config, with_base_tests) = (item.lineage.tree, item.lineage.tree);
    let gated = Gated {
        verdict,
        with_base_config,
        with_base_tests,
        unchanged: false,
        unsettled: Vec::new(),
        dependencies: false,
    };
    after_task(item, TaskResult::Gated(gated))
}

/// An item whose agent has said `reply`, about to be published.
fn publishing(plan: Plan, reply: &str) -> Item {
    gated(&after_reports(plan, vec![Report { reply: reply.into(), ..Report::default() }]), &[])
}

fn proposed(reply: &str) -> Item {
    published(&publishing(Plan::default(), reply))
}

fn published(item: &Item) -> Item {
    let pull = Some(PullRef { number: PullNumber(2), url: String::new() });
    after_task(item, TaskResult::Published(Proposal { commit: ObjectId([1; 20]), pull }))
}

#[test]
fn a_proposal_is_still_watched_after_the_forge_has_been_away() {
    let mut item = proposed("");
    for _ in 0..3 * step::MAX_FAILURES {
        item = after_task(&item, TaskResult::Postponed(Postponement::default()));
    }
    assert_eq!(
        (item.state(), item.task(Time(0), Woken::Yes)),
        (State::Escalated, Some(Task::Phase(PhaseTask::Observe)))
    );
}

#[test]
fn an_unexpected_failure_reaches_a_person_within_minutes_and_an_outage_after_a_day() {
    for (is_unexpected, minutes) in [(true, 5), (false, 24 * 60 + 3)] {
        let (mut item, mut now) = (after_reports(Plan::default(), vec![Report::default()]), NOW);
        while item.phase == Phase::Gating {
            now = item.task_at.unwrap();
            let result = TaskResult::Postponed(Postponement { is_unexpected, ..Postponement::default() });
            item = step(&item, Event::Task { epoch: item.epoch, result }, now).unwrap().item;
        }
        assert_eq!((item.state(), now.since(NOW).as_secs() / 60), (State::Escalated, minutes));
    }
}

#[test]
fn an_outage_uses_up_none_of_the_tries_for_an_unexpected_failure() {
    let failure =
        |is_unexpected| TaskResult::Postponed(Postponement { is_unexpected, ..Postponement::default() });
    let item = (0..100).fold(proposed(""), |item, _| after_task(&item, failure(false)));
    assert_eq!(after_task(&item, failure(true)).state(), State::Proposed);
}

#[test]
fn a_merge_keeps_the_agents_summary_and_holds_a_conflict_that_no_marker_shows() {
    let item = proposed("I mended the parser.");
    let item = after_task(&item, TaskResult::BranchMoved(Some(ObjectId([2; 20]))));
    let conflicts =
        [("image", false), ("text", true)].map(|(path, is_marked)| Conflict { path: path.into(), is_marked });
    let item =
        after_task(&item, TaskResult::Merged { lineage: item.lineage.clone(), conflicts: conflicts.into() });
    assert!(proposal::pull_body(&item).contains("I mended the parser."));
    assert!(matches!(&item.holds()[..], [hold] if hold.starts_with("image")));
}

#[test]
fn guidance_reaches_the_agent_only_if_its_commit_cannot_have_been_pushed() {
    let resume = |failure, guidance: &str| {
        let event =
            Event::Command { by: String::new(), command: Command::Resume { guidance: guidance.into() } };
        let item = publishing(Plan::default(), "");
        let pushing = after(&item, Event::Pushing { epoch: item.epoch, push: Push::Begun });
        step(&after_task(&pushing, failure), event, Time(1 << 40)).ok().map(|next| next.item)
    };
    let (rejected, unknown) = (TaskResult::PushRejected("no".into()), TaskResult::Failed("down".into()));
    assert!(resume(rejected.clone(), "Drop the key.").unwrap().run.feedback.contains("Drop the key."));
    assert!(matches!(resume(rejected, "").unwrap().phase, Phase::Publishing { .. }));
    assert_eq!(resume(unknown, "Drop the key."), None);
}

#[test]
fn the_agent_is_told_the_checks_of_the_lane_and_not_of_the_harness() {
    let check = |command: &str, disclosed| Check { command: command.into(), disclosed, ..Check::default() };
    let plan = Plan { checks: vec![check("make test", true), check("hidden.sh", false)], ..Plan::default() };
    let told = prompt::turn(&after_reports(plan, Vec::new()));
    assert!(told.contains("make test") && !told.contains("hidden.sh"), "{told}");
}

#[test]
fn an_outage_costs_no_turn_time_or_attempt_and_is_given_up_after_a_day() {
    let (mut item, mut now) = (after_reports(Plan::default(), Vec::new()), NOW);
    while let [job] = item.jobs() {
        let down = Report { end: refusal(PauseReason::Outage), wall_ms: 20_000, ..Report::default() };
        let event = match job.parked {
            None => Event::Job { number: job.number, event: JobEvent::Reported(Box::new(down)) },
            Some(_) => {
                now = item.task_at.unwrap() + Duration::from_secs(600);
                let audit = Audit { ready: vec![job.number], ..Audit::default() };
                Event::Task { epoch: item.epoch, result: TaskResult::Audited(audit) }
            }
        };
        item = step(&item, event, now).unwrap().item;
    }
    assert_eq!((item.state(), item.ledger.turns, item.run.wall_ms), (State::Escalated, 0, 0));
    assert_eq!(now.since(NOW).as_secs() / 3600, 24);
}

#[test]
fn an_item_that_nobody_comes_back_to_is_closed_unless_it_has_a_change() {
    for (change, state) in [(None, State::Closed), (change(ObjectId([1; 20])), State::Escalated)] {
        let transcript = Some(serde_json::from_str("\"output\"").unwrap());
        let crash = Report { end: JobEnd::Exited(2), change, transcript, ..Report::default() };
        let item = after_reports(Plan { retention: Period::from_secs(60), ..Plan::default() }, vec![crash]);
        assert_eq!(step(&item, Event::Abandoned, NOW).unwrap().item, item);
        let left = step(&item, Event::Abandoned, NOW + Duration::from_secs(60)).unwrap().item;
        assert_eq!((left.state(), &left.lineage), (state, &item.lineage));
        assert_eq!(left.ledger.transcripts.is_empty(), state == State::Escalated);
    }
}

#[test]
fn a_check_has_half_of_the_time_that_is_left_unless_it_says_otherwise() {
    for (timeout, minutes) in [(None, 20), (Some(300), 5), (Some(7200), 40)] {
        let checks = vec![Check { timeout: timeout.map(Period::from_secs), ..Check::default() }];
        let turn = Report { wall_ms: 20 * 60_000, ..Report::default() };
        let item = after_reports(Plan { checks, ..Plan::default() }, vec![turn]);
        assert_eq!(
            item.time_for(JobRole::Check { check: 0, tree: ObjectId([1; 20]) }).as_secs(),
            minutes * 60
        );
    }
}

#[test]
fn a_new_branch_that_exists_already_gets_two_other_names() {
    let mut item = publishing(Plan::default(), "");
    let own = format!("gantry/issue-1-{}", item.id.short());
    for (branch, state) in
        [(own.clone(), State::Running), (format!("{own}-2"), State::Running), (own + "-2", State::Escalated)]
    {
        item = after_task(&item, TaskResult::BranchMoved(Some(ObjectId([3; 20]))));
        assert_eq!((&item.lineage.branch, item.state()), (&branch, state));
    }
}
