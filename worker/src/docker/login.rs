//! The worker's registry login, from the configuration that `docker login` writes.

use std::{collections::HashMap, env, io, path::PathBuf, process::Stdio, time::Duration};

use base64::prelude::*;
use bollard::auth::DockerCredentials;
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, process::Command, time::timeout};

const HUB: &str = "https://index.docker.io/v1/";
/// A helper may be waiting for a person to unlock it.
const HELPER_PATIENCE: Duration = Duration::from_secs(10);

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
    let config: Config = serde_json::from_slice(&std::fs::read(folder?.join("config.json")).ok()?).ok()?;
    config.login(registry(image)).await
}

fn registry(image: &str) -> &str {
    match image.split_once('/') {
        Some((host, _)) if host != "docker.io" && (host.contains(['.', ':']) || host == "localhost") => host,
        _ => HUB,
    }
}

impl Config {
    async fn login(mut self, registry: &str) -> Option<DockerCredentials> {
        let mut login = DockerCredentials { serveraddress: Some(registry.into()), ..Default::default() };
        if let Some(helper) = self.cred_helpers.remove(registry).or(self.creds_store) {
            let HelperAnswer { username, secret } =
                timeout(HELPER_PATIENCE, ask(&helper, registry)).await.ok()?.ok()?;
            match username.as_str() {
                "<token>" => login.identitytoken = Some(secret),
                _ => (login.username, login.password) = (Some(username), Some(secret)),
            }
        } else {
            let saved =
                self.auths.remove(registry).or_else(|| self.auths.remove(&format!("https://{registry}")))?;
            let pair = String::from_utf8(BASE64_STANDARD.decode(saved.auth?).ok()?).ok()?;
            (login.username, login.password) =
                pair.split_once(':').map(|(a, b)| (a.into(), b.into())).unzip();
            login.identitytoken = saved.identitytoken;
        }
        Some(login)
    }
}

async fn ask(helper: &str, registry: &str) -> io::Result<HelperAnswer> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?.write_all(registry.as_bytes()).await?;
    Ok(serde_json::from_slice(&child.wait_with_output().await?.stdout)?)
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
            let login = serde_json::from_str::<Config>(saved).unwrap().login(registry(image)).await;
            assert_eq!(login.and_then(|login| login.password).as_deref(), password, "{image}");
        }
    }
}
