//! The gate and the lanes report with no coordinator: the same code, on a local repository or file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use bstr::BString;
use serde::Serialize;

use crate::Settings;
use crate::gate::Verdict;
use crate::ids::ObjectId;
use crate::loader;
use crate::policy::{
    self, Ceiling, File, Harness, HarnessRef, LANES_PATHS, Lanes, Refusal, RepositoryDefaults, Resolved,
    document,
};
use crate::repo::Objects;

/// Judges `head` against its merge base with `base`, under the policy that `base` has.
pub fn gate(
    settings: &Settings,
    repository: &Path,
    [base, head]: [&str; 2],
    inline: Option<File>,
    lane: Option<&str>,
) -> Result<Verdict> {
    let objects = Objects::discover(repository)?;
    let (policy, head) = (objects.resolve(base)?, objects.resolve(head)?);
    let lanes = lanes_at(&objects, policy, inline, defaults_for(&settings.repositories, &objects))??;
    let lane = lanes.lane(choose_lane(&lanes, lane).map_err(anyhow::Error::msg)?)?;
    // A harness in the repository names more scripts that checks run. A pinned one is out of reach here.
    let rules = match lane.harness_ref() {
        Some(HarnessRef::Folder(folder)) => {
            let harness = loader::read_harness(&objects, policy, folder)??;
            policy::resolve(lane, Some(&harness), &settings.ceiling, None)?.plan.rules
        }
        _ => lane.rules(&settings.ceiling),
    };
    let (origin, tree) = (objects.tree_of(objects.merge_base(policy, head)?)?, objects.tree_of(head)?);
    objects.judge(&rules, &objects.diff(origin, tree)?, tree)
}

/// A clone goes by its origin's `owner/name`, as it does on the coordinator, or else by its path.
fn defaults_for<'a>(entries: &'a [RepositoryDefaults], objects: &Objects) -> &'a RepositoryDefaults {
    let path = || objects.root().canonicalize().unwrap_or_default().to_string_lossy().into_owned();
    let name = (!entries.is_empty()).then(|| objects.origin_name().unwrap_or_else(path));
    RepositoryDefaults::for_repository(entries, &name.unwrap_or_default())
}

pub(crate) fn lanes_at(
    objects: &Objects,
    commit: ObjectId,
    inline: Option<File>,
    operator: &RepositoryDefaults,
) -> Result<Result<Lanes, Refusal>> {
    let tree = objects.tree_of(commit)?;
    let nodes = LANES_PATHS.iter().map(|&name| Ok((name, objects.find(tree, name.into())?)));
    let nodes: BTreeMap<_, _> = nodes.collect::<Result<_>>()?;
    let name = match document::find(&LANES_PATHS, |name| nodes[name].is_some()) {
        Ok(name) => name,
        Err(both) => return Ok(Err(both.into())),
    };
    let Some((name, node)) = name.and_then(|name| Some((name, nodes[name]?))) else {
        return Ok(Lanes::read(None, inline, operator));
    };
    // Skipping a link here would silently drop the rules that it leads to.
    let bytes = objects.read(node.id).with_context(|| format!("cannot read {name}"))?;
    Ok(Lanes::read(Some(File { name, bytes: &bytes }), inline, operator))
}

/// The lane that was named, or else the only one.
pub(crate) fn choose_lane<'a>(lanes: &'a Lanes, named: Option<&'a str>) -> Result<&'a str, String> {
    match (named, &lanes.names().collect::<Vec<_>>()[..]) {
        (Some(name), _) | (None, &[name]) => Ok(name),
        (None, names) => Err(format!("name a lane with --lane; the lanes are {}", names.join(", "))),
    }
}

/// What `gantry lanes check` and `gantry lanes show` print.
#[derive(Default, Serialize)]
pub struct LanesReport {
    pub errors: Vec<String>,
    /// Keys and patterns that have no effect.
    pub notes: Vec<String>,
    pub lanes: BTreeMap<String, Resolved>,
}

impl LanesReport {
    pub(crate) fn failed(error: impl ToString) -> Self {
        Self { errors: error.to_string().lines().map(String::from).collect(), ..Self::default() }
    }

    /// `harness` gives `None` for one that cannot be reached from here. `files` are the repository's, if known.
    pub(crate) fn new(
        lanes: &Lanes,
        ceiling: Option<&Ceiling>,
        only: Option<&str>,
        labels: &[String],
        harness: impl Fn(&HarnessRef) -> Option<Result<Harness, Refusal>>,
        files: Option<&[BString]>,
    ) -> Self {
        let mut lint = policy::lint(lanes, ceiling, &harness);
        lint.notes.extend(files.into_iter().flat_map(|files| policy::unmatched_patterns(lanes, files)));
        let texts = |problems: Vec<policy::Problem>| problems.iter().map(ToString::to_string).collect();
        let mut report =
            Self { errors: texts(lint.errors), notes: texts(lint.notes), lanes: BTreeMap::new() };
        for name in only.map_or_else(|| lanes.names().collect(), |name| vec![name]) {
            let resolve = || {
                let lane = lanes.lane(name)?;
                let harness = lane.harness_ref().and_then(&harness).transpose()?;
                let labels = Some(labels).filter(|labels| !labels.is_empty());
                policy::resolve(lane, harness.as_ref(), ceiling.unwrap_or(&Ceiling::default()), labels)
            };
            match resolve() {
                Ok(resolved) => drop(report.lanes.insert(name.to_owned(), resolved)),
                Err(refusal) if only.is_some() && report.errors.is_empty() => {
                    report.errors.push(refusal.to_string())
                }
                Err(_) => {}
            }
        }
        report
    }

    /// For a lanes file on disk, whose repository's root is `root`. Pinned harnesses are not fetched.
    /// With no operator's settings at hand, nothing is checked against a ceiling.
    pub fn of_file(
        settings: Option<&Settings>,
        file: File,
        root: &Path,
        only: Option<&str>,
        labels: &[String],
    ) -> Self {
        let objects = Objects::discover(root).ok();
        let files = objects.as_ref().and_then(|objects| objects.tracked_files().ok());
        let entries = settings.map_or(&[][..], |settings| &settings.repositories);
        let operator = match &objects {
            Some(objects) => defaults_for(entries, objects),
            None => RepositoryDefaults::for_repository(entries, &root.to_string_lossy()),
        };
        let harness = |reference: &HarnessRef| match reference {
            HarnessRef::Folder(folder) => {
                Some(Harness::read(|path| std::fs::read(root.join(folder).join(path)).ok()))
            }
            HarnessRef::Pin { .. } => None,
        };
        Lanes::read(Some(file), None, operator).map_or_else(Self::failed, |lanes| {
            Self::new(&lanes, settings.map(|it| &it.ceiling), only, labels, harness, files.as_deref())
        })
    }
}
