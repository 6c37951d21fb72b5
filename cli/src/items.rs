//! `gantry items`.

use std::io::IsTerminal;

use gantry_proto::v1::watch_response::Update;
use gantry_proto::v1::{
    ApproveItemRequest, Artifact, DownloadRequest, Item, ItemRequest, ListRequest, ResumeRequest, State,
    Until,
};
use serde_json::{Value, json};

use crate::args::{Format, Items, Wait};
use crate::client::{Client, with_client_by};
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::follow::{Start, settle, watch};
use crate::output::{self, headline};
use crate::parts::Purpose;

pub async fn execute(context: Context, command: Items) -> Result<Exit> {
    let goes_on = matches!(
        command,
        Items::Wait { .. } | Items::Retry { .. } | Items::Resume { .. } | Items::Approve { .. }
    );
    let (purpose, format) = (if goes_on { Purpose::Work } else { Purpose::Answer }, context.format);
    let wait = if let Items::Wait { wait, .. } = command { wait } else { Wait::default() };
    with_client_by(&context, purpose, wait, async |client| {
        let operator = &mut client.operator;
        let item = match command {
            Items::Ls { states, limit } => return list(client, states, limit, format).await,
            Items::Log { id, trajectory: true, .. } => {
                return download(client, id, Artifact::Trajectory, Format::Text).await;
            }
            Items::Log { id, follow, .. } => return log(client, &id, follow, format).await,
            Items::Diff { id } => return download(client, id, Artifact::Diff, format).await,
            Items::Wait { id, .. } => {
                let item = wait
                    .limit("the coordinator answered", operator.get(ItemRequest { id }))
                    .await??
                    .into_inner();
                return settle(client, item, Start::Existing, wait, format).await;
            }
            Items::Show { id } => operator.get(ItemRequest { id }).await,
            Items::Cancel { id } => operator.cancel(ItemRequest { id }).await,
            Items::Retry { id } => operator.retry(ItemRequest { id }).await,
            Items::Resume { id, guidance } => operator.resume(ResumeRequest { id, guidance }).await,
            Items::Approve { id } => {
                let (id, tree) = id.split_once('@').unwrap_or((&id, ""));
                operator.approve(ApproveItemRequest { id: id.into(), tree: tree.into() }).await
            }
        };
        let item = item?.into_inner();
        // With no standing coordinator, the item moves only while this command runs.
        if goes_on && client.is_own {
            return settle(client, item, Start::Existing, wait, format).await;
        }
        output::item(&item, format);
        Ok(Exit::Success)
    })
    .await
}

async fn list(client: &mut Client, states: Vec<State>, limit: u32, format: Format) -> Result<Exit> {
    let mut request =
        ListRequest { states: states.into_iter().map(Into::into).collect(), ..Default::default() };
    let mut items: Vec<Item> = Vec::new();
    while items.len() < limit as usize {
        request.page_size = limit - items.len() as u32;
        let page = client.operator.list(request.clone()).await?.into_inner();
        items.extend(page.items);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    if format == Format::Json {
        output::json(&items.iter().map(output::item_json).collect());
    } else {
        let row = |item: &Item| {
            let result = if item.pull_request.is_empty() { &item.branch } else { &item.pull_request };
            [
                item.id.clone(),
                output::state_name(item),
                item.lane.clone(),
                item.turns.to_string(),
                headline(&item.title, 50),
                result.clone(),
            ]
        };
        let header = ["ITEM", "STATE", "LANE", "TURNS", "TITLE", "PROPOSAL"].map(String::from);
        output::table(&[header].into_iter().chain(items.iter().map(row)).collect::<Vec<_>>());
    }
    Ok(Exit::Success)
}

async fn log(client: &mut Client, id: &str, follow: bool, format: Format) -> Result<Exit> {
    let mut entries = Vec::new();
    watch(client, id, if follow { Until::Done } else { Until::Now }, |update| match (update, format) {
        (Update::Entry(entry), Format::Json) => entries.push(output::entry_json(&entry)),
        (Update::Entry(entry), Format::Text) => output::line(output::entry_text(&entry)),
        (Update::Progress(text), _) => output::note(format!("  {}", headline(&text, 500))),
        (Update::Item(_), _) => {}
    })
    .await?;
    if format == Format::Json {
        output::json(&Value::Array(entries));
    }
    Ok(Exit::Success)
}

/// Exact bytes go to a pipe or a file, and only printable ones to a terminal.
async fn download(client: &mut Client, id: String, artifact: Artifact, format: Format) -> Result<Exit> {
    let exact = format == Format::Text && !std::io::stdout().is_terminal();
    let mut chunks = client
        .operator
        .download(DownloadRequest { id: id.clone(), artifact: artifact.into() })
        .await?
        .into_inner();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.message().await? {
        if exact { output::raw(&chunk.data) } else { bytes.extend_from_slice(&chunk.data) }
    }
    let text = String::from_utf8_lossy(&bytes);
    match format {
        Format::Json => output::json(&json!({ "id": id, "diff": text })),
        Format::Text => output::raw(output::printable(&text.replace("\r\n", "\n")).as_bytes()),
    }
    Ok(Exit::Success)
}
