//! Submodules and Git LFS files, fetched at a commit's pins so that jobs find them in place.

use anyhow::Context;
use bstr::{BString, ByteSlice};

use super::reach::{OtherRepository, Referrer};
use super::{Workspace, lfs};
use crate::error::{Error, Result};
use crate::ids::ObjectId;
use crate::lock;
use crate::repo::{Edit, Kind, Node, Objects, is_local};

const MAX_NESTED_SUBMODULES: usize = 5;

struct Submodule {
    path: BString,
    url: String,
    commit: ObjectId,
}

/// The edits that put the real content where `commit` has gitlinks and LFS pointers.
pub(super) async fn vendored(workspace: &Workspace, commit: ObjectId) -> Result<Vec<Edit>> {
    let url = workspace.remote(None).await?.url;
    vendored_from(workspace, &workspace.reach(&url, Referrer::File(&url)).await?, commit, 0).await
}

async fn vendored_from(
    workspace: &Workspace,
    source: &OtherRepository,
    commit: ObjectId,
    depth: usize,
) -> Result<Vec<Edit>> {
    if depth > MAX_NESTED_SUBMODULES {
        return Err(Error::Invalid(format!("submodules are nested more than {MAX_NESTED_SUBMODULES} deep")));
    }
    let (mirror, without_lfs) = (&workspace.mirror, *lock(&workspace.without_lfs));
    let found = workspace.git(move |objects| {
        let tree = objects.tree_of(commit)?;
        let uses_lfs = lfs::is_used(objects, tree, without_lfs)?;
        let pointers = if uses_lfs { lfs::pointers(objects, tree)? } else { Vec::new() };
        let server = if pointers.is_empty() { Ok(None) } else { lfs::server(objects, tree) };
        Ok(((!uses_lfs).then_some(tree), submodules(objects, tree)?, pointers, server))
    });
    let ((without_lfs, submodules, pointers, server), here) = (found.await?, &source.remote.url);
    if depth == 0 && without_lfs.is_some() {
        *lock(&workspace.without_lfs) = without_lfs;
    }
    let mut edits = Vec::new();
    for Submodule { path, url, commit } in submodules.map_err(|error| Error::Invalid(format!("{error:#}")))? {
        let other = workspace.reach(&submodule_url(here, &url), Referrer::File(here)).await?;
        if !workspace.has(commit).await? {
            let fetched = mirror.fetch(&other.remote, &commit.to_string()).await;
            fetched.map_err(|error| other.failure(&format!("the submodule {path}"), error))?;
        }
        let inner = Box::pin(vendored_from(workspace, &other, commit, depth + 1)).await?;
        let id = workspace.git(move |objects| objects.edit(objects.tree_of(commit)?, &inner)).await?;
        edits.push((path, Some(Node { kind: Kind::Folder, id })));
    }
    let named = match server.map_err(|error| Error::Invalid(format!("{error:#}")))? {
        Some(url) => {
            Some((workspace.reach(url.trim_end_matches("/info/lfs"), Referrer::File(here)).await?, url))
        }
        None => None,
    };
    let (store, endpoint) = named.as_ref().map_or((source, None), |(store, url)| (store, Some(url.as_str())));
    for pointer in pointers {
        let fetch = || async {
            let kept =
                mirror.keep_blob(&pointer.sha256, lfs::object(&store.remote, endpoint, &pointer)).await;
            kept.map_err(|error| store.failure(&format!("{} from Git LFS", pointer.path), error))
        };
        let id = workspace.lfs.get(pointer.sha256.clone(), fetch).await?;
        edits.push((pointer.path, Some(Node { kind: pointer.kind, id })));
    }
    Ok(edits)
}

/// The inner error is a mistake in `.gitmodules`.
fn submodules(objects: &Objects, tree: ObjectId) -> anyhow::Result<anyhow::Result<Vec<Submodule>>> {
    let Some(text) = objects.file(tree, ".gitmodules")? else { return Ok(Ok(Vec::new())) };
    let declared = match declared(&text.to_str_lossy()).context("cannot read .gitmodules") {
        Ok(declared) => declared,
        Err(mistake) => return Ok(Err(mistake)),
    };
    let mut found = Vec::new();
    for (path, url) in declared {
        if let Some(Node { kind: Kind::Submodule, id }) = objects.find(tree, path.as_str().into())? {
            found.push(Submodule { path: path.into(), url, commit: id });
        }
    }
    Ok(Ok(found))
}

/// The path and URL of each submodule that `git submodule update` would fetch.
fn declared(gitmodules: &str) -> anyhow::Result<Vec<(String, String)>> {
    let config = git2::Config::create_from_str(gitmodules)?;
    let (mut entries, mut found) = (config.entries(Some(r"^submodule\..*\.path$"))?, Vec::new());
    while let Some(entry) = entries.next().transpose()? {
        let section = entry.name()?.strip_suffix(".path").unwrap_or_default();
        let get = |key: &str| config.get_string(&format!("{section}.{key}")).ok();
        let url = get("url").filter(|_| get("update").as_deref() != Some("none"));
        found.extend(url.zip(Some(entry.value()?.to_owned())).map(|(url, path)| (path, url)));
    }
    Ok(found)
}

fn submodule_url(parent: &str, url: &str) -> String {
    // In `host:path`, no slash marks where the path starts.
    let (host, path) = match parent.split_once(':') {
        Some((host, path)) if !is_local(parent) && !path.starts_with('/') => (Some(host), path),
        _ => (None, parent),
    };
    let (mut base, mut rest) = (path.trim_end_matches('/'), url.trim_start_matches("./"));
    while let Some(further) = rest.strip_prefix("../") {
        (base, rest) = (base.rsplit_once('/').map_or("", |(folder, _)| folder), further);
    }
    match host {
        _ if rest == url => url.to_owned(),
        Some(host) if base.is_empty() => format!("{host}:{rest}"),
        Some(host) => format!("{host}:{base}/{rest}"),
        None => format!("{base}/{rest}"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn submodule_urls_resolve_as_in_git() {
        for (parent, url, expected) in [
            ("https://forge.test/a/b.git", "../c.git", "https://forge.test/a/c.git"),
            ("https://forge.test/a/b.git", "../../d/c", "https://forge.test/d/c"),
            ("https://forge.test/a/b.git", "git@other.test:x/y", "git@other.test:x/y"),
            ("git@forge.test:a/b.git", "../c.git", "git@forge.test:a/c.git"),
            ("git@forge.test:a/b.git", "../../d/c.git", "git@forge.test:d/c.git"),
            ("/srv/git/b", "../c", "/srv/git/c"),
            ("https://forge.test/a/b.git", "../../../../../srv/private", "/srv/private"),
        ] {
            assert_eq!(super::submodule_url(parent, url), expected, "{url}");
        }
    }
}
