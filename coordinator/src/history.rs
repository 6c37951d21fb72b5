//! Replays items' stored events, to show that they lead to the items as they are stored.

use anyhow::{Context, Result, ensure};

use crate::store::Store;
use crate::{Settings, flow};

/// Returns how many events were replayed. Fails at the first item that they do not explain.
pub async fn verify(settings: &Settings) -> Result<usize> {
    let (store, mut replayed) = (Store::open(settings).await?, 0);
    for listed in store.list(&[], None, isize::MAX as usize).await? {
        for id in [listed.id].into_iter().chain(listed.request.parent) {
            let (stored, first, events) =
                store.history(id).await?.with_context(|| format!("{id} has no history"))?;
            replayed += events.len();
            let item =
                flow::replay(first, events).with_context(|| format!("{id} rejects one of its own events"))?;
            ensure!(
                item.without_timers() == stored.without_timers(),
                "{id} is {stored:?}, and replays to {item:?}"
            );
        }
    }
    Ok(replayed)
}
