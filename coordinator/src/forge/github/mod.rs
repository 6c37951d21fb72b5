//! Where GitHub goes its own way.

mod checks;
mod graphql;

use http::Method;
use serde_json::json;

pub use checks::{ci, could_merge_unreviewed, run_output};
pub use graphql::{closer, evidence, mark_ready, viewer};

use super::repository::Repository;
use super::wire::{self, escape};
use super::{MergeMethod, NewPull, Result};

pub async fn pulls_from(
    repository: &Repository,
    source: &str,
    new: &NewPull,
) -> Result<Vec<wire::PullRequest>> {
    let (owner, _) = source.split_once('/').unwrap_or_default();
    repository.list(&format!("pulls?state=all&head={}", escape(&format!("{owner}:{}", new.branch)))).await
}

pub async fn merge(
    repository: &Repository,
    path: &str,
    head: &str,
    method: MergeMethod,
) -> Result<Option<String>> {
    let body = json!({ "sha": head, "merge_method": method });
    repository.write(Method::PUT, path, Some(body)).await?.json_at("/sha")
}
