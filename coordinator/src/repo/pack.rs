//! Packs of just the objects that the other side lacks.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use bytes::Bytes;
use futures::stream::{self, StreamExt, TryStreamExt};

use super::git::Git;
use super::objects::oid;
use super::{Chunks, Kind, Mirror, Objects};
use crate::ids::ObjectId;

/// Below these, starting `git` costs more than doing the work in this process.
const FEW_OBJECTS: usize = 200;
const FEW_BYTES: u64 = 512 << 10;

impl Mirror {
    /// A pack that completes the snapshots of `wants`, and holds `also`, for a side that has those of `haves`.
    pub async fn pack(
        &self,
        wants: Vec<ObjectId>,
        haves: Vec<ObjectId>,
        also: Vec<ObjectId>,
    ) -> Result<Chunks> {
        let select = move |objects: &Objects| {
            let mut missing = objects.missing(&wants, &haves)?;
            missing.extend(also);
            Ok((objects.small_pack(&missing)?, missing))
        };
        let (small, missing) = self.with(select).await?;
        if let Some(pack) = small {
            return Ok(once(pack));
        }
        let list: String = missing.iter().map(|id| format!("{id}\n")).collect();
        let arguments =
            ["pack-objects", "--quiet", "--stdout", "--window=0", "--compression=1", "--delta-base-offset"];
        self.stream(self.git().args(arguments), once(list))
    }

    /// Everything reachable from `commit` but not from `haves`.
    pub async fn history(&self, commit: ObjectId, haves: &[ObjectId]) -> Result<Vec<ObjectId>> {
        let list = self
            .git()
            .args(["rev-list", "--objects", "--no-object-names", "--ignore-missing", &commit.to_string()])
            .args(haves.iter().map(|have| format!("^{have}")));
        Ok(self.note_failure(list.text().await)?.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    pub async fn unpack(&self, pack: Chunks) -> Result<()> {
        self.stream(self.git().args(["unpack-objects", "-q"]), pack)?.try_for_each(|_| async { Ok(()) }).await
    }

    /// The difference between two trees, as a patch that `git apply` takes.
    pub fn patch(&self, old: ObjectId, new: ObjectId) -> Result<Chunks> {
        let options = ["diff-tree", "-p", "--binary", "--no-renames", "--no-ext-diff", "--no-textconv"];
        let diff = self.git().args(options);
        self.stream(diff.args([old.to_string(), new.to_string()]), stream::empty().boxed())
    }

    /// For commands that use no remote, so that any failure marks the mirror as possibly damaged.
    fn stream(&self, git: Git, input: Chunks) -> Result<Chunks> {
        let suspect = self.suspect.clone();
        Ok(git.stream(input)?.inspect_err(move |_| suspect.store(true, Ordering::Relaxed)).boxed())
    }
}

pub fn once(bytes: impl Into<Bytes>) -> Chunks {
    stream::iter([Ok(bytes.into())]).boxed()
}

impl Objects {
    /// Stores blobs of these sizes, which lie end to end in `contents`. Many or large ones go into a pack, from
    /// which every later pack and the push copy them without compressing them again.
    pub fn write_blobs(&self, sizes: &[u64], contents: &mut impl Read) -> Result<Vec<ObjectId>> {
        if sizes.len() <= FEW_OBJECTS && sizes.iter().sum::<u64>() <= FEW_BYTES {
            let write = |size: &u64| {
                let mut content = vec![0; *size as usize];
                contents.read_exact(&mut content)?;
                self.write_blob(&content)
            };
            return sizes.iter().map(write).collect();
        }
        let import = Git::new(Arc::new(self.git.path().to_owned()))
            .args(["-c", "pack.compression=1", "-c", "fastimport.unpackLimit=0"])
            .args(["fast-import", "--quiet", "--depth=0", "--big-file-threshold=1m"]);
        let ids = import.feed(|input| {
            sizes.iter().try_for_each(|size| {
                write!(input, "blob\nmark :1\ndata {size}\n")?;
                if std::io::copy(&mut contents.by_ref().take(*size), input)? < *size {
                    return Err(std::io::ErrorKind::UnexpectedEof.into());
                }
                input.write_all(b"\nget-mark :1\n")
            })
        })?;
        Ok(ids.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    fn missing(&self, wants: &[ObjectId], haves: &[ObjectId]) -> Result<HashSet<ObjectId>> {
        let mut known: Vec<_> = haves.iter().filter_map(|have| self.tree_of(*have).ok()).collect();
        let mut missing = HashSet::new();
        for &want in wants.iter().filter(|want| !haves.contains(want)) {
            let tree = self.tree_of(want)?;
            missing.extend((tree != want).then_some(want));
            // Each folder is compared with the folders that the other side has at the same path.
            let mut folders = vec![(tree, known.clone())];
            while let Some((folder, mut theirs)) = folders.pop() {
                if theirs.contains(&folder) || !missing.insert(folder) {
                    continue;
                }
                theirs.sort();
                theirs.dedup();
                let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
                for (name, node) in theirs.iter().filter_map(|tree| self.entries(*tree).ok()).flatten() {
                    by_name.entry((name, node.kind == Kind::Folder)).or_default().push(node.id);
                }
                for (name, node) in self.entries(folder)? {
                    let theirs = by_name.remove(&(name, node.kind == Kind::Folder)).unwrap_or_default();
                    match node.kind {
                        Kind::Folder => folders.push((node.id, theirs)),
                        Kind::Submodule => {}
                        _ => missing.extend((!theirs.contains(&node.id)).then_some(node.id)),
                    }
                }
            }
            known.push(tree);
        }
        Ok(missing)
    }

    fn small_pack(&self, ids: &HashSet<ObjectId>) -> Result<Option<Vec<u8>>> {
        if ids.len() > FEW_OBJECTS || ids.iter().map(|id| self.size(*id)).sum::<Result<u64>>()? > FEW_BYTES {
            return Ok(None);
        }
        let mut builder = self.git.packbuilder()?;
        for id in ids {
            builder.insert_object(oid(*id)?, None)?;
        }
        let mut pack = git2::Buf::new();
        builder.write_buf(&mut pack)?;
        Ok(Some(pack.to_vec()))
    }
}
