//! `gantry run`.

use std::path::PathBuf;

use gantry_coordinator::policy::{Vendor, starter};
use gantry_proto::v1::{Item, ListRequest, State, SubmitRequest, submit_request};

use crate::choice::one_of;
use crate::client::{Client, with_client};
use crate::config::{Context, read_text, repository_name};
use crate::failure::{Exit, Result};
use crate::follow::{Start, follow};
use crate::output::{self, Width};
use crate::stack::Purpose;
use crate::view;
use crate::wait::Wait;

#[derive(clap::Args)]
pub struct RunArgs {
    /// An issue or pull request on a configured forge
    #[arg(value_name = "OWNER/REPO#N", value_parser = forge_ticket, required_unless_present = "title")]
    #[arg(conflicts_with_all = ["repo", "title", "body_file", "labels"])]
    ticket: Option<(String, u64)>,
    /// The lane; needed when there are several
    #[arg(long)]
    lane: Option<String>,
    /// The repository [default: the one that you are in]
    #[arg(long, value_name = "PATH_OR_URL")]
    repo: Option<String>,
    /// The ticket's title
    #[arg(long, allow_hyphen_values = true)]
    title: Option<String>,
    /// The ticket's text, or - for standard input
    #[arg(long, value_name = "FILE")]
    body_file: Option<PathBuf>,
    /// A label on the ticket
    #[arg(long = "label", value_name = "LABEL")]
    labels: Vec<String>,
    /// An acceptance criterion, in place of the ticket's checklist
    #[arg(long = "criterion", value_name = "TEXT")]
    criteria: Vec<String>,
    /// A lanes file to use in place of the repository's
    #[arg(long, value_name = "FILE")]
    lanes: Option<PathBuf>,
    /// With no lanes file: a command that the change must pass
    #[arg(long = "check", value_name = "COMMAND", conflicts_with_all = ["lanes", "lane"])]
    checks: Vec<String>,
    /// With --check: the agent
    #[arg(long, requires = "checks", value_parser = one_of(&[("claude", Vendor::Claude), ("codex", Vendor::Codex)]))]
    agent: Option<Vendor>,
    /// Repeating a command with the same key returns the first one's item
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Submit, and do not follow
    #[arg(long, conflicts_with_all = ["until", "timeout"])]
    detach: bool,
    #[command(flatten)]
    wait: Wait,
}

fn forge_ticket(text: &str) -> Result<(String, u64), &'static str> {
    let parts = text.rsplit_once('#').and_then(|(name, number)| Some((name.into(), number.parse().ok()?)));
    parts.ok_or("write it as OWNER/REPO#NUMBER, or give --title")
}

pub async fn execute(context: Context, run: RunArgs) -> Result<Exit> {
    let (detach, wait) = (run.detach, run.wait);
    let mut request = tonic::Request::new(if run.body_file.is_some() || run.lanes.is_some() {
        // A pipe may never end, and the timeout must still apply.
        let read = tokio::task::spawn_blocking(|| request(run));
        wait.limit("the ticket was read", read).await?.map_err(std::io::Error::from)??
    } else {
        request(run)?
    });
    // CI systems that trace their steps name the current span in this variable.
    if let Some(span) = std::env::var("TRACEPARENT").ok().and_then(|span| span.parse().ok()) {
        request.metadata_mut().insert(gantry_proto::trace::HEADER, span);
    }
    if detach {
        let mut client = wait.limit("the coordinator answered", Client::standing(&context)).await??;
        view::item(&submit(&mut client, request, wait).await?, context.format);
        return Ok(Exit::Success);
    }
    with_client(&context, Purpose::Work, wait, async |client| {
        if client.is_own {
            mention_unfinished(client).await?;
        }
        let item = submit(client, request, wait).await?;
        follow(client, item, Start::Submitted, wait, context.format).await
    })
    .await
}

async fn submit(client: &mut Client, request: tonic::Request<SubmitRequest>, wait: Wait) -> Result<Item> {
    let what = "the ticket was accepted; see that the coordinator and the repository answer";
    Ok(wait.limit(what, client.operator.submit(request)).await??.into_inner())
}

/// A coordinator that this command started works on no earlier item, though one may occupy a slot of the lane.
async fn mention_unfinished(client: &mut Client) -> Result<()> {
    const MAX_MENTIONED: u32 = 3;
    let states = vec![State::Ready.into(), State::Running.into()];
    let request = ListRequest { states, page_size: MAX_MENTIONED, ..Default::default() };
    for Item { id, title, .. } in client.operator.list(request).await?.into_inner().items {
        let title = output::headline(&title, Width::Title);
        output::note(format!(
            "an earlier item, \"{title}\", is unfinished and stays so; see `gantry items wait|cancel {id}`"
        ));
    }
    Ok(())
}

fn request(run: RunArgs) -> Result<SubmitRequest> {
    let (repository, ticket) = match run.ticket {
        Some((repository, number)) => (repository, submit_request::Ticket::Number(number)),
        None => {
            let body = run.body_file.as_deref().map(read_text).transpose()?.unwrap_or_default();
            let text =
                submit_request::Text { title: run.title.unwrap_or_default(), body, labels: run.labels };
            (repository_name(run.repo.as_deref())?, submit_request::Ticket::Text(text))
        }
    };
    let lanes_yaml = match run.lanes {
        Some(file) => Some(read_text(&file)?).filter(|text| !text.is_empty()).ok_or_else(|| {
            Exit::Invalid.because(format!("{} is empty; `gantry init` writes a lanes file", file.display()))
        })?,
        None if run.checks.is_empty() => String::new(),
        None => starter::for_checks(&run.checks, run.agent.unwrap_or_default()),
    };
    Ok(SubmitRequest {
        idempotency_key: run.idempotency_key.unwrap_or_default(),
        repository,
        lane: run.lane.unwrap_or_default(),
        lanes_yaml,
        ticket: Some(ticket),
        criteria: run.criteria,
    })
}
