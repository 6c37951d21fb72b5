//! What a job prints: redacted, capped, and kept out of memory when it is large.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use bstr::ByteSlice;
use gantry_proto::CHUNK_BYTES;

use crate::{Size, redact::Redactor, sandbox::frame::Kind};

const MAX_OUTPUT: usize = 1 << 20;
const MAX_TRANSCRIPT: u64 = 64 << 20;
/// Room within each limit for its marker.
const MARKER: usize = 64;
const MAX_LINE_CHARS: usize = 300;
const MAX_ENDING_LINES: usize = 20;

/// Bytes that wait to be reported. All but the last piece are in a nameless file.
pub struct Spool {
    folder: PathBuf,
    file: Option<File>,
    filed: u64,
    last: Vec<u8>,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, file: None, filed: 0, last: Vec::new() }
    }

    fn len(&self) -> u64 {
        self.filed + self.last.len() as u64
    }

    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.last.extend_from_slice(bytes);
        while self.last.len() >= CHUNK_BYTES {
            let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.folder), Ok)?;
            self.file.insert(file).write_all(&self.last[..CHUNK_BYTES])?;
            self.last.drain(..CHUNK_BYTES);
            self.filed += CHUNK_BYTES as u64;
        }
        Ok(())
    }

    pub fn pieces(&self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let filed = self.file.iter().flat_map(|file| {
            (0..self.filed).step_by(CHUNK_BYTES).map(move |offset| {
                let mut piece = vec![0; CHUNK_BYTES];
                file.read_exact_at(&mut piece, offset).map(|()| piece)
            })
        });
        filed.chain((!self.last.is_empty()).then(|| Ok(self.last.clone())))
    }
}

/// The start and the end of a stream.
#[derive(Default)]
pub struct Capped {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: u64,
}

impl Capped {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(MAX_OUTPUT / 2 - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        if self.dropped > 0 || self.tail.len() > MAX_OUTPUT / 2 {
            let excess = self.tail.len() - (MAX_OUTPUT / 2 - MARKER);
            self.tail.drain(..excess);
            self.dropped += excess as u64;
        }
    }

    pub fn is_cut(&self) -> bool {
        self.dropped > 0
    }

    pub fn bytes(&self) -> Vec<u8> {
        let marker = self.is_cut().then(|| format!("\n[{} of output left out]\n", Size(self.dropped)));
        let (older, newer) = self.tail.as_slices();
        [&self.head, marker.unwrap_or_default().as_bytes(), older, newer].concat()
    }

    /// The last lines, to explain a failure.
    pub fn ending(&self) -> String {
        let bytes = self.bytes();
        let lines: Vec<_> = bytes.lines().rev().filter_map(printable).take(MAX_ENDING_LINES).collect();
        lines.iter().rev().flat_map(|line| ["\n", line]).collect()
    }
}

/// A line that is short and safe to show on a terminal. `None` if it is blank.
pub fn printable(line: &[u8]) -> Option<String> {
    let chars = line.trim_ascii().chars().take(MAX_LINE_CHARS);
    let text: String = chars.map(|c| if c.is_control() { ' ' } else { c }).collect();
    (!text.trim().is_empty()).then_some(text)
}

/// Joins the pieces in which programs write a line, such as a test runner's dots.
#[derive(Default)]
pub struct WholeLines {
    begun: Vec<u8>,
}

impl WholeLines {
    /// The last line that this piece ends, if any.
    pub fn latest(&mut self, piece: &[u8]) -> Option<String> {
        let (ended, begun) = piece.split_at(piece.rfind_byteset("\r\n").map_or(0, |at| at + 1));
        let mut latest = None;
        if !ended.is_empty() {
            let lines = [&std::mem::take(&mut self.begun), ended].concat();
            latest = lines.rsplit(|byte| matches!(byte, b'\r' | b'\n')).find_map(printable);
        }
        self.begun.extend(begun.iter().take(MAX_LINE_CHARS * char::MAX_LEN_UTF8 - self.begun.len()));
        latest
    }
}

pub struct Output {
    /// One for each stream, so that a secret is found even if the other stream cuts in.
    redactors: [Redactor; 2],
    pub capped: Capped,
    pub transcript: Spool,
    transcript_full: bool,
}

impl Output {
    pub fn new(redactor: &Redactor, transcript: Spool) -> Self {
        let redactors = [redactor.clone(), redactor.clone()];
        Self { redactors, capped: Capped::default(), transcript, transcript_full: false }
    }

    /// Takes a piece of `Stdout` or `Stderr`, and returns what may be shown of it.
    pub fn push(&mut self, stream: Kind, piece: &[u8]) -> io::Result<Vec<u8>> {
        let safe = self.redactors[usize::from(stream == Kind::Stderr)].push(piece);
        self.keep(&safe).map(|()| safe)
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.redactors.each_mut().map(Redactor::finish).iter().try_for_each(|rest| self.keep(rest))
    }

    /// Adds a line of the worker's own.
    pub fn note(&mut self, text: &str) -> io::Result<()> {
        self.keep(format!("\n[{text}]\n").as_bytes())
    }

    fn keep(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.capped.push(bytes);
        if self.transcript_full {
            return Ok(());
        }
        self.transcript_full = self.transcript.len() + (bytes.len() + MARKER) as u64 > MAX_TRANSCRIPT;
        let marker = b"\n[the rest of the transcript is left out]\n";
        self.transcript.push(if self.transcript_full { marker } else { bytes })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn followers_see_whole_lines() {
        let mut lines = super::WholeLines::default();
        let pieces = ["tests ", ".", ".\nnext", " 50%\r", "one\ntwo\n\n"];
        let shown: Vec<_> = pieces.iter().filter_map(|piece| lines.latest(piece.as_bytes())).collect();
        assert_eq!(shown, ["tests ..", "next 50%", "two"]);
    }
}
