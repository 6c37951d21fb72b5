//! An item's artifacts.

use std::borrow::Cow;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::io::AsyncBufReadExt;
use tokio_stream::wrappers::SplitStream;
use tokio_util::io::StreamReader;

use crate::api::Services;
use crate::error::{Classify, Result};
use crate::flow::Entry;
use crate::ids::ItemId;
use crate::repo::{Chunks, once};

/// The log, with what each job printed placed after the first entry that names the job.
pub async fn trajectory(services: &Services, id: ItemId) -> Result<Chunks> {
    let (item, log) = services.items.watch(id, 0).read().await?;
    let mut transcripts = item.ledger.transcripts;
    let mut parts = Vec::new();
    for Entry { time, kind, turn, message, data } in log {
        let timestamp = time.to_string();
        let line = Line { timestamp: &timestamp, r#type: &kind, turn, message: message.into(), data: &data };
        parts.push(once(json_lines([line]).or_unexpected()?));
        let job = data["job"].as_u64().and_then(|job| transcripts.remove_entry(&u32::try_from(job).ok()?));
        let Some((job, blob)) = job else { continue };
        let bytes =
            StreamReader::new(services.workspaces.blob(id, &blob).await?.map_err(std::io::Error::other));
        let data = json!({ "job": job });
        let batches = SplitStream::new(bytes.split(b'\n')).try_chunks(LINES_PER_MESSAGE).map(move |batch| {
            let batch = batch.map_err(|error| error.1)?;
            let line = |message| Line { timestamp: &timestamp, r#type: "output", turn, message, data: &data };
            json_lines(batch.iter().map(|text| line(String::from_utf8_lossy(text))))
        });
        parts.push(batches.boxed());
    }
    Ok(stream::iter(parts).flatten().boxed())
}

/// Lines are sent in batches, because a message costs far more than a line.
const LINES_PER_MESSAGE: usize = 1024;

/// One line of a trajectory.
#[derive(Serialize)]
struct Line<'a> {
    timestamp: &'a str,
    r#type: &'a str,
    turn: u32,
    message: Cow<'a, str>,
    data: &'a Value,
}

fn json_lines<'a>(lines: impl IntoIterator<Item = Line<'a>>) -> anyhow::Result<Bytes> {
    let mut text = Vec::new();
    for line in lines {
        serde_json::to_writer(&mut text, &line)?;
        text.push(b'\n');
    }
    Ok(text.into())
}
