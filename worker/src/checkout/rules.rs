//! The ignore rules of a checkout, read as the job left them.

use std::{
    collections::HashMap,
    ffi::OsStr,
    io::{self, Read},
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    sync::Arc,
};

use bstr::ByteSlice;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::FileType;

use super::record::join;
use crate::disk;

/// The most distinct `.gitignore` text that is read for one job.
const MAX_RULE_BYTES: usize = 1 << 20;

/// Rules by their text. Compiling them costs more than the rest of a small job, so they are kept between jobs.
#[derive(Default)]
pub struct Compiled(HashMap<Vec<u8>, Arc<Gitignore>>);

pub struct Rules<'a> {
    root: BorrowedFd<'a>,
    earlier: Compiled,
    used: &'a mut Compiled,
    bytes_left: usize,
    /// From the root down to the folder being walked. A file is read when a path first needs it.
    levels: Vec<Level>,
    /// Files whose rules are too large to apply.
    pub refused: Vec<Vec<u8>>,
}

struct Level {
    folder: Vec<u8>,
    rules: Option<Option<Arc<Gitignore>>>,
}

impl<'a> Rules<'a> {
    pub fn new(root: BorrowedFd<'a>, used: &'a mut Compiled) -> Self {
        let earlier = std::mem::take(used);
        Self { root, earlier, used, bytes_left: MAX_RULE_BYTES, levels: Vec::new(), refused: Vec::new() }
    }

    pub fn enter(&mut self, folder: &[u8]) {
        self.levels.push(Level { folder: folder.to_vec(), rules: None });
    }

    pub fn leave(&mut self) {
        self.levels.pop();
    }

    /// Whether an entry of the folder last entered is ignored. So is everything in an ignored folder.
    pub fn ignores(&mut self, path: &[u8], kind: FileType) -> io::Result<bool> {
        for depth in 1..self.levels.len() {
            if self.matches(depth, &self.levels[depth].folder.clone(), FileType::Directory)? {
                return Ok(true);
            }
        }
        self.matches(self.levels.len(), path, kind)
    }

    /// Applies the rules of the first `depth` levels, the deepest first.
    fn matches(&mut self, depth: usize, path: &[u8], kind: FileType) -> io::Result<bool> {
        for at in (0..depth).rev() {
            if self.levels[at].rules.is_none() {
                self.levels[at].rules = Some(self.read(join(&self.levels[at].folder, b".gitignore"))?);
            }
            if let Level { folder, rules: Some(Some(rules)) } = &self.levels[at] {
                let within = &path[folder.len() + usize::from(!folder.is_empty())..];
                let found = rules.matched(OsStr::from_bytes(within), kind.is_dir());
                if !found.is_none() {
                    return Ok(found.is_ignore());
                }
            }
        }
        Ok(false)
    }

    fn read(&mut self, path: Vec<u8>) -> io::Result<Option<Arc<Gitignore>>> {
        let stat = disk::stat(self.root, &path).ok();
        let Some(stat) = stat.filter(|stat| disk::file_type(stat) == FileType::RegularFile) else {
            return Ok(None);
        };
        disk::unlock(self.root, &path, &stat)?;
        let mut text = Vec::new();
        disk::open_file(self.root, &path)?.take(MAX_RULE_BYTES as u64 + 1).read_to_end(&mut text)?;
        if let Some(rules) = self.used.0.get(&text) {
            return Ok(Some(rules.clone()));
        }
        let rules = self.bytes_left.checked_sub(text.len()).and_then(|left| {
            self.bytes_left = left;
            self.earlier.0.remove(&text).or_else(|| compile(&text))
        });
        match &rules {
            Some(rules) => drop(self.used.0.insert(text, rules.clone())),
            None => self.refused.push(path),
        }
        Ok(rules)
    }
}

impl Drop for Rules<'_> {
    /// Keeps the earlier compiled rules when this job needed none.
    fn drop(&mut self) {
        if self.used.0.is_empty() {
            std::mem::swap(self.used, &mut self.earlier);
        }
    }
}

fn compile(text: &[u8]) -> Option<Arc<Gitignore>> {
    let mut builder = GitignoreBuilder::new(".");
    for line in text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).lines() {
        // Braces are ordinary characters to git. Like git, pass over a line that is no pattern.
        let line = line.to_str_lossy().replace("\\{", "{").replace("\\}", "}");
        let _ = builder.add_line(None, &line.replace('{', "\\{").replace('}', "\\}"));
    }
    builder.build().ok().map(Arc::new)
}
