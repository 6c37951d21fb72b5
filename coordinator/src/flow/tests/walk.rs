//! Random lives of proposals, trains and shadow attempts, held to what must be true after every step.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::ci::{CiVerdict, Waiting};
use crate::gate::Decision;
use crate::pull::PullState;

/// An item, and what the world has seen of it.
struct Life {
    seed: u64,
    random: Rng,
    now: Time,
    item: Item,
    stored_jobs: BTreeSet<u32>,
    /// Whether the lane has ever had a `close` reaction, which is a person's decision made in advance.
    may_close: bool,
    /// By branch, the pushes that arrived: each a tree, its parent and the commit's time.
    pushes: BTreeMap<String, Vec<(ObjectId, ObjectId, Time)>>,
    landed: Vec<PullNumber>,
    /// As the store would keep it.
    history: Vec<String>,
    reached: BTreeSet<&'static str>,
}

fn object(random: &mut Rng) -> ObjectId {
    ObjectId(std::array::from_fn(|_| random.u8(..)))
}

fn pick<T, const N: usize>(random: &mut Rng, choices: [T; N]) -> T {
    random.choice(choices).unwrap()
}

fn plan(random: &mut Rng, may_close: bool) -> Plan {
    let check = |verifier| Check { name: "test".into(), verifier, ..Check::default() };
    let command = policy::Stage { runner: policy::Runner::Command(Default::default()), ..Default::default() };
    let checks = vec![check(false), check(random.bool())];
    let mut plan = Plan { checks, forgive_base_failures: random.bool(), ..Plan::default() };
    plan.budgets.turns = 3;
    plan.landing.on_green = random.bool();
    plan.budgets.daily_tokens = random.bool().then_some(1000);
    plan.triage = random.bool().then(|| command.clone());
    plan.review.reviewers = vec![command; random.usize(..3)];
    let last_resort = if may_close { Action::Close } else { Action::Escalate };
    for trigger in [Trigger::Error, Trigger::Budget, Trigger::CiFailed] {
        let then = pick(random, [Action::Propose, Action::Comment, last_resort, Action::Quarantine]);
        let resume = Reaction::Resume { max: 1, then };
        plan.reactions.0.insert(trigger, pick(random, [Reaction::Retry { times: 1, then }, resume]));
    }
    plan
}

fn refused() -> gate::Verdict {
    let finding = gate::Finding { rule: gate::Rule::TooLarge, detail: "too large".into(), line: None };
    gate::Verdict { decision: Decision::Refused, findings: vec![finding], paths: Vec::new() }
}

impl Life {
    fn new(seed: u64) -> Self {
        let (mut random, may_close) = (Rng::with_seed(seed), seed.is_multiple_of(5));
        let (base, tree) = (object(&mut random), object(&mut random));
        let queued = |pull| QueuedPull { item: ItemId::new(NOW), pull: PullNumber(pull), head: base };
        let reference = Some(crate::ticket::TicketRef::issue(1));
        let ticket = Arc::new(Ticket { reference, outsider: random.bool(), ..Ticket::default() });
        let kind = match seed % 6 {
            0 => ItemKind::Train(Train::new((1..=random.u64(1..6)).map(queued).collect(), &[])),
            1 => ItemKind::ShadowAttempt(ShadowAttempt {
                ticket,
                fix: tree,
                base,
                brings_tests: random.bool(),
                grading: None,
            }),
            _ => ItemKind::Proposal(ticket),
        };
        let start = if kind.pushes() && random.bool() { Start::Paced } else { Start::Immediate };
        let resolution = resolution(plan(&mut random, may_close), base, tree);
        let first =
            create(ItemId::new(NOW), NewItem { request: Request::default(), kind }, resolution, start, NOW);
        let (stored_jobs, pushes, landed, history, reached) = Default::default();
        let item = first.item.clone();
        let mut life =
            Self { seed, random, now: NOW, item, stored_jobs, may_close, pushes, landed, history, reached };
        life.commit(first);
        life
    }

    fn one_in(&mut self, times: u8) -> bool {
        self.random.u8(..times) == 0
    }

