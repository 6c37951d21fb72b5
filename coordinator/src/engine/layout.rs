//! What a job finds in its checkout. The same item gives the same object ids on any coordinator.

use std::sync::Arc;

use anyhow::Context;
use bstr::{BStr, BString, ByteSlice};

use super::{Engine, Repository, Result};
use crate::flow::{HarnessPlace, Item, Lineage, Role, Subject};
use crate::gate::{Class, Globs, Rules};
use crate::ids::{self, ObjectId, Time};
use crate::policy::MANIFEST_PATHS;
use crate::repo::{Difference, Edit, Kind, NewCommit, Objects};

/// How far the default branch may move before a worker has to rebuild a job's `.git`.
const EARLIER_COMMITS: usize = 8;

const INSTRUCTION_FILES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const MAX_INSTRUCTION_BYTES: usize = 48 << 10;

pub(super) type SceneKey = (ObjectId, Vec<BString>);

/// One commit as jobs see it: submodules and LFS files filled in, and the harness taken out.
pub struct Scene {
    vendored: Vec<Edit>,
    hidden: Vec<Edit>,
    anchor: ObjectId,
    anchor_tree: ObjectId,
    real_tree: ObjectId,
    earlier: Vec<ObjectId>,
    /// The repository's own instructions for agents.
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

impl Scene {
    /// Why a change at `path` cannot be carried back, if the job did not see the real thing there.
    pub(super) fn obstacle_at(&self, path: &BStr) -> Option<&'static str> {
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
pub(super) fn check_trees(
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

impl Engine {
    pub async fn scene(&self, repository: &Repository, item: &Item, commit: ObjectId) -> Result<Arc<Scene>> {
        let hidden: Vec<BString> = item
            .basis
            .plan
            .harness_folders
            .iter()
            .flat_map(|folder| harness_paths(folder))
            .map(Into::into)
            .collect();
        let build = || async {
            let vendored = self.vendored(repository, commit).await?;
            let hidden = hidden.iter().map(|path| (path.clone(), None)).collect();
            let scene = repository.mirror.with(move |objects| {
                let real_tree = objects.tree_of(commit)?;
                let (earlier, instructions) = (Vec::new(), instructions(objects, real_tree)?);
                let mut scene = Scene {
                    vendored,
                    hidden,
                    anchor: commit,
                    anchor_tree: real_tree,
                    real_tree,
                    earlier,
                    instructions,
                };
                scene.anchor = scene.anchor_of(objects, commit)?;
                scene.anchor_tree = objects.tree_of(scene.anchor)?;
                let ancestors = objects.ancestors(commit).take(EARLIER_COMMITS);
                scene.earlier =
                    ancestors.map(|ancestor| scene.anchor_of(objects, ancestor)).collect::<Result<_, _>>()?;
                Ok(scene)
            });
            Ok(Arc::new(scene.await?))
        };
        repository.scenes.get((commit, hidden.clone()), build).await
    }

    /// The scene that a job of the item works in. A merge or a train may move pins that the parent has.
    pub(super) async fn present_scene(
        &self,
        repository: &Repository,
        item: &Item,
        role: Role,
    ) -> Result<Arc<Scene>> {
        let Lineage { parent, origin, tree, merged, .. } = item.lineage;
        // Outside a train, `tree` is an agent's, and may not say where the coordinator fetches from.
        let has_cars = item.train.is_some() && !matches!(role, Role::BaseCheck { .. });
        let newer = if has_cars { Some(tree) } else { merged.map(|_| origin) };
        let commit = match newer {
            Some(tree) => repository.mirror.with(move |objects| stand_in(objects, tree, parent)).await?,
            None => parent,
        };
        self.scene(repository, item, commit).await
    }

    pub async fn layout(&self, repository: &Repository, item: &Arc<Item>, role: Role) -> Result<Layout> {
        let scene = self.present_scene(repository, item, role).await?;
        if let (Role::FixTests { .. }, Some(shadow)) = (role, item.shadow()) {
            repository.require(shadow.fix, None, &item.lineage.target).await?;
        }
        let is_check = role.check(&item.basis.plan).is_some();
        let (head, tree) = if !is_check && item.lineage.tree == scene.real_tree {
            (scene.anchor, scene.anchor_tree)
        } else {
            let (scene, item) = (scene.clone(), item.clone());
            repository.mirror.with(move |objects| head_and_tree(objects, &scene, &item, role)).await?
        };
        Ok(Layout {
            head,
            tree,
            anchor: scene.anchor,
            earlier: scene.earlier.clone(),
            harness: if is_check { self.harness_tree(repository, item).await? } else { None },
            setup: self.setup(repository, item).await?,
        })
    }

    async fn harness_tree(&self, repository: &Repository, item: &Item) -> Result<Option<ObjectId>> {
        let Some(harness) = item.basis.harness.clone() else { return Ok(None) };
        self.require_harness(repository, item).await?;
        let folder =
            if let HarnessPlace::Folder(folder) = &harness.place { folder.clone() } else { String::new() };
        // A harness at the root is the whole repository, which is worth sending only to a check that reads it.
        let is_read = item.basis.plan.checks.iter().any(|check| check.command.contains("YNH_HARNESS_DIR"));
        let tree = repository.mirror.with(move |objects| {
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

    async fn setup(&self, repository: &Repository, item: &Arc<Item>) -> Result<Option<SetupPlan>> {
        let environment = &item.basis.plan.environment;
        if environment.setup.is_empty() {
            return Ok(None);
        }
        let (globs, scene) =
            (environment.lockfile_globs(), self.scene(repository, item, item.lineage.base).await?);
        let mut commit = scene.anchor;
        if item.run.dependencies {
            let (item, globs) = (item.clone(), Globs::new(&globs));
            let with_manifests = repository.mirror.with(move |objects| {
                let changes = objects.diff(item.lineage.origin, item.lineage.tree)?.into_iter();
                let manifests: Vec<_> =
                    changes.filter(|it| globs.matches(&it.path)).map(|it| (it.path, it.new)).collect();
                stand_in(objects, objects.edit(scene.anchor_tree, &manifests)?, scene.anchor)
            });
            commit = with_manifests.await?;
        }
        let matcher = Globs::new(&globs);
        let list = repository.mirror.with(move |objects| {
            let lockfiles = objects
                .leaves(objects.tree_of(commit)?)?
                .into_iter()
                .filter(|(path, _)| matcher.matches(path));
            Ok(ids::digest(format!(
                "{:?}",
                lockfiles.map(|(path, node)| (path, node.id)).collect::<Vec<_>>()
            )))
        });
        let lockfiles = repository.lockfiles.get((commit, globs), || async { Ok(list.await?) }).await?;
        // What an agent's manifests install is never shared with another item.
        let owner = item.run.dependencies.then_some(item.id);
        // A set-up that ran on later code could hold a shadow attempt's fix, in a build cache for one.
        let past = item.shadow().map(|shadow| shadow.base);
        let key = ids::digest(
            serde_json::json!([environment.setup, environment.hosts, lockfiles, owner, past]).to_string(),
        );
        Ok(Some(SetupPlan { key, commit }))
    }
}

fn head_and_tree(
    objects: &Objects,
    scene: &Scene,
    item: &Item,
    role: Role,
) -> anyhow::Result<(ObjectId, ObjectId)> {
    let lineage = &item.lineage;
    let checked = match role {
        Role::BaseCheck { .. } => lineage.origin,
        Role::FixTests { on, .. } => with_fix_tests(objects, item, on)?,
        Role::Check { tree, .. } if objects.has(tree) => tree,
        Role::Check { tree, .. } => {
            check_trees(
                objects,
                &item.basis.plan.rules,
                &objects.diff(lineage.origin, lineage.tree)?,
                lineage.tree,
            )?;
            tree
        }
        _ => return Ok((scene.anchor, scene.for_agents(objects, lineage.tree)?)),
    };
    let tree = objects.edit(checked, &scene.vendored)?;
    Ok((stand_in(objects, tree, scene.anchor)?, tree))
}

/// The subject with exactly the tests and check settings that the human fix has.
fn with_fix_tests(objects: &Objects, item: &Item, subject: Subject) -> anyhow::Result<ObjectId> {
    let fix = objects.tree_of(item.shadow().context("the item is no shadow attempt")?.fix)?;
    let tree = match subject {
        Subject::Base => item.lineage.origin,
        Subject::Fix => fix,
        Subject::Attempt => item.lineage.tree,
    };
    let [_, with_tests] = check_trees(objects, &item.basis.plan.rules, &objects.diff(fix, tree)?, tree)?;
    Ok(with_tests)
}

fn instructions(objects: &Objects, tree: ObjectId) -> anyhow::Result<String> {
    let mut texts = Vec::new();
    for name in INSTRUCTION_FILES {
        texts.extend(objects.file(tree, name)?.map(|bytes| bytes.to_str_lossy().into_owned()));
    }
    texts.dedup();
    let mut text = texts.join("\n\n");
    text.truncate(text.floor_char_boundary(MAX_INSTRUCTION_BYTES));
    Ok(text)
}
