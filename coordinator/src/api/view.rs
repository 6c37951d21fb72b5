//! Items as callers see them.

use gantry_proto::v1;

use crate::api::Services;
use crate::error::Result;
use crate::flow::{self, Item, Outcome, State};
use crate::policy::Provider;

pub const PROVIDERS: [Provider; 2] = [Provider::Anthropic, Provider::Openai];

pub async fn item(services: &Services, item: &Item) -> Result<v1::Item> {
    let (request, plan) = (&item.request, &item.policy.plan);
    let check = |run: &flow::CheckResult| v1::CheckResult {
        name: plan.checks.get(run.check).map(|check| check.name.clone()).unwrap_or_default(),
        status: run.status.to_string(),
        tree: run.tree.to_string(),
        as_is: run.tree == item.lineage.tree,
    };
    let status = services.fleet.status(item).await?;
    Ok(v1::Item {
        id: item.id.to_string(),
        state: state(item.state()).into(),
        outcome: item.outcome.map_or(v1::Outcome::Unspecified, outcome).into(),
        reason: item.reason().into(),
        waiting_for: status.waiting_for,
        out_of_credit: status.out_of_credit,
        repository: request.repository.clone(),
        lane: request.lane.clone(),
        title: item.kind.title(),
        ticket_number: item.kind.reference().and_then(|ticket| ticket.number()).unwrap_or(0),
        turns: item.ledger.turns,
        branch: text(item.proposal.as_ref().map(|_| &item.lineage.branch)),
        commit: text(item.proposal.as_ref().map(|proposal| proposal.commit)),
        pull_request: text(item.pull().map(|pull| &pull.url)),
        held: item.holds(),
        checks: item.results.iter().flat_map(|results| &results.checks).map(check).collect(),
        usage: Some(item.ledger.usage.into()),
        model: item.ledger.model.clone(),
        policy_commit: item.policy.commit.to_string(),
        base_commit: item.lineage.base.to_string(),
        harness_commit: text(item.policy.harness.as_ref().map(|harness| harness.commit)),
        tree: text(item.results.as_ref().map(|results| results.tree)),
        submitted_by: request.submitted_by.clone(),
        created_at: item.created_at.to_string(),
        updated_at: item.updated_at.to_string(),
    })
}

pub fn text(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn state(state: State) -> v1::State {
    match state {
        State::Ready => v1::State::Ready,
        State::Running => v1::State::Running,
        State::Proposed => v1::State::Proposed,
        State::InReview => v1::State::InReview,
        State::Done => v1::State::Done,
        State::Escalated => v1::State::Escalated,
        State::Quarantined => v1::State::Quarantined,
        State::Closed => v1::State::Closed,
        State::Ignored => v1::State::Ignored,
    }
}

fn outcome(outcome: Outcome) -> v1::Outcome {
    match outcome {
        Outcome::Converged => v1::Outcome::Converged,
        Outcome::Budget => v1::Outcome::Budget,
        Outcome::Stuck => v1::Outcome::Stuck,
        Outcome::Tamper => v1::Outcome::Tamper,
        Outcome::OperatorError => v1::Outcome::OperatorError,
        Outcome::Error => v1::Outcome::Error,
        Outcome::Aborted => v1::Outcome::Aborted,
    }
}

impl From<Provider> for v1::Provider {
    fn from(provider: Provider) -> Self {
        match provider {
            Provider::Anthropic => Self::Anthropic,
            Provider::Openai => Self::Openai,
        }
    }
}

pub fn providers(offered: &[v1::Provider]) -> impl Iterator<Item = Provider> {
    PROVIDERS.into_iter().filter(|provider| offered.contains(&(*provider).into()))
}

impl From<flow::Entry> for v1::LogEntry {
    fn from(entry: flow::Entry) -> Self {
        let flow::Entry { time, kind, turn, message, data } = entry;
        Self { timestamp: time.to_string(), r#type: kind, turn, message, data_json: data.to_string() }
    }
}

impl From<flow::Usage> for v1::Usage {
    fn from(usage: flow::Usage) -> Self {
        Self {
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            cache_read_tokens: usage.cache_read_tokens,
            cache_write_tokens: usage.cache_write_tokens,
            requests: usage.requests,
            cost_micros: usage.cost_micros,
            unpriced_requests: usage.unpriced_requests,
        }
    }
}

impl From<v1::Usage> for flow::Usage {
    fn from(usage: v1::Usage) -> Self {
        Self {
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            cache_read_tokens: usage.cache_read_tokens,
            cache_write_tokens: usage.cache_write_tokens,
            requests: usage.requests,
            cost_micros: usage.cost_micros,
            unpriced_requests: usage.unpriced_requests,
        }
    }
}
