//! A lanes file on this machine, read with no coordinator.

use std::path::{Path, PathBuf};

use gantry_coordinator::offline::LanesReport;
use gantry_coordinator::policy::{File, LANES_PATHS, document};

use crate::config::{Context, read, repository_root};
use crate::failure::{Exit, Result};

/// The lanes file in a work tree.
pub fn find(root: &Path) -> Result<Option<PathBuf>> {
    let found = document::find(&LANES_PATHS, |path| root.join(path).exists());
    Ok(found.map_err(|both| Exit::Invalid.because(both))?.map(|path| root.join(path)))
}

pub fn report(context: &Context, path: &Path, lane: Option<&str>, labels: &[String]) -> Result<LanesReport> {
    let file = File { name: &path.to_string_lossy(), bytes: &read(path)? };
    let folder = std::path::absolute(path)?.with_file_name("");
    let in_place = LANES_PATHS.iter().find(|usual| path.ends_with(usual));
    let root =
        in_place.and_then(|usual| folder.ancestors().nth(usual.matches('/').count()).map(Path::to_owned));
    let root = root.or_else(|| repository_root(&folder).ok()).unwrap_or(folder);
    let settings = context.is_configured.then_some(&context.config.coordinator);
    Ok(LanesReport::of_file(settings, file, &root, lane, labels))
}
