//! The decisions on which a merge, a push or a paid turn depends, each as a table.

use super::*;
use crate::ci::{self, CheckRun, CheckState, Ci, CiVerdict, Required};
use crate::policy::check::Execution;
use crate::policy::{Pacing, RequiredCi, Tolerance};
use crate::pull::{Pull, PullState};

const HEAD: ObjectId = ObjectId([1; 20]);
const OTHER: ObjectId = ObjectId([2; 20]);

/// Green at the head that was published, and no longer a draft.
pub(super) fn ready() -> Observation {
    Observation {
        state: PullState::Open,
        head: HEAD,
        draft: false,
        ci: CiVerdict::Green,
        ci_output: String::new(),
        has_objection: false,
        heard: Heard::default(),
        conflicts: false,
        default_commit: Some(ObjectId([8; 20])),
        base_dropped: false,
        poll_every: Duration::from_secs(30),
    }
}

pub(super) fn proposed_to_land_on_green() -> Item {
    let mut plan = Plan::default();
    plan.landing.on_green = true;
    published(&publishing(plan, ""))
}

fn following(item: &mut Item) -> &mut Following {
    let Phase::Following(following) = &mut item.phase else { panic!("it follows no pull request") };
    following
}

fn failed_thrice(at: Time) -> AutoLanding {
    AutoLanding { ended: vec![at; 3], last: LastTrain::Failed(OTHER), ..AutoLanding::default() }
}

#[test]
fn whether_a_proposal_lands_on_green() {
    type Change = fn(&mut Item, &mut Observation);
    let cases: [(&str, Change, bool); 16] = [
        ("marked ready", |_, _| {}, true),
        (
            "the lane does not ask",
            |item, _| Arc::make_mut(&mut item.policy).plan.landing.on_green = false,
            false,
        ),
        ("still a draft", |_, seen| seen.draft = true, false),
        ("never a draft", |item, _| following(item).was_draft = false, false),
        ("CI is running", |_, seen| seen.ci = CiVerdict::Waiting(ci::Waiting::NoChecks), false),
        ("an objection", |_, seen| seen.has_objection = true, false),
        ("a conflict", |_, seen| seen.conflicts = true, false),
        ("a dropped base", |_, seen| seen.base_dropped = true, false),
        ("another's head", |_, seen| seen.head = OTHER, false),
        ("another's earlier commit", |item, _| item.ledger.shares_branch = true, false),
        ("held", |item, _| item.ledger.holds.push("read it".into()), false),
        ("cancelled", |item, _| following(item).landing.last = LastTrain::Final, false),
        ("failed here", |item, _| following(item).landing.last = LastTrain::Failed(ObjectId([8; 20])), false),
        ("failed on an older base", |item, _| following(item).landing.last = LastTrain::Failed(OTHER), true),
        ("out of attempts", |item, _| following(item).landing = failed_thrice(NOW), false),
        ("out of attempts yesterday", |item, _| following(item).landing = failed_thrice(Time(0)), true),
    ];
    for (case, change, lands) in cases {
        let (mut item, mut seen) = (proposed_to_land_on_green(), ready());
        change(&mut item, &mut seen);
        let item = after_task(&item, TaskResult::Observed(Box::new(seen)));
        assert_eq!(item.family.children.len(), usize::from(lands), "{case}");
    }
}

#[test]
fn whether_a_train_merges_its_first_pull_request() {
    let first = QueuedPull { item: ItemId::new(NOW), pull: PullNumber(2), head: HEAD };
    let dropped = |why: &str| Some(MergeResult::Dropped(why.into()));
    let not_ready = dropped("it is no longer green and ready");
    type Change = fn(&mut Train, &mut Pull, &mut BeforeMerge);
    let cases: [(Change, _); 11] = [
        (|_, _, _| {}, None),
        (|_, pull, _| pull.draft = true, None),
        (|train, pull, _| (train.on_green, pull.draft) = (true, true), not_ready.clone()),
        (|_, pull, _| pull.state = PullState::Closed, dropped("it was closed")),
        (|_, pull, _| pull.head = OTHER, dropped("its head has moved since it was approved")),
        (|_, pull, _| pull.base_ref = "release".into(), dropped("it no longer targets the default branch")),
        (|_, _, now| now.has_objection = true, not_ready.clone()),
        (|_, _, now| now.green_head = None, not_ready.clone()),
        (|_, _, now| now.green_head.as_mut().unwrap().head = OTHER, not_ready),
        (|_, _, now| now.default_tree = OTHER, Some(MergeResult::BaseMoved)),
        (|_, _, now| now.is_rewritten = true, Some(MergeResult::BaseMoved)),
    ];
    for (case, (change, expected)) in cases.into_iter().enumerate() {
        let tree = ObjectId([9; 20]);
        let mut train = Train { trees: [tree, OTHER].into(), ..Train::new(vec![first.clone()], &[]) };
        let open = Pull {
            number: first.pull,
            url: String::new(),
            state: PullState::Open,
            merge_commit: None,
            draft: false,
            head: HEAD,
            head_ref: "work".into(),
            fork: false,
            base_ref: "main".into(),
        };
        let (mut pull, green_head) = (open.clone(), Some(first.clone()));
        let mut now = BeforeMerge {
            pull: &open,
            has_objection: false,
            green_head,
            default_branch: "main",
            default_tree: tree,
            is_rewritten: false,
        };
        change(&mut train, &mut pull, &mut now);
        assert_eq!(
            train.obstacle_to_merge(&first, &BeforeMerge { pull: &pull, ..now }),
            expected,
            "case {case}"
        );
    }
}

