//! The life of one container, from creation to removal. It runs as a task of its own, so that
//! no cancelled job can leave a container behind.

use std::{pin::pin, time::Duration};

use bollard::{
    body_full,
    container::{AttachContainerResults, LogOutput},
    query_parameters::{AttachContainerOptions, UploadToContainerOptions},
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
    Blueprint,
    frame::{Decoder, Frame, Kind},
};
use crate::docker::{self, Engine};

pub struct Ends {
    pub started: oneshot::Sender<anyhow::Result<String>>,
    pub orders: mpsc::UnboundedReceiver<Frame>,
    pub events: mpsc::Sender<Frame>,
    pub hang_up: CancellationToken,
}

/// Tells whether the container is gone for certain.
pub async fn live(engine: Engine, mut blueprint: Blueprint, ends: Ends) -> bool {
    let Ends { started, orders, events, hang_up } = ends;
    // A shim with a last order needs time for it.
    let grace = Duration::from_secs(if blueprint.config.cmd.is_some() { 60 } else { 2 });
    blueprint.config.labels = engine.labels();
    let id = match engine.docker.create_container(None, blueprint.config).await {
        Ok(created) => created.id,
        Err(error) => {
            let _ = started.send(Err(anyhow::Error::from(error).context("cannot create a container")));
            return true;
        }
    };
    let mut exited = false;
    match hang_up.run_until_cancelled(attach(&engine, &id, &blueprint.etc)).await {
        Some(Ok(stream)) => match engine.docker.start_container(&id, None).await {
            Ok(_) => {
                let _ = started.send(Ok(id.clone()));
                exited = converse(stream, orders, events, hang_up, grace).await;
            }
            Err(error) => {
                drop(started.send(Err(anyhow::Error::from(error).context("cannot start a container"))))
            }
        },
        Some(Err(error)) => drop(started.send(Err(error.context("cannot attach to a container")))),
        None => {}
    }
    if exited && matches!(timeout(Duration::from_secs(10), engine.wait_until_removed(&id)).await, Ok(Ok(())))
    {
        return true;
    }
    match timeout(Duration::from_secs(60), engine.remove_container(&id)).await {
        Ok(Ok(())) => true,
        failure => {
            tracing::warn!(container = id, ?failure, "cannot remove a container");
            false
        }
    }
}

async fn attach(
    engine: &Engine,
    id: &str,
    etc: &[(&str, Vec<u8>)],
) -> anyhow::Result<AttachContainerResults> {
    if !etc.is_empty() {
        let options = UploadToContainerOptions { path: "/etc".into(), ..Default::default() };
        engine.docker.upload_to_container(id, Some(options), body_full(docker::archive(etc)?.into())).await?;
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
async fn converse(
    AttachContainerResults { mut output, mut input }: AttachContainerResults,
    mut orders: mpsc::UnboundedReceiver<Frame>,
    events: mpsc::Sender<Frame>,
    hang_up: CancellationToken,
    grace: Duration,
) -> bool {
    let write = async {
        let mut frames = Vec::new();
        while orders.recv_many(&mut frames, 32).await > 0 {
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
        while let Some(Ok(piece)) = output.next().await {
            match piece {
                LogOutput::StdErr { message } => events.send(Frame::new(Kind::Failed, 0, message)).await?,
                piece => decoder.push(piece.as_ref()),
            }
            while let Some(frame) = decoder.pop()? {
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
    let exit = pin!(async {
        let _ = input.shutdown().await;
        while let Some(Ok(_)) = output.next().await {}
    });
    timeout(grace, exit).await.is_ok()
}
