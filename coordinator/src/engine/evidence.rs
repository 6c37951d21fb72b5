//! What jobs are judged by and shown, read from the repository: baselines, and a reviewer's dossier.

use std::collections::BTreeSet;
use std::sync::Arc;

use bstr::ByteSlice;
use futures::TryStreamExt;

use super::{Engine, Repository, Result};
use crate::flow::prompt::{Dossier, last_lines};
use crate::flow::{CheckStatus, Item, Reading, Role, Slot};
use crate::gate::{Class, Globs, classify, display_path};
use crate::policy::sensor::{self, BASELINE_DIR, Findings, Run, Status, Tamper};
use crate::policy::{File, Tolerance};
use crate::repo::Kind;
use crate::text::tail;

const MAX_FINDING_LINES: usize = 100;
const MAX_FINDING_BYTES: usize = 12 << 10;
const MAX_DIFF_BYTES: usize = 300 << 10;
const MAX_RECORD_BYTES: usize = 200 << 10;
const MAX_OTHER_PATHS: usize = 300;

impl Engine {
    /// `None` for a job that is no check.
    pub async fn read_check(&self, item: &Arc<Item>, role: Role, run: Run<'_>) -> Result<Option<Reading>> {
        let Some(spec) = role.check(&item.basis.plan) else { return Ok(None) };
        let Role::Check { check, .. } = role else {
            let could_run =
                sensor::judge(spec, &run, None) != Status::CouldNotRun && !sensor::lacks_dependency(&run);
            return Ok(Some(Reading::AtBase { findings: Findings::of(spec, &run), could_run }));
        };
        let committed = match self.baseline(item, &spec.name).await? {
            Ok(committed) => committed,
            Err(tamper) => return Ok(Some(Reading::Tampered(tamper.to_string()))),
        };
        let forgiven = committed.as_ref().or_else(|| item.run.at_base.get(&check)?.as_ref());
        let (status, new) = match sensor::judge(spec, &run, forgiven) {
            Status::Pass => {
                return Ok(Some(Reading::Judged {
                    status: CheckStatus::Pass,
                    findings: String::new(),
                    digest: String::new(),
                }));
            }
            // A dependency that the change itself brought in is the agent's to take back.
            Status::Fail { .. } if sensor::lacks_dependency(&run) && !changes_dependencies(item) => {
                (CheckStatus::CouldNotRun, Vec::new())
            }
            Status::Fail { new } => (CheckStatus::Fail, new),
            Status::Known => (CheckStatus::Known, Vec::new()),
            Status::Reported => (CheckStatus::Reported, Vec::new()),
            Status::CouldNotRun
                if spec.tolerance == Tolerance::Blocking && names_changed_path(item, run.output) =>
            {
                (CheckStatus::Fail, Vec::new())
            }
            Status::CouldNotRun => (CheckStatus::CouldNotRun, Vec::new()),
        };
        let text = if new.is_empty() {
            format!("{}\n(exit code {})", run.output.to_str_lossy().trim_end(), run.exit_code)
                .trim_start_matches('\n')
                .to_owned()
        } else {
            new.join("\n")
        };
        let findings = tail(&last_lines(&text, MAX_FINDING_LINES), MAX_FINDING_BYTES);
        Ok(Some(Reading::Judged { status, findings, digest: sensor::digest(&run) }))
    }

    /// What the policy commit's baseline forgives one sensor.
    async fn baseline(&self, item: &Arc<Item>, sensor: &str) -> Result<Result<Option<Findings>, Tamper>> {
        let Some(harness) = item.basis.plan.harness.clone() else { return Ok(Ok(None)) };
        let (repository, policy) = (self.repository_of(item).await?, item.basis.policy);
        repository.require(policy, None, &item.lineage.target).await?;
        let read = repository.mirror.with(move |objects| {
            let folder = objects
                .find(objects.tree_of(policy)?, BASELINE_DIR.into())?
                .filter(|node| node.kind == Kind::Folder);
            let mut files = Vec::new();
            for (path, node) in
                folder.map(|folder| objects.leaves(folder.id)).transpose()?.unwrap_or_default()
            {
                files.push((format!("{BASELINE_DIR}/{}", display_path(&path)), objects.read(node.id)?));
            }
            Ok(sensor::baseline(&harness.name, files.iter().map(|(name, bytes)| File { name, bytes })))
        });
        Ok(read.await?.map(|mut by_sensor| by_sensor.remove(sensor)))
    }

    pub async fn dossier(&self, repository: &Repository, item: &Item) -> Result<Dossier> {
        let (mut patch, mut diff) =
            (repository.mirror.patch(item.lineage.origin, item.lineage.tree)?, Vec::new());
        while diff.len() <= MAX_DIFF_BYTES
            && let Some(chunk) = patch.try_next().await?
        {
            diff.extend_from_slice(&chunk);
        }
        if diff.len() > MAX_DIFF_BYTES {
            diff.truncate(MAX_DIFF_BYTES);
            diff.extend_from_slice(b"\n[The diff is cut here. Read the rest in the checkout.]");
        }

        let (base, globs) = (item.lineage.base, item.basis.plan.review.decision_records.clone());
        let decision_records = repository.mirror.with(move |objects| {
            let leaves =
                if globs.is_empty() { Vec::new() } else { objects.leaves(objects.tree_of(base)?)? };
            let (globs, mut room, mut records) = (Globs::new(&globs), MAX_RECORD_BYTES, Vec::new());
            for (path, node) in
                leaves.into_iter().filter(|(path, node)| node.kind != Kind::Submodule && globs.matches(path))
            {
                let text = match room.checked_sub(objects.size(node.id)? as usize) {
                    Some(left) => {
                        room = left;
                        objects.read(node.id)?.to_str_lossy().into_owned()
                    }
                    None => "[Left out for length. Read it in the checkout.]".into(),
                };
                records.push((display_path(&path), text));
            }
            Ok(records)
        });

        let others = self.store.holders(&Slot::RepositoryProposals(repository.name.clone())).await?;
        let others = self.store.load_many(&others).await?;
        let open = others.iter().filter(|other| other.id != item.id && other.pull().is_some());
        let paths: BTreeSet<_> = open
            .flat_map(|other| &other.judged)
            .flat_map(|judged| &judged.verdict.paths)
            .map(|it| &it.path)
            .collect();
        Ok(Dossier {
            diff: diff.to_str_lossy().into_owned(),
            decision_records: decision_records.await?,
            other_proposals: paths.into_iter().take(MAX_OTHER_PATHS).cloned().collect(),
        })
    }
}

fn changes_dependencies(item: &Item) -> bool {
    let mut paths = item.judged.iter().flat_map(|judged| &judged.verdict.paths);
    paths.any(|it| matches!(classify(it.path.as_bytes()), Class::Manifest | Class::Lockfile))
}

/// A script that the change deleted, or wrote without its executable bit, is no fault of the image.
fn names_changed_path(item: &Item, output: &[u8]) -> bool {
    let complaint = output.trim_ascii_end().lines().next_back().unwrap_or_default();
    let is_named =
        |path: &str| ["/", " "].iter().any(|before| complaint.contains_str(format!("{before}{path}:")));
    item.judged.iter().flat_map(|judged| &judged.verdict.paths).any(|it| is_named(&it.path))
}
