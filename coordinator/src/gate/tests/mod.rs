#[allow(clippy::disallowed_types, reason = "the gate is compared with the git program")]
mod properties;
mod rules;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;

use bstr::BString;

use super::*;

type Tree = BTreeMap<BString, (Mode, Vec<u8>)>;

/// A tree from paths and contents. `-> target` is a link, `#!...` is executable, and `commit ...` is a gitlink.
fn tree<P: AsRef<[u8]>, C: AsRef<[u8]>>(files: &[(P, C)]) -> Tree {
    let file = |content: &[u8]| match content.strip_prefix(b"-> ") {
        Some(target) => (Mode::Link, target.to_vec()),
        None if content.starts_with(b"#!") => (Mode::Executable, content.to_vec()),
        None if content.starts_with(b"commit ") => (Mode::Gitlink, content.to_vec()),
        None => (Mode::File, content.to_vec()),
    };
    files.iter().map(|(path, content)| (path.as_ref().into(), file(content.as_ref()))).collect()
}

struct Store {
    blobs: HashMap<ObjectId, Vec<u8>>,
    links: Vec<(BString, ObjectId)>,
}

impl Contents for Store {
    type Error = Infallible;

    fn blob(&self, id: ObjectId) -> Result<Vec<u8>, Infallible> {
        Ok(self.blobs[&id].clone())
    }

    fn links(&self) -> Result<Vec<(BString, ObjectId)>, Infallible> {
        Ok(self.links.clone())
    }
}

fn side((mode, content): &(Mode, Vec<u8>)) -> Side {
    let digest = ring::digest::digest(&ring::digest::SHA256, content);
    Side { mode: *mode, id: ObjectId(digest.as_ref()[..20].try_into().unwrap()), size: content.len() as u64 }
}

fn verdict(rules: &Rules, old: &Tree, new: &Tree) -> Verdict {
    let paths: BTreeSet<_> =
        old.keys().chain(new.keys()).filter(|path| old.get(*path) != new.get(*path)).collect();
    let entry = |path: &BString| Entry {
        path: path.clone(),
        old: old.get(path).map(side),
        new: new.get(path).map(side),
    };
    let blobs = old.values().chain(new.values()).filter(|(mode, _)| *mode != Mode::Gitlink);
    let links = new.iter().filter(|(_, (mode, _))| *mode == Mode::Link);
    let store = Store {
        blobs: blobs.map(|file| (side(file).id, file.1.clone())).collect(),
        links: links.map(|(path, file)| (path.clone(), side(file).id)).collect(),
    };
    let Ok(verdict) = judge(rules, &paths.into_iter().map(entry).collect::<Vec<_>>(), &store);
    verdict
}

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(ToString::to_string).collect()
}
