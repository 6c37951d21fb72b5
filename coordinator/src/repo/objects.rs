//! Reading and writing git objects, byte for byte: no attribute, filter or line-ending rule applies.

use std::path::Path;

use anyhow::{Context, Result};
use bstr::{BStr, BString, ByteSlice};
use git2::{ObjectType, Oid, Repository};

use crate::ids::{ObjectId, Time};

/// The name and address on Gantry's commits.
const AUTHOR: &str = "Gantry <gantry@noreply.invalid>";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Folder,
    File,
    Executable,
    Link,
    Submodule,
}

impl Kind {
    pub(super) fn from_mode(mode: u32) -> Self {
        match mode & 0o170_000 {
            0o040_000 => Self::Folder,
            0o120_000 => Self::Link,
            0o160_000 => Self::Submodule,
            _ if mode & 0o100 != 0 => Self::Executable,
            _ => Self::File,
        }
    }

    pub(super) fn mode(self) -> &'static str {
        match self {
            Self::Folder => "40000",
            Self::File => "100644",
            Self::Executable => "100755",
            Self::Link => "120000",
            Self::Submodule => "160000",
        }
    }
}

/// What a tree holds under one name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub kind: Kind,
    pub id: ObjectId,
}

/// The parts of a commit. Equal parts give an equal id, on any coordinator.
pub struct NewCommit<'a> {
    pub tree: ObjectId,
    pub parents: &'a [ObjectId],
    pub message: &'a str,
    pub time: Time,
}

/// One thread's handle on a repository's objects.
pub struct Objects {
    pub(super) git: Repository,
}

impl Objects {
    /// Opens the repository that holds `path`.
    pub fn discover(path: &Path) -> Result<Self> {
        let git = Repository::discover(path).map_err(|error| {
            anyhow::anyhow!("cannot open {} as a git repository: {}", path.display(), error.message())
        })?;
        Ok(Self { git })
    }

    pub(super) fn open_bare(path: &Path) -> Result<Self> {
        Ok(Self { git: Repository::open_bare(path)? })
    }

    /// The top of the work tree, or the repository itself if it is bare.
    pub fn root(&self) -> &Path {
        self.git.workdir().unwrap_or(self.git.path())
    }

    pub fn origin_url(&self) -> Option<String> {
        self.git.config().ok()?.get_string("remote.origin.url").ok()
    }

    /// The `owner/name` at the end of the address of `origin`, if that is on another machine.
    pub fn origin_name(&self) -> Option<String> {
        let url = self.origin_url().filter(|url| !super::is_local(url))?;
        let mut parts = url.trim_end_matches('/').trim_end_matches(".git").rsplit(['/', ':']);
        let (name, owner) = parts.next().zip(parts.next())?;
        Some(format!("{owner}/{name}"))
    }

    /// The paths in a work tree's index.
    pub fn tracked_files(&self) -> Result<Vec<BString>> {
        Ok(self.git.index()?.iter().map(|entry| entry.path.into()).collect())
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.git.odb().is_ok_and(|odb| oid(id).is_ok_and(|id| odb.exists(id)))
    }

    pub fn resolve(&self, revision: &str) -> Result<ObjectId> {
        let commit = self.git.revparse_single(revision).and_then(|object| object.peel_to_commit());
        let unknown = || format!("`{revision}` is not a commit here; fetch it first");
        object_id(commit.ok().with_context(unknown)?.id())
    }

    /// The tree of a commit, or the tree itself.
    pub fn tree_of(&self, id: ObjectId) -> Result<ObjectId> {
        let object = self.git.find_object(oid(id)?, None)?;
        object_id(object.as_commit().map_or(object.id(), git2::Commit::tree_id))
    }

    /// A commit's first parent, its first parent, and so on.
    pub fn ancestors(&self, commit: ObjectId) -> impl Iterator<Item = ObjectId> {
        let parent =
            |id: &ObjectId| object_id(self.git.find_commit(oid(*id).ok()?).ok()?.parent_id(0).ok()?).ok();
        std::iter::successors(Some(commit), parent).skip(1).take_while(|id| self.has(*id))
    }

    pub fn message(&self, commit: ObjectId) -> Result<String> {
        Ok(self.git.find_commit(oid(commit)?)?.message_bytes().to_str_lossy().into_owned())
    }

