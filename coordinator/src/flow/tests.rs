//! Random lives of items, held to what must be true after every step.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::*;
use crate::forge::{self, PullState};
use crate::gate::{self, Decision};
use crate::ids::ObjectId;
use crate::policy::{self, Action, Check, Plan, Reaction, Trigger};

fn object(random: &mut Rng) -> ObjectId {
    ObjectId([random.u8(..); 20])
}

fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).unwrap()
}

fn resolution(random: &mut Rng) -> Resolution {
    let check = |verifier| Check { name: "test".into(), verifier, ..Check::default() };
    let command = policy::Stage { runner: policy::Runner::Command(Default::default()), ..Default::default() };
    let mut plan = Plan {
        checks: vec![check(false), check(random.bool())],
        forgive_base_failures: random.bool(),
        ..Plan::default()
    };
    plan.budgets.turns = 3;
    plan.triage = random.bool().then(|| command.clone());
    plan.review.reviewers = vec![command; random.usize(..3)];
    for trigger in [Trigger::Error, Trigger::Budget, Trigger::CiFailed] {
        let then = pick(random, [Action::Propose, Action::Comment, Action::Close, Action::Quarantine]);
        let resume = Reaction::Resume { with: policy::Evidence::CiOutput, max: 1, then };
        plan.reactions.0.insert(trigger, pick(random, [Reaction::Retry { times: 1, then }, resume]));
    }
    let (base, tree, target, branch) =
        (object(random), object(random), "main".into(), "gantry/issue-1".into());
    let lineage = Lineage {
        target,
        base,
        parent: base,
        merged: None,
        origin: tree,
        tree,
        pack: None,
        branch,
        branch_exists: false,
        fork: None,
    };
    Resolution { basis: Arc::new(Basis { plan, policy: base, harness: None }), lineage, obstacle: None }
}

fn report(random: &mut Rng, role: Role) -> Report {
    let mishaps = [
        Ending::Exited(1),
        Ending::OutOfTime,
        Ending::OutOfAllowance,
        Ending::Idle,
        Ending::ProviderLimit(Duration::ZERO),
        Ending::WorkerFault("gone".into()),
    ];
    let ending = if random.u8(..8) == 0 { pick(random, mishaps) } else { Ending::Exited(0) };
    let status = if random.u8(..5) == 0 {
        pick(random, [CheckStatus::Fail, CheckStatus::Fail, CheckStatus::CouldNotRun])
    } else {
        CheckStatus::Pass
    };
    let judged = matches!((role, &ending), (Role::Check { .. }, Ending::Exited(_)));
    Report {
        reading: judged.then(|| Reading::Judged { status, findings: String::new(), digest: String::new() }),
        change: (role == Role::Turn).then(|| (object(random), serde_json::from_str("\"pack\"").unwrap())),
        ending,
        ..Report::default()
    }
}

fn task_result(random: &mut Rng, item: &Item, task: PhaseTask) -> TaskResult {
    let tree = item.lineage.tree;
    match task {
        _ if random.u8(..10) == 0 => TaskResult::Postponed { reason: "down".into(), until: None },
        PhaseTask::Admit => pick(random, [TaskResult::Admitted, TaskResult::Blocked("room".into())]),
        PhaseTask::Resolve => TaskResult::Resolved(Box::new(resolution(random))),
        PhaseTask::Audit => TaskResult::Audited {
            missing: item.jobs().iter().map(|job| job.number).filter(|_| random.bool()).collect(),
        },
        PhaseTask::Gate => {
            let finding =
                gate::Finding { rule: gate::Rule::TooLarge, detail: "too large".into(), line: None };
            let refusal =
                gate::Verdict { decision: Decision::Refused, findings: vec![finding], paths: Vec::new() };
            let verdict = if random.u8(..6) == 0 { refusal } else { gate::Verdict::default() };
            let with_base_tests = if random.bool() { tree } else { object(random) };
            TaskResult::Gated(Gated {
                verdict,
                with_base_config: tree,
                with_base_tests,
                unchanged: false,
                unsettled: Vec::new(),
                dependencies: false,
            })
        }
        PhaseTask::Merge => {
            let conflicts =
                Vec::from_iter(random.bool().then(|| Conflict { path: "file".into(), is_marked: true }));
            TaskResult::Merged {
                lineage: Lineage { tree: object(random), ..item.lineage.clone() },
                conflicts,
            }
        }
        PhaseTask::Publish if random.u8(..4) == 0 => TaskResult::BranchMoved(Some(object(random))),
        PhaseTask::Publish if random.u8(..10) == 0 => TaskResult::PushRejected("no".into()),
        PhaseTask::Publish => TaskResult::Published(Proposal {
            commit: object(random),
            pull: Some(PullRef { number: 2, url: String::new() }),
        }),
        PhaseTask::Couple | PhaseTask::Land => unreachable!("no train runs here"),
        PhaseTask::Observe => TaskResult::Observed(Box::new(Observation {
            state: pick(random, [PullState::Open, PullState::Open, PullState::Open, PullState::Merged]),
            head: item.lineage.parent,
            draft: true,
            ci: pick(
                random,
                [
                    forge::Verdict::Green,
                    forge::Verdict::Failed(Vec::new()),
                    forge::Verdict::Waiting(forge::Waiting::NoChecks),
                ],
            ),
            ci_output: String::new(),
            objections: String::new(),
            conflicts: random.u8(..5) == 0,
            poll_every: Duration::from_secs(30),
        })),
    }
}

