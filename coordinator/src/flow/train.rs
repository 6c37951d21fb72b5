//! The merge train: an item that checks approved heads together, bisects a failure, and lands the rest.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::step::Step;
use super::*;
use crate::gate::Globs;
use crate::ids::{ItemId, ObjectId};

/// One approved head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Car {
    pub item: ItemId,
    pub pull: u64,
    pub head: ObjectId,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Train {
    /// Those that have yet to land, in order.
    pub cars: VecDeque<Car>,
    /// The default branch's tree now, and as each car would leave it.
    pub trees: VecDeque<ObjectId>,
    /// How many cars the checks passed with, and the fewest that they failed with.
    pub passes_with: Option<usize>,
    pub fails_with: Option<usize>,
    /// What they said then.
    pub findings: String,
    pub landed: Vec<u64>,
    dropped: Vec<String>,
    /// How often the default branch has moved under the train.
    moves: u32,
}

/// What became of the first car.
#[derive(Clone, Debug)]
pub enum Arrival {
    /// `as_predicted` says whether the default branch now has the tree that was checked.
    Landed {
        commit: String,
        as_predicted: bool,
    },
    BaseMoved,
    Dropped(String),
}

#[derive(Clone, Debug)]
pub struct Coupled {
    pub lineage: Lineage,
    pub trees: Vec<ObjectId>,
    /// By pull request.
    pub dropped: Vec<(u64, String)>,
    pub already_landed: Vec<u64>,
}

const MAX_MOVES: u32 = 10;

impl Train {
    /// How many cars to check next, until the first that fails is known.
    fn next_probe(&self) -> Option<usize> {
        match (self.passes_with, self.fails_with) {
            (None, None) => Some(self.cars.len()),
            (None, Some(failing)) => failing.checked_sub(1).map(|_| failing / 2),
            (Some(passing), Some(failing)) if failing - passing > 1 => Some((passing + failing) / 2),
            (Some(_), _) => None,
        }
    }
}

impl Item {
    /// Whether it changes a file that its lane has not classed as code, tests or docs.
    pub fn is_infrastructure(&self) -> bool {
        let landing = &self.basis.plan.landing;
        let classed = Globs::new(&[&landing.code[..], &landing.tests, &landing.docs].concat());
        let is_ours =
            matches!(&self.phase, Phase::Following(following) if following.head == self.lineage.parent);
        !is_ours
            || self.ledger.shares_branch
            || self
                .judged
                .iter()
                .flat_map(|judged| &judged.verdict.paths)
                .any(|it| !classed.matches(it.path.as_bytes()))
    }

    /// Its green head, if it has one.
    pub fn car(&self) -> Option<Car> {
        let Phase::Following(Following { green: true, closing: false, head, .. }) = self.phase else {
            return None;
        };
        Some(Car { item: self.id, pull: self.pull()?.number, head })
    }
}

/// The oldest proposals that can share a run of the checks, and why each of the others must wait.
pub fn plan_batch(green: &[Item]) -> (Vec<&Item>, Vec<String>) {
    let (mut batch, mut left_out) = (Vec::<&Item>::new(), Vec::new());
    for item in green {
        let why = match batch.first() {
            Some(first) if first.is_infrastructure() => "an infrastructure change lands first, alone",
            Some(_) if item.is_infrastructure() => "it changes infrastructure, and lands alone",
            Some(first)
                if (&first.request.lane, &first.basis.plan.checks)
                    != (&item.request.lane, &item.basis.plan.checks) =>
            {
                "it has other checks"
            }
            _ => {
                batch.push(item);
                continue;
            }
        };
        left_out.extend(item.pull().map(|pull| format!("#{}: {why}", pull.number)));
    }
    (batch, left_out)
}

impl Step {
    fn train(&mut self) -> &mut Train {
        self.item.train.get_or_insert_default()
    }

    pub(super) fn depart(&mut self, cars: &[Car]) {
        let by = self.item.request.submitted_by.clone();
        self.log("approved", format!("{by} approved these heads"), json!({ "by": by, "cars": cars }));
        self.train().cars = cars.iter().cloned().collect();
        self.couple();
    }

