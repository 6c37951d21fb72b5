//! Whether a pull request lands: which ones share a train, which land on green, and the last look before a merge.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::*;
use crate::ci::CiVerdict;
use crate::compact::compact;
use crate::gate::Globs;
use crate::ids::{DAY, ObjectId};
use crate::pull::{Pull, PullNumber, PullState};

/// Stands in for the approver's name.
pub const ON_GREEN: &str = "landing.on_green";

/// One approved head.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuedPull {
    pub item: ItemId,
    pub pull: PullNumber,
    pub head: ObjectId,
}

compact! {
    /// The trains that a proposal has started for its present head, under `landing.on_green` or for `/gantry land`.
    pub struct AutoLanding {
        /// When each ended.
        pub ended: Vec<Time>,
        pub last: LastTrain,
        /// The latest. A train of an earlier head may end later, and says nothing of this head.
        pub train: Option<ItemId>,
        /// A person asked for the latest in a comment, and is told if it lands nothing.
        pub is_asked_for: bool,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LastTrain {
    #[default]
    None,

    /// It could not start, for this reason.
    Refused(String),
    /// It landed nothing on this commit of the default branch.
    Failed(ObjectId),
    /// It landed the head, or a person cancelled it.
    Final,
}

impl From<ChildEnd> for LastTrain {
    fn from(ended: ChildEnd) -> Self {
        let is_final = ended.end == End::Merged || ended.outcome == Some(Outcome::Aborted);
        if is_final { Self::Final } else { Self::Failed(ended.policy_commit) }
    }
}

/// How things stand just before a train merges its first pull request.
pub struct BeforeMerge<'a> {
    pub pull: &'a Pull,
    pub has_objection: bool,
    /// The head that the pull request's own item has found green.
    pub green_head: Option<QueuedPull>,
    pub default_branch: &'a str,
    pub default_tree: ObjectId,
    /// The default branch no longer has the commit that the train was built on.
    pub is_rewritten: bool,
}

impl QueuedPull {
    /// Why the approval no longer stands.
    pub fn voided_by(&self, pull: &Pull, default_branch: &str) -> Option<&'static str> {
        if pull.state == PullState::Closed {
            Some("it was closed")
        } else if pull.head != self.head {
            Some("its head has moved since it was approved")
        } else {
            (pull.base_ref != default_branch).then_some("it no longer targets the default branch")
        }
    }
}

impl Train {
    /// What happens in place of merging the first pull request. `None` merges it.
    pub fn obstacle_to_merge(&self, first: &QueuedPull, now: &BeforeMerge) -> Option<MergeResult> {
        let is_withdrawn = self.on_green && now.pull.draft;
        if let Some(why) = first.voided_by(now.pull, now.default_branch) {
            Some(MergeResult::Dropped(why.into()))
        } else if now.has_objection || is_withdrawn || now.green_head.as_ref() != Some(first) {
            Some(MergeResult::Dropped("it is no longer green and ready".into()))
        } else {
            (now.is_rewritten || self.trees.front() != Some(&now.default_tree))
                .then_some(MergeResult::BaseMoved)
        }
    }
}

impl Item {
    /// Whether it changes a file that its lane has not classed as code, tests or docs.
    fn is_infrastructure(&self) -> bool {
        let landing = &self.policy.plan.landing;
        let classed = Globs::new(&[&landing.code[..], &landing.tests, &landing.docs].concat());
        !self.has_only_gated_commits() || self.changed_paths().any(|path| !classed.matches(path.as_bytes()))
    }

    fn has_only_gated_commits(&self) -> bool {
        matches!(&self.phase, Phase::Following(following) if following.head == self.lineage.parent)
            && !self.ledger.shares_branch
    }

    pub fn green_head(&self) -> Option<QueuedPull> {
        let Phase::Following(Following { green: true, closing: false, head, .. }) = self.phase else {
            return None;
        };
        Some(QueuedPull { item: self.id, pull: self.pull()?.number, head })
    }

