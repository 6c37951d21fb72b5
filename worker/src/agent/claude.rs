//! Claude Code.

use gantry_proto::v1::Tools;
use serde_json::{Value, json};

use super::{
    AGENTS_DIR, Dialect, HOME, Launch, MADE_UP_KEY, OutputReader, Turn, gateway_url, pairs,
    reader::{Event, text},
    words,
};
use crate::gateway::CLAUDE_FAMILIES;

pub(super) fn launch(turn: &Turn) -> Launch {
    let instructions = format!("{HOME}/.claude/instructions.md");
    let mut argv = vec![format!("{AGENTS_DIR}/claude/claude")];
    argv.extend(words("--print --verbose --input-format stream-json --output-format stream-json"));
    // With no setting source, the repository's hooks, key helper and MCP commands are not loaded.
    argv.extend(words("--setting-sources= --strict-mcp-config --system-prompt-snapshot off"));
    argv.push(format!("--append-system-prompt-file={instructions}"));
    argv.extend(words(match turn.agent.tools() {
        Tools::All => "--permission-mode bypassPermissions --disallowedTools=WebSearch,WebFetch",
        Tools::Edits => "--permission-mode acceptEdits --tools=Read,Edit,Write,Glob,Grep",
        Tools::ReadOnly => "--permission-mode dontAsk --tools=Read,Glob,Grep",
    }));
    let options =
        [("model", turn.model), ("effort", &turn.agent.effort), ("resume", turn.session.unwrap_or(""))];
    let given = options.iter().filter(|(_, value)| !value.is_empty());
    argv.extend(given.map(|(option, value)| format!("--{option}={value}")));

    let mut env = pairs(&[
        ("ANTHROPIC_BASE_URL", &gateway_url(Dialect::Anthropic)),
        ("ANTHROPIC_API_KEY", MADE_UP_KEY),
        ("CLAUDE_CONFIG_DIR", &format!("{HOME}/.claude")),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
        ("CLAUDE_CODE_DISABLE_AUTO_MEMORY", "1"),
        ("IS_SANDBOX", "1"),
    ]);
    // Sub-agents and small chores would pick other models, which the gateway refuses.
    if !turn.model.is_empty() && !CLAUDE_FAMILIES.contains(&turn.model) {
        let variable = |family: &str| format!("ANTHROPIC_DEFAULT_{}_MODEL", family.to_uppercase());
        env.extend(CLAUDE_FAMILIES.map(|family| (variable(family), turn.model.into())));
    }
    if !turn.model.is_empty() {
        env.extend(pairs(&[("CLAUDE_CODE_SUBAGENT_MODEL", turn.model)]));
    }

    // `client_composed` keeps `@path` and `/command` in the prompt as plain text.
    let message = json!({ "role": "user", "content": turn.prompt });
    let stdin = json!({ "type": "user", "client_composed": true, "message": message });
    Launch {
        argv,
        env,
        files: vec![(instructions, turn.agent.instructions.clone().into())],
        stdin: format!("{stdin}\n").into(),
        conversation_dir: "/home/gantry/.claude/projects",
        reader: OutputReader::new(parse_event),
    }
}

fn parse_event(event: &Value) -> Vec<Event> {
    match event["type"].as_str() {
        Some("system") if event["subtype"] == "init" => vec![Event::SessionId(text(&event["session_id"]))],
        Some("assistant") if event["error"].is_null() => {
            event["message"]["content"].as_array().into_iter().flatten().filter_map(block).collect()
        }
        // An API failure has the subtype `success` too.
        Some("result") if event["is_error"] == false => {
            vec![Event::Said(text(&event["result"])), Event::Succeeded]
        }
        Some("result") => {
            vec![Event::Failed(first([&event["result"], &event["errors"][0], &event["subtype"]]))]
        }
        _ => Vec::new(),
    }
}

fn block(block: &Value) -> Option<Event> {
    match block["type"].as_str()? {
        "text" => Some(Event::Said(text(&block["text"]))),
        "tool_use" => {
            let subjects = ["command", "file_path", "pattern", "description"].map(|key| &block["input"][key]);
            Some(Event::Used(text(&block["name"]), first(subjects)))
        }
        _ => None,
    }
}

fn first<const N: usize>(values: [&Value; N]) -> String {
    values.into_iter().find(|value| value.is_string()).map(text).unwrap_or_default()
}
