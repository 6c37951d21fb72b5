//! A worker's own identity, which it gets with a join token and keeps in its state folder.

use std::path::Path;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use gantry_coordinator::ids;
use gantry_proto::Target;
use gantry_proto::v1::{JoinRequest, joining_client::JoiningClient};
use serde::{Deserialize, Serialize};

use crate::client::Client;
use crate::config::read_text;
use crate::failure::{Exit, Result};
use crate::home::{OWNER_ONLY, write_whole};

/// A join token carries the authority's certificate, so the first call is already verified.
pub struct JoinToken {
    pub secret: String,
    pub authority: Option<String>,
}

impl JoinToken {
    pub fn encode(&self) -> String {
        format!("{}.{}.join", self.secret, BASE64.encode(self.authority.as_deref().unwrap_or_default()))
    }

    fn decode(text: &str) -> Option<Self> {
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let (secret, authority) = text.strip_suffix(".join")?.split_once('.')?;
        let authority = String::from_utf8(BASE64.decode(authority).ok()?).ok()?;
        Some(Self { secret: secret.into(), authority: Some(authority).filter(|pem| !pem.is_empty()) })
    }
}

pub fn token(file: Option<&Path>) -> Result<Option<JoinToken>> {
    let text = file.map(read_text).transpose()?.or_else(|| std::env::var("GANTRY_JOIN_TOKEN").ok());
    let Some(text) = text.filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    let damaged = "that is no join token; copy all that `gantry workers invite` printed";
    JoinToken::decode(&text).map(Some).ok_or_else(|| Exit::Invalid.because(damaged))
}

#[derive(Serialize, Deserialize)]
struct Identity {
    token: String,
    authority: Option<String>,
    /// The digest of the join token, which may still be given long after it has expired.
    invitation: String,
}

/// The targets with the worker's own token, if it has one. It joins first if the invitation is new.
pub async fn identify(
    targets: Vec<Target>,
    invitation: Option<JoinToken>,
    worker: &str,
    state: &Path,
) -> Result<Vec<Target>> {
    let with_token = |token: &str, authority: &Option<String>| {
        let with = |target: &Target| Target {
            url: target.url.clone(),
            token: Some(token.into()),
            authority: target.authority.clone().or(authority.clone()),
        };
        targets.iter().map(with).collect()
    };
    let read = |file: &Path| serde_json::from_slice::<Identity>(&std::fs::read(file).ok()?).ok();
    let (joined, joining) = (state.join("joined.json"), state.join("joining.json"));
    if let Some(JoinToken { secret, authority }) = invitation {
        let invitation = ids::digest(&secret);
        let from_it = |file| read(file).filter(|identity| identity.invitation == invitation);
        if from_it(&joined).is_none() {
            // The worker's token is saved before the call that registers it, so a lost answer costs nothing.
            let token = from_it(&joining).map_or_else(|| format!("gantry_{}", ids::token()), |it| it.token);
            let request = JoinRequest { worker: worker.into(), token_digest: ids::digest(&token) };
            let targets = with_token(&secret, &authority);
            let identity = serde_json::json!(Identity { token, authority, invitation });
            write_whole(&joining, &identity.to_string(), OWNER_ONLY)?;
            JoiningClient::new(Client::connect(targets).await?.connection).join(request).await?;
            std::fs::rename(&joining, &joined)?;
        }
    }
    Ok(read(&joined).map_or_else(|| targets.clone(), |it| with_token(&it.token, &it.authority)))
}
