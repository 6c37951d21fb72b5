//! `gantry providers`.

use gantry_proto::v1::ProviderPause;
use serde_json::json;

use crate::client::ask;
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::output::{self, Format, Width, headline};

#[derive(clap::Subcommand)]
pub enum Providers {
    /// List the model accounts that are paused, with the provider's own words
    #[command(after_help = "Example:\n  gantry providers ls")]
    Ls,
    /// Try paused accounts again now
    #[command(after_help = "Example:\n  gantry providers resume anthropic")]
    Resume {
        /// `anthropic` or `openai`. Both by default
        provider: Option<String>,
    },
}

pub async fn execute(context: Context, command: Providers) -> Result<Exit> {
    let resumes = matches!(command, Providers::Resume { .. });
    let pauses = ask(&context, async |client| match command {
        Providers::Ls => client.paused_accounts().await,
        Providers::Resume { provider } => client.resume_accounts(provider).await,
    })
    .await?;
    let state = if resumes { "resumed" } else { "paused" };
    let document = |it: &ProviderPause| {
        json!({
            "provider": it.provider, "upstream": it.upstream, "account": it.account, "state": state,
            "cause": it.cause, "reason": it.reason, "since": it.since, "next_try": it.next_try,
        })
    };
    let row = |it: ProviderPause| {
        let next_try = if resumes { "now".into() } else { it.next_try };
        let reason = headline(&it.reason, Width::ProviderReason);
        [it.provider, headline(&it.upstream, Width::Cell), it.account, it.cause, next_try, reason]
    };
    let head = ["PROVIDER", "UPSTREAM", "ACCOUNT", "CAUSE", "NEXT TRY", "REASON"];
    match context.format {
        Format::Json => output::json(&pauses.iter().map(document).collect()),
        Format::Text if pauses.is_empty() => output::line("no account is paused"),
        Format::Text => output::table(head, pauses.into_iter().map(row)),
    }
    Ok(Exit::Success)
}
