//! Submodules and Git LFS files, fetched at a commit's pins so that jobs find them in place.

use anyhow::Context;
use bstr::{BString, ByteSlice};

use super::{Engine, Error, Repository, Result, lfs};
use crate::ids::ObjectId;
use crate::repo::{Edit, Kind, Node, Objects, Remote, is_local};

const MOST_NESTED_SUBMODULES: usize = 5;

struct Submodule {
    path: BString,
    url: String,
    commit: ObjectId,
}

impl Engine {
    /// The edits that put the real content where `commit` has gitlinks and LFS pointers.
    pub(super) async fn vendored(&self, repository: &Repository, commit: ObjectId) -> Result<Vec<Edit>> {
        self.vendored_from(repository, &repository.remote(None).await?, commit, 0).await
    }

    async fn vendored_from(
        &self,
        repository: &Repository,
        remote: &Remote,
        commit: ObjectId,
        depth: usize,
    ) -> Result<Vec<Edit>> {
        if depth > MOST_NESTED_SUBMODULES {
            return Err(Error::Invalid(format!(
                "submodules are nested more than {MOST_NESTED_SUBMODULES} deep"
            )));
        }
        let mirror = &repository.mirror;
        let found = mirror.with(move |objects| {
            let tree = objects.tree_of(commit)?;
            Ok((submodules(objects, tree)?, lfs::pointers(objects, tree)?))
        });
        let (submodules, pointers) = found.await?;
        let mut edits = Vec::new();
        for Submodule { path, url, commit } in submodules {
            let remote = self.remote_at(&submodule_url(&remote.url, &url)?).await?;
            if !mirror.has(commit).await? {
                let fetched = mirror.fetch(&remote, &commit.to_string()).await;
                fetched.with_context(|| {
                    format!("cannot fetch the submodule {path}; if it is private, enrol it")
                })?;
            }
            let inner = Box::pin(self.vendored_from(repository, &remote, commit, depth + 1)).await?;
            let id = mirror.with(move |objects| objects.edit(objects.tree_of(commit)?, &inner)).await?;
            edits.push((path, Some(Node { kind: Kind::Folder, id })));
        }
        for pointer in pointers {
            let fetch = || async {
                let kept = mirror.keep_blob(&pointer.sha256, lfs::object(remote, &pointer)).await;
                Ok(kept.with_context(|| format!("cannot fetch {} from Git LFS", pointer.path))?)
            };
            let id = repository.lfs.get(pointer.sha256.clone(), fetch).await?;
            edits.push((pointer.path, Some(Node { kind: pointer.kind, id })));
        }
        Ok(edits)
    }
}

fn submodules(objects: &Objects, tree: ObjectId) -> anyhow::Result<Vec<Submodule>> {
    let Some(text) = objects.file(tree, ".gitmodules")? else { return Ok(Vec::new()) };
    let config = git2::Config::create_from_str(&text.to_str_lossy()).context("cannot read .gitmodules")?;
    let (mut entries, mut found) = (config.entries(Some(r"^submodule\..*\.path$"))?, Vec::new());
    while let Some(entry) = entries.next().transpose()? {
        let (section, path) = (entry.name()?.strip_suffix(".path").unwrap_or_default(), entry.value()?);
        if let Some(Node { kind: Kind::Submodule, id }) = objects.find(tree, path.into())? {
            found.push(Submodule {
                path: path.into(),
                url: config.get_string(&format!("{section}.url"))?,
                commit: id,
            });
        }
    }
    Ok(found)
}

/// Only a repository that is itself on this machine may name one that is.
fn submodule_url(parent: &str, url: &str) -> Result<String> {
    // In `host:path`, no slash marks where the path starts.
    let (host, path) = match parent.split_once(':') {
        Some((host, path)) if !is_local(parent) && !path.starts_with('/') => (Some(host), path),
        _ => (None, parent),
    };
    let (mut base, mut rest) = (path.trim_end_matches('/'), url.trim_start_matches("./"));
    while let Some(further) = rest.strip_prefix("../") {
        (base, rest) = (base.rsplit_once('/').map_or("", |(folder, _)| folder), further);
    }
    let resolved = match host {
        _ if rest == url => url.to_owned(),
        Some(host) if base.is_empty() => format!("{host}:{rest}"),
        Some(host) => format!("{host}:{base}/{rest}"),
        None => format!("{base}/{rest}"),
    };
    if is_local(&resolved) && !is_local(parent) {
        return Err(Error::Invalid(format!(
            "the submodule URL `{url}` names a local path; give it a remote URL"
        )));
    }
    Ok(resolved)
}

#[cfg(test)]
mod tests {
    #[test]
    fn submodule_urls_resolve_and_stay_off_the_coordinators_disk() {
        for (parent, url, expected) in [
            ("https://forge.test/a/b.git", "../c.git", Some("https://forge.test/a/c.git")),
            ("https://forge.test/a/b.git", "../../d/c", Some("https://forge.test/d/c")),
            ("https://forge.test/a/b.git", "git@other.test:x/y", Some("git@other.test:x/y")),
            ("git@forge.test:a/b.git", "../c.git", Some("git@forge.test:a/c.git")),
            ("git@forge.test:a/b.git", "../../d/c.git", Some("git@forge.test:d/c.git")),
            ("/srv/git/b", "../c", Some("/srv/git/c")),
            ("https://forge.test/a/b.git", "/srv/git/private", None),
            ("https://forge.test/a/b.git", "file:///srv/git/private", None),
            ("https://forge.test/a/b.git", "../../../../../srv/private", None),
        ] {
            assert_eq!(super::submodule_url(parent, url).ok().as_deref(), expected, "{url}");
        }
    }
}
