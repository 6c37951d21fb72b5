//! How each kind of project is recognised, set up and tested.

use serde_json::Value;

/// Commands are written into the file unquoted, so they are built from fixed text and numbers only.
pub struct Toolchain {
    pub ecosystem: &'static str,
    pub image: String,
    pub setup: Vec<String>,
    pub checks: Vec<(&'static str, String)>,
    pub doubt: Option<&'static str>,
}

type Read<'a> = &'a mut dyn FnMut(&str) -> Option<String>;

pub const ALL: [fn(Read) -> Option<Toolchain>; 4] = [go, rust, python, node];

/// The first `parts` numbers of a version such as `v22.1.0`.
fn version(text: &str, parts: usize) -> Option<String> {
    let numbers = text.trim().trim_start_matches('v').split('.').take(parts);
    let numbers = numbers.map(|part| Some(part.parse::<u32>().ok()?.to_string()));
    Some(numbers.collect::<Option<Vec<_>>>()?.join("."))
}

fn go(read: Read) -> Option<Toolchain> {
    let (manifest, packages) = match read("go.work") {
        Some(workspace) => (workspace, "$(go list -m -f '{{.Dir}}/...')"),
        None => (read("go.mod")?, "./..."),
    };
    let directive = |name| {
        manifest.lines().find_map(|line| version(line.strip_prefix(name)?.split_whitespace().next()?, 2))
    };
    // Before 1.21 the `go` line bound no dependency, so it may name a Go that cannot build the project.
    let binds =
        |version: &String| version.strip_prefix("1.").and_then(|minor| minor.parse().ok()) >= Some(21);
    let version = directive("toolchain go").or(directive("go ")).filter(binds);
    Some(Toolchain {
        ecosystem: "go",
        image: format!("golang:{}", version.as_deref().unwrap_or("1")),
        // Without a warm build cache, every job would compile the standard library.
        setup: vec!["go mod download".to_owned(), format!("go test -run '^$' {packages} || true")],
        checks: vec![("test", format!("go test {packages}"))],
        doubt: None,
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
        doubt: None,
    })
}

/// With `python3 -m pytest` the checkout comes first on the import path, where a file can stand in for
/// one of pytest's own modules.
const PYTEST: &str = r#"python3 -I -c "import sys, pytest; sys.path.append(''); sys.exit(pytest.main())""#;

const PIP: &str = "PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install";

/// Of a `pyproject.toml`'s extras or groups, the one that is likeliest to hold what the tests need.
fn for_tests(choices: &Value) -> Option<&'static str> {
    ["test", "tests", "dev"].into_iter().find(|name| choices.get(name).is_some())
}

fn python(read: Read) -> Option<Toolchain> {
    const REQUIREMENTS: [&str; 4] =
        ["requirements.txt", "requirements-dev.txt", "requirements-test.txt", "dev-requirements.txt"];
    let (project, script) = (read("pyproject.toml"), read("setup.py"));
    let files: Vec<_> =
        REQUIREMENTS.iter().filter(|file| read(file).is_some()).map(|file| format!("-r {file} ")).collect();
    if project.is_none() && script.is_none() && files.is_empty() {
        return None;
    }
    let project: Value = toml::from_str(&project.unwrap_or_default()).unwrap_or_default();
    let extra = for_tests(&project["project"]["optional-dependencies"]);
    let group = for_tests(&project["dependency-groups"]);
    let is_package = project.get("project").or(project.get("build-system")).is_some()
        && project["tool"]["poetry"]["package-mode"] != false;
    let option =
        |name, value: Option<&str>| value.map(|value| format!("--{name} {value} ")).unwrap_or_default();
    let (extra_option, group_option) = (option("extra", extra), option("group", group));
    let itself = match extra {
        _ if script.is_none() && !is_package => String::new(),
        Some(extra) => format!("-e '.[{extra}]' "),
        None => "-e . ".into(),
    };
    // Each manager only writes out what it has locked, so that every kind of project is installed and tested alike.
    let setup = if read("uv.lock").is_some() {
        let export = "python3 -m uv export --frozen --all-packages --no-hashes";
        vec![
            format!("{PIP} uv"),
            format!("{export} {extra_option}{group_option}> /tmp/locked.txt"),
            format!("{PIP} -r /tmp/locked.txt pytest"),
        ]
    } else if read("poetry.lock").is_some() {
        vec![
            "python3 -m venv /tmp/poetry && /tmp/poetry/bin/pip install poetry poetry-plugin-export".into(),
            "/tmp/poetry/bin/poetry export --all-groups --without-hashes --output /tmp/locked.txt".into(),
            format!("{PIP} -r /tmp/locked.txt {itself}pytest"),
        ]
    } else {
        let knows_groups = group.map(|_| format!("{PIP} 'pip>=25.1'"));
        let install = format!("{PIP} {}{itself}{group_option}pytest", files.concat());
        knows_groups.into_iter().chain([install]).collect()
    };
    let version = read(".python-version").and_then(|text| version(&text, 2));
    Some(Toolchain {
        ecosystem: "python",
        image: format!("python:{}", version.as_deref().unwrap_or("3")),
        setup,
        checks: vec![("test", PYTEST.to_owned())],
        doubt: None,
    })
}

fn node(read: Read) -> Option<Toolchain> {
    let package: Value = serde_json::from_str(&read("package.json")?).unwrap_or_default();
    let pinned = |manager: &str| {
        let pin = package["packageManager"].as_str()?.strip_prefix(manager)?.strip_prefix('@')?;
        version(pin.split('+').next()?, 3)
    };
    let (manager, install) = if let Some(lockfile) = read("pnpm-lock.yaml") {
        let unpinned = if lockfile.starts_with("lockfileVersion: '6") { "8" } else { "latest" };
        let version = pinned("pnpm").unwrap_or(unpinned.into());
        ("pnpm", format!("npm install --global pnpm@{version} && pnpm install --frozen-lockfile"))
    } else if pinned("yarn").is_some_and(|version| !version.starts_with("1.")) {
        let corepack = "npm install --global --force corepack && corepack enable";
        ("yarn", format!("{corepack} && yarn install --immutable"))
    } else if read("yarn.lock").is_some() {
        ("yarn", "yarn install --frozen-lockfile".into())
    } else if read("package-lock.json").is_some() {
        ("npm", "npm ci".into())
    } else {
        ("npm", "npm install --no-package-lock".into())
    };
    let has = |name: &&str| {
        package["scripts"][name].as_str().is_some_and(|script| !script.contains("no test specified"))
    };
    // Without CI, some test runners wait for files to change.
    let run = |script: &str| format!("CI=true {manager} run {script}");
    let test = match (["test", "test:unit"].into_iter().find(has), manager) {
        (None, "pnpm") if read("pnpm-workspace.yaml").is_some() => Some("--recursive test"),
        (None, "npm") if package["workspaces"].is_array() => Some("test --workspaces --if-present"),
        (script, _) => script,
    };
    let doubt = "package.json has no test script, and `node --test` passes when it finds no test";
    let others = ["lint", "typecheck"].into_iter().filter(has).map(|name| (name, run(name)));
    let version = read(".nvmrc").and_then(|text| version(&text, 1));
    Some(Toolchain {
        ecosystem: "node",
        image: format!("node:{}", version.as_deref().unwrap_or("lts")),
        setup: vec![install],
        checks: others.chain([("test", test.map_or("node --test".into(), run))]).collect(),
        doubt: test.is_none().then_some(doubt),
    })
}