#[test]
fn what_ci_means_under_the_lanes_own_requirements() {
    use CheckState::{Failed, Passed, Running};
    let wants = |name: &str, app: Option<&str>, may_be_missing| RequiredCi {
        name: name.into(),
        app: app.map(Into::into),
        may_be_missing,
    };
    for (checks, forge_requires, lane_requires, expected) in [
        (&[("unit", Passed)][..], None, None, "green"),
        (&[("unit", Passed), ("gantry/own", Failed)], None, None, "green"),
        (&[("unit", Passed)], None, Some(wants("scan", None, false)), "required, but not started: scan"),
        (&[("unit", Passed)], None, Some(wants("scan", None, true)), "green"),
        (
            &[("unit", Passed), ("scan", Running)],
            Some("unit"),
            Some(wants("scan", None, true)),
            "still running: scan",
        ),
        (&[("unit", Failed), ("scan", Passed)], None, Some(wants("scan", None, false)), "failed"),
        (&[("unit", Passed), ("extra", Failed)], Some("unit"), None, "green"),
        (&[("scan", Passed)], None, Some(wants("scan", Some("actions"), false)), "green"),
        (
            &[("scan", Passed)],
            None,
            Some(wants("scan", Some("other-app"), false)),
            "required, but not started: scan",
        ),
    ] {
        let run = Some(CheckRun { id: 1, app: "actions".into(), app_id: 7 });
        let check = |&(name, state): &(&str, _)| ci::Check {
            name: name.into(),
            state,
            url: None,
            summary: String::new(),
            run: run.clone(),
        };
        let required = Vec::from_iter(forge_requires.map(|name: &str| Required {
            name: name.into(),
            glob: false,
            app_id: None,
        }));
        let ci = Ci { checks: checks.iter().map(check).collect(), required, required_unknown: false };
        let found = match ci_verdict(ci, lane_requires.as_slice(), "gantry") {
            CiVerdict::Green => "green".into(),
            CiVerdict::Failed(_) => "failed".into(),
            CiVerdict::Waiting(why) => why.to_string(),
        };
        assert_eq!(found, expected, "{checks:?} {lane_requires:?}");
    }
}

#[test]
fn whether_a_check_failed_or_could_not_run() {
    use CheckStatus::*;
    use Tolerance::{Advisory, Blocking};
    let offline = "error: No matching distribution found for left-pad";
    for (tolerance, changed, exit_code, output, expected) in [
        (Blocking, "src/a.py", 0, "", Pass),
        (Blocking, "src/a.py", 1, "1 failed", Fail),
        (Advisory, "src/a.py", 1, "1 failed", Reported),
        (Blocking, "src/a.py", 127, "sh: pytest: not found", CouldNotRun),
        (Blocking, "test.sh", 126, "sh: ./test.sh: Permission denied", Fail),
        (Blocking, "test.sh", 127, "sh: ./latest.sh: not found", CouldNotRun),
        (Advisory, "test.sh", 126, "sh: ./test.sh: Permission denied", CouldNotRun),
        (Blocking, "src/a.py", 1, offline, CouldNotRun),
        (Blocking, "requirements.txt", 1, offline, Fail),
    ] {
        let plan = Plan { checks: vec![Check { tolerance, ..Check::default() }], ..Plan::default() };
        let item = gated(&after_reports(plan, vec![Report::default()]), &[changed]);
        let ran = Execution { exit_code, output: output.as_bytes(), cut: false };
        let reading = read_check(&item, item.jobs()[0].role, &ran, None);
        assert!(
            matches!(reading, Some(CheckReading::Judged { status, .. }) if status == expected),
            "{output}: {reading:?}"
        );
    }
}

#[test]
fn whether_a_lane_is_under_its_yield_floor() {
    for (yield_floor, merged, declined, pauses) in [
        (None, 0, 50, false),
        (Some(0.5), 0, 19, false),
        (Some(0.5), 9, 11, true),
        (Some(0.5), 10, 10, false),
        (Some(1.0), 99, 1, true),
        (Some(0.0), 0, 50, false),
    ] {
        let pacing = Pacing { yield_floor, ..Pacing::default() };
        assert_eq!(
            below_yield_floor(&pacing, merged, declined).is_some(),
            pauses,
            "{yield_floor:?} {merged} {declined}"
        );
    }
}

#[test]
fn whether_to_withdraw_a_change_before_its_push() {
    let (same, why) = (gate::Rules::default(), || "why".to_owned());
    let tighter = gate::Rules { max_files: 1, ..same.clone() };
    for (rules, obstacle, expected) in [
        (&same, None, PolicyChange::None),
        (&tighter, None, PolicyChange::GateAgain(tighter.clone())),
        (&same, Some(Obstacle::Disabled(why())), PolicyChange::Withdraw(why())),
        (&tighter, Some(Obstacle::Ineligible(why())), PolicyChange::Withdraw(why())),
        (&tighter, Some(Obstacle::Misconfigured(why())), PolicyChange::Misconfigured(why())),
    ] {
        assert_eq!(policy_change(&same, rules, obstacle), expected);
    }
}

#[test]
fn a_ticket_that_is_read_again_is_without_the_lanes_own_labels_and_keeps_given_criteria() {
    let names = |names: &[&str]| Vec::from_iter(names.iter().map(ToString::to_string));
    let claim = policy::LabelChange { add: names(&["working"]), remove: names(&["go"]) };
    let ticket =
        |criteria| Ticket::new("Title".into(), "- [ ] one".into(), names(&["go"]), criteria).unwrap();
    let labels = ticket(Vec::new())
        .without_own_changes(names(&["Working", "urgent"]), &[(policy::Moment::Claim, claim)].into());
    assert_eq!(labels, ["urgent", "go"]);
    assert_eq!(
        [Vec::new(), names(&["two"])].map(|given| ticket(given).given_criteria()),
        [vec![], vec!["two"]]
    );
}
