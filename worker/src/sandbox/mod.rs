//! One container, used once, and the worker's end of the stream to its shim.

mod container;
mod factory;
mod forward;
#[path = "../../shim/frame.rs"]
pub mod frame;
mod walls;

use std::time::Duration;

use anyhow::Context;
use bollard::query_parameters::EventsOptions;
pub use factory::SandboxFactory;
pub use forward::Forward;
use frame::{Frame, Kind, MAIN, PIECE, Step};
use futures::StreamExt;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
pub use walls::ContainerKind;
use walls::ContainerSpec;

use crate::{
    checkout::Owner,
    docker::{self, Engine},
    fault::Failure,
};

/// A shim that owes an answer for this long has failed.
pub const MAX_SILENCE: Duration = Duration::from_secs(30);
/// How long the shim may take over a whole toolchain's caches.
const MAX_OWN: Duration = Duration::from_secs(600);
/// How much may be on its way into the container.
const MAX_UNCONFIRMED_BYTES: usize = 4 << 20;
const MAX_UNREAD_FRAMES: usize = 16;
/// How long Docker gets to report that a container was killed for its memory.
const MAX_OOM_EVENT_DELAY: Duration = Duration::from_secs(5);

/// Dropping it ends the container and every process in it.
pub struct Sandbox {
    pub id: String,
    engine: Engine,
    /// A timestamp for Docker's event filters.
    created: String,
    orders: mpsc::UnboundedSender<Frame>,
    events: mpsc::Receiver<Frame>,
    /// The container's task, and the guard whose drop makes it remove the container.
    lifecycle: Option<(JoinHandle<anyhow::Result<()>>, DropGuard)>,
    unconfirmed_bytes: usize,
    unanswered_pings: usize,
    /// Whether the shim is the only process.
    idle: bool,
}

impl Sandbox {
    /// Returns once the shim answers.
    pub async fn start(engine: &Engine, spec: ContainerSpec) -> Result<Self, Failure> {
        let (order_sender, orders) = mpsc::unbounded_channel();
        let (events, event_receiver) = mpsc::channel(MAX_UNREAD_FRAMES);
        let (started, id) = tokio::sync::oneshot::channel();
        let (hang_up, created) = (CancellationToken::new(), docker::timestamp());
        let guard = hang_up.clone().drop_guard();
        let channels = container::Channels { started, orders, events, hang_up };
        let task = engine.background.spawn(container::run(engine.clone(), spec, channels));
        let mut sandbox = Self {
            id: id.await??,
            engine: engine.clone(),
            created,
            orders: order_sender,
            events: event_receiver,
            lifecycle: Some((task, guard)),
            unconfirmed_bytes: 0,
            unanswered_pings: 1,
            idle: true,
        };
        sandbox.await_pongs().await?;
        Ok(sandbox)
    }

    pub fn is_alive(&self) -> bool {
        !self.events.is_closed()
    }

    pub fn is_idle(&self) -> bool {
        self.idle
    }

    /// Succeeds once the container is gone, and with it every process.
    pub async fn remove(&mut self) -> anyhow::Result<()> {
        if let Some((task, guard)) = self.lifecycle.take() {
            drop(guard);
            self.idle = task.await?.is_ok();
        }
        self.idle.then_some(()).context("Docker could not remove the job's container")
    }

    /// If the order fails, `next` returns the error.
    pub fn send(&mut self, frame: Frame) {
        self.unanswered_pings += usize::from(frame.kind == Kind::Ping);
        let _ = self.orders.send(frame);
    }