    pub fn merge_base(&self, one: ObjectId, other: ObjectId) -> Result<ObjectId> {
        let base = self.git.merge_base(oid(one)?, oid(other)?);
        object_id(base.ok().with_context(|| format!("{one} and {other} share no history; fetch more of it"))?)
    }

    /// Whether `commit` is `ancestor` or descends from it.
    pub fn contains(&self, commit: ObjectId, ancestor: ObjectId) -> Result<bool> {
        Ok(commit == ancestor || self.git.graph_descendant_of(oid(commit)?, oid(ancestor)?)?)
    }

    /// Whether a commit that `head` has and `other` lacks has this line in its message.
    pub fn says(&self, head: ObjectId, other: ObjectId, line: &str) -> Result<bool> {
        let mut walk = self.git.revwalk()?;
        walk.push(oid(head)?)?;
        walk.hide(oid(other)?)?;
        for commit in walk {
            if self.git.find_commit(commit?)?.message_bytes().contains_str(line) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn size(&self, id: ObjectId) -> Result<u64> {
        Ok(self.git.odb()?.read_header(oid(id)?)?.0 as u64)
    }

    pub fn read(&self, id: ObjectId) -> Result<Vec<u8>> {
        Ok(self.git.odb()?.read(oid(id)?)?.data().to_vec())
    }

    pub fn entries(&self, tree: ObjectId) -> Result<Vec<(BString, Node)>> {
        let tree = self.git.find_tree(oid(tree)?)?;
        tree.iter().map(|entry| Ok((entry.name_bytes().into(), node(&entry)?))).collect()
    }

    /// What lies at `path`, following no link. The empty path is the tree itself.
    pub fn find(&self, tree: ObjectId, path: &BStr) -> Result<Option<Node>> {
        let mut found = Node { kind: Kind::Folder, id: tree };
        for name in path.split_str("/").filter(|name| !matches!(*name, b"" | b".")) {
            if found.kind != Kind::Folder {
                return Ok(None);
            }
            let folder = self.git.find_tree(oid(found.id)?)?;
            let Some(entry) = folder.get_name_bytes(name).filter(|_| !name.contains(&0)) else {
                return Ok(None);
            };
            found = node(&entry)?;
        }
        Ok(Some(found))
    }

    /// The content of the regular file at `path`.
    pub fn file(&self, tree: ObjectId, path: &str) -> Result<Option<Vec<u8>>> {
        regular(self.find(tree, path.into())?).map(|node| self.read(node.id)).transpose()
    }

    pub fn write_blob(&self, content: &[u8]) -> Result<ObjectId> {
        self.write(ObjectType::Blob, content)
    }

    pub fn write_commit(&self, commit: &NewCommit<'_>) -> Result<ObjectId> {
        let NewCommit { tree, parents, message, time } = commit;
        let parents: String = parents.iter().map(|parent| format!("parent {parent}\n")).collect();
        let signature = format!("{AUTHOR} {} +0000", time.0 / 1000);
        let text = format!("tree {tree}\n{parents}author {signature}\ncommitter {signature}\n\n{message}");
        self.write(ObjectType::Commit, text.as_bytes())
    }

    pub(super) fn write(&self, kind: ObjectType, content: &[u8]) -> Result<ObjectId> {
        object_id(self.git.odb()?.write(kind, content)?)
    }
}

pub(super) fn node(entry: &git2::TreeEntry<'_>) -> Result<Node> {
    Ok(Node { kind: Kind::from_mode(entry.filemode() as u32), id: object_id(entry.id())? })
}

/// The node, if it is a regular file.
pub(super) fn regular(node: Option<Node>) -> Option<Node> {
    node.filter(|node| matches!(node.kind, Kind::File | Kind::Executable))
}

pub(super) fn oid(id: ObjectId) -> Result<Oid> {
    Ok(Oid::from_bytes(&id.0)?)
}

pub(super) fn object_id(id: Oid) -> Result<ObjectId> {
    let unsupported = "the repository uses SHA-256 object ids, and Gantry reads only SHA-1 repositories";
    id.as_bytes().try_into().ok().map(ObjectId).context(unsupported)
}
