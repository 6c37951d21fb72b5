//! Decides whether a request may leave, and in what form.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::value::{RawValue, to_raw_value};

use super::{Route, allowed, shape};
use crate::gateway::CLAUDE_FAMILIES;

/// Assumed for a request that sets no limit of its own.
const MAX_OUTPUT_TOKENS: u64 = 128_000;
const MAX_MODEL_NAME_BYTES: usize = 200;

/// What the gateway knows of a request that it allows.
#[derive(Debug)]
pub struct Call {
    pub route: Route,
    pub model: String,
    pub body_bytes: u64,
    pub max_output: u64,
    /// The gateway asked for a usage chunk that the client does not expect.
    pub hide_usage: bool,
}

/// Returns the call and the body to send, or why it is refused.
pub fn inspect(route: Route, body: Bytes, granted_model: &str) -> Result<(Call, Bytes), String> {
    let allowed = match route {
        Route::Messages | Route::CountTokens => &allowed::MESSAGES,
        Route::Responses => &allowed::RESPONSES,
        Route::Chat => &allowed::CHAT,
    };
    let kept = shape::check(&body, allowed).map_err(|error| format!("{error:.200}"))?;
    check_model(&kept.model, granted_model)?;
    let hide_usage = route == Route::Chat && kept.stream && !kept.include_usage;
    let body = if hide_usage {
        with_field(&body, "stream_options", serde_json::json!({ "include_usage": true }))
    } else if route == Route::Responses && kept.store.is_none() {
        // This API stores a response unless it is told not to.
        with_field(&body, "store", false.into())
    } else {
        Ok(body)
    };
    let body = body.map_err(|error| error.to_string())?;
    let max_output = kept.max_output.unwrap_or(MAX_OUTPUT_TOKENS);
    Ok((Call { route, model: kept.model, body_bytes: body.len() as u64, max_output, hide_usage }, body))
}

fn check_model(model: &str, granted: &str) -> Result<(), String> {
    if !(1..=MAX_MODEL_NAME_BYTES).contains(&model.len())
        || !model.bytes().all(|byte| byte.is_ascii_graphic())
    {
        return Err("`model` must be a model's name".into());
    }
    let in_family = CLAUDE_FAMILIES.contains(&granted) && model.starts_with(&format!("claude-{granted}-"));
    let searches = model.contains("search") || model.contains(":online");
    match granted {
        _ if model == granted => Ok(()),
        _ if searches => Err(format!("the model {model} searches the web, and the lane does not name it")),
        _ if granted.is_empty() || in_family => Ok(()),
        _ => Err(format!("this job may use the model {granted} only, not {model}")),
    }
}

fn with_field(body: &[u8], name: &str, value: serde_json::Value) -> serde_json::Result<Bytes> {
    let value = to_raw_value(&value)?;
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body)?;
    fields.insert(name.into(), &value);
    serde_json::to_vec(&fields).map(Bytes::from)
}
