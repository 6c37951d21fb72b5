//! Lets go of what items no longer need, once their lane's `retention` has passed.

use std::time::Duration;

use crate::error::{Classify, Result};
use crate::flow::{End, Item, Phase, ticket_key};
use crate::ids::{BlobName, ItemId};
use crate::store::{Blobs, Store};

const TOMBSTONE_KEPT: Duration = Duration::from_secs(5 * 365 * 86_400);

/// All but the change itself. They are listed before the item is abandoned, so none goes that a resume makes meanwhile.
pub async fn unneeded_blobs(blobs: &Blobs, item: &Item) -> Result<Vec<BlobName>> {
    let packs: Vec<_> = item.restart_from.iter().chain([&item.lineage]).flat_map(|it| &it.pack).collect();
    let all = blobs.list(item.id).await.or_unavailable()?;
    Ok(all.into_iter().filter(|blob| !packs.contains(&blob)).collect())
}

pub async fn discard(blobs: &Blobs, item: ItemId, unneeded: Vec<BlobName>) -> Result<()> {
    for blob in unneeded {
        blobs.discard(item, &blob).await.or_unavailable()?;
    }
    Ok(())
}

pub async fn expire(store: &Store, blobs: &Blobs, item: &Item) -> Result<()> {
    // Its ticket may still be open and labelled, and must not be taken in as a new one.
    let has_closed_it =
        matches!(item.phase, Phase::Finished { end: End::Merged, .. }) && !item.ledger.latest.is_partial;
    if let Some(ticket) = item.kind.reference().filter(|_| !has_closed_it) {
        store
            .put(&format!("taken:{}", ticket_key(&item.request.repository, ticket)), &(), TOMBSTONE_KEPT)
            .await?;
    }
    blobs.remove_all(item.id).await.or_unavailable()?;
    Ok(store.forget(item.id, Some(item)).await?)
}
