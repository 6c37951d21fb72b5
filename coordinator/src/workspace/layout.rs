//! What a job finds in its checkout. The same item gives the same object ids on any coordinator.

use std::sync::Arc;

use anyhow::Context;
use bstr::{BStr, BString, ByteSlice};

use super::{Workspace, vendored};
use crate::error::Result;
use crate::flow::{HarnessPlace, HarnessSource, Item, JobRole, Lineage, Subject};
use crate::gate::{Class, Globs, Rules};
use crate::ids::{self, ObjectId, Time};
use crate::policy::MANIFEST_PATHS;
use crate::repo::{Difference, Edit, Kind, NewCommit, Objects};

/// How far the default branch may move before a worker has to rebuild a job's `.git`.
const EARLIER_COMMITS: usize = 8;

const INSTRUCTION_FILES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const MAX_INSTRUCTION_BYTES: usize = 48 << 10;

pub(super) type ViewKey = (ObjectId, Vec<BString>);

/// One commit as jobs see it: submodules and LFS files filled in, and the harness taken out.
pub struct CheckoutView {
    vendored: Vec<Edit>,
    hidden: Vec<Edit>,
    anchor: ObjectId,
    anchor_tree: ObjectId,
    real_tree: ObjectId,
    earlier: Vec<ObjectId>,
    /// The repository's own instructions for agents, and its template for pull requests.
    pub instructions: String,
}

pub struct Layout {
    pub head: ObjectId,
    pub tree: ObjectId,
    pub anchor: ObjectId,
    pub earlier: Vec<ObjectId>,
    pub harness: Option<ObjectId>,
    pub setup: Option<SetupPlan>,
}

pub struct SetupPlan {
    pub key: String,
    pub commit: ObjectId,
}

impl Layout {
    /// Every snapshot that the job's worker may fetch.
    pub fn snapshots(&self) -> Vec<ObjectId> {
        let optional = self.harness.into_iter().chain(self.setup.as_ref().map(|setup| setup.commit));
        [self.anchor, self.head, self.tree].into_iter().chain(optional).collect()
    }
}

impl CheckoutView {
    /// Why a change at `path` cannot be carried back, if the job did not see the real thing there.
    pub(super) fn unwritable_at(&self, path: &BStr) -> Option<&'static str> {
        let covers = |edit: &&Edit| {
            path.strip_prefix(edit.0.as_slice()).is_some_and(|rest| rest.is_empty() || rest[0] == b'/')
        };
        match self.vendored.iter().find(covers) {
            Some((_, Some(node))) if node.kind == Kind::Folder => Some("it lies in a submodule"),
            Some(_) => Some("it is stored in Git LFS"),
            None => self.hidden.iter().find(covers).map(|_| "it lies in the harness"),
        }
    }

    fn for_agents(&self, objects: &Objects, tree: ObjectId) -> anyhow::Result<ObjectId> {
        objects.edit(objects.edit(tree, &self.vendored)?, &self.hidden)
    }

    fn anchor_of(&self, objects: &Objects, commit: ObjectId) -> anyhow::Result<ObjectId> {
        let real = objects.tree_of(commit)?;
        let seen = self.for_agents(objects, real)?;
        if seen == real { Ok(commit) } else { stand_in(objects, seen, commit) }
    }
}

/// What belongs to a harness in `folder`. At the root, that is just the folders of its manifests.
fn harness_paths(folder: &str) -> Vec<String> {
    match folder {
        "" => MANIFEST_PATHS.iter().filter_map(|path| Some(path.rsplit_once('/')?.0.to_owned())).collect(),
        folder => vec![folder.to_owned()],
    }
}

/// A commit that exists only to be a job's `HEAD`.
fn stand_in(objects: &Objects, tree: ObjectId, parent: ObjectId) -> anyhow::Result<ObjectId> {
    objects.write_commit(&NewCommit {
        tree,
        parents: &[parent],
        message: "Gantry's working copy\n",
        time: Time(0),
    })
}

/// The trees that checks run on: the candidate with the base's check settings, and with its tests too.
pub fn check_trees(
    objects: &Objects,
    rules: &Rules,
    changes: &[Difference],
    candidate: ObjectId,
) -> anyhow::Result<[ObjectId; 2]> {
    let class = |change: &Difference| {
        let [old, new] = [change.old, change.new].map(|node| node.map(|node| node.kind.into()));
        rules.classify_change(&change.path, old, new)
    };
    let restored = |classes: &[Class]| {
        let changes = changes.iter().filter(|change| classes.contains(&class(change)));
        objects.edit(candidate, &changes.map(|change| (change.path.clone(), change.old)).collect::<Vec<_>>())
    };
    Ok([restored(&[Class::CheckConfig])?, restored(&[Class::CheckConfig, Class::Test])?])
}

