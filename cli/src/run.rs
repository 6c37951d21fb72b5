//! `gantry run`.

use gantry_coordinator::policy::{Vendor, starter};
use gantry_proto::v1::{Item, ListRequest, State, SubmitRequest, submit_request};

use crate::args::{Agent, Run, Wait};
use crate::client::{Client, with_client_by};
use crate::config::{Context, read_text, repository_name};
use crate::failure::{Exit, Result};
use crate::follow::{Start, settle};
use crate::output;
use crate::parts::Purpose;

pub async fn run(context: Context, run: Run) -> Result<Exit> {
    let (detach, wait) = (run.detach, run.wait);
    let read = wait.limit("the ticket was read", tokio::task::spawn_blocking(|| request(run))).await?;
    let mut request = tonic::Request::new(read.map_err(std::io::Error::from)??);
    // CI systems that trace their steps name the current span in this variable.
    if let Some(span) = std::env::var("TRACEPARENT").ok().and_then(|span| span.parse().ok()) {
        request.metadata_mut().insert(gantry_proto::trace::HEADER, span);
    }
    if detach {
        let mut client = wait.limit("the coordinator answered", Client::standing(&context)).await??;
        output::item(&submit(&mut client, request, wait).await?, context.format);
        return Ok(Exit::Success);
    }
    with_client_by(&context, Purpose::Work, wait, async |client| {
        if client.is_own {
            mention_unfinished(client).await?;
        }
        let item = submit(client, request, wait).await?;
        settle(client, item, Start::Submitted, wait, context.format).await
    })
    .await
}

async fn submit(client: &mut Client, request: tonic::Request<SubmitRequest>, wait: Wait) -> Result<Item> {
    let what = "the ticket was accepted; see that the coordinator and the repository answer";
    Ok(wait.limit(what, client.operator.submit(request)).await??.into_inner())
}

/// Parts that one run has started work on no other item, which can still hold a place in its lane.
async fn mention_unfinished(client: &mut Client) -> Result<()> {
    let states = vec![State::Ready.into(), State::Running.into()];
    let listed = client.operator.list(ListRequest { states, page_size: 3, ..Default::default() }).await?;
    for Item { id, title, .. } in listed.into_inner().items {
        let title = output::headline(&title, 50);
        output::note(format!(
            "an earlier item, \"{title}\", is unfinished and stays so; see `gantry items wait|cancel {id}`"
        ));
    }
    Ok(())
}

fn request(run: Run) -> Result<SubmitRequest> {
    let (repository, ticket) = match run.ticket {
        Some((repository, number)) => (repository, submit_request::Ticket::Number(number)),
        None => {
            let body = run.body_file.as_deref().map(read_text).transpose()?.unwrap_or_default();
            let text =
                submit_request::Text { title: run.title.unwrap_or_default(), body, labels: run.labels };
            (repository_name(run.repo.as_deref())?, submit_request::Ticket::Text(text))
        }
    };
    let lanes_yaml = match (run.lanes, run.agent) {
        (Some(file), _) => Some(read_text(&file)?).filter(|text| !text.is_empty()).ok_or_else(|| {
            Exit::Invalid.because(format!("{} is empty; `gantry init` writes a lanes file", file.display()))
        })?,
        _ if run.checks.is_empty() => String::new(),
        (None, Some(Agent::Codex)) => starter::for_checks(&run.checks, Vendor::Codex),
        (None, Some(Agent::Claude) | None) => starter::for_checks(&run.checks, Vendor::Claude),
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
