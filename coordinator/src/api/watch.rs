//! Follows one item for one caller, at that caller's pace.

use std::sync::Arc;

use futures::StreamExt;
use gantry_proto::v1::watch_response::Update;
use gantry_proto::v1::{self, Until};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Streamed, view};
use crate::api::Services;
use crate::flow::{Item, Phase, State};
use crate::ids::ItemId;

type Sender = mpsc::Sender<Result<v1::WatchResponse, Status>>;

pub fn stream(services: Arc<Services>, id: ItemId, skip: usize, until: Until) -> Streamed<v1::WatchResponse> {
    let (sender, receiver) = mpsc::channel(16);
    #[expect(clippy::disallowed_methods, reason = "it outlives the supervisor, to report the shutdown")]
    tokio::spawn(async move {
        let ended = tokio::select! {
            ended = follow(&services, id, skip, until, &sender) => ended,
            () = services.supervisor.stop.cancelled() => Err(Status::unavailable("the coordinator is stopping")),
            () = sender.closed() => Ok(()),
        };
        if let Err(status) = ended {
            let _ = sender.send(Err(status)).await;
        }
    });
    ReceiverStream::new(receiver).boxed()
}

async fn follow(
    services: &Services,
    id: ItemId,
    skip: usize,
    until: Until,
    sender: &Sender,
) -> Result<(), Status> {
    let send = async |update| {
        let response = v1::WatchResponse { update: Some(update) };
        sender.send(Ok(response)).await.map_err(|_| Status::cancelled("the caller left"))
    };
    let mut watch = services.items.watch(id, skip);
    let mut shown = None;
    loop {
        let (item, entries) = watch.read().await?;
        let (view, has_entries) = (view::item(services, &item).await?, !entries.is_empty());

        for entry in entries {
            send(Update::Entry(entry.into())).await?;
        }
        if has_entries || shown.as_ref() != Some(&view) {
            send(Update::Item(shown.insert(view).clone())).await?;
        }
        if has_reached(&item, until) {
            return Ok(());
        }
        while let Some(text) = watch.progress().await {
            send(Update::Progress(text)).await?;
        }
    }
}

fn has_reached(item: &Item, until: Until) -> bool {
    // A caller that sees an item end expects its train or its members to know of that too.
    let has_ended = matches!(item.phase, Phase::Finished { .. }) && !item.family.is_delivering();
    has_ended
        || matches!(item.phase, Phase::Waiting { .. })
        || match until {
            Until::Now => true,
            Until::Proposed => matches!(item.state(), State::Proposed | State::InReview),
            Until::Green => item.state() == State::InReview,
            Until::Done => false,
        }
}
