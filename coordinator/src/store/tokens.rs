//! Tokens, each kept under its SHA-256. They are long and random, so a slow hash would add nothing.

use anyhow::Result;
use redis::AsyncCommands;
use serde::{Deserialize, Serialize};

use super::{Store, decode, script};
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
    /// Machines that have yet to join.
    Newcomers {
        most: u32,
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
        let json: Option<String> = self.glance().hget(format!("gantry:token:{digest}"), "json").await?;
        json.as_deref().map(decode).transpose()
    }

    /// False if the name is taken.
    pub async fn add_token(&self, digest: &str, token: &Token) -> Result<bool> {
        let mut script = script!("add_token");
        script
            .arg(&token.name)
            .arg(digest)
            .arg(serde_json::to_string(token)?)
            .arg(token.expires.map(|at| at.0));
        Ok(script.invoke_async(&mut self.redis()).await?)
    }

    /// All but the workers'.
    pub async fn tokens(&self) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for digest in self.glance().hvals::<_, Vec<String>>("gantry:tokens").await? {
            tokens.extend(self.token(&digest).await?);
        }
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tokens)
    }

    /// False if there is none.
    pub async fn revoke_token(&self, name: &str) -> Result<bool> {
        Ok(script!("revoke_token").arg(name).invoke_async(&mut self.redis()).await?)
    }

    /// Spends one use of the join token with the digest `invitation` on a worker's token.
    pub async fn enrol(&self, invitation: &str, digest: &str, token: &Token) -> Result<Enrolment> {
        let mut script = script!("enrol");
        script.arg(invitation).arg(&token.name).arg(digest).arg(serde_json::to_string(token)?);
        Ok(match script.invoke_async::<String>(&mut self.redis()).await?.as_str() {
            "done" => Enrolment::Done,
            "taken" => Enrolment::NameTaken,
            _ => Enrolment::UsedUp,
        })
    }
}
