//! Starts shadow runs on past work, and keeps people's grades of them.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::submit::{self, Identity};
use super::{Engine, Error, Repository, Result};
use crate::flow::{Item, Obstacle, Purpose, Request, Shadow, Ticket};
use crate::gate::Class;
use crate::ids::{self, ItemId, ObjectId};
use crate::offline::choose_lane;
use crate::policy::{Intake, Kind, Lane};
use crate::repo::Objects;
use crate::ticket::TicketRef;

const MAX_PATCH_BYTES: usize = 1 << 20;

pub struct ShadowRequest {
    pub repository: String,
    pub lane: Option<String>,
    pub inline_lanes: Option<String>,
    pub tickets: Vec<u64>,
    pub commits: Vec<String>,
    pub latest_commits: bool,
    pub limit: usize,
    pub look_back: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct ShadowRun {
    pub id: String,
    pub repository: String,
    pub lane: String,
    pub items: Vec<String>,
    pub skipped: Vec<String>,
    /// Decides which patch of a pair is shown first, and never leaves the coordinator.
    salt: String,
}

impl ShadowRun {
    /// A name for an attempt that does not lead to its item, and whether the agent's patch is shown first.
    pub fn blind(&self, item: ItemId) -> (String, bool) {
        let digest = ids::digest(format!("{} {item}", self.salt));
        (digest[..12].to_owned(), digest.as_bytes()[63] < b'8')
    }
}

/// A past ticket and the commit that settled it, or why it cannot be tried.
type Candidate = (String, Result<(Ticket, ObjectId)>);

impl Engine {
    pub async fn start_shadow(self: &Arc<Self>, wanted: ShadowRequest, by: String) -> Result<ShadowRun> {
        let repository = self.repository_as(&wanted.repository, &by).await?;
        let default = repository.default_branch().await?;
        let lanes = self.lanes(&repository, default.commit, wanted.inline_lanes.as_deref()).await?;
        let lane = lanes.lane(choose_lane(&lanes, wanted.lane.as_deref()).map_err(Error::Invalid)?)?;
        if lane.kind() == Kind::Adopt {
            return Err(Error::Invalid(
                "an adopt lane has no past tickets to try; name an originate lane".into(),
            ));
        }
        let (mut attempts, mut skipped) = (Vec::new(), Vec::new());
        for (name, candidate) in self.candidates(&repository, default.commit, lane, &wanted).await? {
            let prepare = async {
                let (mut ticket, fix) = candidate?;
                let rules = lane.rules(&self.settings.ceiling);
                let found = repository.mirror.with(move |objects| {
                    let Some(base) = objects.ancestors(fix).next() else { return Ok(None) };
                    let changes = objects.diff(objects.tree_of(base)?, objects.tree_of(fix)?)?;
                    let brings_tests = changes
                        .iter()
                        .any(|change| change.new.is_some() && rules.classify(&change.path) == Class::Test);
                    Ok((!changes.is_empty()).then_some(Shadow { fix, base, brings_tests }))
                });
                let shadow = found
                    .await?
                    .ok_or_else(|| Error::Refused("the fix is empty, or has no parent".into()))?;
                ticket.labels.retain(|label| !lane.adds_label(label));
                let request = submit::request(&repository, lane.name(), ticket, by.clone());
                let request = Request {
                    inline_lanes: wanted.inline_lanes.clone(),
                    purpose: Purpose::Shadow(shadow),
                    ..request
                };
                Ok((self.resolve(&repository, &default, &request, String::new()).await?, request))
            };
            match prepare.await {
                Ok((resolution, request)) => match &resolution.obstacle {
                    Some(Obstacle::Misconfigured(why)) => return Err(Error::Invalid(why.clone())),
                    Some(Obstacle::Ineligible(why) | Obstacle::Disabled(why)) => {
                        skipped.push(format!("{name}: {why}"))
                    }
                    None => attempts.push((request, resolution)),
                },
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(why) => skipped.push(format!("{name}: {why}")),
            }
        }
        let Some((_, first)) = attempts.first() else {
            return Err(Error::NotFound(format!(
                "there is nothing to try; name tickets or commits\n{}",
                skipped.join("\n")
            )));
        };
        self.refuse_without_key(first)?;
        let kept = first.basis.plan.retention.0;
        let ids: Vec<_> = attempts.iter().map(|_| ItemId::new(self.store.now())).collect();
        let mut run = ShadowRun {
            id: ids::token()[..12].to_owned(),
            repository: repository.name.clone(),
            lane: lane.name().into(),
            items: ids.iter().map(ItemId::to_string).collect(),
            skipped,
            salt: ids::token(),
        };
        // The run comes first, so that no attempt spends money without one to show for it.
        let key = format!("shadow:{}", run.id);
        self.store.keep(&key, &run, kept).await?;
        for (started, (&id, (request, resolution))) in ids.iter().zip(attempts).enumerate() {
            match self.create(id, request, resolution, Identity::default()).await {
                Ok(_) => {}
                Err(error) if started == 0 => return Err(error),
                Err(error) => {
                    run.skipped.push(format!("the last {} of {}: {error}", ids.len() - started, ids.len()));
                    self.store.keep(&key, &run, kept).await?;
                    break;
                }
            }
        }
        Ok(run)
    }

