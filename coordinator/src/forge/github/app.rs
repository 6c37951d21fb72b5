//! A GitHub App, which mints a token for one repository at a time.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use http::Method;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use crate::forge::client::{Client, Credential};
use crate::forge::wire::Time;
use crate::forge::{AppConfig, Error, Result};
use crate::lock;

/// The most that a token asks for, however much the App was granted.
const WRITE: [&str; 4] = ["contents", "issues", "pull_requests", "workflows"];
const READ: [&str; 4] = ["actions", "checks", "metadata", "statuses"];

/// A token is replaced while it still has time for a long git transfer.
const RENEW_EARLY: Duration = Duration::from_secs(600);

const MAX_TOKEN_LIFE: Duration = Duration::from_secs(3600);

pub struct App {
    id: u64,
    key: RsaKeyPair,
    /// By repository. Callers queue on the inner lock, so that one of them mints.
    tokens: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Minted>>>>>,
}

struct Minted {
    token: SecretString,
    renew_at: Instant,
}

#[async_trait]
impl Credential for App {
    async fn token(&self, client: &Client, repository: &str) -> Result<SecretString> {
        let slot = lock(&self.tokens).entry(repository.to_owned()).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            Some(minted) if Instant::now() < minted.renew_at => Ok(minted.token.clone()),
            _ => Ok(slot.insert(self.mint(client, repository).await?).token.clone()),
        }
    }

    fn forget(&self, repository: &str) {
        lock(&self.tokens).remove(repository);
    }
}

impl App {
    pub fn new(config: &AppConfig) -> anyhow::Result<Self> {
        let path = config.private_key_file.display();
        let pem = std::fs::read(&config.private_key_file).with_context(|| format!("cannot read {path}"))?;
        let key = match PrivateKeyDer::from_pem_slice(&pem) {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        let key =
            key.ok_or_else(|| anyhow!("{path} holds no RSA key; use the App's .pem file from GitHub"))?;
        Ok(Self { id: config.id, key, tokens: Mutex::default() })
    }

    async fn mint(&self, client: &Client, repository: &str) -> Result<Minted> {
        #[derive(Deserialize)]
        struct Installation {
            id: u64,
            permissions: BTreeMap<String, String>,
        }
        #[derive(Deserialize)]
        struct Token {
            token: SecretString,
            expires_at: Time,
        }

        let jwt = self.jwt()?;
        let url = client.endpoint(&format!("repos/{repository}/installation"))?;
        let installation: Installation = match client.send(&jwt, &Method::GET, &url, None, None).await?.json()
        {
            Err(Error::NotFound(_)) => Err(Error::Denied(format!("install the App on {repository}"))),
            other => other,
        }?;
        let permissions: BTreeMap<_, _> = (installation.permissions.iter())
            .filter_map(|(name, level)| match name.as_str() {
                name if WRITE.contains(&name) => Some((name, level.as_str())),
                name if READ.contains(&name) => Some((name, "read")),
                _ => None,
            })
            .collect();
        let body = json!({ "repositories": [repository.rsplit('/').next()], "permissions": permissions });
        let url = client.endpoint(&format!("app/installations/{}/access_tokens", installation.id))?;
        let reply = client.send(&jwt, &Method::POST, &url, Some(&body), None).await?;
        let Token { token, expires_at } = reply.json()?;
        let life = Duration::from_secs(expires_at.0.saturating_sub(reply.date())).min(MAX_TOKEN_LIFE);
        Ok(Minted { token, renew_at: Instant::now() + life.saturating_sub(RENEW_EARLY) })
    }

    fn jwt(&self) -> Result<SecretString> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        // Dated back, and short of the ten minutes allowed, since the two clocks may differ.
        let claims = json!({ "iat": now.saturating_sub(60), "exp": now + 480, "iss": self.id.to_string() });
        let header = BASE64.encode(r#"{"alg":"RS256","typ":"JWT"}"#);
        let message = format!("{header}.{}", BASE64.encode(claims.to_string()));
        let mut signature = vec![0; self.key.public().modulus_len()];
        self.key
            .sign(&RSA_PKCS1_SHA256, &ring::rand::SystemRandom::new(), message.as_bytes(), &mut signature)
            .map_err(|_| Error::Denied("the App's private key cannot sign".into()))?;
        Ok(format!("{message}.{}", BASE64.encode(signature)).into())
    }
}
