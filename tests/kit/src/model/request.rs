//! A request in any of the three protocols, in one form.

use axum::http::HeaderMap;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Messages,
    Responses,
    Chat,
}

#[derive(Debug)]
pub struct Request {
    pub protocol: Protocol,
    pub model: String,
    /// The system and developer text.
    pub system: String,
    /// The latest prompt of the user.
    pub prompt: String,
    /// How many turns of this conversation the model answered before that prompt.
    pub turn: usize,
    /// What the tools returned since that prompt.
    pub tool_results: Vec<String>,
    /// The names of the tools on offer.
    pub tools: Vec<String>,
    /// The key, from either header. Empty without one.
    pub key: String,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Request {
    pub(super) fn parse(protocol: Protocol, headers: HeaderMap, body: Value) -> Self {
        let key = headers.get("x-api-key").or(headers.get("authorization"));
        let key = key.and_then(|key| key.to_str().ok()).unwrap_or_default().trim_start_matches("Bearer ");
        let mut request = Self {
            protocol,
            model: text(&body["model"]),
            system: text(&body["system"]) + &text(&body["instructions"]),
            prompt: body["input"].as_str().unwrap_or_default().into(),
            turn: 0,
            tool_results: Vec::new(),
            tools: tool_names(&body),
            key: key.into(),
            headers,
            body: Value::Null,
        };
        let mut answered = false;
        for item in list(&body["messages"]).chain(list(&body["input"])) {
            request.read(item, &mut answered);
        }
        Self { body, ..request }
    }

    fn read(&mut self, item: &Value, answered: &mut bool) {
        let content = &item["content"];
        self.tools.extend(tool_names(item));
        match item["role"].as_str() {
            Some("system" | "developer") => self.system += &format!("\n{}", text(content)),
            Some("user") => {
                let results = list(content).filter(|block| block["type"] == "tool_result");
                self.tool_results.extend(results.map(|result| text(&result["content"])));
                // Claude Code adds notes of its own to the user's messages.
                let parts =
                    list(content).map(|block| &block["text"]).chain([content]).filter_map(Value::as_str);
                if let Some(prompt) = parts
                    .filter(|part| !part.starts_with("<system-reminder>") && *part != "Tool loaded.")
                    .last()
                {
                    self.prompt = prompt.into();
                    self.turn += usize::from(std::mem::take(answered));
                    self.tool_results.clear();
                }
            }
            Some("tool") => self.tool_results.push(text(content)),
            _ if !item["output"].is_null() => self.tool_results.push(text(&item["output"])),
            _ => *answered = true,
        }
    }

    pub fn streamed(&self) -> bool {
        self.body["stream"] == true
    }

    pub(super) fn offers(&self, tool: &str) -> bool {
        self.tools.iter().any(|name| name == tool)
    }

    pub(super) fn is_mini_swe(&self) -> bool {
        self.tools == ["bash"]
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A string, or the texts of a list of blocks.
fn text(value: &Value) -> String {
    let parts: Vec<_> =
        list(value).map(|block| &block["text"]).chain([value]).filter_map(Value::as_str).collect();
    parts.join("\n")
}

fn tool_names(holder: &Value) -> Vec<String> {
    let names = |tool: &Value| match tool["type"].as_str() {
        Some("namespace") => tool_names(tool),
        _ => vec![text(&tool["name"]) + &text(&tool["function"]["name"])],
    };
    list(&holder["tools"]).flat_map(names).collect()
}
