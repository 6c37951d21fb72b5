//! An item's artifacts.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio_stream::wrappers::SplitStream;
use tokio_util::io::StreamReader;

use crate::engine::{Engine, Result, no_such_item};
use crate::flow::Entry;
use crate::ids::ItemId;
use crate::repo::{Chunks, once};

pub async fn diff(engine: &Engine, id: ItemId) -> Result<Chunks> {
    let item = engine.item(id).await?;
    Ok(engine.repository_with_change(&item).await?.mirror.patch(item.lineage.origin, item.lineage.tree)?)
}

/// The log, with what each job printed placed after the first entry that names the job.
pub async fn trajectory(engine: &Engine, id: ItemId) -> Result<Chunks> {
    let (item, log) = engine.store.watch(id, 0).await?.ok_or_else(|| no_such_item(id))?;
    let mut transcripts = item.ledger.transcripts;
    let mut parts = Vec::new();
    for entry in log {
        parts.push(once(line(&entry, &entry.kind, &entry.message, &entry.data)));
        let job =
            entry.data["job"].as_u64().and_then(|job| transcripts.remove_entry(&u32::try_from(job).ok()?));
        if let Some((job, blob)) = job {
            let bytes = StreamReader::new(engine.blobs.get(id, &blob).await?.map_err(std::io::Error::other));
            let lines = SplitStream::new(bytes.split(b'\n')).map_err(anyhow::Error::from);
            parts.push(
                lines
                    .map_ok(move |text| {
                        line(&entry, "output", &String::from_utf8_lossy(&text), &json!({ "job": job })).into()
                    })
                    .boxed(),
            );
        }
    }
    Ok(stream::iter(parts).flatten().boxed())
}

fn line(at: &Entry, kind: &str, message: &str, data: &Value) -> String {
    let line = json!({ "timestamp": at.time.to_string(), "type": kind, "turn": at.turn, "message": message, "data": data });
    format!("{line}\n")
}
