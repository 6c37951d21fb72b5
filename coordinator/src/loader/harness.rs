//! Finds the commit that a lane's harness is at, and refuses a pin that could move.

use super::PolicyLoader;
use crate::error::{Error, Result};
use crate::flow::{HarnessPlace, HarnessSource};
use crate::ids::ObjectId;
use crate::policy::{Harness, HarnessRef, Refusal};
use crate::repo::Objects;
use crate::workspace::{Referrer, Workspace};

/// The source is known even for most refusals, so that the item can record it.
#[derive(Default)]
pub(super) struct Located {
    pub source: Option<HarnessSource>,
    pub refusal: Option<String>,
}

impl PolicyLoader {
    /// Trusts a harness's tag at the commit that it has moved to.
    pub async fn accept_harness(&self, pin: &str, commit: ObjectId) -> Result<()> {
        let unknown = || Error::NotFound("no lane has used that pin; copy it from the refusal".into());
        self.store.trust_commit(pin, commit).await?.then_some(()).ok_or_else(unknown)
    }

    pub(super) async fn locate_harness(
        &self,
        workspace: &Workspace,
        policy: ObjectId,
        harness: &HarnessRef,
    ) -> Result<Located> {
        match self.locate(workspace, policy, harness).await {
            Err(Error::Invalid(why)) => Ok(Located { source: None, refusal: Some(why) }),
            located => located,
        }
    }

    async fn locate(&self, workspace: &Workspace, policy: ObjectId, harness: &HarnessRef) -> Result<Located> {
        let (url, reference) = match harness {
            HarnessRef::Pin { url, reference } => (url, reference),
            HarnessRef::Folder(folder) => {
                let source = HarnessSource { commit: policy, place: HarnessPlace::Folder(folder.clone()) };
                return Ok(Located { source: Some(source), refusal: None });
            }
        };
        let pin = format!("{url}@{reference}");
        let located = |commit: Option<ObjectId>, refusal: Option<String>| {
            let place = HarnessPlace::Pin { url: url.clone(), reference: reference.clone() };
            Ok(Located { source: commit.map(|commit| HarnessSource { commit, place }), refusal })
        };
        if let Err(refusal) = self.settings.ceiling.admit_harness(harness) {
            return located(None, Some(refusal.to_string()));
        }
        if let Ok(commit) = reference.parse() {
            workspace.require_pin(url, reference, commit).await?;
            return located(Some(commit), None);
        }
        let (source, mirror) = (workspace.reach(url, Referrer::Harness).await?, &workspace.mirror);
        let (remote, failure) =
            (&source.remote, |error| source.failure(&format!("the harness {pin}"), error));
        let tag = format!("refs/tags/{reference}");
        let Some(tag_object) = mirror.remote_ref(remote, &tag).await.map_err(failure)? else {
            let head =
                mirror.remote_ref(remote, &format!("refs/heads/{reference}")).await.map_err(failure)?;
            let what = if head.is_some() {
                "a branch, which can move"
            } else {
                "neither a tag nor a full commit id"
            };
            return located(
                head,
                Some(format!("the harness {pin} is pinned to {what}; pin a tag or a 40-digit commit")),
            );
        };
        let commit =
            match workspace.git(move |objects| Ok(objects.resolve(&tag_object.to_string()).ok())).await? {
                Some(commit) => commit,
                None => mirror.fetch(remote, &tag).await.map_err(failure)?,
            };
        let trusted = self.store.trusted_commit(&pin, commit).await?;
        let moved = || {
            format!(
                "the harness's tag has moved from {trusted} to {commit}; read the change, then run `gantry lanes accept {pin} {commit}`"
            )
        };
        located(Some(commit), (trusted != commit).then(moved))
    }
}

pub(super) fn read(objects: &Objects, source: &HarnessSource) -> anyhow::Result<Result<Harness, Refusal>> {
    let folder = match &source.place {
        HarnessPlace::Folder(folder) => folder.as_str(),
        HarnessPlace::Pin { .. } => "",
    };
    read_harness(objects, source.commit, folder)
}

/// The harness in a commit's folder. The outer error is git's, and the inner one is a mistake in the harness.
pub fn read_harness(
    objects: &Objects,
    commit: ObjectId,
    folder: &str,
) -> anyhow::Result<Result<Harness, Refusal>> {
    let tree = objects.tree_of(commit)?;
    let mut failure = None;
    let read = |path: &str| objects.file(tree, &format!("{folder}/{path}"));
    let harness = Harness::read(|path| read(path).map_err(|error| failure = Some(error)).ok()?);
    failure.map_or(Ok(harness), Err)
}
