//! A GitHub App that is installed on every repository.

use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaKeyPair, UnparsedPublicKey};
use rustls::pki_types::{PrivatePkcs1KeyDer, pem::PemObject};
use serde_json::{Value, json};

use super::{Answer, Call, Grant, NOT_FOUND, World, new_token, now, text, time};

pub const ID: u64 = 42;
pub const LOGIN: &str = "gantry[bot]";

/// Writes a PKCS #1 key, as GitHub hands out, and returns its public half.
pub fn generate_key(file: &Path) -> Vec<u8> {
    let made =
        Command::new("openssl").args(["genrsa", "-traditional", "-out"]).arg(file).arg("2048").output();
    assert!(made.expect("the tests need `openssl` on PATH").status.success());
    let key = PrivatePkcs1KeyDer::from_pem_file(file).unwrap();
    RsaKeyPair::from_der(key.secret_pkcs1_der()).unwrap().public().as_ref().to_vec()
}

impl World {
    pub fn is_app(&self, jwt: &str) -> bool {
        let claims = || {
            let (message, signature) = jwt.rsplit_once('.')?;
            let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, self.app_key.as_ref()?);
            key.verify(message.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
            serde_json::from_slice::<Value>(&BASE64.decode(message.split_once('.')?.1).ok()?).ok()
        };
        claims().is_some_and(|claims| {
            let expires = claims["exp"].as_u64().unwrap_or(0);
            text(&claims["iss"]).parse() == Ok(ID) && (now()..=now() + 600).contains(&expires)
        })
    }

    /// The calls that the App makes as itself. The installation's id is that of the repository.
    pub fn app_route(&mut self, call: &Call) -> Answer {
        match (call.method, call.path) {
            ("GET", ["repos", owner, name, "installation"]) => {
                let repo = self.repos.get(&format!("{owner}/{name}")).ok_or(NOT_FOUND)?;
                let granted = json!({ "contents": "write", "issues": "write", "pull_requests": "write",
                    "checks": "write", "statuses": "read", "actions": "read", "metadata": "read", "secrets": "write" });
                Ok((200, json!({ "id": repo.id, "permissions": granted })))
            }
            ("POST", ["app", "installations", id, "access_tokens"]) => {
                let repo = self.repos.values().find(|repo| id.parse() == Ok(repo.id)).ok_or(NOT_FOUND)?;
                let asked = &call.body["permissions"];
                let narrow = asked["checks"] == "read" && asked["secrets"].is_null();
                if !narrow || call.body["repositories"] != json!([repo.name.rsplit('/').next()]) {
                    self.violations.push(format!("a token was asked for more than it needs: {}", call.body));
                }
                let token = new_token("ghs");
                self.grants
                    .insert(token.clone(), Grant { login: LOGIN.into(), only: Some(repo.name.clone()) });
                Ok((201, json!({ "token": token, "expires_at": time(now() + 3600) })))
            }
            _ => Err(NOT_FOUND),
        }
    }
}