    /// Whether to start a train now. One that failed is followed by another once the default branch has moved,
    /// which may have mended it.
    pub(super) fn lands_on_green(&self, seen: &Observation, now: Time) -> bool {
        let (Phase::Following(following), plan) = (&self.phase, &self.policy.plan) else { return false };
        let may_try = match following.landing.last {
            LastTrain::None | LastTrain::Refused(_) => true,
            LastTrain::Failed(on) => seen.default_commit != Some(on),
            LastTrain::Final => false,
        };
        let is_marked_ready = following.was_draft && !seen.draft;
        let is_green = seen.ci == CiVerdict::Green && !seen.has_objection;
        plan.landing.on_green
            && is_marked_ready
            && is_green
            && may_try
            && following.landing.ended.iter().filter(|at| now.since(**at) < DAY).count()
                < plan.attempts as usize
            && self.family.children.iter().all(|train| train.has_ended)
            && self.has_only_gated_commits()
            && self.holds().is_empty()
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
                if first.request.lane != item.request.lane
                    || first.policy.plan.checks != item.policy.plan.checks =>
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
    pub(super) fn land_if_ready(&mut self, seen: &Observation) {
        let Some(head) = self.item.green_head().filter(|_| self.item.lands_on_green(seen, self.now)) else {
            return;
        };
        self.start_own_train(
            Train { on_green: true, ..Train::new(vec![head], self.item.kind.labels()) },
            ON_GREEN,
        );
    }

    pub(super) fn land_from_forge(&mut self, by: &str, is_current: bool) -> Result<&'static str, Rejected> {
        let refuse = |why: &str| Err(Rejected::NotNow(why.into()));
        match self.item.green_head() {
            None => refuse("there is no green pull request to land"),
            Some(_) if !is_current => {
                refuse("the pull request's head is newer than your comment; read it, and ask again")
            }
            Some(_) if self.item.family.children.iter().any(|train| !train.has_ended) => {
                refuse("it is being landed already")
            }
            Some(head) => {
                self.start_own_train(Train::new(vec![head], self.item.kind.labels()), by);
                Ok("landing it, once it passes the checks together with the default branch.")
            }
        }
    }

    fn start_own_train(&mut self, train: Train, by: &str) {
        let is_asked_for = !train.on_green;
        let train = self.create_child(ItemKind::Train(train), by.into());
        if let Phase::Following(following) = &mut self.item.phase {
            (following.landing.train, following.landing.is_asked_for) = (Some(train), is_asked_for);
        }
    }

    pub(super) fn own_train_settled(&mut self, news: ChildNews) {
        let Phase::Following(Following { landing, .. }) = &mut self.item.phase else { return };
        match news {
            ChildNews::Refused { reason, .. } if landing.is_asked_for => self.say_not_landed(&reason),
            ChildNews::Ended(ended) if landing.is_asked_for && landing.train == Some(ended.id) => {
                // A person's cancel is final for landing on green too.
                landing.last = ended.into();
                if ended.end != End::Merged {
                    self.say_not_landed(&format!("`gantry items show {}` says why", ended.id));
                }
            }
            ChildNews::Ended(ended) => {
                if landing.train == Some(ended.id) {
                    landing.ended.push(self.now);
                    landing.last = ended.into();
                }
                self.item.task_at = Some(self.now);
            }
            // The item looks again when the train that is in the way moves the default branch.
            ChildNews::Refused { reason, .. } => {
                let refused = LastTrain::Refused(reason.clone());
                if std::mem::replace(&mut landing.last, refused.clone()) != refused {
                    self.log("postponed", format!("will land later: {reason}"), json!({ "reason": reason }));
                }
            }
        }
    }

    fn say_not_landed(&mut self, why: &str) {
        let key = format!("{}-land-{}", self.item.id, self.now.0);
        self.say(key, format!("**Gantry:** it did not land: {}.", crate::text::inert::markdown(why)));
    }

    /// A proposal that a train turned away takes in the default branch, and is judged afresh.
    pub(super) fn sent_back_by_train(
        &mut self,
        head: ObjectId,
        findings: Option<String>,
    ) -> Result<(), Rejected> {
        if !matches!(&self.item.phase, Phase::Following(following) if following.head == head) {
            return Err(Rejected::NotNow("the proposal has moved on".into()));
        }
        if findings.is_some() && !self.takes_feedback() {
            self.stop(Ask::Help, "the change fails the checks together with what has landed".into());
        } else {
            self.merge(MergeFrom::BranchAndTarget, "the merge train sent it back".into());
            self.item.run.feedback =
                findings.map(|findings| prompt::fails_together(&findings)).unwrap_or_default();
        }
        Ok(())
    }
}
