//! One repository's objects: the packs as they arrived, end to end in one file, and a list of what is where.
//!
//! A git library would keep a pack for each fetch, which slows with every job, and could neither stream a
//! large file nor copy an entry into a job's pack without compressing it again.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard},
};

use super::{
    entry::{BUFFER_BYTES, Base, Form, Header, Inflater, apply_delta},
    object::{Hasher, Id, Kind, Object, corrupt},
};
use crate::threads::lock;

/// An id, an offset and a length.
const RECORD: usize = 36;
/// The longest chain of deltas that git writes.
const MAX_CHAIN: usize = 4096;
const READER_CACHE_BYTES: usize = 8 << 20;
const FIRST_READ_BYTES: usize = 2048;
const MAX_FETCHED: usize = 8;

/// Where an entry lies in the file.
#[derive(Clone, Copy)]
pub struct Span {
    pub offset: u64,
    pub length: u64,
}

/// The commit that a pack was fetched for. Its record in the list file commits the pack's entries before it, so
/// after a crash the store has all of a pack or none.
#[derive(Clone, Copy)]
pub struct Fetched {
    pub commit: Id,
    pub with_history: bool,
}

#[derive(Default)]
struct Index {
    spans: HashMap<Id, Span>,
    /// The newest first.
    fetched: Vec<Fetched>,
    packs: usize,
}

impl Index {
    fn add(&mut self, entries: impl IntoIterator<Item = (Id, Span)>, new: Fetched) {
        // An object's first copy is kept, since a later one could be a delta against itself.
        for (id, span) in entries {
            self.spans.entry(id).or_insert(span);
        }
        let mut alike = 0;
        self.fetched.retain(|old| {
            let same_kind = old.with_history == new.with_history;
            alike += usize::from(same_kind);
            !same_kind || old.commit != new.commit && alike < MAX_FETCHED
        });
        self.fetched.insert(0, new);
        self.packs += 1;
    }
}

pub struct Store {
    packs: File,
    /// This lock also guards appending to `packs`.
    list: Mutex<File>,
    index: RwLock<Index>,
}

impl Store {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let open = |name| File::options().read(true).append(true).create(true).open(folder.join(name));
        let (packs, list) = (open("packs")?, open("list")?);
        let (mut index, mut entries, mut counted) = (Index::default(), Vec::new(), 0);
        let (mut records, mut record) = (BufReader::new(&list), [0; RECORD]);
        while records.read_exact(&mut record).is_ok() {
            let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| record[at + i]));
            let (id, offset, length) = (Id(std::array::from_fn(|i| record[i])), word(20), word(28));
            if length > 0 {
                entries.push((id, Span { offset, length }));
            } else {
                counted += (entries.len() + 1) * RECORD;
                index.add(entries.drain(..), Fetched { commit: id, with_history: offset == 1 });
            }
        }
        list.set_len(counted as u64)?;
        Ok(Self { packs, list: Mutex::new(list), index: RwLock::new(index) })
    }

    fn index(&self) -> RwLockReadGuard<'_, Index> {
        self.index.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn span(&self, id: Id) -> Option<Span> {
        self.index().spans.get(&id).copied()
    }

    pub fn has(&self, id: Id) -> bool {
        id == Id::EMPTY_TREE || self.span(id).is_some()
    }

    pub fn fetched(&self) -> Vec<Fetched> {
        self.index().fetched.clone()
    }

    /// How many packs have been added.
    pub fn packs(&self) -> usize {
        self.index().packs
    }

    pub fn reader(&self) -> Reader<'_> {
        let input = BufReader::with_capacity(BUFFER_BYTES, Cursor { file: &self.packs, at: 0, next_read: 0 });
        Reader { store: self, input, inflater: Inflater::new(), cache: HashMap::new(), cached_bytes: 0 }
    }

    /// Adds a self-contained pack as it arrives: all of it, or nothing.
    pub fn add(&self, pack: impl BufRead, fetched: Fetched) -> io::Result<()> {
        let mut list = lock(&self.list);
        let (start, listed) = (self.packs.metadata()?.len(), list.metadata()?.len());
        let added = self.receive(pack, start).and_then(|entries| {
            let mark = (fetched.commit, Span { offset: fetched.with_history.into(), length: 0 });
            let mut records = Vec::with_capacity((entries.len() + 1) * RECORD);
            for (id, span) in entries.iter().chain([&mark]) {
                records.extend([&id.0[..], &span.offset.to_le_bytes(), &span.length.to_le_bytes()].concat());
            }
            list.write_all(&records)?;
            self.index.write().unwrap_or_else(PoisonError::into_inner).add(entries, fetched);
            Ok(())
        });
        if added.is_err() {
            self.packs.set_len(start)?;
            list.set_len(listed)?;
        }
        added
    }

    /// Appends the pack and names its entries, each delta after its base.
    fn receive(&self, pack: impl BufRead, start: u64) -> io::Result<Vec<(Id, Span)>> {
        let mut input =
            BufReader::with_capacity(BUFFER_BYTES, Tee { from: pack, to: &self.packs, at: start });
        let position = |input: &BufReader<Tee<_>>| input.get_ref().at - input.buffer().len() as u64;
        let mut opening = [0; 12];
        input.read_exact(&mut opening)?;
        let [b'P', b'A', b'C', b'K', 0, 0, 0, 2, count @ ..] = opening else {
            return Err(corrupt("not a pack"));
        };

        let mut reader = self.reader();
        let (mut entries, mut deltas) = (Vec::new(), HashMap::<Base, Vec<Span>>::new());
        for _ in 0..u32::from_be_bytes(count) {
            let offset = position(&input);
            let Header { form, size } = Header::read(&mut input, offset)?;
            let span = |input: &_| Span { offset, length: position(input) - offset };
            match form {
                Form::Whole(kind) => {
                    let mut hasher = Hasher::object(kind, size);
                    reader.inflater.copy(&mut input, size, &mut hasher)?;
                    entries.push((hasher.finish(), span(&input)));
                }
                Form::Delta(base) => {
                    reader.inflater.copy(&mut input, size, &mut io::sink())?;
                    deltas.entry(base).or_default().push(span(&input));
                }
            }
        }
        io::copy(&mut input, &mut io::sink())?;

        let mut pending: Vec<_> = entries.iter().map(|(id, span)| (*id, span.offset, None)).collect();
        while let Some((id, offset, object)) = pending.pop().filter(|_| !deltas.is_empty()) {
            let bases = [Base::At(offset), Base::Named(id)];
            let spans: Vec<_> = bases.iter().filter_map(|base| deltas.remove(base)).flatten().collect();
            if spans.is_empty() {
                continue;
            }
            let base = object.map_or_else(|| reader.read_at(offset), Ok)?;
            for span in spans {
                let data = apply_delta(&base.data, &reader.inflate_at(span.offset)?.1)?;
                let id = Hasher::object(base.kind, data.len() as u64).with(&data).finish();
                entries.push((id, span));
                if [Base::At(span.offset), Base::Named(id)].iter().any(|base| deltas.contains_key(base)) {
                    pending.push((id, span.offset, Some(Arc::new(Object { kind: base.kind, data }))));
                }
            }
        }
        if deltas.is_empty() { Ok(entries) } else { Err(corrupt("a delta's base is not in the pack")) }
    }
}

