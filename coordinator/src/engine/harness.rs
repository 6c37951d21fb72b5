//! Finds the commit that a lane's harness is at, and refuses a pin that could move.

use super::reach::Referrer;
use super::{Engine, Error, Repository, Result};
use crate::flow::{HarnessPlace, HarnessSource, Item};
use crate::ids::ObjectId;
use crate::policy::{Harness, HarnessRef, Refusal};
use crate::repo::Objects;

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
        match self.locate(repository, policy, harness).await {
            Err(Error::Invalid(why)) => Ok(Located { source: None, refusal: Some(why) }),
            located => located,
        }
    }

    async fn locate(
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
        if let Ok(commit) = reference.parse() {
            self.require_pin(repository, url, reference, commit).await?;
            return located(Some(commit), None);
        }
        let (source, mirror) = (self.reach(repository, url, Referrer::Harness).await?, &repository.mirror);
        let (remote, failure) =
            (&source.remote, |error| source.failure(&format!("the harness {pin}"), error));
        let tag = format!("refs/tags/{reference}");
        let Some(tag_object) = mirror.look(remote, &tag).await.map_err(failure)? else {
            let head = mirror.look(remote, &format!("refs/heads/{reference}")).await.map_err(failure)?;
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
            match mirror.with(move |objects| Ok(objects.resolve(&tag_object.to_string()).ok())).await? {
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

    pub(super) async fn require_harness(&self, repository: &Repository, item: &Item) -> Result<()> {
        match &item.basis.harness {
            Some(HarnessSource { commit, place: HarnessPlace::Pin { url, reference } }) => {
                self.require_pin(repository, url, reference, *commit).await
            }
            Some(HarnessSource { commit, .. }) => {
                repository.require(*commit, None, &item.lineage.target).await
            }
            None => Ok(()),
        }
    }

    async fn require_pin(
        &self,
        repository: &Repository,
        url: &str,
        reference: &str,
        commit: ObjectId,
    ) -> Result<()> {
        let source = self.reach(repository, url, Referrer::Harness).await?;
        let fetch = || async {
            if !repository.mirror.has(commit).await? {
                let fetched = repository.mirror.fetch(&source.remote, &commit.to_string()).await;
                fetched.map_err(|error| source.failure(&format!("the harness {url}@{reference}"), error))?;
            }
            Ok(())
        };
        repository.commits.get(commit, fetch).await
    }
}

pub(super) fn read(objects: &Objects, source: &HarnessSource) -> anyhow::Result<Result<Harness, Refusal>> {
    let folder = match &source.place {
        HarnessPlace::Folder(folder) => folder.as_str(),
        HarnessPlace::Pin { .. } => "",
    };
    objects.harness(source.commit, folder)
}
