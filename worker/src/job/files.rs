//! What is moved in and out of a job's container apart from the checkout.

use std::io;

use futures::TryStreamExt;
use gantry_proto::{paths, v1::fetch_source_request::Want};

use super::{Coordinator, output::Spool};
use crate::{
    Size,
    fault::Failure,
    sandbox::{
        Sandbox,
        frame::{Decoder, Frame, Kind, PIECE, malformed},
    },
    source::{Id, Mode, SourceCache},
};

const MAX_HARNESS: usize = 128 << 20;
/// 64 MiB, less room for the frames' headers.
const MAX_CONVERSATION: u32 = 63 << 20;
const MAX_RESULT_FILE: u32 = 64 << 10;

/// The frames that put a harness's tree in place, read-only.
pub fn harness(repository: &SourceCache, tree: Id) -> io::Result<Vec<Frame>> {
    let (mut reader, mut frames, mut bytes) = (repository.store.reader(), Vec::new(), 0);
    let mut pending = vec![(paths::HARNESS.as_bytes().to_vec(), Mode::Folder, tree)];
    while let Some((path, mode, id)) = pending.pop() {
        let object = reader.read(if mode == Mode::Submodule { Id::EMPTY_TREE } else { id })?;
        bytes += path.len() + object.data.len();
        if bytes > MAX_HARNESS {
            return Err(io::Error::other(format!("the harness is larger than {}", Size(MAX_HARNESS as u64))));
        }
        match mode {
            Mode::Folder | Mode::Submodule => {
                for entry in object.entries()? {
                    pending.push(([&path[..], b"/", entry.name].concat(), entry.mode, entry.id));
                }
                frames.push(Frame::new(Kind::Folder, 0o755, path));
            }
            Mode::Link => frames.push(Frame::with_fields(Kind::Link, 0, &[&path, &object.data])),
            Mode::File | Mode::Executable => {
                frames.push(Frame::new(Kind::File, mode as u32 & 0o555, path));
                frames.extend(object.data.chunks(PIECE).map(|piece| Frame::new(Kind::Content, 0, piece)));
            }
        }
    }
    let folders = frames.iter().filter(|frame| frame.kind == Kind::Folder);
    let closings: Vec<_> =
        folders.map(|folder| Frame::new(Kind::Folder, 0o555, folder.data.clone())).collect();
    frames.extend(closings);
    Ok(frames)
}

/// A conversation is saved as the shim's own frames. `None` if it is too large, or could not be restored.
pub async fn save_conversation(
    sandbox: &mut Sandbox,
    folder: &str,
    mut spool: Spool,
) -> Result<Option<Spool>, Failure> {
    let mut restorable = true;
    let keep = |frame: Frame| {
        // A file that the agent put in the folder's place could not be restored by the next turn.
        restorable &= frame.kind != Kind::File || is_within(&frame.data);
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        spool.push(&bytes)
    };
    let fits = sandbox.get(folder, MAX_CONVERSATION, keep).await?;
    Ok((fits && restorable).then_some(spool))
}

fn is_within(path: &[u8]) -> bool {
    path.split(|byte| *byte == b'/').all(|name| !matches!(name, b"" | b".."))
}

pub async fn download_conversation(coordinator: &dyn Coordinator, mut spool: Spool) -> io::Result<Spool> {
    let mut pieces = coordinator.download(Want::Conversation(true)).await?;
    while let Some(piece) = pieces.try_next().await? {
        spool.push(&piece)?;
    }
    Ok(spool)
}

pub async fn restore_conversation(sandbox: &mut Sandbox, folder: &str, saved: Spool) -> Result<(), Failure> {
    let mut decoder = Decoder::default();
    for piece in saved.pieces() {
        decoder.push(&piece?);
        while let Some(mut frame) = decoder.pop()? {
            match frame.kind {
                Kind::File if is_within(&frame.data) => {
                    frame.data = [folder.as_bytes(), b"/", &frame.data].concat()
                }
                Kind::Content => {}
                _ => return Err(Failure::from(malformed())),
            }
            sandbox.put(frame).await?;
        }
    }
    Ok(())
}

/// Empty if there is no such file, and `None` if it is too large.
pub async fn result_file(sandbox: &mut Sandbox, path: &str) -> Result<Option<Vec<u8>>, Failure> {
    let (path, mut content, mut is_file) =
        (std::path::Path::new(paths::CHECKOUT).join(path), Vec::new(), false);
    let keep = |frame: Frame| {
        match frame.kind {
            // A file within a folder at that path has a name.
            Kind::File => is_file = frame.data.is_empty(),
            _ if is_file => content.extend(frame.data),
            _ => {}
        }
        Ok(())
    };
    Ok(sandbox.get(&path.to_string_lossy(), MAX_RESULT_FILE, keep).await?.then_some(content))
}