    /// Says whether the event was accepted.
    fn apply(&mut self, event: Event) -> bool {
        let is_decision = match &event {
            Event::Command { command, .. } => matches!(command, Command::Cancel),
            Event::Task { result: TaskResult::Observed(seen), .. } => {
                seen.state != PullState::Open
                    || matches!(&self.item.phase, Phase::Following(it) if it.closing)
            }
            event => matches!(event, Event::ClosedOnForge),
        };
        let Ok(next) = step(&self.item, event.clone(), self.now) else { return false };
        let (before, seed) = (&self.item, self.seed);
        if before.kind.pushes() && before.has_change() && !before.is_finished() {
            let is_ended = next.item.is_finished();
            assert!(!is_ended || is_decision || self.may_close, "seed {seed}: {event:?} ended work");
        }
        assert!(!before.is_finished() || next.item.phase == before.phase, "seed {seed}");
        if next.is_news(before) {
            self.history.push(serde_json::to_string(&Recorded { time: self.now, event }).unwrap());
        }
        self.commit(next);
        true
    }

    fn commit(&mut self, Transition { item, effects, .. }: Transition) {
        let seed = self.seed;
        for effect in effects {
            match effect {
                Effect::Enqueue { number, .. } => assert!(self.stored_jobs.insert(number), "seed {seed}"),
                Effect::Withdraw { number, .. } => assert!(self.stored_jobs.remove(&number), "seed {seed}"),
                _ => {}
            }
        }
        let unparked = item.jobs().iter().filter(|job| job.parked.is_none());
        assert_eq!(self.stored_jobs, unparked.map(|job| job.number).collect(), "seed {seed}");
        assert_eq!(item.jobs().is_empty(), !matches!(item.phase, Phase::Working { .. }), "seed {seed}");
        assert!(item.run.turns <= 3, "seed {seed}");
        if let Phase::Waiting { .. } = item.phase {
            let retry = Event::Command { by: String::new(), command: Command::Retry };
            assert!(item.kind.pushes() && step(&item, retry, self.now).is_ok(), "seed {seed}");
        } else {
            assert!(item.task_at.is_some(), "seed {seed}");
        }
        assert!(
            item.family.children.iter().filter(|child| !child.has_ended).count() <= 1,
            "seed {seed}: two trains"
        );
        if let Phase::Publishing(publication) = &item.phase {
            assert_eq!(publication.verdict.tree(), item.lineage.tree, "seed {seed}");
            assert_fit_to_publish(&item);
            let mut stored = serde_json::json!(item);
            let parts = serde_json::json!({ "request": item.request, "kind": item.kind, "basis": item.policy,
                                            "results": item.results, "ledger": item.ledger, "discussion": item.discussion });
            stored.as_object_mut().unwrap().extend(parts.as_object().cloned().unwrap());
            assert_eq!(item, serde_json::from_value(stored).unwrap());
        }
        self.item = item;
    }

    fn command(&mut self, command: Command) {
        self.apply(Event::Command { by: "a person".into(), command });
    }

    fn take_a_step(&mut self) {
        self.now = self.now + Duration::from_secs(self.random.u64(..600));
        let jobs = self.item.jobs().iter().filter(|job| job.parked.is_none());
        let job = self.random.choice(jobs.cloned().collect::<Vec<_>>());
        let item = self.item.clone();
        match (job, item.task(self.now, Woken::Yes)) {
            _ if !item.family.outbox.is_empty() && self.one_in(2) => self.deliver(),
            _ if let Some(child) = item.family.children.last().filter(|_| self.one_in(3)) => {
                let (end, policy_commit) = (End::Closed, object(&mut self.random));
                let ended = ChildEnd { id: child.id, end, outcome: None, policy_commit };
                assert_eq!(self.apply(Event::Notified(Notification::ChildEnded(ended))), !child.has_ended);
            }
            _ if self.one_in(200) => self.command(Command::Cancel),
            _ if self.one_in(200) => drop(self.apply(Event::ClosedOnForge)),
            _ if self.one_in(30) => self.stale_result(),
            _ if item.kind.pushes() && self.one_in(25) => self.comment(),
            (Some(job), _) if !self.one_in(10) => {
                let event = self.job_event(&job);
                assert!(self.apply(Event::Job { number: job.number, event }));
            }
            (_, Some(Task::Phase(task))) if self.item.reason().is_empty() || self.random.bool() => {
                let (epoch, result) = (self.item.epoch, self.task_result(task));
                self.apply(Event::Task { epoch, result });
            }
            _ if self.one_in(10) => {
                self.now = self.now + self.item.policy.plan.retention.0;
                self.apply(Event::Abandoned);
            }
            _ => {
                let resume = Command::Resume { guidance: "Go on.".into() };
                let command = pick(
                    &mut self.random,
                    [Command::Approve { tree: String::new() }, Command::Retry, resume],
                );
                self.command(command);
            }
        }
    }

