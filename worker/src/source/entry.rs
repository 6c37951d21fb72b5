//! One entry of a pack: its header, its compressed data and, for a delta, how to apply it.

use std::io::{self, BufRead, Read, Write};

use flate2::{Decompress, FlushDecompress, Status};

use super::object::{Id, Kind, corrupt};

/// The entry types of a delta against an offset and against an id. [`Kind`] numbers the others.
const OFFSET_DELTA: u8 = 6;
const ID_DELTA: u8 = 7;
/// In a number, the bit that says that another byte follows. In a delta's instruction, the bit that says to copy.
const HIGH_BIT: u8 = 0x80;
/// What a delta copies when its instruction gives the length 0.
const DEFAULT_COPY_BYTES: usize = 0x10000;
pub const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    At(u64),
    Named(Id),
}

/// How an object is stored. `B` names a delta's base.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form<B = Base> {
    Whole(Kind),
    Delta(B),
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
        let size = u64::from(first & 15) | if first & HIGH_BIT == 0 { 0 } else { number(input)? << 4 };
        let form = match first >> 4 & 7 {
            OFFSET_DELTA => {
                let mut last = byte(input)?;
                let mut back = u64::from(last & !HIGH_BIT);
                while last & HIGH_BIT != 0 && back < offset {
                    last = byte(input)?;
                    back = (back + 1) << 7 | u64::from(last & !HIGH_BIT);
                }
                let base = offset.checked_sub(back).filter(|base| *base < offset);
                Form::Delta(Base::At(base.ok_or_else(|| corrupt("a delta has no base"))?))
            }
            ID_DELTA => {
                let mut id = [0; 20];
                input.read_exact(&mut id)?;
                Form::Delta(Base::Named(Id(id)))
            }
            kind => {
                Form::Whole(Kind::from_repr(kind.into()).ok_or_else(|| corrupt("an entry of no known kind"))?)
            }
        };
        Ok(Self { form, size })
    }
}

pub fn encode_header(form: Form<Id>, size: u64) -> Vec<u8> {
    let (kind, base) = match &form {
        Form::Whole(kind) => (*kind as u8, &[][..]),
        Form::Delta(base) => (ID_DELTA, &base.0[..]),
    };
    let mut bytes = vec![kind << 4 | (size & 15) as u8];
    let mut rest = size >> 4;
    while rest > 0 {
        let last = bytes.len() - 1;
        bytes[last] |= HIGH_BIT;
        bytes.push(rest as u8 & !HIGH_BIT);
        rest >>= 7;
    }
    bytes.extend(base);
    bytes
}

/// Reused from entry to entry, since setting one up costs more than inflating a small file.
pub struct Inflater {
    state: Decompress,
    buffer: Vec<u8>,
}

impl Inflater {
    pub(super) fn new() -> Self {
        let has_zlib_header = true;
        Self { state: Decompress::new(has_zlib_header), buffer: vec![0; BUFFER_BYTES] }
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
        let piece = if order & HIGH_BIT == 0 {
            // Git reserves the instruction 0.
            delta.split_off(..usize::from(order)).filter(|_| order != 0)
        } else {
            let mut fields = [0; 8];
            for bit in (0..7).filter(|bit| order >> bit & 1 == 1) {
                fields[bit] = byte(&mut delta)?;
            }
            let fields = u64::from_le_bytes(fields);
            let (start, count) = (fields as u32 as usize, (fields >> 32) as usize);
            base.get(start..start + if count == 0 { DEFAULT_COPY_BYTES } else { count })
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
        value |= u64::from(byte & !HIGH_BIT) << shift;
        if byte & HIGH_BIT == 0 {
            return Ok(value);
        }
    }
    Err(corrupt("a size is too long"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delta_is_applied_or_refused_as_git_would() {
        for (delta, result) in [
            (&b"\x05\x07\x91\x01\x04\x03abc"[..], Some("elloabc")),
            (b"\x05\x01\x01a\x00", None),
            (b"\x05\x02\x01a", None),
            (b"\x04\x01\x01a", None),
            (b"\x05\x05\x91\x01\x05", None),
        ] {
            assert_eq!(apply_delta(b"hello", delta).ok(), result.map(Vec::from), "{delta:?}");
        }
    }
}
