//! Finds a tree's Git LFS pointers, and fetches what they point to.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bstr::{BString, ByteSlice};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::ids::{self, ObjectId};
use crate::repo::{Kind, Objects, Remote, is_local};

const MOST_POINTER_BYTES: u64 = 1024;
const MOST_OBJECT_BYTES: u64 = 1 << 30;
const MOST_BATCH_REPLY_BYTES: u64 = 1 << 20;

pub struct Pointer {
    pub path: BString,
    pub kind: Kind,
    pub sha256: String,
    size: u64,
}

pub fn pointers(objects: &Objects, tree: ObjectId) -> anyhow::Result<Vec<Pointer>> {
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

pub async fn object(remote: &Remote, pointer: &Pointer) -> anyhow::Result<Vec<u8>> {
    let Pointer { sha256, size, .. } = pointer;
    ensure!(*size <= MOST_OBJECT_BYTES, "it is larger than 1 GiB");
    let content = if is_local(&remote.url) {
        let git_dir =
            git2::Repository::open(remote.url.trim_start_matches("file://"))?.commondir().to_owned();
        let path = git_dir.join("lfs/objects").join(&sha256[..2]).join(&sha256[2..4]).join(sha256);
        tokio::fs::read(path).await.context("run `git lfs fetch` in the repository")?
    } else {
        download(remote, pointer).await.map_err(|error| match remote.credential {
            None => anyhow!("{error:#}; if its repository is private, enrol it"),
            Some(_) => error,
        })?
    };
    ensure!(ids::digest(&content) == *sha256, "its content does not match its pointer");
    Ok(content)
}

/// A repository that git reaches by another protocol serves its LFS objects over HTTPS, from the same host.
fn batch_url(remote: &str) -> anyhow::Result<String> {
    let with_scheme = if remote.contains("://") {
        remote.to_owned()
    } else {
        format!("ssh://{}", remote.replacen(':', "/", 1))
    };
    let url = url::Url::parse(&with_scheme)?;
    let repository = match url.scheme() {
        "http" | "https" => with_scheme,
        _ => format!("https://{}/{}", url.host_str().unwrap_or_default(), url.path().trim_start_matches('/')),
    };
    Ok(format!("{}.git/info/lfs/objects/batch", repository.trim_end_matches('/').trim_end_matches(".git")))
}

async fn download(remote: &Remote, pointer: &Pointer) -> anyhow::Result<Vec<u8>> {
    let client = crate::forge::client_builder().read_timeout(Duration::from_secs(60)).build()?;
    let mut batch = client
        .post(batch_url(&remote.url)?)
        .header("accept", "application/vnd.git-lfs+json")
        .header("content-type", "application/vnd.git-lfs+json")
        .json(
            &json!({ "operation": "download", "objects": [{ "oid": pointer.sha256, "size": pointer.size }] }),
        );
    if let Some(credential) = &remote.credential {
        batch = batch.header("authorization", credential.expose_secret());
    }
    let reply: Value = serde_json::from_slice(&body(batch.send().await?, MOST_BATCH_REPLY_BYTES).await?)?;
    let action = &reply["objects"][0]["actions"]["download"];
    let mut request =
        client.get(action["href"].as_str().ok_or_else(|| anyhow!("the server does not have it"))?);
    for (name, value) in action["header"].as_object().into_iter().flatten() {
        request = request.header(name, value.as_str().unwrap_or_default());
    }
    body(request.send().await.map_err(reqwest::Error::without_url)?, pointer.size).await
}

/// The address may be signed, so it stays out of errors.
async fn body(response: reqwest::Response, most_bytes: u64) -> anyhow::Result<Vec<u8>> {
    let (mut response, mut body) =
        (response.error_for_status().map_err(reqwest::Error::without_url)?, Vec::new());
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        body.extend_from_slice(&chunk);
        ensure!(body.len() as u64 <= most_bytes, "the server sends more than {most_bytes} bytes");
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
            assert_eq!(super::batch_url(remote).unwrap(), format!("{server}.git/info/lfs/objects/batch"));
        }
    }

    #[tokio::test]
    async fn a_server_is_read_no_further_than_the_size_expected() {
        let response = || reqwest::Response::from(http::Response::new("large"));
        assert_eq!(super::body(response(), 5).await.unwrap(), b"large");
        assert!(super::body(response(), 4).await.is_err());
    }
}
