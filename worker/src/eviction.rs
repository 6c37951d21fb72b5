//! Keeps the caches within their share of the disk.

use std::{path::Path, sync::Arc, time::Duration};

use crate::{disk, environment, job::Runner, state::children, threads::blocking};

const MIN_TRIM_INTERVAL: Duration = Duration::from_secs(10);
/// An evicted pool entry frees its source and environment only once its containers have gone.
const CONTAINER_EXIT: Duration = Duration::from_secs(1);

/// Trims the caches at the start and after jobs. An idle worker does nothing.
pub async fn run(runner: Arc<Runner>) {
    if !runner.state.is_new
        && let Err(error) = environment::evict_orphans(&runner).await
    {
        tracing::warn!(%error, "cannot list the environments' images");
    }
    loop {
        while trim(&runner).await > 0 && runner.pool.evict() {
            tokio::time::sleep(CONTAINER_EXIT).await;
        }
        tokio::time::sleep(MIN_TRIM_INTERVAL).await;
        runner.caches_grew.notified().await;
    }
}

/// Evicts what is not in use, the oldest first, and returns how many bytes are still too many.
pub async fn trim(runner: &Runner) -> u64 {
    let (sources, environments) = (children(&runner.state.sources), children(&runner.state.environments));
    let list = move || {
        let sources = sources.map(|folder| (disk::written(&folder, i64::MIN).bytes, folder));
        let recorded = |folder: &Path| environment::Record::read(folder).map_or(0, |record| record.bytes);
        let mut all: Vec<_> = sources.chain(environments.map(|folder| (recorded(&folder), folder))).collect();
        all.sort_by_cached_key(|(_, folder)| folder.metadata().and_then(|folder| folder.modified()).ok());
        Ok(all)
    };
    let (all, settings) = (blocking(list).await.unwrap_or_default(), runner.settings());
    let total = runner.pool.bytes() + all.iter().map(|(bytes, _)| bytes).sum::<u64>();
    let shortage = settings.min_free_disk.0.saturating_sub(runner.state.free_bytes());
    let mut excess = total.saturating_sub(settings.cache.0).max(shortage);
    for (bytes, folder) in all {
        let key = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let evicted = match folder.starts_with(&runner.state.sources) {
            _ if excess == 0 => break,
            true => runner.repositories.unused(key).map(|_unused| disk::discard(&folder)).is_some(),
            false => environment::evict(runner, &key).await,
        };
        excess = excess.saturating_sub(if evicted { bytes } else { 0 });
    }
    excess
}
