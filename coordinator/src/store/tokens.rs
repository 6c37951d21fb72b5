//! Tokens, each kept under its SHA-256. They are long and random, so a slow hash would add nothing.

use redis::AsyncCommands;
use serde::{Deserialize, Serialize};

use super::{Result, Store, script};
use crate::ids::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Token {
    /// For a worker's token, the worker's.
    pub name: String,
    pub holder: Holder,
    pub created_by: String,
    pub created: Time,
    pub expires: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holder {
    Operator {
        roles: Vec<String>,
        repositories: Vec<String>,
    },
    /// For machines that have yet to join.
    JoinToken {
        max_uses: u32,
    },
    Worker,
}

pub enum Enrolment {
    Done,
    NameTaken,
    UsedUp,
}

impl Store {
    pub async fn token(&self, digest: &str) -> Result<Option<Token>> {
        let json: Option<String> = self.unconfirmed().hget(format!("gantry:token:{digest}"), "json").await?;
        Ok(json.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// False if the name is taken.
    pub async fn add_token(&self, digest: &str, token: &Token) -> Result<bool> {
        let mut script = script!("add_token");
        script
            .arg(&token.name)
            .arg(digest)
            .arg(serde_json::to_string(token)?)
            .arg(token.expires.map(|at| at.0));
        Ok(script.invoke_async(&mut self.confirmed()).await?)
    }

    /// All but the workers'.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for digest in self.unconfirmed().hvals::<_, Vec<String>>("gantry:tokens").await? {
            tokens.extend(self.token(&digest).await?);
        }
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tokens)
    }

    /// False if there is none.
    pub async fn revoke_token(&self, name: &str) -> Result<bool> {
        Ok(script!("revoke_token").arg(name).invoke_async(&mut self.confirmed()).await?)
    }

    /// Spends one use of the join token with the digest `join_token` on a worker's token.
    pub async fn enrol(&self, join_token: &str, digest: &str, token: &Token) -> Result<Enrolment> {
        let mut script = script!("enrol");
        script.arg(join_token).arg(&token.name).arg(digest).arg(serde_json::to_string(token)?);
        Ok(match script.invoke_async::<String>(&mut self.confirmed()).await?.as_str() {
            "done" => Enrolment::Done,
            "taken" => Enrolment::NameTaken,
            _ => Enrolment::UsedUp,
        })
    }
}