    async fn candidates(
        &self,
        repository: &Repository,
        head: ObjectId,
        lane: &Lane,
        wanted: &ShadowRequest,
    ) -> Result<Vec<Candidate>> {
        let (mut numbers, mut commits) = (wanted.tickets.clone(), wanted.commits.clone());
        let limit = wanted.limit;
        match repository.forge.as_ref().filter(|_| !wanted.latest_commits) {
            _ if !numbers.is_empty() || !commits.is_empty() => {}
            Some(forge) => {
                let since = self.store.now().0.saturating_sub(wanted.look_back.as_millis() as u64) / 1000;
                for entry in lane.intake() {
                    if let Intake::Search { query, .. } = entry {
                        let found = forge.tracker.search(&query.closed_since(since), limit).await?;
                        numbers.extend(
                            found
                                .iter()
                                .filter(|ticket| ticket.reference.pull().is_none())
                                .map(|ticket| super::number_of(&ticket.reference)),
                        );
                    }
                }
                numbers.sort_by(|a, b| b.cmp(a));
                numbers.dedup();
                numbers.truncate(limit);
            }
            None => {
                let latest = move |objects: &Objects| {
                    Ok([head]
                        .into_iter()
                        .chain(objects.ancestors(head))
                        .take(limit)
                        .map(|id| id.to_string())
                        .collect())
                };
                commits = repository.mirror.with(latest).await?;
            }
        }
        let mut candidates = Vec::new();
        for number in numbers {
            candidates.push((format!("#{number}"), closed_ticket(repository, head, number).await));
        }
        for revision in commits {
            candidates.push((revision.clone(), commit_as_ticket(repository, head, revision).await));
        }
        Ok(candidates)
    }

    /// With its attempts, and the grades that people gave them.
    pub async fn shadow_run(&self, id: &str) -> Result<(ShadowRun, Vec<(Item, Option<String>)>)> {
        let run: Option<ShadowRun> = self.store.kept(&format!("shadow:{id}")).await?;
        let run = run.ok_or_else(|| {
            Error::NotFound("there is no such shadow run; `gantry shadow run` prints its id".into())
        })?;
        let mut attempts = Vec::new();
        for item in self.store.load_many(&run.items).await? {
            let grade = self.store.kept(&format!("grade:{}", item.id)).await?;
            attempts.push((item, grade));
        }
        Ok((run, attempts))
    }

    pub async fn grade(&self, item: &Item, grade: &str) -> Result<()> {
        Ok(self.store.keep(&format!("grade:{}", item.id), &grade, item.basis.plan.retention.0).await?)
    }

