//! Puts a scripted reply into the words of the request's protocol and agent.

use std::convert::Infallible;

use axum::{
    Json,
    body::Body,
    http::StatusCode,
    response::{AppendHeaders, IntoResponse, Response},
};
use futures::StreamExt;
use gantry_proto::paths::CHECKOUT;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{CACHE_READ_TOKENS, CACHE_WRITE_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Protocol, Reply, Request};

enum Output {
    Text(String),
    /// A tool and its input: an object, or free text.
    Call(&'static str, Value),
}

/// The same answer whole and as events.
type Forms = (Value, Vec<Value>);

pub async fn respond(request: &Request, mut reply: Reply, released: CancellationToken) -> Response {
    let mut stalls = false;
    let output = loop {
        match reply {
            Reply::Stall(rest) if request.streamed() => (stalls, reply) = (true, *rest),
            Reply::Hang(rest) | Reply::Stall(rest) => {
                released.cancelled().await;
                reply = *rest;
            }
            Reply::Error { status, headers, message } => {
                let body = json!({ "type": "error", "error": { "type": "api_error", "message": message } });
                return (StatusCode::from_u16(status).unwrap(), AppendHeaders(headers), Json(body))
                    .into_response();
            }
            Reply::Tool(name, input) => break Output::Call(name, input),
            Reply::Shell(command) => break shell(request, &command),
            Reply::Write { path, content } => break write(request, &path, &content),
            Reply::Text(text) if request.is_mini_swe() => {
                break shell(
                    request,
                    &format!("printf '%s\\n' COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT {}", quote(&text)),
                );
            }
            Reply::Text(text) => break Output::Text(text),
        }
    };
    let id = format!("{:016x}", fastrand::u64(..));
    let (whole, events) = match request.protocol {
        Protocol::Messages => messages(request, &id, output),
        Protocol::Responses => responses(request, &id, output),
        Protocol::Chat => chat(request, &id, output),
    };
    if !request.streamed() {
        return Json(whole).into_response();
    }
    let mut events = events.iter().map(|event| match event["type"].as_str() {
        Some(name) => format!("event: {name}\ndata: {event}\n\n"),
        None => format!("data: {event}\n\n"),
    });
    let first = events.next();
    let rest: String =
        events.chain((request.protocol == Protocol::Chat).then(|| "data: [DONE]\n\n".into())).collect();
    let rest = futures::stream::once(async move {
        if stalls {
            released.cancelled().await;
        }
        rest
    });
    let body = Body::from_stream(futures::stream::iter(first).chain(rest).map(Ok::<_, Infallible>));
    ([("content-type", "text/event-stream")], body).into_response()
}

fn shell(request: &Request, command: &str) -> Output {
    match request.protocol {
        Protocol::Responses => {
            let arguments = json!({ "cmd": command, "login": false, "yield_time_ms": 30_000 });
            if request.offers("exec") {
                Output::Call("exec", format!("text((await tools.exec_command({arguments})).output)").into())
            } else {
                Output::Call("exec_command", arguments)
            }
        }
        _ => Output::Call(if request.is_mini_swe() { "bash" } else { "Bash" }, json!({ "command": command })),
    }
}

fn write(request: &Request, path: &str, content: &str) -> Output {
    if request.is_mini_swe() {
        let path = quote(path);
        return shell(
            request,
            &format!("mkdir -p \"$(dirname {path})\" && printf %s {} >{path}", quote(content)),
        );
    }
    if request.protocol != Protocol::Responses {
        return Output::Call(
            "Write",
            json!({ "file_path": format!("{CHECKOUT}/{path}"), "content": content }),
        );
    }
    let lines: String = content.lines().map(|line| format!("+{line}\n")).collect();
    let patch = Value::from(format!("*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n"));
    if request.offers("exec") {
        Output::Call("exec", format!("text(await tools.apply_patch({patch}))").into())
    } else {
        Output::Call("apply_patch", patch)
    }
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn messages(request: &Request, id: &str, output: Output) -> Forms {
    let tool = |name, input| json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input });
    let (block, empty, delta, stop) = match output {
        Output::Text(text) => (
            json!({ "type": "text", "text": text }),
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": text }),
            "end_turn",
        ),
        Output::Call(name, input) => {
            let delta = json!({ "type": "input_json_delta", "partial_json": input.to_string() });
            (tool(name, input), tool(name, json!({})), delta, "tool_use")
        }
    };
    let message = |content: Value, stop: Option<&str>, output_tokens: u64| {
        json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": request.model,
            "content": content, "stop_reason": stop,
            "usage": {
                "input_tokens": INPUT_TOKENS, "output_tokens": output_tokens,
                "cache_read_input_tokens": CACHE_READ_TOKENS, "cache_creation_input_tokens": CACHE_WRITE_TOKENS,
            },
        })
    };
    let events = vec![
        json!({ "type": "message_start", "message": message(json!([]), None, 1) }),
        json!({ "type": "content_block_start", "index": 0, "content_block": empty }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": { "output_tokens": OUTPUT_TOKENS } }),
        json!({ "type": "message_stop" }),
    ];
    (message(json!([block]), Some(stop), OUTPUT_TOKENS), events)
}

