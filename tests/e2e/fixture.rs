//! What most tests start from.

pub use gantry_testkit::forges::{Kind, Person, TestForge};
pub use gantry_testkit::model::{self, Model, Reply};
pub use gantry_testkit::{Process, Redis, Repo, Site, eventually, in_time};
pub use serde_json::{Value, json};

pub const BUSYBOX: &str = "gantry/test-busybox";

pub fn site() -> Site {
    Site::new(env!("CARGO_BIN_EXE_gantry"))
}

/// A site whose worker offers the providers, for scripted agents that never call them.
pub async fn site_with_model() -> (Site, Model) {
    let model = Model::start(|_| Reply::text("Nothing to do.")).await;
    (site().model(&model), model)
}

/// A lane that runs a shell script once, with no model.
pub fn command(script: &str) -> Value {
    json!({ "run": { "image": BUSYBOX, "command": { "argv": ["sh", "-ec", script] } } })
}

/// A lane whose agent is a shell script that gets feedback turns. `told TEXT` tests what it was told.
pub fn scripted(script: &str) -> Value {
    let script =
        format!("told() {{ grep -q \"$1\" /gantry/run/task.md; }}\ncat /gantry/run/task.md\n{script}");
    with(command(&script), json!({ "run": { "command": { "grant": { "provider": "anthropic" } } } }))
}

pub fn claude() -> Value {
    json!({ "run": { "agent": { "vendor": "claude" } } })
}

/// `base` with `more` merged in.
pub fn with(mut base: Value, more: Value) -> Value {
    match more {
        Value::Object(more) if base.is_object() => {
            more.into_iter().for_each(|(key, value)| base[&key] = with(base[&key].take(), value));
            base
        }
        more => more,
    }
}

pub fn lanes(lane: Value) -> String {
    json!({ "version": 1, "lanes": { "fix": lane } }).to_string()
}

/// A repository with a README, `files`, and the one lane `fix`.
pub fn repo(lane: Value, files: &[(&str, &str)]) -> Repo {
    Repo::new(&[&[(Repo::LANES, lanes(lane).as_str()), ("README.md", "A sample.\n")], files].concat())
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

#[track_caller]
pub fn assert_has(found: impl ToString, wanted: &str) {
    let found = found.to_string();
    assert!(found.contains(wanted), "`{wanted}` is not in:\n{found}");
}

#[track_caller]
pub fn assert_lacks(found: impl ToString, unwanted: &str) {
    let found = found.to_string();
    assert!(!found.contains(unwanted), "`{unwanted}` is in:\n{found}");
}

/// A configuration that enrols the forge's repository, with `more` merged into the coordinator's section.
pub fn enrolled(forge: &TestForge, more: Value) -> Value {
    json!({ "coordinator": with(json!({ "forges": [forge.config()], "poll_interval": "1s" }), more) })
}

/// A model whose one turn hangs at its first request until it is released, and then runs `script`.
pub async fn hanging_model(script: &'static str) -> Model {
    Model::start(move |request| {
        if request.tool_results.is_empty() { Reply::shell(script).hang() } else { Reply::text("Done.") }
    })
    .await
}

/// Every item in this Redis is what its stored events make of its first version.
pub async fn assert_history_replays(redis: &Redis) {
    let settings = serde_json::from_value(json!({ "redis": { "url": redis.url() } })).unwrap();
    assert!(gantry_coordinator::history::verify(&settings).await.unwrap() > 0);
}
