//! What the worker and the shim say over a container's attach stream. Both compile this file.
#![allow(dead_code, reason = "each end uses its own half")]

use std::io;

const HEADER: usize = 9;
/// The most data in one frame.
pub const MAX_DATA: usize = 1 << 20;
/// The most data in a frame that is a piece of a stream.
pub const PIECE: usize = 32 << 10;
/// How many `Data` frames of one connection may await their `Ack`.
pub const WINDOW: usize = 8;
/// The most forwarded connections at a time. Further ones wait in the listener's queue.
pub const MAX_CONNECTIONS: usize = 256;

/// The step whose end is the end of every process in the container.
pub const MAIN: u32 = 0;
/// A step that runs next to the main one.
pub const BESIDE: u32 = 1;

/// Bits that tell which of its limits the container has hit.
pub const OUT_OF_MEMORY: u8 = 1;
pub const OUT_OF_PROCESSES: u8 = 2;

/// Saved conversations hold `File` and `Content` frames, so add new kinds at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Starts the file at the path in the data, with the number as its mode.
    File,
    /// The next piece of that file.
    Content,
    /// Makes a folder, with the number as its mode.
    Folder,
    /// Makes a link. Fields: path, target.
    Link,
    /// Asks for a file or a folder's files, with the number as the most bytes to send.
    Get,
    /// Gives what was made or changed since the start to a user. Fields: uid, gid, paths.
    Own,
    /// Ends the answer to `Get`, `Own` or `Seal`. The number is 1 if `Get` met its limit.
    Done,
    /// An order could not be carried out, and why.
    Failed,
    Ping,
    /// The shim's first frame, and its answer to `Ping`. The number has the limits that were hit.
    Pong,
    /// Starts the [`Step`] in the data under the number `MAIN` or `BESIDE`.
    Run,
    /// Sends the number as a signal to every other process.
    Signal,
    Stdout,
    Stderr,
    /// The step has ended. Data: exit code, limits that were hit.
    Exited,
    /// The step's program could not be started, and why.
    Unstarted,
    /// Forwards the loopback port in the number.
    Listen,
    /// A new connection. Its frames carry the same number.
    Open,
    Data,
    Ack,
    /// The sender has no more data for this connection.
    Close,
    /// Notes the state of a folder. Asked again, `Done` has the number 1 if anything in it was touched.
    Seal,
}

#[rustfmt::skip]
const KINDS: [Kind; 22] = {
    use Kind::*;
    [
        File, Content, Folder, Link, Get, Own, Done, Failed, Ping, Pong, Run, Signal, Stdout, Stderr, Exited,
        Unstarted, Listen, Open, Data, Ack, Close, Seal,
    ]
};

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: Kind,
    pub number: u32,
    pub data: Vec<u8>,
}

impl Frame {
    pub fn new(kind: Kind, number: u32, data: impl Into<Vec<u8>>) -> Self {
        Self { kind, number, data: data.into() }
    }

    pub fn bare(kind: Kind, number: u32) -> Self {
        Self::new(kind, number, [])
    }

    pub fn with_fields<T: AsRef<[u8]>>(kind: Kind, number: u32, fields: &[T]) -> Self {
        Self::new(kind, number, fields.iter().map(T::as_ref).collect::<Vec<_>>().join(&0))
    }

    pub fn fields(&self) -> Vec<&[u8]> {
        self.data.split(|byte| *byte == 0).collect()
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.push(self.kind as u8);
        out.extend(self.number.to_be_bytes());
        out.extend((self.data.len() as u32).to_be_bytes());
        out.extend(&self.data);
    }
}

/// Cuts a stream into frames, and refuses a bad header before any of its data is kept.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    taken: usize,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.extend(bytes);
    }

    pub fn pop(&mut self) -> io::Result<Option<Frame>> {
        let Some((header, rest)) = self.buffer[self.taken..].split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        let word = |at: usize| u32::from_be_bytes(std::array::from_fn(|i| header[at + i]));
        let size = word(5) as usize;
        let kind = KINDS.get(usize::from(header[0])).filter(|_| size <= MAX_DATA).ok_or_else(malformed)?;
        let frame = rest.get(..size).map(|data| Frame::new(*kind, word(1), data));
        self.taken += frame.as_ref().map_or(0, |_| HEADER + size);
        Ok(frame)
    }
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "malformed frame")
}

/// One program to run. No text in it may hold a zero byte.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Step {
    pub argv: Vec<String>,
    /// Added to the image's variables.
    pub env: Vec<(String, String)>,
    pub folder: String,
    /// A file to read as standard input, which is removed once open. Empty for none.
    pub stdin: String,
    /// Whether standard error has a stream of its own. Otherwise both keep their order in `Stdout`.
    pub split_output: bool,
}

impl Step {
    /// `None` if the step cannot be put in a frame.
    pub fn to_frame(&self, number: u32) -> Option<Frame> {
        let (split, count) = (self.split_output.to_string(), self.argv.len().to_string());
        let env = self.env.iter().flat_map(|(name, value)| [name, value]);
        let fields: Vec<_> =
            [&self.folder, &self.stdin, &split, &count].into_iter().chain(&self.argv).chain(env).collect();
        let frame = Frame::with_fields(Kind::Run, number, &fields);
        (frame.data.len() <= MAX_DATA && frame.fields().len() == fields.len()).then_some(frame)
    }

    pub fn from_frame(frame: &Frame) -> Option<Self> {
        let mut fields = frame.fields().into_iter().map(|field| String::from_utf8_lossy(field).into_owned());
        let (folder, stdin, split_output) = (fields.next()?, fields.next()?, fields.next()?.parse().ok()?);
        let count = fields.next()?.parse().ok()?;
        let argv = fields.by_ref().take(count).collect();
        let env = std::iter::from_fn(|| fields.next().zip(fields.next())).collect();
        Some(Self { argv, env, folder, stdin, split_output })
    }
}
