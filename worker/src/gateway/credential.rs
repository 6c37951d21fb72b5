//! How the worker proves itself to an upstream.

use http::{HeaderValue, header::AUTHORIZATION};
use secrecy::{ExposeSecret, SecretString};

pub enum Credential {
    /// For a server without keys.
    None,
    ApiKey(SecretString),
    Bearer(SecretString),
}

impl Credential {
    /// Gets the finished request just before each attempt, so a credential may also sign it or refresh itself.
    pub fn authorize(&self, request: &mut reqwest::Request) -> anyhow::Result<()> {
        let (name, value) = match self {
            Self::None => return Ok(()),
            Self::ApiKey(key) => ("x-api-key".parse()?, key.expose_secret().to_owned()),
            Self::Bearer(key) => (AUTHORIZATION, format!("Bearer {}", key.expose_secret())),
        };
        let mut value = HeaderValue::try_from(value)?;
        value.set_sensitive(true);
        request.headers_mut().insert(name, value);
        Ok(())
    }

    /// What must be redacted from answers and output.
    pub fn secrets(&self) -> Vec<SecretString> {
        match self {
            Self::None => Vec::new(),
            Self::ApiKey(key) | Self::Bearer(key) => vec![key.clone()],
        }
    }
}
