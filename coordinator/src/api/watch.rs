//! Follows one item for one caller, at that caller's pace.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use gantry_proto::v1::watch_response::Update;
use gantry_proto::v1::{self, Until};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Streamed, unavailable, view};
use crate::engine::{Engine, Tidings, no_such_item};
use crate::flow::{Item, Phase, State};
use crate::ids::ItemId;

/// Catches lost signals, and news that is not in the log, such as a worker that has left.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

type Sender = mpsc::Sender<Result<v1::WatchResponse, Status>>;

pub fn stream(engine: Arc<Engine>, id: ItemId, skip: usize, until: Until) -> Streamed<v1::WatchResponse> {
    let (sender, receiver) = mpsc::channel(16);
    tokio::spawn(async move {
        let ended = tokio::select! {
            ended = follow(&engine, id, skip, until, &sender) => ended,
            () = engine.stop.cancelled() => Err(Status::unavailable("the coordinator is stopping")),
            () = sender.closed() => Ok(()),
        };
        if let Err(status) = ended {
            let _ = sender.send(Err(status)).await;
        }
    });
    ReceiverStream::new(receiver).boxed()
}

async fn follow(
    engine: &Engine,
    id: ItemId,
    mut skip: usize,
    until: Until,
    sender: &Sender,
) -> Result<(), Status> {
    let send = async |update| {
        sender
            .send(Ok(v1::WatchResponse { update: Some(update) }))
            .await
            .map_err(|_| Status::cancelled("the caller left"))
    };
    let mut notices = engine.watchers.subscribe(id);
    let mut shown = None;
    loop {
        let (item, entries) =
            engine.store.watch(id, skip).await.map_err(unavailable)?.ok_or_else(|| no_such_item(id))?;
        let (view, has_entries) = (view::item(engine, &item).await?, !entries.is_empty());
        skip += entries.len();
        for entry in entries {
            send(Update::Entry(entry.into())).await?;
        }
        if has_entries || shown.as_ref() != Some(&view) {
            send(Update::Item(shown.insert(view).clone())).await?;
        }
        if has_reached(&item, until) {
            return Ok(());
        }
        let deadline = Instant::now() + LOOK_AGAIN;
        while let Ok(Ok(Tidings::Progress(text))) = timeout_at(deadline, notices.recv()).await {
            send(Update::Progress(text)).await?;
        }
    }
}

fn has_reached(item: &Item, until: Until) -> bool {
    matches!(item.phase, Phase::Waiting { .. } | Phase::Finished { .. })
        || match until {
            Until::Now => true,
            Until::Proposed => matches!(item.state(), State::Proposed | State::InReview),
            Until::Green => item.state() == State::InReview,
            Until::Done => false,
        }
}
