//! Finds past work to try again: closed tickets or commits, each with the commit that settled it.

use std::sync::Arc;

use super::ShadowRequest;
use crate::error::{Classify, Error, Result};
use crate::flow::{ShadowAttempt, Ticket};
use crate::gate::Class;
use crate::ids::{ObjectId, Time};
use crate::policy::{Ceiling, Intake, Lane};
use crate::repo::Objects;
use crate::ticket::TicketRef;
use crate::workspace::Workspace;

/// A past ticket and the commit that settled it.
type Candidate = (Ticket, ObjectId);

/// Each by name, or with the reason why it cannot be tried.
pub async fn find(
    workspace: &Workspace,
    head: ObjectId,
    lane: &Lane,
    wanted: &ShadowRequest,
    now: Time,
) -> Result<Vec<(String, Result<Candidate>)>> {
    let (mut tickets, mut commits, limit) = (wanted.tickets.clone(), wanted.commits.clone(), wanted.limit);
    match workspace.forge.as_ref().filter(|_| !wanted.latest_commits) {
        _ if !tickets.is_empty() || !commits.is_empty() => {}
        Some(forge) => {
            let (since, mut found) = ((now.0 / 1000).saturating_sub(wanted.look_back.as_secs()), Vec::new());
            for entry in lane.intake() {
                if let Intake::Search { query, .. } = entry {
                    found.extend(forge.tracker.search(&query.closed_since(since), limit).await?);
                }
            }
            found.sort_by_key(|ticket| std::cmp::Reverse(ticket.age_order()));
            tickets =
                found.into_iter().map(|ticket| ticket.reference).filter(|it| it.pull().is_none()).collect();
            tickets.dedup();
            tickets.truncate(limit);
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
            commits = workspace.git(latest).await?;
        }
    }
    let mut candidates = Vec::new();
    for ticket in tickets {
        candidates.push((format!("#{ticket}"), closed_ticket(workspace, head, &ticket).await));
    }
    for revision in commits {
        candidates.push((revision.clone(), commit_as_ticket(workspace, head, revision).await));
    }
    Ok(candidates)
}

pub async fn attempt(
    workspace: &Workspace,
    lane: &Lane,
    ceiling: &Ceiling,
    candidate: Candidate,
) -> Result<ShadowAttempt> {
    let (mut ticket, fix) = candidate;
    ticket.labels.retain(|label| !lane.adds_label(label));
    let (ticket, rules) = (Arc::new(ticket), lane.rules(ceiling));
    let found = workspace.git(move |objects| {
        let Some(base) = objects.ancestors(fix).next() else { return Ok(None) };
        let changes = objects.diff(objects.tree_of(base)?, objects.tree_of(fix)?)?;
        let brings_tests =
            changes.iter().any(|change| change.new.is_some() && rules.classify(&change.path) == Class::Test);
        Ok((!changes.is_empty()).then_some(ShadowAttempt { ticket, fix, base, brings_tests, grading: None }))
    });
    found.await?.ok_or_else(|| Error::Refused("the fix is empty, or has no parent".into()))
}

async fn closed_ticket(workspace: &Workspace, default: ObjectId, ticket: &TicketRef) -> Result<Candidate> {
    let forge = workspace.require_forge()?;
    let unfit = |why: &str| Error::Refused(why.into());
    let read = forge.tracker.ticket(ticket).await?;
    let pull = if read.open { None } else { forge.tracker.closing_pull(ticket).await? };
    let pull = pull.ok_or_else(|| unfit("no merged pull request closed it"))?;
    let fix = pull.merge_commit.ok_or_else(|| unfit("its merge commit is unknown"))?;
    if workspace.git(move |objects| landed(objects, default, &fix.to_string())).await?.is_none() {
        return Err(unfit("its merge commit is not on the default branch"));
    }
    // After a rebase merge, the last commit's parent already holds part of the fix.
    let head = workspace
        .mirror
        .fetch(&workspace.remote(None).await?, &forge.code.pull_ref(pull.number))
        .await
        .or_unavailable()?;
    let is_whole = workspace.git(move |objects| {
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
    Ok((Ticket::new(read.title, read.body, read.labels, Vec::new()).map_err(Error::Invalid)?, fix))
}

async fn commit_as_ticket(workspace: &Workspace, default: ObjectId, revision: String) -> Result<Candidate> {
    let read = workspace.git(move |objects| {
        landed(objects, default, &revision)?.map(|fix| Ok((fix, objects.message(fix)?))).transpose()
    });
    let (fix, message) =
        read.await?.ok_or_else(|| Error::NotFound("it is not a commit of the default branch".into()))?;
    let (title, body) = message.split_once('\n').unwrap_or((&message, ""));
    Ok((Ticket::new(title.into(), body.trim().into(), Vec::new(), Vec::new()).map_err(Error::Invalid)?, fix))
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
