//! Plans merge trains, and does their work on git and the forge.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::resolve::untouched;
use super::submit::{self, Identity};
use super::{Engine, Error, Repository, Result};
use crate::flow::{
    self, Arrival, Car, Coupled, Event, Item, Obstacle, Outcome, Purpose, Request, Slot, TaskResult, Ticket,
    ticket_key,
};
use crate::forge;
use crate::ids::{self, ItemId, ObjectId};
use crate::pull::{Pull, PullNumber, PullState};
use crate::repo::Objects;
use crate::store::Guard;

/// Stands in for the approver's name.
const ON_GREEN: &str = "landing.on_green";

const PLAN_KEPT: Duration = Duration::from_secs(86_400);

/// How often a forge may say "not now" to a merge, as it does for a moment after each one.
const MAX_MERGE_TRIES: u32 = 8;

/// What an approval is of.
#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub repository: String,
    cars: Vec<Car>,
}

pub struct LandingPlan {
    pub id: Option<String>,
    pub batch: Vec<Item>,
    pub left_out: Vec<String>,
}

impl Engine {
    pub async fn plan_landing(&self, name: &str, only: &[u64]) -> Result<LandingPlan> {
        let repository = self.repository(name).await?;
        repository.require_forge()?;
        let mut open = self
            .store
            .load_many(&self.store.holders(&Slot::RepositoryProposals(repository.name.clone())).await?)
            .await?;
        open.retain(|item| item.pull().is_some_and(|pull| only.is_empty() || only.contains(&pull.number)));
        open.sort_by_key(|item| item.pull().map(|pull| pull.number));
        let (green, others): (Vec<_>, Vec<_>) = open.into_iter().partition(|item| item.car().is_some());
        let (batch, mut left_out) = flow::plan_batch(&green);
        left_out.extend(
            others.iter().filter_map(|item| Some(format!("#{}: it is not green", item.pull()?.number))),
        );
        let cars: Vec<_> = batch.iter().filter_map(|item| item.car()).collect();
        let id = (!cars.is_empty()).then(|| ids::token()[..12].to_owned());
        if let Some(id) = &id {
            self.store
                .keep(
                    &format!("landing:{id}"),
                    &Batch { repository: repository.name.clone(), cars },
                    PLAN_KEPT,
                )
                .await?;
        }
        Ok(LandingPlan { id, batch: batch.into_iter().cloned().collect(), left_out })
    }

    pub async fn batch(&self, plan: &str) -> Result<Batch> {
        let batch = self.store.kept(&format!("landing:{plan}")).await?;
        batch.ok_or_else(|| {
            Error::NotFound(
                "there is no such plan, or it is more than a day old; run `gantry land plan`".into(),
            )
        })
    }

    /// Starts the train. One approval starts one train, and a repository has one at a time.
    pub async fn land(self: &Arc<Self>, approval: &str, batch: Batch, by: String) -> Result<Arc<Item>> {
        let key = ids::digest(format!("landing {approval}"));
        if let Some(train) = self.store.item_with_key(&key).await? {
            return self.item(train).await;
        }
        let (repository, track) =
            (self.repository(&batch.repository).await?, ticket_key(&batch.repository, "train"));
        let busy = |train: &Item| {
            Error::Refused(format!("the train {} is still under way; wait for it, or cancel it", train.id))
        };
        let (after, latest) = self.latest_item(&track).await?;
        if let Some(train) = latest.filter(|train| !train.is_finished()) {
            return Err(busy(&train));
        }
        let first = self.item(batch.cars.first().context("the plan is empty")?.item).await?;
        let title = format!(
            "Land {}",
            batch.cars.iter().map(|car| format!("#{}", car.pull)).collect::<Vec<_>>().join(", ")
        );
        let ticket = Ticket { title, labels: first.request.ticket.labels.clone(), ..Ticket::default() };
        let request = Request {
            inline_lanes: first.request.inline_lanes.clone(),
            purpose: Purpose::Land(batch.cars),
            fingerprint: key.clone(),
            ..submit::request(&repository, &first.request.lane, ticket, by)
        };
        let default = repository.default_branch().await?;
        let (basis, obstacle) = self.basis(&repository, default.commit, &request).await?;
        if let Some(Obstacle::Ineligible(why) | Obstacle::Disabled(why) | Obstacle::Misconfigured(why)) =
            obstacle
        {
            return Err(Error::Refused(why));
        }
        let resolution = flow::Resolution {
            basis,
            lineage: untouched(&repository, &default, default.name.clone()).await?,
            obstacle: None,
        };
        let identity = Identity { key: Some(key.clone()), ticket: Some(track), after };
        let train = self.create(ItemId::new(self.store.now()), request, resolution, identity).await?;
        if train.request.fingerprint == key { Ok(train) } else { Err(busy(&train)) }
    }

