//! Writes chosen objects as a pack and its index, for a job's `.git`.

use std::{
    collections::{HashMap, HashSet},
    io::{self, BufWriter, Write},
    path::Path,
};

use flate2::{Compression, Crc, write::ZlibEncoder};
use tempfile::{NamedTempFile, TempPath};

use super::{
    entry::{BUFFER_BYTES, Base, Form, encode_header},
    object::{Hasher, Id},
    store::Reader,
};

/// Dropping a pack deletes its files.
pub struct Pack {
    pub name: Id,
    pub objects: TempPath,
    pub index: TempPath,
}

impl Pack {
    /// Entries are copied as they are. Only a delta whose base is left out is compressed again.
    pub fn write(reader: &mut Reader, ids: &HashSet<Id>, folder: &Path) -> io::Result<Self> {
        let mut spans: Vec<_> = ids.iter().map(|id| (*id, reader.store.span(*id))).collect();
        spans.sort_unstable_by_key(|(_, span)| span.map(|span| span.offset));
        let by_offset: HashMap<_, _> =
            spans.iter().filter_map(|(id, span)| Some(((*span)?.offset, *id))).collect();

        let mut out = ChecksummedFile::new(folder)?;
        out.write_all(&[*b"PACK", 2u32.to_be_bytes(), (ids.len() as u32).to_be_bytes()].concat())?;
        let mut rows = Vec::with_capacity(ids.len());
        for (id, span) in spans {
            let offset = out.length;
            out.crc.reset();
            if let Some(span) = span {
                let (header, mut data) = reader.raw(span)?;
                let form = match header.form {
                    Form::Whole(kind) => Some(Form::Whole(kind)),
                    Form::Delta(Base::At(offset)) => by_offset.get(&offset).copied().map(Form::Delta),
                    Form::Delta(Base::Named(base)) => ids.get(&base).copied().map(Form::Delta),
                };
                if let Some(form) = form {
                    out.write_all(&encode_header(form, header.size))?;
                    io::copy(&mut data, &mut out)?;
                }
            }
            if out.length == offset {
                let object = reader.read(id)?;
                out.write_all(&encode_header(Form::Whole(object.kind), object.data.len() as u64))?;
                let mut compressed = ZlibEncoder::new(&mut out, Compression::fast());
                compressed.write_all(&object.data)?;
                compressed.finish()?;
            }
            rows.push(Row { id, crc: out.crc.sum(), offset });
        }
        let (name, objects) = out.finish()?;
        Ok(Self { name, objects, index: write_index(rows, name, folder)? })
    }
}

struct Row {
    id: Id,
    crc: u32,
    offset: u64,
}

fn write_index(mut rows: Vec<Row>, pack: Id, folder: &Path) -> io::Result<TempPath> {
    const FAR: u32 = 1 << 31;
    rows.sort_unstable_by_key(|row| row.id);
    let mut bytes = b"\xfftOc\0\0\0\x02".to_vec();
    for first in 0..=u8::MAX {
        bytes.extend((rows.partition_point(|row| row.id.0[0] <= first) as u32).to_be_bytes());
    }
    bytes.extend(rows.iter().flat_map(|row| row.id.0));
    bytes.extend(rows.iter().flat_map(|row| row.crc.to_be_bytes()));
    let mut far = Vec::new();
    for Row { offset, .. } in rows {
        if offset < FAR.into() {
            bytes.extend((offset as u32).to_be_bytes());
        } else {
            bytes.extend((FAR | (far.len() / 8) as u32).to_be_bytes());
            far.extend(offset.to_be_bytes());
        }
    }
    let mut out = ChecksummedFile::new(folder)?;
    [&bytes[..], &far, &pack.0].into_iter().try_for_each(|part| out.write_all(part))?;
    Ok(out.finish()?.1)
}

/// A file that ends with the SHA-1 of the rest.
struct ChecksummedFile {
    file: BufWriter<NamedTempFile>,
    hasher: Hasher,
    crc: Crc,
    length: u64,
}

impl ChecksummedFile {
    fn new(folder: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(BUFFER_BYTES, NamedTempFile::new_in(folder)?);
        Ok(Self { file, hasher: Hasher::default(), crc: Crc::new(), length: 0 })
    }

    fn finish(mut self) -> io::Result<(Id, TempPath)> {
        let sum = self.hasher.finish();
        self.file.write_all(&sum.0)?;
        Ok((sum, self.file.into_inner()?.into_temp_path()))
    }
}

impl Write for ChecksummedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.crc.update(bytes);
        self.length += bytes.len() as u64;
        self.hasher.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
