//! One entry of a pack: its header, its compressed data and, for a delta, how to apply it.

use std::io::{self, BufRead, Read, Write};

use flate2::{Decompress, FlushDecompress, Status};

use super::object::{Id, Kind, corrupt};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Base {
    At(u64),
    Named(Id),
}

#[derive(Clone, Copy)]
pub enum Form {
    Whole(Kind),
    Delta(Base),
}

pub struct Header {
    pub form: Form,
    /// Of the object or the delta, once inflated.
    pub size: u64,
}

impl Header {
    /// Reads the header of the entry that starts at `offset`.
    pub fn read(input: &mut impl Read, offset: u64) -> io::Result<Self> {
        let first = byte(input)?;
        let size = u64::from(first & 15) | if first & 0x80 == 0 { 0 } else { number(input)? << 4 };
        let form = match first >> 4 & 7 {
            1 => Form::Whole(Kind::Commit),
            2 => Form::Whole(Kind::Tree),
            3 => Form::Whole(Kind::Blob),
            4 => Form::Whole(Kind::Tag),
            6 => {
                let mut last = byte(input)?;
                let mut back = u64::from(last & 0x7f);
                while last & 0x80 != 0 && back < offset {
                    last = byte(input)?;
                    back = (back + 1) << 7 | u64::from(last & 0x7f);
                }
                let base = offset.checked_sub(back).filter(|base| *base < offset);
                Form::Delta(Base::At(base.ok_or_else(|| corrupt("a delta has no base"))?))
            }
            7 => {
                let mut id = [0; 20];
                input.read_exact(&mut id)?;
                Form::Delta(Base::Named(Id(id)))
            }
            _ => return Err(corrupt("an entry of no known kind")),
        };
        Ok(Self { form, size })
    }
}

/// The header of a whole object of this kind, or of a delta against the object with this id.
pub fn encode_header(form: Result<Kind, Id>, size: u64) -> Vec<u8> {
    let mut bytes = vec![form.map_or(7, |kind| kind as u8) << 4 | (size & 15) as u8];
    let mut rest = size >> 4;
    while rest > 0 {
        let last = bytes.len() - 1;
        bytes[last] |= 0x80;
        bytes.push((rest & 0x7f) as u8);
        rest >>= 7;
    }
    bytes.extend(form.err().iter().flat_map(|base| base.0));
    bytes
}

/// Reused from entry to entry, since setting one up costs more than inflating a small file.
pub struct Inflater {
    state: Decompress,
    buffer: Vec<u8>,
}

impl Inflater {
    pub fn new() -> Self {
        Self { state: Decompress::new(true), buffer: vec![0; 64 << 10] }
    }

    /// Inflates one entry of `size` bytes, and takes no input beyond it.
    pub fn copy(&mut self, input: &mut impl BufRead, size: u64, out: &mut impl Write) -> io::Result<()> {
        self.state.reset(true);
        loop {
            let (read, written) = (self.state.total_in(), self.state.total_out());
            let status = self.state.decompress(input.fill_buf()?, &mut self.buffer, FlushDecompress::None);
            let (read, written) = (self.state.total_in() - read, self.state.total_out() - written);
            input.consume(read as usize);
            out.write_all(&self.buffer[..written as usize])?;
            match status.map_err(corrupt)? {
                Status::StreamEnd if self.state.total_out() == size => return Ok(()),
                Status::Ok | Status::BufError if read + written > 0 && self.state.total_out() <= size => {}
                _ => return Err(corrupt("an entry has the wrong size")),
            }
        }
    }
}

pub fn apply_delta(base: &[u8], mut delta: &[u8]) -> io::Result<Vec<u8>> {
    let bad = || corrupt("a bad delta");
    let (base_size, size) = (number(&mut delta)?, number(&mut delta)?);
    let mut out = Vec::with_capacity(base.len());
    while let Some(&order) = delta.split_off_first().filter(|_| out.len() as u64 <= size) {
        let piece = if order & 0x80 == 0 {
            delta.split_off(..usize::from(order))
        } else {
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| order >> bit & 1 == 1) {
                fields[bit] = byte(&mut delta)?;
            }
            let fields = u64::from_le_bytes(fields);
            let (start, count) = (fields as u32 as usize, (fields >> 32) as usize);
            base.get(start..start + if count == 0 { 0x10000 } else { count })
        };
        out.extend_from_slice(piece.ok_or_else(bad)?);
    }
    if base_size == base.len() as u64 && size == out.len() as u64 { Ok(out) } else { Err(bad()) }
}

fn byte(input: &mut impl Read) -> io::Result<u8> {
    let mut byte = [0];
    if input.read(&mut byte)? == 1 { Ok(byte[0]) } else { Err(corrupt("an entry is cut short")) }
}

fn number(input: &mut impl Read) -> io::Result<u64> {
    let mut value = 0;
    for shift in (0..56).step_by(7) {
        let byte = byte(input)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Ok(value);
        }
    }
    Err(corrupt("a size is too long"))
}
