//! Lanes files for people who have none yet.

use serde_json::{Value, json};

use super::plan::Vendor;

/// The one lane in each file written here.
pub const LANE: &str = "fix";

/// The lanes for `gantry run --check`.
pub fn for_checks(checks: &[String], vendor: Vendor) -> String {
    let name = |index| if checks.len() == 1 { "check".to_owned() } else { format!("check-{index}") };
    let checks: serde_json::Map<_, _> =
        (1..).map(name).zip(checks.iter().map(|command| json!(command))).collect();
    json!({"version": 1, "lanes": {LANE: {"run": {"agent": {"vendor": vendor}}, "checks": checks}}})
        .to_string()
}

#[derive(Clone, Debug)]
pub struct Starter {
    /// `go`, `rust`, `python` or `node`.
    pub ecosystem: &'static str,
    pub lanes: String,
}

/// The lanes for `gantry init`. `read` gives a file by its path from the repository's root.
pub fn for_repository(mut read: impl FnMut(&str) -> Option<Vec<u8>>) -> Option<Starter> {
    let mut read =
        |path: &str| Some(String::from_utf8_lossy(&read(path)?).trim_start_matches('\u{feff}').to_owned());
    let Toolchain { ecosystem, image, setup, checks } =
        [go, rust, python, node].into_iter().find_map(|detect| detect(&mut read))?;
    let setup: String = setup.iter().map(|command| format!("        - {command}\n")).collect();
    let checks: String = checks.iter().map(|(name, command)| format!("      {name}: {command}\n")).collect();
    let lanes = format!(
        "\
# Gantry reads this file from the default branch, so commit it there.
# `gantry lanes check` validates it, and `gantry lanes show` prints what it amounts to.
version: 1
lanes:
  {LANE}:
    run:
      agent: {{ vendor: claude }} # or codex
      image: {image}
      # Runs once, and again when a lockfile changes. Nothing else has a network.
      setup:
{setup}      egress: {{ presets: [{ecosystem}] }}
    # A change is proposed only when all of these pass.
    checks:
{checks}    # budgets: {{ max_turns: 10, max_cost: 5.00 }}
    # pr:
    #   protected_paths: ['deploy/**']
    # intake:
    #   - {{ github.search: 'is:issue is:open label:gantry', every: 1m }}
"
    );
    Some(Starter { ecosystem, lanes })
}

/// Commands are written into the file unquoted, so they are built from fixed text only.
struct Toolchain {
    ecosystem: &'static str,
    image: String,
    setup: Vec<String>,
    checks: Vec<(&'static str, String)>,
}

type Read<'a> = &'a mut dyn FnMut(&str) -> Option<String>;

/// The first `parts` numbers of a version such as `v22.1.0`.
fn version(text: &str, parts: usize) -> Option<String> {
    let numbers = text
        .trim()
        .trim_start_matches('v')
        .split('.')
        .take(parts)
        .map(|part| Some(part.parse::<u32>().ok()?.to_string()));
    Some(numbers.collect::<Option<Vec<_>>>()?.join("."))
}

fn go(read: Read) -> Option<Toolchain> {
    let module = read("go.mod")?;
    let directive = |name| {
        module.lines().find_map(|line| version(line.strip_prefix(name)?.split_whitespace().next()?, 2))
    };
    Some(Toolchain {
        ecosystem: "go",
        image: format!("golang:{}", directive("toolchain go").or(directive("go ")).as_deref().unwrap_or("1")),
        // Without a warm build cache, every job would compile the standard library.
        setup: vec!["go mod download".to_owned(), "go test -run '^$' ./... || true".to_owned()],
        checks: vec![("test", "go test ./...".to_owned())],
    })
}

fn rust(read: Read) -> Option<Toolchain> {
    read("Cargo.toml")?;
    Some(Toolchain {
        ecosystem: "rust",
        image: "rust:1".to_owned(),
        // Building warms `target`. A default branch that does not build may be the very ticket.
        setup: vec!["cargo fetch".to_owned(), "cargo test --workspace --no-run || true".to_owned()],
        checks: vec![("test", "cargo test --workspace --offline".to_owned())],
    })
}

/// With `python3 -m pytest` the checkout comes first on the import path, where a file can stand in for
/// one of pytest's own modules.
const PYTEST: &str = r#"python3 -I -c "import sys, pytest; sys.path.append(''); sys.exit(pytest.main())""#;

fn python(read: Read) -> Option<Toolchain> {
    const REQUIREMENTS: [&str; 4] =
        ["requirements.txt", "requirements-dev.txt", "requirements-test.txt", "dev-requirements.txt"];
    let (project, script) = (read("pyproject.toml"), read("setup.py"));
    let mut install: Vec<_> =
        REQUIREMENTS.iter().filter(|file| read(file).is_some()).map(|file| format!("-r {file}")).collect();
    if project.is_none() && script.is_none() && install.is_empty() {
        return None;
    }
    let project = project.unwrap_or_default();
    let section =
        |header: &'static str| project.lines().map(str::trim).skip_while(move |line| *line != header).skip(1);
    let test_group = |header| {
        let has = |name: &&str| {
            section(header)
                .take_while(|line| !line.starts_with('['))
                .any(|line| line.split(['=', ' ']).next() == Some(name))
        };
        ["test", "tests", "dev"].into_iter().find(has)
    };
    if script.is_some()
        || ["[project]", "[build-system]"].into_iter().any(|header| section(header).next().is_some())
    {
        install.push(
            test_group("[project.optional-dependencies]")
                .map_or("-e .".to_owned(), |extra| format!("-e '.[{extra}]'")),
        );
    }
    install.extend(test_group("[dependency-groups]").map(|group| format!("--group {group}")));
    install.push("pytest".to_owned());
    Some(Toolchain {
        ecosystem: "python",
        image: format!(
            "python:{}",
            read(".python-version").and_then(|text| version(&text, 2)).as_deref().unwrap_or("3")
        ),
        setup: vec![format!("PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install {}", install.join(" "))],
        checks: vec![("test", PYTEST.to_owned())],
    })
}

fn node(read: Read) -> Option<Toolchain> {
    let package: Value = serde_json::from_str(&read("package.json")?).unwrap_or_default();
    let managers = [
        ("pnpm-lock.yaml", "pnpm", "npm install --global pnpm && pnpm install --frozen-lockfile"),
        ("yarn.lock", "yarn", "yarn install --frozen-lockfile"),
        ("package-lock.json", "npm", "npm ci"),
    ];
    let locked = managers.into_iter().find(|(lockfile, ..)| read(lockfile).is_some());
    let (_, manager, install) = locked.unwrap_or(("", "npm", "npm install --no-package-lock"));
    let has = |name: &&str| {
        package["scripts"][name].as_str().is_some_and(|script| !script.contains("no test specified"))
    };
    let mut checks: Vec<_> = ["lint", "typecheck", "test"]
        .into_iter()
        .filter(has)
        .map(|name| (name, format!("{manager} run {name}")))
        .collect();
    if !has(&"test") {
        checks.push(("test", "node --test".to_owned()));
    }
    Some(Toolchain {
        ecosystem: "node",
        image: format!(
            "node:{}",
            read(".nvmrc").and_then(|text| version(&text, 1)).as_deref().unwrap_or("lts")
        ),
        setup: vec![install.to_owned()],
        checks,
    })
}