/// OpenAI's usage, under the names that one of its protocols gives to input and output.
fn openai_usage(input: &str, output: &str) -> Value {
    json!({
        format!("{input}_tokens"): INPUT_TOKENS + CACHE_READ_TOKENS,
        format!("{input}_tokens_details"): { "cached_tokens": CACHE_READ_TOKENS },
        format!("{output}_tokens"): OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + CACHE_READ_TOKENS + OUTPUT_TOKENS,
    })
}

fn responses(request: &Request, id: &str, output: Output) -> Forms {
    let item = match output {
        Output::Text(text) => {
            json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": text }] })
        }
        Output::Call(name, Value::String(input)) => {
            json!({ "type": "custom_tool_call", "call_id": id, "name": name, "input": input })
        }
        Output::Call(name, input) => {
            json!({ "type": "function_call", "call_id": id, "name": name, "arguments": input.to_string() })
        }
    };
    let id = format!("resp_{id}");
    let whole = json!({
        "id": id, "object": "response", "model": request.model, "status": "completed", "error": null,
        "output": [item], "usage": openai_usage("input", "output"),
    });
    let events = vec![
        json!({ "type": "response.created", "response": { "id": id, "error": null, "usage": null } }),
        json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
        json!({ "type": "response.completed", "response": whole }),
    ];
    (whole, events)
}

fn chat(request: &Request, id: &str, output: Output) -> Forms {
    let (message, finish) = match output {
        Output::Text(text) => (json!({ "role": "assistant", "content": text }), "stop"),
        Output::Call(name, input) => {
            let function = json!({ "name": name, "arguments": input.to_string() });
            let call = json!({ "index": 0, "id": id, "type": "function", "function": function });
            (json!({ "role": "assistant", "content": null, "tool_calls": [call] }), "tool_calls")
        }
    };
    let object = |kind: &str, choices: Value, usage: Option<&Value>| json!({ "id": id, "object": kind, "created": 0, "model": request.model, "choices": choices, "usage": usage });
    let chunk = |choices, usage| object("chat.completion.chunk", choices, usage);
    let usage = openai_usage("prompt", "completion");
    let mut events = vec![
        chunk(json!([{ "index": 0, "delta": message }]), None),
        chunk(json!([{ "index": 0, "delta": {}, "finish_reason": finish }]), None),
    ];
    if request.body["stream_options"]["include_usage"] == true {
        events.push(chunk(json!([]), Some(&usage)));
    }
    let choices = json!([{ "index": 0, "message": message, "finish_reason": finish }]);
    (object("chat.completion", choices, Some(&usage)), events)
}
