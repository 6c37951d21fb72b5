//! Getting started: `gantry init`, `gantry image` and `gantry schema`.

use std::path::Path;

use gantry_coordinator::policy::{self, LANES_PATHS, starter};
use serde_json::json;

use crate::config::{Config, repository_root};
use crate::failure::{Exit, Result};
use crate::{lanes_file, output};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Schema {
    Lanes,
    Plugin,
    Config,
}

pub fn init() -> Result<Exit> {
    let root = repository_root(Path::new("."))?;
    if let Some(existing) = lanes_file::find(&root)? {
        return Err(Exit::Invalid
            .because(format!("{} already exists; edit it, or remove it first", existing.display())));
    }
    let starter = starter::for_repository(|path| std::fs::read(root.join(path)).ok()).ok_or_else(|| {
        Exit::Invalid.because("found no Go, Rust, Python or Node project here; `gantry run --title T --check COMMAND` needs no lanes file")
    })?;
    let (name, path) = (LANES_PATHS[0], root.join(LANES_PATHS[0]));
    std::fs::create_dir_all(path.with_file_name(""))?;
    std::fs::write(path, starter.lanes)?;
    let ecosystem = starter.ecosystem;
    output::line(format!(
        "Wrote {name} for a {ecosystem} project. Lanes are read from the default branch, so:\n"
    ));
    output::line(format!("  git add :/{name} && git commit -m 'Add Gantry lanes'"));
    output::line("  gantry run --title 'What to change'");
    starter.doubts.iter().for_each(|doubt| output::note(format!("\nRead it first: {doubt}.")));
    Ok(Exit::Success)
}

pub fn image() -> Result<Exit> {
    const SCRIPT: &str = include_str!("../../../images/agent.sh");
    let built = std::process::Command::new("bash").args(["-c", SCRIPT, "gantry-image"]).status();
    let built =
        built.map_err(|error| Exit::Unreachable.because(format!("cannot run bash ({error}); install it")))?;
    Ok(if built.success() { Exit::Success } else { Exit::Unsuccessful })
}

pub fn schema(of: Schema) -> Result<Exit> {
    let [(_, lanes), (_, plugin)] = policy::schemas();
    output::json(&json!(match of {
        Schema::Lanes => lanes,
        Schema::Plugin => plugin,
        Schema::Config => schemars::schema_for!(Config),
    }));
    Ok(Exit::Success)
}
