//! Loads the policy that applies to an item, and works out where the item starts from.

mod guard;
mod harness;
mod start;

use std::collections::HashMap;
use std::sync::Arc;

pub use guard::unadoptable;
pub use harness::read_harness;
pub use start::{BranchName, prefix_taken, ticket_context};

use crate::Settings;
use crate::error::{Error, Result};
use crate::flow::{HarnessSource, ItemKind, Obstacle, Request, Resolution, ResolvedPolicy};
use crate::ids::ObjectId;
use crate::memo::Memo;
use crate::offline::{self, LanesReport};
use crate::policy::{self, File, HarnessRef, Lanes, Plan, Provider, Refusal, RepositoryDefaults};
use crate::store::Store;
use crate::workspace::{MAX_OPEN, Workspace};
use harness::Located;

/// The policy commit, and the submitted lanes if any.
type LanesKey = (ObjectId, Option<String>);

/// With the lane, the ticket's labels and the harness's commit.
type PolicyKey = (LanesKey, String, Vec<String>, Option<ObjectId>);

/// With an obstacle, the policy's plan is a blank that never runs.
pub type Loaded = (Arc<ResolvedPolicy>, Option<Obstacle>);

/// One repository's, so that a busy repository pushes out only its own.
struct Cache {
    lanes: Memo<LanesKey, Arc<Lanes>>,
    policies: Memo<PolicyKey, Loaded>,
}

pub struct PolicyLoader {
    settings: Arc<Settings>,
    /// For the commits that harnesses' tags are trusted at.
    store: Arc<Store>,
    /// The providers of the one worker, when no other can ever connect.
    only_providers: Option<Vec<Provider>>,
    caches: Memo<String, Arc<Cache>>,
}

impl PolicyLoader {
    pub fn new(settings: Arc<Settings>, store: Arc<Store>, only_providers: Option<Vec<Provider>>) -> Self {
        Self { settings, store, only_providers, caches: Memo::new(MAX_OPEN) }
    }

    async fn cache(&self, workspace: &Workspace) -> Result<Arc<Cache>> {
        let empty = || async { Ok(Arc::new(Cache { lanes: Memo::new(16), policies: Memo::new(64) })) };
        self.caches.get(workspace.name.clone(), empty).await
    }

    pub async fn lanes(
        &self,
        workspace: &Workspace,
        commit: ObjectId,
        inline: Option<&str>,
    ) -> Result<Arc<Lanes>> {
        let read = || async {
            let operator =
                RepositoryDefaults::for_repository(&self.settings.repositories, &workspace.name).clone();
            let inline = inline.map(String::from);
            let lanes = workspace.git(move |objects| {
                let inline =
                    inline.as_ref().map(|text| File { name: "the submitted lanes", bytes: text.as_bytes() });
                offline::lanes_at(objects, commit, inline, &operator)
            });
            Ok(Arc::new(lanes.await??))
        };
        self.cache(workspace).await?.lanes.get((commit, inline.map(String::from)), read).await
    }

    /// The rules for one item at one policy commit. A lane that the commit lacks is `NotFound`.
    pub async fn load(
        &self,
        workspace: &Workspace,
        commit: ObjectId,
        request: &Request,
        kind: &ItemKind,
    ) -> Result<Loaded> {
        let lanes = self.lanes(workspace, commit, request.inline_lanes.as_deref()).await?;
        let lane = lanes.lane(&request.lane).map_err(|refusal| match lanes.declares(&request.lane) {
            true => refusal.into(),
            false => Error::NotFound(refusal.to_string()),
        })?;
        let Located { source, refusal } = match lane.harness_ref() {
            Some(reference) => self.locate_harness(workspace, commit, reference).await?,
            None => Located::default(),
        };
        let stopped = |obstacle| Ok((blank_policy(&request.lane, commit, source.clone()), Some(obstacle)));
        // A lane is tried in the shadow before it is turned on.
        if !lane.enabled() && kind.shadow_attempt().is_none() {
            return stopped(Obstacle::Disabled(format!("the lane `{}` is disabled", lane.name())));
        }
        if let Some(why) = refusal {
            return stopped(Obstacle::Misconfigured(why));
        }
        let resolve = || async {
            let read = source.clone();
            let harness =
                workspace.git(move |objects| read.map(|it| harness::read(objects, &it)).transpose()).await?;
            let resolved = harness.transpose().and_then(|harness| {
                policy::resolve(lane, harness.as_ref(), &self.settings.ceiling, Some(kind.labels()))
            });
            match resolved {
                Ok(resolved) => Ok((
                    Arc::new(ResolvedPolicy { plan: resolved.plan, commit, harness: source.clone() }),
                    None,
                )),
                Err(Refusal::Unfit(why)) => stopped(Obstacle::Misconfigured(why)),
                Err(refusal) => Err(refusal.into()),
            }
        };
        let harness = source.as_ref().map(|source| source.commit);
        let key =
            ((commit, request.inline_lanes.clone()), request.lane.clone(), kind.labels().to_vec(), harness);
        self.cache(workspace).await?.policies.get(key, resolve).await
    }

    /// With one worker and no way for another to join, a job that it cannot take would wait for ever.
    pub fn refuse_without_key(&self, resolution: &Resolution) -> Result<()> {
        let (plan, offered) = (&resolution.policy.plan, self.only_providers.as_ref());
        let mut needed = plan.runners().filter_map(|runner| Some(runner.grant()?.provider));
        match needed.find(|provider| offered.is_some_and(|offered| !offered.contains(provider))) {
            Some(missing) if resolution.obstacle.is_none() => Err(Error::Invalid(format!(
                "the lane `{}` needs a model key, and the worker has none; set {} and start it again",
                plan.lane,
                missing.key_variable()
            ))),
            _ => Ok(()),
        }
    }

    pub async fn check_lanes(
        &self,
        workspace: &Workspace,
        only: Option<String>,
        labels: Vec<String>,
    ) -> Result<LanesReport> {
        let commit = workspace.default_branch().await?.commit;
        let (lanes, settings) = (self.lanes(workspace, commit, None).await?, self.settings.clone());
        let mut located = HashMap::new();
        for reference in lanes.names().filter_map(|name| lanes.lane(name).ok()?.harness_ref()) {
            located.insert(reference.clone(), self.locate_harness(workspace, commit, reference).await?);
        }
        let report = workspace.git(move |objects| {
            let harness = |reference: &HarnessRef| match located.get(reference)? {
                Located { refusal: Some(why), .. } => Some(Err(Refusal::Unfit(why.clone()))),
                Located { source, .. } => Some(
                    harness::read(objects, source.as_ref()?)
                        .unwrap_or_else(|error| Err(Refusal::Unfit(format!("{error:#}")))),
                ),
            };
            let files: Vec<_> =
                objects.leaves(objects.tree_of(commit)?)?.into_iter().map(|(path, _)| path).collect();
            Ok(LanesReport::new(
                &lanes,
                Some(&settings.ceiling),
                only.as_deref(),
                &labels,
                harness,
                Some(&files),
            ))
        });
        report.await
    }
}

/// For an item that is recorded but cannot run.
pub fn blank_policy(lane: &str, commit: ObjectId, harness: Option<HarnessSource>) -> Arc<ResolvedPolicy> {
    Arc::new(ResolvedPolicy { plan: Plan { lane: lane.into(), ..Plan::default() }, commit, harness })
}
