//! The life of one container, from creation to removal. It runs as a task of its own, so that
//! no cancelled job can leave a container behind.

use std::time::Duration;

use anyhow::Context;
use bollard::{
    container::{AttachContainerResults, LogOutput},
    query_parameters::AttachContainerOptions,
};
use futures::StreamExt;
use tokio::{
    io::AsyncWriteExt,
    select,
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{
    ContainerSpec,
    frame::{Decoder, Frame, Kind},
};
use crate::docker::{self, Engine, EtcFile};

/// How long a shim gets to exit once its stream is closed. Set-up's must first change the checkout's owner.
const MAX_EXIT: Duration = Duration::from_secs(2);
const MAX_SETUP_EXIT: Duration = Duration::from_secs(60);
const MAX_AUTO_REMOVAL: Duration = Duration::from_secs(10);
const MAX_FORCED_REMOVAL: Duration = Duration::from_secs(60);
const MAX_FRAMES_PER_WRITE: usize = 32;

pub struct Channels {
    pub started: oneshot::Sender<anyhow::Result<String>>,
    pub orders: mpsc::UnboundedReceiver<Frame>,
    pub events: mpsc::Sender<Frame>,
    pub hang_up: CancellationToken,
}

/// Fails if the container may still be there.
pub async fn run(engine: Engine, mut spec: ContainerSpec, channels: Channels) -> anyhow::Result<()> {
    let Channels { started, orders, events, hang_up } = channels;
    let tell = |result| drop(started.send(result));
    let grace = if spec.config.cmd.is_some() { MAX_SETUP_EXIT } else { MAX_EXIT };
    spec.config.labels = engine.labels();
    let id = match engine.docker.create_container(None, spec.config).await {
        Ok(created) => created.id,
        Err(error) => {
            tell(Err(error).context("cannot create a container"));
            return Ok(());
        }
    };
    let start = async {
        let attached = hang_up.run_until_cancelled(attach(&engine, &id, &spec.etc_files)).await;
        let stream = attached.context("the job has ended")?.context("cannot attach to a container")?;
        engine.docker.start_container(&id, None).await.context("cannot start a container").map(|_| stream)
    };
    match start.await {
        Ok(stream) => {
            tell(Ok(id.clone()));
            if relay_frames(stream, orders, events, hang_up, grace).await
                && let Ok(Ok(())) = timeout(MAX_AUTO_REMOVAL, engine.wait_until_removed(&id)).await
            {
                return Ok(());
            }
        }
        Err(error) => tell(Err(error)),
    }
    let removal = async { anyhow::Ok(timeout(MAX_FORCED_REMOVAL, engine.remove_container(&id)).await??) };
    removal.await.inspect_err(|error| tracing::warn!(container = id, %error, "cannot remove a container"))
}

async fn attach(engine: &Engine, id: &str, etc: &[EtcFile]) -> anyhow::Result<AttachContainerResults> {
    if !etc.is_empty() {
        docker::upload_to_etc(engine, id, etc).await?;
    }
    let options = AttachContainerOptions {
        stream: true,
        stdin: true,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    Ok(engine.docker.attach_container(id, Some(options)).await?)
}

/// Carries frames both ways until either end hangs up, and tells whether the shim then exited. The socket is
/// closed on return: while it is open and unread, the engine cannot remove the container.
async fn relay_frames(
    AttachContainerResults { mut output, mut input }: AttachContainerResults,
    mut orders: mpsc::UnboundedReceiver<Frame>,
    events: mpsc::Sender<Frame>,
    hang_up: CancellationToken,
    grace: Duration,
) -> bool {
    let write = async {
        let mut frames = Vec::new();
        while orders.recv_many(&mut frames, MAX_FRAMES_PER_WRITE).await > 0 {
            let mut bytes = Vec::new();
            frames.drain(..).for_each(|frame| frame.encode(&mut bytes));
            if input.write_all(&bytes).await.and(input.flush().await).is_err() {
                break;
            }
        }
        std::future::pending().await
    };
    let read = async {
        let mut decoder = Decoder::default();
        let warn = |error: &_| tracing::warn!(%error, "cannot read a container's stream");
        while let Some(Ok(piece)) = output.next().await {
            match piece {
                LogOutput::StdErr { message } => events.send(Frame::new(Kind::Failed, 0, message)).await?,
                piece => decoder.push(piece.as_ref()),
            }
            while let Some(frame) = decoder.pop().inspect_err(warn)? {
                events.send(frame).await?;
            }
        }
        anyhow::Ok(())
    };
    select! {
        () = write => {}
        _ = read => {}
        () = hang_up.cancelled() => {}
    }
    drop(events);
    let exit = async {
        let _ = input.shutdown().await;
        while let Some(Ok(_)) = output.next().await {}
    };
    timeout(grace, exit).await.is_ok()
}
