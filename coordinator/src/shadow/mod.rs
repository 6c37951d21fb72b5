//! Starts shadow runs on past work, and keeps people's grades of them.

mod candidates;

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;

use crate::Settings;
use crate::error::{Classify, Error, Result};
use crate::flow::{self, Event, Item, ItemKind, NewItem, Obstacle, Request, ShadowAttempt, ShadowRun};
use crate::ids::{self, ItemId};
use crate::items::{Items, Latest, Uniqueness};
use crate::loader::PolicyLoader;
use crate::offline::choose_lane;
use crate::policy::Kind;
use crate::text::clip;
use crate::workspace::Workspaces;

const MAX_PATCH_BYTES: usize = 1 << 20;

pub struct ShadowRequest {
    pub repository: String,
    pub lane: Option<String>,
    pub inline_lanes: Option<String>,
    pub tickets: Vec<crate::ticket::TicketRef>,
    pub commits: Vec<String>,
    pub latest_commits: bool,
    pub limit: usize,
    pub look_back: Duration,
}

/// A shadow run as it stands.
pub struct ShadowProgress {
    id: ItemId,
    pub request: Arc<Request>,
    pub run: ShadowRun,
    pub attempts: Vec<Item>,
}

pub struct Shadows {
    pub(crate) settings: Arc<Settings>,
    pub(crate) items: Arc<Items>,
    pub(crate) workspaces: Arc<Workspaces>,
    pub(crate) policies: Arc<PolicyLoader>,
}

impl Shadows {
    /// Returns the run's name, once its attempts have started.
    pub async fn start(&self, wanted: ShadowRequest, by: String) -> Result<String> {
        let workspace = self.workspaces.open_as(&wanted.repository, &by).await?;
        let default = workspace.default_branch().await?;
        let lanes = self.policies.lanes(&workspace, default.commit, wanted.inline_lanes.as_deref()).await?;
        let lane = lanes.lane(choose_lane(&lanes, wanted.lane.as_deref()).map_err(Error::Invalid)?)?;
        if lane.kind() == Kind::Adopt {
            return Err(Error::Invalid(
                "an adopt lane has no past tickets to try; name an originate lane".into(),
            ));
        }
        let request =
            Request { inline_lanes: wanted.inline_lanes.clone(), ..workspace.request(lane.name(), by) };
        let mut run = ShadowRun { name: ids::short_token(), salt: ids::token(), ..ShadowRun::default() };
        let mut first = None;
        for (name, candidate) in
            candidates::find(&workspace, default.commit, lane, &wanted, self.items.now()).await?
        {
            let prepare = async {
                let attempt =
                    candidates::attempt(&workspace, lane, &self.settings.ceiling, candidate?).await?;
                let kind = ItemKind::ShadowAttempt(attempt.clone());
                Ok::<_, Error>((
                    self.policies.resolve(&workspace, &default, &request, &kind, String::new()).await?,
                    attempt,
                ))
            };
            match prepare.await {
                Ok((resolution, attempt)) => match resolution.obstacle {
                    Some(Obstacle::Misconfigured(why)) => return Err(Error::Invalid(why)),
                    Some(obstacle) => run.skipped.push(format!("{name}: {}", obstacle.reason())),
                    None => {
                        first.get_or_insert(resolution);
                        run.to_start.push(attempt);
                    }
                },
                Err(error) if error.may_pass() => return Err(error),
                Err(why) => run.skipped.push(format!("{name}: {why}")),
            }
        }
        let nothing =
            || format!("there is nothing to try; name tickets or commits\n{}", run.skipped.join("\n"));
        let resolution = first.ok_or_else(|| Error::NotFound(nothing()))?;
        self.policies.refuse_without_key(&resolution)?;
        let (id, name) = (ItemId::new(self.items.now()), run.name.clone());
        let uniqueness = Uniqueness { key: Some(flow::shadow_run_key(&name)), ..Uniqueness::default() };
        self.items
            .create(id, NewItem { request, kind: ItemKind::ShadowRun(run) }, resolution, uniqueness)
            .await?;
        let mut watch = self.items.watch(id, 0);
        loop {
            let (run, _) = watch.read().await?;
            if !run.family.has_child_to_create() {
                return Ok(name);
            } else if !run.family.is_delivering() {
                let fix = "a running coordinator starts the rest once the repository can be read";
                return Err(Error::Unavailable(anyhow::anyhow!(
                    "the shadow run {name} has not started all its attempts; {fix}"
                )));
            }
            watch.progress().await;
        }
    }

    pub async fn get(&self, name: &str) -> Result<ShadowProgress> {
        let (Latest::Open(item) | Latest::Free(_, Some(item))) =
            self.items.latest(flow::shadow_run_key(name)).await?
        else {
            return Err(no_such_run());
        };
        let run = item.kind.shadow_run().ok_or_else(no_such_run)?.clone();
        Ok(ShadowProgress {
            id: item.id,
            request: item.request.clone(),
            run,
            attempts: self.items.children(&item).await?,
        })
    }

    pub async fn grade(&self, run: &ShadowProgress, attempt: ItemId, grade: &str) -> Result<()> {
        self.items.offer(run.id, Event::Graded { attempt, grade: grade.into() }).await
    }

    /// The agent's patch and the human's.
    pub async fn patches(&self, item: &Item, attempt: &ShadowAttempt) -> Result<[String; 2]> {
        let workspace = self.workspaces.for_item(item).await?;
        workspace.require(attempt.fix, None, &item.lineage.target).await?;
        let text = async |to| {
            let chunks: Vec<_> =
                workspace.mirror.patch(item.lineage.baseline_tree, to)?.try_collect().await?;
            anyhow::Ok(clip(&String::from_utf8_lossy(&chunks.concat()), MAX_PATCH_BYTES))
        };
        Ok([text(item.lineage.tree).await.or_unexpected()?, text(attempt.fix).await.or_unexpected()?])
    }
}

fn no_such_run() -> Error {
    Error::NotFound("there is no such shadow run; `gantry shadow run` prints its id".into())
}
