//! The branches of a repository on this machine, which need no transfer to be read.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::objects::object_id;
use super::{Branch, PermanentError};
use crate::ids::ObjectId;

/// Stands for the default branch's name while none is checked out.
pub const DETACHED: &str = "HEAD";

pub(super) fn open(path: &Path) -> Result<git2::Repository> {
    git2::Repository::open(path).or_else(|error| {
        let why = match error.code() {
            git2::ErrorCode::NotFound => {
                "it is not a git repository; give a repository's top folder, or its URL"
            }
            _ => error.message(),
        };
        bail!(PermanentError::Unusable(why.into()))
    })
}

/// What is checked out. A bare repository's `HEAD` often names a branch that was never pushed.
pub(super) fn default_branch(git: &git2::Repository) -> Result<Branch> {
    let names = if git.is_bare() { &["HEAD", "refs/heads/main", "refs/heads/master"][..] } else { &["HEAD"] };
    let Some(head) = names.iter().find_map(|name| git.find_reference(name).ok()?.resolve().ok()) else {
        bail!(PermanentError::Unusable(
            "its branch has no commits; make a first one, or check out another".into()
        ));
    };
    let name =
        if head.is_branch() { String::from_utf8_lossy(head.shorthand_bytes()) } else { DETACHED.into() };
    let commit = object_id(head.target().context("its HEAD points nowhere")?)?;
    Ok(Branch { name: name.into_owned(), commit })
}

pub(super) fn find(git: &git2::Repository, reference: &str) -> Result<Option<ObjectId>> {
    match git.refname_to_id(reference) {
        Err(error) if error.code() == git2::ErrorCode::NotFound => Ok(None),
        found => object_id(found?).map(Some),
    }
}
