//! Issues, finds and revokes the tokens of operators and workers.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Result;
use crate::flow::LOCAL_ADMINISTRATOR;
use crate::ids;
use crate::store::Store;
pub use crate::store::{Enrolment, Holder, Token};

/// The callers that need no stored token.
pub const BUILT_IN: [&str; 3] = [LOCAL_ADMINISTRATOR, "admin", "viewer"];

pub struct Tokens(Arc<Store>);

impl Tokens {
    pub fn new(store: Arc<Store>) -> Self {
        Self(store)
    }

    /// The token and its secret, or `None` if the name is taken.
    pub async fn issue(
        &self,
        name: &str,
        holder: Holder,
        lifetime: Option<Duration>,
        by: String,
    ) -> Result<Option<(Token, String)>> {
        let (secret, created) = (format!("gantry_{}", ids::token()), self.0.now());
        let token = Token {
            name: name.into(),
            holder,
            created_by: by,
            created,
            expires: lifetime.map(|it| created + it),
        };
        if BUILT_IN.contains(&name) || !self.0.add_token(&ids::digest(&secret), &token).await? {
            return Ok(None);
        }
        tracing::info!(token = name, by = token.created_by, "a token was made");
        Ok(Some((token, secret)))
    }

    /// Spends one use of a join token on a worker's own token. Both are given by their digests.
    pub async fn enrol(&self, join_token: &str, worker: &str, digest: &str, by: &str) -> Result<Enrolment> {
        let created = self.0.now();
        let token = Token {
            name: worker.into(),
            holder: Holder::Worker,
            created_by: by.into(),
            created,
            expires: None,
        };
        Ok(self.0.enrol(join_token, digest, &token).await?)
    }

    pub async fn find(&self, digest: &str) -> Result<Option<Token>> {
        Ok(self.0.token(digest).await?)
    }

    pub async fn list(&self) -> Result<Vec<Token>> {
        Ok(self.0.tokens().await?)
    }

    /// False if there is none of this name.
    pub async fn revoke(&self, name: &str) -> Result<bool> {
        Ok(self.0.revoke_token(name).await?)
    }
}
