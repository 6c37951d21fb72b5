//! The worker's end of a container's forwarded port.

use std::{collections::HashMap, io, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

use super::{
    Sandbox,
    frame::{Frame, Kind, MAX_CONNECTIONS, PIECE, WINDOW, malformed},
};

/// Dropping it ends every connection.
pub struct Forward {
    serve: Box<dyn Fn(DuplexStream) -> BoxFuture<'static, ()> + Send + Sync>,
    orders: mpsc::UnboundedSender<Frame>,
    connections: HashMap<u32, Connection>,
    tasks: JoinSet<u32>,
}

struct Connection {
    /// `None` once the client has no more to send.
    inbound: Option<mpsc::Sender<Vec<u8>>>,
    window: Arc<Semaphore>,
}

impl Forward {
    pub fn new<S, F>(sandbox: &mut Sandbox, port: u16, serve: S) -> Self
    where
        S: Fn(DuplexStream) -> F + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        sandbox.send(Frame::bare(Kind::Listen, port.into()));
        let (serve, orders) = (Box::new(move |io| serve(io).boxed()), sandbox.orders.clone());
        Self { serve, orders, connections: HashMap::new(), tasks: JoinSet::new() }
    }

    /// Takes a frame of a connection. It never waits, so one slow connection holds up nothing else.
    pub fn receive(&mut self, frame: Frame) -> io::Result<()> {
        while let Some(ended) = self.tasks.try_join_next() {
            self.connections.remove(&ended?);
        }
        match (frame.kind, self.connections.get_mut(&frame.number)) {
            // The shim may forget a connection a moment before its task ends.
            (Kind::Open, None) if self.tasks.len() < 4 * MAX_CONNECTIONS => self.open(frame.number),
            (Kind::Data, Some(Connection { inbound: Some(inbound), .. })) => {
                inbound.try_send(frame.data).map_err(|_| malformed())?;
            }
            (Kind::Close, Some(connection)) => connection.inbound = None,
            (Kind::Ack, Some(Connection { window, .. })) if window.available_permits() < WINDOW => {
                window.add_permits(1);
            }
            (Kind::Ack, None) => {}
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn open(&mut self, number: u32) {
        let ((inbound, mut pieces), window) =
            (mpsc::channel::<Vec<u8>>(WINDOW), Arc::new(Semaphore::new(WINDOW)));
        self.connections.insert(number, Connection { inbound: Some(inbound), window: window.clone() });
        let (ours, theirs) = tokio::io::duplex(2 * PIECE);
        let (served, orders) = ((self.serve)(theirs), self.orders.clone());
        self.tasks.spawn(async move {
            let (mut from_server, mut to_server) = tokio::io::split(ours);
            let send = |kind, data: &[u8]| drop(orders.send(Frame::new(kind, number, data)));
            let requests = async {
                while let Some(piece) = pieces.recv().await {
                    let _ = to_server.write_all(&piece).await;
                    send(Kind::Ack, &[]);
                }
                let _ = to_server.shutdown().await;
            };
            let answers = async {
                let mut buffer = Vec::with_capacity(PIECE);
                while let (Ok(permit), Ok(1..)) =
                    (window.acquire().await, from_server.read_buf(&mut buffer).await)
                {
                    permit.forget();
                    send(Kind::Data, &buffer);
                    buffer.clear();
                }
                send(Kind::Close, &[]);
            };
            tokio::join!(served, requests, answers);
            number
        });
    }
}
