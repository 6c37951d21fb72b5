//! Finds a tree's Git LFS pointers, and fetches what they point to.

use std::time::Duration;

use anyhow::{Context, ensure};
use bstr::{BString, ByteSlice};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::ids::{self, ObjectId};
use crate::repo::{Access, Difference, Kind, Node, Objects, PermanentError, Remote, is_local, web_address};

const MAX_POINTER_BYTES: u64 = 1024;
const MAX_OBJECT_BYTES: u64 = 1 << 30;
const MAX_BATCH_REPLY_BYTES: u64 = 1 << 20;

pub struct Pointer {
    pub path: BString,
    pub kind: Kind,
    pub sha256: String,
    size: u64,
}

/// Whether any `.gitattributes` in `tree` turns LFS on. Only what differs from `without`, a tree that does not
/// use it, is looked at.
pub fn is_used(objects: &Objects, tree: ObjectId, without: Option<ObjectId>) -> anyhow::Result<bool> {
    for Difference { path, new, .. } in
        objects.differences(without.filter(|id| objects.has(*id)), Some(tree))?
    {
        if let Some(Node { kind: Kind::File | Kind::Executable, id }) = new
            && path.rsplit_str("/").next() == Some(b".gitattributes")
            && objects.read(id)?.contains_str("filter=lfs")
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn pointers(objects: &Objects, tree: ObjectId) -> anyhow::Result<Vec<Pointer>> {
    let mut found = Vec::new();
    for (path, node) in objects.leaves(tree)? {
        if matches!(node.kind, Kind::File | Kind::Executable) && objects.size(node.id)? <= MAX_POINTER_BYTES {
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

/// The server that `.lfsconfig` names in place of the repository's own.
pub fn server(objects: &Objects, tree: ObjectId) -> anyhow::Result<Option<String>> {
    let Some(text) = objects.file(tree, ".lfsconfig")? else { return Ok(None) };
    let config = git2::Config::create_from_str(&text.to_str_lossy()).context("cannot read .lfsconfig")?;
    Ok(config.get_string("lfs.url").ok().map(|url| url.trim_end_matches('/').to_owned()))
}

fn permanent(why: &str) -> PermanentError {
    PermanentError::Refused(why.into())
}

pub async fn object(remote: &Remote, server: Option<&str>, pointer: &Pointer) -> anyhow::Result<Vec<u8>> {
    let Pointer { sha256, size, .. } = pointer;
    ensure!(*size <= MAX_OBJECT_BYTES, permanent("it is larger than 1 GiB"));
    let content = if is_local(&remote.url) {
        let git_dir =
            git2::Repository::open(remote.url.trim_start_matches("file://"))?.commondir().to_owned();
        let path = git_dir.join("lfs/objects").join(&sha256[..2]).join(&sha256[2..4]).join(sha256);
        tokio::fs::read(path)
            .await
            .ok()
            .context(permanent("it is missing; run `git lfs fetch` in the repository"))?
    } else {
        download(remote, &batch_url(&remote.url, server)?, pointer).await?
    };
    ensure!(ids::digest(&content) == *sha256, permanent("its content does not match its pointer"));
    Ok(content)
}

/// A named `server` is used as it is written, unless it is just a repository's usual one.
fn batch_url(remote: &str, server: Option<&str>) -> anyhow::Result<String> {
    let repository = web_address(remote).context(permanent("its server has no web address"))?;
    let repository = repository.as_str().trim_end_matches('/').trim_end_matches(".git");
    Ok(match server.filter(|url| url.starts_with("http") && !url.ends_with("/info/lfs")) {
        Some(_) => format!("{}/objects/batch", remote.trim_end_matches('/')),
        None => format!("{repository}.git/info/lfs/objects/batch"),
    })
}

async fn download(remote: &Remote, batch_url: &str, pointer: &Pointer) -> anyhow::Result<Vec<u8>> {
    let client = crate::tls::client_builder().read_timeout(Duration::from_secs(60)).build()?;
    let mut batch = client
        .post(batch_url)
        .header("accept", "application/vnd.git-lfs+json")
        .header("content-type", "application/vnd.git-lfs+json")
        .json(
            &json!({ "operation": "download", "objects": [{ "oid": pointer.sha256, "size": pointer.size }] }),
        );
    if let Access::Token(credential) = &remote.access {
        batch = batch.header("authorization", credential.expose_secret());
    }
    let reply: Value = serde_json::from_slice(&body(batch.send().await?, MAX_BATCH_REPLY_BYTES).await?)?;
    let action = &reply["objects"][0]["actions"]["download"];
    let missing = permanent("the server does not have it; run `git lfs push --all`");
    let mut request = client.get(action["href"].as_str().context(missing)?);
    for (name, value) in action["header"].as_object().into_iter().flatten() {
        request = request.header(name, value.as_str().unwrap_or_default());
    }
    body(request.send().await.map_err(reqwest::Error::without_url)?, pointer.size).await
}

/// The address may be signed, so it stays out of errors.
async fn body(response: reqwest::Response, max_bytes: u64) -> anyhow::Result<Vec<u8>> {
    let status = response.status();
    ensure!(
        !matches!(status.as_u16(), 401 | 403 | 404 | 410 | 422),
        permanent(&format!("the server answered {status}"))
    );
    let (mut response, mut body) =
        (response.error_for_status().map_err(reqwest::Error::without_url)?, Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend_from_slice(&chunk);
        ensure!(
            body.len() as u64 <= max_bytes,
            permanent(&format!("the server sends more than {max_bytes} bytes"))
        );
    }
    Ok(body)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_server_is_found_from_any_form_of_remote() {
        for (remote, server) in [
            ("http://forge.test:3000/a/b", "http://forge.test:3000/a/b"),
            ("https://forge.test/a/b.git/", "https://forge.test/a/b"),
            ("git@forge.test:a/b.git", "https://forge.test/a/b"),
            ("forge.test:/a/b", "https://forge.test/a/b"),
            ("ssh://git@forge.test:2222/a/b.git", "https://forge.test/a/b"),
            ("git://forge.test/a/b", "https://forge.test/a/b"),
        ] {
            assert_eq!(
                super::batch_url(remote, None).unwrap(),
                format!("{server}.git/info/lfs/objects/batch")
            );
        }
    }

    #[tokio::test]
    async fn a_server_is_read_no_further_than_the_size_expected() {
        let response = || reqwest::Response::from(http::Response::new("large"));
        assert_eq!(super::body(response(), 5).await.unwrap(), b"large");
        assert!(super::body(response(), 4).await.is_err());
    }
}