    fn comment(&mut self) {
        let intents =
            [Intent::Approve, Intent::Retry, Intent::Land, Intent::Guide, Intent::Review, Intent::Chat];
        let remark = Remark { text: "Not so.".into(), ..Remark::default() };
        let said = Said { remark, intent: pick(&mut self.random, intents), is_current: self.random.bool() };
        let heard = Ok(Heard { new: vec![said], ..Heard::default() });
        self.apply(Event::Listened { revision: 0, heard });
    }

    fn deliver(&mut self) {
        let first_child = self.item.family.outbox[0].child();
        self.reached.extend(first_child.map(|_| "a landing on green"));
        let refused = first_child.filter(|_| self.one_in(3)).map(|id| (id, "busy".into()));
        let delivery = match self.one_in(4) {
            true => OutboxProgress { postponed: Some(Postponement::default()), ..OutboxProgress::default() },
            false => OutboxProgress { done: 1, refused, postponed: None },
        };
        self.apply(Event::Delivered(delivery));
    }

    /// A task of an earlier phase ends late, on a coordinator that had lost touch.
    fn stale_result(&mut self) {
        let (before, Some(epoch)) = (self.item.clone(), self.item.epoch.checked_sub(1)) else { return };
        let results = [TaskResult::Admitted, TaskResult::BaseDropped, TaskResult::Failed("late".into())];
        let result = pick(&mut self.random, results);
        self.apply(Event::Task { epoch, result });
        assert!(!self.apply(Event::Pushing { epoch, push: Push::Begun }), "seed {}", self.seed);
        assert_eq!(self.item, before);
        self.reached.insert("a stale epoch");
    }

    fn job_event(&mut self, job: &Job) -> JobEvent {
        let unstored = JobEvent::Unstored { reason: "full".into(), patience: Duration::from_secs(600) };
        let mishaps = [
            JobEnd::Exited(1),
            JobEnd::OutOfTime,
            JobEnd::OutOfAllowance,
            JobEnd::Idle,
            refusal(PauseReason::RateLimit),
            refusal(PauseReason::Outage),
            JobEnd::Unavailable("down".into()),
            JobEnd::WorkerFault("gone".into()),
        ];
        let end = match job.grant {
            None => {
                return JobEvent::Granted(Granted { worker: "w".into(), seal: "seal".into(), remarks: 0 });
            }
            _ if self.one_in(20) => {
                return pick(&mut self.random, [unstored, JobEvent::Deferred("slow".into())]);
            }
            _ if self.one_in(8) => pick(&mut self.random, mishaps),
            _ => JobEnd::Exited(0),
        };
        let failures = [CheckStatus::Fail, CheckStatus::Fail, CheckStatus::CouldNotRun];
        let status = if self.one_in(5) { pick(&mut self.random, failures) } else { CheckStatus::Pass };
        let reading = match (job.role, &end) {
            (JobRole::Check { .. }, JobEnd::Exited(_)) => {
                Some(CheckReading::Judged { status, findings: String::new(), digest: String::new() })
            }
            (JobRole::BaseCheck { .. }, JobEnd::Exited(_)) => {
                Some(CheckReading::AtBase { findings: None, could_run: self.random.bool() })
            }
            _ => None,
        };
        self.reached
            .extend(matches!(job.role, JobRole::FixTests { .. }).then_some("a graded shadow attempt"));
        let change = change(object(&mut self.random)).filter(|_| job.role == JobRole::Turn);
        let outcome = pick(&mut self.random, ["question", "blocked", "partial"]).into();
        let result_file = self.one_in(10).then(|| ResultFile { outcome, ..ResultFile::default() });
        JobEvent::Reported(Box::new(Report { reading, change, end, result_file, ..Report::default() }))
    }

