//! One container, used once, and the worker's end of the talk with its shim.

mod container;
mod forward;
#[path = "../../shim/frame.rs"]
pub mod frame;
mod walls;

use std::time::Duration;

use bollard::query_parameters::EventsOptions;
pub use forward::Forward;
use frame::{Frame, Kind, MAIN, PIECE, Step};
use futures::StreamExt;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
pub use walls::{Blueprint, Role};

use crate::{
    checkout::Owner,
    docker::{self, Engine},
    fault::Failure,
};

/// A shim that owes an answer for this long has failed.
pub const SILENCE: Duration = Duration::from_secs(30);
/// How long the shim may take over a whole toolchain's caches.
const MAX_OWN: Duration = Duration::from_secs(600);
/// How much may be on its way into the container.
const MAX_UNCONFIRMED_BYTES: usize = 4 << 20;

/// Dropping it ends the container and every process in it.
pub struct Sandbox {
    pub id: String,
    engine: Engine,
    started: String,
    orders: mpsc::UnboundedSender<Frame>,
    events: mpsc::Receiver<Frame>,
    /// Tells whether the container is gone for certain.
    life: JoinHandle<bool>,
    hang_up: DropGuard,
    unconfirmed_bytes: usize,
    unanswered_pings: usize,
    /// Whether the shim is the only process.
    quiet: bool,
}

impl Sandbox {
    /// Returns once the shim answers.
    pub async fn start(engine: &Engine, blueprint: Blueprint) -> Result<Self, Failure> {
        let ((orders, orders_out), (events_in, events)) = (mpsc::unbounded_channel(), mpsc::channel(16));
        let (tell_id, id) = tokio::sync::oneshot::channel();
        let (token, started) = (CancellationToken::new(), docker::timestamp());
        let ends = container::Ends {
            started: tell_id,
            orders: orders_out,
            events: events_in,
            hang_up: token.clone(),
        };
        let (life, hang_up) =
            (engine.chores.spawn(container::live(engine.clone(), blueprint, ends)), token.drop_guard());
        let (id, engine) = (id.await??, engine.clone());
        let mut sandbox = Self {
            id,
            engine,
            started,
            orders,
            events,
            life,
            hang_up,
            unconfirmed_bytes: 0,
            unanswered_pings: 1,
            quiet: true,
        };
        sandbox.await_pongs().await?;
        Ok(sandbox)
    }

    pub fn is_alive(&self) -> bool {
        !self.events.is_closed()
    }

    pub fn is_quiet(&self) -> bool {
        self.quiet
    }

    /// Ends the container, and tells whether it is gone for certain.
    pub async fn end(self) -> bool {
        drop(self.hang_up);
        self.life.await.unwrap_or(false)
    }

    /// Ends the container, and returns once no process of it can be left.
    pub async fn silence(&mut self) -> Result<(), Failure> {
        if !self.quiet {
            std::mem::replace(&mut self.hang_up, CancellationToken::new().drop_guard()).disarm().cancel();
            let ended = std::mem::replace(&mut self.life, tokio::spawn(async { false }));
            self.quiet = ended.await?;
        }
        if self.quiet { Ok(()) } else { Err(Failure::worker("Docker could not remove the job's container")) }
    }

    /// A failure shows in the next frame that is read.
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
            Kind::Exited | Kind::Unstarted => self.quiet |= frame.number == MAIN,
            _ => {}
        }
        Ok(Some(frame))
    }

    /// The next frame, when one is due.
    async fn answer(&mut self) -> Result<Frame, Failure> {
        timeout(SILENCE, self.next()).await.map_err(|_| silent())??.ok_or_else(ended)
    }

    async fn await_pongs(&mut self) -> Result<(), Failure> {
        while self.unanswered_pings > 0 {
            self.answer().await?;
        }
        Ok(())
    }

    pub fn run(&mut self, number: u32, step: &Step) -> Result<(), Failure> {
        let frame = step.to_frame(number).filter(|_| !step.argv.is_empty());
        self.send(
            frame
                .ok_or_else(|| Failure::worker("the command is empty, over 1 MiB long or has a zero byte"))?,
        );
        self.quiet = false;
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

    pub async fn put_file(
        &mut self,
        path: impl Into<Vec<u8>>,
        mode: u32,
        content: &[u8],
    ) -> Result<(), Failure> {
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
            let frame = self.answer().await?;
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
            if let Frame { kind: Kind::Done, number, .. } = self.answer().await? {
                return Ok(number != 0);
            }
        }
    }

    /// Gives what has been made or changed in these folders to the job's user.
    pub async fn own(&mut self, owner: Owner, folders: &[&str]) -> Result<(), Failure> {
        let (uid, gid) = (owner.uid.to_string(), owner.gid.to_string());
        self.send(Frame::with_fields(Kind::Own, 0, &[&[&*uid, &*gid], folders].concat()));
        while timeout(MAX_OWN, self.next()).await.map_err(|_| silent())??.ok_or_else(ended)?.kind
            != Kind::Done
        {}
        Ok(())
    }

    /// Why the container ended, as far as it matters: the shim cannot report its own death.
    pub async fn was_killed_for_memory(&self) -> bool {
        let filters = docker::filters(&[("container", &self.id), ("event", "oom")]);
        let options = EventsOptions { since: Some(self.started.clone()), until: None, filters };
        let mut events = self.engine.docker.events(Some(options));
        matches!(timeout(Duration::from_secs(5), events.next()).await, Ok(Some(Ok(_))))
    }
}

pub fn silent() -> Failure {
    Failure::worker("the container stopped answering")
}

pub fn ended() -> Failure {
    Failure::worker("the container ended before its work did")
}
