//! `gantry providers`.

use gantry_proto::v1::admin_client::AdminClient;
use gantry_proto::v1::{ListProviderPausesRequest, ProviderPause, ResumeProviderRequest};
use serde_json::json;

use crate::args::Format;
use crate::client::{Client, with_client};
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::output::{self, headline};
use crate::parts::Purpose;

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
    let (pauses, state) = with_client(&context, Purpose::Answer, async |client| match command {
        Providers::Ls => Ok((paused(client).await?, "paused")),
        Providers::Resume { provider } => Ok((resume(client, provider).await?, "resumed")),
    })
    .await?;
    let document = |it: &ProviderPause| {
        json!({
            "provider": it.provider, "upstream": it.upstream, "account": it.account, "state": state,
            "cause": it.cause, "reason": it.reason, "since": it.since, "next_try": it.next_try,
        })
    };
    let row = |it: ProviderPause| {
        let next_try = if state == "paused" { it.next_try } else { "now".into() };
        [it.provider, headline(&it.upstream, 80), it.account, it.cause, next_try, headline(&it.reason, 300)]
    };
    let head = ["PROVIDER", "UPSTREAM", "ACCOUNT", "CAUSE", "NEXT TRY", "REASON"].map(String::from);
    match context.format {
        Format::Json => output::json(&pauses.iter().map(document).collect()),
        Format::Text if pauses.is_empty() => output::line("no account is paused"),
        Format::Text => output::table(&Vec::from_iter([head].into_iter().chain(pauses.into_iter().map(row)))),
    }
    Ok(Exit::Success)
}

pub async fn paused(client: &Client) -> Result<Vec<ProviderPause>> {
    let mut admin = AdminClient::new(client.connection.clone());
    Ok(admin.list_provider_pauses(ListProviderPausesRequest {}).await?.into_inner().pauses)
}

pub async fn resume(client: &Client, provider: Option<String>) -> Result<Vec<ProviderPause>> {
    let request = ResumeProviderRequest { provider: provider.unwrap_or_default() };
    Ok(AdminClient::new(client.connection.clone()).resume_provider(request).await?.into_inner().pauses)
}
