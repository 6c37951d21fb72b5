//! What the page shows, as JSON of bounded size. `page/api.js` has the shapes.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use futures::TryStreamExt;
use futures::future::try_join_all;
use gantry_proto::v1;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use super::HttpError;
use crate::api::Services;
use crate::api::caller::{Caller, EVERY_REPOSITORY, Role};
use crate::api::stats::{self, StatsQuery};
use crate::api::{unavailable, view};
use crate::flow::{self, Item, Need};
use crate::text::clip;

/// Each part of the board: its name, its states, and the most cards that it shows.
const COLUMNS: [(&str, &[flow::State], usize); 6] = {
    use flow::State::*;
    [
        ("stopped", &[Escalated, Quarantined], 50),
        ("review", &[InReview], 50),
        ("ready", &[Ready], 20),
        ("running", &[Running], 20),
        ("proposed", &[Proposed], 20),
        ("finished", &[Done, Closed, Ignored], 20),
    ]
};

/// How many of a column's newest items are searched for those that a limited token may see.
const MAX_SEARCHED: usize = 250;
const MAX_ENTRIES: usize = 300;
const MAX_CARD_TEXT_BYTES: usize = 400;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_LIST_LENGTH: usize = 100;
const MAX_DIFF_BYTES: usize = 256 << 10;

type Answer = Result<Json<Value>, HttpError>;

pub async fn board(State(services): State<Arc<Services>>, Extension(caller): Extension<Caller>) -> Answer {
    let (services, caller) = (&services, &caller);
    let sees_all = caller.sees(EVERY_REPOSITORY);
    let columns = COLUMNS.map(|(name, states, limit)| async move {
        let searched = if sees_all { limit } else { MAX_SEARCHED };
        let mut items = services.items.list(states, None, searched).await?;
        items.retain(|item| caller.sees(&item.request.repository));
        let count = match sees_all {
            true => try_join_all(states.iter().map(|it| services.items.count(*it))).await?.iter().sum(),
            false => items.len() as u64,
        };
        let mut cards = Vec::new();
        for item in items.iter().take(limit) {
            cards.push(card(item, &view::item(services, item).await?, MAX_CARD_TEXT_BYTES));
        }
        Ok::<_, HttpError>((name, json!({ "count": count, "cards": cards })))
    });
    Ok(Json(try_join_all(columns).await?.into_iter().collect()))
}

/// `shown` is the item as gRPC callers see it.
fn card(item: &Item, shown: &v1::Item, text_bytes: usize) -> Value {
    json!({
        "id": shown.id,
        "state": item.state(),
        "purpose": item.kind.badge(),
        "title": clip(&shown.title, text_bytes),
        "reason": clip(&shown.reason, text_bytes),
        "waiting_for": clip(&shown.waiting_for, text_bytes),
        "repository": shown.repository,
        "ticket": item.kind.reference().and_then(|ticket| ticket.number()),
        "lane": shown.lane,
        "turns": shown.turns,
        "holds": shown.held.len(),
        "tokens": item.ledger.usage.tokens(),
        "cost_usd": item.ledger.usage.known_cost_micros().map(|micros| micros as f64 / 1e6),
        "updated_at": item.updated_at,
    })
}

#[derive(Deserialize)]
pub struct LogPosition {
    /// How many log entries the page already has.
    #[serde(default)]
    skip: usize,
}

pub async fn item(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Query(LogPosition { skip }): Query<LogPosition>,
) -> Answer {
    let item = caller.item(&services, Role::View, &id).await?;
    let shown = view::item(&services, &item).await?;
    let checks =
        shown.checks.iter().map(|it| json!({ "name": it.name, "status": it.status, "as_is": it.as_is }));
    let details = json!({
        "body": item.kind.ticket().map_or("", |ticket| &ticket.body),
        "tree": item.lineage.tree,
        "outcome": item.outcome,
        "checks": checks.collect::<Vec<_>>(),
        "held": shown.held,
        "model": shown.model,
        "branch": shown.branch,
        "commit": shown.commit,
        "pull_request": shown.pull_request,
        "base_commit": shown.base_commit,
        "policy_commit": shown.policy_commit,
        "harness_commit": shown.harness_commit,
        "submitted_by": shown.submitted_by,
    });
    let (from, entries) = services.items.log_tail(item.id, skip, MAX_ENTRIES).await?;
    Ok(Json(json!({
        "card": card(&item, &shown, MAX_TEXT_BYTES),
        "details": cut(details),
        "from": from,
        "entries": entries.iter().map(|entry| cut(json!(entry))).collect::<Vec<_>>(),
    })))
}

/// Shortens every long text and list, and marks where it did. A list's marker is a last element of text.
fn cut(value: Value) -> Value {
    match value {
        Value::String(text) if text.len() > MAX_TEXT_BYTES => {
            let kept = text.floor_char_boundary(MAX_TEXT_BYTES);
            format!("{}\n[cut: {} more bytes]", &text[..kept], text.len() - kept).into()
        }
        Value::Array(list) => {
            let more = list.len().saturating_sub(MAX_LIST_LENGTH);
            let marker = (more > 0).then(|| format!("[cut: {more} more]").into());
            list.into_iter().take(MAX_LIST_LENGTH).map(cut).chain(marker).collect()
        }
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, cut(value))).collect(),
        value => value,
    }
}

pub async fn diff(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Answer {
    let chunks = services.workspaces.patch(&*caller.item(&services, Role::View, &id).await?).await?;
    let (reader, mut bytes) = (StreamReader::new(chunks.map_err(std::io::Error::other)), Vec::new());
    reader.take(MAX_DIFF_BYTES as u64 + 1).read_to_end(&mut bytes).await.map_err(unavailable)?;
    let is_cut = bytes.len() > MAX_DIFF_BYTES;
    bytes.truncate(MAX_DIFF_BYTES);
    Ok(Json(json!({ "text": String::from_utf8_lossy(&bytes), "cut": is_cut })))
}

pub async fn stats(
    State(services): State<Arc<Services>>,
    Extension(caller): Extension<Caller>,
    Query(query): Query<StatsQuery>,
) -> Answer {
    Ok(Json(crate::stats::to_json(&stats::report(&services, &caller, query).await?)))
}

pub async fn workers(State(services): State<Arc<Services>>) -> Answer {
    let workers = services.fleet.workers().await?;
    let shown = workers.iter().filter(|status| !status.is_gone).map(|status| {
        let worker = &status.record;
        let paused = status.block.as_ref().map_or(&worker.paused, |block| &block.why);
        let offers = worker.offers.iter().filter_map(|offer| match offer {
            Need::Label(label) => Some(label.as_str()),
            Need::Provider(provider) => Some(provider.name()),
            _ => None,
        });
        json!({ "name": worker.name, "slots": worker.slots, "busy": status.running, "paused": paused,
                "offers": offers.collect::<Vec<_>>() })
    });
    Ok(Json(shown.collect()))
}
