//! The throwaway `.git` that a job finds. The worker writes it and never reads it.

use std::{collections::HashMap, ffi::CString, io, sync::Arc};

use super::{
    Owner,
    extra::{Body, Extra},
    record::{Folder, Node, Origin, Stamp},
};
use crate::disk::NANOS_PER_SECOND;
use crate::source::{Hasher, Id, Mode, Pack, Reader, Revision, TreeEntry};

/// A larger index goes without its checksum, as with git's `feature.manyFiles`: hashing it would be most of the
/// cost of starting a job.
const MAX_SUMMED_INDEX: usize = 1 << 20;
/// An index entry has 12 bits for the length of its path.
const MAX_STATED_PATH_BYTES: usize = 0xfff;

const CONFIG: &str = "[core]
\trepositoryformatversion = 0
\tbare = false
\tfilemode = true
[gc]
\tauto = 0
[maintenance]
\tauto = false
[user]
\tname = Gantry
\temail = gantry@localhost
";

/// Keeps git from seeing a change where the worker's exact bytes differ from what it would have written.
const ATTRIBUTES: &str = "* -text -eol -ident -filter -working-tree-encoding\n";

pub fn layout(revision: &Revision, packs: &[Arc<Pack>], index: Vec<u8>) -> io::Result<Extra> {
    let folder = |children: Vec<(&std::ffi::CStr, Extra)>| {
        Extra::folder(children.into_iter().map(|(name, child)| (name.into(), child)))
    };
    let mut pack_files = Vec::new();
    for pack in packs {
        for (suffix, path) in [("pack", &pack.objects), ("idx", &pack.index)] {
            let name = CString::new(format!("pack-{}.{suffix}", pack.name))?;
            pack_files.push((name, Extra::new((), Body::Copy(path.to_path_buf()))));
        }
    }
    let head = || Extra::text(format!("{}\n", revision.head));
    let mut top = vec![
        (c"HEAD", Extra::text("ref: refs/heads/gantry\n".into())),
        (c"config", Extra::text(CONFIG.into())),
        (c"index", Extra::new(fastrand::u64(..), Body::Bytes(index))),
        (c"info", folder(vec![(c"attributes", Extra::text(ATTRIBUTES.into()))])),
        (c"objects", folder(vec![(c"pack", Extra::folder(pack_files))])),
        (c"refs", folder(vec![(c"heads", folder(vec![(c"gantry", head())]))])),
    ];
    top.extend((!revision.history).then(|| (c"shallow", head())));
    Ok(folder(top))
}

/// An index of `tree`. Files that the record has with the same content carry their stamps, so git need not read them.
pub fn index(reader: &mut Reader, tree: Id, record: &Folder, owner: Owner) -> io::Result<Vec<u8>> {
    let mut index = Index { bytes: b"DIRC\0\0\0\x02\0\0\0\0".to_vec(), count: 0, path: Vec::new(), owner };
    index.add_tree(reader, tree, Some(record))?;
    let Index { mut bytes, count, .. } = index;
    bytes[8..12].copy_from_slice(&count.to_be_bytes());
    let sum =
        if bytes.len() > MAX_SUMMED_INDEX { [0; 20] } else { Hasher::default().with(&bytes).finish().0 };
    bytes.extend(sum);
    Ok(bytes)
}

struct Index {
    bytes: Vec<u8>,
    count: u32,
    /// Of the folder being added, with a slash at its end.
    path: Vec<u8>,
    owner: Owner,
}

impl Index {
    fn add_tree(&mut self, reader: &mut Reader, tree: Id, record: Option<&Folder>) -> io::Result<()> {
        let entries = record.iter().flat_map(|folder| &folder.entries);
        let mut recorded = entries.map(|entry| (entry.name.to_bytes(), &entry.node));
        if record.is_some_and(|folder| folder.contents.tracked == Some((Mode::Folder, tree))) {
            return recorded.try_for_each(|(name, node)| {
                let tracked = match node {
                    Node::File(Origin::Tracked(mode, id), _) => Some((*mode, *id)),
                    Node::File(..) => None,
                    Node::Folder(folder) => folder.contents.tracked,
                };
                let Some((mode, id)) = tracked else { return Ok(()) };
                self.add(reader, TreeEntry { name, mode, id }, Some(node))
            });
        }
        let recorded: HashMap<_, _> = recorded.collect();
        for entry in reader.read(tree)?.entries()? {
            self.add(reader, entry, recorded.get(entry.name).copied())?;
        }
        Ok(())
    }

    fn add(&mut self, reader: &mut Reader, entry: TreeEntry, node: Option<&Node>) -> io::Result<()> {
        let TreeEntry { name, mode, id } = entry;
        let folder_length = self.path.len();
        self.path.extend_from_slice(name);
        match (mode, node) {
            (Mode::Folder, _) if self.path.len() > libc::PATH_MAX as usize => {
                return Err(io::Error::new(io::ErrorKind::InvalidFilename, "a path is too long"));
            }
            (Mode::Folder, node) => {
                self.path.push(b'/');
                let record = if let Some(Node::Folder(folder)) = node { Some(&**folder) } else { None };
                self.add_tree(reader, id, record)?;
            }
            (_, Some(Node::File(origin, stamp))) if *origin == Origin::Tracked(mode, id) => {
                self.push(mode, id, *stamp)
            }
            _ => self.push(mode, id, Stamp::default()),
        }
        self.path.truncate(folder_length);
        Ok(())
    }

    fn push(&mut self, mode: Mode, id: Id, stamp: Stamp) {
        let start = self.bytes.len();
        let split = |time: i64| ((time / NANOS_PER_SECOND) as u32, (time % NANOS_PER_SECOND) as u32);
        let (changed, modified, Owner { uid, gid }) =
            (split(stamp.changed), split(stamp.modified), self.owner);
        let (device, inode, size) = (0, stamp.inode as u32, stamp.size as u32);
        let words =
            [changed.0, changed.1, modified.0, modified.1, device, inode, mode as u32, uid, gid, size];
        self.bytes.extend_from_slice(words.map(u32::to_be_bytes).as_flattened());
        self.bytes.extend_from_slice(&id.0);
        self.bytes.extend_from_slice(&(self.path.len().min(MAX_STATED_PATH_BYTES) as u16).to_be_bytes());
        self.bytes.extend_from_slice(&self.path);
        self.bytes.resize(start + (self.bytes.len() - start + 1).next_multiple_of(8), 0);
        self.count += 1;
    }
}
