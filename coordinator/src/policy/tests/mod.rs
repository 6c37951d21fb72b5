mod checks;
mod commands;
mod layers;
mod reading;

use super::*;

const HARNESS: &str = r#"{
  "$schema": "https://example.com/plugin.json", "name": "demo", "version": "1.2.0",
  "agent": {"max_turns": 12, "max_wall": "1h30m", "effort": "low"},
  "env_passthrough": ["GOFLAGS"],
  "focuses": {"tidy": {"prompt": "Tidy up.", "profile": "strict"}},
  "profiles": {"strict": {"includes": [{"local": "extra"}]}, "remote": {"includes": [{"git": "example.com/a"}]}},
  "hooks": {"on_stop": []},
  "sensor_overrides": {"vet": {"tolerance": "advisory"}},
  "sensors": {
    "test": {"source": {"command": "go test ./..."}, "output": {"format": "text"}},
    "lint": {"source": {"command": "ci/lint.sh"}, "category": "maintainability", "output": {"match": "^\\S+:\\d+"}},
    "taste": {"source": {"focus": "tidy"}},
    "build": {"source": {"github_check": {"name": "build"}}}
  }
}"#;
const EXTRA: &str =
    r#"{"name": "extra", "version": "1", "sensors": {"vet": {"source": {"command": "go vet"}}}}"#;

fn reader<'a>(files: &'a [(&str, &str)]) -> impl FnMut(&str) -> Option<Vec<u8>> + 'a {
    |path| files.iter().find(|(name, _)| *name == path).map(|(_, text)| text.as_bytes().to_vec())
}

fn harness(manifest: &str) -> Result<Harness, Refusal> {
    let files = [
        (MANIFEST_PATHS[0], manifest),
        ("extra/.ynh-plugin/plugin.json", EXTRA),
        ("AGENTS.md", "\u{feff}Be brief.\r\n"),
    ];
    Harness::read(reader(&files))
}

fn file(text: &str) -> Option<File<'_>> {
    Some(File { name: "lanes.yaml", bytes: text.as_bytes() })
}

fn lanes(text: &str) -> Result<Lanes, Refusal> {
    Lanes::read(file(text), None, &RepositoryDefaults::default())
}

fn one_lane(lane: &str) -> String {
    format!("version: 1\nlanes:\n  fix: {{{lane}}}")
}

fn config<T: serde::de::DeserializeOwned>(text: &str) -> T {
    document::read("config.yaml", text.as_bytes()).unwrap()
}

/// Resolves one lane, written in flow style, against `HARNESS` if it names a harness.
fn plan(lane: &str, ceiling: &str, labels: &[&str]) -> Result<Plan, Refusal> {
    let lanes = lanes(&one_lane(lane))?;
    let lane = lanes.lane("fix")?;
    let harness = lane.harness_ref().map(|_| harness(HARNESS).unwrap());
    let labels: Vec<_> = labels.iter().map(ToString::to_string).collect();
    let plan = resolve(lane, harness.as_ref(), &config(ceiling), Some(&labels))?.plan;
    assert_eq!(serde_json::from_str::<Plan>(&serde_json::to_string(&plan).unwrap()).unwrap(), plan);
    Ok(plan)
}
