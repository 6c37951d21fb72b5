//! `gantry tokens`.

use std::time::Duration;

use gantry_proto::v1::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, Token};

use crate::client::{Client, millis};
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::output::{self, Format};
use crate::view;

#[derive(clap::Subcommand)]
pub enum Tokens {
    /// Make a token, and print it this once
    #[command(after_help = "Example:\n  gantry tokens create ci --role submit --repo 'acme/*' --expires 90d")]
    Create {
        /// Recorded with every change that the token makes
        name: String,
        /// view, submit, submit-inline, approve or admin
        #[arg(long = "role", value_name = "ROLE", required = true, value_delimiter = ',')]
        roles: Vec<String>,
        /// Limit it to the repositories that match
        #[arg(long = "repo", value_name = "GLOB")]
        repositories: Vec<String>,
        /// How long it lasts [default: until it is revoked]
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        expires: Option<Duration>,
    },
    /// List operators' tokens and join tokens
    #[command(after_help = "Example:\n  gantry tokens ls")]
    Ls,
    /// Make a token stop working
    #[command(after_help = "Example:\n  gantry tokens revoke ci")]
    Revoke { name: String },
}

pub async fn execute(context: Context, command: Tokens) -> Result<Exit> {
    let mut admin = Client::standing(&context).await?.admin();
    match command {
        Tokens::Create { name, roles, repositories, expires } => {
            let request =
                CreateTokenRequest { name, roles, repositories, expires_in_ms: expires.map(millis) };
            let made = admin.create_token(request).await?.into_inner();
            view::new_token(&made.token.unwrap_or_default(), &made.secret, context.format);
        }
        Tokens::Ls => {
            let tokens = admin.list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
            let row = |it: Token| {
                [it.name, it.roles.join(","), it.repositories.join(","), it.created_by, it.expires_at]
            };
            let head = ["NAME", "ROLES", "REPOSITORIES", "MADE BY", "EXPIRES"];
            match context.format {
                Format::Json => output::json(&tokens.iter().map(view::token_json).collect()),
                Format::Text => output::table(head, tokens.into_iter().map(row)),
            }
        }
        Tokens::Revoke { name } => {
            admin.revoke_token(RevokeTokenRequest { name: name.clone() }).await?;
            view::change_made(&name, "revoked", context.format);
        }
    }
    Ok(Exit::Success)
}
