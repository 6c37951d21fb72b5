//! Finds the commit that a lane's harness is at, and refuses a pin that could move.

use super::{Engine, Repository, Result};
use crate::flow::{HarnessPlace, HarnessSource};
use crate::ids::ObjectId;
use crate::policy::{Harness, HarnessRef, Refusal};
use crate::repo::{Objects, is_local};

/// The source is known even for most refusals, so that the item can record it.
pub(super) struct Located {
    pub source: Option<HarnessSource>,
    pub refusal: Option<String>,
}

impl Engine {
    pub(super) async fn locate_harness(
        &self,
        repository: &Repository,
        policy: ObjectId,
        harness: &HarnessRef,
    ) -> Result<Located> {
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
        if is_local(url) && !is_local(&repository.remote(None).await?.url) {
            return located(
                None,
                Some(format!("the harness {pin} is on the coordinator's disk; pin a remote URL")),
            );
        }
        if let Ok(commit) = reference.parse() {
            self.require_pin(repository, url, reference, commit).await?;
            return located(Some(commit), None);
        }
        let (remote, mirror) = (self.remote_at(url).await?, &repository.mirror);
        let tag = format!("refs/tags/{reference}");
        let Some(tag_object) = mirror.look(&remote, &tag).await? else {
            let head = mirror.look(&remote, &format!("refs/heads/{reference}")).await?;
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
        let commit = match mirror.with(move |objects| objects.resolve(&tag_object.to_string())).await {
            Ok(commit) => commit,
            Err(_) => mirror.fetch(&remote, &tag).await?,
        };
        let trusted = self.store.trusted_commit(&pin, commit).await?;
        let moved = || {
            format!(
                "the harness's tag has moved from {trusted} to {commit}; read the change, then run `gantry lanes accept {pin} {commit}`"
            )
        };
        located(Some(commit), (trusted != commit).then(moved))
    }

    pub(super) async fn require_pin(
        &self,
        repository: &Repository,
        url: &str,
        reference: &str,
        commit: ObjectId,
    ) -> Result<()> {
        let fetch = || async {
            let (remote, mirror) = (self.remote_at(url).await?, &repository.mirror);
            if !mirror.has(commit).await? {
                let fetched = mirror.fetch(&remote, &commit.to_string()).await;
                fetched
                    .map_err(|error| error.context(format!("cannot fetch the harness {url}@{reference}")))?;
            }
            Ok(())
        };
        repository.commits.get(commit, fetch).await
    }
}

pub(super) fn read(objects: &Objects, source: &HarnessSource) -> Result<Harness, Refusal> {
    let folder = match &source.place {
        HarnessPlace::Folder(folder) => folder.as_str(),
        HarnessPlace::Pin { .. } => "",
    };
    Harness::read(|path| {
        objects.file(objects.tree_of(source.commit).ok()?, &format!("{folder}/{path}")).ok()?
    })
}