impl Workspace {
    /// Fetches all that a job's checkout needs from any remote. It is kept, so a second call is quick.
    pub async fn prefetch(&self, item: &Item, role: JobRole) -> Result<()> {
        self.current_view(item, role).await?;
        self.view(item, item.lineage.base).await?;
        match item.policy.harness.as_ref().filter(|_| role.is_check()) {
            Some(harness) => self.require_harness(harness, item).await,
            None => Ok(()),
        }
    }

    async fn require_harness(&self, harness: &HarnessSource, item: &Item) -> Result<()> {
        match &harness.place {
            HarnessPlace::Pin { url, reference } => self.require_pin(url, reference, harness.commit).await,
            HarnessPlace::Folder(_) => self.require(harness.commit, None, &item.lineage.target).await,
        }
    }

    pub async fn view(&self, item: &Item, commit: ObjectId) -> Result<Arc<CheckoutView>> {
        let folders = item.policy.plan.harness_folders.iter();
        let hidden: Vec<BString> = folders.flat_map(|folder| harness_paths(folder)).map(Into::into).collect();
        let build = || async {
            let vendored = vendored::vendored(self, commit).await?;
            let hidden = hidden.iter().map(|path| (path.clone(), None)).collect();
            let view = self.git(move |objects| {
                let real_tree = objects.tree_of(commit)?;
                let (earlier, instructions) = (Vec::new(), instructions(objects, real_tree)?);
                let mut view = CheckoutView {
                    vendored,
                    hidden,
                    anchor: commit,
                    anchor_tree: real_tree,
                    real_tree,
                    earlier,
                    instructions,
                };
                view.anchor = view.anchor_of(objects, commit)?;
                view.anchor_tree = objects.tree_of(view.anchor)?;
                let ancestors = objects.ancestors(commit).take(EARLIER_COMMITS);
                view.earlier =
                    ancestors.map(|ancestor| view.anchor_of(objects, ancestor)).collect::<Result<_, _>>()?;
                Ok(view)
            });
            Ok(Arc::new(view.await?))
        };
        self.views.get((commit, hidden.clone()), build).await
    }

    /// The view that a job of the item works in. A merge or a train may move pins that the parent has.
    pub(super) async fn current_view(&self, item: &Item, role: JobRole) -> Result<Arc<CheckoutView>> {
        let Lineage { parent, baseline_tree, tree, merged, .. } = item.lineage;
        // An agent's tree may not say where the coordinator fetches from.
        let is_approved = item.kind.has_approved_tree() && !matches!(role, JobRole::BaseCheck { .. });
        let newer = if is_approved { Some(tree) } else { merged.map(|_| baseline_tree) };
        let commit = match newer {
            Some(tree) => self.git(move |objects| stand_in(objects, tree, parent)).await?,
            None => parent,
        };
        self.view(item, commit).await
    }

    pub async fn layout(&self, item: &Arc<Item>, role: JobRole) -> Result<Layout> {
        let view = self.current_view(item, role).await?;
        if let (JobRole::FixTests { .. }, Some(shadow)) = (role, item.kind.shadow_attempt()) {
            self.require(shadow.fix, None, &item.lineage.target).await?;
        }
        let is_check = role.is_check();
        let (head, tree) = if !is_check && item.lineage.tree == view.real_tree {
            (view.anchor, view.anchor_tree)
        } else {
            let (view, item) = (view.clone(), item.clone());
            self.git(move |objects| head_and_tree(objects, &view, &item, role)).await?
        };
        Ok(Layout {
            head,
            tree,
            anchor: view.anchor,
            earlier: view.earlier.clone(),
            harness: if is_check { self.harness_tree(item).await? } else { None },
            setup: self.setup(item).await?,
        })
    }

    async fn harness_tree(&self, item: &Item) -> Result<Option<ObjectId>> {
        let Some(harness) = item.policy.harness.clone() else { return Ok(None) };
        self.require_harness(&harness, item).await?;
        let folder =
            if let HarnessPlace::Folder(folder) = &harness.place { folder.clone() } else { String::new() };
        // A harness at the root is the whole repository, which is worth sending only to a check that reads it.
        let is_read = crate::policy::ynf::reads_harness_dir(&item.policy.plan);
        let tree = self.git(move |objects| {
            let root = objects.tree_of(harness.commit)?;
            let found =
                objects.find(root, folder.as_str().into())?.context("the harness's folder is gone")?.id;
            if is_read || found != root || !matches!(harness.place, HarnessPlace::Folder(_)) {
                return Ok(found);
            }
            let own = harness_paths(&folder)
                .into_iter()
                .map(|path| Ok((path.as_str().into(), objects.find(root, path.as_str().into())?)));
            objects.edit(objects.empty_tree()?, &own.collect::<anyhow::Result<Vec<_>>>()?)
        });
        Ok(Some(tree.await?))
    }