    /// For a lane that lands on green, once a person has marked the pull request ready.
    pub(super) async fn land_if_ready(
        self: &Arc<Self>,
        item: &Item,
        pull: &Pull,
        head: ObjectId,
    ) -> Result<()> {
        let plan = &item.basis.plan;
        let marked_ready = !pull.draft
            && matches!(&item.phase, flow::Phase::Following(it) if it.was_draft && it.head == head);
        if plan.landing.on_green
            && self.focus.has(item.id)
            && marked_ready
            && head == item.lineage.parent
            && !item.ledger.shares_branch
            && item.holds().is_empty()
        {
            let car = Car { item: item.id, pull: pull.number.0, head };
            // The item looks again when the train that is in the way moves the default branch.
            if let Err(error @ Error::Unavailable(_)) = self.land_alone(item, car).await {
                return Err(error);
            }
        }
        Ok(())
    }

    /// A train that failed is followed by another once the default branch has moved, which may have mended it.
    /// One that a person cancelled is not.
    async fn land_alone(self: &Arc<Self>, item: &Item, car: Car) -> Result<()> {
        let (plan, stopped) = (&item.basis.plan, format!("stopped:{}:{}", item.id, car.head));
        if self.store.kept::<()>(&stopped).await?.is_some() {
            return Ok(());
        }
        let (repository, mut approval) =
            (self.repository(&item.request.repository).await?, car.head.to_string());
        for _ in 0..plan.attempts {
            let batch = Batch { repository: repository.name.clone(), cars: vec![car.clone()] };
            let train = self.land(&approval, batch, ON_GREEN.into()).await?;
            if train.outcome == Some(Outcome::Aborted) {
                // An approval is remembered for only a day.
                return Ok(self.store.keep(&stopped, &(), plan.retention.0).await?);
            }
            let has_failed =
                train.is_finished() && train.train.as_ref().is_none_or(|train| train.landed.is_empty());
            if !has_failed || train.basis.policy == repository.default_branch().await?.commit {
                break;
            }
            approval = format!("{} after {}", car.head, train.id);
        }
        Ok(())
    }

    /// Works out the tree that each car would leave on the default branch as it is now.
    pub(super) async fn couple(self: &Arc<Self>, item: &Item) -> Result<TaskResult> {
        let repository = self.repository_for(&item.request).await?;
        let (forge, default) = (repository.require_forge()?, repository.default_branch().await?);
        let lineage = untouched(&repository, &default, default.name.clone()).await?;
        let mut coupled =
            Coupled { trees: vec![lineage.origin], lineage, dropped: Vec::new(), already_landed: Vec::new() };
        for car in item.train.iter().flat_map(|train| &train.cars) {
            let pull = forge.code.pull(PullNumber(car.pull)).await?;
            if pull.state == PullState::Merged {
                coupled.already_landed.push(car.pull);
                continue;
            }
            if let Some(why) = voided(car, &pull, &default.name) {
                coupled.dropped.push((car.pull, why.into()));
                continue;
            }
            let member = self.item(car.item).await?;
            repository.require(car.head, member.lineage.fork.as_deref(), &member.lineage.branch).await?;
            if repository.brings_back(car.head, member.published_base(), default.commit).await? {
                self.bounce(car, None).await?;
                coupled
                    .dropped
                    .push((car.pull, "it holds commits that the default branch has dropped".into()));
                continue;
            }
            let (head, onto, reviewed) =
                (car.head, coupled.lineage.tree, !item.basis.plan.review.reviewers.is_empty());
            match repository
                .mirror
                .with(move |objects| stack(objects, head, default.commit, onto, reviewed))
                .await?
            {
                Ok(tree) => {
                    coupled.trees.push(tree);
                    coupled.lineage.tree = tree;
                }
                Err(why) => {
                    // Against cars that are only ahead of it, it learns of this once they have landed.
                    if coupled.trees.len() == 1 {
                        self.bounce(car, None).await?;
                    }
                    coupled.dropped.push((car.pull, why.into()));
                }
            }
        }
        coupled.lineage.pack =
            Some(self.store_pack(&repository, item.id, coupled.trees.clone(), default.commit).await?);
        Ok(TaskResult::Coupled(coupled))
    }

