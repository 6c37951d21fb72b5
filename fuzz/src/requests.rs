//! The bodies that an agent sends to the gateway. Input: a route, a granted model, then the body.
//!
//! What passes is read again as a tree, the way a provider would read it.

use gantry_worker::gateway::dialect::{Route, request::inspect};
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::choose;

const MAX_REFUSAL_BYTES: usize = 2000;
const REFUSED_FIELDS: [&str; 6] =
    ["background", "container", "conversation", "mcp_servers", "previous_response_id", "store"];
const PROVIDERS_TOOLS: [&str; 5] = ["code_", "file_search", "image_generation", "mcp", "web_"];

pub fn check(mut input: &[u8]) {
    let route = choose(&mut input, &[Route::Messages, Route::Responses, Route::Chat]);
    let granted = choose(&mut input, &["", "m", "sonnet"]);
    let (call, sent) = match inspect(route, input.to_vec().into(), granted) {
        Ok(allowed) => allowed,
        Err(why) => return assert!(why.len() <= MAX_REFUSAL_BYTES, "{why}"),
    };
    let (again, resent) = inspect(route, sent.clone(), granted).expect("the gateway refuses its own output");
    assert_eq!((&again.model, again.max_output, &resent), (&call.model, call.max_output, &sent));
    assert_eq!(call.body_bytes, sent.len() as u64);

    let text = str::from_utf8(&sent).expect("a body that is not UTF-8 passed");
    serde_json::from_str::<IgnoredAny>(text).expect("a body that is not JSON passed");
    // A tree has no room for some valid JSON, such as half a surrogate pair.
    let Ok(body) = serde_json::from_str::<Value>(text) else { return };
    assert_eq!(body["model"], call.model);
    assert!(granted.is_empty() || call.model == granted || call.model.starts_with("claude-sonnet-"));
    for limit in ["max_tokens", "max_output_tokens", "max_completion_tokens"] {
        assert!(body[limit].as_u64() <= Some(call.max_output), "`{limit}` is more than is reserved");
    }
    for field in REFUSED_FIELDS {
        assert!(is_off(&body[field]), "`{field}` passed");
    }
    match route {
        Route::Responses => assert_eq!(body["store"], false),
        Route::Chat if body["stream"] == true => assert_eq!(body["stream_options"]["include_usage"], true),
        _ => {}
    }
    check_tools(&body["tools"]);
}

fn is_off(value: &Value) -> bool {
    value.is_null() || value == false || value.as_array().is_some_and(|items| items.iter().all(is_off))
}

fn check_tools(tools: &Value) {
    for tool in tools.as_array().into_iter().flatten() {
        let kind = tool["type"].as_str().unwrap_or_default();
        assert!(!PROVIDERS_TOOLS.iter().any(|start| kind.starts_with(start)), "the tool {kind} passed");
        if kind == "namespace" {
            check_tools(&tool["tools"]);
        }
    }
}
