//! `gantry tokens`.

use std::time::Duration;

use gantry_proto::v1::admin_client::AdminClient;
use gantry_proto::v1::{CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, Token};
use serde_json::{Value, json};

use crate::args::Format;
use crate::client::Client;
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::output;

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

pub fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

pub async fn execute(context: Context, command: Tokens) -> Result<Exit> {
    let mut admin = AdminClient::new(Client::standing(&context).await?.connection);
    match command {
        Tokens::Create { name, roles, repositories, expires } => {
            let request =
                CreateTokenRequest { name, roles, repositories, expires_in_ms: expires.map(millis) };
            let made = admin.create_token(request).await?.into_inner();
            print_new(&made.token.unwrap_or_default(), &made.secret, context.format);
        }
        Tokens::Ls => {
            let tokens = admin.list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
            let row = |it: Token| {
                [it.name, it.roles.join(","), it.repositories.join(","), it.created_by, it.expires_at]
            };
            match context.format {
                Format::Json => output::json(&tokens.iter().map(as_json).collect()),
                Format::Text => {
                    let head = ["NAME", "ROLES", "REPOSITORIES", "MADE BY", "EXPIRES"].map(String::from);
                    output::table(&Vec::from_iter([head].into_iter().chain(tokens.into_iter().map(row))));
                }
            }
        }
        Tokens::Revoke { name } => {
            admin.revoke_token(RevokeTokenRequest { name: name.clone() }).await?;
            print_change(&name, "revoked", context.format);
        }
    }
    Ok(Exit::Success)
}

pub fn print_change(name: &str, state: &str, format: Format) {
    match format {
        Format::Json => output::json(&json!({ "name": name, "change": state })),
        Format::Text => output::line(format!("{name} is {state}")),
    }
}

/// As text, the secret is alone on standard output, ready for a file.
pub fn print_new(token: &Token, secret: &str, format: Format) {
    let mut document = as_json(token);
    document["token"] = secret.into();
    match format {
        Format::Json => output::json(&document),
        Format::Text => output::line(secret),
    }
}

fn as_json(token: &Token) -> Value {
    json!({
        "name": token.name,
        "roles": token.roles,
        "repositories": token.repositories,
        "created_by": token.created_by,
        "created_at": token.created_at,
        "expires_at": Some(&token.expires_at).filter(|time| !time.is_empty()),
    })
}
