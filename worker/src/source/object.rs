//! Git's objects, as far as a checkout needs them.

use std::{fmt, io, str::FromStr};

use bstr::ByteSlice;
use sha1::{Digest, Sha1};

/// An error that fetching the cache anew may cure.
pub fn corrupt(what: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the source is damaged: {what}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub [u8; 20]);

impl Id {
    /// Git knows this tree without storing it, so a pack may leave it out.
    pub const EMPTY_TREE: Self =
        Self(*b"\x4b\x82\x5d\xc6\x42\xcb\x6e\xb9\xa0\x60\xe5\x4b\xf8\xd6\x92\x88\xfb\xee\x49\x04");

    fn from_hex(digits: &[u8]) -> io::Result<Self> {
        let mut id = [0; 20];
        hex::decode_to_slice(digits, &mut id)
            .map_err(|_| io::Error::other(format!("{:?} is not an object id", digits.as_bstr())))?;
        Ok(Self(id))
    }
}

impl FromStr for Id {
    type Err = io::Error;

    fn from_str(digits: &str) -> io::Result<Self> {
        Self::from_hex(digits.as_bytes())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// The SHA-1 of what is written to it.
#[derive(Default)]
pub struct Hasher(Sha1);

impl Hasher {
    /// Takes an object's content, and gives its id.
    pub fn object(kind: Kind, size: u64) -> Self {
        Self::default().with(format!("{kind} {size}\0").as_bytes())
    }

    pub fn with(mut self, bytes: &[u8]) -> Self {
        self.0.update(bytes);
        self
    }

    pub fn finish(self) -> Id {
        Id(self.0.finalize().into())
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Numbered as in a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
    Tag = 4,
}

pub struct Object {
    pub kind: Kind,
    pub data: Vec<u8>,
}

/// Numbered as in a tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    File = 0o100644,
    Executable = 0o100755,
    Link = 0o120000,
    Folder = 0o040000,
    Submodule = 0o160000,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TreeEntry<'a> {
    pub name: &'a [u8],
    pub mode: Mode,
    pub id: Id,
}

impl Object {
    /// A tree's entries in git's order. A name that could lead out of its folder is refused.
    pub fn entries(&self) -> io::Result<Vec<TreeEntry<'_>>> {
        let (mut entries, mut rest) = (Vec::new(), &self.data[..]);
        while !rest.is_empty() {
            let (entry, after) =
                tree_entry(rest).filter(|_| self.kind == Kind::Tree).ok_or_else(|| corrupt("a bad tree"))?;
            if matches!(entry.name, b"" | b"." | b".." | b".git") || entry.name.contains(&b'/') {
                let name = entry.name.as_bstr();
                return Err(io::Error::other(format!("a tree has the unsafe name {name:?}")));
            }
            entries.push(entry);
            rest = after;
        }
        Ok(entries)
    }

    /// A commit's tree.
    pub fn tree(&self) -> io::Result<Id> {
        self.header(b"tree ").next().ok_or_else(|| corrupt("a bad commit"))?
    }

    pub fn parents(&self) -> io::Result<Vec<Id>> {
        self.header(b"parent ").collect()
    }

    fn header(&self, field: &[u8]) -> impl Iterator<Item = io::Result<Id>> {
        let lines = self.data.lines().take_while(|line| self.kind == Kind::Commit && !line.is_empty());
        lines.filter_map(move |line| line.strip_prefix(field)).map(Id::from_hex)
    }
}

fn tree_entry(bytes: &[u8]) -> Option<(TreeEntry<'_>, &[u8])> {
    let (mode, rest) = bytes.split_at(memchr::memchr(b' ', bytes)?);
    let (name, rest) = rest[1..].split_at(memchr::memchr(0, &rest[1..])?);
    let (id, rest) = rest[1..].split_first_chunk()?;
    let mode = u32::from_str_radix(mode.to_str().ok()?, 8).ok()?;
    let mode = match mode & libc::S_IFMT {
        libc::S_IFREG if mode & libc::S_IXUSR != 0 => Mode::Executable,
        libc::S_IFREG => Mode::File,
        libc::S_IFLNK => Mode::Link,
        libc::S_IFDIR => Mode::Folder,
        kind if kind == Mode::Submodule as u32 => Mode::Submodule,
        _ => return None,
    };
    Some((TreeEntry { name, mode, id: Id(*id) }, rest))
}
