//! `gantry run`.

use gantry_coordinator::policy::{Vendor, starter};
use gantry_proto::v1::{SubmitRequest, submit_request};

use crate::args::{Agent, Run};
use crate::client::{Client, with_client_by};
use crate::config::{Context, read_text, repository_name};
use crate::failure::{Exit, Result};
use crate::follow::{Start, settle};
use crate::output;
use crate::parts::Purpose;

pub async fn run(context: Context, run: Run) -> Result<Exit> {
    let (detach, wait) = (run.detach, run.wait);
    let mut request = tonic::Request::new(request(run)?);
    // CI systems that trace their steps name the current span in this variable.
    if let Some(span) = std::env::var("TRACEPARENT").ok().and_then(|span| span.parse().ok()) {
        request.metadata_mut().insert(gantry_proto::trace::HEADER, span);
    }
    if detach {
        let item = Client::standing(&context).await?.operator.submit(request).await?.into_inner();
        output::item(&item, context.format);
        return Ok(Exit::Success);
    }
    with_client_by(&context, Purpose::Work, wait, async |client| {
        let item = client.operator.submit(request).await?.into_inner();
        settle(client, item, Start::Submitted, wait, context.format).await
    })
    .await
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
