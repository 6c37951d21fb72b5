//! The pure parts: what may be asked, what an answer cost, what a failure means, and the settings.

use std::time::{Duration, UNIX_EPOCH};

use gantry_proto::v1::stop::Cause::{self, NoCredit, Outage, RateLimit};
use http::{HeaderMap, StatusCode};
use serde_json::json;

use crate::gateway::{
    Gateway, ProviderSettings, Providers,
    dialect::{
        Route::{self, Chat, Messages, Responses},
        failure::ProviderFailure,
        meter::{Framing, Meter, Prompt, Tokens},
        request::inspect,
    },
};

fn refusal(route: Route, fields: &str, granted: &str) -> String {
    inspect(route, format!("{{{fields}}}").into(), granted).err().unwrap_or_default()
}

#[test]
fn nothing_makes_the_provider_fetch_run_or_keep() {
    let block = |block: &str| format!(r#""messages":[{{"content":[{block}]}}]"#);
    let by_url = r#"{"type":"image","source":{"type":"url"}}"#;
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for (route, fields, why) in [
        (Messages, r#""tools":[{"type":"web_fetch_20250910"}]"#.into(), "web_fetch"),
        (Messages, r#""tools":[{"type":"web_search_20250305","type":"custom"}]"#.into(), "web_search"),
        (Messages, r#""tools":[{"Type":"web_search_20250305"}]"#.into(), "`Type`"),
        (Messages, r#""t\u006fols":[{"type":"code_execution_20250825"}]"#.into(), "code_execution"),
        (Messages, r#""mcp_servers":[{"url":"x"}]"#.into(), "mcp_servers"),
        (Messages, r#""model":"m""#.into(), "twice"),
        (Messages, r#""fallbacks":[]"#.into(), "fallbacks"),
        (Messages, r#""speed":"fast""#.into(), "speed"),
        (Messages, block(by_url), "url"),
        (Messages, block(r#"{"type":"tool_addition","tool":{"definition":{}}}"#), "definition"),
        (Messages, block(&format!(r#"{{"type":"tool_result","content":[{by_url}]}}"#)), "url"),
        (Messages, block(r#"{"type":"document","source":{"file_id":"f"}}"#), "file_id"),
        (Messages, block(&deep), "recursion limit"),
        (Responses, r#""tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]"#.into(), "mcp"),
        (
            Responses,
            r#""input":[{"type":"additional_tools","tools":[{"type":"web_search"}]}]"#.into(),
            "web_search",
        ),
        (
            Responses,
            r#""input":[{"role":"user","content":[{"image_url":"https://a.test"}]}]"#.into(),
            "image_url",
        ),
        (
            Responses,
            r#""input":[{"type":"function_call_output","output":[{"file_url":"x"}]}]"#.into(),
            "file_url",
        ),
        (Responses, r#""input":[{"id":"msg_1"}]"#.into(), "stored"),
        (Responses, r#""previous_response_id":"r""#.into(), "previous_response_id"),
        (Responses, r#""prompt":{"id":"p"}"#.into(), "prompt"),
        (Responses, r#""store":true"#.into(), "store"),
        (Responses, r#""background":true"#.into(), "background"),
        (Chat, r#""web_search_options":{}"#.into(), "web_search_options"),
        (Chat, r#""n":100"#.into(), "`n`"),
        (Chat, block(r#"{"type":"image_url","image_url":{"url":"http://a.test"}}"#), "`url`"),
        (Chat, block(r#"{"type":"file","file":{"file_id":"f"}}"#), "file_id"),
    ] {
        let refusal = refusal(route, &format!(r#""model":"m",{fields}"#), "");
        assert!(refusal.contains(why), "{fields:.200}: {refusal}");
    }
}

#[test]
fn an_agents_own_tools_and_inline_content_pass() {
    for (route, fields) in [
        (
            Messages,
            r#""tools":[{"name":"web_search","input_schema":{"type":"url"}},{"type":"bash_20250124"}]"#,
        ),
        (Messages, r#""messages":[{"content":[{"type":"tool_use","input":{"source":{"type":"url"}}}]}]"#),
        (Messages, r#""mcp_servers":[],"messages":[{"content":[{"source":{"type":"base64","data":""}}]}]"#),
        (Responses, r#""previous_response_id":null,"background":false,"input":"https://a.test""#),
        (Chat, r#""n":1,"messages":[{"content":[{"image_url":{"url":"data:image/png;base64,"}}]}]"#),
    ] {
        assert_eq!(refusal(route, &format!(r#""model":"m",{fields}"#), ""), "");
    }
}

#[test]
fn a_body_that_is_not_utf8_is_refused_even_in_a_free_field() {
    let body = b"{\"model\":\"m\",\"metadata\":\"\xe2\"}";
    assert!(inspect(Messages, body[..].into(), "").unwrap_err().contains("utf-8"));
}

#[test]
fn a_chat_stream_always_asks_for_its_usage() {
    for options in ["null", r#"{"include_usage":true}"#, r#"[{"include_usage":true}]"#] {
        let body = format!(r#"{{"model":"m","stream":true,"stream_options":{options}}}"#);
        let sent: serde_json::Value =
            serde_json::from_slice(&inspect(Chat, body.into(), "").unwrap().1).unwrap();
        assert_eq!(sent["stream_options"], json!({ "include_usage": true }), "{options}");
    }
}

#[test]
fn usage_that_the_agent_did_not_ask_for_is_hidden_unless_an_error_comes_with_it() {
    let (call, _) = inspect(Chat, r#"{"model":"m","stream":true}"#.into(), "").unwrap();
    let mut meter = Meter::new(&call, Framing::EventStream, Prompt::default());
    let failed = "data: {\"usage\":{},\"error\":{\"message\":\"Overloaded\"}}\n";
    assert_eq!(meter.push(format!("data: {{\"usage\":{{}}}}\n{failed}").into()), failed);
}

#[test]
fn the_granted_model_is_enforced() {
    for (granted, asked, allowed) in [
        ("", "any", true),
        ("", "", false),
        ("", r"a\nCo-Authored-By: b", false),
        ("", "gpt-5-search-api", false),
        ("gpt-5", "gpt-5", true),
        ("gpt-5", "gpt-5-pro", false),
        ("sonnet", "claude-sonnet-4-5", true),
        ("sonnet", "claude-opus-4-5", false),
    ] {
        assert_eq!(
            refusal(Chat, &format!(r#""model":"{asked}""#), granted).is_empty(),
            allowed,
            "{granted} {asked}"
        );
    }
}

#[test]
fn a_stream_reads_the_same_however_it_is_split() {
    let stream =
        b"data: {\"message\":{\"usage\":{\"input_tokens\":5,\"cache_read_input_tokens\":7}}}\r\n\r\n\
        data:{\"usage\":{\"input_tokens\":null,\"output_tokens\":9}}\n\n\
        data: {\"type\":\"error\",\"error\":{\"message\":\"Overloaded\"}}";
    let (call, _) = inspect(Messages, r#"{"model":"m"}"#.into(), "").unwrap();
    for size in 1..=stream.len() {
        let mut meter = Meter::new(&call, Framing::EventStream, Prompt::default());
        let shown: Vec<u8> = stream.chunks(size).flat_map(|piece| meter.push(piece.into())).collect();
        let tokens = Tokens { input: 5, output: 9, cache_read: 7, ..Tokens::default() };
        assert_eq!(
            (&shown[..], meter.finish()),
            (&stream[..], (tokens, Some(serde_json::json!({ "message": "Overloaded" }))))
        );
    }
}

/// The tokens and the error of a stream of these events, in answer to a request of 4,000 bytes.
fn metered(route: Route, previous: Prompt, events: &[String]) -> (Tokens, Option<serde_json::Value>) {
    let (mut call, _) = inspect(route, r#"{"model":"m"}"#.into(), "").unwrap();
    call.body_bytes = 4000;
    let mut meter = Meter::new(&call, Framing::EventStream, previous);
    events.iter().for_each(|event| drop(meter.push(format!("data: {event}\n\n").into())));
    meter.finish()
}

#[test]
fn a_cache_write_is_counted_once_in_every_dialect() {
    let hour = json!({ "ephemeral_5m_input_tokens": 150, "ephemeral_1h_input_tokens": 50 });
    let of_litellm =
        json!({ "cached_tokens": 700, "cache_creation_tokens": 200, "cache_creation_token_details": hour });
    for (route, cache_write_1h, usage) in [
        (
            Messages,
            50,
            json!({ "input_tokens": 100, "cache_read_input_tokens": 700, "cache_creation_input_tokens": 200, "cache_creation": hour }),
        ),
        (
            Chat,
            50,
            json!({ "prompt_tokens": 1000, "prompt_tokens_details": of_litellm, "cache_read_input_tokens": 700, "cache_creation_input_tokens": 200 }),
        ),
        (
            Responses,
            0,
            json!({ "input_tokens": 1000, "input_tokens_details": { "cached_tokens": 700, "cache_write_tokens": 200 } }),
        ),
    ] {
        let (tokens, _) = metered(route, Prompt::default(), &[json!({ "usage": usage }).to_string()]);
        assert_eq!(
            tokens,
            Tokens { input: 100, output: 0, cache_read: 700, cache_write: 200, cache_write_1h }
        );
    }
}

#[test]
fn a_stream_with_no_count_is_estimated_from_its_text_and_the_prompt_before() {
    let of_llama = json!({
        "choices": [{ "finish_reason": null, "index": 0, "delta": { "content": " the" } }], "created": 1_767_225_600,
        "id": "chatcmpl-0123456789abcdef", "model": "m", "system_fingerprint": "b1", "object": "chat.completion.chunk",
    });
    let of_a_tool = json!({ "choices": [{ "delta": { "tool_calls": [{ "type": "function", "function": { "arguments": "x".repeat(12) } }] } }] });
    let of_openai =
        json!({ "type": "response.output_text.delta", "item_id": "msg_0123456789", "delta": "a" });
    for (route, event, output) in [(Chat, of_llama, 100), (Chat, of_a_tool, 300), (Responses, of_openai, 100)]
    {
        let events = vec![event.to_string(); 100];
        assert_eq!(
            metered(route, Prompt::default(), &events).0,
            Tokens { input: 1000, output, ..Tokens::default() }
        );
        assert_eq!(
            metered(route, Prompt { bytes: 3600, tokens: 950 }, &events).0,
            Tokens { input: 100, output, cache_read: 950, ..Tokens::default() }
        );
    }
}

fn cause_and_reset(failure: ProviderFailure) -> Option<(Cause, Option<u64>)> {
    let ProviderFailure::Unavailable { cause, reset, .. } = failure else { return None };
    Some((cause, reset.map(|reset| reset.as_secs())))
}

#[test]
fn a_failure_inside_an_answer_has_its_cause_and_is_free_if_no_output_came() {
    for (event, cause) in [
        (r#"{"response":{"error":{"code":"rate_limit_exceeded"},"usage":null}}"#, Some(RateLimit)),
        (r#"{"response":{"error":{"code":"insufficient_quota"}}}"#, Some(NoCredit)),
        (r#"{"response":{"error":{"code":"server_error"}}}"#, Some(Outage)),
        (r#"{"response":{"error":{"code":"context_length_exceeded"}}}"#, None),
        (r#"{"type":"error","code":"rate_limit_exceeded","message":"Wait"}"#, Some(RateLimit)),
        (r#"{"type":"error","error":{"type":"rate_limit_error"}}"#, Some(RateLimit)),
        (r#"{"type":"error","error":{"type":"overloaded_error"}}"#, Some(Outage)),
    ] {
        let (tokens, error) = metered(Responses, Prompt::default(), &[event.into()]);
        let found = cause_and_reset(ProviderFailure::within_answer(&error.unwrap(), String::new()));
        assert_eq!((found, tokens), (cause.map(|cause| (cause, None)), Tokens::default()), "{event}");

        let (tokens, _) =
            metered(Responses, Prompt::default(), &[r#"{"delta":"Hello"}"#.into(), event.into()]);
        assert_eq!((tokens.input, tokens.output), (1000, 1), "{event}");

        let start = r#"{"type":"message_start","message":{"usage":{"input_tokens":9,"output_tokens":1}}}"#;
        assert_eq!(metered(Messages, Prompt::default(), &[start.into(), event.into()]).0, Tokens::default());
    }
}

#[test]
fn a_refusal_has_its_cause_and_its_reset() {
    let monthly_cap =
        r#"{"type":"rate_limit_error","details":{"error_code":"enforced_spend_limit_reached"}}"#;
    for (status, header, error, expected) in [
        (429, ("retry-after", "90"), "{}", Some((RateLimit, Some(90)))),
        (429, ("retry-after-ms", "2000"), "{}", Some((RateLimit, Some(2)))),
        (429, ("retry-after", "Thu, 01 Jan 1970 00:20:00 GMT"), "{}", Some((RateLimit, Some(200)))),
        (429, ("retry-after", "-1"), "{}", Some((RateLimit, None))),
        (429, ("retry-after", "1e12"), "{}", Some((RateLimit, Some(7 * 24 * 3600)))),
        (429, ("anthropic-ratelimit-unified-reset", "1500"), "{}", Some((RateLimit, Some(500)))),
        (429, ("other", ""), r#"{"resets_at":1200}"#, Some((RateLimit, Some(200)))),
        (429, ("other", ""), r#"{"type":"insufficient_quota"}"#, Some((NoCredit, None))),
        (429, ("other", ""), monthly_cap, Some((NoCredit, None))),
        (
            400,
            ("other", ""),
            r#"{"type":"invalid_request_error","message":"Your credit balance is too low."}"#,
            Some((NoCredit, None)),
        ),
        (400, ("other", ""), r#"{"message":"bad tool: Your credit balance is too low"}"#, None),
        (429, ("other", ""), r#"{"message":"Request too large for m"}"#, None),
        (503, ("retry-after", "3600"), "{}", Some((Outage, Some(3600)))),
        (529, ("other", ""), "{}", Some((Outage, None))),
        (501, ("other", ""), "{}", None),
    ] {
        let headers = HeaderMap::from_iter([(header.0.parse().unwrap(), header.1.parse().unwrap())]);
        let (body, now) = (format!(r#"{{"error":{error}}}"#), UNIX_EPOCH + Duration::from_secs(1000));
        let failure =
            ProviderFailure::of(StatusCode::from_u16(status).unwrap(), &headers, body.as_bytes(), now);
        assert_eq!(cause_and_reset(failure), expected, "{status} {header:?} {error}");
    }
}

#[test]
fn settings_give_providers_or_name_the_mistake() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}sk-from-a-file\r\n").unwrap();
    let none = ProviderSettings::default;
    for (openai, variable, expected) in [
        (none(), ("", ""), "[] 0"),
        (none(), ("ANTHROPIC_API_KEY", "sk-1\n"), "[Anthropic] 1"),
        (none(), ("OPENAI_BASE_URL", "http://localhost:8080/v1"), "[Openai] 0"),
        (ProviderSettings { key_file: Some(file.path().into()), ..none() }, ("", ""), "[Openai] 1"),
        (ProviderSettings { key_env: Some("MINE".into()), ..none() }, ("", ""), "openai: MINE is not set"),
        (none(), ("OPENAI_BASE_URL", "localhost:8080"), "starts with http://"),
        (none(), ("OPENAI_API_KEY", "Bearer sk-1"), "copy it again"),
    ] {
        let env = |name: &str| (name == variable.0).then(|| variable.1.to_owned());
        let found = match Gateway::new(&Providers { openai, ..Providers::default() }, &env) {
            Ok(gateway) => format!("{:?} {}", gateway.providers(), gateway.secrets().len()),
            Err(error) => format!("{error:#}"),
        };
        assert!(found.contains(expected), "{found}");
    }
}
