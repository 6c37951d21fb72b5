//! Plans merge trains, and starts those that a person approves.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::flow::{self, End, Item, ItemKind, NewItem, Phase, QueuedPull, Request, Train};
use crate::ids::{self, ItemId};
use crate::items::{Items, Latest, Uniqueness};
use crate::loader::PolicyLoader;
use crate::pull::PullNumber;
use crate::store::Store;
use crate::workspace::Workspaces;

const PLAN_KEPT: Duration = Duration::from_secs(86_400);

pub struct Landing {
    pub(crate) store: Arc<Store>,
    pub(crate) items: Arc<Items>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) policies: Arc<PolicyLoader>,
}

/// What an approval is of.
#[derive(Serialize, Deserialize)]
pub struct PlannedHeads {
    pub repository: String,
    heads: Vec<QueuedPull>,
}

pub struct LandingPlan {
    /// `None` when there is nothing to land.
    pub id: Option<String>,
    pub batch: Vec<Item>,
    pub left_out: Vec<String>,
}

impl Landing {
    /// With no pull request named, every open one is considered.
    pub async fn plan(&self, repository: &str, only: &[PullNumber]) -> Result<LandingPlan> {
        let workspace = self.workspaces.open(repository).await?;
        workspace.require_forge()?;
        let mut open = self.items.open_proposals(&workspace.name).await?;
        open.retain(|item| item.pull().is_some_and(|pull| only.is_empty() || only.contains(&pull.number)));
        open.sort_by_key(|item| item.pull().map(|pull| pull.number));
        let (green, others): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|item| item.green_head().is_some());
        let (batch, mut left_out) = flow::plan_batch(&green);
        left_out.extend(
            others.iter().filter_map(|item| Some(format!("#{}: it is not green", item.pull()?.number))),
        );
        let heads: Vec<_> = batch.iter().filter_map(|item| item.green_head()).collect();
        let id = (!heads.is_empty()).then(ids::short_token);
        if let Some(id) = &id {
            let planned = PlannedHeads { repository: workspace.name.clone(), heads };
            self.store.put(&format!("landing:{id}"), &planned, PLAN_KEPT).await?;
        }
        Ok(LandingPlan { id, batch: batch.into_iter().cloned().collect(), left_out })
    }

    pub async fn planned(&self, plan: &str) -> Result<PlannedHeads> {
        self.store.get(&format!("landing:{plan}")).await?.ok_or_else(no_such_plan)
    }

    /// One approval starts one train, and a repository has one at a time.
    pub async fn approve(&self, plan: &str, planned: PlannedHeads, by: String) -> Result<Arc<Item>> {
        let approval = ids::digest(format!("landing {plan}"));
        if let Some(train) = self.items.with_idempotency_key(&approval).await? {
            return Ok(train);
        }
        let (mut heads, mut first) = (Vec::new(), None);
        for head in planned.heads {
            let proposal = self.items.get(head.item).await?;
            if !matches!(proposal.phase, Phase::Finished { end: End::Merged, .. }) {
                heads.push(head);
                first.get_or_insert(proposal);
            }
        }
        let landed = || Error::Refused("all of this plan is merged already; run `gantry land plan`".into());
        let first = first.ok_or_else(landed)?;
        let request = Request {
            submitted_by: by,
            fingerprint: approval.clone(),
            traceparent: String::new(),
            ..Request::clone(&first.request)
        };
        let kind = ItemKind::Train(Train::new(heads, first.kind.labels()));
        let busy = |train: &Item| {
            Error::Refused(format!("the train {} is still under way; wait for it, or cancel it", train.id))
        };
        let uniqueness = match self.items.latest(flow::train_key(&request.repository)).await? {
            Latest::Open(train) => return Err(busy(&train)),
            Latest::Free(uniqueness, _) => {
                Uniqueness { idempotency_key: Some(approval.clone()), ..uniqueness }
            }
        };
        let workspace = self.workspaces.for_request(&request).await?;
        let default = workspace.default_branch().await?;
        let resolution =
            self.policies.resolve(&workspace, &default, &request, &kind, default.name.clone()).await?;
        if let Some(obstacle) = resolution.obstacle {
            return Err(Error::Refused(obstacle.reason()));
        }
        let id = ItemId::new(self.items.now());
        let train = self.items.create(id, NewItem { request, kind }, resolution, uniqueness).await?;
        if train.request.fingerprint == approval { Ok(train) } else { Err(busy(&train)) }
    }
}

fn no_such_plan() -> Error {
    Error::NotFound("there is no such plan, or it is more than a day old; run `gantry land plan`".into())
}