fn event(random: &mut Rng, item: &Item, now: Time) -> Event {
    let command = |command| Event::Command { by: "a person".into(), command };
    match (random.choice(item.jobs()), item.task(now, true)) {
        _ if random.u8(..100) == 0 => pick(random, [command(Command::Cancel), Event::ClosedOnForge]),
        (Some(job), _) if random.u8(..20) > 0 => {
            let event = match job.grant {
                None => JobEvent::Granted(Granted { worker: "w".into(), seal: "seal".into() }),
                Some(_) => JobEvent::Reported(Box::new(report(random, job.role))),
            };
            Event::Job { number: job.number, event }
        }
        (_, Some(Task::Phase(task))) if item.reason().is_empty() || random.bool() => {
            Event::Task { epoch: item.epoch, result: task_result(random, item, task) }
        }
        _ => command(pick(
            random,
            [
                Command::Approve { tree: String::new() },
                Command::Retry,
                Command::Resume { guidance: "Go on.".into() },
            ],
        )),
    }
}

fn assert_fit_to_publish(item: &Item) {
    let judged = item.judged.as_ref().expect("it was gated");
    assert_eq!((judged.tree, judged.verdict.decision), (item.lineage.tree, Decision::Pass));
    let passed = |check, tree| {
        judged.checks.iter().any(|run| (run.check, run.tree, run.status) == (check, tree, CheckStatus::Pass))
    };
    for check in 0..item.basis.plan.checks.len() {
        assert!(passed(check, judged.tree));
        assert!(passed(check, judged.with_base_tests) || judged.approved.contains(&Approvable::ChangedTests));
    }
    let passes = judged.reviews.iter().filter(|review| review.assessment.passes()).count();
    assert!(
        passes == item.basis.plan.review.reviewers.len()
            || judged.approved.contains(&Approvable::FailedReview)
    );
    assert!(!item.request.ticket.outsider || judged.approved.contains(&Approvable::OutsiderTicket));
}

#[test]
fn no_order_of_events_publishes_unchecked_work_strands_an_item_or_leaks_a_job() {
    let mut published = 0;
    for seed in 0..400 {
        let (random, mut now) = (&mut Rng::with_seed(seed), Time(1 << 40));
        let request = Request {
            ticket: Ticket { number: Some(1), outsider: random.bool(), ..Ticket::default() },
            ..Request::default()
        };
        let (mut transition, mut stored_jobs) =
            (create(ItemId::new(now), request, resolution(random), random.bool(), now), BTreeSet::new());
        for _ in 0..150 {
            for effect in transition.effects.drain(..) {
                match effect {
                    Effect::Enqueue { number, .. } => assert!(stored_jobs.insert(number), "seed {seed}"),
                    Effect::Withdraw { number, .. } => assert!(stored_jobs.remove(&number), "seed {seed}"),
                    _ => {}
                }
            }
            let item = &transition.item;
            assert_eq!(stored_jobs, item.jobs().iter().map(|job| job.number).collect(), "seed {seed}");
            assert_eq!(
                item.task_at.is_none(),
                matches!(&item.phase, Phase::Waiting { ask, .. } if *ask != Ask::Ci),
                "seed {seed}"
            );
            assert_eq!(stored_jobs.is_empty(), !matches!(item.phase, Phase::Working { .. }), "seed {seed}");
            assert!(item.run.turns <= 3, "seed {seed}");
            if matches!(item.phase, Phase::Publishing { .. }) {
                assert_fit_to_publish(item);
                let mut stored = serde_json::json!(item);
                (stored["request"], stored["basis"]) =
                    (serde_json::json!(item.request), serde_json::json!(item.basis));
                assert_eq!(*item, serde_json::from_value(stored).unwrap());
                published += 1;
            }
            now = now + Duration::from_secs(random.u64(..600));
            if let Ok(next) = step(item, event(random, item, now), now) {
                transition = next;
            }
        }
    }
    assert!(published > 100, "only {published} items got as far as publishing");
}

