//! Codex.

use gantry_proto::{paths::CHECKOUT, v1::Tools};
use serde_json::{Value, json};

use super::{
    AGENTS_DIR, Dialect, HOME, Launch, MADE_UP_KEY, OutputReader, Turn, gateway_url, pairs,
    reader::{Event, text},
    words,
};

pub(super) fn launch(turn: &Turn) -> Launch {
    let mut argv = vec![format!("{AGENTS_DIR}/codex/bin/codex")];
    argv.extend(words("exec --json --strict-config --skip-git-repo-check --ignore-rules"));
    argv.extend(turn.session.into_iter().flat_map(|id| ["resume".into(), id.into()]));
    argv.push("-".into());
    Launch {
        argv,
        env: pairs(&[("CODEX_HOME", &format!("{HOME}/.codex")), ("GANTRY_KEY", MADE_UP_KEY)]),
        files: vec![(format!("{HOME}/.codex/config.toml"), config(turn).into())],
        stdin: turn.prompt.into(),
        conversation_dir: "/home/gantry/.codex/sessions",
        reader: OutputReader::new(parse_event),
    }
}

/// Codex's own sandbox needs user namespaces, so the container confines it. An untrusted project's settings,
/// hooks and MCP commands are not loaded.
fn config(turn: &Turn) -> String {
    // Codex reads files through its shell, so a read-only turn keeps it. Its changes are thrown away.
    let shell = turn.agent.tools() != Tools::Edits;
    let gateway =
        json!({ "name": "gantry", "base_url": gateway_url(Dialect::Openai), "env_key": "GANTRY_KEY" });
    let config = json!({
        "model": turn.model,
        "model_reasoning_effort": turn.agent.effort,
        "developer_instructions": turn.agent.instructions,
        "model_provider": "gantry",
        "sandbox_mode": "danger-full-access",
        "web_search": "disabled",
        "check_for_update_on_startup": false,
        "analytics": { "enabled": false },
        "agents": { "enabled": false },
        "skills": { "include_instructions": false },
        "projects": { CHECKOUT: { "trust_level": "untrusted" } },
        "features": { "plugins": false, "unbounded_connection_retries": false, "shell_tool": shell },
        "model_providers": { "gantry": gateway },
    });
    let mut config = toml::Table::try_from(config).expect("TOML has strings, booleans and tables");
    config.retain(|_, value| value.as_str() != Some(""));
    config.to_string()
}

fn parse_event(event: &Value) -> Vec<Event> {
    let item = &event["item"];
    match (event["type"].as_str().unwrap_or_default(), item["type"].as_str()) {
        ("thread.started", _) => vec![Event::SessionId(text(&event["thread_id"]))],
        ("item.started", Some("command_execution")) => {
            vec![Event::Used("Run".into(), text(&item["command"]))]
        }
        ("item.completed", Some("agent_message")) => vec![Event::Said(text(&item["text"]))],
        ("item.completed", Some("file_change")) => {
            let changes = item["changes"].as_array().into_iter().flatten();
            changes.map(|change| Event::Used("Edit".into(), text(&change["path"]))).collect()
        }
        ("turn.completed", _) => vec![Event::Succeeded],
        ("turn.failed", _) => vec![Event::Failed(text(&event["error"]["message"]))],
        _ => Vec::new(),
    }
}