    fn couple(&mut self) {
        let Train { cars, landed, dropped, .. } = self.train().clone();
        if !cars.is_empty() {
            return self.enter(Phase::Coupling);
        }
        let count = format!("{} of {} landed", landed.len(), landed.len() + dropped.len());
        let end = if landed.is_empty() { End::Closed } else { End::Merged };
        self.end(end, [count, prompt::bullets(&dropped)].join("\n").trim_end().into());
    }

    fn drop_car(&mut self, pull: u64, why: &str) {
        self.log("dropped", format!("#{pull} does not land: {why}"), json!({ "pull_request": pull }));
        self.train().cars.retain(|car| car.pull != pull);
        self.train().dropped.push(format!("#{pull}: {why}"));
    }

    fn count_landed(&mut self, pull: u64, commit: Option<String>) {
        self.log("landed", format!("#{pull} landed"), json!({ "pull_request": pull, "commit": commit }));
        self.train().cars.retain(|car| car.pull != pull);
        self.train().landed.push(pull);
    }

    pub(super) fn coupled(&mut self, coupled: Coupled) {
        coupled.already_landed.iter().for_each(|pull| self.count_landed(*pull, None));
        coupled.dropped.iter().for_each(|(pull, why)| self.drop_car(*pull, why));
        self.item.lineage = coupled.lineage;
        let train = self.train();
        (train.trees, train.passes_with, train.fails_with) = (coupled.trees.into(), None, None);
        if train.cars.is_empty() { self.couple() } else { self.probe() }
    }

    fn probe(&mut self) {
        let train = self.train();
        match train.next_probe().and_then(|cars| train.trees.get(cars).copied()) {
            Some(tree) => {
                self.item.lineage.tree = tree;
                self.item.run = Run {
                    dependencies: self.item.basis.plan.environment.allow_dependency_changes
                        && tree != self.item.lineage.origin,
                    ..Run::default()
                };
                self.item.judged = Some(Judged::unchecked(tree));
                self.run_checks();
            }
            None if train.passes_with.is_some() => self.enter(Phase::Landing),
            None => self
                .end(End::Closed, "the default branch fails the checks without any of these changes".into()),
        }
    }

    /// `findings` are those of a failure.
    pub(super) fn probed(&mut self, findings: Option<String>) {
        let train = self.train();
        let cars = train.next_probe();
        let verdict = if findings.is_some() { "fail" } else { "pass" };
        match findings {
            Some(findings) => (train.fails_with, train.findings) = (cars, findings),
            None => train.passes_with = cars,
        }
        self.log(
            "probe",
            format!("the checks {verdict} with the first {}", cars.unwrap_or(0)),
            json!({ "cars": cars }),
        );
        self.probe();
    }

    pub(super) fn arrived(&mut self, arrival: Arrival) {
        let Some(pull) = self.train().cars.front().map(|car| car.pull) else { return self.couple() };
        let base_moved = match arrival {
            Arrival::Dropped(why) => {
                self.drop_car(pull, &why);
                return self.couple();
            }
            Arrival::BaseMoved => true,
            Arrival::Landed { commit, as_predicted } => {
                self.count_landed(pull, Some(commit));
                !as_predicted
            }
        };
        let train = self.train();
        train.moves += u32::from(base_moved);
        if train.moves > MAX_MOVES {
            self.end(End::Closed, "the default branch keeps moving; plan the rest again".into());
        } else if train.cars.is_empty() {
            self.couple();
        } else if base_moved {
            self.log("base_moved", "the default branch has moved, so the rest is checked again", json!({}));
            self.couple();
        } else {
            train.trees.pop_front();
            for count in [&mut train.passes_with, &mut train.fails_with].into_iter().flatten() {
                *count = count.saturating_sub(1);
            }
            self.enter(Phase::Landing);
        }
    }

    /// A proposal that the train turned away takes in the default branch, and is judged afresh.
    pub(super) fn bounced(&mut self, head: ObjectId, findings: Option<String>) -> Result<(), Rejected> {
        if !matches!(&self.item.phase, Phase::Following(following) if following.head == head) {
            return Err(Rejected::NotNow("the proposal has moved on".into()));
        }
        match findings {
            Some(_) if !self.takes_feedback() => {
                self.wait(Ask::Help, "the change fails the checks together with what has landed".into())
            }
            _ => {
                self.merge(true, "the merge train sent it back".into());
                self.item.run.feedback =
                    findings.map(|findings| prompt::fails_together(&findings)).unwrap_or_default();
            }
        }
        Ok(())
    }
}
