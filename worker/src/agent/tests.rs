use super::{reader::Outcome, *};

const SESSION: &str = "4de0b89a-ef22-4f78-92bb-124a8d6f2bbf";

fn plan(vendor: &str, resume_session: &str, task: &str) -> Result<Launch, Fault> {
    let agent = Agent { vendor: vendor.into(), resume_session: resume_session.into(), ..Agent::default() };
    launch(&Job { task: task.into(), ..Job::default() }, &agent)
}

/// Feeds the output in small pieces.
fn read(vendor: &str, lines: &[&str]) -> (Vec<String>, Outcome) {
    let mut reader = plan(vendor, "", "").unwrap().reader;
    let output = lines.join("\n").replace("SESSION", SESSION);
    (output.as_bytes().chunks(7).flat_map(|piece| reader.push(piece)).collect(), reader.finish())
}

#[test]
fn the_task_travels_on_standard_input_only() {
    for vendor in ["claude", "codex"] {
        let Launch { argv, env, files, stdin, .. } = plan(vendor, "", "$(canary)").unwrap();
        let files: Vec<_> = files.iter().map(|(_, content)| String::from_utf8_lossy(content)).collect();
        assert!(!format!("{argv:?}{env:?}{files:?}").contains("canary"));
        assert!(String::from_utf8(stdin).unwrap().contains("$(canary)"));
    }
}

#[test]
fn only_a_real_session_id_reaches_the_command_line() {
    for vendor in ["claude", "codex"] {
        for (session, resumed) in [(SESSION, true), ("--trust", false)] {
            assert_eq!(plan(vendor, session, "").unwrap().argv.concat().contains(session), resumed);
        }
    }
}

#[test]
fn instructions_of_any_text_stay_one_value_in_the_settings_of_codex() {
    let instructions = "\"\"\"\r\nsandbox_mode = 'x' ''' \\ \u{7f}\0";
    let agent = Agent { vendor: "codex".into(), instructions: instructions.into(), ..Agent::default() };
    let config: toml::Table = toml::from_slice(&launch(&Job::default(), &agent).unwrap().files[0].1).unwrap();
    assert_eq!(config["developer_instructions"].as_str(), Some(instructions));
    assert_eq!(config["projects"]["/checkout"]["trust_level"].as_str(), Some("untrusted"));
    assert!(!config.contains_key("model"));
}

#[test]
fn an_unknown_vendor_is_a_fault() {
    assert_eq!(plan("other", "", "").err().map(|fault| fault.kind()), Some(FaultKind::MissingTool));
}

#[test]
fn a_turn_yields_progress_a_reply_and_a_session() {
    let claude = [
        r#"{"type":"system","subtype":"init","session_id":"SESSION"}"#,
        r#"{"type":"assistant","message":{"content":[{"type":"tool_use","name":"Run","input":{"command":"ls"}}]}}"#,
        r#"{"type":"assistant","message":{"content":[{"type":"text","text":"All\n\u001b done"}]}}"#,
        r#"{"type":"result","is_error":false,"result":"All\n\u001b done"}"#,
    ];
    let codex = [
        r#"{"type":"thread.started","thread_id":"SESSION"}"#,
        r#"{"type":"item.started","item":{"type":"command_execution","command":"ls"}}"#,
        r#"{"type":"item.completed","item":{"type":"agent_message","text":"All\n\u001b done"}}"#,
        r#"{"type":"turn.completed"}"#,
    ];
    for (vendor, lines) in [("claude", claude), ("codex", codex)] {
        let outcome = Outcome { reply: "All\n\u{1b} done".into(), session: SESSION.into(), error: None };
        assert_eq!(read(vendor, &lines), (vec!["Run ls".into(), "All done".into()], outcome));
    }
}

#[test]
fn failures_and_hostile_output_are_errors() {
    let huge = format!(r#"{{"type":"turn.completed","padding":"{}"}}"#, "x".repeat(1 << 20));
    let failed = r#"{"type":"turn.failed","error":{"message":"No quota"}}"#;
    let silent = "the agent ended without a result";
    for (vendor, lines, error) in [
        ("claude", &[r#"{"type":"result","subtype":"success","is_error":true,"result":"500"}"#][..], "500"),
        ("claude", &["not json", "[]", r#"{"type":"system","subtype":"init","session_id":"-x"}"#], silent),
        ("codex", &[&huge], silent),
        ("codex", &[&huge, failed], "No quota"),
    ] {
        assert_eq!(read(vendor, lines).1, Outcome { error: Some(error.into()), ..Outcome::default() });
    }
}