/// A new item after its jobs have given these reports, one each.
fn after_reports(plan: Plan, reports: Vec<Report>) -> Item {
    let (mut resolution, now) = (resolution(&mut Rng::with_seed(0)), Time(1 << 40));
    Arc::make_mut(&mut resolution.basis).plan = plan;
    let new = create(ItemId::new(now), Request::default(), resolution, false, now).item;
    reports.into_iter().fold(new, |item, report| {
        let event = Event::Job { number: item.jobs()[0].number, event: JobEvent::Reported(Box::new(report)) };
        step(&item, event, now).unwrap().item
    })
}

#[test]
fn a_retry_does_not_skip_triage_that_gave_no_answer() {
    let mut plan = Plan { triage: Some(policy::Stage::default()), ..Plan::default() };
    plan.reactions.0.insert(Trigger::Error, Reaction::Retry { times: 1, then: Action::Escalate });
    let crash = Report { ending: Ending::Exited(2), ..Report::default() };
    assert_eq!(
        after_reports(plan.clone(), vec![crash.clone(); 2]).jobs()[0].role,
        Role::Triage { again: false }
    );
    assert_eq!(after_reports(plan, vec![crash; 4]).state(), State::Escalated);
}

#[test]
fn a_providers_limit_on_a_job_with_no_provider_spends_attempts() {
    let plan = Plan { runner: policy::Runner::Command(Default::default()), ..Plan::default() };
    let limit = Report { ending: Ending::ProviderLimit(Duration::ZERO), ..Report::default() };
    assert_eq!(after_reports(plan, vec![limit; 3]).state(), State::Quarantined);
}

#[test]
fn a_claimed_model_name_is_cut() {
    let claim = Claim { model: "m".repeat(60_000), ..Claim::default() };
    let item = after_reports(Plan::default(), vec![Report { claim: Some(claim), ..Report::default() }]);
    assert_eq!(item.ledger.model.len(), 300);
}

#[test]
fn criteria_are_a_tickets_checklist_outside_code() {
    let body = "- [ ] first `one`\r\n* [x] second\n  - [ ] nested\n- plain\n\n```\n- [ ] in code\n```\n";
    assert_eq!(criteria_in(body), ["first `one`", "second", "nested"]);
}

fn after_task(item: &Item, result: TaskResult) -> Item {
    step(item, Event::Task { epoch: item.epoch, result }, Time(1 << 40)).unwrap().item
}

/// An item whose agent has said `reply`, about to be published.
fn publishing(reply: &str) -> Item {
    let item = after_reports(Plan::default(), vec![Report { reply: reply.into(), ..Report::default() }]);
    Item { phase: Phase::Publishing { message: String::new(), time: Time(0) }, ..item }
}

fn proposed(reply: &str) -> Item {
    let pull = Some(PullRef { number: 2, url: String::new() });
    after_task(&publishing(reply), TaskResult::Published(Proposal { commit: ObjectId([1; 20]), pull }))
}

#[test]
fn a_proposal_is_still_watched_after_the_forge_has_been_away() {
    let mut item = proposed("");
    for _ in 0..3 * step::MOST_FAILURES {
        item = after_task(&item, TaskResult::Postponed { reason: "down".into(), until: None });
    }
    assert_eq!(
        (item.state(), item.task(Time(0), true)),
        (State::Escalated, Some(Task::Phase(PhaseTask::Observe)))
    );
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
        step(&after_task(&publishing(""), failure), event, Time(1 << 40)).ok().map(|next| next.item)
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
