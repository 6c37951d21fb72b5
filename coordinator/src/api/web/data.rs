//! What the page shows, as JSON of bounded size. `page/api.js` has the shapes.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use futures::TryStreamExt;
use futures::future::try_join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use super::Refusal;
use crate::api::caller::{Caller, Role};
use crate::api::stats::{self, Question};
use crate::api::{download, unavailable, view};
use crate::engine::Engine;
use crate::flow::{self, Item, Need, Purpose};
use crate::stats::Report;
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

type Answer<T = Value> = Result<Json<T>, Refusal>;

pub async fn board(State(engine): State<Arc<Engine>>, Extension(caller): Extension<Caller>) -> Answer {
    let (engine, caller) = (&engine, &caller);
    // A limited token matches no empty name.
    let sees_all = caller.sees("");
    let columns = COLUMNS.map(|(name, states, most)| async move {
        let searched = if sees_all { most } else { MAX_SEARCHED };
        let mut items = engine.store.list(states, None, searched).await.map_err(unavailable)?;
        items.retain(|item| caller.sees(&item.request.repository));
        let count = match sees_all {
            true => {
                let counts = states.iter().map(|state| engine.store.items_in(*state));
                try_join_all(counts).await.map_err(unavailable)?.iter().sum()
            }
            false => items.len() as u64,
        };
        let mut cards = Vec::new();
        for item in items.iter().take(most) {
            cards.push(card(engine, item, MAX_CARD_TEXT_BYTES).await?);
        }
        Ok::<_, Refusal>((name, json!({ "count": count, "cards": cards })))
    });
    Ok(Json(try_join_all(columns).await?.into_iter().collect()))
}

async fn card(engine: &Engine, item: &Item, text_bytes: usize) -> Result<Value, Refusal> {
    let (request, usage) = (&item.request, item.ledger.usage);
    Ok(json!({
        "id": item.id,
        "state": item.state(),
        "purpose": match request.purpose {
            Purpose::Propose => None,
            Purpose::Shadow(_) => Some("shadow run"),
            Purpose::Land(_) => Some("merge train"),
        },
        "title": clip(&request.ticket.title, text_bytes),
        "reason": clip(item.reason(), text_bytes),
        "waiting_for": clip(&engine.status(item).await?.waiting_for, text_bytes),
        "repository": request.repository,
        "ticket": request.ticket.number,
        "lane": request.lane,
        "turns": item.ledger.turns,
        "holds": item.holds().len(),
        "tokens": usage.tokens(),
        "cost_usd": usage.known_cost_micros().map(|micros| micros as f64 / 1e6),
        "updated_at": item.updated_at,
    }))
}

#[derive(Deserialize)]
pub struct Seen {
    /// How many log entries the page already has.
    #[serde(default)]
    skip: usize,
}

pub async fn item(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Query(Seen { skip }): Query<Seen>,
) -> Answer {
    let item = caller.item(&engine, Role::View, &id).await?;
    let shown = view::item(&engine, &item).await?;
    let checks =
        shown.checks.iter().map(|it| json!({ "name": it.name, "status": it.status, "as_is": it.as_is }));
    let details = json!({
        "body": item.request.ticket.body,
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
    let (from, entries) = engine.store.log_tail(item.id, skip, MAX_ENTRIES).await.map_err(unavailable)?;
    Ok(Json(json!({
        "card": card(&engine, &item, MAX_TEXT_BYTES).await?,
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
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Answer {
    let chunks = download::diff(&engine, caller.item(&engine, Role::View, &id).await?.id).await?;
    let (reader, mut bytes) = (StreamReader::new(chunks.map_err(std::io::Error::other)), Vec::new());
    reader.take(MAX_DIFF_BYTES as u64 + 1).read_to_end(&mut bytes).await.map_err(unavailable)?;
    let is_cut = bytes.len() > MAX_DIFF_BYTES;
    bytes.truncate(MAX_DIFF_BYTES);
    Ok(Json(json!({ "text": String::from_utf8_lossy(&bytes), "cut": is_cut })))
}

pub async fn stats(
    State(engine): State<Arc<Engine>>,
    Extension(caller): Extension<Caller>,
    Query(question): Query<Question>,
) -> Answer<Report> {
    Ok(Json(stats::report(&engine, &caller, question).await?))
}

pub async fn workers(State(engine): State<Arc<Engine>>) -> Answer {
    let store = &engine.store;
    let mut workers = store.live_workers(engine.settings.lease.0).await.map_err(unavailable)?;
    workers.sort_by(|a, b| a.name.cmp(&b.name));
    let busy = try_join_all(workers.iter().map(|it| store.jobs_held(&it.name))).await.map_err(unavailable)?;
    let shown = workers.iter().zip(busy).map(|(worker, busy)| {
        let offers = worker.offers.iter().filter_map(|offer| match offer {
            Need::Label(label) => Some(label.as_str()),
            Need::Provider(provider) => Some(provider.name()),
            _ => None,
        });
        json!({ "name": worker.name, "slots": worker.slots, "busy": busy, "paused": worker.paused,
                "offers": offers.collect::<Vec<_>>() })
    });
    Ok(Json(shown.collect()))
}
