//! Carries connections to a loopback port over the attach stream.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind::WouldBlock, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
};

use crate::{
    Worker,
    frame::{Frame, Kind, MAX_CONNECTIONS, WINDOW},
    sys::Interest,
};

#[derive(Default)]
pub struct Ports {
    listener: Option<TcpListener>,
    connections: BTreeMap<u32, Connection>,
    opened: u32,
}

struct Connection {
    socket: TcpStream,
    /// The worker's `Data` and `Close` frames that the socket has yet to take.
    queue: VecDeque<Frame>,
    unacknowledged: usize,
    reading: bool,
    writing: bool,
}

impl Ports {
    pub fn listen(&mut self, port: u16) -> io::Result<()> {
        self.listener.insert(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?).set_nonblocking(true)
    }

    pub fn receive(&mut self, frame: Frame) {
        match self.connections.get_mut(&frame.number) {
            Some(connection) if frame.kind == Kind::Ack => connection.unacknowledged -= 1,
            Some(connection) => connection.queue.push_back(frame),
            None => {}
        }
    }

    fn accepting(&self) -> Option<&TcpListener> {
        self.listener.as_ref().filter(|_| self.connections.len() < MAX_CONNECTIONS)
    }

    pub fn interests(&self, interests: &mut Vec<Interest>) {
        interests.extend(self.accepting().map(Interest::read));
        for connection in self.connections.values() {
            interests.extend(connection.may_read().then(|| Interest::read(&connection.socket)));
            interests.extend(connection.queue.front().map(|_| Interest::write(&connection.socket)));
        }
    }

    pub fn advance(&mut self, buffer: &mut [u8], worker: &mut Worker) -> io::Result<()> {
        while let Some(Ok((socket, _))) = self.accepting().map(TcpListener::accept) {
            socket.set_nonblocking(true)?;
            let _ = socket.set_nodelay(true);
            self.opened = self.opened.wrapping_add(1);
            let queue = VecDeque::new();
            let connection = Connection { socket, queue, unacknowledged: 0, reading: true, writing: true };
            self.connections.insert(self.opened, connection);
            worker.send(Frame::bare(Kind::Open, self.opened))?;
        }
        for (number, connection) in &mut self.connections {
            connection.write(worker)?;
            connection.read(*number, buffer, worker)?;
        }
        self.connections.retain(|_, connection| connection.reading || connection.writing);
        Ok(())
    }
}

impl Connection {
    fn may_read(&self) -> bool {
        self.reading && self.unacknowledged < WINDOW
    }

    fn read(&mut self, number: u32, buffer: &mut [u8], worker: &mut Worker) -> io::Result<()> {
        if !self.may_read() {
            return Ok(());
        }
        match self.socket.read(buffer) {
            Err(error) if error.kind() == WouldBlock => Ok(()),
            Ok(0) | Err(_) => {
                self.reading = false;
                worker.send(Frame::bare(Kind::Close, number))
            }
            Ok(count) => {
                self.unacknowledged += 1;
                worker.send(Frame::new(Kind::Data, number, &buffer[..count]))
            }
        }
    }

    fn write(&mut self, worker: &mut Worker) -> io::Result<()> {
        while let Some(frame) = self.queue.front_mut() {
            if frame.kind == Kind::Close {
                self.writing = false;
                let _ = self.socket.shutdown(Shutdown::Write);
            } else {
                match self.socket.write(&frame.data) {
                    Err(error) if error.kind() == WouldBlock => break,
                    Ok(count) if count < frame.data.len() => {
                        frame.data.drain(..count);
                        continue;
                    }
                    // Data for a client that has gone is dropped; the reading side reports the loss.
                    _ => worker.send(Frame::bare(Kind::Ack, frame.number))?,
                }
            }
            self.queue.pop_front();
        }
        Ok(())
    }
}