    /// The shim's next frame, which is hostile data. `None` when the container has ended. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Frame>, Failure> {
        let Some(frame) = self.events.recv().await else { return Ok(None) };
        match frame.kind {
            Kind::Failed => {
                return Err(Failure::worker(format!("in the container: {}", frame.data.escape_ascii())));
            }
            Kind::Pong => self.unanswered_pings = self.unanswered_pings.saturating_sub(1),
            Kind::Exited | Kind::Unstarted => self.idle |= frame.number == MAIN,
            _ => {}
        }
        Ok(Some(frame))
    }

    /// The next frame, when the shim owes one.
    async fn answer(&mut self, within: Duration) -> Result<Frame, Failure> {
        timeout(within, self.next()).await.map_err(|_| silent())??.ok_or_else(ended)
    }

    async fn await_pongs(&mut self) -> Result<(), Failure> {
        while self.unanswered_pings > 0 {
            self.answer(MAX_SILENCE).await?;
        }
        Ok(())
    }

    pub fn run(&mut self, number: u32, step: &Step) -> Result<(), Failure> {
        let frame = step.to_frame(number).filter(|_| !step.argv.is_empty());
        self.send(frame.context("the command is empty, over 1 MiB long or has a zero byte")?);
        self.idle = false;
        Ok(())
    }

    /// Sends a frame that makes or fills a file, and waits when too much is on its way.
    pub async fn put(&mut self, frame: Frame) -> Result<(), Failure> {
        self.unconfirmed_bytes += frame.data.len();
        self.send(frame);
        if self.unconfirmed_bytes > MAX_UNCONFIRMED_BYTES {
            self.unconfirmed_bytes = 0;
            self.send(Frame::bare(Kind::Ping, 0));
            self.await_pongs().await?;
        }
        Ok(())
    }

    pub async fn put_file(&mut self, path: &str, mode: u32, content: &[u8]) -> Result<(), Failure> {
        self.put(Frame::new(Kind::File, mode, path)).await?;
        for piece in content.chunks(PIECE) {
            self.put(Frame::new(Kind::Content, 0, piece)).await?;
        }
        Ok(())
    }

    /// Passes on the `File` and `Content` frames of a file or a folder, and tells whether all of it fitted.
    pub async fn get(
        &mut self,
        path: &str,
        limit: u32,
        mut take: impl FnMut(Frame) -> std::io::Result<()>,
    ) -> Result<bool, Failure> {
        self.send(Frame::new(Kind::Get, limit, path));
        let mut received = 0;
        loop {
            let frame = self.answer(MAX_SILENCE).await?;
            received += frame.data.len() as u64;
            match frame.kind {
                Kind::Done => return Ok(frame.number == 0),
                Kind::File | Kind::Content if received > limit.into() => {
                    return Err(frame::malformed().into());
                }
                Kind::File | Kind::Content => take(frame)?,
                _ => received -= frame.data.len() as u64,
            }
        }
    }

    /// The first call notes a folder's state, and a later one says whether anything in it was touched.
    pub async fn seal(&mut self, folder: &str) -> Result<bool, Failure> {
        self.send(Frame::new(Kind::Seal, 0, folder));
        loop {
            if let Frame { kind: Kind::Done, number, .. } = self.answer(MAX_SILENCE).await? {
                return Ok(number != 0);
            }
        }
    }

    /// Gives what has been made or changed in these folders to the job's user.
    pub async fn own(&mut self, owner: Owner, folders: &[&str]) -> Result<(), Failure> {
        let (uid, gid) = (owner.uid.to_string(), owner.gid.to_string());
        self.send(Frame::with_fields(Kind::Own, 0, &[&[&*uid, &*gid], folders].concat()));
        while self.answer(MAX_OWN).await?.kind != Kind::Done {}
        Ok(())
    }

    /// Asks Docker, since the shim cannot report its own death.
    pub async fn was_killed_for_memory(&self) -> bool {
        let filters = docker::filters(&[("container", &self.id), ("event", "oom")]);
        let options = EventsOptions { since: Some(self.created.clone()), until: None, filters };
        let mut events = self.engine.docker.events(Some(options));
        matches!(timeout(MAX_OOM_EVENT_DELAY, events.next()).await, Ok(Some(Ok(_))))
    }
}

pub fn silent() -> Failure {
    Failure::worker("the container stopped answering")
}

pub fn ended() -> Failure {
    Failure::worker("the container ended before its work did")
}
