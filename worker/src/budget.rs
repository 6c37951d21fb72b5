//! Keeps the caches within their share of the disk.

use std::{path::PathBuf, sync::Arc, time::Duration};

use crate::{
    disk,
    environment::{self, Record},
    job::Runner,
    state::children,
    threads::blocking,
};

/// The least time between two looks at the caches.
const PAUSE: Duration = Duration::from_secs(10);

/// Looks at the start and after jobs. An idle worker does nothing.
pub async fn keep(runner: Arc<Runner>) {
    if !runner.state.is_new {
        environment::evict_orphans(&runner).await;
    }
    loop {
        while trim(&runner).await > 0 && runner.pool.evict() {
            // What the place held is free once its containers have gone.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        tokio::time::sleep(PAUSE).await;
        runner.grown.notified().await;
    }
}

struct Cached {
    folder: PathBuf,
    is_source: bool,
    bytes: u64,
}

/// Evicts what is not in use, the oldest first, and returns how many bytes are still too many.
pub async fn trim(runner: &Runner) -> u64 {
    let (sources, environments) = (children(&runner.state.sources), children(&runner.state.environments));
    let list = move || {
        let sources = sources.map(|folder| Cached {
            bytes: disk::written(&folder, i64::MIN).bytes,
            is_source: true,
            folder,
        });
        let environments = environments.map(|folder| Cached {
            bytes: Record::read(&folder).map_or(0, |record| record.bytes),
            is_source: false,
            folder,
        });
        let mut all: Vec<_> = sources.chain(environments).collect();
        all.sort_by_cached_key(|cached| cached.folder.metadata().and_then(|folder| folder.modified()).ok());
        Ok(all)
    };
    let (all, settings) = (blocking(list).await.unwrap_or_default(), runner.settings());
    let total = runner.pool.bytes() + all.iter().map(|cached| cached.bytes).sum::<u64>();
    let shortage = settings.min_free_disk.0.saturating_sub(runner.state.free_bytes());
    let mut excess = total.saturating_sub(settings.cache.0).max(shortage);
    for Cached { folder, is_source, bytes } in all {
        let key = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let evicted = match is_source {
            _ if excess == 0 => break,
            true => runner.repositories.unused(key).map(|_unused| disk::discard(&folder)).is_some(),
            false => environment::evict(runner, &key).await,
        };
        excess = excess.saturating_sub(if evicted { bytes } else { 0 });
    }
    excess
}
