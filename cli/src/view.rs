//! Items, log entries and tokens, as text and as JSON.

use gantry_proto::v1::{Item, LogEntry, Token, Usage};
use serde_json::{Value, json};

use crate::output::{Format, Width, enum_name, headline, json, line};

pub fn state_name(item: &Item) -> String {
    enum_name(item.state().as_str_name())
}

/// Dollars, unless some model had no price.
fn cost(usage: &Usage) -> Option<f64> {
    (usage.unpriced_requests == 0).then_some(usage.cost_micros as f64 / 1e6)
}

pub fn item_json(item: &Item) -> Value {
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let usage = item.usage.unwrap_or_default();
    let checks = item.checks.iter();
    let checks =
        checks.map(|it| json!({ "name": it.name, "status": it.status, "tree": it.tree, "as_is": it.as_is }));
    json!({
        "id": item.id,
        "state": state_name(item),
        "outcome": text(&enum_name(item.outcome().as_str_name())),
        "reason": text(&item.reason),
        "waiting_for": text(&item.waiting_for),
        "repository": item.repository,
        "lane": item.lane,
        "title": item.title,
        "ticket": (item.ticket_number > 0).then_some(item.ticket_number),
        "turns": item.turns,
        "branch": text(&item.branch),
        "commit": text(&item.commit),
        "pull_request": text(&item.pull_request),
        "held": item.held,
        "checks": checks.collect::<Vec<_>>(),
        "usage": {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "requests": usage.requests,
            "cost_usd": cost(&usage),
        },
        "model": text(&item.model),
        "policy_commit": item.policy_commit,
        "base_commit": item.base_commit,
        "harness_commit": text(&item.harness_commit),
        "tree": text(&item.tree),
        "submitted_by": item.submitted_by,
        "created_at": item.created_at,
        "updated_at": item.updated_at,
    })
}

pub fn item(item: &Item, format: Format) {
    if format == Format::Json {
        return json(&item_json(item));
    }
    let outcome = enum_name(item.outcome().as_str_name());
    let outcome = if outcome.is_empty() { outcome } else { format!(" ({outcome})") };
    let checks = item.checks.iter().map(|it| {
        let variant = if it.as_is { "" } else { " with the base's tests and settings" };
        format!("{}: {}{variant}", it.name, it.status)
    });
    let spent = item.usage.filter(|usage| usage.requests > 0).map(|usage| {
        let cost = cost(&usage).map_or("cost unknown".into(), |dollars| format!("${dollars:.4}"));
        let tokens = usage.input_tokens + usage.output_tokens + usage.cache_write_tokens;
        format!("{tokens} tokens of {}, {cost}", item.model)
    });
    let fields = [
        ("item", item.id.clone()),
        ("title", headline(&item.title, Width::Line)),
        ("lane", format!("{} in {}", item.lane, item.repository)),
        ("base", item.base_commit.clone()),
        ("state", state_name(item) + &outcome),
        ("reason", item.reason.clone()),
        ("waiting for", item.waiting_for.clone()),
        ("turns", item.turns.to_string()),
        ("checks", checks.collect::<Vec<_>>().join("\n")),
        ("held", item.held.join("\n")),
        ("spent", spent.unwrap_or_default()),
        ("branch", item.branch.clone()),
        ("commit", item.commit.clone()),
        ("pull request", item.pull_request.clone()),
    ];
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        line(labelled(&format!("{name:width$}"), value));
    }
}

/// Every line of `text` starts in the column after the label.
fn labelled(label: &str, text: &str) -> String {
    format!("{label}  {}", text.replace('\n', &format!("\n{}  ", " ".repeat(label.len()))))
}

pub fn entry_json(entry: &LogEntry) -> Value {
    let data: Value = serde_json::from_str(&entry.data_json).unwrap_or_default();
    json!({ "timestamp": entry.timestamp, "type": entry.r#type, "turn": entry.turn, "message": entry.message, "data": data })
}

pub fn entry_text(entry: &LogEntry) -> String {
    labelled(&entry.timestamp, entry.message.trim_end())
}

pub fn change_made(name: &str, state: &str, format: Format) {
    match format {
        Format::Json => json(&json!({ "name": name, "change": state })),
        Format::Text => line(format!("{name} is {state}")),
    }
}

/// As text, the secret is alone on standard output, ready for a file.
pub fn new_token(token: &Token, secret: &str, format: Format) {
    let mut document = token_json(token);
    document["token"] = secret.into();
    match format {
        Format::Json => json(&document),
        Format::Text => line(secret),
    }
}

pub fn token_json(token: &Token) -> Value {
    json!({
        "name": token.name,
        "roles": token.roles,
        "repositories": token.repositories,
        "created_by": token.created_by,
        "created_at": token.created_at,
        "expires_at": Some(&token.expires_at).filter(|time| !time.is_empty()),
    })
}