    async fn setup(&self, item: &Arc<Item>) -> Result<Option<SetupPlan>> {
        let environment = &item.policy.plan.environment;
        if environment.setup.is_empty() {
            return Ok(None);
        }
        let (globs, view) = (environment.lockfile_globs(), self.view(item, item.lineage.base).await?);
        let mut commit = view.anchor;
        if item.carryover.dependencies {
            let (item, globs) = (item.clone(), Globs::new(&globs));
            let with_manifests = self.git(move |objects| {
                let changes = objects.diff(item.lineage.baseline_tree, item.lineage.tree)?.into_iter();
                let manifests: Vec<_> =
                    changes.filter(|it| globs.matches(&it.path)).map(|it| (it.path, it.new)).collect();
                stand_in(objects, objects.edit(view.anchor_tree, &manifests)?, view.anchor)
            });
            commit = with_manifests.await?;
        }
        let matcher = Globs::new(&globs);
        let list = self.git(move |objects| {
            let files = objects.leaves(objects.tree_of(commit)?)?.into_iter();
            let lockfiles =
                files.filter(|(path, _)| matcher.matches(path)).map(|(path, node)| (path, node.id));
            Ok(ids::digest(format!("{:?}", Vec::from_iter(lockfiles))))
        });
        let lockfiles = self.lockfiles.get((commit, globs), || list).await?;
        // What an agent's manifests install is never shared with another item.
        let owner = item.carryover.dependencies.then_some(item.id);
        // A set-up that ran on later code could hold a shadow attempt's fix, in a build cache for one.
        let past = item.kind.shadow_attempt().map(|shadow| shadow.base);
        let key = ids::digest(
            serde_json::json!([environment.setup, environment.hosts, lockfiles, owner, past]).to_string(),
        );
        Ok(Some(SetupPlan { key, commit }))
    }
}

fn head_and_tree(
    objects: &Objects,
    view: &CheckoutView,
    item: &Item,
    role: JobRole,
) -> anyhow::Result<(ObjectId, ObjectId)> {
    let lineage = &item.lineage;
    let checked = match role {
        JobRole::BaseCheck { .. } => lineage.baseline_tree,
        JobRole::FixTests { on, .. } => with_fix_tests(objects, item, on)?,
        JobRole::Check { tree, .. } if objects.has(tree) => tree,
        JobRole::Check { tree, .. } => {
            // Another coordinator gated it. Building the check trees again gives the same ids.
            let changes = objects.diff(lineage.baseline_tree, lineage.tree)?;
            check_trees(objects, &item.policy.plan.rules, &changes, lineage.tree)?;
            tree
        }
        _ => return Ok((view.anchor, view.for_agents(objects, lineage.tree)?)),
    };
    let tree = objects.edit(checked, &view.vendored)?;
    Ok((stand_in(objects, tree, view.anchor)?, tree))
}

/// The subject with exactly the tests and check settings that the human fix has.
fn with_fix_tests(objects: &Objects, item: &Item, subject: Subject) -> anyhow::Result<ObjectId> {
    let fix = objects.tree_of(item.kind.shadow_attempt().context("the item is no shadow attempt")?.fix)?;
    let tree = match subject {
        Subject::Base => item.lineage.baseline_tree,
        Subject::Fix => fix,
        Subject::Attempt => item.lineage.tree,
    };
    let [_, with_tests] = check_trees(objects, &item.policy.plan.rules, &objects.diff(fix, tree)?, tree)?;
    Ok(with_tests)
}

/// From the places where GitHub or Gitea looks for it.
fn pull_template(objects: &Objects, tree: ObjectId) -> anyhow::Result<Option<String>> {
    for folder in [".gitea/", ".github/", "", "docs/"] {
        for name in ["pull_request_template.md", "PULL_REQUEST_TEMPLATE.md"] {
            if let Some(bytes) = objects.file(tree, &format!("{folder}{name}"))? {
                return Ok(Some(bytes.to_str_lossy().into_owned()));
            }
        }
    }
    Ok(None)
}

fn instructions(objects: &Objects, tree: ObjectId) -> anyhow::Result<String> {
    let mut texts = Vec::new();
    for name in INSTRUCTION_FILES {
        texts.extend(objects.file(tree, name)?.map(|bytes| bytes.to_str_lossy().into_owned()));
    }
    texts.dedup();
    texts.extend(pull_template(objects, tree)?.map(|template| crate::flow::prompt::pull_template(&template)));
    let mut text = texts.join("\n\n");
    text.truncate(text.floor_char_boundary(MAX_INSTRUCTION_BYTES));
    Ok(text)
}