    fn task_result(&mut self, task: PhaseTask) -> TaskResult {
        let (lineage, fresh) = (self.item.lineage.clone(), object(&mut self.random));
        let (down, broken) =
            (TaskResult::Postponed(Postponement::default()), TaskResult::Failed("broken".into()));
        match task {
            PhaseTask::Publish(_) => {
                self.publish().unwrap_or_else(|| pick(&mut self.random, [down.clone(), down, broken]))
            }
            _ if self.one_in(10) => down,
            _ if self.one_in(50) => broken,
            PhaseTask::Admit => {
                pick(&mut self.random, [TaskResult::Admitted, TaskResult::Blocked("room".into())])
            }
            PhaseTask::Resolve if self.one_in(10) => TaskResult::Withdrawn("no such lane".into()),
            PhaseTask::Resolve => {
                let mut found = resolution(plan(&mut self.random, self.may_close), fresh, fresh);
                let obstacles = [Obstacle::Disabled, Obstacle::Ineligible, Obstacle::Misconfigured];
                found.obstacle = self.one_in(4).then(|| pick(&mut self.random, obstacles)("no".into()));
                found.lineage.branch = lineage.branch;
                self.reached.extend(found.obstacle.is_some().then_some("a policy that stops a resume"));
                TaskResult::Resolved(Box::new(found))
            }
            PhaseTask::Audit => {
                let numbers = self.item.jobs().iter().map(|job| job.number);
                let (missing, ready) = numbers.partition(|_| self.random.u8(..4) == 0);
                let daily = DailyBudget {
                    tokens: Some(self.random.u64(..3)),
                    cost_micros: None,
                    spent: Usage::default(),
                };
                let (share, daily) = (self.random.bool().then_some(1), self.random.bool().then_some(daily));
                TaskResult::Audited(Audit { missing, ready, share, daily })
            }
            PhaseTask::Gate => TaskResult::Gated(Gated {
                verdict: if self.one_in(6) { refused() } else { gate::Verdict::default() },
                with_base_config: lineage.tree,
                with_base_tests: pick(&mut self.random, [lineage.tree, fresh]),
                unchanged: false,
                unsettled: Vec::new(),
                dependencies: false,
            }),
            PhaseTask::Merge(_) => {
                let conflicts = Vec::from_iter(
                    self.random.bool().then(|| Conflict { path: "file".into(), is_marked: true }),
                );
                TaskResult::Merged { lineage: Lineage { tree: fresh, ..lineage }, conflicts }
            }
            PhaseTask::Observe => self.observe(fresh),
            PhaseTask::BuildBatch(train) => {
                let pulls = train.queue.iter().map(|queued| queued.pull);
                let (dropped, kept): (Vec<_>, Vec<_>) = pulls.partition(|_| self.random.u8(..8) == 0);
                let trees = (0..=kept.len()).map(|_| object(&mut self.random)).collect();
                let dropped = dropped.into_iter().map(|pull| (pull, "it conflicts".into())).collect();
                TaskResult::BatchBuilt(Batch { trees, dropped, ..Batch::on(lineage) })
            }
            PhaseTask::Land(train) => self.land(train),
        }
    }

    fn observe(&mut self, foreign: ObjectId) -> TaskResult {
        let head = if self.one_in(5) { foreign } else { self.item.lineage.parent };
        self.reached.extend((head == foreign).then_some("a foreign head"));
        let verdicts =
            [CiVerdict::Green, CiVerdict::Failed(Vec::new()), CiVerdict::Waiting(Waiting::NoChecks)];
        TaskResult::Observed(Box::new(Observation {
            state: if self.one_in(8) { PullState::Merged } else { PullState::Open },
            head,
            draft: self.one_in(3),
            default_commit: Some(foreign),
            ci: pick(&mut self.random, verdicts),
            ci_output: String::new(),
            has_objection: self.one_in(5),
            heard: Heard::default(),
            conflicts: self.one_in(5),
            base_dropped: self.one_in(20),
            poll_every: Duration::from_secs(30),
        }))
    }

    fn land(&mut self, train: &Train) -> TaskResult {
        TaskResult::MergeTried(match train.first_passes() {
            false => MergeResult::FailsChecks,
            _ if self.one_in(6) => MergeResult::BaseMoved,
            _ => {
                assert!(!self.landed.contains(&train.queue[0].pull), "seed {}", self.seed);
                self.landed.push(train.queue[0].pull);
                self.reached.insert("a landing");
                MergeResult::Landed { commit: train.queue[0].head, as_predicted: !self.one_in(6) }
            }
        })
    }