    /// Lands the first car if the checks passed with it, and sends it back if it is the one that broke them.
    pub(super) async fn land_next(self: &Arc<Self>, item: &Item) -> Result<TaskResult> {
        let train = item.train.as_ref().context("the item is no train")?;
        let (car, [before, after]) = (
            train.cars.front().context("the train is empty")?,
            [0, 1].map(|at| train.trees.get(at).copied()),
        );
        if train.passes_with == Some(0) {
            self.bounce(car, Some(train.findings.clone())).await?;
            return Ok(TaskResult::Arrived(Arrival::Dropped(
                "it fails the checks together with what has landed".into(),
            )));
        }
        let repository = self.repository_for(&item.request).await?;
        let forge = repository.require_forge()?;
        let pull = forge.code.pull(PullNumber(car.pull)).await?;
        if pull.state != PullState::Merged {
            let default = repository.default_branch().await?;
            if let Some(why) = voided(car, &pull, &default.name) {
                return Ok(TaskResult::Arrived(Arrival::Dropped(why.into())));
            }
            let objected = forge
                .code
                .reviews(PullNumber(car.pull), pull.head)
                .await?
                .iter()
                .any(|review| !review.approved);
            let withdrawn = pull.draft && item.request.submitted_by == ON_GREEN;
            if objected || withdrawn || self.item(car.item).await?.car().as_ref() != Some(car) {
                return Ok(TaskResult::Arrived(Arrival::Dropped("it is no longer green and ready".into())));
            }
            let is_rewritten = !repository.mirror.contains(default.commit, item.lineage.base).await?;
            if is_rewritten || Some(default_tree(&repository).await?) != before {
                return Ok(TaskResult::Arrived(Arrival::BaseMoved));
            }
            if pull.draft {
                match forge.code.mark_ready(PullNumber(car.pull)).await {
                    Err(denied @ forge::Error::Denied(_)) => {
                        return Ok(TaskResult::Arrived(Arrival::Dropped(denied.to_string())));
                    }
                    marked => marked?,
                }
            }
        }
        let is_patient = item.trouble.as_ref().is_none_or(|trouble| trouble.failures < MAX_MERGE_TRIES);
        let arrival = match forge.code.merge(PullNumber(car.pull), car.head, self.settings.merge_method).await
        {
            Ok(commit) => Arrival::Landed {
                commit: commit.to_string(),
                as_predicted: Some(default_tree(&repository).await?) == after,
            },
            Err(error @ forge::Error::Conflict(_)) if is_patient => return Err(error.into()),
            Err(error @ (forge::Error::Transient(_) | forge::Error::RateLimited { .. })) => {
                return Err(error.into());
            }
            Err(refusal) => Arrival::Dropped(refusal.to_string()),
        };
        self.store.wake(&[car.item]).await?;
        Ok(TaskResult::Arrived(arrival))
    }

    async fn bounce(self: &Arc<Self>, car: &Car, findings: Option<String>) -> Result<()> {
        match self.apply(car.item, Event::Bounced { head: car.head, findings }, &Guard::Anyone).await {
            Err(error @ Error::Unavailable(_)) => Err(error),
            _ => Ok(()),
        }
    }
}

fn voided(car: &Car, pull: &Pull, target: &str) -> Option<&'static str> {
    if pull.state == PullState::Closed {
        Some("it was closed")
    } else if pull.head != car.head {
        Some("its head has moved since it was approved")
    } else {
        (pull.base_ref != target).then_some("it no longer targets the default branch")
    }
}

async fn default_tree(repository: &Repository) -> Result<ObjectId> {
    let commit = repository.default_branch().await?.commit;
    Ok(repository.mirror.with(move |objects| objects.tree_of(commit)).await?)
}

/// The tree `onto` with the changes of `head`, or why they cannot go there.
fn stack(
    objects: &Objects,
    head: ObjectId,
    default: ObjectId,
    onto: ObjectId,
    reviewed: bool,
) -> anyhow::Result<Result<ObjectId, &'static str>> {
    let (base, head) = (objects.tree_of(objects.merge_base(head, default)?)?, objects.tree_of(head)?);
    let merged = objects.merge(base, head, onto)?;
    Ok(if !merged.conflicts.is_empty() {
        Err("it conflicts with what is ahead of it")
    } else if reviewed && objects.patch_id(base, head)? != objects.patch_id(onto, merged.tree)? {
        Err("its patch is no longer the one that was reviewed")
    } else {
        Ok(merged.tree)
    })
}
