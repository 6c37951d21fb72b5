//! `gantry items`.

use std::io::IsTerminal;

use gantry_proto::v1::watch_response::Update;
use gantry_proto::v1::{
    ApproveItemRequest, Artifact, DownloadRequest, Item, ItemRequest, ListRequest, ResumeRequest, State,
    TellRequest, Until,
};
use serde_json::{Value, json};

use crate::client::{Client, with_client};
use crate::config::Context;
use crate::failure::{Exit, Result};
use crate::follow::{Start, follow, watch};
use crate::output::{self, Format, Width, enum_name, headline};
use crate::stack::Purpose;
use crate::view;
use crate::wait::Wait;

#[derive(clap::Subcommand)]
pub enum Items {
    /// List items, newest first
    #[command(after_help = "Example:\n  gantry items ls --state escalated --state quarantined")]
    Ls(Listing),
    /// Show an item, and what it is waiting for
    #[command(after_help = "Example:\n  gantry items show ID --format json")]
    Show { id: String },
    /// Print an item's log
    #[command(after_help = "Example:\n  gantry items log ID --trajectory > trajectory.jsonl")]
    Log {
        id: String,
        /// Keep printing, with a running turn's progress, until the item stops
        #[arg(long)]
        follow: bool,
        /// As JSON lines, with everything that each job printed
        #[arg(long, conflicts_with = "follow")]
        trajectory: bool,
    },
    /// Print an item's latest change, even a refused one
    #[command(after_help = "Example:\n  gantry items diff ID | git apply")]
    Diff { id: String },
    /// Follow an item, and exit as `gantry run` would
    #[command(after_help = "Example:\n  gantry items wait ID --until green --timeout 1h")]
    Wait {
        id: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Stop an item for good
    #[command(after_help = "Example:\n  gantry items cancel ID")]
    Cancel { id: String },
    /// Start an escalated item afresh, with new budgets
    #[command(after_help = "Example:\n  gantry items retry ID")]
    Retry { id: String },
    /// Let an escalated item's agent go on from where it stopped, with new budgets
    #[command(after_help = "Example:\n  gantry items resume ID --guidance 'Keep the old flag working'")]
    Resume {
        id: String,
        /// What to tell the agent
        #[arg(long, default_value = "", hide_default_value = true)]
        guidance: String,
    },
    /// Hand words to an item's agent, before anything more is published
    #[command(after_help = "Example:\n  gantry items tell ID 'Round half to even'")]
    Tell { id: String, text: String },
    /// Propose a change that waits for approval
    #[command(after_help = "Example:\n  gantry items diff ID && gantry items approve ID")]
    Approve {
        /// With @TREE, only if the change is still that tree
        #[arg(value_name = "ID[@TREE]")]
        id: String,
    },
}

#[derive(clap::Args)]
pub struct Listing {
    /// Only items in this state
    #[arg(long = "state", value_name = "STATE", value_parser = parse_state)]
    states: Vec<State>,
    /// Only items of this repository, as the list names it
    #[arg(long)]
    repo: Option<String>,
    /// Only items of the ticket with this number
    #[arg(long)]
    ticket: Option<u64>,
    /// The most items to list
    #[arg(long, default_value_t = 50)]
    limit: u32,
}

/// A filter may pass few items, so it reads the largest pages that there are.
const FILTERED_PAGE: u32 = 1000;

fn parse_state(name: &str) -> Result<State, String> {
    let states = || (1..).map_while(|number| State::try_from(number).ok());
    let named = |state: &State| enum_name(state.as_str_name());
    let names = Vec::from_iter(states().map(|state| named(&state))).join(", ");
    states().find(|state| named(state) == name).ok_or(format!("the states are {names}"))
}

pub async fn execute(context: Context, command: Items) -> Result<Exit> {
    let restarts = matches!(
        command,
        Items::Retry { .. } | Items::Resume { .. } | Items::Tell { .. } | Items::Approve { .. }
    );
    let goes_on = restarts || matches!(command, Items::Wait { .. });
    let (purpose, format) = (if goes_on { Purpose::Work } else { Purpose::Answer }, context.format);
    let wait = if let Items::Wait { wait, .. } = command { wait } else { Wait::default() };
    with_client(&context, purpose, wait, async |client| {
        let operator = &mut client.operator;
        let item = match command {
            Items::Ls(listing) => return list(client, listing, format).await,
            Items::Log { id, trajectory: true, .. } => {
                return download(client, id, Artifact::Trajectory, Format::Text).await;
            }
            Items::Log { id, follow: true, .. } => return log(client, &id, Until::Done, format).await,
            Items::Log { id, .. } => return log(client, &id, Until::Now, format).await,
            Items::Diff { id } => return download(client, id, Artifact::Diff, format).await,
            Items::Wait { id, .. } => {
                let item = wait.limit("the coordinator answered", operator.get(ItemRequest { id })).await??;
                return follow(client, item.into_inner(), Start::Existing, wait, format).await;
            }
            Items::Show { id } => operator.get(ItemRequest { id }).await,
            Items::Cancel { id } => operator.cancel(ItemRequest { id }).await,
            Items::Retry { id } => operator.retry(ItemRequest { id }).await,
            Items::Resume { id, guidance } => operator.resume(ResumeRequest { id, guidance }).await,
            Items::Tell { id, text } => operator.tell(TellRequest { id, text }).await,
            Items::Approve { id } => {
                let (id, tree) = id.split_once('@').unwrap_or((&id, ""));
                operator.approve(ApproveItemRequest { id: id.into(), tree: tree.into() }).await
            }
        };
        let item = item?.into_inner();
        // With no standing coordinator, the item moves only while this command runs.
        if restarts && client.is_own {
            return follow(client, item, Start::Existing, wait, format).await;
        }
        view::item(&item, format);
        Ok(Exit::Success)
    })
    .await
}

async fn list(client: &mut Client, listing: Listing, format: Format) -> Result<Exit> {
    let Listing { states, repo, ticket, limit } = listing;
    let is_wanted = |item: &Item| {
        repo.as_ref().is_none_or(|repo| item.repository.eq_ignore_ascii_case(repo))
            && ticket.is_none_or(|number| item.ticket_number == number)
    };
    let mut request =
        ListRequest { states: states.into_iter().map(Into::into).collect(), ..Default::default() };
    let mut items: Vec<Item> = Vec::new();
    while items.len() < limit as usize {
        let left = limit - items.len() as u32;
        request.page_size = if repo.is_some() || ticket.is_some() { FILTERED_PAGE } else { left };
        let page = client.operator.list(request.clone()).await?.into_inner();
        items.extend(page.items.into_iter().filter(is_wanted).take(left as usize));
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    if format == Format::Json {
        output::json(&items.iter().map(view::item_json).collect());
    } else {
        let row = |it: Item| {
            let state = view::state_name(&it);
            let proposal = if it.pull_request.is_empty() { it.branch } else { it.pull_request };
            let place = match it.ticket_number {
                0 => it.repository,
                number => format!("{}#{number}", it.repository),
            };
            [it.id, state, place, it.lane, it.turns.to_string(), headline(&it.title, Width::Title), proposal]
        };
        output::table(
            ["ITEM", "STATE", "TICKET", "LANE", "TURNS", "TITLE", "PROPOSAL"],
            items.into_iter().map(row),
        );
    }
    Ok(Exit::Success)
}

async fn log(client: &mut Client, id: &str, until: Until, format: Format) -> Result<Exit> {
    let mut entries = Vec::new();
    watch(client, id, until, |update| match (update, format) {
        (Update::Entry(entry), Format::Json) => entries.push(view::entry_json(&entry)),
        (Update::Entry(entry), Format::Text) => output::line(view::entry_text(&entry)),
        (Update::Progress(text), _) => output::note(format!("  {}", headline(&text, Width::Progress))),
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
    let request = DownloadRequest { id: id.clone(), artifact: artifact.into() };
    let mut chunks = client.operator.download(request).await?.into_inner();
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