    /// Takes the publishing task's steps, any of which may be its last. `None` is such a failure.
    fn publish(&mut self) -> Option<TaskResult> {
        let Item { epoch, lineage, phase: Phase::Publishing(Publication { time, push, .. }), .. } =
            self.item.clone()
        else {
            panic!()
        };
        let commit = (lineage.tree, lineage.parent, time);
        let was_pushed =
            push.is_some() && self.pushes.get(&lineage.branch).is_some_and(|it| it.contains(&commit));
        if self.one_in(10) {
            return Some(TaskResult::Retargeted("trunk".into()));
        }
        if !was_pushed {
            if self.one_in(4) {
                self.reached.insert("a policy that changes before the push");
                let verdict = if self.random.bool() { refused() } else { gate::Verdict::default() };
                let rules = TaskResult::RulesChanged { rules: Default::default(), verdict };
                return Some(pick(
                    &mut self.random,
                    [rules, TaskResult::Withdrawn("disabled".into()), TaskResult::BaseDropped],
                ));
            }
            if self.one_in(20) {
                self.command(Command::Cancel);
            }
            (self.apply(Event::Pushing { epoch, push: Push::Begun }) && !self.one_in(5)).then_some(())?;
            assert!(!self.item.is_finished(), "seed {}", self.seed);
            let is_taken = !lineage.branch_exists && self.pushes.contains_key(&lineage.branch);
            if is_taken || self.one_in(6) {
                return Some(TaskResult::BranchMoved(Some(object(&mut self.random))));
            } else if self.one_in(10) {
                return Some(TaskResult::PushRejected("no".into()));
            }
            let earlier = self.pushes.entry(lineage.branch).or_default();
            assert!(earlier.iter().all(|it| it.0 != lineage.tree), "seed {}: one tree, twice", self.seed);
            earlier.push(commit);
            assert_eq!(self.pushes.len(), 1, "seed {}: a second branch", self.seed);
        }
        self.reached.insert(if was_pushed { "a second attempt after a push" } else { "a push" });
        (!self.one_in(4) && self.apply(Event::Pushing { epoch, push: Push::Done }) && !self.one_in(4))
            .then_some(())?;
        let pull = Some(PullRef { number: PullNumber(2), url: String::new() });
        Some(TaskResult::Published(Proposal { commit: object(&mut self.random), pull }))
    }
}

fn assert_fit_to_publish(item: &Item) {
    let results = item.results.as_ref().expect("it was gated");
    assert!(matches!(item.kind, ItemKind::Proposal(_)));
    assert_eq!(
        (results.tree, results.verdict.as_ref().unwrap().decision),
        (item.lineage.tree, Decision::Pass)
    );
    let passed = |check, tree| {
        results.checks.iter().any(|run| (run.check, run.tree, run.status) == (check, tree, CheckStatus::Pass))
    };
    for check in 0..item.policy.plan.checks.len() {
        assert!(passed(check, results.tree));
        assert!(
            passed(check, results.with_base_tests) || results.approved.contains(&Approvable::ChangedTests)
        );
    }
    let passes = results.reviews.iter().filter(|review| review.assessment.passes()).count();
    assert!(
        passes == item.policy.plan.review.reviewers.len()
            || results.approved.contains(&Approvable::FailedReview)
    );
    assert!(!item.kind.is_from_outsider() || results.approved.contains(&Approvable::OutsiderTicket));
}

#[test]
fn no_order_of_events_ends_work_publishes_twice_or_unchecked_strands_an_item_or_leaks_a_job() {
    let mut lives_that_reached = BTreeMap::<_, u32>::new();
    for seed in 0..1200 {
        let mut life = Life::new(seed);
        let first = life.item.clone();
        for _ in 0..200 {
            life.take_a_step();
        }
        let events = life.history.iter().map(|event| serde_json::from_str(event).unwrap()).collect();
        assert_eq!(
            replay(first, events).unwrap().without_timers(),
            life.item.without_timers(),
            "seed {seed}"
        );
        life.reached.iter().for_each(|what| *lives_that_reached.entry(*what).or_default() += 1);
    }
    assert_eq!(lives_that_reached.len(), 9, "{lives_that_reached:?}");
    assert!(
        lives_that_reached.iter().all(|(what, lives)| *lives >= 30 || *what == "a landing on green"),
        "{lives_that_reached:?}"
    );
}
