//! Git's packs. Input: which decoder to try, then its bytes.

use std::{collections::HashSet, fs, io::Write, path::Path};

use flate2::{Compression, write::ZlibEncoder};
use gantry_worker::source::{
    Fetched, Hasher, Id, Kind, Object, Pack, Store,
    entry::{Base, Form, Header, apply_delta, encode_header},
};

use crate::{Target, choose};

/// The store's list has an id, an offset and a length for each entry.
const LIST_RECORD_BYTES: usize = 36;

pub fn check(mut input: &[u8]) {
    let decoders: [Target; 5] = [header, delta, object, pack, pack_of_entries];
    choose(&mut input, &decoders)(input);
}

fn header(mut input: &[u8]) {
    const OFFSET: u64 = 1 << 40;
    let Ok(Header { form, size }) = Header::read(&mut input, OFFSET) else { return };
    let encoded = match form {
        Form::Whole(kind) => encode_header(Form::Whole(kind), size),
        Form::Delta(Base::Named(id)) => encode_header(Form::Delta(id), size),
        Form::Delta(Base::At(base)) => return assert!(base < OFFSET, "a base must come before its delta"),
    };
    let mut rest = &encoded[..];
    let again = Header::read(&mut rest, OFFSET).unwrap();
    assert_eq!((again.form, again.size, rest.len()), (form, size, 0));
}

/// Input: the base, then the delta.
fn delta(mut input: &[u8]) {
    let base = counted(&mut input);
    let Ok(result) = apply_delta(base, input) else { return };
    let mut sizes = input.split_inclusive(|byte| byte & 0x80 == 0);
    let mut size =
        || sizes.next().unwrap().iter().rfold(0, |size, byte| size << 7 | usize::from(byte & 0x7f));
    assert_eq!((size(), size()), (base.len(), result.len()));
    let known: HashSet<_> = base.iter().chain(input).collect();
    assert!(result.iter().all(|byte| known.contains(byte)));
    assert!(apply_delta(base, &input[..input.len() - 1]).is_err(), "a delta that was cut short passed");
}

fn object(input: &[u8]) {
    let [tree, commit, blob] =
        [Kind::Tree, Kind::Commit, Kind::Blob].map(|kind| Object { kind, data: input.into() });
    assert!(blob.tree().is_err() && blob.entries().unwrap_or_default().is_empty());
    let text = String::from_utf8_lossy(input).to_lowercase();
    for id in commit.tree().into_iter().chain(commit.parents().unwrap_or_default()) {
        assert!(text.contains(&id.to_string()));
    }
    let Ok(entries) = tree.entries() else { return };
    let mut data = Vec::new();
    for entry in &entries {
        let name = String::from_utf8_lossy(entry.name);
        assert!(name != ".git" && Path::new(&*name).file_name() == Some((*name).as_ref()), "{name:?} passed");
        data.extend(
            [format!("{:o} ", entry.mode as u32).as_bytes(), entry.name, b"\0", &entry.id.0].concat(),
        );
    }
    assert_eq!(Object { kind: Kind::Tree, data }.entries().unwrap(), entries);
}

/// Mutations seldom get past zlib's checksum, so this compresses for them. Each entry of the input is a type, its
/// data and, for a delta, how many entries back its base is.
fn pack_of_entries(mut input: &[u8]) {
    let (mut bytes, mut earlier) = (b"PACK\0\0\0\x02\0\0\0\0".to_vec(), Vec::<(usize, Object)>::new());
    while !input.is_empty() {
        let (offset, form) = (bytes.len(), choose(&mut input, b"btoi"));
        let data = counted(&mut input);
        let (kind, size) = (if form == b't' { Kind::Tree } else { Kind::Blob }, data.len() as u64);
        let mut object = Object { kind, data: data.into() };
        if b"oi".contains(&form) {
            let Some((base_offset, base)) = earlier.iter().nth_back(choose(&mut input, &[0, 1, 2])) else {
                return;
            };
            let mut header = encode_header(Form::Delta(id_of(base)), size);
            if form == b'o'
                && let Ok(back) = i8::try_from(offset - base_offset)
            {
                // Type 7 becomes type 6, and a distance takes the id's place.
                header[0] -= 1 << 4;
                header.splice(header.len() - size_of::<Id>().., [back as u8]);
            }
            bytes.extend(header);
            object = Object { kind: base.kind, data: apply_delta(&base.data, data).unwrap_or_default() };
        } else {
            bytes.extend(encode_header(Form::Whole(kind), size));
        }
        let mut compressed = ZlibEncoder::new(&mut bytes, Compression::none());
        compressed.write_all(data).and_then(|()| compressed.finish()).unwrap();
        earlier.push((offset, object));
    }
    bytes[8..12].copy_from_slice(&(earlier.len() as u32).to_be_bytes());
    if let Some(ids) = store_and_rewrite(&bytes) {
        assert_eq!(ids, earlier.iter().map(|(_, object)| id_of(object)).collect());
    }
}

fn pack(input: &[u8]) {
    store_and_rewrite(input);
}

/// Returns the ids in a pack that the store accepts. A pack written from all or some of them must read back too.
fn store_and_rewrite(pack: &[u8]) -> Option<HashSet<Id>> {
    let folder = tempfile::tempdir().unwrap();
    let (store, ids) = add(&folder.path().join("received"), pack)?;
    let some = ids.iter().copied().filter(|id| id.0[0] % 2 == 0).collect();
    for (name, chosen) in [("all", &ids), ("some", &some)] {
        let written = Pack::write(&mut store.reader(), chosen, folder.path()).unwrap();
        let (_, read) = add(&folder.path().join(name), &fs::read(&written.objects).unwrap()).unwrap();
        assert_eq!(&read, chosen);
    }
    Some(ids)
}

/// A store takes all of a pack or nothing, and each object then has the content that its id names.
fn add(folder: &Path, pack: &[u8]) -> Option<(Store, HashSet<Id>)> {
    let store = Store::open(folder).unwrap();
    let added = store.add(pack, Fetched { commit: Id::EMPTY_TREE, with_history: false });
    let list = fs::read(folder.join("list")).unwrap();
    if added.is_err() {
        assert_eq!((list.len(), folder.join("packs").metadata().unwrap().len()), (0, 0));
        return None;
    }
    // The last record is the commit's.
    let entries = list.chunks(LIST_RECORD_BYTES).rev().skip(1);
    let ids: HashSet<_> = entries.map(|record| Id(*record.first_chunk().unwrap())).collect();
    let mut reader = store.reader();
    for &id in &ids {
        let (object, mut copied) = (reader.read(id).unwrap(), Vec::new());
        reader.copy(id, &mut copied).unwrap();
        assert_eq!((id_of(&object), &copied), (id, &object.data));
    }
    Some((store, ids))
}

fn id_of(object: &Object) -> Id {
    Hasher::object(object.kind, object.data.len() as u64).with(&object.data).finish()
}

/// Takes a length, and that many bytes.
fn counted<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let length = input.split_off_first().map_or(0, |length| usize::from(*length));
    input.split_off(..length.min(input.len())).unwrap()
}