    /// The agent's patch and the human's.
    pub async fn patches(&self, item: &Item, shadow: &Shadow) -> Result<[String; 2]> {
        let repository = self.repository_of(item).await?;
        repository.require(shadow.fix, None, &item.lineage.target).await?;
        let text = async |to| {
            let chunks: Vec<_> = repository.mirror.patch(item.lineage.origin, to)?.try_collect().await?;
            anyhow::Ok(crate::text::clip(&String::from_utf8_lossy(&chunks.concat()), MAX_PATCH_BYTES))
        };
        Ok([text(item.lineage.tree).await?, text(shadow.fix).await?])
    }
}

async fn closed_ticket(
    repository: &Repository,
    default: ObjectId,
    number: u64,
) -> Result<(Ticket, ObjectId)> {
    let forge = repository.require_forge()?;
    let unfit = |why: &str| Error::Refused(why.into());
    let read = forge.tracker.ticket(&TicketRef::issue(number)).await?;
    let pull = if read.open { None } else { forge.tracker.closing_pull(&TicketRef::issue(number)).await? };
    let pull = pull.ok_or_else(|| unfit("no merged pull request closed it"))?;
    let fix: ObjectId = pull.merge_commit.ok_or_else(|| unfit("its merge commit is unknown"))?;
    if repository.mirror.with(move |objects| landed(objects, default, &fix.to_string())).await?.is_none() {
        return Err(unfit("its merge commit is not on the default branch"));
    }
    // After a rebase merge, the last commit's parent already holds part of the fix.
    let head =
        repository.mirror.fetch(&repository.remote(None).await?, &forge.code.pull_ref(pull.number)).await?;
    let is_whole = repository.mirror.with(move |objects| {
        let Some(base) = objects.ancestors(fix).next() else { return Ok(false) };
        let own = objects
            .ancestors(head)
            .next()
            .filter(|parent| objects.contains(base, *parent).is_ok_and(|merged| !merged));
        own.map_or(Ok(true), |earlier| Ok(objects.message(earlier)? != objects.message(base)?))
    });
    if !is_whole.await? {
        return Err(unfit("its pull request was rebase-merged"));
    }
    Ok((submit::ticket(read.title, read.body, read.labels, Vec::new())?, fix))
}

async fn commit_as_ticket(
    repository: &Repository,
    default: ObjectId,
    revision: String,
) -> Result<(Ticket, ObjectId)> {
    let read = repository.mirror.with(move |objects| {
        landed(objects, default, &revision)?.map(|fix| Ok((fix, objects.message(fix)?))).transpose()
    });
    let (fix, message) =
        read.await?.ok_or_else(|| Error::NotFound("it is not a commit of the default branch".into()))?;
    let (title, body) = message.split_once('\n').unwrap_or((&message, ""));
    Ok((submit::ticket(title.into(), body.trim().into(), Vec::new(), Vec::new())?, fix))
}

/// The commit, if the default branch has it. A mirror also holds forks' and other branches' unread commits.
fn landed(objects: &Objects, default: ObjectId, revision: &str) -> anyhow::Result<Option<ObjectId>> {
    let Ok(commit) = objects.resolve(revision) else { return Ok(None) };
    Ok(objects.contains(default, commit)?.then_some(commit))
}

#[cfg(test)]
mod tests {
    use crate::repo::Objects;

    #[test]
    fn only_a_commit_of_the_default_branch_counts_as_a_fix() {
        let repo = gantry_testkit::Repo::new(&[]);
        let (earlier, default) = (repo.commit(&[("a", "a")]), repo.commit(&[("b", "b")]));
        repo.git(&["checkout", "-q", "-b", "unread"]);
        let (unread, objects) = (repo.commit(&[("c", "c")]), Objects::discover(repo.path()).unwrap());
        for (revision, counts) in [(&*earlier, true), (&default, true), (&unread, false), ("nonsense", false)]
        {
            let found = super::landed(&objects, default.parse().unwrap(), revision).unwrap();
            assert_eq!(found.is_some(), counts, "{revision}");
        }
    }
}
