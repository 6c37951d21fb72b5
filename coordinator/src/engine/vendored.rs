//! Submodules and Git LFS files, fetched at a commit's pins so that jobs find them in place.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bstr::{BString, ByteSlice};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use super::{Engine, Error, Repository, Result};
use crate::ids::{self, ObjectId};
use crate::repo::{Edit, Kind, Node, Objects, Remote, is_local};

const MOST_NESTED_SUBMODULES: usize = 5;
const MOST_POINTER_BYTES: u64 = 1024;
const MOST_LFS_BYTES: u64 = 1 << 30;

struct Submodule {
    path: BString,
    url: String,
    commit: ObjectId,
}

struct Pointer {
    path: BString,
    kind: Kind,
    sha256: String,
    size: u64,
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
            Ok((submodules(objects, tree)?, pointers(objects, tree)?))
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
            let fetch = async {
                let kept = mirror.keep_blob(&pointer.sha256, lfs_object(remote, &pointer)).await;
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
    let (mut base, mut rest) = (parent.trim_end_matches('/'), url.trim_start_matches("./"));
    while let Some(further) = rest.strip_prefix("../") {
        (base, rest) = (base.rsplit_once('/').map_or("", |(folder, _)| folder), further);
    }
    let resolved = if rest == url { url.to_owned() } else { format!("{base}/{rest}") };
    if is_local(&resolved) && !is_local(parent) {
        return Err(Error::Invalid(format!(
            "the submodule URL `{url}` names a local path; give it a remote URL"
        )));
    }
    Ok(resolved)
}

fn pointers(objects: &Objects, tree: ObjectId) -> anyhow::Result<Vec<Pointer>> {
    if !objects.file(tree, ".gitattributes")?.is_some_and(|text| text.contains_str("filter=lfs")) {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    for (path, node) in objects.leaves(tree)? {
        if matches!(node.kind, Kind::File | Kind::Executable) && objects.size(node.id)? <= MOST_POINTER_BYTES
        {
            let pointer = parse_pointer(&objects.read(node.id)?.to_str_lossy());
            found.extend(pointer.map(|(sha256, size)| Pointer { path, kind: node.kind, sha256, size }));
        }
    }
    Ok(found)
}

fn parse_pointer(text: &str) -> Option<(String, u64)> {
    let fields = text.strip_prefix("version https://git-lfs.github.com/spec/v1\n")?;
    let field = |name| fields.lines().find_map(|line| line.strip_prefix(name));
    let sha256 = field("oid sha256:")
        .filter(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    Some((sha256.to_owned(), field("size ")?.parse().ok()?))
}

async fn lfs_object(remote: &Remote, pointer: &Pointer) -> anyhow::Result<Vec<u8>> {
    let Pointer { sha256, size, .. } = pointer;
    ensure!(*size <= MOST_LFS_BYTES, "it is larger than 1 GiB");
    let content = if remote.url.starts_with('/') {
        let git_dir = git2::Repository::open(&remote.url)?.commondir().to_owned();
        let path = git_dir.join(Path::new("lfs/objects")).join(&sha256[..2]).join(&sha256[2..4]).join(sha256);
        tokio::fs::read(path).await.context("run `git lfs fetch` in the repository")?
    } else {
        download(remote, pointer).await?
    };
    ensure!(ids::digest(&content) == *sha256, "its content does not match its pointer");
    Ok(content)
}

async fn download(remote: &Remote, pointer: &Pointer) -> anyhow::Result<Vec<u8>> {
    let client = crate::forge::client_builder().read_timeout(Duration::from_secs(60)).build()?;
    let mut batch = client
        .post(format!(
            "{}.git/info/lfs/objects/batch",
            remote.url.trim_end_matches('/').trim_end_matches(".git")
        ))
        .header("accept", "application/vnd.git-lfs+json")
        .header("content-type", "application/vnd.git-lfs+json")
        .json(
            &json!({ "operation": "download", "objects": [{ "oid": pointer.sha256, "size": pointer.size }] }),
        );
    if let Some(credential) = &remote.credential {
        batch = batch.header("authorization", credential.expose_secret());
    }
    let reply: Value = batch.send().await?.error_for_status()?.json().await?;
    let action = &reply["objects"][0]["actions"]["download"];
    let mut request =
        client.get(action["href"].as_str().ok_or_else(|| anyhow!("the server does not have it"))?);
    for (name, value) in action["header"].as_object().into_iter().flatten() {
        request = request.header(name, value.as_str().unwrap_or_default());
    }
    // The address may be signed, so it stays out of errors.
    let fetched = async { request.send().await?.error_for_status()?.bytes().await };
    Ok(fetched.await.map_err(reqwest::Error::without_url)?.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn submodule_urls_resolve_and_stay_off_the_coordinators_disk() {
        for (parent, url, expected) in [
            ("https://forge.test/a/b.git", "../c.git", Some("https://forge.test/a/c.git")),
            ("https://forge.test/a/b.git", "../../d/c", Some("https://forge.test/d/c")),
            ("https://forge.test/a/b.git", "git@other.test:x/y", Some("git@other.test:x/y")),
            ("/srv/git/b", "../c", Some("/srv/git/c")),
            ("https://forge.test/a/b.git", "/srv/git/private", None),
            ("https://forge.test/a/b.git", "file:///srv/git/private", None),
            ("https://forge.test/a/b.git", "../../../../../srv/private", None),
        ] {
            assert_eq!(super::submodule_url(parent, url).ok().as_deref(), expected, "{url}");
        }
    }
}