/// Copies what is read to the store's file.
struct Tee<'a, R> {
    from: R,
    to: &'a File,
    at: u64,
}

impl<R: Read> Read for Tee<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.from.read(buffer)?;
        self.to.write_all(&buffer[..count])?;
        self.at += count as u64;
        Ok(count)
    }
}

/// Reads from an offset, little at first, since most entries are small.
struct Cursor<'a> {
    file: &'a File,
    at: u64,
    next_read: usize,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.next_read.min(buffer.len());
        let count = self.file.read_at(&mut buffer[..wanted], self.at)?;
        self.at += count as u64;
        self.next_read = wanted * 4;
        Ok(count)
    }
}

/// One thread's access to the objects.
pub struct Reader<'a> {
    pub store: &'a Store,
    input: BufReader<Cursor<'a>>,
    inflater: Inflater,
    /// Recent objects by offset, so that a chain of deltas is not applied anew for each of its members.
    cache: HashMap<u64, Arc<Object>>,
    cached_bytes: usize,
}

impl Reader<'_> {
    pub fn read(&mut self, id: Id) -> io::Result<Arc<Object>> {
        if id == Id::EMPTY_TREE {
            return Ok(Arc::new(Object { kind: Kind::Tree, data: Vec::new() }));
        }
        self.read_at(self.offset(id)?)
    }

    /// Writes an object's content. Only a delta passes through memory.
    pub fn copy(&mut self, id: Id, out: &mut impl Write) -> io::Result<()> {
        match self.header_at(self.offset(id)?)? {
            Header { form: Form::Whole(_), size } => self.inflater.copy(&mut self.input, size, out),
            _ => out.write_all(&self.read(id)?.data),
        }
    }

    /// An entry's header, and its data still compressed.
    pub fn raw(&mut self, span: Span) -> io::Result<(Header, impl Read)> {
        let header = self.header_at(span.offset)?;
        let position = self.input.get_ref().at - self.input.buffer().len() as u64;
        Ok((header, (&mut self.input).take((span.offset + span.length).saturating_sub(position))))
    }

    fn offset(&self, id: Id) -> io::Result<u64> {
        Ok(self.store.span(id).ok_or_else(|| corrupt(format_args!("object {id} is missing")))?.offset)
    }

    fn header_at(&mut self, offset: u64) -> io::Result<Header> {
        self.input.consume(self.input.buffer().len());
        *self.input.get_mut() = Cursor { file: &self.store.packs, at: offset, next_read: FIRST_READ_BYTES };
        Header::read(&mut self.input, offset)
    }

    fn inflate_at(&mut self, offset: u64) -> io::Result<(Form, Vec<u8>)> {
        let (Header { form, size }, mut data) = (self.header_at(offset)?, Vec::new());
        self.inflater.copy(&mut self.input, size, &mut data)?;
        Ok((form, data))
    }

    fn read_at(&mut self, mut offset: u64) -> io::Result<Arc<Object>> {
        let mut chain = Vec::new();
        let mut object = loop {
            if let Some(object) = self.cache.get(&offset) {
                break object.clone();
            }
            match self.inflate_at(offset)? {
                (Form::Whole(kind), data) => break self.keep(offset, Object { kind, data }),
                (Form::Delta(_), _) if chain.len() == MAX_CHAIN => return Err(corrupt("endless deltas")),
                (Form::Delta(base), delta) => {
                    chain.push((offset, delta));
                    offset = match base {
                        Base::At(offset) => offset,
                        Base::Named(id) => self.offset(id)?,
                    };
                }
            }
        };
        for (offset, delta) in chain.into_iter().rev() {
            object =
                self.keep(offset, Object { kind: object.kind, data: apply_delta(&object.data, &delta)? });
        }
        Ok(object)
    }

    fn keep(&mut self, offset: u64, object: Object) -> Arc<Object> {
        self.cached_bytes += object.data.len();
        if self.cached_bytes > READER_CACHE_BYTES {
            self.cache.clear();
            self.cached_bytes = object.data.len();
        }
        self.cache.entry(offset).or_insert(Arc::new(object)).clone()
    }
}
