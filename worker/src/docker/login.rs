//! The worker's registry login, from the configuration that `docker login` writes.

use std::{collections::HashMap, env, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::prelude::*;
use bollard::auth::DockerCredentials;
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

const HUB: &str = "https://index.docker.io/v1/";
/// A helper may be waiting for a person to unlock it.
const HELPER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: HashMap<String, DockerCredentials>,
    cred_helpers: HashMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// `None` pulls without a login.
pub async fn for_image(image: &str) -> Option<DockerCredentials> {
    let folder =
        env::var_os("DOCKER_CONFIG").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".docker")));
    let file = folder.map(|folder| folder.join("config.json")).filter(|file| file.exists())?;
    let login = async {
        // The parser's own message could quote a password.
        let config = serde_json::from_slice::<Config>(&std::fs::read(&file)?);
        config.map_err(|error| anyhow!("line {} is malformed", error.line()))?.login(registry(image)).await
    };
    let warn = |error: &_| tracing::warn!(?file, "pulling {image} without a login: {error:#}");
    login.await.inspect_err(warn).ok()?
}

fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some((host, _)) if host != "docker.io" && (host.contains(['.', ':']) || host == "localhost") => host,
        _ => HUB,
    }
}

impl Config {
    async fn login(mut self, registry: &str) -> anyhow::Result<Option<DockerCredentials>> {
        let mut login = DockerCredentials { serveraddress: Some(registry.into()), ..Default::default() };
        if let Some(helper) = self.cred_helpers.remove(registry).or(self.creds_store) {
            let answer =
                ask(&helper, registry).await.with_context(|| format!("docker-credential-{helper}"))?;
            let Some(HelperAnswer { username, secret }) = answer else { return Ok(None) };
            match username.as_str() {
                "<token>" => login.identitytoken = Some(secret),
                _ => (login.username, login.password) = (Some(username), Some(secret)),
            }
        } else {
            let saved = self.auths.remove(registry).or(self.auths.remove(&format!("https://{registry}")));
            let Some(DockerCredentials { auth: Some(auth), identitytoken, .. }) = saved else {
                return Ok(None);
            };
            let pair = String::from_utf8(BASE64_STANDARD.decode(auth).ok().context("`auth` is not base64")?)?;
            (login.username, login.password) =
                pair.split_once(':').map(|(a, b)| (a.into(), b.into())).unzip();
            login.identitytoken = identitytoken;
        }
        Ok(Some(login))
    }
}

async fn ask(helper: &str, registry: &str) -> anyhow::Result<Option<HelperAnswer>> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    child.stdin.take().context("it has no input")?.write_all(registry.as_bytes()).await?;
    let output = timeout(HELPER_TIMEOUT, child.wait_with_output()).await??;
    let answer = serde_json::from_slice(&output.stdout).ok();
    let has_no_login = output.stdout.starts_with(b"credentials not found");
    ensure!(answer.is_some() || has_no_login, "no answer, {}", output.status);
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_login_goes_only_to_its_own_registry() {
        let saved = r#"{"auths": {"registry.test:5000": {"auth": "bWU6cGE6c3M="}}}"#;
        for (image, password) in
            [("registry.test:5000/team/go:1", Some("pa:ss")), ("registry.test/go", None), ("team/go", None)]
        {
            let login = serde_json::from_str::<Config>(saved).unwrap().login(registry(image)).await.unwrap();
            assert_eq!(login.and_then(|login| login.password).as_deref(), password, "{image}");
        }
    }

    #[tokio::test]
    async fn a_broken_login_is_told_from_none() {
        for (saved, why) in [
            (r#"{"credsStore": "gantry-has-none"}"#, "docker-credential-gantry-has-none"),
            (r#"{"auths": {"registry.test": {"auth": "!"}}}"#, "`auth` is not base64"),
        ] {
            let login = serde_json::from_str::<Config>(saved).unwrap().login("registry.test").await;
            assert_eq!(login.unwrap_err().to_string(), why);
        }
    }
}
